"""The rule for ``deadlock``: the waits form a cycle."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from nbflight.diagnosis.analysis.cycles import cycles
from nbflight.diagnosis.analysis.matching import Call
from nbflight.diagnosis.analysis.wait_graph import Block, WaitGraph
from nbflight.diagnosis.findings import Finding
from nbflight.diagnosis.rule import Candidate, Context
from nbflight.diagnosis.rules.lines import earlier_divergence
from nbflight.diagnosis.rules.phrases import (
    MAX_LINES,
    at,
    finding_about,
    for_whom,
    operation,
    other_waits,
    wait_verb,
)
from nbflight.text.phrases import duration, rank_list, sentence

Node = int | Block
_ORDER = "Issue operations in the same order on every rank, across all groups."
P2P_ADVICE = "One side must send first: order the calls by rank, or put both in one batch_isend_irecv."


def find_deadlocks(context: Context) -> list[Candidate]:
    graph = context.graph
    explained = context.explained
    edges: dict[Node, list[Node]] = defaultdict(list)
    for block in graph.blocks:
        if block.is_suspect and (block.absent or (block.behind and not block.halted)):
            edges[block] += block.needs
            for call in block.blocking_calls:
                if call.rank not in explained:
                    edges[call.rank].append(block)
    return [
        Candidate(_finding(graph, cycle)) for cycle in cycles(edges) if not _may_be_detached(graph, cycle)
    ]


def _may_be_detached(graph: WaitGraph, cycle: set[Node]) -> bool:
    """True if a recv on the cycle is probably an irecv, because its rank also waits outside the cycle."""
    if graph.evidence.shows_detached:
        return False
    in_p2p = {rank for block in graph.blocks if block in cycle and block.match.is_p2p for rank in block.ranks}
    outside = (
        block for block in graph.blocks if block not in cycle and not graph.blocked.issuperset(block.absent)
    )
    return any(call.rank in in_p2p and call.batch < 0 for block in outside for call in block.calls)


def _finding(graph: WaitGraph, cycle: set[Node]) -> Finding:
    blocks = [block for block in graph.blocks if block in cycle]
    sides = {block: [call for call in block.calls if call.rank in cycle] for block in blocks}
    on_cycle = sorted({call.rank for calls in sides.values() for call in calls})
    usual = _usual_order(graph, sides)
    odd = [block for block in blocks if block is not usual]
    culprits = sorted({call.rank for block in odd for call in sides[block]})
    lines = [_wait(graph, block, cycle) for block in [*odd, *filter(None, [usual])][:MAX_LINES]]
    lasted = f" for {duration(min(block.age_ns for block in blocks))}" if graph.evidence.shows_ages else ""
    if usual:
        summary = f"the order of operations differs on {rank_list(culprits)}"
        summary += f", and nothing has moved{lasted}" if lasted else ""
    else:
        summary = f"{rank_list(on_cycle)} {'have waited' if lasted else 'wait'} for each other{lasted}"
    if len(lines) <= 3:
        summary = f"{summary}: {'; '.join(lines)}"
        lines = []
    calls = [call for block in [*odd, *filter(None, [usual])] for call in block.calls]
    waiting = {*graph.waiting_for(on_cycle), *on_cycle} - set(culprits)
    return finding_about(
        graph.matching,
        odd[0].match,
        calls,
        kind="deadlock",
        culprits=culprits,
        waiting=waiting,
        summary=summary,
        details=[
            *map(sentence, lines),
            *other_waits(graph, culprits, waiting, blocks),
            *earlier_divergence(graph, calls[0]),
        ],
        advice=P2P_ADVICE if all(block.match.is_p2p for block in blocks) else _ORDER,
    )


def _wait(graph: WaitGraph, block: Block, cycle: set[Node]) -> str:
    whom = for_whom(block, [rank for rank in block.needs if rank in cycle])
    where = operation(graph.matching, block.calls[0]) + at(graph.matching, block.calls)
    return f"{wait_verb(block.calls)}{whom} in {where}"


def _usual_order(graph: WaitGraph, sides: dict[Block, list[Call]]) -> Block | None:
    """The block that most ranks rightly went to first, if there is one."""
    votes = {block: len(calls) for block, calls in sides.items()}
    blocks = list(sides)
    if len(blocks) == 2 and not any(block.match.is_p2p for block in blocks):
        for one, other in (blocks, blocks[::-1]):
            for did_one_first in _orders_in_siblings(graph, one, other):
                votes[one if did_one_first else other] += 1
    elif not all(
        set(block.match.members) >= {c.rank for calls in sides.values() for c in calls} for block in blocks
    ):
        return None  # Ranks that had no choice between the same operations cannot outvote each other.
    best, *rest = sorted(blocks, key=lambda block: -votes[block])
    return best if rest and votes[best] > votes[rest[0]] else None


def _orders_in_siblings(graph: WaitGraph, one: Block, other: Block) -> Iterator[bool]:
    """For each rank in ``other`` that has its own group like that of ``one``: did it go there first?"""
    matching = graph.matching
    sibling_of = {
        rank: sibling
        for sibling in graph.siblings(one.match)
        if len(matching.members(sibling)) == len(one.match.members)
        for rank in matching.members(sibling)
    }
    for call in other.calls:
        own = matching.of_rank(call.rank)
        before = own["seq"][(own["group"] == sibling_of.get(call.rank, -1)) & (own["id"] < call.id)]
        if len(before) and one.match.seq - before[-1] in (0, 1):
            yield bool(before[-1] == one.match.seq)
