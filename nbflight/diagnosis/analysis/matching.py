"""Matching operations across ranks.

A *channel* is what sequence numbers count within: a group's collectives, or what one rank sends to
another under one tag. A *meeting* is one sequence number of one channel, and has a *call* from each
rank that issued it.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from nbflight.protocol.states import OpFlag, OpState
from nbflight.recording.model import NONE, Group, Recording, Signature, Stack, Table

_SEQ_BITS = 36
_SEQ_MASK = (1 << _SEQ_BITS) - 1
P2P = ("send", "recv")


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


class Channel(NamedTuple):
    group: int
    sender: int = NONE
    receiver: int = NONE
    tag: int = 0


@dataclass(eq=False)
class MatchedOperation:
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
    """The operations of the current epoch. ``order`` sorts them by meeting; ``starts`` cuts that up."""

    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        epoch = recording.epoch
        current = np.array([group.epoch == epoch for group in recording.groups], bool)
        operations = recording.operations
        counts = operations["flags"] & OpFlag.REJECTED.value == 0
        if not current.all():
            counts &= current[operations["group"]]
        self.operations = operations if counts.all() else operations[counts]
        self._fields = self.operations[list(Call._fields)]
        self.ranks = np.ascontiguousarray(self.operations["rank"])
        self.states = np.ascontiguousarray(self.operations["state"])
        self.rank_starts: list[int] = np.searchsorted(
            self.ranks, np.arange(recording.world_size + 1)
        ).tolist()
        self._p2p: list[Channel] = []
        channels = self._number_channels()
        self._loose = self._loose_channels(channels)
        self.keys = channels << _SEQ_BITS | self._positions(channels)
        self.order = np.argsort(self.keys, kind="stable")
        self._sorted_keys = self.keys[self.order]
        self.starts = run_starts(self._sorted_keys)
        self.sizes = np.diff(self.starts, append=len(self.order))
        channel_of = self._sorted_keys[self.starts] >> _SEQ_BITS
        self.is_exact = ~self._loose[channel_of]
        self.is_collective = channel_of < len(recording.groups)
        self._meetings: dict[int, MatchedOperation] = {}
        self._reached: dict[int, dict[int, int]] = {}

    def _number_channels(self) -> Table:
        """A group's collectives have its own index, and pairs of ranks are numbered from there on."""
        recording, channels = self.recording, self.operations["group"].astype(np.int64)
        is_p2p = np.array([signature.op in P2P for signature in recording.signatures], bool)
        if not is_p2p.any():
            return channels
        rows = np.flatnonzero(is_p2p[self.operations["signature"]])
        kinds = (channels[rows] * recording.world_size + self.ranks[rows]) * len(is_p2p)
        _, first, kind_of = np.unique(
            kinds + self.operations["signature"][rows], return_index=True, return_inverse=True
        )
        numbers: dict[Channel, int] = {}
        found = [numbers.setdefault(self._pair(call), len(numbers)) for call in self.calls(rows[first])]
        channels[rows] = len(recording.groups) + np.array(found, np.int64)[kind_of]
        self._p2p = list(numbers)
        return channels

    def _pair(self, call: Call) -> Channel:
        signature = self.signature(call)
        peer = signature.peer if 0 <= signature.peer < self.recording.world_size else NONE
        if signature.op == "recv":
            return Channel(call.group, peer, call.rank, signature.tag)
        return Channel(call.group, call.rank, call.rank if peer == NONE else peer, signature.tag)

    def _loose_channels(self, channels: Table) -> Table:
        """Counts cannot be compared where they are unknown, or where a recv from any rank took some sends."""
        loose = np.zeros(len(self.recording.groups) + len(self._p2p), bool)
        loose[channels[self.operations["seq"] == 0]] = True
        if self._p2p:
            counted = [*self._p2p, *self._counters]
            to_any = {(group, to, tag) for group, sender, to, tag in counted if sender == NONE}
            loose[-len(self._p2p) :] |= [(group, to, tag) in to_any for group, _, to, tag in self._p2p]
        return loose

    def _positions(self, channels: Table) -> Table:
        """Sequence numbers. On a loose channel, each rank's unfinished operations count from 1 instead."""
        positions: Table = self.operations["seq"] & _SEQ_MASK
        if self._loose.any():
            is_loose = self._loose[channels]
            positions[is_loose] = 0
            rows = np.flatnonzero(
                is_loose & ((self.states <= OpState.STARTED) | (self.states == OpState.FAILED))
            )
            rows = rows[np.argsort(channels[rows], kind="stable")]
            positions[rows] = 1 + places_in_runs(
                channels[rows] * self.recording.world_size + self.ranks[rows]
            )
        return positions

    @cached_property
    def _counters(self) -> dict[Channel, dict[int, int]]:
        counters: dict[tuple[int, ...], dict[int, int]] = {}
        for row in self.recording.progress[["group", "sender", "receiver", "tag", "rank", "issued"]].tolist():
            counters.setdefault(row[:4], {})[row[4]] = row[5]
        return {Channel(*channel): issued for channel, issued in counters.items()}

    def calls(self, rows: Table) -> list[Call]:
        return list(map(Call._make, self._fields[rows].tolist()))

    def of_rank(self, rank: int) -> Table:
        return self.operations[self.rank_starts[rank] : self.rank_starts[rank + 1]]

    def signature(self, call: Call) -> Signature:
        return self.recording.signatures[call.signature]

    def stack(self, call: Call) -> Stack:
        return self.recording.stacks[call.stack] if call.stack != NONE else ()

    def column(self, name: str) -> Table:
        """In the order of meetings."""
        return np.ascontiguousarray(self.operations[name])[self.order]

    def differ_in(self, indices: Table, meaning: Callable[[int], Hashable]) -> Table:
        """For each meeting, whether its indices into a table mean different things. None means nothing."""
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
        """One operation of each meeting."""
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
        """The meeting of a rank's operation, as a place in ``starts``."""
        key = self.keys[self.row_of(rank, id_)]
        return int(self.starts.searchsorted(self._sorted_keys.searchsorted(key)))

    def row_of(self, rank: int, id_: int) -> int:
        return self.rank_starts[rank] + int(self.of_rank(rank)["id"].searchsorted(id_))

    def numbered(self, number: int) -> MatchedOperation:
        return self.meeting(int(self._sorted_keys[self.starts[number]]))

    def meeting(self, key: int) -> MatchedOperation:
        if key not in self._meetings:
            self._meetings[key] = self._assemble(key)
        return self._meetings[key]

    def _assemble(self, key: int) -> MatchedOperation:
        number, position = channel_number(key), key & _SEQ_MASK
        groups = self.recording.groups
        channel = Channel(number) if number < len(groups) else self._p2p[number - len(groups)]
        calls = self.calls(self.order[self._span(key, key + 1)])
        by_rank = {call.rank: call for call in calls}
        members = self.members(channel.group)
        if channel.sender != NONE:
            members = tuple(dict.fromkeys((channel.sender, channel.receiver)))
        absent = [rank for rank in members if rank not in by_rank]
        if absent:
            reached = self._reach(number, channel)
            absent = [rank for rank in absent if reached.get(rank, 0) < position]
        is_exact = not self._loose[number]
        return MatchedOperation(
            channel, groups[channel.group], calls[0].seq, members, by_rank, absent, is_exact
        )

    def members(self, group: int) -> tuple[int, ...]:
        """Where they are unknown, the ranks that are seen to use the group."""
        return self.recording.groups[group].ranks or tuple(sorted(self._reach(group, Channel(group))))

    def _reach(self, number: int, channel: Channel) -> dict[int, int]:
        if number not in self._reached:
            span = self._span(number << _SEQ_BITS, (number + 1) << _SEQ_BITS)
            highest = np.full(self.recording.world_size, NONE, np.int64)
            np.maximum.at(highest, self.ranks[self.order[span]], self._sorted_keys[span] & _SEQ_MASK)
            seen = np.flatnonzero(highest != NONE)
            reached = self._reached[number] = dict(zip(seen.tolist(), highest[seen].tolist(), strict=True))
            for rank, issued in ({} if self._loose[number] else self._counters.get(channel, {})).items():
                reached[rank] = max(reached.get(rank, 0), issued)
        return self._reached[number]

    def _span(self, low: int, high: int) -> slice:
        return slice(*self._sorted_keys.searchsorted((low, high)).tolist())


def channel_number(key: int) -> int:
    return key >> _SEQ_BITS


def run_starts(values: Table) -> Table:
    """Where each run of equal values begins."""
    begins = np.ones(len(values), bool)
    begins[1:] = values[1:] != values[:-1]
    return np.flatnonzero(begins)


def places_in_runs(values: Table) -> Table:
    """For each value, how many equal ones come just before it."""
    starts = run_starts(values)
    places: Table = np.arange(len(values)) - np.repeat(starts, np.diff(starts, append=len(values)))
    return places
