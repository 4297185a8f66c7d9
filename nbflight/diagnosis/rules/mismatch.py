"""The rule for ``mismatch``: ranks met in one operation and disagree about it."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from nbflight.diagnosis.analysis import agreement
from nbflight.diagnosis.analysis.matching import Call, MatchedOperation, Matching
from nbflight.diagnosis.analysis.wait_graph import WaitGraph
from nbflight.diagnosis.findings import Finding
from nbflight.diagnosis.rules.phrases import (
    MAX_LINES,
    at,
    callers,
    finding_about,
    operation,
    other_waits,
    purpose_of,
)
from nbflight.protocol.states import OpFlag, OpState
from nbflight.recording.model import SETUP, Recording, Table
from nbflight.text.phrases import rank_list, ranks_do, sentence

# How long to wait for ranks whose calls could still change the majority.
_PATIENCE_NS = 500_000_000
# After the first divergence all may differ, so only this many calls are looked at one by one.
_MAX_CALLS = 50_000
_ADVICE = {
    "operation": "Every rank must issue the same operations in the same order. Look just before this line "
    "for a branch, a loop or an exception that made some ranks skip one or add one.",
    "size": "Give every rank a tensor of the same size. If lengths really differ, exchange them first and "
    "pad, or use all_gather_object. If these are different tensors, the order of the calls differs.",
    "dtype": "Cast to one dtype on every rank before the call. Check that autocast is on for all or none.",
    "reduce_op": "Pass the same `op` on every rank.",
    "root": "Pass the same `src` or `dst` on every rank. It is a global rank, also in a subgroup.",
    "members": "Every rank must call new_group for every group, with the same ranks and in the same order, "
    "also where it is not a member.",
    "splits": "What one rank sends to another must be what that one expects. Exchange the counts first, "
    "with an all_to_all of their own, and build the output splits from them.",
}
_ONE_TOO_MANY = "If that call is under a branch such as `if rank == 0:`, make it on all ranks."


@dataclass
class Mismatch:
    meeting: MatchedOperation
    finding: Finding
    is_settled: bool = True  # False for the moment in which more ranks may come and change the majority.
    is_past: bool = False  # It ended in an earlier cell, so it explains nothing of the latest one.


def find_mismatches(graph: WaitGraph) -> list[Mismatch]:
    """The first divergence of each set of culprits. What the same ranks get wrong later follows from it."""
    meetings, found = graph.meetings, []
    if not len(meetings.order):
        return []
    blamed_in: dict[bool, set[int]] = {True: set(), False: set()}
    for meeting in _suspects(meetings):
        is_past = _is_past(meetings, meeting)
        blamed = blamed_in[is_past]
        if not _can_be_compared(graph, meeting) or blamed.issuperset(meeting.calls):
            continue
        if is_past and _was_run_again(graph.recording, meeting):
            continue
        sides = _sides(meetings, meeting)
        if len(sides) > 1 and not blamed.isdisjoint(_minority(sides)):
            continue
        mismatch = _of_terms(graph, meeting, sides) if len(sides) > 1 else _of_splits(meetings, meeting)
        if mismatch and blamed.isdisjoint(mismatch.finding.culprits or meeting.members):
            blamed.update(mismatch.finding.culprits or meeting.members)
            mismatch.is_past = is_past
            _add_outcome(graph, mismatch)
            found.append(mismatch)
    return found


def _is_past(meetings: Matching, meeting: MatchedOperation) -> bool:
    calls = meeting.calls.values()
    return all(call.state == OpState.COMPLETED and call.issued_ns < meetings.latest_cell_ns for call in calls)


def _was_run_again(recording: Recording, meeting: MatchedOperation) -> bool:
    """Running its cell again replaces the wrong results."""
    issued = max(call.issued_ns for call in meeting.calls.values())
    cells = [mark for mark in recording.marks if mark.kind == "cell"]
    own = [mark for mark in cells if mark.time_ns <= issued][-1:]
    return any(mark.time_ns > issued and mark.text == cell.text != "" for cell in own for mark in cells)


def _suspects(meetings: Matching) -> Iterator[MatchedOperation]:
    """Earliest first, but last those whose calls have partly left the rings: their votes mislead."""
    signatures, table = meetings.column("signature"), meetings.recording.signatures
    suspect = meetings.differ_in(signatures, lambda index: agreement.terms(table[index]))
    numbers = np.flatnonzero((suspect | _unbalanced(meetings, signatures)) & meetings.is_exact)
    if not len(numbers):
        return
    times = np.minimum.reduceat(meetings.column("issued_ns"), meetings.starts)[numbers]
    numbers = numbers[np.argsort(times, kind="stable")]
    numbers = numbers[np.cumsum(meetings.sizes[numbers]) - meetings.sizes[numbers] < _MAX_CALLS]
    suspects = [meetings.numbered(number) for number in numbers]
    yield from sorted(
        suspects, key=lambda meeting: len(meeting.calls) + len(meeting.absent) < len(meeting.members)
    )


def _unbalanced(meetings: Matching, signatures: Table) -> Table:
    """For each meeting, whether it is an all_to_all in which what is sent may not be what is expected."""
    table, unbalanced = meetings.recording.signatures, np.zeros(len(meetings.starts), bool)
    is_exchange = np.array([signature.op.startswith("all_to_all") for signature in table])
    verdicts: dict[tuple[int, bytes], bool] = {}
    for number in np.flatnonzero(is_exchange[signatures[meetings.starts]] & (meetings.sizes > 1)).tolist():
        span = slice(meetings.starts[number], meetings.starts[number] + meetings.sizes[number])
        rows = meetings.order[span]
        key = (
            int(meetings.operations["group"][rows[0]]),
            signatures[span].tobytes() + meetings.ranks[rows].tobytes(),
        )
        if key not in verdicts:
            by_rank = dict(
                zip(meetings.ranks[rows].tolist(), (table[i] for i in signatures[span].tolist()), strict=True)
            )
            verdicts[key] = not agreement.is_balanced(meetings.members(key[0]), by_rank)
        unbalanced[number] = verdicts[key]
    return unbalanced


def _can_be_compared(graph: WaitGraph, meeting: MatchedOperation) -> bool:
    if meeting.group.backend == SETUP:  # Ranks may make different groups, as long as nobody gets stuck.
        return any(block.meeting is meeting and block.is_ripe for block in graph.blocks)
    captured = graph.conditions.captured
    return captured.isdisjoint(meeting.members) or captured.issuperset(meeting.members)


def _sides(meetings: Matching, meeting: MatchedOperation) -> list[list[Call]]:
    """Largest first."""
    by_signature = defaultdict(list)
    for call in meeting.calls.values():
        by_signature[call.signature].append(call)
    sides: dict[agreement.Terms, list[Call]] = defaultdict(list)
    for calls in by_signature.values():
        sides[agreement.terms(meetings.signature(calls[0]))] += calls
    return sorted(map(sorted, sides.values()), key=lambda side: -len(side))


def _minority(sides: list[list[Call]]) -> list[int]:
    is_tie = len(sides[0]) == len(sides[1])
    return [call.rank for side in (sides if is_tie else sides[1:]) for call in side]


def _of_terms(graph: WaitGraph, meeting: MatchedOperation, sides: list[list[Call]]) -> Mismatch:
    meetings, culprits = graph.meetings, _minority(sides)
    term = agreement.first_difference([agreement.terms(meetings.signature(side[0])) for side in sides])
    told = sides if sides[0][0].rank in culprits else [*sides[1:], sides[0]]
    shown = told if len(told) <= 3 else [*told[:2], told[-1]]
    summary = _contrast(meetings, shown, term)
    finding = finding_about(
        meetings, meeting, [call for side in sides for call in side], "mismatch", culprits, summary
    )
    finding.details = callers(meetings, (call for side in shown for call in side))
    if len(told) > len(shown):
        finding.details.append(f"In all, they call it in {len(told)} different ways.")
    if sides[0][0].rank in culprits:
        finding.details.append("No side has a majority, so any of them may be the wrong one.")
    finding.advice = _advice(meetings, told, term)
    is_open = len(sides[0]) <= len(sides[1]) + len(meeting.absent) and bool(meeting.absent)
    if is_open:
        finding.details.append(
            sentence(f"{ranks_do(meeting.absent, 'is', 'are')} not seen in it, and not counted")
        )
    age = graph.conditions.now - sorted(min(call.issued_ns for call in side) for side in sides)[1]
    return Mismatch(meeting, finding, not is_open or graph.conditions.is_timeless or age >= _PATIENCE_NS)


def _advice(meetings: Matching, sides: list[list[Call]], term: str) -> str:
    """The culprits come first among the sides."""
    if term not in ("operation", "size"):
        return _ADVICE[term]
    own, *others = (purpose_of(meetings, side[0]).advice for side in sides)
    theirs = next(filter(None, others), "")
    return own or (f"{_ONE_TOO_MANY} {theirs}" if theirs else _ADVICE[term])


def _contrast(meetings: Matching, sides: list[list[Call]], term: str) -> str:
    """``rank 1 called X with A at P, but ranks 0, 2 with B``: what does not differ is said once."""
    clauses, said = [], ("", "")
    for side in sides:
        what, there = operation(meetings, side[0]), at(meetings, side)
        how = (
            ""
            if term == "operation"
            else f" with {agreement.describe_term(meetings.signature(side[0]), term)}"
        )
        verb = f"called {what}" if what != said[0] else "called it"
        clauses.append(f"{rank_list(call.rank for call in side)} {verb}{how}{there * (there != said[1])}")
        said = what, there
    return f"{clauses[0]}, but {' and '.join(clauses[1:])}"


def _of_splits(meetings: Matching, meeting: MatchedOperation) -> Mismatch | None:
    calls = list(meeting.calls.values())
    signatures = {call.rank: meetings.signature(call) for call in calls}
    if agreement.is_balanced(meeting.members, signatures):
        return None
    pairs = agreement.bad_splits(meeting.members, signatures)
    text = "rank {0.sender} sends {0.sent} elements to rank {0.receiver}, which expects {0.expected}"
    lines = [text.format(pair) for pair in pairs[:MAX_LINES]]
    involved = Counter(rank for pair in pairs for rank in {pair.sender, pair.receiver})
    culprits = [rank for rank, count in involved.items() if count == len(pairs)] or list(involved)
    if not pairs:
        surplus = sum(map(agreement.surplus, signatures.values()))
        excess = "more" if surplus > 0 else "fewer"
        lines = [f"the ranks send {abs(surplus)} elements {excess} than they expect"]
        usual, count = Counter(signatures.values()).most_common(1)[0]
        culprits = [rank for rank in signatures if signatures[rank] != usual and 2 * count > len(calls)]
    summary = f"in {operation(meetings, calls[0])}{at(meetings, calls)}, {lines[0]}"
    finding = finding_about(meetings, meeting, calls, "mismatch", culprits, summary)
    finding.details, finding.advice = list(map(sentence, lines[1:])), _ADVICE["splits"]
    return Mismatch(meeting, finding)


def _add_outcome(graph: WaitGraph, mismatch: Mismatch) -> None:
    meeting, finding = mismatch.meeting, mismatch.finding
    finding.proven = True
    blocks = [block for block in graph.blocks if block.meeting is meeting]
    held = {rank for block in blocks for rank in block.ranks}
    finding.waiting = sorted(
        held.union(graph.waiting_for(held.union(finding.culprits))) - set(finding.culprits)
    )
    refused = [call.rank for call in meeting.calls.values() if call.has(OpFlag.REFUSED)]
    if refused:
        finding.details.append(
            f"nbflight raised an exception on {rank_list(refused)}, where Gloo would have killed the process."
        )
    elif all(call.state == OpState.COMPLETED for call in meeting.calls.values()):
        finding.details.append("It ended without an error, so its results are wrong and nothing said so.")
    finding.details += other_waits(graph, finding, blocks)
