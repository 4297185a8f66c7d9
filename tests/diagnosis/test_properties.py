"""Seeded random jobs: no false culprit, one fault found, and no dependence on how ranks are numbered."""

from random import Random

import pytest

import nbflight
from nbflight.formats.pytorch import writer
from tests.diagnosis.scene import NOW, verdict
from tests.diagnosis.simulation import FAULTS, Run, random_program, with_fault

SEEDS = range(60)


def random_window(random, size, least=0):
    return random.choice([None, [random.randint(least, least + 12) for _ in range(size)]])


def test_a_healthy_job_has_no_finding_at_any_moment():
    for seed in SEEDS:
        random = Random(seed)
        run = Run(random_program(random), random)
        for moves in [random.randint(1, 60) for _ in range(6)] + [10**6]:
            scene = run.play(moves).scene()
            diagnosis = scene.diagnose(
                run.now + random.uniform(0, 2), random_window(random, run.program.size)
            )
            assert (diagnosis.status, diagnosis.findings) == ("healthy", []), seed
        assert scene.verdict(NOW) == scene.verdict(None) == [], seed


@pytest.mark.parametrize("kind", FAULTS)
def test_one_fault_is_found_however_ranks_are_numbered(kind):
    for seed in SEEDS:
        random = Random(seed)
        program, culprit = with_fault(random, random_program(random), kind)
        # A mismatch that completed can be seen only while the rings hold it.
        window = None if kind == "mismatch" else random_window(random, program.size)
        first = Run(program, random).play().scene().diagnose(NOW, window)
        assert verdict(first) == [(kind, [culprit])], seed
        assert culprit not in first.findings[0].waiting

        new = random.sample(range(program.size), program.size)
        second = Run(program.renumbered(new), random).play().scene().diagnose(NOW)
        assert verdict(second) == [(kind, [new[culprit]])], seed
        assert second.findings[0].waiting == sorted(new[rank] for rank in first.findings[0].waiting), seed


@pytest.mark.parametrize("kind", [None, "missing", "mismatch", "deadlock", "stalled"])
def test_the_verdict_survives_pytorch_dumps_with_wrapped_rings(kind, tmp_path):
    for seed in range(6):
        random = Random(seed)
        program = random_program(random, "nccl")
        program, culprit = with_fault(random, program, kind) if kind else (program, None)
        window = None if kind == "mismatch" else random_window(random, program.size, least=8)
        writer.write(Run(program, random).play().scene().recording(NOW, window), tmp_path / str(seed))
        expected = [(kind, [culprit])] if kind else []
        assert verdict(nbflight.load(tmp_path / str(seed)).diagnose()) == expected, seed
