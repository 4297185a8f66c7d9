"""Runs the analysis and the rules on a recording, and gives the verdict."""

from __future__ import annotations

from collections import defaultdict

from nbflight.diagnosis.analysis.matching import Matching
from nbflight.diagnosis.analysis.wait_graph import Block, WaitGraph
from nbflight.diagnosis.apply_rules import apply_rules
from nbflight.diagnosis.cause.explain import with_causes
from nbflight.diagnosis.findings import Diagnosis, Status, Wait
from nbflight.diagnosis.notes import blind_spots, failed_exits, shared_names
from nbflight.diagnosis.notices import standing_notices
from nbflight.diagnosis.rules.lines import different_lines
from nbflight.diagnosis.rules.phrases import by_place, locations
from nbflight.diagnosis.rules.values.evidence import unchecked
from nbflight.protocol.states import OpState, RankState
from nbflight.recording.model import UNRECORDED, Recording


def diagnose(recording: Recording) -> Diagnosis:
    matching = Matching(recording)
    graph = WaitGraph(matching)
    findings = with_causes(graph, apply_rules(graph))
    faults = [finding for finding in findings if finding.is_fault]
    notices = standing_notices(recording.marks)
    status: Status = "fault" if faults else "inconclusive" if notices or _saw_too_little(graph) else "healthy"
    notes = [
        *recording.job.notes,
        *blind_spots(graph),
        *failed_exits(graph),
        *shared_names(recording, faults),
        *different_lines(graph, faults),
    ]
    waits = [wait for block in graph.blocks for wait in _waits(graph, block)]
    unseen = sorted(graph.conditions.unrecorded | graph.conditions.in_state[RankState.UNREACHABLE])
    return Diagnosis(
        status,
        recording.world_size,
        findings,
        waits,
        notes,
        notices,
        unseen,
        recording.job.taken_ns,
        unchecked(recording),
    )


def _saw_too_little(graph: WaitGraph) -> bool:
    recording = graph.recording
    conditions = graph.conditions
    if (
        conditions.switched_off
        or conditions.captured
        or any(mark.kind == UNRECORDED for mark in conditions.limits)
    ):
        return True  # A hang may be going on where it cannot be seen.
    if graph.evidence.follows_ranks and (conditions.unrecorded or conditions.in_state[RankState.UNREACHABLE]):
        return True
    if not graph.evidence.can_show_health or not recording.ranks:
        return True
    if not graph.evidence.shows_ages:
        states = recording.operations["state"]
        if (states == OpState.LOST).any():
            return True  # The dumps do not show whether these operations ended.
        return not len(states) or 2 * len(conditions.unrecorded) >= recording.world_size
    waits_for_unseen = any(block.is_suspect and block.unseen and not block.needs for block in graph.blocks)
    return waits_for_unseen or len(conditions.unrecorded) == recording.world_size


def _waits(graph: WaitGraph, block: Block) -> list[Wait]:
    """One for each operation that its ranks have called, which is more than one in a mismatch."""
    match = block.match
    by_op = defaultdict(list)
    for call in block.calls:
        by_op[graph.matching.signature(call).op].append((call.rank, call.id))
    needs = sorted(block.needs or block.unseen)
    working, paused = (
        locations(by_place((rank, graph.recording.ranks[rank].stack) for rank in some.intersection(needs)))
        for some in (graph.conditions.moving - graph.conditions.paused, graph.conditions.paused)
    )
    return [
        Wait(
            [rank for rank, _ in calls],
            needs,
            match.group.name,
            op,
            match.seq,
            block.since_ns,
            calls,
            working,
            paused,
        )
        for op, calls in by_op.items()
    ]
