"""The rule for ``missing``: ranks wait in an operation that another has not issued."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from nbflight.diagnosis.analysis.conditions import SKEW_NS
from nbflight.diagnosis.analysis.matching import Call, Matching
from nbflight.diagnosis.analysis.purpose import is_loading
from nbflight.diagnosis.analysis.wait_graph import Block, WaitGraph
from nbflight.diagnosis.findings import Finding
from nbflight.diagnosis.rule import Candidate, Context
from nbflight.diagnosis.rules.lines import earlier_divergence
from nbflight.diagnosis.rules.phrases import (
    at,
    by_place,
    callers,
    current_places,
    finding_about,
    on_group,
    operation,
    other_waits,
    places_of,
    purpose_of,
    wait_verb,
)
from nbflight.protocol.states import OpState, RankState
from nbflight.recording.labels import operation_label, place
from nbflight.recording.model import NONE, Rank
from nbflight.text.phrases import duration, rank_list, ranks_do

_ADVICE_BY_OP = {
    "send": "Every send needs a recv on the other rank, with the same group and tag.",
    "recv": "Every recv needs a send on the other rank, with the same group and tag.",
    "new_group": "Every rank must call new_group for every group, also where it is not a member.",
    "split_group": "Every rank of the parent group must call split_group, or make the device mesh.",
    "init_process_group": "Check that every rank is started, with the same address, port and world size, "
    "and that nothing holds it up before init_process_group.",
}
LOADING = (
    "It is waiting for its DataLoader. Look in the dataset for a read that hangs: num_workers=0 shows the "
    "line, and the loader's `timeout` makes it an error."
)


def find_missing(context: Context) -> list[Candidate]:
    """One finding for each operation that is the first that some ranks left out."""
    graph = context.graph
    explained = context.explained
    culprits = defaultdict(list)
    for rank, blocks in graph.needing.items():
        if rank in graph.blocked or rank in explained or rank in graph.conditions.victims:
            continue
        due = [block for block in blocks if _is_absent(rank, block) and is_overdue(graph, block, rank)]
        if due:
            block = first_left_out(graph.matching, rank, due)
            culprits[block, is_proven(graph, block, rank)].append(rank)
    return [
        Candidate(_finding(graph, block, ranks, proven), [block])
        for (block, proven), ranks in culprits.items()
    ]


def _is_absent(rank: int, block: Block) -> bool:
    return bool(block.absent) and rank not in block.match.calls


def is_proven(graph: WaitGraph, block: Block, rank: int) -> bool:
    blocking_calls = block.blocking_calls
    if not blocking_calls or not graph.evidence.follows_ranks:
        return False
    return block.timed_out or graph.conditions.has_finished(rank, blocking_calls[0])


def is_overdue(graph: WaitGraph, block: Block, rank: int) -> bool:
    conditions = graph.conditions
    if rank in conditions.paused and not block.timed_out:
        return False
    if not graph.evidence.shows_ages or block.timed_out:
        return True
    # A rank that the launcher tore down is late only if it was late before that.
    is_torn_down = rank in conditions.gone and rank not in conditions.in_state[RankState.EXITED]
    if is_proven(graph, block, rank) and not is_torn_down:
        return block.age_ns >= SKEW_NS or any(call.state == OpState.FAILED for call in block.calls)
    if not block.is_suspect or rank in conditions.moving:
        return False
    own = graph.matching.of_rank(rank)
    # A rank that has just come out of a long wait of its own needs time to catch up.
    released = own["ended_ns"][own["ended_ns"] - own["issued_ns"] >= graph.settled_ns].max(initial=0)
    return bool(block.since_ns + block.age_ns - released >= conditions.stall_ns)


def first_left_out(matching: Matching, rank: int, blocks: list[Block]) -> Block:
    """The block that ``rank`` should have joined first, going by what it did in its previous iteration."""
    own = matching.of_rank(rank)
    expected = NONE
    if len(blocks) > 1 and len(own):
        same = np.flatnonzero((own["group"] == own["group"][-1]) & (own["stack"] == own["stack"][-1]))
        expected = own["group"][same[-2] + 1] if len(same) > 1 else NONE
    return min(
        blocks,
        key=lambda block: (
            block.match.channel.group != expected,
            not block.match.is_exact,
            block.since_ns,
        ),
    )


def left_out(graph: WaitGraph, block: Block) -> str:
    """The call that the absent ranks should have made."""
    matching = graph.matching
    call = block.calls[0]
    signature = matching.signature(call)
    if not block.match.is_p2p:
        return operation(matching, call)
    reply = signature._replace(op="send" if signature.op == "recv" else "recv", peer=call.rank)
    return operation_label(reply, call.seq if block.match.is_exact else 0) + on_group(matching, call.group)


def _finding(graph: WaitGraph, block: Block, culprits: list[int], proven: bool) -> Finding:
    ranks = [graph.recording.ranks[rank] for rank in sorted(culprits)]
    proven = proven and not any(rank.was_interrupted for rank in ranks)  # It might yet have come.
    is_final = proven or not graph.evidence.shows_ages
    ago = duration(block.age_ns)
    who = rank_list(culprits)
    there = at(graph.matching, block.calls)
    doing = _doing(ranks)
    if len(block.match.calls) < len(culprits) and not block.match.is_p2p:
        rest = f"{who} never did" if is_final else f"{who} have not for {ago}"
        summary = f"only {rank_list(block.match.calls)} called {left_out(graph, block)}{there}; {rest}{doing}"
    else:
        verb = f"{who} never called" if is_final else f"{ranks_do(culprits, 'has', 'have')} not called"
        summary = (
            f"{verb} {left_out(graph, block)}{'' if is_final else f' for {ago}'}{doing}; "
            f"{wait_verb(block.calls)} for {'it' if len(culprits) == 1 else 'them'}{there}"
        )
    busy = [it for it in ranks if it.was_interrupted or it.state not in (RankState.IDLE, RankState.EXITED)]
    is_all_loading = busy and all(is_loading(rank.stack) for rank in busy)
    advice = LOADING if is_all_loading else advice_for(graph.matching, block.calls[0])
    if not is_final and not ranks[0].was_interrupted:
        advice = f"If it is only slow (saving, loading, compiling), this clears by itself. {advice}".strip()
    return missing_from(
        graph,
        block,
        culprits,
        summary,
        advice=advice,
        proven=proven,
        busy=busy,
        details=current_places(busy) or _last_seen(graph.matching, culprits),
    )


def advice_for(matching: Matching, call: Call) -> str:
    return purpose_of(matching, call).advice or _ADVICE_BY_OP.get(matching.signature(call).op, "")


def _doing(ranks: list[Rank]) -> str:
    is_, has = ("is", "has") if len(ranks) == 1 else ("are", "have")
    states = {(rank.state, rank.cell) for rank in ranks}
    if states == {(RankState.IDLE, ranks[0].cell)} and not any(rank.was_interrupted for rank in ranks):
        return f" and {has} finished cell {ranks[0].cell}" if ranks[0].cell else f" and {is_} idle"
    if {state for state, _ in states} == {RankState.EXITED}:
        return f" and {has} exited"
    places = by_place((rank.rank, rank.stack) for rank in ranks)
    if len(places) != 1 or len(places[0][1]) < len(ranks):
        return ""
    is_past = ranks[0].ended or ranks[0].state in (RankState.DEAD, RankState.RAISED, RankState.IDLE)
    verb = ("was" if len(ranks) == 1 else "were") if is_past else is_
    return f" and {verb} at {place(places[0][0])}" + " until the interrupt" * ranks[0].was_interrupted


def _last_seen(matching: Matching, culprits: list[int]) -> list[str]:
    rows = [matching.rank_starts[rank + 1] - 1 for rank in culprits if len(matching.of_rank(rank))]
    alike: dict[tuple[int, ...], list[Call]] = defaultdict(list)
    for call in matching.calls(np.array(rows, np.int64)):
        alike[call.group, call.seq, call.signature].append(call)
    return [
        f"The last operation of {rank_list(call.rank for call in calls)} was "
        f"{operation(matching, calls[0])}{at(matching, calls)}."
        for calls in list(alike.values())[:3]
    ]


def missing_from(
    graph: WaitGraph,
    block: Block,
    culprits: list[int],
    summary: str,
    *,
    advice: str,
    details: Sequence[str],
    proven: bool = False,
    busy: Sequence[Rank] = (),
) -> Finding:
    """A ``missing`` finding about ``block``. ``busy`` are the culprits whose current lines it should list."""
    matching = graph.matching
    waiting = {*graph.waiting_for([*culprits, *block.ranks]), *block.ranks} - set(culprits)
    lines = [*details, *callers(matching, block.calls), *other_waits(graph, culprits, waiting, [block])]
    if block.is_guess and culprits:
        lines.append(f"Nothing says which of {rank_list(culprits)} should take part: it may be just one.")
    return finding_about(
        matching,
        block.match,
        block.calls,
        kind="missing",
        proven=proven,
        culprits=culprits,
        waiting=waiting,
        summary=summary,
        details=lines + earlier_divergence(graph, block.calls[0]),
        advice=advice,
        since_ns=block.since_ns,
        places=places_of(matching, block.calls) + by_place((rank.rank, rank.stack) for rank in busy),
    )
