"""A recording as it would have been, had it been taken earlier."""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from nbflight.protocol.states import OpState, RankState
from nbflight.recording import values
from nbflight.recording.measures import start_times
from nbflight.recording.model import NONE, Change, Rank, Recording, Table

_NEVER = np.iinfo(np.int64).max
_CHANNEL = ("rank", "group", "sender", "receiver", "tag")


def time_span(recording: Recording) -> tuple[int, int]:
    """The first and the last moment that the recording knows of; (0, 0) if it holds no time."""
    events = [event.time_ns for events in (recording.changes, recording.marks) for event in events]
    columns = [recording.operations[name] for name in ("issued_ns", "started_ns", "ended_ns")]
    columns.append(np.array([*events, recording.job.taken_ns], np.int64))
    last = max(int(times.max(initial=0)) for times in columns)
    return min(int(times.min(initial=last, where=times > 0)) for times in columns), last


def rewind(recording: Recording, time_ns: int) -> Recording:
    return Rewinder(recording).at(time_ns)


class Rewinder:
    """Keeps what it works out about one recording, since a scrubber asks for many times."""

    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._last_ns = time_span(recording)[1]
        operations = recording.operations
        self._issued = np.ascontiguousarray(operations["issued_ns"])
        self._seq = np.ascontiguousarray(operations["seq"])
        self._has_completed = operations["state"] == OpState.COMPLETED
        # With no time for its end, an operation that completed counts as complete from its issue: the other
        # guess would invent a hang. One that failed or was aborted did wait, so it stays open.
        ended = operations["ended_ns"]
        waits_on = ~self._has_completed & (operations["state"] != OpState.LOST) & (ended == 0)
        self._open_until = np.where(waits_on, _NEVER, ended)
        self._rank_starts = np.searchsorted(operations["rank"].copy(), np.arange(recording.world_size + 1))
        self._progress_row = np.where(self._seq > 0, _progress_rows(recording), NONE)

    def at(self, time_ns: int, tail: int | None = None, pinned: Sequence[tuple[int, int]] = ()) -> Recording:
        """What was known at ``time_ns``. The tables of groups, signatures and stacks keep their indices.

        With ``tail``, it holds only so many operations of each rank, the open ones, and those ``pinned``
        by rank and id.
        """
        recording = self._recording
        if time_ns >= self._last_ns:
            return recording
        time_ns = max(time_ns, 1)  # A recording taken at 0 would be presumed to show a hang.
        changes = [change for change in recording.changes if change.time_ns <= time_ns]
        marks = [mark for mark in recording.marks if mark.time_ns <= time_ns]
        latest = {change.rank: change for change in changes}
        lost_later: Counter[int] = Counter()
        for mark in recording.marks[len(marks) :]:
            lost_later[mark.rank] += mark.number if mark.kind == "gap" else 0
        is_issued = self._issued <= time_ns
        is_open = self._open_until > time_ns
        kept = is_issued if tail is None else is_issued & (is_open | self._latest(is_issued, tail, pinned))
        return replace(
            recording,
            job=replace(recording.job, taken_ns=time_ns, reason=""),
            ranks=[_rank_at(it, latest.get(it.rank), lost_later[it.rank], time_ns) for it in recording.ranks],
            operations=self._operations_at(np.flatnonzero(kept), time_ns),
            progress=self._progress_at(is_issued, is_open),
            changes=changes,
            marks=marks,
        )

    def _latest(self, is_issued: Table, tail: int, pinned: Sequence[tuple[int, int]]) -> Table:
        chosen = np.zeros(len(is_issued), bool)
        starts = self._rank_starts.tolist()
        for start, end in pairwise(starts):
            last = start + int(np.count_nonzero(is_issued[start:end]))
            chosen[max(start, last - tail) : end] = True
        ids = self._recording.operations["id"]
        for rank, id_ in pinned:
            chosen[bisect_left(ids, id_, starts[rank], starts[rank + 1]) :][:1] = True
        return chosen

    def _operations_at(self, rows: Table, time_ns: int) -> Table:
        """Undo the starts and ends that came later."""
        operations = self._recording.operations[rows]
        operations["started_ns"] = start_times(replace(self._recording, operations=operations))
        reopened = (self._open_until[rows] > time_ns) & (operations["state"] > OpState.STARTED)
        unstarted = operations["started_ns"] > time_ns
        changed = reopened | (unstarted & (operations["state"] == OpState.STARTED))
        operations["started_ns"][unstarted] = 0
        operations["ended_ns"][reopened] = operations["gpu_ns"][reopened] = 0
        operations["state"][changed] = np.where(
            operations["started_ns"][changed] > 0, OpState.STARTED, OpState.SCHEDULED
        )
        return operations

    def _progress_at(self, is_issued: Table, is_open: Table) -> Table:
        """Count back from the final progress. What a ring has lost counts as done, which blames nobody."""
        progress = self._recording.progress.copy()
        undone = self._has_completed & (is_open | ~is_issued)
        for column, chosen in (("issued", ~is_issued), ("completed", undone)):
            first = np.full(len(progress) + 1, _NEVER)  # The spare place is for the row NONE.
            np.minimum.at(first, self._progress_row[chosen], self._seq[chosen])
            progress[column] = np.minimum(progress[column], first[:-1] - 1)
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
    past.moved_ns = min(rank.moved_ns, time_ns) if rank.moving_since_ns <= time_ns else 0
    past.values = rank.values and values.until(rank.values, time_ns)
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
        scopes=(),
        worker_stack=(),
    )
