"""The rule for a ``deadlock`` among sends and receives that all have their match.

NCCL runs a rank's lone isends and irecvs in turn, on a stream whose progress cannot be seen. So each of
them seems to have begun. They are deadlocked if they are stuck and the ranks' orders form a cycle.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise

from nbflight.diagnosis.analysis.cycles import cycles
from nbflight.diagnosis.analysis.matching import Call
from nbflight.diagnosis.analysis.wait_graph import Block, WaitGraph
from nbflight.diagnosis.findings import Finding
from nbflight.diagnosis.rule import Candidate, Context
from nbflight.diagnosis.rules.deadlock import P2P_ADVICE
from nbflight.diagnosis.rules.phrases import MAX_LINES, at, finding_about, operation, wait_verb
from nbflight.diagnosis.rules.stalled import stalls
from nbflight.recording.model import NONE
from nbflight.text.phrases import rank_list, sentence


def find_crossed_p2p(context: Context) -> Iterator[Candidate]:
    queues = defaultdict(list)
    for block, culprits in stalls(context):
        if not culprits and block.match.is_p2p and block.match.group.traits.on_stream:
            for call in block.calls:
                if call.batch == NONE:
                    queues[call.rank, call.group].append((call, block))
    edges: dict[Block, list[Block]] = defaultdict(list)
    for queue in queues.values():
        queue.sort(key=lambda pair: pair[0].id)
        for (_, earlier), (_, later) in pairwise(queue):
            edges[later].append(earlier)
    for cycle in cycles(edges):
        firsts = [next((pair for pair in queue if pair[1] in cycle), None) for queue in queues.values()]
        by_rank = sorted(filter(None, firsts), key=lambda pair: pair[0].rank)
        yield Candidate(_finding(context.graph, by_rank), blocks=list(cycle))


def _finding(graph: WaitGraph, firsts: list[tuple[Call, Block]]) -> Finding:
    matching = graph.matching
    calls = [call for call, _ in firsts]
    ranks = sorted({call.rank for call in calls})
    summary = (
        f"{rank_list(ranks)} wait for each other{at(matching, calls)}: NCCL runs a rank's sends and receives "
        "in turn, and each rank's first call needs one that another rank has queued for later"
    )
    details = [
        sentence(f"{wait_verb([call])} in {operation(matching, call)}{at(matching, [call])}")
        for call in calls[:MAX_LINES]
    ]
    return finding_about(
        matching,
        firsts[0][1].match,
        calls,
        kind="deadlock",
        culprits=ranks,
        waiting=graph.waiting_for(ranks),
        summary=summary,
        details=details,
        advice=P2P_ADVICE,
        since_ns=min(block.since_ns for _, block in firsts),
    )
