"""The trap springs where a loop begins its next iteration, on every release of Python."""

import sys
from types import SimpleNamespace

import pytest

from nbflight.rank.insight.trail import Trail
from nbflight.rank.stop.line_trap import LineTrap, loops_back_to

LOOPS = {
    "one_line": "while True: step(); after()",
    "bare": "while True:\n    step()\n    after()",
    "condition": "while len(log) < 99:\n    step()\n    after()",
    "for": "for batch in batches():\n    step()\n    after()",
    "inner_loop": "for batch in batches():\n    step()\n    for _ in range(2): pass\n    after()",
    "with": "for batch in batches():\n    with nullcontext():\n        step()\n    after()",
    "continue": "for batch in batches():\n    step()\n    if after() is None: continue\n    log.append('no')",
    "comprehension": "[(step(), after()) for batch in batches()]",
}
PROGRAM = """
from contextlib import nullcontext
def batches():
    while True:
        log.append("batch")
        yield
def after():
    log.append("after")
def run():
    try:
{loop}
    except KeyboardInterrupt:
        log.append("caught")
"""


@pytest.fixture(params=[False, True] if hasattr(sys, "monitoring") else [False], ids="trail={}".format)
def _maybe_beside_the_trail(request):
    """Python keeps other books on code that two tools watch."""
    trail = Trail(SimpleNamespace(head=0), lambda file: None)
    if request.param:
        trail.start()
        assert trail.is_on
    yield
    trail.stop()


@pytest.mark.usefixtures("_maybe_beside_the_trail")
@pytest.mark.parametrize("loop", LOOPS.values(), ids=LOOPS)
def test_the_iteration_is_finished_and_the_next_is_not_begun(loop):
    trap, log, tracer = LineTrap(), [], sys.gettrace()

    def interrupt():
        raise KeyboardInterrupt

    def step():
        log.append("step")
        assert log.count("step") <= 3
        if log.count("step") == 3:
            frame = sys._getframe(1)
            trap.set({frame: loops_back_to(frame.f_lasti)}, interrupt)

    namespace = {"log": log, "step": step}
    exec(PROGRAM.format(loop="\n".join(" " * 8 + line for line in loop.splitlines())), namespace)
    for _ in range(2):  # Python instruments code that it has traced before in another way.
        log.clear()
        try:
            namespace["run"]()
        except KeyboardInterrupt:
            log.append("escaped")
        assert log[-3:] == ["step", "after", "caught"]
    assert sys.gettrace() is tracer
