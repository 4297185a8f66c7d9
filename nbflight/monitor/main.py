"""The monitor process: its loop, its role on this host, and its end."""

from __future__ import annotations

import os
import resource
import select
import signal
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING

from nbflight.diagnosis.findings import Diagnosis
from nbflight.errors import FlightError
from nbflight.formats import nbflight_file
from nbflight.job import ended_jobs, link, processes, registry, state
from nbflight.job.folder import DESCRIPTION, LAST_RECORDING, MONITOR, OVER, SOCKET, JobFolder
from nbflight.job.messages import DumpLabel, Outcome
from nbflight.monitor import black_box
from nbflight.monitor.head import Head
from nbflight.monitor.journal import Journal
from nbflight.monitor.local.host import Host
from nbflight.monitor.local.restore import FolderBackup
from nbflight.monitor.server import Server

if TYPE_CHECKING:
    from nbflight.monitor.multihost.hub import Hub
    from nbflight.monitor.multihost.limited import LimitedRelay
    from nbflight.monitor.multihost.relay import Relay

_HURRIED_S = 0.005
_ORPHAN_GRACE_S = 1.0
_CLEANING_S = 30.0
_SHOW_LIFE_S = 5.0
# Schedulers send these to every process of a job, some time before SIGKILL.
_WARNING_SIGNALS = (
    signal.SIGTERM,
    signal.SIGHUP,
    signal.SIGINT,
    signal.SIGUSR1,
    signal.SIGUSR2,
    signal.SIGXCPU,
)


