"""What counts as progress."""

import importlib
import sys
from types import SimpleNamespace

from nbflight.rank import stacks
from nbflight.rank.watchdog.motion import Motion


def motion_without_io():
    motion = Motion()
    motion._has_moved_data = lambda: False  # The test runner's own threads read and write.
    return motion


def saves_after_polling():
    """It is looked at on each ``yield``."""
    yield  # The phase begins.
    turns = 0
    while turns < 2 or (yield):
        yield  # It sleeps here, and is seldom seen on the line above.
        turns += 1
    yield


def test_the_start_of_a_polling_loop_is_no_progress_and_the_line_after_the_loop_is():
    motion, program = motion_without_io(), saves_after_polling()
    moved = []
    for _ in program:
        motion.observe([program.gi_frame], "one phase")
        moved.append(motion.moved_ns > 0)
    assert moved == [False, False, False, False, True]


def test_a_librarys_import_is_progress_while_it_gains_modules(tmp_path, monkeypatch):
    motion, moved = motion_without_io(), []

    def look():
        motion.observe(list(stacks.outwards(sys._getframe(1)))[:8], "one phase")
        moved.append(motion.moved_ns > 0)

    (folder := tmp_path / "site-packages").mkdir()
    (folder / "large_part.py").touch()
    (folder / "large.py").write_text(
        "from probe import look\nlook(); look(); look()\nimport large_part\nlook()"
    )
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setitem(sys.modules, "probe", SimpleNamespace(look=look))
    importlib.import_module("large")
    del sys.modules["large"], sys.modules["large_part"]
    assert moved == [False, False, False, True]
