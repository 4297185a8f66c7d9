"""``nbflight scan``, on real jobs. They are named by process id, since other tests have ranks too."""

import json
import os
import signal
import sys
from pathlib import Path

import psutil
import pytest

import nbflight
from nbflight.cli import main
from nbflight.job.py_spy import find_py_spy
from nbflight.scan import discovery, sampler
from tests.conftest import needs_gpu
from tests.launch.support import free_port, one_host
from tests.support.waiting import wait_for

STUCK = Path(__file__).with_name("stuck.py")
TORCHRUN = sys.executable, "-m", "torch.distributed.run"
pytestmark = pytest.mark.skipif(not find_py_spy(), reason="needs py-spy")


def wait_until_ready(run):
    wait_for(lambda: len(list(Path().glob("ready-*"))) == 3, "the ranks", 180)
    (job,) = [job for job in discovery.unrecorded_jobs() if job[0].parent == run.process.pid]
    return job


def scan(capsys, *words):
    status = main(["scan", "--json", *map(str, words)])
    return status, json.loads(capsys.readouterr().out)


def blamed(report):
    return [(finding["kind"], finding["culprits"]) for finding in report["findings"]]


def line_of(text):
    return next(number for number, line in enumerate(STUCK.read_text().splitlines(), 1) if text in line)


def test_a_rank_that_is_elsewhere(launch, backend, capsys):
    run = launch(*TORCHRUN, *one_host(3), STUCK, "sleeps", JOB_BACKEND=backend)
    pids = [it.pid for it in sorted(wait_until_ready(run), key=lambda it: it.rank)]
    assert "`nbflight scan`" in discovery.offer()

    status, report = scan(capsys, run.process.pid, "-o", "scans/")
    assert (status, blamed(report)) == (1, [("missing", [1])])
    (finding,) = report["findings"]
    assert finding["waiting"] == [0, 2]
    assert f"stuck.py:{line_of('time.sleep')}" in finding["summary"]
    assert finding["cause"]["line"] == line_of('"sleeps"')
    assert report["stacks"][1]["variables"][0]["values"]["step"] == "3"
    assert "hunter2" not in json.dumps(report)
    assert nbflight.load("scans").diagnose().findings[0].summary == finding["summary"]
    assert psutil.STATUS_STOPPED not in [psutil.Process(pid).status() for pid in pids]

    # As on two hosts.
    status, report = scan(capsys, pids[0], pids[2], "-o", "one.nbflight")
    assert (status, report["unseen"]) == (3, [1])
    assert scan(capsys, pids[1], "-o", "other.nbflight")[0] == 3
    assert blamed(nbflight.load("one.nbflight", "other.nbflight").diagnose().to_dict()) == [("missing", [1])]

    os.kill(pids[1], signal.SIGSTOP)
    assert blamed(scan(capsys, *pids)[1]) == [("stopped", [1])]
    assert psutil.Process(pids[1]).status() == psutil.STATUS_STOPPED


@pytest.mark.full
def test_spawned_ranks_that_wait_at_different_lines(launch, backend, capsys):
    run = launch(sys.executable, STUCK, "barrier", free_port(), JOB_BACKEND=backend)
    wait_until_ready(run)
    status, report = scan(capsys, run.process.pid)
    assert (status, blamed(report)) == (1, [("mismatch", [1])])
    assert report["findings"][0]["cause"]["line"] == line_of('"barrier"')


@pytest.mark.full
def test_a_job_that_is_training_gets_no_finding(launch, backend, capsys):
    run = launch(*TORCHRUN, *one_host(3), STUCK, "none", JOB_BACKEND=backend)
    wait_until_ready(run)
    for _ in range(3):
        status, report = scan(capsys, run.process.pid)
        assert (status, report["findings"]) == (3, [])


@pytest.mark.nccl
@needs_gpu
def test_pytorch_is_asked_for_dumps_only_when_told(launch, capsys):
    recorder = {
        "TORCH_FR_BUFFER_SIZE": 100,
        "TORCH_FR_DUMP_TEMP_FILE": "trace_",
        "TORCH_NCCL_DUMP_ON_TIMEOUT": 1,
    }
    variables = {"JOB_BACKEND": "nccl", "TORCH_NCCL_DEBUG_INFO_PIPE_FILE": "pipe_", **recorder}
    run = launch(*TORCHRUN, *one_host(3), STUCK, "sleeps", **variables)
    wait_until_ready(run)
    _, report = scan(capsys, run.process.pid)
    assert [finding["seq"] for finding in report["findings"]] == [None], json.dumps(report)
    assert not list(Path().glob("trace_*"))
    (finding,) = scan(capsys, run.process.pid, "--ask-for-dumps")[1]["findings"]
    assert (finding["culprits"], finding["op"], finding["seq"]) == ([1], "all_reduce", 4)


def test_a_refusal_says_what_to_do(capsys, monkeypatch, tmp_path):
    refusing = tmp_path / "py-spy"
    refusing.write_text(
        "#!/bin/sh\necho 'Permission Denied: Try running again with elevated permissions' >&2"
    )
    refusing.chmod(0o700)
    monkeypatch.setattr(sampler, "find_py_spy", lambda: str(refusing))
    assert main(["scan", str(os.getpid())]) == 2
    assert "SYS_PTRACE" in capsys.readouterr().err


def test_a_process_that_is_not_there(capsys):
    assert main(["scan", "99999999"]) == 2
    assert "there is no process 99999999" in capsys.readouterr().err
