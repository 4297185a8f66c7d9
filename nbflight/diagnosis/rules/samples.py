"""The rule for a scan, which shows only where each rank was for a few seconds."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence

import numpy as np

from nbflight.diagnosis.analysis.matching import Call, Matching
from nbflight.diagnosis.analysis.purpose import is_loading
from nbflight.diagnosis.analysis.wait_graph import WaitGraph
from nbflight.diagnosis.findings import Finding, Kind
from nbflight.diagnosis.rule import Candidate, Context
from nbflight.diagnosis.rules.mismatch import NO_MAJORITY
from nbflight.diagnosis.rules.missing import LOADING
from nbflight.diagnosis.rules.own_state import findings_on
from nbflight.diagnosis.rules.phrases import (
    MAX_LINES,
    at,
    by_place,
    callers,
    current_places,
    locations,
    places_of,
    purpose_of,
)
from nbflight.protocol.states import RankState
from nbflight.recording.calls import GPU_WAIT, SOME_COLLECTIVE
from nbflight.recording.labels import place
from nbflight.recording.model import Rank
from nbflight.recording.user_code import is_outside_torch
from nbflight.text.phrases import rank_list, ranks_do, sentence

_IF_SLOW = "If it is only slow (saving, loading, compiling), a second scan will show that it has moved on."
_FOR_MORE = "To see each operation, start the job with `nbflight exec -- COMMAND`."


def find_in_samples(context: Context) -> list[Candidate]:
    graph = context.graph
    calls = graph.matching.calls(np.arange(len(graph.matching.operations)))
    waiting = {call.rank for call in calls}
    others = [rank for rank in graph.recording.ranks if rank.recorded and rank.rank not in waiting]
    if not calls:
        return []
    if halted := [rank for rank in others if rank.state is RankState.STOPPED]:
        return [Candidate(finding) for finding in findings_on(graph, halted)]
    if any(rank.rank in graph.conditions.moving or rank.is_paused for rank in others):
        return []  # The waits then name that rank.
    finding = _elsewhere(graph, others, calls) if others else _all_wait(graph, calls)
    return [Candidate(finding)] if finding else []


def _elsewhere(graph: WaitGraph, others: list[Rank], calls: list[Call]) -> Finding:
    culprits = [rank.rank for rank in others]
    places = by_place((rank.rank, rank.stack) for rank in others)
    if all(rank.ended for rank in others):
        doing = f"{ranks_do(culprits, 'has', 'have')} ended"
        advice = "Read that rank's own output."
    else:
        there = f" at {place(places[0][0])}, and" if len(places) == 1 else ""
        doing = f"{ranks_do(culprits, 'is', 'are')}{there} in no collective"
        advice = LOADING if all(is_loading(rank.stack) for rank in others) else _IF_SLOW
    sides = _sides(graph.matching, calls)
    summary = f"{doing}; {_waits(graph.matching, sides[-1])}"
    details = current_places(others) + [sentence(_waits(graph.matching, it)) for it in sides[:-1][:MAX_LINES]]
    return _finding(graph, "missing", culprits, calls, summary, details, advice)


def _all_wait(graph: WaitGraph, calls: list[Call]) -> Finding | None:
    matching = graph.matching
    if graph.conditions.unrecorded:
        return None  # They may all be waiting for a rank on another host.
    *odd, most = sides = _sides(matching, calls)
    if not odd:
        if matching.signature(calls[0]).op == GPU_WAIT or len(calls) < 2:
            return None  # So do the ranks of a healthy job with slow steps.
        summary = f"{_waits(matching, most)}, and nothing singles out a rank"
        hint = "Their calls may differ in group, size or order, or the network may have failed."
        return _finding(graph, "stalled", [], calls, summary, [hint], _FOR_MORE)
    is_clear = len(odd) == 1 and len(odd[0]) < len(most)
    culprits = [call.rank for call in (odd[0] if is_clear else calls if len(odd) == 1 else ())]
    summary = f"every rank waits, but not at one place: {'; '.join(_waits(matching, it) for it in sides[:3])}"
    return _finding(graph, "mismatch", culprits, calls, summary, [NO_MAJORITY] * (not is_clear), _FOR_MORE)


def _sides(matching: Matching, calls: list[Call]) -> list[list[Call]]:
    """The calls by the way that led to them, with the most crowded last."""
    alike = defaultdict(list)
    for call in calls:
        alike[tuple(frame[:2] for frame in matching.stack(call) if is_outside_torch(frame.file))].append(call)
    return sorted(alike.values(), key=len)


def _waits(matching: Matching, calls: list[Call]) -> str:
    op = matching.signature(calls[0]).op
    phrase = purpose_of(matching, calls[0]).phrase
    what = "for the GPU" if op == GPU_WAIT else f"in {op}"
    verb = ranks_do([call.rank for call in calls], "waits", "wait")
    return f"{verb} {what}{f' ({phrase})' if phrase else ''}{at(matching, calls)}"


def _finding(
    graph: WaitGraph,
    kind: Kind,
    culprits: Collection[int],
    calls: list[Call],
    summary: str,
    details: Sequence[str],
    advice: str,
) -> Finding:
    matching = graph.matching
    op = matching.signature(_sides(matching, calls)[-1][0]).op
    waiting = {call.rank for call in calls}
    elsewhere = by_place(
        (rank, graph.recording.ranks[rank].stack) for rank in culprits if rank not in waiting
    )
    on_gpu = [call.rank for call in calls if matching.signature(call).op == GPU_WAIT]
    note = f"On {rank_list(on_gpu)}, the GPU is presumably still in a collective from before that line."
    return Finding(
        kind=kind,
        proven=False,
        culprits=sorted(culprits),
        waiting=sorted(waiting.difference(culprits)),
        group=None,
        op=None if op in (GPU_WAIT, SOME_COLLECTIVE) else op,
        seq=None,
        summary=sentence(summary),
        locations=locations(places_of(matching, calls) + elsewhere),
        details=[*details, *callers(matching, calls), *[note] * bool(on_gpu)],
        advice=advice,
        evidence=[(call.rank, call.id) for call in calls],
        since_ns=min(call.issued_ns for call in calls),
    )
