"""The rule for ``straggler``: a rank is late again and again, and it costs the others real time."""

from __future__ import annotations

import numpy as np

from nbflight.diagnosis.analysis.matching import Matching
from nbflight.diagnosis.findings import Finding
from nbflight.diagnosis.rule import Candidate, Context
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
_CLOCKS = "These times are from each host's own clock, so a clock that is off looks the same."
_ADVICE = (
    "Look at what that rank does before this call: a slower loader, longer samples, logging, "
    "or a GPU or CPU that is shared or throttled."
)


def find_stragglers(context: Context) -> list[Candidate]:
    matching = context.graph.matching
    if len(matching.starts) < _MIN_TIMES:
        return []
    arrivals = _arrivals(matching)
    last = np.maximum.reduceat(arrivals, matching.starts)
    is_delayed = (last - np.minimum.reduceat(arrivals, matching.starts) >= _LATE_NS) & matching.is_exact
    if is_delayed.sum() < _MIN_TIMES:
        return []
    is_delayed &= np.logical_and.reduceat(
        matching.states[matching.order] == OpState.COMPLETED, matching.starts
    )
    waited = np.zeros(len(arrivals), np.int64)
    waited[matching.order] = (np.repeat(last, matching.sizes) - arrivals) * np.repeat(
        is_delayed, matching.sizes
    )
    is_setup = np.array([group.backend == SETUP for group in matching.recording.groups])
    is_delayed &= (
        matching.is_collective
        & matching.is_recent
        & ~is_setup[matching.operations["group"][matching.first_rows]]
    )
    rows, lateness, is_disputed = _lateness(matching, arrivals, is_delayed, waited)
    is_late = lateness >= _LATE_NS
    ranks = matching.ranks[rows]
    world = matching.recording.world_size
    times = np.bincount(ranks[is_late], minlength=world)
    costs = np.bincount(ranks[is_late], lateness[is_late], world)
    chances = np.bincount(ranks[is_disputed], minlength=world)
    suspects = np.flatnonzero(
        (times >= _MIN_TIMES) & (costs >= _MIN_COST_NS) & (times >= _MIN_SHARE_OF_DELAYS * chances)
    )
    worst = sorted(suspects.tolist(), key=lambda rank: -costs[rank])[:_MAX_STRAGGLERS]
    found = (
        _finding(matching, rows[mine], lateness[mine])
        for mine in (is_late & (ranks == rank) for rank in worst)
    )
    return [Candidate(finding) for finding in found if finding]


def _arrivals(matching: Matching) -> Table:
    """When each call could begin, in the order of matches. Compare them only within a match."""
    # A dump's start times are when a watchdog looked. But all end together, so the shortest came last.
    is_exact = matching.recording.evidence.has_exact_times
    better = matching.column("started_ns") if is_exact else -matching.column("gpu_ns")
    all_have = np.repeat(np.logical_and.reduceat(better != 0, matching.starts), matching.sizes)
    return better if all_have.all() else np.where(all_have, better, matching.column("issued_ns"))


def _lateness(
    matching: Matching, arrivals: Table, is_delayed: Table, waited: Table
) -> tuple[Table, Table, Table]:
    """The rows of delayed matches, each one's own lateness, and whether any in its match was late."""
    places = np.flatnonzero(np.repeat(is_delayed, matching.sizes))
    sizes = matching.sizes[is_delayed]
    number = np.repeat(np.arange(len(sizes)), sizes)
    times = arrivals[places]
    rows = matching.order[places]
    medians = times[np.lexsort((times, number))][np.cumsum(sizes) - sizes + (sizes - 1) // 2]
    # A rank that was kept waiting in its previous operation only passes that delay on.
    inherited = np.where(matching.ranks[rows - 1] == matching.ranks[rows], waited[rows - 1], 0)
    shortest = np.minimum.reduceat(inherited, np.cumsum(sizes) - sizes) if len(sizes) else inherited
    lateness = times - medians[number] - (inherited - shortest[number])
    return rows, lateness, np.bincount(number, lateness >= _LATE_NS, len(sizes))[number] > 0


def _finding(matching: Matching, rows: Table, lateness: Table) -> Finding | None:
    own = matching.operations[rows]
    delays, begins, end = _occasions(np.maximum(own["issued_ns"], own["started_ns"]), lateness)
    cost = int(delays.sum())
    span = end - begins
    if len(delays) < _MIN_TIMES or cost < max(_MIN_COST_NS, _MIN_SHARE_OF_TIME * span):
        return None
    worst = rows[[lateness.argmax()]]
    (call,) = matching.calls(worst)
    summary = (
        f"rank {call.rank} arrived late {len(delays)} times, typically by {duration(np.median(delays))}, "
        f"which cost the others {duration(cost)} of {duration(span)}; "
        f"the longest delay was in {operation(matching, call)}{at(matching, [call])}"
    )
    match = matching.match(int(matching.keys[worst[0]]))
    compares_clocks = not matching.recording.evidence.has_one_clock and not own["gpu_ns"].all()
    return finding_about(
        matching,
        match,
        [call],
        kind="straggler",
        culprits=[call.rank],
        waiting=set(match.calls) - {call.rank},
        summary=summary,
        details=[_CLOCKS] if compares_clocks else [],
        advice=_ADVICE,
        since_ns=begins,
    )


def _occasions(arrivals: Table, lateness: Table) -> tuple[Table, int, int]:
    """The length of each separate delay, and when they all began and ended. Overlapping waits are one."""
    order = np.argsort(arrivals - lateness)
    begins = (arrivals - lateness)[order]
    ends = np.maximum.accumulate(arrivals[order])
    firsts = np.flatnonzero(np.append(True, begins[1:] > ends[:-1]))
    return np.maximum.reduceat(ends, firsts) - begins[firsts], int(begins[0]), int(ends[-1])
