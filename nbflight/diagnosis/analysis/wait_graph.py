"""The wait-for graph: a ``Block`` is the ranks that wait in one operation, with the ranks that they need."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from functools import cached_property

from nbflight.diagnosis.analysis.call_sites import from_different_lines
from nbflight.diagnosis.analysis.conditions import Conditions
from nbflight.diagnosis.analysis.matching import Call, MatchedOperation, Matching
from nbflight.diagnosis.analysis.stream_order import BlockingOperations, Pending
from nbflight.protocol.states import OpFlag, OpState
from nbflight.recording.model import NONE, SETUP, Table

_SETTLED_NS = 500_000_000


@dataclass(eq=False)
class Block:
    """The ranks that are held up in one matched operation."""

    match: MatchedOperation
    calls: list[Call]
    absent: list[int] = field(default_factory=list)  # They have not issued it.
    behind: list[int] = field(default_factory=list)  # They have, but it is queued behind another.
    halted: list[int] = field(default_factory=list)  # They have, and then died, raised or froze.
    unseen: list[int] = field(default_factory=list)  # Nothing says whether they have.
    is_guess: bool = False  # Some of the absent or unseen ranks may have no part in it.
    since_ns: int = 0
    age_ns: int = 0
    timed_out: bool = False
    is_suspect: bool = False  # It has lasted long enough to be suspected.

    @cached_property
    def ranks(self) -> list[int]:
        return [call.rank for call in self.calls]

    @property
    def needs(self) -> list[int]:
        return self.absent or self.halted or self.behind

    @cached_property
    def blocking_calls(self) -> list[Call]:
        """The calls that keep their rank from going on, unlike asynchronous ones that nobody waits for."""
        return [call for call in self.calls if not call.has(OpFlag.DETACHED) or call.state == OpState.FAILED]


class WaitGraph:
    def __init__(self, matching: Matching) -> None:
        self.matching = matching
        self.recording = matching.recording
        self.evidence = self.recording.evidence
        self.conditions = Conditions(matching)
        self._blocking = BlockingOperations(matching, self.conditions)
        calls = defaultdict(list)
        for rank, running in self._blocking.by_rank.items():
            for pending in running + self._beyond_p2p(rank, running):
                calls[pending.key].append(pending.call)
        self.blocks = [Block(matching.match(key), sorted(set(held))) for key, held in calls.items()]
        self._in_blocks = {call.rank for block in self.blocks for call in block.blocking_calls}
        self.needing: dict[int, list[Block]] = defaultdict(list)
        # Ranks that only wait. One that is passing through an operation is not among them.
        self.blocked: set[int] = set()
        for block in self.blocks:
            self._find_needs(block)
            self._find_age(block)
            for rank in block.needs or block.unseen:
                self.needing[rank].append(block)
        self.blocks.sort(key=lambda block: block.since_ns)

    @cached_property
    def has_different_lines(self) -> Table:
        return from_different_lines(self.matching)

    def _beyond_p2p(self, rank: int, running: list[Pending]) -> list[Pending]:
        """Some sources cannot tell irecv from recv, so ``rank`` may really be stuck in a later call.

        Returns the first one that lacks a peer which is in no operation itself.
        """
        if self.evidence.shows_detached or not self.matching.match(running[0].key).is_p2p:
            return []
        for pending in self._blocking.later_calls(rank):
            absent = set(self.matching.match(pending.key).absent) - self.conditions.unseen
            if not absent <= self._blocking.by_rank.keys():
                return [pending]
        return []

    def _find_needs(self, block: Block) -> None:
        match = block.match
        conditions = self.conditions
        absent = self._absentees(block)
        unseen = conditions.unseen
        if conditions.captured and not conditions.captured.issuperset(match.members):
            # A rank that has captured a graph may take part through a replay that is not recorded.
            unseen = unseen | conditions.captured
        unseen = unseen - conditions.dead - conditions.raised
        block.absent = [rank for rank in absent if rank not in unseen]
        block.unseen = [rank for rank in absent if rank in unseen]
        if block.absent:
            return
        halted = conditions.dead | conditions.raised | conditions.frozen
        unfinished = [call for call in match.calls.values() if call.state != OpState.COMPLETED]
        if len(block.calls) > 1 or block.calls[0].rank not in halted:
            block.halted = [call.rank for call in unfinished if call.rank in halted]
        block.behind = [call.rank for call in unfinished if self._blocking.is_queued(call)]

    def _absentees(self, block: Block) -> list[int]:
        match = block.match
        if match.is_p2p and match.channel.sender == NONE:
            able = [rank for rank in match.absent if not self.conditions.has_finished(rank, block.calls[0])]
            block.is_guess = len(match.absent) > 1
            return [rank for rank in able if rank not in self._in_blocks] or able or match.absent
        if match.group.backend == SETUP:
            asked = set(self.matching.signature(block.calls[0]).members)
            return [rank for rank in match.absent if rank in asked] or match.absent
        if match.absent or self.knows_members(match) or match.is_p2p or len(block.calls) < len(match.calls):
            return match.absent
        outsiders = self._possible_members(match)
        block.is_guess = len(outsiders) > 1
        return outsiders

    def knows_members(self, match: MatchedOperation) -> bool:
        """True if the group lists its ranks, or nbflight recorded them: each then reports all its groups."""
        return bool(match.group.ranks) or self.evidence.follows_ranks

    def _possible_members(self, match: MatchedOperation) -> list[int]:
        """The ranks that may belong to the group but have not used it yet. Gloo's dumps name no members."""
        excluded = set(match.members)
        if match.group.description not in ("", "undefined"):
            excluded.update(
                rank for sibling in self.siblings(match) for rank in self.matching.members(sibling)
            )
        outsiders = [rank for rank in range(self.recording.world_size) if rank not in excluded]
        unseen = [rank for rank in outsiders if rank in self.conditions.unseen]
        if any(call.state == OpState.COMPLETED for call in match.calls.values()):
            return []
        # By now every member has used the group, so only a rank whose oldest entries are lost can be one.
        if match.seq > 1:
            outsiders = [rank for rank in outsiders if 0 not in self.matching.of_rank(rank)["id"][:1]]
        return unseen or [rank for rank in outsiders if rank not in self._in_blocks] or outsiders

    def siblings(self, match: MatchedOperation) -> list[int]:
        """The groups with the same description and other members, such as the other rows of a mesh."""
        own = match.group
        members = set(match.members)
        return [
            index
            for index, group in enumerate(self.recording.groups)
            if (group.description, group.epoch, group.generation)
            == (own.description, own.epoch, own.generation)
            and members.isdisjoint(self.matching.members(index))
        ]

    def _find_age(self, block: Block) -> None:
        conditions = self.conditions
        spans = [(self._held_since(call), conditions.until(call)) for call in block.calls]
        block.since_ns = min(since for since, _ in spans)
        if not (block.absent or block.behind or block.unseen):  # It is stuck only since it last moved.
            moves = (
                max(c.issued_ns, c.started_ns, c.ended_ns * (c.state == OpState.COMPLETED))
                for c in block.match.calls.values()
            )
            block.since_ns = max(block.since_ns, *moves)
        block.age_ns = max(until for _, until in spans) - block.since_ns
        block.timed_out = any(map(conditions.timed_out, block.calls))
        block.is_suspect = (
            not self.evidence.shows_ages or block.timed_out or block.age_ns >= conditions.stall_ns
        )
        longest = max(until - since for since, until in spans)
        if block.is_suspect or longest >= self.settled_ns:
            self.blocked.update(call.rank for call in block.blocking_calls)
        self.blocked.update(call.rank for call in block.calls if call.state == OpState.FAILED)

    @property
    def settled_ns(self) -> float:
        """After this long in an operation, a rank is waiting and not just passing through."""
        return min(_SETTLED_NS, self.conditions.stall_ns / 4)

    def _held_since(self, call: Call) -> int:
        if not self.evidence.shows_ages or call.state == OpState.FAILED:
            return call.issued_ns
        own = self.matching.of_rank(call.rank)
        if call.has(OpFlag.DETACHED):
            return int(own["issued_ns"][-1])
        if call.started_ns:
            return max(call.issued_ns, call.started_ns)
        # The CPU runs ahead, so it was not held up before the operations ahead of it had ended.
        return int(own["ended_ns"][own["id"] < call.id].max(initial=call.issued_ns))

    def blocks_needing(self, ranks: Iterable[int]) -> list[Block]:
        """The blocks that need any of ``ranks``, directly or through others, with the nearest first."""
        queue = list(ranks)
        found = dict[Block, None]()
        seen = set(queue)
        for rank in queue:
            for block in self.needing.get(rank, ()):
                if block not in found:
                    found[block] = None
                    queue += [other for other in block.ranks if other not in seen]
                    seen.update(block.ranks)
        return list(found)

    def waiting_for(self, ranks: Collection[int]) -> list[int]:
        return sorted(
            {rank for block in self.blocks_needing(ranks) for rank in block.ranks}.difference(ranks)
        )
