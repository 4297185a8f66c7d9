"""Which ranks a scan takes to be moving, from samples as a GPU's ranks give them."""

from pathlib import Path

import pytest

from nbflight.recording.model import Frame
from nbflight.scan import scanner
from nbflight.scan.discovery import Process
from nbflight.scan.sampler import Sample


def samples(line, source, state, sleeps, steps=0):
    stack = (Frame("/job/train.py", line, "main", source),)
    return [Sample(stack, (), (str(steps * at),), None, False, state, sleeps * at) for at in range(3)]


@pytest.mark.parametrize(
    ("sleeps", "steps", "findings"),
    [((0, 0), 0, [[2]]), ((5, 0), 0, [[2]]), ((5, 5), 0, [[2]]), ((5, 5), 1, [])],
)
def test_a_rank_that_waits_for_its_gpu_moves_only_if_its_variables_do(
    monkeypatch, tmp_path, sleeps, steps, findings
):
    watched = [
        *(samples(9, "loss.item()", "R", it, steps) for it in sleeps),
        samples(4, "time.sleep(9)", "S", 0),
    ]
    monkeypatch.setattr(scanner, "watch", lambda process: watched[process.rank])
    ranks = [
        Process(
            10 + rank, 1, "train.py", Path(tmp_path), 0, {"RANK": str(rank)}, frozenset(), True, True, False
        )
        for rank in range(3)
    ]
    assert [each.culprits for each in scanner.scan_job(ranks, True).diagnose().findings] == findings
