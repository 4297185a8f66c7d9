"""Two more rules for ``missing``, where a rank left no record, or where nobody is left waiting."""

from __future__ import annotations

import numpy as np

from nbflight.diagnosis.analysis.agreement import ROOTED
from nbflight.diagnosis.analysis.matching import MatchedOperation
from nbflight.diagnosis.analysis.wait_graph import Block, WaitGraph
from nbflight.diagnosis.findings import Finding
from nbflight.diagnosis.rule import Candidate, Context
from nbflight.diagnosis.rules.lines import earlier_divergence
from nbflight.diagnosis.rules.missing import advice_for, left_out, missing_from
from nbflight.diagnosis.rules.phrases import at, finding_about, wait_verb
from nbflight.diagnosis.rules.stalled import waiting_for_unseen
from nbflight.protocol.states import RankState
from nbflight.text.phrases import duration, rank_list, sentence


def find_unrecorded(context: Context) -> list[Candidate]:
    """Blame ranks that left no record, unless they may only be waiting, like everybody else."""
    graph = context.graph
    blocks = waiting_for_unseen(context)
    if not (blocks and graph.evidence.expects_every_rank):
        return []
    conditions = graph.conditions
    found = []
    findings = [candidate.finding for candidate in context.earlier]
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
            found.append(Candidate(_unrecorded_finding(graph, block, ranks), [block]))
    return found


def _unrecorded_finding(graph: WaitGraph, block: Block, ranks: list[int]) -> Finding:
    what = left_out(graph, block)
    there = at(graph.matching, block.calls)
    if not graph.evidence.follows_ranks:
        details = {graph.recording.ranks[rank].detail for rank in ranks}
        left = details.pop() if len(details) == 1 and all(details) else "left no usable dump"
        summary = f"{rank_list(ranks)} {left} and presumably never called {what}"
        advice = "A rank that cannot dump has often crashed, been killed or kept the GIL: read its log first."
    else:
        summary = f"nothing has been heard from {rank_list(ranks)} in {duration(block.age_ns)} of {what}"
        advice = (
            "It has not started, is not being recorded, or runs on a host that has no link to this one yet."
        )
    is_clear = not graph.evidence.follows_ranks or len(ranks) == 1 or what == "init_process_group"
    caveat = [sentence(f"some of {rank_list(ranks)} may only be waiting too")] if len(ranks) > 1 else []
    summary += f"; {wait_verb(block.calls)}{there}"
    return missing_from(graph, block, ranks if is_clear else [], summary, advice=advice, details=caveat)


def find_unanswered(context: Context) -> list[Candidate]:
    """Finds a broadcast or reduce that some ranks never called. On NCCL a small one ends anyway."""
    graph = context.graph
    matching = graph.matching
    if context.earlier or graph.evidence.shows_ages or graph.blocks:
        return []
    groups = matching.operations["group"][matching.first_rows[matching.is_collective]]
    lasts = np.flatnonzero(np.diff(groups, append=-1)).tolist()
    found = (_unanswered(graph, matching.numbered(number)) for number in lasts)
    return [Candidate(finding) for finding in found if finding]


def _unanswered(graph: WaitGraph, match: MatchedOperation) -> Finding | None:
    matching = graph.matching
    block = Block(match, list(match.calls.values()))
    # A ring that holds nothing of the group may just have moved on.
    culprits = [rank for rank in match.absent if match.channel.group in matching.of_rank(rank)["group"]]
    if not (culprits and match.is_exact and matching.signature(block.calls[0]).op in ROOTED):
        return None
    summary = f"only {rank_list(block.ranks)} called {left_out(graph, block)}{at(matching, block.calls)}"
    outcome = "It ended without waiting for them, and the group is out of step from there on."
    return finding_about(
        matching,
        match,
        block.calls,
        kind="missing",
        culprits=culprits,
        waiting=(),
        summary=f"{summary}; {rank_list(culprits)} never did",
        details=[outcome, *earlier_divergence(graph, block.calls[0])],
        advice=advice_for(matching, block.calls[0]),
        since_ns=0,
    )
