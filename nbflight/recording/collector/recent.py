"""The latest operations of every rank, in memory that does not grow."""

from __future__ import annotations

import numpy as np

from nbflight.protocol.states import OpState
from nbflight.recording.model import OPERATION, Table

_ID_BITS = 42
_CHANGING = ("state", "flags", "started_ns", "ended_ns", "gpu_ns")
_BYTES = np.dtype((np.void, OPERATION.itemsize))  # NumPy copies these many times faster than fields.
_MAX_PINNED = 16_384


def _keys(ranks: Table, ids: Table) -> Table:
    """One number for each operation, which sorts by rank and then id."""
    keys: Table = ranks.astype(np.int64) << _ID_BITS | ids
    return keys


class RecentOperations:
    """Holds the last ``size`` operations of each rank, and older ones that are open or pinned."""

    def __init__(self, world_size: int, size: int) -> None:
        self.size = size
        self.next_id = np.zeros(world_size, np.int64)
        self._rows = np.zeros(world_size * size, OPERATION)  # Pages cost memory only once they are written.
        self._open: Table = np.zeros(0, OPERATION)
        self._pinned: Table = np.zeros(0, OPERATION)

    @property
    def open(self) -> Table:
        return self._open

    def _places(self, ranks: Table, ids: Table) -> Table:
        places: Table = ranks.astype(np.int64) * self.size + ids % self.size
        return places

    def append(self, rows: Table) -> None:
        """Add operations that come after all that their ranks have here."""
        np.maximum.at(self.next_id, rows["rank"], rows["id"] + 1)
        fitting = _select(rows, rows["id"] >= self.next_id[rows["rank"]] - self.size)
        self._rows.view(_BYTES)[self._places(fitting["rank"], fitting["id"])] = fitting.view(_BYTES)
        self._open = _joined(self._open, _select(rows, rows["state"] <= OpState.STARTED))

    def update(self, rows: Table) -> Table:
        """Take the new states of open operations, and return those operations in full."""
        updated = _overwrite(self._open, rows)
        _overwrite(self._pinned, rows)
        places = self._places(updated["rank"], updated["id"])
        held = self._rows["id"][places] == updated["id"]
        self._rows.view(_BYTES)[places[held]] = updated.view(_BYTES)[held]
        self._open = _select(self._open, self._open["state"] <= OpState.STARTED)
        return updated

    def abandon(self, rank: int, before: int) -> None:
        """Nothing will tell how the rank's open operations with lower ids ended."""
        rows = _select(self._open, (self._open["rank"] == rank) & (self._open["id"] < before))
        rows["state"] = OpState.LOST
        self.update(rows)

    def pin(self, rows: Table) -> None:
        if len(self._pinned) < _MAX_PINNED:
            self._pinned = _joined(self._pinned, rows)

    def unpin(self) -> None:
        self._pinned = self._pinned[:0]

    def tail(self, length: int | None = None) -> Table:
        """A copy of each rank's last operations, reaching back to its oldest open one, by rank and id."""
        first = self.next_id - (length or self.size)
        np.minimum.at(first, self._open["rank"], self._open["id"])
        first = np.maximum(first, np.maximum(self.next_id - self.size, 0))
        counts = self.next_id - first
        ranks = np.repeat(np.arange(len(counts)), counts)
        ids = np.arange(counts.sum()) + np.repeat(first - (np.cumsum(counts) - counts), counts)
        rows = self._rows.view(_BYTES)[self._places(ranks, ids)].view(OPERATION)
        if not (held := (rows["id"] == ids) & (rows["issued_ns"] != 0)).all():
            rows = _select(rows, held)
        older = [_select(kept, kept["id"] < first[kept["rank"]]) for kept in (self._open, self._pinned)]
        return _joined(rows, *older) if any(map(len, older)) else rows

    def renumber(self, column: str, new_numbers: Table) -> None:
        by_rank = self._rows.reshape(-1, self.size)
        written = [by_rank[rank, :count] for rank, count in enumerate(self.next_id.tolist()) if count]
        for rows in (*written, self._open, self._pinned):
            rows[column] = new_numbers[rows[column]]


def _select(rows: Table, which: Table) -> Table:
    selected: Table = rows.view(_BYTES)[which].view(OPERATION)
    return selected


def _joined(*tables: Table) -> Table:
    """Sorted, with each operation once."""
    rows = np.concatenate([table.view(_BYTES) for table in tables]).view(OPERATION)
    return _select(rows, np.unique(_keys(rows["rank"], rows["id"]), return_index=True)[1])


def _overwrite(table: Table, rows: Table) -> Table:
    if not len(table):
        return table
    keys, wanted = _keys(table["rank"], table["id"]), _keys(rows["rank"], rows["id"])
    places = np.minimum(np.searchsorted(keys, wanted), len(keys) - 1)
    found = keys[places] == wanted
    for column in _CHANGING:
        table[column][places[found]] = rows[column][found]
    return _select(table, places[found])
