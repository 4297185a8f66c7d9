"""The monitor process: its loop, its role on this host, and its end."""

from __future__ import annotations

import os
import resource
import select
import threading
import time
import traceback
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from nbflight.errors import FlightError
from nbflight.formats import nbflight_file
from nbflight.monitor import jobs, link
from nbflight.monitor.head import Head
from nbflight.monitor.host import Host
from nbflight.monitor.journal import Journal
from nbflight.monitor.server import Server

if TYPE_CHECKING:
    from nbflight.monitor.hub import Hub
    from nbflight.monitor.relay import Relay

_HURRIED_S = 0.005
_ORPHAN_GRACE_S = 1.0


class Monitor:
    def __init__(self, folder: jobs.JobFolder) -> None:
        self._folder = folder
        self._changed = threading.Condition()
        self._poller = select.poll()
        self._alarm_clock, self._wake = os.pipe()
        self._poller.register(self._alarm_clock, select.POLLIN)
        self._stopped = False
        self._errors: set[str] = set()
        self._linked: dict[str, Any] = {}
        self._hub: Hub | None = None
        self._relay: Relay | None = None
        with self._changed:
            self._journal = Journal(folder)
            self._host = Host(folder, self._poller)
            self._head = Head(self._host, self._journal, self._changed)
            self._follow_link()
        self._server = Server(folder, self._answer)

    def _answer(self, call: str, arguments: dict[str, Any]) -> Any:
        if call == "stop":
            self._head.dumps.settle()
            self._stopped = True
        if call in ("stop", "abort"):
            os.write(self._wake, b".")
        return None if call == "stop" else (self._relay or self._head).answer(call, arguments)

    def run(self) -> None:
        polled_at, woken = time.monotonic(), set[int]()
        while not self._stopped and (self._folder.path / jobs.DESCRIPTION).exists():
            elapsed_s, polled_at = time.monotonic() - polled_at, time.monotonic()
            with self._changed:
                self._poll(elapsed_s, woken)
            if self._job_is_over() and self._leave():
                break
            woken = self._sleep(polled_at)
        self._host.close()
        self._journal.flush()
        self._server.finish()
        if not (self._folder.path / jobs.DESCRIPTION).exists():
            self._folder.remove()  # Whoever removed the job may have raced with a last write of ours.

    def _sleep(self, polled_at: float) -> set[int]:
        interval_s = self._folder.settings.poll_interval
        left_s = (
            _HURRIED_S if (self._relay or self._head).hurry else polled_at + interval_s - time.monotonic()
        )
        woken = {descriptor for descriptor, _ in self._poller.poll(max(left_s, _HURRIED_S) * 1000)}
        if self._alarm_clock in woken:
            os.read(self._alarm_clock, 4096)
            time.sleep(_HURRIED_S)  # Let the request that woke us begin.
        return woken

    def _poll(self, elapsed_s: float, woken: set[int]) -> None:
        try:
            self._host.check(self._host.ranks_behind(woken))
            self._follow_link()
            (self._relay or self._head).poll(elapsed_s)
        except Exception as error:
            # Dump and Abort matter most when things go wrong, so a fault in one poll ends nothing.
            frame = traceback.extract_tb(error.__traceback__)[-1]
            where = f"{frame.filename}:{frame.lineno}"
            if where not in self._errors and (self._folder.path / jobs.DESCRIPTION).exists():
                self._errors.add(where)
                self._journal.say(f"Warning: the monitor met an error at {where} and goes on: {error!r}")

    def _follow_link(self) -> None:
        """Become the hub of other hosts, or a relay, once the ranks have found out which."""
        wanted = link.wanted(self._folder, [rank.rank for rank in self._host.ranks.values()]) or self._linked
        self._head.watch.spans_hosts = bool(wanted) or self._host.spans_hosts
        if wanted == self._linked:
            return
        from nbflight.monitor.hub import Hub
        from nbflight.monitor.relay import Relay

        if former := self._hub or self._relay:
            former.close()
        if self._relay or wanted["role"] == "relay":
            self._host.rewind()
        self._linked, self._hub, self._relay = wanted, None, None
        try:
            if wanted["role"] == "relay":
                self._relay = Relay(wanted, self._host, self._journal, self._changed)
            else:
                self._hub = Hub(wanted, self._head)
        except FlightError as error:
            self._journal.say(f"Warning: {error}")
        self._head.watch.relayed = self._relay is not None

    def _job_is_over(self) -> bool:
        if self._folder.owner_lives():
            return False
        with self._changed:
            return self._folder.kind == "notebook" or (
                self._host.over and (self._relay or self._head).settled
            )

    def _leave(self) -> bool:
        folder = self._folder
        with suppress(OSError), jobs.locked(folder.path.parent), self._changed:
            self._host.check()
            if folder.kind == "script" and not self._host.over:
                return False  # Someone has joined since.
            if folder.kind == "script":
                (folder.path / jobs.OVER).touch()
        if folder.kind == "notebook":
            self._keep_last_recording()
            self._end_orphans()
        else:
            with suppress(FlightError, FileNotFoundError):  # The folder may have been removed meanwhile.
                (self._relay or self._head).finish()
        if self._host.ranks and (folder.kind == "notebook" or (not self._relay and self._head.crashed)):
            self._keep_last_recording()
            with suppress(OSError):
                (folder.path / jobs.OVER).touch()
        else:
            folder.remove()
        return True

    def _keep_last_recording(self) -> None:
        """The monitor knows more than the rings do: how and in which order the processes ended."""
        path = self._folder.path / jobs.LAST_RECORDING
        with suppress(OSError, FlightError):
            # Writing would make the folder again if its owner has just removed it.
            if not path.exists() and (self._folder.path / jobs.DESCRIPTION).exists():
                nbflight_file.write(self._head.watch.snapshot()[0], path)

    def _end_orphans(self) -> None:
        deadline = time.monotonic() + 10 * _ORPHAN_GRACE_S
        with suppress(OSError), self._changed:
            self._host.end_ranks(_ORPHAN_GRACE_S)
            while not self._host.gone and time.monotonic() < deadline:
                time.sleep(0.02)
                self._host.check()


def main(path: str) -> None:
    # Each rank takes three descriptors, and a host may have hundreds of ranks.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    try:
        monitor = Monitor(jobs.JobFolder(path))
    except (FlightError, FileNotFoundError):
        return  # The job ended while this process was starting.
    monitor.run()
    os._exit(0)  # A thread may be stuck on a disk or a GPU, and nothing here is left to save.