class Monitor:
    def __init__(self, folder: JobFolder) -> None:
        self._folder = folder
        self._changed = threading.Condition()
        self._poller = select.poll()
        self._alarm_clock, self._wake = os.pipe()
        self._poller.register(self._alarm_clock, select.POLLIN)
        self._signals: list[int] = []
        for number in _WARNING_SIGNALS:
            signal.signal(number, self._note_signal)
        with suppress(OSError):
            folder.write(MONITOR, {"identity": processes.identity(os.getpid())})
        self._backup = FolderBackup(folder)
        self._was_deleted = False
        self._stopped = False
        self._shown_at = 0.0
        self._linked: link.Link = {}
        self._hub: Hub | None = None
        self._relay: Relay | None = None
        self._limited: LimitedRelay | None = None  # Beside the head, where a relay takes the head's place.
        with self._changed:
            self._journal = Journal(folder)
            self._host = Host(folder, self._poller)
            self._head = Head(self._host, self._journal, self._changed)
            self._follow_link()
            self._backup.missing([])
        self._server = Server(folder, self._answer)

    def _note_signal(self, number: int, _frame: object) -> None:
        self._signals.append(number)
        os.write(self._wake, b".")

    def _answer(self, call: str, arguments: Mapping[str, object]) -> object:
        if call == "stop":
            self._head.settle()
            self._deliver_final_state(was_stopped=True)
            self._stopped = True
        if call == "finish" and self._limited:
            self._limited.settle()
        if call in ("stop", "abort"):
            os.write(self._wake, b".")
        return None if call == "stop" else (self._relay or self._head).answer(call, arguments)

    def run(self) -> None:
        polled_at = time.monotonic()
        woken: set[int] = set()
        cleaner = threading.Thread(target=self._clean, daemon=True)
        cleaner.start()
        while not self._stopped and self._keep_folder():
            elapsed_s, polled_at = time.monotonic() - polled_at, time.monotonic()
            with self._changed:
                self._poll(elapsed_s, woken)
            if polled_at - self._shown_at > _SHOW_LIFE_S:
                self._shown_at = polled_at
                self._folder.show_life()
            if self._job_is_over() and self._leave():
                break
            woken = self._sleep(polled_at)
        self._head.settle()
        self._host.close()
        self._journal.flush()
        self._server.finish()
        if self._stopped or not (self._folder.path / DESCRIPTION).exists():
            self._folder.remove()  # Whoever removed the job may have raced with a last write of ours.
        cleaner.join(_CLEANING_S)

    def _clean(self) -> None:
        with suppress(OSError):
            black_box.clean(self._folder.path.parent, self._folder.directory)

    def _keep_folder(self) -> bool:
        """Restore what has been deleted of the folder. False if it is gone and the job has no use for it."""
        folder = self._folder
        with self._changed:
            ranks = list(self._host.ranks.values())
            if not (missing := self._backup.missing(ranks)):
                return True
            with suppress(OSError):  # They may have ended since the last poll.
                self._host.check({rank.rank for rank in ranks})
            if all(rank.over for rank in ranks) and not (folder.kind.spans_attempts and folder.owner_lives()):
                return DESCRIPTION not in missing
            with suppress(OSError, FlightError):  # The next poll tries again.
                self._backup.restore(missing, ranks)
                if SOCKET in missing:
                    self._server = Server(folder, self._answer)
            if not self._was_deleted and not self._stopped:
                self._was_deleted = True
                self._journal.say(
                    f"Warning: {folder.path} was deleted. The job goes on and is still watched, but its "
                    "rings will not outlive a crash of all its processes."
                )
                self._dump("deleted", "The job's folder was deleted.")
        return True

    def _dump(self, label: DumpLabel, reason: str) -> None:
        """A relay has sent its rings to the hub, which dumps them if this host falls silent."""
        if not self._relay and self._host.ranks and not self._journal.end_reason:
            self._head.dumps.start(label, reason)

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
            if self._limited:
                self._limited.poll(elapsed_s)
            (self._relay or self._head).poll(elapsed_s)
            if self._signals:
                name = signal.Signals(self._signals[0]).name
                self._signals = []
                self._dump("signal", f"The job received {name}.")
        except Exception as error:
            # Dump and Abort matter most when things go wrong, so a fault in one poll ends nothing.
            self._journal.warn_of(error)

    def _follow_link(self) -> None:
        """Become the hub of other hosts, or a relay, once the ranks have found out which."""
        wanted = link.wanted(self._folder, [rank.rank for rank in self._host.ranks.values()]) or self._linked
        self._head.tracker.spans_hosts = bool(wanted) or self._host.spans_hosts
        if wanted == self._linked:
            return
        from nbflight.monitor.multihost.hub import Hub
        from nbflight.monitor.multihost.limited import LimitedRelay
        from nbflight.monitor.multihost.relay import Relay

        if former := self._hub or self._relay or self._limited:
            former.close()
        if self._relay or wanted["role"] == "relay":
            self._host.rewind()
        self._linked = wanted
        self._hub = self._relay = self._limited = None
        try:
            if wanted["role"] == "relay":
                self._relay = Relay(wanted, self._host, self._journal, self._changed)
            elif wanted["role"] == "limited":
                self._limited = LimitedRelay(wanted, self._host, self._journal, self._changed)
            else:
                self._hub = Hub(wanted, self._head)
        except FlightError as error:
            self._journal.say(f"Warning: {error}")
        self._head.tracker.relayed = self._relay is not None

    def _job_is_over(self) -> bool:
        if self._folder.owner_lives():
            return False
        with self._changed:
            return self._folder.kind.ends_with_owner or (
                self._host.over
                and (self._relay or self._head).settled
                and (self._limited is None or self._limited.settled)
            )

    def _leave(self) -> bool:
        folder = self._folder
        with suppress(OSError), registry.locked(folder.path.parent), self._changed:
            self._host.check()
            if folder.kind.ranks_join and not self._host.over:
                return False  # Someone has joined since.
            if folder.kind.ranks_join:
                (folder.path / OVER).touch()
        if folder.kind.ends_with_owner:
            self._keep_last_recording()
            self._head.tracker.diagnoser.is_frozen = lambda: True
            self._end_orphans()
            self._head.settle()
        else:
            with suppress(FlightError, FileNotFoundError):  # The folder may have been removed meanwhile.
                (self._relay or self._head).finish()
            self._head.settle()
        if self._host.ranks and (folder.kind.ends_with_owner or (not self._relay and self._head.crashed)):
            self._keep_last_recording()
            crash_dump = ""
            with suppress(FlightError):  # The job folder may be in memory, and go with the job's allocation.
                crash_dump = black_box.save(folder, folder.directory)
            self._deliver_final_state(crash_dump=crash_dump)
            with suppress(OSError):
                (folder.path / OVER).touch()
            self._clean()
        else:
            self._deliver_final_state()
            folder.remove()
        return True

    def _deliver_final_state(self, was_stopped: bool = False, crash_dump: str = "") -> None:
        root = self._folder.path.parent
        if not ended_jobs.is_wanted(root):
            return
        if self._relay:
            text = "This host's ranks have ended. The job's verdict is on rank 0's host."
            outcome = Outcome(how="ended", text=text, time_ns=time.time_ns(), recording="")
            final = state.ended(state.bare_state(self._folder, Diagnosis("inconclusive", 0)), outcome)
        else:
            final = self._head.final_state(was_stopped, crash_dump)
        ended_jobs.deliver(root, final)

    def _keep_last_recording(self) -> None:
        """The monitor knows more than the rings do: how and in which order the processes ended."""
        path = self._folder.path / LAST_RECORDING
        with suppress(OSError, FlightError):
            # Writing would make the folder again if its owner has just removed it.
            if not path.exists() and (self._folder.path / DESCRIPTION).exists():
                nbflight_file.write(self._head.tracker.snapshot()[0], path)

    def _end_orphans(self) -> None:
        deadline = time.monotonic() + 10 * _ORPHAN_GRACE_S
        with suppress(OSError), self._changed:
            self._host.end_ranks(_ORPHAN_GRACE_S)
            while not self._host.gone and time.monotonic() < deadline:
                time.sleep(0.02)
                self._host.check()


def main(path: str) -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, ())  # Whoever started this process may have blocked some.
    # Each rank takes three descriptors, and a host may have hundreds of ranks.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    try:
        monitor = Monitor(JobFolder(path))
    except (FlightError, FileNotFoundError):
        return  # The job ended while this process was starting.
    monitor.run()
    os._exit(0)  # A thread may be stuck on a disk or a GPU, and nothing here is left to save.
