"""The monitor's picture of the job: takes batches from all hosts, and keeps attempts apart.

Everything here is used with ``changed`` held.
"""

from __future__ import annotations

import signal
import threading
import time
from collections.abc import Callable, Container
from dataclasses import dataclass, field

from nbflight.diagnosis.findings import Diagnosis, Finding
from nbflight.monitor.diagnoser import Diagnoser
from nbflight.monitor.journal import Journal
from nbflight.monitor.local.host import Batch, Host, HostOrders
from nbflight.monitor.local.probes import NativeStack
from nbflight.protocol.messages import About
from nbflight.recording.collector.collector import Collector
from nbflight.recording.collector.rank_process import RankProcess
from nbflight.recording.model import Job, Mark, Recording

_FULL_WINDOWS = 64  # Up to this many ranks, the monitor holds as many operations of each as its ring does.
_MIN_WINDOW = 256


@dataclass(eq=False)
class Origin:
    """A host that batches come from."""

    name: str
    is_limited: bool = False  # It does not have this host's key, so it may be anyone.
    offset_ns: int = 0
    keys: list[str] = field(default_factory=list)
    batches: int = 0
    sampled: int = 0
    silent_s: float = 0.0
    unreachable: bool = False


class JobTracker:
    def __init__(self, host: Host, journal: Journal, changed: threading.Condition) -> None:
        self.host = host
        self.folder = host.folder
        self.journal = journal
        self.changed = changed
        self.host_orders = HostOrders(orders=host.orders)
        self.remotes: dict[str, Origin] = {}
        self.here = Origin("this host")
        self.piped: set[int] = set()
        self.native: dict[int, NativeStack] = {}
        self.on_attempt_end: Callable[[], None] = lambda: None
        self.spans_hosts = False
        self.relayed = False  # This host has become a relay, and what its rings hold goes to the hub.
        self._known: set[str] = set()
        self._snapshot: tuple[Recording, Diagnosis] | None = None
        self._begin(journal.attempt, self.folder.world_size)
        self.diagnoser = Diagnoser(self.collector, changed)
        # What the ranks do while they are being ended from outside is no fault of theirs.
        self.diagnoser.is_frozen = lambda: bool(journal.end_reason)

    def _begin(self, attempt: int, world_size: int) -> None:
        folder = self.folder
        journal = self.journal
        buffer_size = folder.settings.buffer_size
        job = Job(folder.id, folder.name, attempt, stall_after_s=folder.settings.stall_after)
        window = min(buffer_size, max(_MIN_WINDOW, _FULL_WINDOWS * buffer_size // max(world_size, 1)))
        self.collector = Collector(job, world_size, window, launched=folder.kind.has_launcher)
        self.unverified: set[int] = set()  # Ranks that a limited link has reported on in this attempt.
        if attempt > journal.attempt:
            self.host_orders.orders = {}
            self.host_orders.end_rings = []
            journal.begin_attempt(attempt)
        for mark in journal.marks:
            self.collector.mark(mark)
        if order := self.host_orders.orders.get("abort"):
            self.collector.mark(Mark(order["time_ns"], "abort", order["reason"], order["epoch"]))

    @property
    def epoch(self) -> int:
        """How many aborts have begun. The rings' orders tell it too, in case the journal is lost."""
        known = (self.host_orders.orders.get("abort"), self.journal.abort)
        return max((abort["epoch"] for abort in known if abort), default=0)

    @property
    def diagnosis(self) -> Diagnosis:
        return self.diagnoser.diagnosis

    def processes(self) -> list[RankProcess]:
        return sorted(self.collector.by_rank.values(), key=lambda process: process.rank)

    def is_verified(self, finding: Finding) -> bool:
        """False if it rests on records that came over a limited link."""
        return self.unverified.isdisjoint([*finding.culprits, *finding.waiting, *dict(finding.evidence)])

    def refresh(self, suspects: Container[int] = ()) -> None:
        if not self.relayed:
            self.host.check(suspects)
            self.take({self.here: self.host.read()})

    def take(self, batches: dict[Origin, Batch]) -> None:
        """Batches of several hosts cost little more together than one does alone."""
        updates = [it for origin, batch in batches.items() if not origin.is_limited for it in batch.updates]
        arrivals = [(key, update.about) for key, update in updates if update.about and key not in self._known]
        if any(self._ends_attempt(about) for _, about in arrivals):
            self._apply(batches)  # The last records of the attempt that ends.
        for key, about in arrivals:
            self._admit(key, about)
        for batch in (batch for origin, batch in batches.items() if origin.is_limited):
            self._admit_limited(batch)
        self._apply(batches)
        for origin, batch in batches.items():
            self._note_batch(origin, batch)
        self._snapshot = None
        self.changed.notify_all()

    def _apply(self, batches: dict[Origin, Batch]) -> None:
        collector = self.collector
        now_ns = time.time_ns()
        collector.spans_hosts = self.spans_hosts
        for origin, batch in batches.items():
            # A limited peer may leave a ring out. That ring's rank must still fall silent with it.
            kept = [key for key in origin.keys if origin.is_limited and key in collector.processes]
            origin.keys = list(dict.fromkeys([*kept, *(key for key, _ in batch.updates)]))
            for known in self._processes_of(origin):
                known.offset_ns = origin.offset_ns
        collector.add([update for batch in batches.values() for update in batch.updates])
        changes = [change for batch in batches.values() for change in batch.health.items()]
        # Of ends seen together, those by SIGTERM come last: they are the launcher's answer to the others.
        changes.sort(key=lambda change: (change[1].since_ns, change[1].returncode == -signal.SIGTERM))
        for key, health in changes:
            if process := collector.processes.get(key):
                process.torn_down |= bool(self.journal.end_reason) and not process.ended_ns
                collector.set_health(process, health, now_ns)

    def _processes_of(self, origin: Origin) -> list[RankProcess]:
        return [process for key in origin.keys if (process := self.collector.processes.get(key))]

    def _note_batch(self, origin: Origin, batch: Batch) -> None:
        origin.batches += 1
        origin.sampled = batch.sampled
        origin.silent_s = 0
        self._set_unreachable(origin, False)
        self.piped.update(batch.piped)
        self.native.update({stack.rank: stack for stack in batch.native})
        for warning in batch.warnings:
            self.journal.say(warning)

    def _ends_attempt(self, about: About) -> bool:
        collector = self.collector
        # torchrun does not count a restart that another host caused. A former process that issued
        # nothing was only a step in a rank's shell script.
        former = collector.by_rank.get(about["rank"]) if self.folder.kind.spans_attempts else None
        restarted = (
            former is not None and not former.is_limited and bool(collector.recent.next_id[former.rank])
        )
        # Otherwise each attempt is a job of its own, whose hosts may count differently.
        is_later = self.folder.kind.spans_attempts and about["attempt"] > collector.job.attempt
        differs = is_later or about["world_size"] != collector.world_size
        return bool(collector.by_rank) and (restarted or differs)

    def _admit(self, key: str, about: About) -> None:
        self._known.add(key)
        if self.journal.end_reason and not self.journal.may_restart and self._ends_attempt(about):
            return  # The launcher has restarted ranks of a job that is being ended.
        ends = self._ends_attempt(about)
        may_count = ends or not self.collector.by_rank
        attempt = max(about["attempt"] * may_count, self.collector.job.attempt)
        if ends:
            self.on_attempt_end()
            attempt = max(attempt, self.collector.job.attempt + 1)
        if ends or (attempt, about["world_size"]) != (self.collector.job.attempt, self.collector.world_size):
            self._begin(attempt, about["world_size"])
            self.diagnoser.follow(self.collector)
        if 0 <= about["rank"] < about["world_size"]:
            self.collector.add_ring(key, about, self.epoch)

    def _admit_limited(self, batch: Batch) -> None:
        """Its rings can only fill free places in this attempt. They displace no rank, and end no attempt."""
        collector = self.collector
        for key, about in (
            (key, it.about) for key, it in batch.updates if it.about and key not in self._known
        ):
            rank, former = about["rank"], collector.by_rank.get(about["rank"])
            is_free = former is None or (former.is_limited and not collector.recent.next_id[rank])
            if is_free and 0 <= rank < about["world_size"] == collector.world_size:
                self._known.add(key)
                self.unverified.add(rank)
                collector.add_ring(key, about, self.epoch)
                collector.by_rank[rank].is_limited = True

    def pass_time(self, elapsed_s: float) -> None:
        """A silent host must be known as that before its ranks could be suspected of a stall."""
        settings = self.folder.settings
        limit_s = max(min(2.0, settings.stall_after / 2), 4 * settings.poll_interval)
        for remote in self.remotes.values():
            remote.silent_s += min(elapsed_s, 2 * settings.poll_interval)
            if remote.silent_s > limit_s:
                self._set_unreachable(remote, True)

    def _set_unreachable(self, remote: Origin, unreachable: bool) -> None:
        if remote.unreachable == unreachable:
            return
        remote.unreachable = unreachable
        now_ns = time.time_ns()
        processes = self._processes_of(remote)
        for process in processes:
            process.unreachable_ns = now_ns - int(remote.silent_s * 1e9) if unreachable else 0
            self.collector.note_state(process, now_ns)
        if not all(process.over for process in processes):
            self.journal.say(f"Host {remote.name} {'cannot be reached' if unreachable else 'is back'}.")

    def mark(self, mark: Mark) -> None:
        self.collector.mark(mark)
        self._snapshot = None
        self.journal.marks.append(mark)
        self.journal.save()

    def send_orders(self) -> None:
        """Call it after changing ``host_orders``. Other hosts get them in reply to their next batch."""
        self.host.obey(self.host_orders)

    def snapshot(self) -> tuple[Recording, Diagnosis]:
        """All that is held. Callers share it until the next poll, and must not change it."""
        with self.changed:
            if self._snapshot is None or self._snapshot[1] is not self.diagnosis:
                self._snapshot = self.collector.recording(time.time_ns()), self.diagnosis
            return self._snapshot
