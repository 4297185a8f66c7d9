"""The rule for ``straggler``: a rank is late again and again, and it costs the others real time."""

from __future__ import annotations

import numpy as np

from nbflight.diagnosis.analysis.matching import Matching
from nbflight.diagnosis.findings import Finding
from nbflight.diagnosis.rules.phrases import at, finding_about, operation
from nbflight.protocol.states import OpState
from nbflight.recording.model import SETUP, Table
from nbflight.text.phrases import duration

# A busy machine makes any rank late now and then, so a straggler must pass all of these.
_LATE_NS = 20_000_000
_MIN_TIMES = 5
_MIN_COST_NS = 300_000_000
_MIN_SHARE_OF_TIME = 0.1
_MIN_SHARE_OF_DELAYS = 0.8
_MAX_STRAGGLERS = 8
_ADVICE = (
    "Look at what that rank does before this call: a slower loader, longer samples, logging, "
    "or a GPU or CPU that is shared or throttled."
)


def find_stragglers(meetings: Matching) -> list[Finding]:
    if len(meetings.starts) < _MIN_TIMES:
        return []
    arrivals = _arrivals(meetings)
    last = np.maximum.reduceat(arrivals, meetings.starts)
    is_delayed = (last - np.minimum.reduceat(arrivals, meetings.starts) >= _LATE_NS) & meetings.is_exact
    if is_delayed.sum() < _MIN_TIMES:
        return []
    is_delayed &= np.logical_and.reduceat(
        meetings.states[meetings.order] == OpState.COMPLETED, meetings.starts
    )
    waited = np.zeros(len(arrivals), np.int64)
    waited[meetings.order] = (np.repeat(last, meetings.sizes) - arrivals) * np.repeat(
        is_delayed, meetings.sizes
    )
    is_setup = np.array([group.backend == SETUP for group in meetings.recording.groups])
    is_delayed &= (
        meetings.is_collective
        & meetings.is_recent
        & ~is_setup[meetings.operations["group"][meetings.first_rows]]
    )
    rows, lateness, is_disputed = _lateness(meetings, arrivals, is_delayed, waited)
    is_late, ranks, world = lateness >= _LATE_NS, meetings.ranks[rows], meetings.recording.world_size
    times = np.bincount(ranks[is_late], minlength=world)
    costs = np.bincount(ranks[is_late], lateness[is_late], world)
    chances = np.bincount(ranks[is_disputed], minlength=world)
    suspects = np.flatnonzero(
        (times >= _MIN_TIMES) & (costs >= _MIN_COST_NS) & (times >= _MIN_SHARE_OF_DELAYS * chances)
    )
    worst = sorted(suspects.tolist(), key=lambda rank: -costs[rank])[:_MAX_STRAGGLERS]
    found = (
        _finding(meetings, rows[mine], lateness[mine])
        for mine in (is_late & (ranks == rank) for rank in worst)
    )
    return [finding for finding in found if finding]


def _arrivals(meetings: Matching) -> Table:
    """When each call could begin, in the order of meetings. Compare them only within a meeting."""
    # A dump's start times are when a watchdog looked. But all end together, so the shortest came last.
    is_dump = meetings.recording.job.source == "pytorch"
    better = -meetings.column("gpu_ns") if is_dump else meetings.column("started_ns")
    all_have = np.repeat(np.logical_and.reduceat(better != 0, meetings.starts), meetings.sizes)
    return better if all_have.all() else np.where(all_have, better, meetings.column("issued_ns"))


def _lateness(
    meetings: Matching, arrivals: Table, is_delayed: Table, waited: Table
) -> tuple[Table, Table, Table]:
    """The rows of delayed meetings, each one's own lateness, and whether any in its meeting was late."""
    places = np.flatnonzero(np.repeat(is_delayed, meetings.sizes))
    sizes = meetings.sizes[is_delayed]
    number = np.repeat(np.arange(len(sizes)), sizes)
    times, rows = arrivals[places], meetings.order[places]
    medians = times[np.lexsort((times, number))][np.cumsum(sizes) - sizes + (sizes - 1) // 2]
    # A rank that was kept waiting in its previous operation only passes that delay on.
    inherited = np.where(meetings.ranks[rows - 1] == meetings.ranks[rows], waited[rows - 1], 0)
    shortest = np.minimum.reduceat(inherited, np.cumsum(sizes) - sizes) if len(sizes) else inherited
    lateness = times - medians[number] - (inherited - shortest[number])
    return rows, lateness, np.bincount(number, lateness >= _LATE_NS, len(sizes))[number] > 0


def _finding(meetings: Matching, rows: Table, lateness: Table) -> Finding | None:
    own = meetings.operations[rows]
    delays, begins, end = _occasions(np.maximum(own["issued_ns"], own["started_ns"]), lateness)
    cost, span = int(delays.sum()), end - begins
    if len(delays) < _MIN_TIMES or cost < max(_MIN_COST_NS, _MIN_SHARE_OF_TIME * span):
        return None
    worst = rows[[lateness.argmax()]]
    (call,) = meetings.calls(worst)
    summary = (
        f"rank {call.rank} arrived late {len(delays)} times, typically by {duration(np.median(delays))}, "
        f"which cost the others {duration(cost)} of {duration(span)}; "
        f"the longest delay was in {operation(meetings, call)}{at(meetings, [call])}"
    )
    meeting = meetings.meeting(int(meetings.keys[worst[0]]))
    finding = finding_about(meetings, meeting, [call], "straggler", [call.rank], summary)
    finding.waiting = sorted(set(meeting.calls) - {call.rank})
    finding.since_ns, finding.advice = begins, _ADVICE
    if meetings.recording.job.source == "pytorch" and not own["gpu_ns"].all():
        finding.details = [
            "These times are from each host's own clock, so a clock that is off looks the same."
        ]
    return finding


def _occasions(arrivals: Table, lateness: Table) -> tuple[Table, int, int]:
    """The length of each separate delay, and when they all began and ended. Overlapping waits are one."""
    order = np.argsort(arrivals - lateness)
    begins, ends = (arrivals - lateness)[order], np.maximum.accumulate(arrivals[order])
    firsts = np.flatnonzero(np.append(True, begins[1:] > ends[:-1]))
    return np.maximum.reduceat(ends, firsts) - begins[firsts], int(begins[0]), int(ends[-1])
