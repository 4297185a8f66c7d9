"""Two more rules for ``missing``, where a rank left no record, or where nobody is left waiting."""

from __future__ import annotations

import numpy as np

from nbflight.diagnosis.analysis.agreement import ROOTED
from nbflight.diagnosis.analysis.matching import MatchedOperation
from nbflight.diagnosis.analysis.wait_graph import Block, WaitGraph
from nbflight.diagnosis.findings import Finding
from nbflight.diagnosis.rules.missing import left_out, missing_from
from nbflight.diagnosis.rules.phrases import at, wait_verb
from nbflight.protocol.states import RankState
from nbflight.text.phrases import duration, rank_list, sentence


def find_unrecorded(graph: WaitGraph, blocks: list[Block], findings: list[Finding]) -> list[Finding]:
    """Blame ranks that left no record, unless they may only be waiting, like everybody else."""
    conditions, found = graph.conditions, []
    known = {rank for finding in findings for rank in (*finding.culprits, *finding.waiting)}
    groups = [
        set(group.ranks) for group in graph.recording.groups if not known.isdisjoint(group.ranks or known)
    ]
    excused = set().union(*groups) if all(groups) else conditions.unrecorded
    excused = excused | conditions.in_state[RankState.UNREACHABLE]
    for block in blocks:
        ranks = [rank for rank in block.unseen if rank in conditions.unrecorded and rank not in excused]
        if ranks:
            excused = excused | set(ranks)
            found.append(_unrecorded_finding(graph, block, ranks))
    return found


def _unrecorded_finding(graph: WaitGraph, block: Block, ranks: list[int]) -> Finding:
    what, there = left_out(graph, block), at(graph.meetings, block.calls)
    if graph.conditions.is_timeless:
        details = {graph.recording.ranks[rank].detail for rank in ranks}
        left = details.pop() if len(details) == 1 and all(details) else "left no usable dump"
        summary = f"{rank_list(ranks)} {left} and presumably never called {what}"
        advice = "A rank that cannot dump has often crashed, been killed or kept the GIL: read its log first."
    else:
        summary = f"nothing has been heard from {rank_list(ranks)} in {duration(block.age_ns)} of {what}"
        advice = (
            "It has not started, is not being recorded, or runs on a host that has no link to this one yet."
        )
    is_clear = graph.conditions.is_timeless or len(ranks) == 1 or what == "init_process_group"
    finding = missing_from(
        graph, block, ranks if is_clear else [], f"{summary}; {wait_verb(block.calls)}{there}"
    )
    if len(ranks) > 1:
        finding.details.append(sentence(f"some of {rank_list(ranks)} may only be waiting too"))
    finding.advice = advice
    return finding


def find_unanswered(graph: WaitGraph) -> list[Finding]:
    """NCCL lets a small broadcast or reduce end on some ranks before the others call it, if they ever do."""
    meetings = graph.meetings
    if not graph.conditions.is_timeless or graph.blocks:
        return []
    groups = meetings.operations["group"][meetings.first_rows[meetings.is_collective]]
    lasts = np.flatnonzero(np.diff(groups, append=-1)).tolist()
    found = (_unanswered(graph, meetings.numbered(number)) for number in lasts)
    return [finding for finding in found if finding]


def _unanswered(graph: WaitGraph, meeting: MatchedOperation) -> Finding | None:
    meetings, block = graph.meetings, Block(meeting, list(meeting.calls.values()))
    # A ring that holds nothing of the group may just have moved on.
    culprits = [rank for rank in meeting.absent if meeting.channel.group in meetings.of_rank(rank)["group"]]
    if not (culprits and meeting.is_exact and meetings.signature(block.calls[0]).op in ROOTED):
        return None
    summary = f"only {rank_list(block.ranks)} called {left_out(graph, block)}{at(meetings, block.calls)}"
    finding = missing_from(graph, block, culprits, f"{summary}; {rank_list(culprits)} never did")
    finding.waiting = []
    finding.details = ["It ended without waiting for them, and the group is out of step from there on."]
    return finding
