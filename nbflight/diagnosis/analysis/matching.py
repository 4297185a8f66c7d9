"""A recording's operations, grouped by the rule in ``recording/matching.py`` and indexed for the rules."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from nbflight.protocol.states import OpFlag, OpState
from nbflight.recording.matching import (
    POSITION_BITS,
    POSITION_MASK,
    Channel,
    MatchKeys,
    run_starts,
    takes_part,
)
from nbflight.recording.model import NONE, Group, Recording, Signature, Stack, Table


class Call(NamedTuple):
    """A row of the table of operations."""

    rank: int
    id: int
    group: int
    seq: int
    signature: int
    stack: int
    batch: int
    state: int
    flags: int
    issued_ns: int
    started_ns: int
    ended_ns: int

    def has(self, flag: OpFlag) -> bool:
        return bool(self.flags & flag.value)

    @property
    def not_begun(self) -> bool:
        return self.state == OpState.SCHEDULED and self.has(OpFlag.TIMED)


@dataclass(eq=False)
class MatchedOperation:
    """One collective, or one send with its recv: the call of each rank that issued it."""

    channel: Channel
    group: Group
    seq: int
    members: tuple[int, ...]
    calls: dict[int, Call]  # By rank. A ring may have moved on from a member's call.
    absent: list[int]  # Members that are not known to have issued it.
    is_exact: bool  # False when its calls are matched only by being the oldest that are open.

    @property
    def is_p2p(self) -> bool:
        return self.channel.receiver != NONE


class Matching:
    """The operations of the current epoch, grouped into matches.

    ``order`` lists their rows so that each match is contiguous, and ``starts`` gives the place in ``order``
    at which each match begins. A match's *number* is its index in ``starts``.
    """

    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        epoch = recording.epoch
        current = np.array([group.epoch == epoch for group in recording.groups], bool)
        operations = recording.operations
        counts = takes_part(operations)
        if not current.all():
            counts &= current[operations["group"]]
        self.operations = operations if counts.all() else operations[counts]
        self._fields = self.operations[list(Call._fields)]
        self.ranks = np.ascontiguousarray(self.operations["rank"])
        self.states = np.ascontiguousarray(self.operations["state"])
        self.rank_starts: list[int] = np.searchsorted(
            self.ranks, np.arange(recording.world_size + 1)
        ).tolist()
        self._rule = MatchKeys(recording, self.operations)
        self.keys = self._rule.keys
        self.order = np.argsort(self.keys, kind="stable")
        self._sorted_keys = self.keys[self.order]
        self.starts = run_starts(self._sorted_keys)
        self.sizes = np.diff(self.starts, append=len(self.order))
        channel_of = self._sorted_keys[self.starts] >> POSITION_BITS
        self.is_exact = ~self._rule.is_inexact[channel_of]
        self.is_collective = channel_of < len(recording.groups)
        self._assembled: dict[int, MatchedOperation] = {}
        self._reached: dict[int, dict[int, int]] = {}

    def calls(self, rows: Table) -> list[Call]:
        return list(map(Call._make, self._fields[rows].tolist()))

    def of_rank(self, rank: int) -> Table:
        return self.operations[self.rank_starts[rank] : self.rank_starts[rank + 1]]

    def signature(self, call: Call) -> Signature:
        return self.recording.signatures[call.signature]

    def stack(self, call: Call) -> Stack:
        return self.recording.stacks[call.stack] if call.stack != NONE else ()

    def column(self, name: str) -> Table:
        """A column of the operations, sorted by ``order``."""
        return np.ascontiguousarray(self.operations[name])[self.order]

    def differ_in(self, indices: Table, meaning: Callable[[int], Hashable]) -> Table:
        """For each match, whether ``meaning(index)`` differs among its calls. None is not compared."""
        differ: Table = np.minimum.reduceat(indices, self.starts) != np.maximum.reduceat(indices, self.starts)
        if not differ.any():
            return differ
        codes: dict[Hashable, int] = {None: NONE}
        code_of = np.full(indices.max() + 2, NONE, np.int32)  # The spare place is for the index NONE.
        is_used = np.zeros(len(code_of), bool)
        is_used[indices[np.repeat(differ, self.sizes)]] = True
        for index in np.flatnonzero(is_used[:-1]).tolist():
            code_of[index] = codes.setdefault(meaning(index), len(codes))
        values = code_of[indices]
        lowest = np.minimum.reduceat(values.view(np.uint32), self.starts)  # Unsigned, NONE is the highest.
        differ &= np.maximum.reduceat(values, self.starts) > lowest
        return differ

    @cached_property
    def first_rows(self) -> Table:
        """One operation of each match."""
        return self.order[self.starts]

    @cached_property
    def latest_cell_ns(self) -> int:
        """When the latest cell began that issued any operation. 0 outside a notebook."""
        cells = [mark.time_ns for mark in self.recording.marks if mark.kind == "cell"]
        latest = self.operations["issued_ns"].max(initial=0) if cells else 0
        return max((began for began in cells if began <= latest), default=0)

    @cached_property
    def is_recent(self) -> Table:
        recent: Table = self.operations["issued_ns"][self.first_rows] >= self.latest_cell_ns
        return recent

    def number_of(self, rank: int, id_: int) -> int:
        """The number of the match that holds a rank's operation."""
        key = self.keys[self.row_of(rank, id_)]
        return int(self.starts.searchsorted(self._sorted_keys.searchsorted(key)))

    def row_of(self, rank: int, id_: int) -> int:
        return self.rank_starts[rank] + int(self.of_rank(rank)["id"].searchsorted(id_))

    def numbered(self, number: int) -> MatchedOperation:
        return self.match(int(self._sorted_keys[self.starts[number]]))

    def match(self, key: int) -> MatchedOperation:
        if key not in self._assembled:
            self._assembled[key] = self._assemble(key)
        return self._assembled[key]

    def _assemble(self, key: int) -> MatchedOperation:
        number = channel_number(key)
        position = key & POSITION_MASK
        groups = self.recording.groups
        channel = self._rule.channel(number)
        calls = self.calls(self.order[self._span(key, key + 1)])
        by_rank = {call.rank: call for call in calls}
        members = self.members(channel.group)
        if channel.sender != NONE:
            members = tuple(dict.fromkeys((channel.sender, channel.receiver)))
        absent = [rank for rank in members if rank not in by_rank]
        if absent:
            reached = self._reach(number, channel)
            absent = [rank for rank in absent if reached.get(rank, 0) < position]
        is_exact = not self._rule.is_inexact[number]
        return MatchedOperation(
            channel, groups[channel.group], calls[0].seq, members, by_rank, absent, is_exact
        )

    def members(self, group: int) -> tuple[int, ...]:
        """The ranks of a group. If the recording does not list them, the ranks that are seen to use it."""
        return self.recording.groups[group].ranks or tuple(sorted(self._reach(group, Channel(group))))

    def _reach(self, number: int, channel: Channel) -> dict[int, int]:
        if number not in self._reached:
            span = self._span(number << POSITION_BITS, (number + 1) << POSITION_BITS)
            highest = np.full(self.recording.world_size, NONE, np.int64)
            np.maximum.at(highest, self.ranks[self.order[span]], self._sorted_keys[span] & POSITION_MASK)
            seen = np.flatnonzero(highest != NONE)
            reached = self._reached[number] = dict(zip(seen.tolist(), highest[seen].tolist(), strict=True))
            counts = {} if self._rule.is_inexact[number] else self._rule.issued_counts.get(channel, {})
            for rank, issued in counts.items():
                reached[rank] = max(reached.get(rank, 0), issued)
        return self._reached[number]

    def _span(self, low: int, high: int) -> slice:
        return slice(*self._sorted_keys.searchsorted((low, high)).tolist())


def channel_number(key: int) -> int:
    return key >> POSITION_BITS
