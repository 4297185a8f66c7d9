"""Causes in real jobs: DDP, FSDP2, Trainer and Lightning, a second thread, and a loader's worker."""

from pathlib import Path

import pytest

from benchmarks.causes import score

PROGRAMS = sorted(Path(__file__).with_name("programs").glob("*.py"))
QUICK = ("two_threads",)


def marks_of(program):
    is_for_gpu = ", nccl." in program.read_text().partition("\n")[0]
    return [pytest.mark.full] * (program.stem not in QUICK) + [pytest.mark.nccl] * is_for_gpu


@pytest.mark.parametrize("program", [pytest.param(it, id=it.stem, marks=marks_of(it)) for it in PROGRAMS])
def test_the_cause_is_a_marked_line(program):
    outcome, verdict = score(program)
    if outcome == "skipped":
        pytest.skip("needs a GPU")
    # Two groups of one name race for the store's keys, and hang only if they lose.
    if program.stem == "own_pair_only" and verdict.startswith("Healthy"):
        assert "share the name" in verdict
    else:
        assert outcome == "right", verdict
