"""Recording -> findings. Everything here is a pure function of its arguments."""

from __future__ import annotations

from nbflight.diagnosis.causes import find_causes
from nbflight.diagnosis.findings import Diagnosis, Finding, Wait
from nbflight.diagnosis.graph import Block, Graph
from nbflight.diagnosis.meetings import Meetings
from nbflight.diagnosis.notes import blind_spots, different_lines
from nbflight.diagnosis.stragglers import find_stragglers
from nbflight.recording.model import Recording

__all__ = ["diagnose"]


def diagnose(recording: Recording) -> Diagnosis:
    meetings = Meetings(recording)
    graph = Graph(meetings)
    faults = sorted(find_causes(graph), key=lambda finding: (finding.since_ns, finding.culprits))
    status = "fault" if faults else "inconclusive" if _is_too_little(graph) else "healthy"
    notes = [*recording.job.notes, *blind_spots(graph), *_hints(meetings, faults)]
    waits = [_wait(meetings, block) for block in graph.blocks]
    return Diagnosis(status, recording.world_size, faults + find_stragglers(meetings), waits, notes)


def _is_too_little(graph: Graph) -> bool:
    recording, conditions = graph.recording, graph.conditions
    if conditions.is_timeless:
        return not len(recording.operations) or 2 * len(conditions.unrecorded) >= recording.world_size
    is_stuck_in_the_dark = any(block.is_ripe and block.unseen and not block.needs for block in graph.blocks)
    return is_stuck_in_the_dark or len(conditions.unrecorded) == recording.world_size


def _hints(meetings: Meetings, faults: list[Finding]) -> list[str]:
    """Where ranks ran out of step before a fault on the same group, that is told with the fault."""
    notes = []
    hints = different_lines(meetings)
    for hint in hints:
        later = [fault for fault in faults if fault.group == hint.group and fault.seq]
        if not later:
            notes.append(f"{hint.text} That is harmless if it is meant.")
        elif hint.seq < (later[0].seq or 0) and hint is next(h for h in hints if h.group == hint.group):
            later[0].details.append(f"It may have begun earlier. {hint.text}")
    return notes


def _wait(meetings: Meetings, block: Block) -> Wait:
    meeting, evidence = block.meeting, [(call.rank, call.id) for call in block.calls]
    op = meetings.signature(block.calls[0]).op
    needs = sorted(block.needs or block.unseen)
    return Wait(block.ranks, needs, meeting.group.name, op, meeting.seq, block.since_ns, evidence)
