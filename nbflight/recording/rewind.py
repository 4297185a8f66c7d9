"""A recording as it would have been, had it been taken earlier."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

import numpy as np

from nbflight.protocol.states import OpState, RankState
from nbflight.recording.measures import start_times
from nbflight.recording.model import NONE, Change, Rank, Recording, Table

_NEVER = np.iinfo(np.int64).max
_CHANNEL = ("rank", "group", "sender", "receiver", "tag")


def time_span(recording: Recording) -> tuple[int, int]:
    """The first and the last moment that the recording knows of; (0, 0) if it holds no time."""
    events = [event.time_ns for events in (recording.changes, recording.marks) for event in events]
    columns = [recording.operations[name] for name in ("issued_ns", "started_ns", "ended_ns")]
    times = np.concatenate([*columns, np.array([*events, recording.job.taken_ns], np.int64)])
    times = times[times > 0]
    return (int(times.min()), int(times.max())) if len(times) else (0, 0)


def rewind(recording: Recording, time_ns: int) -> Recording:
    """What was known at ``time_ns``. The tables of groups, signatures and stacks keep their indices."""
    if time_ns >= time_span(recording)[1]:
        return recording
    time_ns = max(time_ns, 1)  # A recording taken at 0 would be presumed to show a hang.
    operations = _operations_at(recording, time_ns)
    changes = [change for change in recording.changes if change.time_ns <= time_ns]
    marks = [mark for mark in recording.marks if mark.time_ns <= time_ns]
    latest = {change.rank: change for change in changes}
    lost_later: Counter[int] = Counter()
    for mark in recording.marks[len(marks) :]:
        lost_later[mark.rank] += mark.number if mark.kind == "gap" else 0
    return replace(
        recording,
        job=replace(recording.job, taken_ns=time_ns, reason=""),
        ranks=[
            _rank_at(rank, latest.get(rank.rank), lost_later[rank.rank], time_ns) for rank in recording.ranks
        ],
        operations=operations[operations["issued_ns"] <= time_ns],
        progress=_progress_at(recording, operations, time_ns),
        changes=changes,
        marks=marks,
    )


def _operations_at(recording: Recording, time_ns: int) -> Table:
    """Undo the starts and ends that came later. Operations that were issued later are still in it."""
    final = recording.operations
    operations = final.copy()
    operations["started_ns"] = start_times(recording)
    # With no time for its end, an operation that completed counts as complete from its issue: the other
    # guess would invent a hang. One that failed or was aborted did wait, so it stays open.
    broke = np.isin(final["state"], (OpState.FAILED, OpState.ABORTED))
    reopened = (final["ended_ns"] > time_ns) | (broke & (final["ended_ns"] == 0))
    unstarted = operations["started_ns"] > time_ns
    operations["started_ns"][unstarted] = 0
    operations["ended_ns"][reopened] = operations["gpu_ns"][reopened] = 0
    changed = reopened | (unstarted & (final["state"] == OpState.STARTED))
    operations["state"][changed] = np.where(
        operations["started_ns"][changed] > 0, OpState.STARTED, OpState.SCHEDULED
    )
    return operations


def _progress_at(recording: Recording, operations: Table, time_ns: int) -> Table:
    """Count back from the final progress. What a ring has lost counts as done, which blames nobody."""
    progress = recording.progress.copy()
    row = _progress_rows(recording)
    counted = (row != NONE) & (operations["seq"] > 0)
    later = operations["issued_ns"] > time_ns
    complete = ~later & (operations["state"] == OpState.COMPLETED)
    undone = ~complete & (recording.operations["state"] == OpState.COMPLETED)
    for column, chosen in (("issued", later), ("completed", undone)):
        first = np.full(len(progress), _NEVER)
        np.minimum.at(first, row[counted & chosen], operations["seq"][counted & chosen])
        progress[column] = np.minimum(progress[column], first - 1)
    progress["completed"] = np.minimum(progress["completed"], progress["issued"])
    return progress


def _progress_rows(recording: Recording) -> Table:
    """For each operation, the row of the progress table that counts it, or NONE."""
    operations = recording.operations
    # One number for each rank, group and signature, so that Python sees each such triple only once.
    shape = (recording.world_size, len(recording.groups), len(recording.signatures))
    if not len(operations):
        return np.zeros(0, np.int64)
    keys = np.ravel_multi_index((operations["rank"], operations["group"], operations["signature"]), shape)
    unique, inverse = np.unique(keys, return_inverse=True)
    rows = {channel: row for row, channel in enumerate(recording.progress[list(_CHANNEL)].tolist())}
    found = []
    for rank, group, index in zip(*(part.tolist() for part in np.unravel_index(unique, shape)), strict=True):
        found.append(rows.get((rank, group, *recording.signatures[index].route(rank)), NONE))
    return np.array(found, np.int64)[inverse]


def _rank_at(rank: Rank, change: Change | None, lost_later: int, time_ns: int) -> Rank:
    past = replace(rank, lost=max(rank.lost - lost_later, 0), heartbeat_ns=min(rank.heartbeat_ns, time_ns))
    # A rank that was running may have been anywhere, so its last stack says nothing of the past.
    if 0 < rank.since_ns <= time_ns and rank.state is not RankState.RUNNING:
        return past
    change = change or Change(0, rank.rank, RankState.UNKNOWN)
    return replace(
        past,
        state=change.state,
        since_ns=change.time_ns,
        detail=change.detail,
        error_type=change.error_type,
        returncode=change.returncode,
        cell=change.cell,
        stack=() if change.state is RankState.RUNNING else change.stack,
        ended=change.state is RankState.DEAD,
        native_stack=(),
        locals={},
    )
