"""The rule for a ``stalled`` operation that a rank issued, and left unfinished when its program ended."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from nbflight.diagnosis.analysis.agreement import synchronises
from nbflight.diagnosis.analysis.matching import Call, MatchedOperation
from nbflight.diagnosis.analysis.wait_graph import Block, WaitGraph
from nbflight.diagnosis.findings import Finding
from nbflight.diagnosis.rule import Candidate, Context
from nbflight.diagnosis.rules.phrases import at, finding_about, operation, wait_verb
from nbflight.protocol.states import OpState, RankState
from nbflight.text.phrases import rank_list

_ADVICE = (
    "A call can return before its operation has ended, and a process that exits takes its part with it. "
    "End the program with `dist.destroy_process_group()`, after waiting for any asynchronous call."
)
_FAILED = "It exited with a failing status: read its own output."


def find_early_exits(context: Context) -> list[Candidate]:
    """One finding for each set of ranks that has left, about the first operation that needs them."""
    graph = context.graph
    conditions = graph.conditions
    exited = (conditions.in_state[RankState.EXITED] & conditions.gone) - conditions.unseen
    found: dict[tuple[int, ...], Candidate] = {}
    for block in graph.blocks if exited else ():
        if (left := _open_calls(block.match, exited)) and _is_held_up_by(graph, block, left):
            ranks = tuple(call.rank for call in left)
            if ranks in found:
                found[ranks] = Candidate(found[ranks].finding, [*found[ranks].blocks, block])
            else:
                sequel = f"{wait_verb(block.calls)} in it{at(graph.matching, block.calls)}"
                waiting = {*block.ranks, *graph.waiting_for(block.ranks)}
                found[ranks] = Candidate(_finding(graph, block.match, left, sequel, waiting), [block])
    if not (found or graph.blocked or context.disagreements):  # Those would say more.
        for match, late in _too_late(graph, exited):
            left = _open_calls(match, exited)
            sequel = f"{rank_list(late)} had not called it by then, so it can never complete"
            ranks = tuple(call.rank for call in left)
            found.setdefault(ranks, Candidate(_finding(graph, match, left, sequel, set())))
    return list(found.values())


def _open_calls(match: MatchedOperation, ranks: set[int]) -> list[Call]:
    return [
        call for rank, call in sorted(match.calls.items()) if rank in ranks and call.state <= OpState.STARTED
    ]


def _is_held_up_by(graph: WaitGraph, block: Block, left: list[Call]) -> bool:
    """False if some other rank is absent or late, or had failed before these exited."""
    ranks = graph.recording.ranks
    exited_ns = min(ranks[call.rank].since_ns for call in left)
    if block.absent or block.unseen or block.behind or any(call.not_begun for call in block.calls):
        return False
    ends = [*map(graph.conditions.until, block.calls), *(ranks[rank].since_ns for rank in block.halted)]
    has_failed = any(
        call.state == OpState.FAILED or call.rank in graph.conditions.gone for call in block.calls
    )
    return bool(block.blocking_calls) and min(ends) >= exited_ns and (block.is_suspect or has_failed)


def _too_late(graph: WaitGraph, exited: set[int]) -> Iterator[tuple[MatchedOperation, list[int]]]:
    """For each rank that has left, the first operation that others had not called long afterwards.

    They count only if they still run, or died in it.
    """
    matching = graph.matching
    conditions = graph.conditions
    running = conditions.in_state[RankState.RUNNING] - conditions.gone - conditions.unseen
    for rank in sorted(exited) if running or conditions.dead else ():
        gone_ns = graph.recording.ranks[rank].since_ns + conditions.stall_ns
        is_open = (matching.of_rank(rank)["state"] <= OpState.STARTED) & (conditions.now >= gone_ns)
        rows = matching.rank_starts[rank] + np.flatnonzero(is_open)
        for call, key in zip(matching.calls(rows), matching.keys[rows].tolist(), strict=True):
            match = matching.match(key)
            died = {each.rank for each in _open_calls(match, conditions.dead) if each.issued_ns >= gone_ns}
            late = running.intersection(match.absent) | died
            if late and synchronises(matching.signature(call).op):
                yield match, sorted(late)
                break


def _finding(
    graph: WaitGraph, match: MatchedOperation, left: list[Call], sequel: str, waiting: set[int]
) -> Finding:
    culprits = [call.rank for call in left]
    ranks = [graph.recording.ranks[rank] for rank in culprits]
    what = operation(graph.matching, left[0]) + at(graph.matching, left)
    return finding_about(
        graph.matching,
        match,
        left,
        kind="stalled",
        culprits=culprits,
        waiting=waiting,
        summary=f"{rank_list(culprits)} exited before {what} had ended; {sequel}",
        advice=_FAILED if any(rank.returncode for rank in ranks) else _ADVICE,
        since_ns=min(rank.since_ns for rank in ranks),
    )
