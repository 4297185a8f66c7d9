"""The monitor's side of a ring file. Reading never waits for the rank."""

from __future__ import annotations

import json
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import numpy as np

from nbflight.protocol.inspection import Answer
from nbflight.protocol.messages import About, LogEntry, RankStatus, Snapshot, ValueWindow
from nbflight.protocol.states import OpState
from nbflight.recording.model import Table
from nbflight.recording.ring import layout

_Slot = TypeVar("_Slot")


@dataclass
class RingUpdate:
    """What changed in a ring since it was last read."""

    about: About | None  # None when unchanged, as for status.
    status: RankStatus | None
    entries: list[tuple[int, LogEntry]]  # New in the log, with their positions.
    records: Table  # New or changed, by id: one row of ring.RECORD_WORDS integers each, with no sum in STATE.
    lost: int  # Operations overwritten before they were read.
    heartbeat_ns: int
    watchdog_ns: int
    snapshot: Snapshot | None = None
    answer: Answer | None = None
    values: ValueWindow | None = None


class RingReader(layout.RingFile):
    def __init__(self, path: Path) -> None:
        with path.open("r+b") as file:
            header = np.frombuffer(file.read(16).ljust(16, b"\0"), "<i8")
            magic = int(header[layout.AT_MAGIC])
            capacity = int(header[layout.AT_CAPACITY])
            if (
                magic != layout.MAGIC
                or capacity < 2
                or os.fstat(file.fileno()).st_size != layout.file_size(capacity)
            ):
                raise ValueError(f"{path.name} is not a complete ring file of this version of nbflight")
            super().__init__(file.fileno(), capacity)
        self.path = path
        self._versions: dict[int, int] = {}
        self._next_id = 0
        self._log_position = 0
        # The new record that failed its checksum in the last poll, or -1. None before the first poll,
        # which holds nothing back, because it may be the only one.
        self._doubted_id: int | None = None
        self._open: Table = np.zeros((0, layout.RECORD_WORDS), np.int64)

    def poll(self) -> RingUpdate:
        # In this order: a rank that reads as idle has had all its operations read, and each
        # operation read has had its definitions written.
        about = self._if_changed(layout.ABOUT, self.read_about)
        status = self._if_changed(layout.STATUS, self.read_status)
        snapshot = self._if_changed(layout.SNAPSHOT, self.read_snapshot)
        answer = self._if_changed(layout.ANSWER, self.read_answer)
        values = self._if_changed(layout.VALUES, self.read_values)
        records, lost = self._read_records()
        if self._doubted_id == self._next_id:
            status = None
            self._versions[layout.STATUS] = 0
        beats = self.words[layout.AT_HEARTBEAT], self.words[layout.AT_WATCHDOG]
        return RingUpdate(about, status, self._read_log(), records, lost, *beats, snapshot, answer, values)

    def _if_changed(self, slot: int, read: Callable[[], _Slot | None]) -> _Slot | None:
        version = self.slot_version(slot)
        value = read() if version != self._versions.get(slot, 0) else None
        if value is not None:
            self._versions[slot] = version
        return value

    def _read_records(self) -> tuple[Table, int]:
        head = self.words[layout.AT_HEAD]
        known = self._open
        doubted_id, self._doubted_id = self._doubted_id, -1
        if head <= self._next_id and not len(known):
            return known, 0
        ids = np.concatenate([known[:, layout.ID], np.arange(max(self._next_id, head - self.capacity), head)])
        rows, issued, current, overrun = self._read_checked(ids)
        is_new = ids >= self._next_id

        # An operation whose changing words cannot be trusted stays open, so the next poll reads it again.
        rows[~current, layout.STARTED :] = 0
        old = rows[: len(known)]
        unread = ~(issued & current)[: len(known)]
        old[unread] = known[unread]
        old[(overrun & ~issued)[: len(known)], layout.STATE] = OpState.LOST
        changed = old[old[:, layout.STATE] != known[:, layout.STATE]]

        doubted = ids[is_new & ~issued & ~overrun]
        if len(doubted) and doubted_id not in (None, doubted[0]):
            head = self._doubted_id = int(doubted[0])  # It gets one more poll, and records come in order.
        new = rows[is_new & issued & (ids < head)]
        lost = max(head - self._next_id - len(new), 0)
        held = np.concatenate([old, new])
        self._open = held[held[:, layout.STATE] & 0xFF <= OpState.STARTED]
        self._next_id = max(head, self._next_id)
        return np.concatenate([changed, new]), lost

    def _read_checked(self, ids: Table) -> tuple[Table, Table, Table, Table]:
        """The records, and three masks: the fixed words pass, the changing words pass, it is overrun."""
        rows, issued, current = self._read_once(ids)
        overrun = ids <= self.words[layout.AT_HEAD] - self.capacity
        for _ in range(layout.READS - 1):
            again = np.flatnonzero(np.where(issued, ~current, ~overrun))
            if not len(again):
                break
            rows[again], issued[again], current[again] = self._read_once(ids[again])
            overrun = ids <= self.words[layout.AT_HEAD] - self.capacity
        return rows, issued, current, overrun

    def _read_once(self, ids: Table) -> tuple[Table, Table, Table]:
        rows = self.records()[ids % self.capacity]
        check = rows[:, layout.CHECK]
        issued = (rows[:, : layout.CHECK].sum(axis=1) == check) & (check != 0)  # Zeros were never written.
        sums = rows[:, layout.STATE] >> layout.STATE_BITS
        rows[:, layout.STATE] &= layout.STATE_MASK
        current = (ids + rows[:, layout.STARTED :].sum(axis=1)) & layout.SUM_MASK == sums
        return rows, issued & (rows[:, layout.ID] == ids), current

    def _read_log(self) -> list[tuple[int, LogEntry]]:
        head = self.words[layout.AT_LOG_HEAD]
        quarter = layout.LOG_BYTES // 4
        position = self._log_position
        entries = []
        while position < head:
            oldest = self.words[layout.AT_LOG_CLAIM] - layout.LOG_BYTES
            if position < oldest:
                position = oldest + -oldest % quarter
                continue
            room = quarter - position % quarter
            if body := self._entry_at(position, room):
                entries.append((position, json.loads(body)))
                position += layout.PIECE.size + len(body)
            elif position + room < head:
                position += room
            else:
                break  # The writer has not left this quarter, so an entry is here. The next poll tries again.
        self._log_position = position
        return entries

    def _entry_at(self, position: int, room: int) -> bytes:
        for _ in range(layout.READS if room > layout.PIECE.size else 0):
            if body := self.read_piece(self.log_offset + position % layout.LOG_BYTES, room, position):
                return body
        return b""
