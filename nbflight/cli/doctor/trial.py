"""Runs a recorded collective on two ranks, and says how far they came."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from importlib.util import find_spec
from pathlib import Path

from nbflight.cli.doctor.check import Check
from nbflight.errors import FlightError
from nbflight.job.client import Client
from nbflight.job.folder import JobFolder
from nbflight.protocol.trial import TrialReport

_PATIENCE_S = 120.0
_LEAVING_S = 10.0
_INSTALL = "Install a build of torch 2.11 or later for this driver and GPU, from pytorch.org/get-started."
_DEBUG = "Run `NCCL_DEBUG=INFO nbflight doctor`, and check any NCCL_ and GLOO_ variables that are set."


def run() -> Iterator[Check]:
    if not find_spec("torch"):
        yield Check(
            "FAIL", "torch", "not installed. Replay and `analyze` work without it", "pip install torch"
        )
        return
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        ranks = [stack.enter_context(_start(rank, folder)) for rank in range(2)]
        stack.callback(_end, ranks)
        timer = threading.Timer(_PATIENCE_S, _kill, [ranks])
        timer.start()
        stack.callback(timer.cancel)
        reports = _read(ranks)
        report = reports[1] | reports[0]
        lines = [
            line
            for rank in range(2)
            for line in (folder / f"{rank}").read_text("utf-8", "replace").splitlines()
        ]
        errors = [line for line in lines if "Error" in line] or lines or ["the ranks gave no answer"]
        last_error = errors[-1][:500]
        if "torch" not in report:
            yield Check("FAIL", "torch", f"cannot be imported: {last_error}", _INSTALL)
            return
        built = f"for CUDA {report['cuda']}" if report["cuda"] else "without CUDA"
        yield Check("ok", "torch", f"{report['torch']}, built {built}, with {', '.join(report['backends'])}")
        yield _gpu(report)
        if any(each.get("total") != 2 for each in reports):
            yield Check(
                "FAIL", "collective", f"failed on {report.get('backend', 'the store')}: {last_error}", _DEBUG
            )
            return
        yield Check("ok", "collective", f"an all_reduce of two ranks on {report['backend']}")
        yield _recording(report["job"], last_error)


def _start(rank: int, folder: Path) -> subprocess.Popen[str]:
    command = [sys.executable, "-m", "nbflight.rank.pytorch.trial_rank", str(rank), str(folder / "store")]
    # They are ranks of no other job, and leave nothing behind.
    foreign = ("NBFLIGHT_JOB", "NBFLIGHT_EXEC", "NBFLIGHT_MONITOR", "NBFLIGHT_ON_FINDING")
    own = {"NBFLIGHT_DUMP_PREFIX": f"{folder}/", "NBFLIGHT_STALL_AFTER": str(_PATIENCE_S)}
    environment = {name: value for name, value in os.environ.items() if name not in foreign} | own
    with (folder / f"{rank}").open("w") as errors:
        pipes = subprocess.PIPE
        return subprocess.Popen(command, stdin=pipes, stdout=pipes, stderr=errors, env=environment, text=True)


def _read(ranks: list[subprocess.Popen[str]]) -> list[TrialReport]:
    """Until both have a result. If one ends without, the other would wait for it."""
    reports = [TrialReport(), TrialReport()]

    def follow(rank: subprocess.Popen[str], report: TrialReport) -> None:
        for line in rank.stdout or ():
            if not line.startswith("{"):  # NCCL_DEBUG's, which the user has asked for.
                print(line, end="", file=sys.stderr)
                continue
            report.update(json.loads(line))
            if "total" in report:
                return
        _kill(ranks)

    threads = [threading.Thread(target=follow, args=pair) for pair in zip(ranks, reports, strict=True)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return reports


def _end(ranks: list[subprocess.Popen[str]]) -> None:
    for rank in ranks:
        if rank.stdin:
            rank.stdin.close()
    for rank in ranks:
        with suppress(subprocess.TimeoutExpired):
            rank.wait(_LEAVING_S)
    _kill(ranks)


def _kill(ranks: list[subprocess.Popen[str]]) -> None:
    for rank in ranks:
        rank.kill()


def _gpu(report: TrialReport) -> Check:
    driver = _driver()
    if "gpus" in report and "gpu_problem" not in report:
        return Check("ok", "GPU", f"{report['gpus']}, driver {driver or 'unknown'}")
    if not driver and "gpu_problem" not in report:
        return Check("ok", "GPU", "none, so jobs use Gloo")
    unseen = "torch sees no GPU" if report["cuda"] else "this torch was built without CUDA"
    fix = _INSTALL + " Check CUDA_VISIBLE_DEVICES too." * ("CUDA_VISIBLE_DEVICES" in os.environ)
    return Check("warn", "GPU", f"driver {driver or 'unknown'}, but {report.get('gpu_problem', unseen)}", fix)


def _driver() -> str:
    command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    with suppress(OSError, subprocess.SubprocessError):
        if shutil.which(command[0]):
            return subprocess.check_output(command, text=True, timeout=_LEAVING_S).partition("\n")[0]
    return ""


def _recording(job: str, last_error: str) -> Check:
    fix = "If no other check says why, report this output as a bug."
    if not job:
        return Check("FAIL", "recording", last_error, fix)
    try:
        state = Client(JobFolder(job), 3 * _LEAVING_S).status(fresh=True)
    except FlightError as error:
        return Check("FAIL", "recording", str(error), fix)
    if state["diagnosis"]["status"] != "healthy" or not all(rank["operations"] for rank in state["ranks"]):
        return Check("FAIL", "recording", " ".join(state["verdict"].split()), fix)
    return Check("ok", "recording", "the monitor has seen it on both ranks")
