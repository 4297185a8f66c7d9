"""Sends and receives whose end a dump does not show, judged by the dumps of their peers."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator
from itertools import groupby
from typing import NamedTuple

import numpy as np

from nbflight.protocol.states import OpState
from nbflight.recording.backends import Traits, traits
from nbflight.recording.matching import P2P
from nbflight.recording.model import NONE, Recording
from nbflight.text.phrases import rank_list

_DONE_AT_ISSUE = (
    "The last sends and receives of {ranks} may be stuck. They were marked as completed when they were "
    "issued, as torch 2.15 does in a batch on {backend}. torch 2.16 records their real end."
)
_UNWAITED = (
    "Sends and receives of {ranks} may be stuck. Gloo marks their end only once the program has waited for "
    "them, and dumps hold no tags to match them by."
)
_OVERTAKEN = "Collectives of {ranks} never completed, though later ones did. They raised, or they are stuck."
_NO_ENDS = "The last operations of {ranks} may be stuck: PyTorch does not record when they end on {backend}."

Pair = tuple[int, int, int]  # The group, the sender and the receiver.
Message = tuple[Pair, int]  # With its seq.


class Transfer(NamedTuple):
    row: int
    rank: int
    peer: int
    is_send: bool
    pair: Pair
    seq: int
    batch: int
    state: int
    stack: int

    @property
    def message(self) -> Message:
        return self.pair, self.seq


Queue = list[list[Transfer]]  # The batches of one rank in one group.


def settle(recording: Recording, counted: Collection[int]) -> None:
    """Open the transfers that cannot have ended, and mark those as ``LOST`` that may have.

    ``counted`` are the ranks whose dumps hold all that they issued.
    """
    operations = recording.operations
    on_host = np.array([traits(group.backend).on_host for group in recording.groups], bool)
    is_open_on_host = (operations["state"] <= OpState.STARTED) & on_host[operations["group"]]
    if not np.any(is_open_on_host | (operations["state"] == OpState.LOST)):
        return
    transfers = list(_transfers(recording))
    unknown = [each for each in transfers if each.state == OpState.LOST]
    on_hosts = [each for each in transfers if is_open_on_host[each.row]]
    wrapped = {rank.rank for rank in recording.ranks if rank.recorded}.difference(counted)
    uncounted = {each.row for each in unknown if each.rank not in counted or each.peer not in counted}
    uncounted.update(
        each.row for each in on_hosts if wrapped & {each.rank, each.peer} and not _blocks(recording, each)
    )
    operations["seq"][list(uncounted)] = 0
    operations["state"][[*uncounted, *(each.row for each in _open_on_both_sides(on_hosts))]] = OpState.LOST
    replay = _Replay(_queues(recording, [each for each in unknown if each.row not in uncounted]), transfers)
    operations["state"][[each.row for each in replay.stuck()]] = OpState.SCHEDULED


def notes(recording: Recording) -> list[str]:
    """Sentences that say whose operations have no known end, and why."""
    rows = recording.operations[recording.operations["state"] == OpState.LOST]
    ranks: dict[tuple[str, str], set[int]] = defaultdict(set)
    for rank, group, signature in set(rows[["rank", "group", "signature"]].tolist()):
        backend = recording.groups[group].backend
        ranks[_reason(traits(backend), recording.signatures[signature].op in P2P), backend].add(rank)
    return [
        reason.format(ranks=rank_list(sorted(some)), backend=backend)
        for (reason, backend), some in sorted(ranks.items())
    ]


def _reason(known: Traits, is_p2p: bool) -> str:
    if known.on_host:
        return _UNWAITED if is_p2p else _OVERTAKEN
    return _DONE_AT_ISSUE if known.on_stream and is_p2p else _NO_ENDS


def _transfers(recording: Recording) -> Iterator[Transfer]:
    operations = recording.operations
    is_p2p = np.array([signature.op in P2P for signature in recording.signatures], bool)
    rows = np.flatnonzero(is_p2p[operations["signature"]])
    fields = operations[["rank", "group", "signature", "seq", "batch", "state", "stack"]][rows].tolist()
    for row, (rank, group, index, *rest) in zip(rows.tolist(), fields, strict=True):
        signature = recording.signatures[index]
        sender, receiver, _ = signature.route(rank)
        yield Transfer(row, rank, signature.peer, signature.op == "send", (group, sender, receiver), *rest)


def _blocks(recording: Recording, transfer: Transfer) -> bool:
    """True if it came from ``send`` or ``recv``, which wait at once."""
    stack = recording.stacks[transfer.stack] if transfer.stack != NONE else ()
    return any(frame.function in P2P and frame.file.endswith("distributed_c10d.py") for frame in stack)


def _open_on_both_sides(transfers: list[Transfer]) -> Iterator[Transfer]:
    """These may be over and not yet waited for, or stuck because their tags differ."""
    sides: dict[Pair, tuple[list[Transfer], list[Transfer]]] = defaultdict(lambda: ([], []))
    for each in transfers:
        sides[each.pair][each.is_send].append(each)
    for receives, sends in sides.values():
        for both in zip(receives, sends, strict=False):
            yield from both


def _queues(recording: Recording, transfers: list[Transfer]) -> list[Queue]:
    """A stream runs batches in turn. Without one, all of a rank's transfers may run at once."""
    own = defaultdict(list)
    for each in transfers:
        own[each.rank, each.pair[0]].append(each)
    return [
        [list(batch) for _, batch in groupby(some, lambda it: ~it.row if it.batch == NONE else it.batch)]
        if traits(recording.groups[group].backend).on_stream
        else [some]
        for (_, group), some in own.items()
    ]


class _Replay:
    """Runs the queues as far as they can have come. A small send need not wait for its recv to start."""

    def __init__(self, queues: list[Queue], transfers: list[Transfer]) -> None:
        self._queues = [queue[::-1] for queue in queues]  # The next batch is the last.
        self._issued = {(each.is_send, each.pair): each.seq for each in transfers}
        self._unsent = {each.message for queue in queues for batch in queue for each in batch if each.is_send}
        self._waiting: dict[Message, Queue] = {}
        self._ready = list(self._queues)

    def stuck(self) -> Iterator[Transfer]:
        for queue in self._queues:
            self._start(queue[-1])
        while self._ready:
            self._advance(self._ready.pop())
        for *later, front in filter(None, self._queues):
            yield from filter(self._is_blocked, front)
            yield from (each for batch in later for each in batch)

    def _start(self, batch: list[Transfer]) -> None:
        sent = [each.message for each in batch if each.is_send]
        self._unsent.difference_update(sent)
        self._ready += [self._waiting.pop(message) for message in sent if message in self._waiting]

    def _advance(self, queue: Queue) -> None:
        while queue:
            batch = queue[-1]
            while batch and not self._is_blocked(batch[-1]):
                batch.pop()
            if batch:
                if not batch[-1].is_send:
                    self._waiting[batch[-1].message] = queue
                return
            queue.pop()
            self._start(queue[-1] if queue else [])

    def _is_blocked(self, transfer: Transfer) -> bool:
        group, _, receiver = transfer.pair
        if transfer.is_send and (False, (group, NONE, receiver)) in self._issued:
            return False  # A recv from any rank may have taken it.
        has_match = transfer.seq <= self._issued.get((not transfer.is_send, transfer.pair), 0)
        return not has_match or (not transfer.is_send and transfer.message in self._unsent)
