"""Ranks that meet in one operation from different lines: a hint, and never a fault."""

from __future__ import annotations

from collections.abc import Hashable

import numpy as np

from nbflight.diagnosis.analysis.agreement import ROOTED
from nbflight.diagnosis.analysis.matching import MatchedOperation, Matching
from nbflight.diagnosis.analysis.purpose import is_shadow
from nbflight.diagnosis.findings import Finding
from nbflight.diagnosis.rules.phrases import operation, places_of
from nbflight.recording.labels import place
from nbflight.recording.model import SETUP, Table
from nbflight.recording.user_code import user_frame
from nbflight.text.phrases import rank_list

_MAX_HINTS = 3
_MAX_LOOKED_AT = 24
_MAX_PLACES = 4


def different_lines(meetings: Matching, faults: list[Finding]) -> list[str]:
    """Notes on the groups that have no fault. Where it leads up to a fault, it is told with that instead."""
    differ = _differ(meetings)
    if not differ.any():
        return []
    for fault in faults:
        if fault.kind in ("missing", "mismatch", "deadlock") and fault.evidence:
            fault.details += _run_before(meetings, differ, meetings.number_of(*fault.evidence[0]))
    faulty, hints = {fault.group for fault in faults}, dict[frozenset[str], str]()
    for meeting in map(meetings.numbered, np.flatnonzero(differ & meetings.is_recent)[:_MAX_LOOKED_AT]):
        if meeting.group.backend != SETUP and meeting.group.name not in faulty:
            lines = frozenset(place(frame) for frame, _ in places_of(meetings, meeting.calls.values()))
            hints.setdefault(lines, f"{_hint(meetings, meeting)} That is harmless if it is meant.")
    return list(hints.values())[:_MAX_HINTS]


def _differ(meetings: Matching) -> Table:
    recording = meetings.recording
    if not len(meetings.order) or len(recording.stacks) < 2:
        return np.zeros(0, bool)

    def line(index: int) -> Hashable:
        frame = user_frame(recording.stacks[index])
        return place(frame) if frame and not is_shadow(recording.stacks[index]) else None

    differ: Table = (
        meetings.differ_in(meetings.column("stack"), line) & meetings.is_exact & meetings.is_collective
    )
    if differ.any():  # A root often has a branch of its own.
        is_rooted = np.array([signature.op in ROOTED for signature in recording.signatures])
        differ &= ~is_rooted[meetings.operations["signature"][meetings.first_rows]]
    return differ


def _run_before(meetings: Matching, differ: Table, number: int) -> list[str]:
    """Where the ranks began to meet from different lines, if they have done so ever since."""
    groups = meetings.operations["group"][meetings.first_rows[: number + 1]]
    breaks = np.flatnonzero(~differ[:number] | (groups[:-1] != groups[-1]))
    first = int(breaks.max(initial=-1)) + 1
    return (
        [f"It may have begun earlier. {_hint(meetings, meetings.numbered(first))}"] if first < number else []
    )


def _hint(meetings: Matching, meeting: MatchedOperation) -> str:
    calls = list(meeting.calls.values())
    places = places_of(meetings, calls)[:_MAX_PLACES]
    sides = "; ".join(f"{rank_list(ranks)} from {place(frame)}" for frame, ranks in places)
    return f"Ranks met in {operation(meetings, calls[0])} from different lines: {sides}."
