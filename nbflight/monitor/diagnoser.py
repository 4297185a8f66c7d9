"""Keeps a running job's diagnosis up to date, with work that follows new records, not history."""

from __future__ import annotations

import time

import numpy as np

from nbflight.diagnosis.findings import Diagnosis, faults, finding_key
from nbflight.diagnosis.verdict import diagnose
from nbflight.protocol.states import RankState
from nbflight.recording.collector.collector import Collector
from nbflight.recording.model import Table

_INTERVAL_S = 0.2
_REST = 3  # After a diagnosis, rest this many times as long as it took.
_RECENT_OPERATIONS = 2048  # Of all ranks together; enough to know a straggler by.
_RECENT_PER_RANK = 16
_DEEP_OPERATIONS = 32_768


class Diagnoser:
    def __init__(self, collector: Collector) -> None:
        self.collector = collector
        self.diagnosis = Diagnosis("healthy", collector.world_size)
        self._version = -1
        self._next_ids = collector.window.next_id.copy()
        self._judged_at = self._cost_s = 0.0
        self._timeless = False
        self._idle: set[tuple[int, int]] = set()
        self._known: set[str] = set()

    def update(self, eager: bool = False, not_before: float = 0.0) -> bool:
        """Diagnose if that can tell anything new and is due. ``eager`` is for someone who asks.

        It is due at once if the last one began before the monotonic time ``not_before``, or if someone
        asks after a cell has ended.
        """
        collector, waited_s = self.collector, time.monotonic() - self._judged_at
        changed = collector.version != self._version
        if not changed and self._timeless:
            return False
        is_outdated = self._judged_at < not_before
        is_urgent = changed and (is_outdated or (eager and not self._idle_ranks() <= self._idle))
        rest_s = max(_REST * self._cost_s, 0 if eager and changed else self._interval_s(changed))
        if waited_s < rest_s and not is_urgent:
            return False
        self.diagnose_now()
        return True

    def _idle_ranks(self) -> set[tuple[int, int]]:
        """The ranks that are between cells, each with the time since which it has been."""
        return {
            (rank, source.status["since_ns"])
            for rank, source in self.collector.by_rank.items()
            if source.own_state in (RankState.IDLE, RankState.RAISED)
        }

    def _interval_s(self, changed: bool) -> float:
        # While a fault stands and nothing moves, only the seconds in its wording change.
        return 1.0 if self.diagnosis.status == "fault" and not changed else _INTERVAL_S

    def diagnose_now(self) -> None:
        collector, began = self.collector, time.thread_time()
        self._version, self._judged_at = collector.version, time.monotonic()
        self._idle = self._idle_ranks()
        new = int((collector.window.next_id - self._next_ids).max(initial=0))
        self._next_ids = collector.window.next_id.copy()
        # Twice the new operations, so that each is seen beside its partners even if those came earlier.
        tail = max(_RECENT_PER_RANK, _RECENT_OPERATIONS // max(collector.world_size, 1)) + 2 * new
        diagnosis = self._diagnose(tail)
        fresh = {finding_key(finding) for finding in faults(diagnosis)} - self._known
        deeper = min(_DEEP_OPERATIONS // max(collector.world_size, 1), self._next_ids.max(initial=0))
        if fresh and deeper > 2 * tail:  # A new fault may have begun further back.
            tail = int(deeper)
            diagnosis = self._diagnose(tail)
        if fresh:
            self._pin_mismatches(diagnosis, collector.window.tail(tail))
        self._known = (self._known | fresh) if diagnosis.status == "fault" else set()
        self.diagnosis, self._cost_s = diagnosis, time.thread_time() - began
        stuck = any(source.health.condition and not source.over for source in collector.by_rank.values())
        self._timeless = not len(collector.window.open) and not stuck

    def _diagnose(self, tail: int) -> Diagnosis:
        try:
            return diagnose(self.collector.recording(time.time_ns(), tail))
        except Exception as error:  # A fault in a rule must not stand in the way of a dump or an abort.
            note = f"The diagnosis failed with {error!r}. Dump and Abort still work."
            return Diagnosis("inconclusive", self.collector.world_size, notes=[note])

    def _pin_mismatches(self, diagnosis: Diagnosis, rows: Table) -> None:
        """A mismatch that completed silently stays a fault after its operations have left the window."""
        groups = np.array(self.collector.groups.first_variant, np.int32)
        for finding in diagnosis.findings:
            for rank, id_ in finding.evidence[:1] if finding.kind == "mismatch" else ():
                for row in rows[(rows["rank"] == rank) & (rows["id"] == id_)]:
                    in_group = groups[rows["group"]] == groups[row["group"]]
                    self.collector.window.pin(rows[in_group & (rows["seq"] == row["seq"])])

    def forget(self) -> None:
        """An abort has put an end to what went wrong before it."""
        self.collector.window.unpin()
        self._known.clear()
