"""Keeps a running job's diagnosis up to date, with work that follows new records, not history.

It has a thread of its own, and holds the monitor's lock only to copy the records and to publish the result.
So a slow diagnosis delays no poll, dump or abort.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable

import numpy as np

from nbflight.diagnosis.findings import Diagnosis, faults, finding_key
from nbflight.diagnosis.verdict import diagnose
from nbflight.protocol.states import RankState
from nbflight.recording.collector.collector import Collector

_INTERVAL_S = 0.2
_BRIEFLY_S = 1.0
_PATIENCE_S = 30.0
_REST = 3  # After a diagnosis, rest this many times as long as it took.
_RECENT_OPERATIONS = 2048  # Of all ranks together; enough to know a straggler by.
_RECENT_PER_RANK = 16
_DEEP_OPERATIONS = 32_768


class Diagnoser:
    """Its methods are called with ``changed`` held."""

    def __init__(self, collector: Collector, changed: threading.Condition) -> None:
        self.on_diagnosis: Callable[[], None] = lambda: None  # Called with the lock held.
        # Called with the lock held when a fault is new. True if it has brought more to go by.
        self.gather: Callable[[], bool] = lambda: False
        self.is_frozen: Callable[[], bool] = lambda: False  # Then the last diagnosis stays.
        self._changed = changed
        self._wanted = threading.Event()
        self._begun = 0  # Runs are numbered from 1.
        self._published = 0
        self._began_at = 0.0
        self._cost_s = 0.0
        self.follow(collector)
        threading.Thread(target=self._serve, daemon=True).start()

    def follow(self, collector: Collector) -> None:
        """Start on a new attempt."""
        self._collector = collector
        self.diagnosis = Diagnosis("inconclusive", collector.world_size)
        self._version = -1
        self._next_ids = collector.recent.next_id.copy()
        self._is_at_rest = False  # Nothing is open, so the passing of time cannot change the verdict.
        self._idle: set[tuple[int, int]] = set()
        self.forget()

    def forget(self) -> None:
        """Drop what is known of earlier faults, and the result of a run that is under way."""
        self._collector.recent.unpin()
        self._known: set[str] = set()
        self._discarded = self._begun
        self._version = -1

    def request_if_due(self) -> None:
        is_changed = self._collector.version != self._version
        # While a fault stands and nothing moves, only the seconds in its wording change.
        interval_s = 1.0 if self.diagnosis.status == "fault" and not is_changed else _INTERVAL_S
        is_running = self._published < self._begun
        if (is_changed or not self._is_at_rest) and not is_running and self._has_rested(interval_s):
            self._wanted.set()

    def catch_up(self, must_be_fresh: bool) -> None:
        """For a client that asks. The wait is short, unless a cell has ended or the client insists."""
        if self._collector.version == self._version:
            if must_be_fresh or self._published < self._begun:
                self._wait_for(self._begun, _PATIENCE_S if must_be_fresh or self._idle else _BRIEFLY_S)
        elif must_be_fresh or not self._idle_ranks() <= self._idle:
            self.refresh(_PATIENCE_S)
        elif self._has_rested(0):
            self.refresh(_BRIEFLY_S)

    def refresh(self, patience_s: float) -> None:
        """Wait for a diagnosis that begins after this call. Those who call together share one."""
        self._wanted.set()
        self._wait_for(self._begun + 1, patience_s)

    def _wait_for(self, run: int, patience_s: float) -> None:
        self._changed.wait_for(lambda: self._published >= run, patience_s)

    def _has_rested(self, at_least_s: float) -> bool:
        return time.monotonic() - self._began_at >= max(_REST * self._cost_s, at_least_s)

    def _idle_ranks(self) -> set[tuple[int, int]]:
        """The ranks that are between cells, each with the time since which it has been."""
        return {
            (rank, process.status["since_ns"])
            for rank, process in self._collector.by_rank.items()
            if process.own_state in (RankState.IDLE, RankState.RAISED)
        }

    def _serve(self) -> None:
        while self._wanted.wait():
            self.diagnose_now()

    def diagnose_now(self) -> None:
        """Diagnose in this thread. The lock is released meanwhile, unless the caller holds it."""
        began = time.thread_time()
        with self._changed:
            self._wanted.clear()
            self._begun += 1
            self._began_at = time.monotonic()
            run = self._begun
        try:
            diagnosis = self._diagnose()
        except Exception as error:  # A fault in a rule must not stand in the way of a dump or an abort.
            note = f"The diagnosis failed with {error!r}. Dump and Abort still work."
            diagnosis = Diagnosis("inconclusive", self._collector.world_size, notes=[note])
        with self._changed:
            self._cost_s = time.thread_time() - began
            if run > max(self._discarded, self._published) and not self.is_frozen():
                self.diagnosis = diagnosis
                self.on_diagnosis()
            self._published = max(self._published, run)
            self._changed.notify_all()

    def _diagnose(self) -> Diagnosis:
        with self._changed:
            run = self._begun
            collector = self._collector
            tail = self._take_stock()
            recording = collector.recording(time.time_ns(), tail)
            deeper = int(min(_DEEP_OPERATIONS // max(collector.world_size, 1), self._next_ids.max(initial=0)))
        diagnosis = diagnose(recording)
        fresh = {finding_key(finding) for finding in faults(diagnosis)} - self._known
        with self._changed:
            # A new fault may have begun further back.
            looks_again = bool(fresh) and (self.gather() or deeper > 2 * tail)
            if looks_again:
                recording = collector.recording(time.time_ns(), max(deeper, tail) + self._issued_since())
        if looks_again:
            diagnosis = diagnose(recording)
        with self._changed:
            if run > self._discarded:
                if fresh:
                    self._pin_mismatches(diagnosis)
                for finding in diagnosis.findings:
                    if finding.step is not None:
                        collector.values.pin(finding.since_ns)
                self._known = (self._known | fresh) if diagnosis.status == "fault" else set()
        return diagnosis

    def _issued_since(self) -> int:
        now = self._collector.recent.next_id
        return int((now - self._next_ids).max(initial=0)) if len(now) == len(self._next_ids) else 0

    def _take_stock(self) -> int:
        """Note what this run covers, and return how many operations of each rank it needs."""
        collector = self._collector
        new = int((collector.recent.next_id - self._next_ids).max(initial=0))
        stuck = any(process.health.condition and not process.over for process in collector.by_rank.values())
        self._version = collector.version
        self._idle = self._idle_ranks()
        self._next_ids = collector.recent.next_id.copy()
        self._is_at_rest = not len(collector.recent.open) and not stuck
        # Twice the new operations, so that each is seen beside its partners even if those came earlier.
        return max(_RECENT_PER_RANK, _RECENT_OPERATIONS // max(collector.world_size, 1)) + 2 * new

    def _pin_mismatches(self, diagnosis: Diagnosis) -> None:
        """A mismatch that completed silently stays a fault after its operations have left the window."""
        wanted = [
            finding.evidence[0]
            for finding in diagnosis.findings
            if finding.kind == "mismatch" and finding.evidence
        ]
        if not wanted:
            return
        rows = self._collector.recent.tail()
        groups = np.array(self._collector.groups.first_variant, np.int32)
        for rank, id_ in wanted:
            for row in rows[(rows["rank"] == rank) & (rows["id"] == id_)]:
                in_group = groups[rows["group"]] == groups[row["group"]]
                self._collector.recent.pin(rows[in_group & (rows["seq"] == row["seq"])])
