"""Asks a job's monitor for things: one JSON request and one reply on each connection to its socket."""

from __future__ import annotations

import json
import os
import socket
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from nbflight.errors import FlightError
from nbflight.job.dump_writers import deliver_now
from nbflight.job.folder import SOCKET, JobFolder
from nbflight.job.messages import AbortReport, JobOverview, JobState, RecoveryReport, Reply
from nbflight.protocol.inspection import Inspected

PATIENCE_S = 60.0
_MAX_ADDRESS_BYTES = 100


@contextmanager
def socket_address(folder: JobFolder) -> Iterator[str]:
    """A name for the monitor's socket that is short enough to be a Unix socket's address."""
    path = str(folder.path / SOCKET)
    descriptor = os.open(folder.path, os.O_RDONLY)
    try:
        yield path if len(os.fsencode(path)) < _MAX_ADDRESS_BYTES else f"/proc/self/fd/{descriptor}/{SOCKET}"
    finally:
        os.close(descriptor)


def patience(folder: JobFolder, call: str) -> float:
    """The longest that a monitor which works can take over a call."""
    settings = folder.settings
    extra = settings.rescue_wait + 2 * settings.abort_wait if call == "abort" else 0
    return PATIENCE_S + 2 * settings.dump_deadline + extra


class Client:
    """Blocking and thread-safe. It waits for a monitor that is starting, and restarts a dead one."""

    def __init__(self, folder: JobFolder, patience_s: float | None = None) -> None:
        """``patience_s`` is for a caller that would rather have no answer than wait for one."""
        self.folder = folder
        self._patience_s = patience_s

    def status(self, fresh: bool = False) -> JobState:
        """With ``fresh``, the diagnosis covers every operation that was issued before this call."""
        status: JobState = self.call("status", fresh=True) if fresh else self.call("status")
        return status

    def overview(self) -> JobOverview:
        overview: JobOverview = self.call("overview")
        return overview

    def dump(self, path: str | os.PathLike[str] | None = None) -> str:
        """Write all ranks to one file, and return its path."""
        return str(self.call("dump", path=str(Path(path).expanduser().absolute()) if path else None))

    def abort(self, reason: str = "the user asked for it") -> AbortReport:
        """Returns when the abort is done, and raises if it failed. A call during an abort joins it."""
        state: AbortReport = self.call("abort", reason=reason)
        if state["error"]:
            raise FlightError(f"the abort failed: {state['error']}")
        return state

    def view(self, query: Mapping[str, object]) -> Any:
        """The answer of ``view.feed.Feed``, which has the types."""
        return self.call("view", query=query)

    def inspect(self, expression: str = "", ranks: list[int] | None = None, frame: int = 0) -> Inspected:
        """Evaluate the expression on the ranks, or without one list the variables that differ."""
        inspected: Inspected = self.call(
            "inspect", expression=expression, ranks=ranks, frame=frame, only_reads=False
        )
        return inspected

    def stacks(self) -> object:
        """Each rank's stack and the summaries of its variables, as JSON."""
        return self.call("stacks")

    def desync(self) -> str:
        return str(self.call("desync"))

    def mark(self, kind: str, text: str = "", number: int = 0) -> None:
        self.call("mark", kind=kind, text=text, number=number)

    def recovered(self, report: RecoveryReport) -> None:
        self.call("recovered", report=report)

    def dismiss(self) -> None:
        """End the notices that an abort has left."""
        self.call("dismiss")

    def rank_ended(self, rank: int, returncode: int) -> None:
        """Tell how a rank's process ended, which only its parent knows for sure."""
        self.call("rank_ended", rank=rank, returncode=returncode)

    def seal(self, reason: str, end: bool) -> None:
        """Dump the job before it is ended from outside. With ``end``, the monitor ends the ranks too."""
        self.call("seal", reason=reason, end=end)

    def finish(self) -> str:
        """This host's ranks have ended. Returns the path of the job's recording, if it has one."""
        return str(self.call("finish"))

    def stop(self) -> None:
        """End the monitor and remove the job's folder. Harmless when the job is over."""
        deliver_now()
        with suppress(FlightError):
            self.call("stop")
        self.folder.remove()

    def call(self, call: str, **arguments: object) -> Any:
        request = json.dumps({"call": call, "arguments": arguments}).encode() + b"\n"
        deadline = time.monotonic() + (self._patience_s or patience(self.folder, call))
        while (reply := self._exchange(request, deadline)) is None:
            if not (self.folder.running or self.folder.wait_until_restored()):
                raise FlightError(f"job {self.folder.id} has ended")
            if time.monotonic() > deadline:
                raise FlightError(f"the monitor of job {self.folder.id} does not answer")
            self.folder.ensure_monitor()
            time.sleep(0.03)
        if "error" in reply:
            raise FlightError(reply["error"])
        return reply["result"]

    def _exchange(self, request: bytes, deadline: float) -> Reply | None:
        try:
            with socket.socket(socket.AF_UNIX) as connection, socket_address(self.folder) as address:
                connection.settimeout(max(deadline - time.monotonic(), 0.1))
                connection.connect(address)
                connection.sendall(request)
                with connection.makefile("rb") as stream:
                    reply: Reply = json.loads(stream.readline())
                    return reply
        except (OSError, ValueError):
            return None
