"""Runs the analysis and the rules on a recording, and gives the verdict."""

from __future__ import annotations

from nbflight.diagnosis.analysis.matching import Matching
from nbflight.diagnosis.analysis.wait_graph import Block, WaitGraph
from nbflight.diagnosis.causes import find_causes
from nbflight.diagnosis.findings import Diagnosis, Wait
from nbflight.diagnosis.notes import blind_spots, failed_exits
from nbflight.diagnosis.rules.lines import different_lines
from nbflight.diagnosis.rules.stragglers import find_stragglers
from nbflight.protocol.states import OpState
from nbflight.recording.model import UNRECORDED, Recording


def diagnose(recording: Recording) -> Diagnosis:
    meetings = Matching(recording)
    graph = WaitGraph(meetings)
    faults = sorted(find_causes(graph), key=lambda finding: (finding.since_ns, finding.culprits))
    status = "fault" if faults else "inconclusive" if _is_too_little(graph) else "healthy"
    notes = [
        *recording.job.notes,
        *blind_spots(graph),
        *failed_exits(graph),
        *different_lines(meetings, faults),
    ]
    waits = [_wait(meetings, block) for block in graph.blocks]
    return Diagnosis(status, recording.world_size, faults + find_stragglers(meetings), waits, notes)


def _is_too_little(graph: WaitGraph) -> bool:
    recording, conditions = graph.recording, graph.conditions
    if conditions.switched_off or any(mark.kind == UNRECORDED for mark in conditions.limits):
        return True  # A hang may be going on where it cannot be seen.
    if conditions.is_timeless:
        states = recording.operations["state"]
        if (states == OpState.LOST).any():
            return True  # The dumps do not show whether these operations ended.
        return not len(states) or 2 * len(conditions.unrecorded) >= recording.world_size
    is_stuck_in_the_dark = any(block.is_ripe and block.unseen and not block.needs for block in graph.blocks)
    return is_stuck_in_the_dark or len(conditions.unrecorded) == recording.world_size


def _wait(meetings: Matching, block: Block) -> Wait:
    meeting, evidence = block.meeting, [(call.rank, call.id) for call in block.calls]
    op = meetings.signature(block.calls[0]).op
    needs = sorted(block.needs or block.unseen)
    return Wait(block.ranks, needs, meeting.group.name, op, meeting.seq, block.since_ns, evidence)
