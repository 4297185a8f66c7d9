"""Causes in seeded training loops, with the trail of branches where this Python has one, and without."""

from collections import Counter

import pytest

from nbflight import load
from nbflight.formats import nbflight_file
from nbflight.formats.pytorch import writer
from nbflight.formats.redaction import redact
from tests.diagnosis.cause.loops import FAULTS, fault_lines, program
from tests.diagnosis.cause.player import HAS_TRAIL, play

needs_trail = pytest.mark.skipif(not HAS_TRAIL, reason="needs Python 3.12 or later")
with_and_without_trail = pytest.mark.parametrize(
    "trail", [False, pytest.param(True, marks=needs_trail)], ids=["inferred", "recorded"]
)


def outcome(seed, trail, steps=None):
    source, _, culprit, world_size = program(seed, steps)
    (finding,) = play(source, world_size, trail).diagnose().findings
    if finding.cause is None:
        return "none"
    is_right = finding.cause.line in fault_lines(source) and finding.culprits == [culprit]
    assert is_right or not finding.cause.certain, f"seed {seed}: {finding.cause.summary}\n{source}"
    return "right" if is_right else "wrong"


@with_and_without_trail
@pytest.mark.parametrize("rounds", [4, pytest.param(40, marks=pytest.mark.full)])
def test_nine_in_ten_causes_are_right_and_no_certain_one_is_wrong(trail, rounds):
    outcomes = Counter(outcome(seed, trail) for seed in range(rounds * len(FAULTS)))
    assert outcomes["right"] >= (0.98 if trail else 0.9) * outcomes.total(), outcomes


@needs_trail
def test_of_two_ranks_the_one_that_caught_the_exception_is_blamed_though_it_makes_the_next_call():
    assert outcome(183, True) == "right"


SKIP = """
import time
def check(step):
    if (rank, step) == (1, {at}):
        raise ValueError("corrupt sample 1234")
password = "hunter2-" + str(rank)
for step in range({steps}):
    try:
        check(step)
        dist.all_reduce(step)
    except ValueError:
        continue
"""


@needs_trail
def test_a_skip_is_explained_long_after_it_has_left_the_ring():
    cause = play(SKIP.format(at=7, steps=20_000)).diagnose().findings[0].cause
    assert (cause.line, cause.certain) == (11, True)
    assert [(path.ranks, path.text) for path in cause.paths] == [
        ([1], "caught ValueError: corrupt sample 1234 (raised at train.py:5), with step = 7"),
        ([0, 2], "raised nothing"),
    ]


def test_a_dump_keeps_the_cause_and_the_variables_but_no_string(tmp_path):
    recording = play(SKIP.format(at=2, steps=5))
    nbflight_file.write(recording, tmp_path / "hang.nbflight")
    loaded = load(tmp_path / "hang.nbflight")
    assert loaded.diagnose().findings == recording.diagnose().findings
    assert loaded.diagnose().findings[0].cause.line == 11
    assert {"step": "4", "password": "str of 9"}.items() <= loaded.ranks[0].scopes[0].values.items()
    assert "hunter" not in repr([vars(rank) for rank in loaded.ranks] + [loaded.outlines])

    shared = redact(loaded)
    assert shared.diagnose().findings[0].cause.line == 11
    assert not any(word in repr([shared.ranks, shared.outlines]) for word in ("corrupt", "step", "password"))


def test_pytorchs_dumps_get_a_cause_from_the_source_at_hand(tmp_path):
    source = "dist.barrier()\nif rank == 0:\n    dist.all_reduce(1)\n"
    recording = play(source, trail=False)
    file = tmp_path / "train.py"
    moved = [
        tuple(it._replace(file=str(file)) if it.file.endswith("train.py") else it for it in stack)
        for stack in recording.stacks
    ]
    recording.stacks = moved
    writer.write(recording, tmp_path / "dumps")
    assert load(tmp_path / "dumps").diagnose().findings[0].cause is None
    file.write_text(source)
    assert load(tmp_path / "dumps").diagnose().findings[0].cause.source == "if rank == 0:"
    file.write_text("def other():\n    if rank == 0:\n        pass\n")
    assert load(tmp_path / "dumps").diagnose().findings[0].cause is None


def test_a_large_program_whose_assignments_all_lead_to_each_other_is_explained():
    """There are 300 to the fourth power of paths among them."""
    methods = "".join(f"    def set{at}(self, other):\n        self.size = other.size\n" for at in range(300))
    source = f"""
class Batch:
    size = rank
{methods}
batch = Batch()
for step in range(3):
    if batch.size != 1 or step < 2:  # FAULT
        dist.all_reduce(step)
"""
    (finding,) = play(source, 3, False).diagnose().findings
    assert finding.cause.line in fault_lines(source)


BEFORE_BACKWARD = """
def {name}(step):
    if (rank, step) == (1, 2):  # FAULT
        return 0
    return 1
for step in range(3):
    {name}(step)
    dist.backward((rank, step) != (1, 2))
dist.barrier()
"""


@with_and_without_trail
@pytest.mark.parametrize(
    ("name", "is_model"),
    [("_forward_impl", True), ("model_forward", True), ("get_loss", True), ("log_forward_time", False)],
)
def test_only_a_branch_in_the_model_is_held_to_decide_what_backward_reduces(name, is_model, trail):
    source = BEFORE_BACKWARD.format(name=name)
    (finding,) = play(source, 3, trail).diagnose().findings
    assert (finding.cause is not None and finding.cause.line in fault_lines(source)) == is_model
