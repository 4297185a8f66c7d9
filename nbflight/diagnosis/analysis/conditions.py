"""What each rank's state means for blame: who is at rest, who cannot be seen, and who failed first."""

from __future__ import annotations

import signal
from functools import cached_property

import numpy as np

from nbflight.diagnosis.analysis.matching import Call, Matching
from nbflight.protocol.states import OpFlag, OpState, RankState
from nbflight.recording.backends import PEER_GONE, TIMED_OUT
from nbflight.recording.matching import run_starts
from nbflight.recording.model import LIMIT_ENDED, UNABORTABLE, UNRECORDED, Mark, Rank

# Rings are read one after another, and the end of a GPU operation is noticed late.
SKEW_NS = 250_000_000
_BETWEEN_LOOKS_NS = 1_500_000_000  # A rank looks at its own progress twice a second.
_INTERRUPTIONS = ("Aborted", "KeyboardInterrupt")


class Conditions:
    def __init__(self, matching: Matching) -> None:
        recording = self._recording = matching.recording
        self._matching = matching
        self.now = recording.job.taken_ns
        self.stall_ns = recording.job.stall_after_s * 1e9
        self._last_abort = max((mark.time_ns for mark in recording.marks if mark.kind == "abort"), default=0)
        self.in_state: dict[RankState, set[int]] = {state: set() for state in RankState}
        for rank in recording.ranks:
            self.in_state[rank.state].add(rank.rank)
        self.gone = {rank.rank for rank in recording.ranks if rank.ended} | self.in_state[RankState.DEAD]
        self.switched_off = self._marked("off")
        self.captured = self._marked("graph")
        self.limits = self._standing_limits()
        self.unrecorded = {rank.rank for rank in recording.ranks if not rank.recorded}
        self.unrecorded -= self.in_state[RankState.DEAD]
        self.unseen = self.unrecorded | self.switched_off | self.in_state[RankState.UNREACHABLE]
        self.unseen |= self._overrun_without_counters()
        self.failures = self._failures()
        # An exception that only reports another rank's fault.
        self.victims = {rank.rank for rank in self._ranks(RankState.RAISED) if self._is_victim(rank)}
        self.raised = {
            rank.rank for rank in self._ranks(RankState.RAISED) if self.raised_own_error(rank)
        } - self.victims
        self.frozen = {
            rank.rank for rank in self._ranks(RankState.GIL, RankState.STOPPED) if self._is_frozen(rank)
        }
        self.paused = {rank.rank for rank in self._ranks(RankState.RUNNING) if rank.is_paused}
        # They issue no operation, but are visibly getting on with something else.
        self.moving = {
            rank.rank
            for rank in self._ranks(RankState.RUNNING)
            if rank.moved_ns > rank.since_ns
            and not rank.ended
            and self.now - rank.moved_ns < max(self.stall_ns, _BETWEEN_LOOKS_NS)
        }

    def _ranks(self, *states: RankState) -> list[Rank]:
        return [self._recording.ranks[rank] for state in states for rank in sorted(self.in_state[state])]

    def _marked(self, kind: str) -> set[int]:
        return {mark.rank for mark in self._recording.marks if mark.kind == kind and mark.rank >= 0}

    def _standing_limits(self) -> list[Mark]:
        standing = {}
        for mark in self._recording.marks:
            if mark.kind in (UNRECORDED, UNABORTABLE):
                standing[mark.rank, mark.number] = mark
            elif mark.kind == LIMIT_ENDED:
                standing.pop((mark.rank, mark.number), None)
        return list(standing.values())

    def _overrun_without_counters(self) -> set[int]:
        overrun = {rank.rank for rank in self._recording.ranks if rank.lost}
        return overrun - set(self._recording.progress["rank"].tolist()) if overrun else overrun

    def _failures(self) -> dict[int, Call]:
        """Each rank's first failed operation, unless its group has worked since."""
        matching = self._matching
        failures = {}
        for call in matching.calls(np.flatnonzero(matching.states == OpState.FAILED)):
            if call.rank not in failures:
                own = matching.of_rank(call.rank)
                later = own[(own["id"] > call.id) & (own["issued_ns"] >= call.ended_ns)]
                if not np.any((later["group"] == call.group) & (later["state"] == OpState.COMPLETED)):
                    failures[call.rank] = call
        return failures

    def raised_own_error(self, rank: Rank) -> bool:
        """True if the rank's exception is the program's own, and came after the last abort."""
        return rank.since_ns >= self._last_abort and rank.error_type not in _INTERRUPTIONS

    def _is_victim(self, rank: Rank) -> bool:
        failure = self.failures.get(rank.rank)
        if failure is None:
            return bool(PEER_GONE.search(rank.detail))
        # A backend rejects a bad argument at once.
        waited = failure.ended_ns - failure.issued_ns >= SKEW_NS
        return waited or failure.has(OpFlag.REFUSED) or bool(PEER_GONE.search(rank.detail))

    def _is_frozen(self, rank: Rank) -> bool:
        """True if the rank is suspended, or has held the GIL for longer than ordinary calls into C do."""
        return rank.state == RankState.STOPPED or self.now - rank.since_ns >= min(1e9, self.stall_ns / 2)

    def until(self, call: Call) -> int:
        """The last moment at which ``call`` is known to have been open."""
        rank = self._recording.ranks[call.rank]
        if call.state == OpState.FAILED:
            return call.ended_ns or call.issued_ns
        if rank.state == RankState.DEAD:
            return rank.since_ns
        return (rank.heartbeat_ns or self.now) if rank.ended else self.now

    def timed_out(self, call: Call) -> bool:
        rank = self._recording.ranks[call.rank]
        if call.state != OpState.FAILED and call.rank not in self.gone:
            return False
        timeout_ns = self._recording.groups[call.group].timeout_s * 1e9
        said_so = rank.rank in self.victims and bool(TIMED_OUT.search(rank.detail))
        return said_so or 0 < 0.95 * timeout_ns <= self.until(call) - call.issued_ns

    def has_finished(self, rank: int, waiter: Call) -> bool:
        """Whether the rank is past the point at which it could have joined the waiter."""
        other = self._recording.ranks[rank]
        if rank in self.gone or other.state == RankState.EXITED:
            return other.state != RankState.RAISED or self.raised_own_error(other)
        if other.state != RankState.IDLE and rank not in self.raised:
            return False
        # The waiter's status is read before its operations, so its stack may be a cell ahead.
        cells = [frame.cell or 0 for frame in self._matching.stack(waiter)]
        cell = max([self._recording.ranks[waiter.rank].cell, *cells])
        return other.cell >= cell > 0 or (rank in self.raised and not other.cell)

    @cached_property
    def _last_waits(self) -> dict[int, Call]:
        """Where each rank that failed or died was waiting."""
        matching = self._matching
        rows = np.flatnonzero(matching.states <= OpState.STARTED)
        oldest = matching.calls(rows[run_starts(matching.ranks[rows])])
        return {call.rank: call for call in oldest if call.rank in self.gone} | self.failures

    @cached_property
    def dead(self) -> set[int]:
        """The deaths that are causes, without those of a timeout or of the launcher's teardown."""
        if not self.in_state[RankState.DEAD]:
            return set()
        waits = self._last_waits
        timeouts = {rank: self.until(call) for rank, call in waits.items() if self.timed_out(call)}
        dead = [rank for rank in self._ranks(RankState.DEAD) if rank.rank not in timeouts]
        if any(rank.cell for rank in dead):  # Nothing tears down a notebook's ranks.
            return {rank.rank for rank in dead}
        failures = [*timeouts.values(), *(self._recording.ranks[rank].since_ns for rank in self.raised)]
        if not failures and self._ended_while_hung(dead):
            return set()
        not_terminated = [rank for rank in dead if rank.returncode != -signal.SIGTERM]
        first = min([*failures, *(rank.since_ns for rank in not_terminated or dead)])
        return {
            rank.rank
            for rank in (not_terminated if failures else not_terminated or dead)
            if rank.since_ns <= first + SKEW_NS
        }

    def _ended_while_hung(self, dead: list[Rank]) -> bool:
        """True if all ranks were killed at once in a job that already hung. Then the hang is the cause."""
        times = [rank.since_ns for rank in dead]
        if len(dead) < max(self._recording.world_size, 2) or max(times) - min(times) > 2 * SKEW_NS:
            return False
        return any(self.until(call) - call.issued_ns >= self.stall_ns for call in self._last_waits.values())
