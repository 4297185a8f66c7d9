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
    key: int  # Of its match.


class BlockingOperations:
    """``by_rank`` maps each blocked rank to the calls that block it. Its other open calls are queued."""

    def __init__(self, matching: Matching, conditions: Conditions) -> None:
        self._matching = matching
        self._conditions = conditions
        self._has_exact_states = matching.recording.evidence.has_exact_states
        states = conditions.in_state
        self._stale = states[RankState.GIL] | states[RankState.STOPPED] | conditions.gone
        self._queues: dict[int, list[Pending]] = {}
        self._passed: dict[int, Pending] = {}
        self._running: dict[int, list[Pending]] = {}
        self._skipped: set[Call] = set()
        detached = self._fill_queues()
        self._skip_what_has_run()
        self._pass_what_may_be_over()
        self.by_rank = dict(self._running)
        for rank, pending in self._passed.items():
            is_known_open = rank not in self._stale or conditions.timed_out(pending.call)
            if (
                rank not in self.by_rank
                and is_known_open
                and not self._ends_late(matching.match(pending.key))
            ):
                self.by_rank[rank] = [pending]
        for pending in detached:
            match = matching.match(pending.key)
            if pending.call.rank not in self.by_rank and match.absent and match.is_exact:
                self.by_rank[pending.call.rank] = [pending]

    def is_queued(self, call: Call) -> bool:
        """True if ``call`` cannot start until an earlier call on its rank ends, or was skipped as over."""
        if call in self._skipped:
            return True
        running = self._running.get(call.rank)
        if not running or call.state != OpState.SCHEDULED or call.has(OpFlag.DETACHED):
            return False
        return call.id > running[0].call.id and not (
            _same_batch(call, running[0].call) or self._has_run(call)
        )

    def _fill_queues(self) -> list[Pending]:
        matching = self._matching
        detached: list[Pending] = []
        rows = self._open_rows()
        limit = max(_ROWS_FOR_EACH_RANK, _ROWS_IN_ALL // max(matching.recording.world_size, 1))
        is_detached = matching.operations["flags"][rows] & OpFlag.DETACHED.value != 0
        is_detached &= matching.states[rows] != OpState.FAILED
        for part, are_detached in ((rows[~is_detached], False), (rows[is_detached], True)):
            oldest = part[places_in_runs(matching.ranks[part]) < limit] if len(part) > limit else part
            for pending in map(Pending, matching.calls(oldest), matching.keys[oldest].tolist()):
                (detached if are_detached else self._queues.setdefault(pending.call.rank, [])).append(pending)
        return detached

    def _open_rows(self) -> Table:
        matching = self._matching
        conditions = self._conditions
        states = conditions.in_state
        world = matching.recording.world_size
        can_wait = np.ones(world, bool)
        can_wait[[*states[RankState.IDLE], *conditions.unseen, *conditions.raised]] = False
        is_busy = can_wait.copy()
        is_busy[[*states[RankState.EXITED], *states[RankState.RAISED]]] = False
        is_open = (matching.states <= OpState.STARTED) & is_busy[matching.ranks]
        for rank, failure in conditions.failures.items():
            is_open[matching.row_of(rank, failure.id)] = can_wait[rank]
        rows = np.flatnonzero(is_open)
        generations = np.array([group.generation for group in matching.recording.groups], np.int64)
        if generations.any():  # What a rank left open in a world that it has destroyed is over.
            groups = matching.operations["group"]
            last_rows = np.array(matching.rank_starts[1:]) - 1
            rows = rows[generations[groups[rows]] >= generations[groups[last_rows[matching.ranks[rows]]]]]
        return rows

    def _skip_what_has_run(self) -> None:
        """Drops the calls that ran but still read as open, as a dump's last entries do after a GPU error."""
        for queue in self._queues.values():
            if not self._has_exact_states and not self._is_over_elsewhere(queue[0].call):
                count = next((at for at, pending in enumerate(queue) if self._has_run(pending.call)), 0)
                self._skipped.update(pending.call for pending in queue[:count])
                del queue[:count]

    def _has_run(self, call: Call) -> bool:
        """True if a peer's completion proves that this rank ran it too, which an all_to_all's does not."""
        if self._has_exact_states or not self._is_over_elsewhere(call):
            return False
        op = self._matching.signature(call).op
        group = self._matching.recording.groups[call.group]
        return synchronises(op) and not op.startswith("all_to_all") and not group.traits.dumps_hide_failures

    def _is_over_elsewhere(self, call: Call) -> bool:
        return 0 < call.seq <= self._completed[call.group] and self._matching.signature(call).op not in P2P

    @cached_property
    def _completed(self) -> list[int]:
        """For each group, the last collective that any rank is known to have completed."""
        matching = self._matching
        recording = self._matching.recording
        highest = np.zeros(len(recording.groups), np.int64)
        collectives = matching.order[np.repeat(matching.is_collective, matching.sizes)]
        rows = collectives[matching.states[collectives] == OpState.COMPLETED]
        np.maximum.at(highest, matching.operations["group"][rows], matching.operations["seq"][rows])
        counters = recording.progress[recording.progress["receiver"] == NONE]
        np.maximum.at(highest, counters["group"], counters["completed"])
        return list(highest.tolist())

    def _pass_what_may_be_over(self) -> None:
        """Removes calls that may have ended unrecorded. Keeps a call that a visible rank never made."""
        while True:
            self._running = {
                rank: self._running_calls(queue) for rank, queue in self._queues.items() if queue
            }
            keys = {pending.key for running in self._running.values() for pending in running}
            over = {key for key in keys if self._may_be_over(self._matching.match(key))}
            if not over:
                return
            for rank in self._running:
                passed = [pending for pending in self._queues[rank] if pending.key in over]
                if passed:
                    self._passed.setdefault(rank, passed[0])
                    self._queues[rank] = [item for item in self._queues[rank] if item.key not in over]

    def _running_calls(self, queue: list[Pending]) -> list[Pending]:
        """The oldest call, its batch, and the oldest of each other channel that has begun beside it."""
        first = queue[0].call
        running: dict[int, Pending] = {}
        for pending in queue:
            if not running or pending.call.state != OpState.SCHEDULED or _same_batch(pending.call, first):
                running.setdefault(channel_number(pending.key), pending)
        return list(running.values())

    def _may_be_over(self, match: MatchedOperation) -> bool:
        if any(rank not in self._conditions.unseen for rank in match.absent):
            return False
        calls = match.calls.values()
        if any(call.state == OpState.FAILED for call in calls):
            return False
        open_calls = [call for call in calls if call.state <= OpState.STARTED and call.rank in self._running]
        one_ended = any(call.state == OpState.COMPLETED for call in calls)
        if match.absent and not one_ended:
            return False
        if one_ended and self._ends_late(match):
            return True
        return all(
            self._end_may_be_unrecorded(call, match) and (one_ended or not self.is_queued(call))
            for call in open_calls
        )

    def _end_may_be_unrecorded(self, call: Call, match: MatchedOperation) -> bool:
        if call.rank in self._stale or call.has(OpFlag.DETACHED):
            return True
        is_seen_late = call.has(OpFlag.END_IS_BOUND) or call.batch != NONE
        return not call.not_begun and (is_seen_late or (match.is_p2p and not match.group.traits.on_stream))

    def _ends_late(self, match: MatchedOperation) -> bool:
        """True in Gloo's dumps, where a call can return before PyTorch's recorder marks it as ended."""
        return not self._has_exact_states and match.group.traits.dumps_hide_failures

    def later_calls(self, rank: int) -> list[Pending]:
        return self._queues.get(rank, [])[1:]


def _same_batch(call: Call, other: Call) -> bool:
    return call.batch != NONE and call.batch == other.batch
