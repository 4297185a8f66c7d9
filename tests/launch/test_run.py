"""``nbflight run``, with the real torchrun."""

import os
import signal
from pathlib import Path

import pytest

import nbflight
from nbflight.cli import main
from nbflight.cli.launch.run import _split
from tests.launch.support import JOB, RUN, hang_in, job_in, one_host, verdict
from tests.monitor.support import is_running, listening_ports, monitors
from tests.support.waiting import wait_for


def test_a_healthy_script_runs_as_it_would_without(launch, backend, root):
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text("import sys; sys.customized = 'customized'")
    site = os.pathsep.join(filter(None, [str(Path("site").absolute()), os.environ.get("PYTHONPATH")]))
    options = *one_host(), "--out", "my runs"
    run = launch(*RUN, *options, JOB, "healthy", "--out", "x", JOB_BACKEND=backend, PYTHONPATH=site, RANK=0)

    assert run.wait() == 0
    assert Path("seen-1").read_text() == f"['healthy', '--out', 'x'] customized {site} False\n"
    recording = nbflight.load("my runs")
    assert (recording.diagnose().status, recording.job.attempt) == ("healthy", 0)
    assert [rank.state for rank in recording.ranks] == ["exited", "exited"]
    assert [recording.signatures[number].op for number in recording.operations["signature"]].count(
        "all_reduce"
    ) == 6
    assert list(root.iterdir()) == []


def test_a_hang_is_printed_withdrawn_and_kept_at_ctrl_c(launch, backend, root):
    run = launch(*RUN, "--stall-after", 1, "--out", "out", *one_host(), JOB, "skip", JOB_BACKEND=backend)
    run.wait_for_output("Rank 1 has not called all_reduce #")
    job = job_in(root)
    first = hang_in(job)
    assert listening_ports(monitors(root)[0]) == []
    pids = [rank["pid"] for rank in job.client.status()["ranks"]]

    Path("go").touch()
    wait_for(lambda: hang_in(job)["seq"] == first["seq"] + 2, "the second hang")
    assert "withdrawn" in run.output.partition("has not called all_reduce")[2]
    run.process.send_signal(signal.SIGINT)
    run.wait_for_output("closing signal SIGINT")
    run.process.send_signal(signal.SIGINT)

    assert run.wait() != 0
    assert verdict("out") == [("missing", [1])]
    assert not any(map(is_running, pids))


@pytest.mark.full
def test_on_hang_abort_ends_a_suspected_hang_after_the_time_given(launch, backend):
    patience = 6 if backend == "gloo" else 30  # Longer than making the group takes.
    options = "--on-hang", "abort", "--abort-after", patience, "--stall-after=1", "--max-restarts", 3
    run = launch(*RUN, *one_host(), *options, JOB, "skip", JOB_BACKEND=backend)

    assert run.wait() != 0
    assert f"The hang has lasted {patience} s" in run.output
    recording = nbflight.load("nbflight-dumps")
    (finding,) = recording.diagnose().findings
    assert (finding.kind, recording.job.attempt) == ("missing", 0)
    assert recording.job.taken_ns - finding.since_ns >= patience * 1e9
    assert finding.summary in run.output.partition("The job was ended.")[2]


@pytest.mark.full
def test_a_mismatch_ends_a_job_that_would_train_on(launch, backend):
    run = launch(*RUN, *one_host(), JOB, "mismatch", JOB_BACKEND=backend)

    assert run.wait() == 1
    assert "Ending the job. The ranks disagree" in run.output
    assert verdict("nbflight-dumps") == [("mismatch", [0, 1])]


@pytest.mark.full
def test_torchrun_restarts_the_ranks_that_a_mismatch_ended(launch, backend):
    run = launch(*RUN, *one_host(), "--max-restarts", 1, JOB, "mismatch", JOB_BACKEND=backend)

    assert run.wait() == 0
    (first,) = Path("nbflight-dumps").glob("*-abort.nbflight")
    (second,) = Path("nbflight-dumps").glob("*-end.nbflight")
    assert (verdict(first), verdict(second)) == ([("mismatch", [0, 1])], [])
    assert nbflight.load(second).job.attempt == 1


