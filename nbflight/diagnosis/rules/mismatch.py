"""The rule for ``mismatch``: ranks met in one operation and disagree about it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from nbflight.diagnosis.analysis import agreement
from nbflight.diagnosis.analysis.disagreements import Disagreement
from nbflight.diagnosis.analysis.matching import Call, MatchedOperation, Matching
from nbflight.diagnosis.analysis.wait_graph import WaitGraph
from nbflight.diagnosis.findings import Finding
from nbflight.diagnosis.rule import Candidate, Context
from nbflight.diagnosis.rules.lines import earlier_divergence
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
from nbflight.recording.model import SETUP
from nbflight.recording.user_code import user_frame
from nbflight.text.phrases import rank_list, ranks_do, sentence

# How long to wait for ranks whose calls could still change the majority.
_PATIENCE_NS = 500_000_000
_ADVICE = {
    "operation": "Every rank must issue the same operations in the same order.",
    "size": "Give every rank a tensor of the same size. If lengths really differ, exchange them first and "
    "pad, or use all_gather_object.",
    "dtype": "Cast to one dtype on every rank before the call. Check that autocast is on for all or none.",
    "reduce_op": "Pass the same `op` on every rank.",
    "root": "Pass the same `src` or `dst` on every rank. It is a global rank, also in a subgroup.",
    "members": "Every rank must call new_group for every group, with the same ranks and in the same order, "
    "also where it is not a member.",
    "splits": "What one rank sends to another must be what that one expects. Exchange the counts first, "
    "with an all_to_all of their own, and build the output splits from them.",
}
NO_MAJORITY = "No side has a majority, so any of them may be the wrong one."
_ONE_TOO_MANY = "If that call is under a branch such as `if rank == 0:`, make it on all ranks."


class _Wording(NamedTuple):
    summary: str
    details: list[str]
    advice: str


def find_mismatches(context: Context) -> Iterator[Candidate]:
    """Ranks that are out of step go on to hang. The mismatch replaces the findings about such hangs."""
    graph = context.graph
    hangs = [each for each in context.earlier if each.finding.kind in ("deadlock", "missing", "stalled")]
    for disagreement in context.disagreements:
        consequences = [hang for hang in hangs if _follows_from(graph, disagreement, hang)]
        hangs = [hang for hang in hangs if hang not in consequences]
        finding = _finding(graph, disagreement, [hang.finding for hang in consequences])
        yield Candidate(finding, replaces=consequences, is_ready=_is_settled(graph, disagreement))


def _follows_from(graph: WaitGraph, disagreement: Disagreement, hang: Candidate) -> bool:
    match = disagreement.match
    finding = hang.finding
    blamed = set(disagreement.culprits or match.members)
    if disagreement.is_past:
        return False
    if match.group.backend == SETUP and not blamed.isdisjoint([*finding.culprits, *finding.waiting]):
        return True
    if finding.kind == "deadlock":
        return not blamed.isdisjoint(finding.culprits)
    block = hang.blocks[0]
    if finding.kind == "stalled":
        return block.match.channel == match.channel or not blamed.isdisjoint(finding.culprits)
    return (blamed | _ended_in(graph, match)).issuperset(finding.culprits) or blamed.issuperset(block.ranks)


def _ended_in(graph: WaitGraph, match: MatchedOperation) -> set[int]:
    """Ranks whose Gloo dumps end with this operation. It reads as completed there even if it failed."""
    if graph.evidence.has_exact_states or not match.group.traits.dumps_hide_failures:
        return set()
    return {rank for rank, call in match.calls.items() if call.id == graph.matching.of_rank(rank)["id"][-1]}


def _majority_may_change(disagreement: Disagreement) -> bool:
    sides = disagreement.sides
    absent = disagreement.match.absent
    return len(sides) > 1 and bool(absent) and len(sides[0]) <= len(sides[1]) + len(absent)


def _is_settled(graph: WaitGraph, disagreement: Disagreement) -> bool:
    """False for the moment in which more ranks may arrive and change the majority."""
    if not (graph.evidence.shows_ages and _majority_may_change(disagreement)):
        return True
    arrivals = sorted(min(call.issued_ns for call in side) for side in disagreement.sides)
    return graph.conditions.now - arrivals[1] >= _PATIENCE_NS


def _finding(graph: WaitGraph, disagreement: Disagreement, consequences: list[Finding]) -> Finding:
    matching = graph.matching
    match = disagreement.match
    culprits = set(disagreement.culprits)
    if len(disagreement.sides) > 1:
        calls = [call for side in disagreement.sides for call in side]
        wording = _describe_sides(matching, disagreement)
    else:
        calls = list(match.calls.values())
        wording = _describe_splits(matching, match)
    blocks = [block for block in graph.blocks if block.match is match]
    held = {rank for block in blocks for rank in block.ranks}
    waiting = held.union(graph.waiting_for(held | culprits)) - culprits
    details = [
        *wording.details,
        *_outcome(match),
        *other_waits(graph, culprits, waiting, blocks),
        *earlier_divergence(graph, calls[0]),
    ]
    for hang in consequences:
        waiting.update(hang.waiting)
        if hang.kind == "missing":
            waiting.update(_ended_in(graph, match).intersection(hang.culprits))
    return finding_about(
        matching,
        match,
        calls,
        kind="mismatch",
        proven=True,
        culprits=culprits,
        waiting=waiting - culprits,
        summary=wording.summary,
        details=details,
        advice=wording.advice,
    )


def _describe_sides(matching: Matching, disagreement: Disagreement) -> _Wording:
    sides = disagreement.sides
    term = agreement.first_difference([agreement.terms(matching.signature(side[0])) for side in sides])
    is_tie = sides[0][0].rank in disagreement.culprits
    culprits_first = sides if is_tie else [*sides[1:], sides[0]]
    shown = culprits_first if len(sides) <= 3 else [*culprits_first[:2], culprits_first[-1]]
    details = callers(matching, (call for side in shown for call in side))
    if len(sides) > len(shown):
        details.append(f"In all, they call it in {len(sides)} different ways.")
    if is_tie:
        details.append(NO_MAJORITY)
    if _majority_may_change(disagreement):
        absent = ranks_do(disagreement.match.absent, "is", "are")
        details.append(sentence(f"{absent} not seen in it, and not counted"))
    return _Wording(_contrast(matching, shown, term), details, _advice(matching, culprits_first, term))


def _advice(matching: Matching, sides: list[list[Call]], term: str) -> str:
    """How to fix a difference in ``term``. The culprits' side must be the first of ``sides``."""
    is_rooted = matching.signature(sides[0][0]).op in (*agreement.ROOTED, "send", "recv", "new_group")
    if len({user_frame(matching.stack(side[0])) for side in sides}) > 1 and not is_rooted:
        term = "operation"  # The ranks are out of step, and their arguments differ only because of that.
    if term not in ("operation", "size"):
        return _ADVICE[term]
    own, *others = (purpose_of(matching, side[0]).advice for side in sides)
    theirs = next(filter(None, others), "")
    return own or (f"{_ONE_TOO_MANY} {theirs}" if theirs else _ADVICE[term])


