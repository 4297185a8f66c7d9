"""Gives a failing exit status to a program that reaches its end with wrong results.

Ranks import this, so it needs neither NumPy nor ZeroMQ.
"""

from __future__ import annotations

import os
import sys
import time
from contextlib import suppress

from nbflight.errors import FlightError
from nbflight.job.client import Client
from nbflight.job.folder import JobFolder
from nbflight.job.messages import JobState
from nbflight.job.settings import Settings
from nbflight.protocol.abort import AbortStep

_PATIENCE_S = 5.0


def stops_for_fault(status: JobState, settings: Settings, epoch: int = 0) -> bool:
    """True if the monitor has stopped the job for a fault after abort number ``epoch``, or is about to."""
    abort = status["abort"]
    if abort and abort["findings"] and abort["epoch"] > epoch:
        return True
    kinds = [finding["kind"] for finding in status["diagnosis"]["findings"]]
    return settings.on_fault == "stop" and "mismatch" in kinds


def exit_if_results_are_wrong(folder: JobFolder, epoch: int) -> None:
    """Called by a rank at the orderly end of its program, which can come before the monitor's next poll.

    ``epoch`` counts the aborts that the rank has gone through.
    """
    if not folder.kind.is_unsupervised or folder.settings.on_fault != "stop" or folder.monitor_is_suspended:
        return
    for stream in (sys.stdout, sys.stderr):  # The monitor's answer may be SIGTERM.
        with suppress(OSError, ValueError, AttributeError):
            stream.flush()
    client = Client(folder, _PATIENCE_S)
    try:
        if not stops_for_fault(client.status(fresh=True), folder.settings, epoch):
            return
    except FlightError:
        return
    try:
        _wait_for_dump(client, epoch)
    finally:
        os._exit(1)  # An exit handler has no other way to set the status.


def _wait_for_dump(client: Client, epoch: int) -> None:
    """In a container the monitor ends with the program."""
    deadline = time.monotonic() + _PATIENCE_S
    while time.monotonic() < deadline:
        abort = client.status()["abort"]
        if abort and abort["epoch"] > epoch and abort["phase"] != AbortStep.DUMP:
            return
        time.sleep(0.05)
