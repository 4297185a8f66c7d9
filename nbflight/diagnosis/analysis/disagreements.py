"""Finds the operations in which ranks first disagree, and which ranks are to blame."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from nbflight.diagnosis.analysis import agreement
from nbflight.diagnosis.analysis.matching import Call, MatchedOperation, Matching
from nbflight.diagnosis.analysis.namesakes import namesakes
from nbflight.diagnosis.analysis.wait_graph import Block, WaitGraph
from nbflight.protocol.states import OpState
from nbflight.recording.model import SETUP, Recording, Table

# After the first divergence all may differ, so only this many calls are looked at one by one.
_MAX_CALLS = 50_000


@dataclass(frozen=True, eq=False)
class Disagreement:
    match: MatchedOperation
    sides: list[list[Call]]  # Calls that agree, largest side first. Just one if only splits are wrong.
    culprits: list[int]  # Empty if nothing singles out a rank.
    failed_ranks: list[int]  # They raised in it, or Gloo killed them there.
    is_past: bool  # It ended in an earlier cell, so it explains nothing of the latest one.


def find_disagreements(graph: WaitGraph) -> list[Disagreement]:
    """The first disagreement of each set of culprits. What the same ranks get wrong later follows from it."""
    matching = graph.matching
    if not len(matching.order):
        return []
    found = []
    blamed_in: dict[bool, set[int]] = {True: set(), False: set()}
    for match in _suspects(matching):
        is_past = _is_past(matching, match)
        blamed = blamed_in[is_past]
        if not _can_be_compared(graph, match) or blamed.issuperset(match.calls):
            continue
        if is_past and _was_run_again(graph.recording, match):
            continue
        sides = _sides(matching, match)
        culprits = _minority(sides) if len(sides) > 1 else _with_wrong_splits(matching, match)
        if culprits is not None and blamed.isdisjoint(culprits or match.members):
            blamed.update(culprits or match.members)
            found.append(Disagreement(match, sides, culprits, _failed_ranks(graph, match), is_past))
    return found


def _failed_ranks(graph: WaitGraph, match: MatchedOperation) -> list[int]:
    killed = graph.conditions.gone if match.group.traits.dies_on_size_mismatch else set()
    return [
        call.rank
        for call in match.calls.values()
        if call.state == OpState.FAILED or (call.rank in killed and call.state != OpState.COMPLETED)
    ]


def _with_wrong_splits(matching: Matching, match: MatchedOperation) -> list[int] | None:
    """The ranks to blame if an all_to_all sends other amounts than are expected. None if it does not."""
    signatures = {rank: matching.signature(call) for rank, call in match.calls.items()}
    if agreement.is_balanced(match.members, signatures):
        return None
    if pairs := agreement.bad_splits(match.members, signatures):
        involved = Counter(rank for pair in pairs for rank in {pair.sender, pair.receiver})
        return [rank for rank, count in involved.items() if count == len(pairs)] or list(involved)
    usual, count = Counter(signatures.values()).most_common(1)[0]
    return [rank for rank in signatures if signatures[rank] != usual and 2 * count > len(signatures)]


def _is_past(matching: Matching, match: MatchedOperation) -> bool:
    calls = match.calls.values()
    return all(call.state == OpState.COMPLETED and call.issued_ns < matching.latest_cell_ns for call in calls)


def _was_run_again(recording: Recording, match: MatchedOperation) -> bool:
    """True if the operation's cell has been run again, which replaces the wrong results."""
    issued = max(call.issued_ns for call in match.calls.values())
    cells = [mark for mark in recording.marks if mark.kind == "cell"]
    own = [mark for mark in cells if mark.time_ns <= issued][-1:]
    return any(mark.time_ns > issued and mark.text == cell.text != "" for cell in own for mark in cells)


def _suspects(matching: Matching) -> Iterator[MatchedOperation]:
    """The matches whose calls differ, earliest first. Those that lack overwritten calls come last."""
    signatures = matching.column("signature")
    table = matching.recording.signatures
    suspect = matching.differ_in(signatures, lambda index: agreement.terms(table[index]))
    numbers = np.flatnonzero((suspect | _unbalanced(matching, signatures)) & matching.is_exact)
    if not len(numbers):
        return
    times = np.minimum.reduceat(matching.column("issued_ns"), matching.starts)[numbers]
    numbers = numbers[np.argsort(times, kind="stable")]
    numbers = numbers[np.cumsum(matching.sizes[numbers]) - matching.sizes[numbers] < _MAX_CALLS]
    suspects = [matching.numbered(number) for number in numbers]
    yield from sorted(suspects, key=lambda match: len(match.calls) + len(match.absent) < len(match.members))


def _unbalanced(matching: Matching, signatures: Table) -> Table:
    """For each match, whether it is an all_to_all in which what is sent may not be what is expected."""
    table = matching.recording.signatures
    unbalanced = np.zeros(len(matching.starts), bool)
    is_exchange = np.array([signature.op.startswith("all_to_all") for signature in table])
    verdicts: dict[tuple[int, bytes], bool] = {}
    for number in np.flatnonzero(is_exchange[signatures[matching.starts]] & (matching.sizes > 1)).tolist():
        span = slice(matching.starts[number], matching.starts[number] + matching.sizes[number])
        rows = matching.order[span]
        key = (
            int(matching.operations["group"][rows[0]]),
            signatures[span].tobytes() + matching.ranks[rows].tobytes(),
        )
        if key not in verdicts:
            by_rank = dict(
                zip(matching.ranks[rows].tolist(), (table[i] for i in signatures[span].tolist()), strict=True)
            )
            verdicts[key] = not agreement.is_balanced(matching.members(key[0]), by_rank)
        unbalanced[number] = verdicts[key]
    return unbalanced


def _can_be_compared(graph: WaitGraph, match: MatchedOperation) -> bool:
    if match.group.backend == SETUP:  # Ranks may make different groups, as long as nobody gets stuck.
        asked = {frozenset(graph.matching.signature(call).members) for call in match.calls.values()}
        return any(
            block.is_suspect and (block.match is match or _is_first_use(graph, block, asked))
            for block in graph.blocks
        )
    captured = graph.conditions.captured
    return captured.isdisjoint(match.members) or captured.issuperset(match.members)


def _is_first_use(graph: WaitGraph, block: Block, asked: set[frozenset[int]]) -> bool:
    """NCCL connects at a group's first operation. It hangs there if another group has the same name."""
    own = block.match.group
    return (
        block.match.seq <= 1
        and frozenset(own.ranks) in asked
        and any(own in groups for groups in namesakes(graph.recording.groups))
    )


def _sides(matching: Matching, match: MatchedOperation) -> list[list[Call]]:
    """Groups the calls that agree with each other, with the largest group first."""
    by_signature = defaultdict(list)
    for call in match.calls.values():
        by_signature[call.signature].append(call)
    sides: dict[agreement.Terms, list[Call]] = defaultdict(list)
    for calls in by_signature.values():
        sides[agreement.terms(matching.signature(calls[0]))] += calls
    return sorted(map(sorted, sides.values()), key=lambda side: -len(side))


def _minority(sides: list[list[Call]]) -> list[int]:
    is_tie = len(sides[0]) == len(sides[1])
    return [call.rank for side in (sides if is_tie else sides[1:]) for call in side]
