"""Runs the real torchrun as a recorded job, and stays until the recording is safe."""

from __future__ import annotations

import ctypes
import math
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from nbflight.errors import FlightError
from nbflight.job.client import Client
from nbflight.job.exit_status import stops_for_fault
from nbflight.job.folder import ENDING, JobFolder

_STARTUP = Path(__file__).with_name("startup")
_ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_PR_SET_PDEATHSIG = 1


class Outcome(NamedTuple):
    status: int
    recording: str  # Empty when it is on another host, or there is none.


def run(folder: JobFolder, arguments: list[str]) -> Outcome:
    client, received = Client(folder), list[int]()
    for number in (*_ENDING_SIGNALS, signal.SIGUSR1, signal.SIGUSR2):
        if signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
            signal.signal(number, lambda number, _: received.append(number))
    launcher = _start(folder, arguments)
    # When the monitor ends the ranks, torchrun leaves by itself, unless it is told to restart them.
    restarts = "PET_MAX_RESTARTS" in os.environ or any(word.startswith("--max") for word in arguments)
    grace_s = 0 if restarts else folder.settings.abort_wait + 5
    end_at, interrupts = None, 0
    while launcher.poll() is None:
        while received:
            caught = received.pop(0)
            interrupts += caught == signal.SIGINT
            _forward(caught, launcher, client, insists=caught == signal.SIGINT and interrupts > 1)
        if end_at is None and (folder.path / ENDING).exists():
            end_at = time.monotonic() + grace_s
        if end_at is not None and time.monotonic() >= end_at:
            end_at = math.inf
            launcher.terminate()
        folder.ensure_monitor()
        with suppress(subprocess.TimeoutExpired):
            launcher.wait(0.2)
    status = launcher.returncode if launcher.returncode >= 0 else 128 - launcher.returncode
    # Ranks exit with 0 after a mismatch in their last operation, and some do when they are told to end.
    failed = (folder.path / ENDING).exists() or (not status and _has_failed(client))
    return Outcome(status or int(failed), _finish(client))


def _start(folder: JobFolder, arguments: list[str]) -> subprocess.Popen[bytes]:
    environment = {name: value for name, value in os.environ.items() if name != "TORCHELASTIC_RUN_ID"}
    environment["NBFLIGHT_JOB"] = str(folder.path)
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(_STARTUP), os.environ.get("PYTHONPATH")]))
    if folder.abort_after is not None or folder.settings.on_timeout != "report":
        environment["NBFLIGHT_TAKE_OVER"] = "1"
    # In a session of its own, Ctrl-C reaches torchrun only through us, after the dump. It still must
    # not outlive us, so the kernel is asked to send it SIGTERM then.
    return subprocess.Popen(
        [sys.executable, "-m", "torch.distributed.run", *arguments],
        env=environment,
        start_new_session=True,
        preexec_fn=partial(ctypes.CDLL(None).prctl, _PR_SET_PDEATHSIG, int(signal.SIGTERM)),  # noqa: PLW1509 - no threads here.
    )


def _forward(number: int, launcher: subprocess.Popen[bytes], client: Client, insists: bool) -> None:
    """A rank that is blocked in a collective ignores SIGINT, so a second Ctrl-C has the monitor end it."""
    if number in _ENDING_SIGNALS:
        with suppress(FlightError):
            client.seal(f"nbflight run received {signal.Signals(number).name}.", end=insists)
            if insists:
                return
    launcher.send_signal(number)


def _has_failed(client: Client) -> bool:
    try:
        return stops_for_fault(client.status(fresh=True), client.folder.settings)
    except FlightError:
        return False


def _finish(client: Client) -> str:
    try:
        recording = client.finish()
    except FlightError as error:  # The monitor then keeps the folder as a black box.
        print(f"nbflight: {error}", file=sys.stderr)
        return ""
    client.stop()
    return recording
