"""The moments whose findings an HTML export carries, since a page cannot diagnose."""

from __future__ import annotations

import numpy as np

from nbflight.diagnosis.findings import Diagnosis
from nbflight.recording.model import Recording
from nbflight.recording.rewind import time_span

MAX_MOMENTS = 48
MIN_MOMENTS = 8
_RANKS_IN_ALL = 16_384  # Each moment holds the state of every rank, so a large job gets fewer.
_JUST_AFTER_NS = 1_000_000


def key_moments(recording: Recording, diagnosis: Diagnosis) -> list[int]:
    """The times at which the verdict is likely to change, and evenly spaced ones between them."""
    first, last = time_span(recording)
    room = min(max(_RANKS_IN_ALL // max(recording.world_size, 1), MIN_MOMENTS), MAX_MOMENTS)
    stall_ns = round(recording.job.stall_after_s * 1e9)
    onsets = [finding.since_ns for finding in diagnosis.findings] + _long_waits(recording, stall_ns)
    events = [time_ns + delay for time_ns in onsets for delay in (0, stall_ns)]
    events += [mark.time_ns for mark in reversed(recording.marks) if mark.kind != "cell"]
    events += [wait.since_ns for wait in diagnosis.waits[:4]]
    events += [change.time_ns for change in reversed(recording.changes)]
    # Ranks change state within a millisecond or so of each other, and one moment covers them all.
    rounded = ((time_ns // _JUST_AFTER_NS + 2) * _JUST_AFTER_NS for time_ns in events)
    chosen = list(dict.fromkeys(time_ns for time_ns in rounded if first < time_ns < last))[: room * 2 // 3]
    spare = room - len(chosen) - 1
    return sorted({*chosen, last, *(first + (last - first) * step // spare for step in range(spare))})


def _long_waits(recording: Recording, stall_ns: int) -> list[int]:
    """When hangs began, including those that were aborted or cleared before the recording ended."""
    issued, ended = recording.operations["issued_ns"], recording.operations["ended_ns"]
    long = issued[(issued > 0) & (ended - issued >= stall_ns)]
    _, firsts = np.unique(long // max(stall_ns, 1), return_index=True)
    return [int(time_ns) for time_ns in long[firsts][::-1]]