@pytest.mark.parametrize(
    ("options", "status"), [((), 1), pytest.param(("--on-hang", "report"), 0, marks=pytest.mark.full)]
)
def test_a_mismatch_in_the_last_operation_fails_the_job_unless_it_is_only_watched(
    launch, backend, options, status
):
    variables = {"JOB_BACKEND": backend, "NBFLIGHT_POLL_INTERVAL": 60}  # The ranks end before a poll.
    run = launch(*RUN, *options, *one_host(), JOB, "mismatch-last", **variables)

    assert run.wait() == status
    assert "[mismatch]" in run.output


@pytest.mark.full
def test_pytorchs_timeout_still_ends_the_job_after_the_dump(launch, backend):
    # After an NCCL timeout PyTorch sleeps four times this long before it ends the process.
    variables = {"JOB_BACKEND": backend, "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": 1000}
    run = launch(*RUN, "--stall-after", 1, "--out", "out", *one_host(), JOB, "timeout", **variables)

    assert run.wait() == 1
    assert ("Timed out" if backend == "gloo" else "Watchdog caught") in run.output
    assert "Ending the job" not in run.output
    (dump,) = Path("out").glob("*-timeout.nbflight")
    assert verdict(dump) == verdict("out") == [("missing", [1])]


@pytest.mark.full
def test_a_death_is_the_cause_and_attempts_are_kept_apart(launch, backend):
    run = launch(*RUN, "--out", "out", *one_host(3), "--max-restarts", 1, JOB, "die", JOB_BACKEND=backend)

    assert run.wait() == 0
    first, second = sorted(Path("out").glob("*-end.nbflight"))
    assert [nbflight.load(path).job.attempt for path in (first, second)] == [0, 1]
    assert (verdict(first), verdict(second)) == ([("dead", [1])], [])
    assert not {rank.pid for rank in nbflight.load(first).ranks} & {
        rank.pid for rank in nbflight.load(second).ranks
    }


@pytest.mark.full
def test_ending_a_job_ends_a_loaders_stuck_worker(launch, root):
    code = """
import os, pathlib, time, torch
def stuck(_):
    pathlib.Path(f"worker-{os.getpid()}").touch()
    time.sleep(1000)
next(iter(torch.utils.data.DataLoader([0], num_workers=1, collate_fn=stuck, multiprocessing_context="fork")))
"""
    Path("loading.py").write_text(code)
    run = launch(*RUN, *one_host(1), "loading.py")
    (mark,) = wait_for(lambda: list(Path().glob("worker-*")), "the worker")
    job_in(root).client.abort()

    assert run.wait() != 0
    wait_for(lambda: not is_running(int(mark.name.partition("-")[2])), "the worker to end")


def test_a_killed_wrapper_leaves_its_recording_and_no_process(launch, root):
    Path("idle.py").write_text("import time; time.sleep(1000)")
    run = launch(*RUN, "--out", "out", *one_host(), "idle.py")
    job = job_in(root)
    job.wait_for_states("running", "running")
    pids = [rank["pid"] for rank in job.client.status()["ranks"]]

    run.process.kill()

    wait_for(lambda: not monitors(root) and not any(map(is_running, pids)), "everything to end")
    assert nbflight.load("out").world_size == 2


@pytest.mark.parametrize(
    ("words", "ours", "torchruns", "script"),
    [
        ("--standalone t.py --out x", "", "--standalone", "t.py --out x"),
        ("--nnodes=1 --out o -m pkg.train -h", "--out o", "--nnodes=1 -m", "pkg.train -h"),
        ("--stall_after=2 --no_python sh --out", "--stall-after=2", "--no_python", "sh --out"),
        ("--a-new-switch t.py --out x", "", "--a-new-switch", "t.py --out x"),
        ("--run-path --role x -- t.py", "", "--role x", "t.py"),
    ],
)
def test_arguments_go_to_their_owners(words, ours, torchruns, script):
    assert _split(words.split()) == (ours.split(), torchruns.split(), script.split())


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("--nproc-per-node 2", "name the script"),
        ("--abort-after 3 t.py", "needs --on-hang abort"),
        ("--out o env X=1 launch", "Use: nbflight exec --out o -- env X=1 launch"),
        ("--out taken t.py", "is not a folder to write to"),
    ],
)
def test_misuse_gets_one_line(words, complaint, capsys, root):
    Path("taken").touch()
    assert main(["run", *words.split()]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert complaint in line
    assert list(root.iterdir()) == []
