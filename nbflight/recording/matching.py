"""The rule that says which operations of different ranks belong together.

A *channel* is what sequence numbers count within: a group's collectives, or what one rank sends to
another under one tag. Operations match if they have the same channel and the same position in it.

The position is the sequence number. A channel is *inexact* if its numbers cannot be compared, because
one is unknown or because a recv from any rank took some of its sends. There, each rank's unfinished
operations count from 1, and a finished one matches nothing.

The browser has a copy of this rule. tests/diagnosis/matching_vectors.json holds both to the same cases.
"""

from __future__ import annotations

from functools import cached_property
from typing import NamedTuple

import numpy as np

from nbflight.protocol.states import OpFlag, OpState
from nbflight.recording.model import NONE, Recording, Table

P2P = ("send", "recv")
POSITION_BITS = 36
POSITION_MASK = (1 << POSITION_BITS) - 1


class Channel(NamedTuple):
    group: int
    sender: int = NONE
    receiver: int = NONE
    tag: int = 0


class MatchKeys:
    """Gives each of ``operations`` a key: its channel's number in the high bits, its position in the low."""

    def __init__(self, recording: Recording, operations: Table) -> None:
        self._recording = recording
        self._operations = operations
        self._p2p_channels: list[Channel] = []
        channels = self._number_channels()
        self.is_inexact = self._find_inexact(channels)  # By channel number.
        self.keys: Table = channels << POSITION_BITS | self._positions(channels)

    def channel(self, number: int) -> Channel:
        groups = len(self._recording.groups)
        return Channel(number) if number < groups else self._p2p_channels[number - groups]

    @cached_property
    def issued_counts(self) -> dict[Channel, dict[int, int]]:
        """For each channel, the highest sequence number that each rank's counter says it has issued."""
        columns = ["group", "sender", "receiver", "tag", "rank", "issued"]
        counts: dict[tuple[int, ...], dict[int, int]] = {}
        for row in self._recording.progress[columns].tolist():
            counts.setdefault(row[:4], {})[row[4]] = row[5]
        return {Channel(*channel): issued for channel, issued in counts.items()}

    def _number_channels(self) -> Table:
        """A group's collectives have the group's index. Channels of send and recv come after those."""
        recording = self._recording
        operations = self._operations
        channels = operations["group"].astype(np.int64)
        is_p2p = np.array([signature.op in P2P for signature in recording.signatures], bool)
        if not is_p2p.any():
            return channels
        rows = np.flatnonzero(is_p2p[operations["signature"]])
        kinds = (channels[rows] * recording.world_size + operations["rank"][rows]) * len(is_p2p)
        _, first, kind_of = np.unique(
            kinds + operations["signature"][rows], return_index=True, return_inverse=True
        )
        samples = operations[rows[first]][["group", "rank", "signature"]].tolist()
        numbers: dict[Channel, int] = {}
        found = [numbers.setdefault(self._p2p_channel(*sample), len(numbers)) for sample in samples]
        channels[rows] = len(recording.groups) + np.array(found, np.int64)[kind_of]
        self._p2p_channels = list(numbers)
        return channels

    def _p2p_channel(self, group: int, rank: int, signature_index: int) -> Channel:
        signature = self._recording.signatures[signature_index]
        peer = signature.peer if 0 <= signature.peer < self._recording.world_size else NONE
        if signature.op == "recv":
            return Channel(group, peer, rank, signature.tag)
        return Channel(group, rank, rank if peer == NONE else peer, signature.tag)

    def _find_inexact(self, channels: Table) -> Table:
        p2p = self._p2p_channels
        is_inexact = np.zeros(len(self._recording.groups) + len(p2p), bool)
        is_inexact[channels[self._operations["seq"] == 0]] = True
        if p2p:
            known = [*p2p, *self.issued_counts]
            from_any = {(group, receiver, tag) for group, sender, receiver, tag in known if sender == NONE}
            is_inexact[-len(p2p) :] |= [(group, receiver, tag) in from_any for group, _, receiver, tag in p2p]
        return is_inexact

    def _positions(self, channels: Table) -> Table:
        """The position is 0 for a finished operation of an inexact channel."""
        operations = self._operations
        positions: Table = operations["seq"] & POSITION_MASK
        if self.is_inexact.any():
            is_inexact = self.is_inexact[channels]
            is_unfinished = (operations["state"] <= OpState.STARTED) | (operations["state"] == OpState.FAILED)
            positions[is_inexact] = 0
            rows = np.flatnonzero(is_inexact & is_unfinished)
            rows = rows[np.argsort(channels[rows], kind="stable")]
            owners = channels[rows] * self._recording.world_size + operations["rank"][rows]
            positions[rows] = 1 + places_in_runs(owners)
        return positions


def takes_part(operations: Table) -> Table:
    """False for each call that the library rejected, since no other rank ever sees it."""
    return np.asarray(operations["flags"] & OpFlag.REJECTED.value == 0)


def match_numbers(recording: Recording, *, exact_only: bool = False) -> Table:
    """A number for each operation, shared by those that match. One that matches nothing has its own."""
    operations = recording.operations
    rows = np.flatnonzero(takes_part(operations))
    found = MatchKeys(recording, operations[rows])
    is_matched = found.keys & POSITION_MASK > 0
    if exact_only:
        is_matched &= ~found.is_inexact[found.keys >> POSITION_BITS]
    keys = -1 - np.arange(len(operations))
    keys[rows[is_matched]] = found.keys[is_matched]
    return np.asarray(np.unique(keys, return_inverse=True)[1])


def run_starts(values: Table) -> Table:
    """The index at which each run of equal values begins."""
    begins = np.ones(len(values), bool)
    begins[1:] = values[1:] != values[:-1]
    return np.flatnonzero(begins)


def places_in_runs(values: Table) -> Table:
    """For each value, how many equal ones come just before it."""
    starts = run_starts(values)
    places: Table = np.arange(len(values)) - np.repeat(starts, np.diff(starts, append=len(values)))
    return places
