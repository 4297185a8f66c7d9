"""``nbflight.record()`` under launchers that nbflight does not wrap, and a Trainer under its own."""

import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

import nbflight
from tests.launch.support import HERE, RUN, free_port, hang_in, job_in, one_host, verdict
from tests.monitor.support import listening_ports, monitors
from tests.support.waiting import wait_for


def needs(package):
    return pytest.mark.skipif(not find_spec(package), reason=f"needs {package}")


@pytest.mark.parametrize("when", ["before", pytest.param("after", marks=pytest.mark.full)])
def test_mp_spawn(launch, backend, root, when):
    variables = {"JOB_BACKEND": backend, "NBFLIGHT_STALL_AFTER": 1}
    run = launch(sys.executable, HERE / "spawned.py", free_port(), when, **variables)
    job = job_in(root)

    assert hang_in(job)["culprits"] == [1]
    run.wait_for_output("nbflight: [missing, suspected] Rank 1 has not called all_reduce")
    assert verdict(job.client.dump()) == [("missing", [1])]
    assert listening_ports(monitors(root)[0]) == []
    Path("go").touch()
    Path("go-again").touch()
    assert run.wait() == 0
    wait_for(lambda: not list(root.iterdir()), "the job's folder to go")


@pytest.mark.parametrize("fault", ["mismatch-last", "mismatch"])
@pytest.mark.full
def test_a_mismatch_fails_a_script_that_records_itself(launch, backend, root, fault):
    variables = {"JOB_BACKEND": backend, "NBFLIGHT_POLL_INTERVAL": 2}
    run = launch(sys.executable, HERE / "spawned.py", free_port(), "before", fault, **variables)

    assert run.wait() == 1
    assert "Ending the job. The ranks disagree" in run.output
    (dump,) = Path("nbflight-dumps").glob("*-abort.nbflight")
    assert verdict(dump) == [("mismatch", [0, 1])]


@needs("ipyparallel")
@pytest.mark.full
def test_ipyparallel_hangs_is_aborted_and_goes_on(launch, backend, root, tmp_path):
    variables = {"JOB_BACKEND": backend, "NBFLIGHT_STALL_AFTER": 1, "IPYTHONDIR": tmp_path}
    run = launch(sys.executable, HERE / "parallel.py", free_port(), **variables)
    job = job_in(root)

    wait_for(lambda: "wait_for_file" in str(hang_in(job)), "the hang")
    assert hang_in(job)["culprits"] == [1]
    assert job.client.abort()["stuck"] == []
    assert run.wait() == 0
    assert "raised: ['Aborted', 'Aborted']\nwent on: [2.0, 3.0]" in run.output


@needs("transformers")
@pytest.mark.full
def test_a_hugging_face_trainer_stays_healthy_with_the_same_loss(launch):
    torchrun = sys.executable, "-m", "torch.distributed.run"
    offline = {"HF_HUB_OFFLINE": 1, "HF_HUB_DISABLE_TELEMETRY": 1}
    assert launch(*torchrun, *one_host(), HERE / "trainer.py", "bare", **offline).wait() == 0
    assert launch(*RUN, "--out", "out", *one_host(), HERE / "trainer.py", "recorded", **offline).wait() == 0

    assert float(Path("recorded").read_text()) == float(Path("bare").read_text()) > 0
    recording = nbflight.load("out")
    assert recording.diagnose().status == "healthy"
    assert len(recording.operations) >= 2 * 4
