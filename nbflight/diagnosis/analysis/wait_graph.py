"""The wait-for graph: ranks are held in blocks, and each block needs other ranks."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from functools import cached_property

from nbflight.diagnosis.analysis.conditions import Conditions
from nbflight.diagnosis.analysis.matching import Call, MatchedOperation, Matching
from nbflight.diagnosis.analysis.stream_order import BlockingOperations, Pending
from nbflight.protocol.states import OpFlag, OpState
from nbflight.recording.model import NONE, SETUP

_SETTLED_NS = 500_000_000


@dataclass(eq=False)
class Block:
    """The ranks that are held up in one meeting."""

    meeting: MatchedOperation
    calls: list[Call]
    absent: list[int] = field(default_factory=list)  # They have not issued it.
    behind: list[int] = field(default_factory=list)  # They have, but it is queued behind another.
    halted: list[int] = field(default_factory=list)  # They have, and then died, raised or froze.
    unseen: list[int] = field(default_factory=list)  # Nothing says whether they have.
    is_guess: bool = False  # Some of the absent or unseen ranks may have no part in it.
    since_ns: int = 0
    age_ns: int = 0
    timed_out: bool = False
    is_ripe: bool = False  # It has lasted long enough to be suspected.

    @cached_property
    def ranks(self) -> list[int]:
        return [call.rank for call in self.calls]

    @property
    def needs(self) -> list[int]:
        return self.absent or self.halted or self.behind

    @cached_property
    def binding(self) -> list[Call]:
        """Its calls that do keep their rank from going on."""
        return [call for call in self.calls if not call.has(OpFlag.DETACHED) or call.state == OpState.FAILED]


class WaitGraph:
    def __init__(self, meetings: Matching) -> None:
        self.meetings, self.recording = meetings, meetings.recording
        self.conditions = Conditions(meetings)
        self._fronts = BlockingOperations(meetings, self.conditions)
        calls = defaultdict(list)
        for rank, front in self._fronts.of.items():
            for pending in front + self._beyond_p2p(rank, front):
                calls[pending.key].append(pending.call)
        self.blocks = [Block(meetings.meeting(key), sorted(set(held))) for key, held in calls.items()]
        self._in_blocks = {call.rank for block in self.blocks for call in block.binding}
        self.needing: dict[int, list[Block]] = defaultdict(list)
        # Ranks that only wait. One that is passing through an operation is not among them.
        self.blocked: set[int] = set()
        for block in self.blocks:
            self._find_needs(block)
            self._find_age(block)
            for rank in block.needs or block.unseen:
                self.needing[rank].append(block)
        self.blocks.sort(key=lambda block: block.since_ns)

    def _beyond_p2p(self, rank: int, front: list[Pending]) -> list[Pending]:
        """A dump does not say that an isend or irecv is detached, and that what follows it is the blocker."""
        if not (self.conditions.is_timeless and self.meetings.meeting(front[0].key).is_p2p):
            return []
        for pending in self._fronts.later_calls(rank):
            absent = set(self.meetings.meeting(pending.key).absent) - self.conditions.unseen
            if not absent <= self._fronts.of.keys():
                return [pending]
        return []

    def _find_needs(self, block: Block) -> None:
        meeting, conditions = block.meeting, self.conditions
        absent, unseen = self._absentees(block), conditions.unseen
        if conditions.captured and not conditions.captured.issuperset(meeting.members):
            unseen = unseen | conditions.captured  # Its replays may answer the others' plain calls.
        unseen = unseen - conditions.dead - conditions.raised
        block.absent = [rank for rank in absent if rank not in unseen]
        block.unseen = [rank for rank in absent if rank in unseen]
        if block.absent:
            return
        halted = conditions.dead | conditions.raised | conditions.frozen
        unfinished = [call for call in meeting.calls.values() if call.state != OpState.COMPLETED]
        if len(block.calls) > 1 or block.calls[0].rank not in halted:
            block.halted = [call.rank for call in unfinished if call.rank in halted]
        block.behind = [call.rank for call in unfinished if self._fronts.is_queued(call)]

    def _absentees(self, block: Block) -> list[int]:
        meeting = block.meeting
        if meeting.is_p2p and meeting.channel.sender == NONE:
            able = [rank for rank in meeting.absent if not self.conditions.has_finished(rank, block.calls[0])]
            block.is_guess = len(meeting.absent) > 1
            return [rank for rank in able if rank not in self._in_blocks] or able or meeting.absent
        if meeting.group.backend == SETUP:
            asked = set(self.meetings.signature(block.calls[0]).members)
            return [rank for rank in meeting.absent if rank in asked] or meeting.absent
        if meeting.absent or meeting.group.ranks or meeting.is_p2p or len(block.calls) < len(meeting.calls):
            return meeting.absent
        outsiders = self._possible_members(meeting)
        block.is_guess = len(outsiders) > 1
        return outsiders

    def _possible_members(self, meeting: MatchedOperation) -> list[int]:
        """Gloo's dumps name no members, so one that has yet to use a group is found by elimination."""
        excluded = set(meeting.members)
        if meeting.group.description not in ("", "undefined"):
            excluded.update(
                rank for sibling in self.siblings(meeting) for rank in self.meetings.members(sibling)
            )
        outsiders = [rank for rank in range(self.recording.world_size) if rank not in excluded]
        unseen = [rank for rank in outsiders if rank in self.conditions.unseen]
        if any(call.state == OpState.COMPLETED for call in meeting.calls.values()):
            return []
        if meeting.seq > 1:  # It did take part before, so only a dump that lacks its first entry can hide it.
            outsiders = [rank for rank in outsiders if 0 not in self.meetings.of_rank(rank)["id"][:1]]
        return unseen or [rank for rank in outsiders if rank not in self._in_blocks] or outsiders

    def siblings(self, meeting: MatchedOperation) -> list[int]:
        """Groups that play the same part for other ranks, as the rows of a grid do."""
        own, members = meeting.group, set(meeting.members)
        return [
            index
            for index, group in enumerate(self.recording.groups)
            if (group.description, group.epoch, group.generation)
            == (own.description, own.epoch, own.generation)
            and members.isdisjoint(self.meetings.members(index))
        ]

    def _find_age(self, block: Block) -> None:
        conditions = self.conditions
        spans = [(self._held_since(call), conditions.until(call)) for call in block.calls]
        block.since_ns = min(since for since, _ in spans)
        if not (block.absent or block.behind or block.unseen):  # It is stuck only since it last moved.
            moves = (
                max(c.issued_ns, c.started_ns, c.ended_ns * (c.state == OpState.COMPLETED))
                for c in block.meeting.calls.values()
            )
            block.since_ns = max(block.since_ns, *moves)
        block.age_ns = max(until for _, until in spans) - block.since_ns
        block.timed_out = any(map(conditions.timed_out, block.calls))
        block.is_ripe = conditions.is_timeless or block.timed_out or block.age_ns >= conditions.stall_ns
        longest = max(until - since for since, until in spans)
        if block.is_ripe or longest >= self.settled_ns:
            self.blocked.update(call.rank for call in block.binding)
        self.blocked.update(call.rank for call in block.calls if call.state == OpState.FAILED)

    @property
    def settled_ns(self) -> float:
        """After this long in an operation, a rank is waiting and not just passing through."""
        return min(_SETTLED_NS, self.conditions.stall_ns / 4)

    def _held_since(self, call: Call) -> int:
        if self.conditions.is_timeless or call.state == OpState.FAILED:
            return call.issued_ns
        own = self.meetings.of_rank(call.rank)
        if call.has(OpFlag.DETACHED):
            return int(own["issued_ns"][-1])
        if call.started_ns:
            return max(call.issued_ns, call.started_ns)
        # The CPU runs ahead, so it was not held up before the operations in front of it had ended.
        return int(own["ended_ns"][own["id"] < call.id].max(initial=call.issued_ns))

    def blocks_behind(self, ranks: Iterable[int]) -> list[Block]:
        """Those that need any of the ranks, directly or through others, with the nearest first."""
        queue, found = list(ranks), dict[Block, None]()
        seen = set(queue)
        for rank in queue:
            for block in self.needing.get(rank, ()):
                if block not in found:
                    found[block] = None
                    queue += [other for other in block.ranks if other not in seen]
                    seen.update(block.ranks)
        return list(found)

    def waiting_for(self, ranks: Collection[int]) -> list[int]:
        return sorted({rank for block in self.blocks_behind(ranks) for rank in block.ranks}.difference(ranks))
