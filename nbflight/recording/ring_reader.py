"""The monitor's side of a ring file. Reading never waits for the rank."""

from __future__ import annotations

import json
import os
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from nbflight.recording import ring
from nbflight.recording.model import Table
from nbflight.recording.states import OpState


@dataclass
class RingUpdate:
    """What changed in a ring since it was last read. docs/architecture.md describes the dictionaries."""

    about: dict[str, Any] | None  # None when unchanged, as for status.
    status: dict[str, Any] | None
    entries: list[tuple[int, dict[str, Any]]]  # New in the log, with their positions.
    records: Table  # New or changed, by id: one row of ring.RECORD_WORDS integers each.
    lost: int  # Operations overwritten before they were read.
    heartbeat_ns: int
    watchdog_ns: int


class RingReader(ring.RingFile):
    def __init__(self, path: Path) -> None:
        with path.open("r+b") as file:
            header = np.frombuffer(file.read(16).ljust(16, b"\0"), "<i8")
            magic, capacity = int(header[ring.AT_MAGIC]), int(header[ring.AT_CAPACITY])
            if (
                magic != ring.MAGIC
                or capacity < 2
                or os.fstat(file.fileno()).st_size != ring.file_size(capacity)
            ):
                raise ValueError(f"{path.name} is not a whole ring file of this version of nbflight")
            super().__init__(file.fileno(), capacity)
        self.path = path
        self._versions = {ring.ABOUT: 0, ring.STATUS: 0}
        self._next_id = 0
        self._log_position = 0
        self._open: Table = np.zeros((0, ring.RECORD_WORDS), np.int64)

    def poll(self) -> RingUpdate:
        # In this order: a rank that reads as idle has had all its operations read, and each
        # operation read has had its definitions written.
        about, status = self._changed_slot(ring.ABOUT), self._changed_slot(ring.STATUS)
        records, lost = self._read_records()
        beats = self.words[ring.AT_HEARTBEAT], self.words[ring.AT_WATCHDOG]
        return RingUpdate(about, status, self._read_log(), records, lost, *beats)

    def _changed_slot(self, slot: int) -> dict[str, Any] | None:
        version = self.slot_version(slot)
        value = self.read_slot(slot) if version != self._versions[slot] else None
        if value is not None:
            self._versions[slot] = version
        return value

    def _read_records(self) -> tuple[Table, int]:
        head, known = self.words[ring.AT_HEAD], self._open
        if head <= self._next_id and not len(known):
            return known, 0
        ids = np.concatenate([known[:, ring.ID], np.arange(max(self._next_id, head - self.capacity), head)])
        table = self.records()
        places = ids % self.capacity
        # The state is written last and read first, so the times that go with it are there.
        states = table[places, ring.STATE]
        rows = table[places]
        rows[:, ring.STATE] = states
        whole = (rows[:, ring.ID] == ids) & (table[places, ring.ID] == ids)
        whole &= rows[:, : ring.CHECK].sum(axis=1) ^ ring.CHECK_SALT == rows[:, ring.CHECK]

        old, overrun = rows[: len(known)], ~whole[: len(known)]
        old[overrun] = known[overrun]
        old[overrun, ring.STATE] = OpState.LOST
        changed = old[old[:, ring.STATE] != known[:, ring.STATE]]
        new = rows[len(known) :][whole[len(known) :]]
        lost = max(head - self._next_id - len(new), 0)
        current = np.concatenate([old, new])
        self._open = current[current[:, ring.STATE] & 0xFF <= OpState.STARTED]
        self._next_id = max(head, self._next_id)
        return np.concatenate([changed, new]), lost

    def _read_log(self) -> list[tuple[int, dict[str, Any]]]:
        head, quarter = self.words[ring.AT_LOG_HEAD], ring.LOG_BYTES // 4
        position, entries = self._log_position, []
        while position < head:
            oldest = self.words[ring.AT_LOG_CLAIM] - ring.LOG_BYTES
            if position < oldest:
                position = oldest + -oldest % quarter
                continue
            body = self._piece_at(position, quarter - position % quarter)
            if body is None or position < self.words[ring.AT_LOG_CLAIM] - ring.LOG_BYTES:
                position += quarter - position % quarter
                continue
            entries.append((position, json.loads(body)))
            position += ring.PIECE.size + len(body)
        self._log_position = position
        return entries

    def _piece_at(self, position: int, room: int) -> bytes | None:
        if room <= ring.PIECE.size:
            return None
        start = self.log_offset + position % ring.LOG_BYTES
        length, crc = ring.PIECE.unpack_from(self.memory, start)
        body = self.memory[start + ring.PIECE.size : start + min(ring.PIECE.size + length, room)]
        return body if length and zlib.crc32(body) == crc else None
