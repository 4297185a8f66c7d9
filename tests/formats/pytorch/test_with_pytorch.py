"""Against PyTorch itself: dumps that its recorder writes, and its analyser reading ours."""

import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

import nbflight
from nbflight.cli import main
from nbflight.formats import nbflight_file
from tests.diagnosis.scene import Scene, verdict


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gloo")
    subprocess.run(
        [sys.executable, Path(__file__).with_name("gloo_jobs.py"), folder], check=True, timeout=200
    )
    return folder


@pytest.mark.xdist_group("gloo_jobs")
@pytest.mark.parametrize(
    ("job", "culprits"),
    [
        ("rank_0_skips", [[0]]),
        ("two_faults", [[1], [2]]),
        ("skips_the_first_use_of_a_group", [[4]]),
        ("times_out", [[3]]),
        ("healthy_with_subgroups", []),
    ],
)
def test_dumps_of_real_gloo_jobs(recorded, job, culprits):
    faults = [each for each in verdict(nbflight.load(recorded / job).diagnose()) if each[0] != "straggler"]
    assert sorted(faults) == [("missing", ranks) for ranks in culprits]


@pytest.mark.xdist_group("gloo_jobs")
def test_a_real_batch_that_one_rank_skips(recorded):
    diagnosis = nbflight.load(recorded / "rank_2_skips_a_batch").diagnose()
    if tuple(map(int, version("torch").split(".")[:2])) >= (2, 16):
        assert verdict(diagnosis) == [("missing", [2])]
    else:
        assert any("which Gloo's dumps leave out" in note for note in diagnosis.notes)


def test_torchfrtrace_reads_an_export(tmp_path):
    scene = Scene()
    scene.done([2], "send", peer=3).done([3], "recv", peer=2)
    scene.done(scene.all, "barrier").done([1, 3], group=scene.group([1, 3], "dp"))
    scene.done(scene.all, "all_gather", input_shapes=((2,),), output_shapes=((2,),) * 4)
    scene.done([0], "send", peer=1, batch=2).done([1], "recv", peer=0, batch=3).open([0, 1, 3])
    nbflight_file.write(scene.recording(), tmp_path / "job.nbflight")
    assert (
        main(["export", str(tmp_path / "job.nbflight"), "--format", "torch", "-o", str(tmp_path / "out")])
        == 0
    )

    command = [sys.executable, "-m", "torch.distributed.flight_recorder.fr_trace", tmp_path / "out"]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=200, check=False)
    assert ended.returncode == 0, ended.stderr
    assert "missing ranks: {2}" in ended.stderr
    assert "Culprit" not in ended.stderr
    assert verdict(nbflight.load(tmp_path / "out").diagnose()) == [("missing", [2])]
