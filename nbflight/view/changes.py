"""Which operations a browser lacks, given the cursor that it was last sent."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterable

import numpy as np

from nbflight.diagnosis.findings import Diagnosis
from nbflight.protocol.states import OpState
from nbflight.recording.model import Recording, Table
from nbflight.view.messages import Position


class SentOperations:
    """The operations of one snapshot that a browser may hold: each rank's latest ``limit``."""

    def __init__(self, recording: Recording, limit: int) -> None:
        self._rows = recording.operations
        # NumPy's searchsorted would copy a whole column, and a poll's cost must not grow with history.
        self._ids = self._rows["id"]
        ranks = self._rows["rank"]
        bounds = [bisect_left(ranks, rank) for rank in range(recording.world_size + 1)]
        self._starts = bounds[:-1]
        self._ends = bounds[1:]
        self._limit = limit

    def changes(self, cursor: Position | None, diagnosis: Diagnosis) -> tuple[Table, Position]:
        """The rows that are new or have changed since ``cursor``, and the position after them."""
        following = list(cursor["next"]) if cursor else [0] * len(self._starts)
        watched = self._find(cursor["open"] if cursor else [])
        parts = [np.array([row for row, entry in watched if self._open_entry(row) != entry], np.int64)]
        if not cursor:
            # A finding's evidence can be older than the latest operations.
            evidence = self._find(pair for finding in diagnosis.findings for pair in finding.evidence)
            parts.append(np.array([row for row, _ in evidence], np.int64))
        for rank, (start, end) in enumerate(zip(self._starts, self._ends, strict=True)):
            if end > start and self._ids[end - 1] >= following[rank]:
                parts.append(np.arange(max(self._seek(rank, following[rank]), end - self._limit), end))
                following[rank] = int(self._ids[end - 1]) + 1
        sent = np.unique(np.concatenate(parts))
        known = np.union1d(sent, np.array([row for row, _ in watched], np.int64))
        still_open = known[self._rows["state"][known] <= OpState.STARTED].tolist()
        return self._rows[sent], {"next": following, "open": [self._open_entry(row) for row in still_open]}

    def _seek(self, rank: int, operation: int) -> int:
        return bisect_left(self._ids, operation, self._starts[rank], self._ends[rank])

    def _find(self, entries: Iterable[tuple[int, ...]]) -> list[tuple[int, tuple[int, ...]]]:
        """The row of each entry that is still recorded. An entry begins with a rank and an id."""
        rows = ((self._seek(entry[0], entry[1]), entry) for entry in entries)
        return [
            (row, entry) for row, entry in rows if row < self._ends[entry[0]] and self._ids[row] == entry[1]
        ]

    def _open_entry(self, row: int) -> tuple[int, int, int, int]:
        operation = self._rows[row]
        return int(operation["rank"]), int(operation["id"]), int(operation["state"]), int(operation["flags"])
