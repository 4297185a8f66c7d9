"""Picks two ranks that have parted, and the pairs of places at which they differ."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from nbflight.diagnosis.analysis.matching import Call, Matching
from nbflight.diagnosis.analysis.purpose import is_join_stand_in
from nbflight.diagnosis.analysis.wait_graph import WaitGraph
from nbflight.diagnosis.findings import Finding
from nbflight.protocol.states import OpState, RankState
from nbflight.recording.matching import POSITION_BITS
from nbflight.recording.model import NONE, Stack, Table
from nbflight.recording.user_code import is_outside_torch, split_at_thread

_MAX_PAIRS = 6
_MAX_PARTINGS = 4
Site = tuple[tuple[str, int], ...]  # The files and lines of a stack, without PyTorch's and Python's.


@dataclass(frozen=True)
class Position:
    """Where a rank is, or was when it issued an operation. The stack is empty if its program is over."""

    rank: int
    stack: Stack
    operation: int  # The id of its operation there, or of its next one.
    is_call: bool
    previous: Stack  # That of its operation before this one.


Pair = tuple[Position, Position]


@dataclass(frozen=True)
class Parting:
    """``pairs`` are in the order in which they came about, and the last is the fault itself."""

    ranks: tuple[int, int]
    pairs: list[Pair]
    # Calls that only one of the two makes, and that the other answers from a line of its own, by design.
    roles: frozenset[Site]
    sites: dict[int, set[Site]]  # Those from which each of the two has made calls.


@lru_cache(maxsize=4096)
def site_of(stack: Stack) -> Site:
    return tuple(
        (frame.file, frame.line) for frame in split_at_thread(stack)[0] if is_outside_torch(frame.file)
    )


def partings(graph: WaitGraph, finding: Finding) -> Iterator[Parting]:
    matching = graph.matching
    rows = [matching.row_of(rank, id_) for rank, id_ in finding.evidence]
    calls = matching.calls(np.array(rows, np.int64))
    finals = (
        _mismatched(matching, finding, calls)
        if finding.kind == "mismatch"
        else _absent(graph, finding, calls)
    )
    seen: set[tuple[Site, Site]] = set()
    for final in finals:
        sites = site_of(final[0].stack), site_of(final[1].stack)
        if sites not in seen and len(seen) < _MAX_PARTINGS:
            seen.add(sites)
            yield _with_history(matching, final)


def position_of(graph: WaitGraph, rank: int) -> Position:
    """Where the rank is waiting, or else where it is or was last."""
    own = graph.matching.of_rank(rank)
    for block in graph.blocks:
        for call in block.blocking_calls if rank in block.ranks else ():
            if call.rank == rank:
                return _at_call(graph.matching, call)
    state = graph.recording.ranks[rank]
    is_over = state.state in (RankState.EXITED, RankState.IDLE) and not state.was_interrupted
    left_at = tuple(scope.frame for scope in state.scopes if scope.frame.line)
    following = int(own["id"].max(initial=NONE)) + 1
    previous = _stack_before(graph.matching, rank, following)
    return Position(rank, left_at if is_over else state.stack, following, False, previous)


def _at_call(matching: Matching, call: Call) -> Position:
    return Position(
        call.rank, matching.stack(call), call.id, True, _stack_before(matching, call.rank, call.id)
    )


def _stack_before(matching: Matching, rank: int, id_: int) -> Stack:
    row = matching.row_of(rank, id_) - 1
    index = matching.operations["stack"][row] if row >= matching.rank_starts[rank] else NONE
    return matching.recording.stacks[index] if index != NONE else ()


def _mismatched(matching: Matching, finding: Finding, calls: list[Call]) -> Iterator[Pair]:
    odd = next((call for call in calls if call.rank in finding.culprits), calls[0])
    others = [call for call in calls if (call.stack, call.signature) != (odd.stack, odd.signature)]
    others.sort(key=lambda call: call.rank in finding.culprits)
    for other in others[:1]:
        yield _at_call(matching, odd), _at_call(matching, other)


def _absent(graph: WaitGraph, finding: Finding, calls: list[Call]) -> Iterator[Pair]:
    matching = graph.matching
    for call in {(call.group, call.seq): call for call in reversed(calls)}.values():
        match = matching.numbered(matching.number_of(call.rank, call.id))
        needed = [rank for block in graph.blocks if block.match is match for rank in block.needs]
        absent = [rank for rank in needed or match.absent if graph.recording.ranks[rank].recorded]
        for rank in sorted(absent, key=lambda rank: rank not in finding.culprits)[:1]:
            yield position_of(graph, rank), _at_call(matching, call)


def _with_history(matching: Matching, final: Pair) -> Parting:
    """Adds the earlier operations in which the two ranks met from different lines."""
    one, other = (_collectives(matching, position) for position in final)
    _, here, there = np.intersect1d(matching.keys[one], matching.keys[other], return_indices=True)
    order = np.argsort(here)
    rows = np.stack([one[here[order]], other[there[order]]], axis=1)
    indices = matching.operations["stack"][rows]
    _, firsts = np.unique(indices, axis=0, return_index=True)
    stacks = [*matching.recording.stacks, ()]
    used = [
        {site_of(stacks[index]) for index in np.unique(indices[:, side])} | {site_of(final[side].stack)}
        for side in (0, 1)
    ]
    pairs = []
    roles: set[Site] = set()
    met: set[Site] = set()
    for at in np.sort(firsts).tolist():
        own, theirs = (stacks[index] for index in indices[at])
        sites = {site_of(own), site_of(theirs)}
        is_own_line = site_of(own) not in used[1] and site_of(theirs) not in used[0]
        if is_own_line and met.isdisjoint(sites):
            roles |= sites
        met |= sites
        differ = len(sites) > 1 or split_at_thread(own)[1] != split_at_thread(theirs)[1]
        if differ and not sites <= roles and not is_join_stand_in(own) and not is_join_stand_in(theirs):
            first, second = matching.calls(rows[at])
            pairs.append((_at_call(matching, first), _at_call(matching, second)))
    ranks = final[0].rank, final[1].rank
    return Parting(ranks, [*pairs[:_MAX_PAIRS], final], frozenset(roles), dict(zip(ranks, used, strict=True)))


def _collectives(matching: Matching, position: Position) -> Table:
    """The rows of a rank's collectives in the latest cell, before this position."""
    start = matching.rank_starts[position.rank]
    own = matching.of_rank(position.rank)
    is_collective = matching.keys[start : start + len(own)] >> POSITION_BITS < len(matching.recording.groups)
    is_before = (own["id"] < position.operation) & (own["issued_ns"] >= matching.latest_cell_ns)
    return start + np.flatnonzero(is_collective & is_before & (own["state"] != OpState.LOST))
