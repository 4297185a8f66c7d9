"""Running the rules in their order of precedence, and dropping what only follows from another cause."""

from __future__ import annotations

from nbflight.diagnosis.analysis.matching import MatchedOperation
from nbflight.diagnosis.analysis.wait_graph import Block, WaitGraph
from nbflight.diagnosis.findings import Finding
from nbflight.diagnosis.rules.deadlock import find_crossings, find_deadlocks
from nbflight.diagnosis.rules.mismatch import Mismatch, find_mismatches
from nbflight.diagnosis.rules.missing import find_missing
from nbflight.diagnosis.rules.own_state import find_own_states, report_states
from nbflight.diagnosis.rules.silent import find_unanswered, find_unrecorded
from nbflight.diagnosis.rules.stalled import find_stall, may_yet_connect, without_repeats
from nbflight.protocol.states import OpState, RankState

_UNEXPLAINED_NS = 1_000_000_000


def find_causes(graph: WaitGraph) -> list[Finding]:
    mismatches = find_mismatches(graph)
    felled = _felled_by(graph, mismatches)
    findings = find_own_states(graph, felled)
    explained = felled | {rank for finding in findings for rank in finding.culprits}
    hangs: list[tuple[Block | None, Finding]] = [(None, found) for found in find_deadlocks(graph, explained)]
    hangs += find_missing(graph, explained)
    stalls, in_the_dark = _stalls(graph, explained)
    for cycle, crossing in find_crossings(graph, [block for block, stall in stalls if not stall.culprits]):
        hangs.append((None, crossing))
        stalls = [(block, stall) for block, stall in stalls if block not in cycle]
    hangs += without_repeats(stalls, bool(findings or hangs or mismatches))
    findings += [
        found for block, found in hangs if not any(_absorbs(graph, it, block, found) for it in mismatches)
    ]
    findings += find_unrecorded(graph, in_the_dark, findings + [each.finding for each in mismatches])
    findings += [each.finding for each in mismatches if each.is_settled]
    return findings if findings or mismatches else find_unanswered(graph) + _last_resort(graph)


def _stalls(graph: WaitGraph, explained: set[int]) -> tuple[list[tuple[Block, Finding]], list[Block]]:
    """Of the blocks that need no rank: those that are stalled, and those that an unseen rank may explain."""
    stalls, in_the_dark = [], []
    for block in graph.blocks:
        if block.is_ripe and block.binding and not block.needs and not explained.issuperset(block.ranks):
            stall = find_stall(graph, block)
            if stall is None:
                in_the_dark.append(block)
            elif not (_is_fallout(block, explained) or may_yet_connect(graph, block)):
                stalls.append((block, stall))
    return stalls, in_the_dark


def _felled_by(graph: WaitGraph, mismatches: list[Mismatch]) -> set[int]:
    """Ranks that raised in a mismatched operation, or that Gloo killed there."""
    dead = graph.conditions.gone
    return {
        call.rank
        for mismatch in mismatches
        for call in mismatch.meeting.calls.values()
        if call.state == OpState.FAILED
        or (
            call.rank in dead
            and call.state != OpState.COMPLETED
            and mismatch.meeting.group.traits.dies_on_size_mismatch
        )
    }


def _is_fallout(block: Block, explained: set[int]) -> bool:
    """An operation breaks when any peer goes, and one on a rank that was torn down reads open for ever."""
    is_broken = any(call.state == OpState.FAILED for call in block.calls)
    return (is_broken and not block.timed_out) or not explained.isdisjoint(block.meeting.members)


def _absorbs(graph: WaitGraph, mismatch: Mismatch, block: Block | None, finding: Finding) -> bool:
    """Ranks that are out of step end up waiting, or being waited for. If so, note who waits."""
    cause, meeting = mismatch.finding, mismatch.meeting
    blamed = set(cause.culprits or meeting.members)
    if mismatch.is_past:
        follows = False
    elif block is None:
        follows = not blamed.isdisjoint(finding.culprits)
    elif finding.kind == "stalled":
        follows = block.meeting.channel == meeting.channel or not blamed.isdisjoint(finding.culprits)
    else:
        ended_there = _ended_in(graph, meeting)
        follows = (blamed | ended_there).issuperset(finding.culprits) or blamed.issuperset(block.ranks)
        cause.waiting += ended_there.intersection(finding.culprits) if follows else ()
    if follows:
        cause.waiting = sorted({*cause.waiting, *finding.waiting} - set(cause.culprits))
    return follows


def _ended_in(graph: WaitGraph, meeting: MatchedOperation) -> set[int]:
    """Ranks whose dumps end with it. In Gloo's, what failed or timed out reads as completed."""
    if not graph.conditions.is_timeless or not meeting.group.traits.dumps_hide_failures:
        return set()
    return {rank for rank, call in meeting.calls.items() if call.id == graph.meetings.of_rank(rank)["id"][-1]}


def _last_resort(graph: WaitGraph) -> list[Finding]:
    """A job whose processes failed is not healthy, even if each of them looks like another's victim."""
    conditions, ranks = graph.conditions, graph.recording.ranks
    failed = [ranks[rank] for rank in conditions.in_state[RankState.DEAD]]
    failed += [
        ranks[rank] for rank in conditions.victims if ranks[rank].ended and conditions.is_news(ranks[rank])
    ]
    first = min(failed, key=lambda rank: (rank.since_ns, rank.rank), default=None)
    if first is None or conditions.unseen:
        return []
    is_over = len(conditions.gone) == len(ranks)
    return (
        report_states(graph, [first]) if is_over or conditions.now - first.since_ns >= _UNEXPLAINED_NS else []
    )
