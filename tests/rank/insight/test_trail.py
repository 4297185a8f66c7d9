"""The trail sees each form of branch, switches fast ones off, and lives beside other tools."""

import cProfile
import runpy
import sys
from types import SimpleNamespace

import pytest

from nbflight.rank.insight.trail import Trail

pytestmark = pytest.mark.skipif(sys.version_info < (3, 12), reason="needs sys.monitoring")


@pytest.fixture
def follow(tmp_path):
    ring = SimpleNamespace(head=0)
    trail = Trail(ring, lambda _: None)

    def run(source):
        path = tmp_path / "program.py"
        path.write_text(source)
        trail.start()
        runpy.run_path(str(path))
        trail.stop()
        return {it.line: it for it in trail.branches() if it.file == str(path)}

    return run


FORMS = """
def forms(n):
    for i in range(n):                          # 1 6
        if i % 2 and i > 1:                     # 4 2
            pass
        if i == 0 or i == 5: continue           # 4 2
        if not 1 < i < 4:                       # 2 2
            x = 1
        elif any(j for j in range(i) if j > 1): # 1 1
            x = 2
        try:
            x = 1 // (i - 2)
        except KeyError:
            pass
        except ZeroDivisionError:               # 0 1
            x = 0
        if i is None:                           # 4 0
            break
    while n > 3:                                # 1 3
        n -= 1
    if n == 7:                                  # 1 0
        n = 0
forms(6)
"""


@pytest.mark.parametrize("tool", ["none", "tracer", "profiler"])
def test_each_statement_counts_its_own_two_ways(follow, tool):
    lines = []

    def trace(frame, event, _):
        lines.append(frame.f_code.co_name == "forms" and event)
        return trace

    profile = cProfile.Profile()
    try:
        {"tracer": lambda: sys.settrace(trace), "profiler": profile.enable, "none": lambda: None}[tool]()
        counts = {line: branch.counts for line, branch in follow(FORMS).items()}
    finally:
        sys.settrace(None)
        profile.disable()
    marked = {number: line.partition("# ")[2] for number, line in enumerate(FORMS.splitlines(), 1)}
    assert counts == {number: tuple(map(int, text.split())) for number, text in marked.items() if text}
    assert (lines.count("line") > 40) == (tool == "tracer")


def test_a_branch_that_runs_fast_with_no_operation_is_switched_off(follow):
    (loop,) = follow("for i in range(100_000):\n    pass\n").values()
    assert not loop.is_complete
    assert sum(loop.counts) < 50_000


def test_a_listing_is_current_however_often_the_branches_were_listed_before(tmp_path):
    ring, listings = SimpleNamespace(head=0), []
    trail = Trail(ring, lambda _: None)
    (path := tmp_path / "program.py").write_text("def step(n):\n    if n:\n        pass\n")
    step = runpy.run_path(str(path))["step"]
    trail.start()
    try:
        for ring.head, act in enumerate([(step, 1), (int,), (step, 0), (trail.restart,), (step, 1)]):
            act[0](*act[1:])
            turns = [turn for it in trail.branches() if it.file == str(path) for turn in it.turns]
            listings.append([turn.operation for turn in turns])
    finally:
        trail.stop()
    assert listings == [[0], [0], [0, 2], [], [4]]


def test_a_caught_exception_keeps_nothing_alive(follow):
    program = """
import weakref
def step():
    activation = set()
    alive.append(weakref.ref(activation))
    raise MemoryError
def main():
    try:
        step()
    except MemoryError as error:
        size = 1
    assert alive[0]() is None
alive = []
main()
"""
    assert "MemoryError" in follow(program)[10].turns[0].caught