def _contrast(matching: Matching, sides: list[list[Call]], term: str) -> str:
    """``rank 1 called X with A at P, but ranks 0, 2 with B``: what does not differ is said once."""
    clauses = []
    said = ("", "")
    for side in sides:
        what = operation(matching, side[0])
        there = at(matching, side)
        how = (
            ""
            if term == "operation"
            else f" with {agreement.describe_term(matching.signature(side[0]), term)}"
        )
        verb = f"called {what}" if what != said[0] else "called it"
        clauses.append(f"{rank_list(call.rank for call in side)} {verb}{how}{there * (there != said[1])}")
        said = what, there
    return f"{clauses[0]}, but {' and '.join(clauses[1:])}"


def _describe_splits(matching: Matching, match: MatchedOperation) -> _Wording:
    calls = list(match.calls.values())
    signatures = {call.rank: matching.signature(call) for call in calls}
    text = "rank {0.sender} sends {0.sent} elements to rank {0.receiver}, which expects {0.expected}"
    lines = [text.format(pair) for pair in agreement.bad_splits(match.members, signatures)[:MAX_LINES]]
    if not lines:
        surplus = sum(map(agreement.surplus, signatures.values()))
        excess = "more" if surplus > 0 else "fewer"
        lines = [f"the ranks send {abs(surplus)} elements {excess} than they expect"]
    summary = f"in {operation(matching, calls[0])}{at(matching, calls)}, {lines[0]}"
    return _Wording(summary, list(map(sentence, lines[1:])), _ADVICE["splits"])


def _outcome(match: MatchedOperation) -> list[str]:
    refused = [call.rank for call in match.calls.values() if call.has(OpFlag.REFUSED)]
    if refused:
        return [
            f"nbflight raised an exception on {rank_list(refused)}, where Gloo would have killed the process."
        ]
    if all(call.state == OpState.COMPLETED for call in match.calls.values()):
        return ["It ended without an error, so its results are wrong and nothing said so."]
    return []
