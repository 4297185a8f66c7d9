"""The collector's tables: values that operations share, and how far each rank has come."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import Any, Generic, TypeVar

import numpy as np

from nbflight.protocol.messages import Definition, FrameRow
from nbflight.protocol.states import OpFlag, OpState
from nbflight.recording.control_flow import Branch, Statement, Turn
from nbflight.recording.model import NONE, PROGRESS, Frame, Group, Signature, Stack, Table

Value = TypeVar("Value", bound=Hashable)
Channel = tuple[int, int, int, int]  # Group, sender, receiver and tag.
_SLACK = 4096  # A table may hold this many unused values, or as many as it uses, before it is compacted.


class Interned(Generic[Value]):
    """Numbers values in the order in which they come."""

    def __init__(self) -> None:
        self.values: list[Value] = []
        self._numbers: dict[Value, int] = {}
        self._limit = _SLACK

    def number(self, value: Value) -> int:
        number = self._numbers.setdefault(value, len(self.values))
        if number == len(self.values):
            self.values.append(value)
        return number

    @property
    def crowded(self) -> bool:
        return len(self.values) > self._limit

    def keep(self, used: Table) -> Table:
        """Drop the other values. Returns each old number's new one."""
        self.values, new_numbers = only_used(self.values, used)
        self._numbers = {value: number for number, value in enumerate(self.values)}
        self._limit = len(self.values) + max(len(self.values) // 2, _SLACK)
        return new_numbers


class Groups(Interned[Group]):
    """Ranks may give one group different timeouts and descriptions, and may change its timeout.

    Each variant has a number, so that an operation keeps the timeout that it was issued with.
    """

    def __init__(self) -> None:
        super().__init__()
        self.first_variant: list[int] = []  # For each number.
        self._firsts: dict[Group, int] = {}

    def number(self, value: Group) -> int:
        number = super().number(value)
        if number == len(self.first_variant):
            identity = value._replace(timeout_s=0, description="")
            self.first_variant.append(self._firsts.setdefault(identity, number))
        return number

    def keep(self, used: Table) -> Table:
        new_numbers = super().keep(used)
        self.first_variant = []
        self._firsts = {}
        for value in self.values:
            self.number(value)
        return new_numbers

    def merged(self, rows: Table) -> tuple[list[Group], Table]:
        """One group for all its variants, and each number's new one.

        It has the shortest timeout of these operations that did not complete, or else its newest.
        """
        if len(self._firsts) == len(self.values):
            return list(self.values), np.arange(len(self.values))
        unfinished = np.unique(rows["group"][rows["state"] != OpState.COMPLETED]).tolist()
        unfinished.sort(key=lambda number: -self.values[number].timeout_s)
        values = list(self.values)
        for number in [*range(len(values)), *unfinished]:
            first = self.first_variant[number]
            values[first] = values[first]._replace(timeout_s=self.values[number].timeout_s)
        values, new_numbers = only_used(values, np.array(self.first_variant))
        return values, new_numbers[self.first_variant]


def only_used(values: list[Value], used: Table) -> tuple[list[Value], Table]:
    """The values whose numbers are used, and each old number's new one. NONE stays NONE."""
    wanted = np.zeros(len(values) + 1, bool)
    wanted[used] = True
    kept = np.flatnonzero(wanted[:-1])
    new_numbers = np.full(len(values) + 1, NONE, np.int32)
    new_numbers[kept] = np.arange(len(kept))
    return [values[number] for number in kept.tolist()], new_numbers


def _frozen(value: object) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value


def to_stack(frames: Iterable[FrameRow]) -> Stack:
    return tuple(Frame(*frame) for frame in frames)


def to_statement(row: Iterable[object]) -> Statement:
    return Statement(*_frozen(list(row)))


def to_branch(row: Iterable[object], first_id: int) -> Branch:
    """``first_id`` is that of the ring's first operation."""
    branch = Branch(*_frozen(list(row)))
    turns = (Turn(*turn) for turn in branch.turns)
    return branch._replace(turns=tuple(it._replace(operation=it.operation + first_id) for it in turns))


def to_value(entry: Definition) -> Group | Signature | Stack:
    """The group, signature or stack that a log entry defines."""
    if entry["type"] == "stack":
        return to_stack(entry["frames"])
    kind = Group if entry["type"] == "group" else Signature
    return kind(**{name: _frozen(value) for name, value in entry["fields"].items() if name in kind._fields})


class Progress:
    """The highest seq that each rank has issued and completed on each channel."""

    def __init__(self, groups: Groups) -> None:
        self._groups = groups
        self._counts: dict[tuple[int, Channel], list[int]] = {}
        self._limit = 4 * _SLACK

    def advance(self, rank: int, channel: Channel, issued: int, completed: int = NONE) -> None:
        counts = self._counts.setdefault((rank, self._merged(channel)), [issued, completed])
        counts[:] = max(counts[0], issued), max(counts[1], completed)

    def _merged(self, channel: Channel) -> Channel:
        return self._groups.first_variant[channel[0]], *channel[1:]

    def add(self, rows: Table, signatures: list[Signature]) -> None:
        rejected = rows["flags"] & int(OpFlag.REJECTED) != 0
        if rejected.any():
            # It may have been counted while it was open. Its seq goes to the rank's next operation.
            for rank, channel, seq, _ in _summarise(rows[rejected], signatures):
                counts = self._counts.get((rank, self._merged(channel)))
                if counts and counts[0] == seq > counts[1]:
                    counts[0] = seq - 1
            rows = rows[~rejected]
        for rank, channel, issued, completed in _summarise(rows, signatures):
            self.advance(rank, channel, issued, completed)

    def table(self) -> Table:
        return np.array(
            [(rank, *channel, *counts) for (rank, channel), counts in self._counts.items()], PROGRESS
        )

    @property
    def crowded(self) -> bool:
        return len(self._counts) > self._limit

    def keep(self, rows: Table, signatures: list[Signature]) -> None:
        """Forget channels that no held operation is on; a job may use a new tag for every send.

        A channel goes for all ranks or none, or one end would seem to lag.
        """
        if self.crowded:
            used = {self._merged(channel) for _, channel, _, _ in _summarise(rows, signatures)}
            self._counts = {key: counts for key, counts in self._counts.items() if key[1] in used}
            self._limit = max(2 * len(self._counts), 4 * _SLACK)

    def renumber(self, groups: Table) -> None:
        self._counts = {
            (rank, (int(groups[group]), *route)): counts  # type: ignore[misc]
            for (rank, (group, *route)), counts in self._counts.items()
        }


def _summarise(rows: Table, signatures: list[Signature]) -> Iterable[tuple[int, Channel, int, int]]:
    """Loops in Python once for each rank and channel, not for each operation."""
    if not len(rows):
        return
    numbers, which = np.unique(rows["signature"], return_inverse=True)
    # All collectives of a group are on one channel, so one of their signatures stands for the rest.
    is_p2p = np.array([signatures[number].op in ("send", "recv") for number in numbers.tolist()])
    stands_for = np.where(is_p2p, numbers, numbers[is_p2p.argmin()])[which]
    order = np.lexsort((stands_for, rows["group"], rows["rank"]))
    keys = np.stack([rows["rank"][order], rows["group"][order], stands_for[order]], axis=1)
    starts = np.flatnonzero(np.concatenate([[True], (keys[1:] != keys[:-1]).any(axis=1)]))
    seqs = rows["seq"][order]
    issued = np.maximum.reduceat(seqs, starts).tolist()
    completed = np.maximum.reduceat(np.where(rows["state"][order] == OpState.COMPLETED, seqs, NONE), starts)
    for (rank, group, number), *counts in zip(keys[starts].tolist(), issued, completed.tolist(), strict=True):
        yield rank, (group, *signatures[number].route(rank)), counts[0], counts[1]
