"""The stretch of time that a recording covers."""

from __future__ import annotations

from nbflight.recording.model import Recording


def time_span(recording: Recording) -> tuple[int, int]:
    """Its first and last known times, or two zeros."""
    times = [recording.job.taken_ns]
    times += [event.time_ns for events in (recording.marks, recording.changes) for event in events]
    for name in ("issued_ns", "started_ns", "ended_ns"):
        column = recording.operations[name]
        known = column[column > 0]
        times += [int(known.min()), int(known.max())] if len(known) else []
    known_times = [time_ns for time_ns in times if time_ns > 0]
    return min(known_times, default=0), max(known_times, default=0)
