"""The rule for ``deadlock``: the waits form a cycle."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise

from nbflight.diagnosis.analysis.matching import Call
from nbflight.diagnosis.analysis.wait_graph import Block, WaitGraph
from nbflight.diagnosis.findings import Finding
from nbflight.diagnosis.rules.phrases import (
    MAX_LINES,
    at,
    finding_about,
    for_whom,
    operation,
    other_waits,
    wait_verb,
)
from nbflight.recording.model import NONE
from nbflight.text.phrases import duration, rank_list, sentence

Node = int | Block
_ORDER = "Issue operations in the same order on every rank, across all groups."
_P2P = "One side must send first: order the calls by rank, or put both in one batch_isend_irecv."


def find_deadlocks(graph: WaitGraph, explained: set[int]) -> list[Finding]:
    edges: dict[Node, list[Node]] = defaultdict(list)
    for block in graph.blocks:
        if block.is_ripe and (block.absent or (block.behind and not block.halted)):
            edges[block] += block.needs
            for call in block.binding:
                if call.rank not in explained:
                    edges[call.rank].append(block)
    return [_finding(graph, cycle) for cycle in _cycles(edges) if not _may_be_detached(graph, cycle)]


def find_crossings(graph: WaitGraph, stalled: list[Block]) -> list[tuple[set[Node], Finding]]:
    """NCCL runs a rank's lone isends and irecvs in turn, on a stream whose progress cannot be seen.

    So each of these has its match and seems to have begun. They are stuck, and their orders form a cycle.
    """
    turns = defaultdict(list)
    transfers = [block for block in stalled if block.meeting.is_p2p and block.meeting.group.traits.on_stream]
    for block in transfers:
        for call in block.calls:
            if call.batch == NONE:
                turns[call.rank, call.group].append((call, block))
    edges: dict[Node, list[Node]] = defaultdict(list)
    for calls in turns.values():
        calls.sort(key=lambda pair: pair[0].id)
        for (_, earlier), (_, later) in pairwise(calls):
            edges[later].append(earlier)
    found = []
    for cycle in _cycles(edges):
        fronts = [next((pair for pair in calls if pair[1] in cycle), None) for calls in turns.values()]
        found.append((cycle, _crossing(graph, sorted(filter(None, fronts), key=lambda pair: pair[0].rank))))
    return found


def _crossing(graph: WaitGraph, fronts: list[tuple[Call, Block]]) -> Finding:
    meetings, calls = graph.meetings, [call for call, _ in fronts]
    ranks = sorted({call.rank for call in calls})
    summary = (
        f"{rank_list(ranks)} wait for each other{at(meetings, calls)}: NCCL runs a rank's sends and receives "
        "in turn, and each one's first needs a call that another has queued behind its own first"
    )
    finding = finding_about(meetings, fronts[0][1].meeting, calls, "deadlock", ranks, summary)
    finding.since_ns = min(block.since_ns for _, block in fronts)
    finding.waiting = graph.waiting_for(ranks)
    finding.details = [
        sentence(f"{wait_verb([call])} in {operation(meetings, call)}{at(meetings, [call])}")
        for call in calls[:MAX_LINES]
    ]
    finding.advice = _P2P
    return finding


def _cycles(edges: Mapping[Node, Sequence[Node]]) -> Iterator[set[Node]]:
    """The strongly connected components of more than one node, by Kosaraju's two passes."""
    reverse = defaultdict(list)
    for node, targets in edges.items():
        for target in targets:
            reverse[target].append(node)
    seen: set[Node] = set()
    finished = [done for node in edges for done in _depth_first(edges, node, seen)]
    seen = set()
    for node in reversed(finished):
        if len(component := set(_depth_first(reverse, node, seen))) > 1:
            yield component


def _depth_first(edges: Mapping[Node, Sequence[Node]], start: Node, seen: set[Node]) -> Iterator[Node]:
    """Each new node after all that it leads to. It keeps its own stack, as a cycle can have any length."""
    path = [] if start in seen else [(start, iter(edges.get(start, ())))]
    seen.add(start)
    while path:
        node = next((target for target in path[-1][1] if target not in seen), None)
        if node is None:
            yield path.pop()[0]
        else:
            seen.add(node)
            path.append((node, iter(edges.get(node, ()))))


def _may_be_detached(graph: WaitGraph, cycle: set[Node]) -> bool:
    """In a dump an irecv looks like a recv. It is likelier if the rank also waits outside the cycle."""
    if not graph.conditions.is_timeless:
        return False
    in_p2p = {
        rank for block in graph.blocks if block in cycle and block.meeting.is_p2p for rank in block.ranks
    }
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
    lasted = "" if graph.conditions.is_timeless else f" for {duration(min(block.age_ns for block in blocks))}"
    if usual:
        summary = f"the order of operations differs on {rank_list(culprits)}"
        summary += f", and nothing has moved{lasted}" if lasted else ""
    else:
        summary = f"{rank_list(on_cycle)} {'have waited' if lasted else 'wait'} for each other{lasted}"
    if len(lines) <= 3:
        summary, lines = f"{summary}: {'; '.join(lines)}", []
    calls = [call for block in [*odd, *filter(None, [usual])] for call in block.calls]
    finding = finding_about(graph.meetings, odd[0].meeting, calls, "deadlock", culprits, summary)
    finding.waiting = sorted({*graph.waiting_for(on_cycle), *on_cycle} - set(culprits))
    finding.details = [*map(sentence, lines), *other_waits(graph, finding, blocks)]
    finding.advice = _P2P if all(block.meeting.is_p2p for block in blocks) else _ORDER
    return finding


def _wait(graph: WaitGraph, block: Block, cycle: set[Node]) -> str:
    whom = for_whom(block, [rank for rank in block.needs if rank in cycle])
    where = operation(graph.meetings, block.calls[0]) + at(graph.meetings, block.calls)
    return f"{wait_verb(block.calls)}{whom} in {where}"


def _usual_order(graph: WaitGraph, sides: dict[Block, list[Call]]) -> Block | None:
    """The block that most ranks rightly went to first, if there is one."""
    votes = {block: len(calls) for block, calls in sides.items()}
    blocks = list(sides)
    if len(blocks) == 2 and not any(block.meeting.is_p2p for block in blocks):
        for one, other in (blocks, blocks[::-1]):
            for did_one_first in _orders_in_siblings(graph, one, other):
                votes[one if did_one_first else other] += 1
    elif not all(
        set(block.meeting.members) >= {c.rank for calls in sides.values() for c in calls} for block in blocks
    ):
        return None  # Ranks that had no choice between the same operations cannot outvote each other.
    best, *rest = sorted(blocks, key=lambda block: -votes[block])
    return best if rest and votes[best] > votes[rest[0]] else None


def _orders_in_siblings(graph: WaitGraph, one: Block, other: Block) -> Iterator[bool]:
    """For each rank in ``other`` that has its own group like that of ``one``: did it go there first?"""
    meetings = graph.meetings
    sibling_of = {
        rank: sibling
        for sibling in graph.siblings(one.meeting)
        if len(meetings.members(sibling)) == len(one.meeting.members)
        for rank in meetings.members(sibling)
    }
    for call in other.calls:
        own = meetings.of_rank(call.rank)
        before = own["seq"][(own["group"] == sibling_of.get(call.rank, -1)) & (own["id"] < call.id)]
        if len(before) and one.meeting.seq - before[-1] in (0, 1):
            yield bool(before[-1] == one.meeting.seq)
