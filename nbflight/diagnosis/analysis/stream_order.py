"""Following each rank's stream order, to find the open operations that really hold it up."""

from __future__ import annotations

from functools import cached_property
from typing import NamedTuple

import numpy as np

from nbflight.diagnosis.analysis.agreement import synchronises
from nbflight.diagnosis.analysis.conditions import Conditions
from nbflight.diagnosis.analysis.matching import Call, MatchedOperation, Matching, channel_number
from nbflight.protocol.states import OpFlag, OpState, RankState
from nbflight.recording.matching import P2P, places_in_runs
from nbflight.recording.model import NONE, Table

# A CPU can be thousands of operations ahead of its GPU, and only the oldest say why it is stuck.
_ROWS_IN_ALL = 16_384
_ROWS_FOR_EACH_RANK = 64


class Pending(NamedTuple):
    call: Call
    key: int  # Of its meeting.


class BlockingOperations:
    """``of`` gives, for each rank that has any, the calls that it is in. Its other open calls are queued."""

    def __init__(self, meetings: Matching, conditions: Conditions) -> None:
        self._meetings, self._conditions = meetings, conditions
        states = conditions.in_state
        self._stale = states[RankState.GIL] | states[RankState.STOPPED] | conditions.gone
        self._queues: dict[int, list[Pending]] = {}
        self._passed: dict[int, Pending] = {}
        self._running: dict[int, list[Pending]] = {}
        self._skipped: set[Call] = set()
        detached = self._fill_queues()
        self._skip_what_has_run()
        self._pass_what_may_be_over()
        self.of = dict(self._running)
        for rank, pending in self._passed.items():
            is_known_open = rank not in self._stale or conditions.timed_out(pending.call)
            if rank not in self.of and is_known_open and not self._lags(meetings.meeting(pending.key)):
                self.of[rank] = [pending]
        for pending in detached:
            meeting = meetings.meeting(pending.key)
            if pending.call.rank not in self.of and meeting.absent and meeting.is_exact:
                self.of[pending.call.rank] = [pending]

    def is_queued(self, call: Call) -> bool:
        """Whether it is behind another operation of its rank, or only stands in for one that would be."""
        if call in self._skipped:
            return True
        front = self._running.get(call.rank)
        if not front or call.state != OpState.SCHEDULED or call.has(OpFlag.DETACHED):
            return False
        return call.id > front[0].call.id and not (_same_batch(call, front[0].call) or self._has_run(call))

    def _fill_queues(self) -> list[Pending]:
        meetings = self._meetings
        detached: list[Pending] = []
        rows = self._open_rows()
        limit = max(_ROWS_FOR_EACH_RANK, _ROWS_IN_ALL // max(meetings.recording.world_size, 1))
        is_detached = meetings.operations["flags"][rows] & OpFlag.DETACHED.value != 0
        is_detached &= meetings.states[rows] != OpState.FAILED
        for part, are_detached in ((rows[~is_detached], False), (rows[is_detached], True)):
            oldest = part[places_in_runs(meetings.ranks[part]) < limit] if len(part) > limit else part
            for pending in map(Pending, meetings.calls(oldest), meetings.keys[oldest].tolist()):
                (detached if are_detached else self._queues.setdefault(pending.call.rank, [])).append(pending)
        return detached

    def _open_rows(self) -> Table:
        meetings, conditions = self._meetings, self._conditions
        states, world = conditions.in_state, meetings.recording.world_size
        can_wait = np.ones(world, bool)
        can_wait[[*states[RankState.IDLE], *conditions.unseen, *conditions.raised]] = False
        is_busy = can_wait.copy()
        is_busy[[*states[RankState.EXITED], *states[RankState.RAISED]]] = False
        is_open = (meetings.states <= OpState.STARTED) & is_busy[meetings.ranks]
        for rank, failure in conditions.failures.items():
            is_open[meetings.row_of(rank, failure.id)] = can_wait[rank]
        rows = np.flatnonzero(is_open)
        generations = np.array([group.generation for group in meetings.recording.groups], np.int64)
        if generations.any():  # What a rank left open in a world that it has destroyed is over.
            groups, last_rows = meetings.operations["group"], np.array(meetings.rank_starts[1:]) - 1
            rows = rows[generations[groups[rows]] >= generations[groups[last_rows[meetings.ranks[rows]]]]]
        return rows

    def _skip_what_has_run(self) -> None:
        """After a GPU error, a dump's last entries read open though they ran. They waited for nobody."""
        for queue in self._queues.values():
            if self._conditions.is_timeless and not self._is_over_elsewhere(queue[0].call):
                count = next((at for at, pending in enumerate(queue) if self._has_run(pending.call)), 0)
                self._skipped.update(pending.call for pending in queue[:count])
                del queue[:count]

    def _has_run(self, call: Call) -> bool:
        """Whether a peer has completed it, and could not have without this rank. A split can be empty."""
        if not (self._conditions.is_timeless and self._is_over_elsewhere(call)):
            return False
        op, group = self._meetings.signature(call).op, self._meetings.recording.groups[call.group]
        return synchronises(op) and not op.startswith("all_to_all") and not group.traits.dumps_hide_failures

    def _is_over_elsewhere(self, call: Call) -> bool:
        return 0 < call.seq <= self._completed[call.group] and self._meetings.signature(call).op not in P2P

    @cached_property
    def _completed(self) -> list[int]:
        """For each group, the last collective that any rank is known to have completed."""
        meetings, recording = self._meetings, self._meetings.recording
        highest = np.zeros(len(recording.groups), np.int64)
        collectives = meetings.order[np.repeat(meetings.is_collective, meetings.sizes)]
        rows = collectives[meetings.states[collectives] == OpState.COMPLETED]
        np.maximum.at(highest, meetings.operations["group"][rows], meetings.operations["seq"][rows])
        counters = recording.progress[recording.progress["receiver"] == NONE]
        np.maximum.at(highest, counters["group"], counters["completed"])
        return list(highest.tolist())

    def _pass_what_may_be_over(self) -> None:
        """Some calls read as open when they have ended. If nothing holds their meeting up, look past it."""
        while True:
            self._running = {rank: self._front(queue) for rank, queue in self._queues.items() if queue}
            keys = {pending.key for front in self._running.values() for pending in front}
            over = {key for key in keys if self._may_be_over(self._meetings.meeting(key))}
            if not over:
                return
            for rank in self._running:
                passed = [pending for pending in self._queues[rank] if pending.key in over]
                if passed:
                    self._passed.setdefault(rank, passed[0])
                    self._queues[rank] = [item for item in self._queues[rank] if item.key not in over]

    def _front(self, queue: list[Pending]) -> list[Pending]:
        """The oldest call, its batch, and the oldest of each other channel that has begun beside it."""
        first = queue[0].call
        front: dict[int, Pending] = {}
        for pending in queue:
            if not front or pending.call.state != OpState.SCHEDULED or _same_batch(pending.call, first):
                front.setdefault(channel_number(pending.key), pending)
        return list(front.values())

    def _may_be_over(self, meeting: MatchedOperation) -> bool:
        if any(rank not in self._conditions.unseen for rank in meeting.absent):
            return False
        calls = meeting.calls.values()
        if any(call.state == OpState.FAILED for call in calls):
            return False
        open_calls = [call for call in calls if call.state <= OpState.STARTED and call.rank in self._running]
        one_ended = any(call.state == OpState.COMPLETED for call in calls)
        if meeting.absent and not one_ended:
            return False
        if one_ended and self._lags(meeting):
            return True
        return all(
            self._ends_unseen(call, meeting) and (one_ended or not self.is_queued(call))
            for call in open_calls
        )

    def _ends_unseen(self, call: Call, meeting: MatchedOperation) -> bool:
        if call.rank in self._stale or call.has(OpFlag.DETACHED):
            return True
        is_bound = call.has(OpFlag.END_IS_BOUND) or call.batch != NONE
        return not call.not_begun and (is_bound or (meeting.is_p2p and not meeting.group.traits.on_stream))

    def _lags(self, meeting: MatchedOperation) -> bool:
        """Gloo retires an entry of PyTorch's recorder after it has woken the caller, who may dump at once."""
        return self._conditions.is_timeless and meeting.group.traits.dumps_hide_failures

    def later_calls(self, rank: int) -> list[Pending]:
        return self._queues.get(rank, [])[1:]


def _same_batch(call: Call, other: Call) -> bool:
    return call.batch != NONE and call.batch == other.batch
