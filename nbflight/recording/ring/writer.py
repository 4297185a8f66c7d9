"""The rank's side of a ring file."""

from __future__ import annotations

import os
import struct
import threading
from collections.abc import Hashable
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from nbflight.protocol.messages import About, LogEntry
from nbflight.protocol.states import OpState
from nbflight.recording.ring import layout
from nbflight.recording.ring.layout import AT_HEAD, FLAGS_SHIFT, RECORD, RECORDS_OFFSET, STATE_BITS, SUM_MASK

_pack = RECORD.pack_into
_RECORD_BYTES = RECORD.size
_pack_changing = struct.Struct("4q").pack_into
_CHANGING_OFFSET = 8 * layout.STARTED
# The STATE word of a new record with these flags, but for its id. A look-up costs less than the sum.
_SCHEDULED = [(flags << STATE_BITS | flags) << FLAGS_SHIFT for flags in range(256)]


class RingWriter(layout.RingFile):
    """Callers hold ``lock`` around ``define``, ``append`` and ``update``; the others take it themselves."""

    __slots__ = ("head",)  # For the compiled tap.

    def __init__(self, path: Path, capacity: int, about: About) -> None:
        unfinished = path.with_suffix(".new")
        descriptor = os.open(unfinished, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            # Claim every block now: on a full disk, a store to an unbacked page is a SIGBUS.
            os.posix_fallocate(descriptor, 0, layout.file_size(capacity))
            super().__init__(descriptor, capacity)
            self.words[layout.AT_MAGIC] = layout.MAGIC
            self.words[layout.AT_CAPACITY] = capacity
            self.write_slot(layout.ABOUT, about)
            unfinished.rename(path)
        finally:
            os.close(descriptor)
            unfinished.unlink(missing_ok=True)
        self.path = path
        self.lock = threading.RLock()
        self.head = 0
        # Positions of definitions, under keys of the caller's choice. It is emptied whenever the log
        # has moved on by a quarter, so it is bounded and never names what is about to be overwritten.
        self.defined: dict[Hashable, Any] = {}
        self._log_head = 0

    def define(self, key: Hashable, entry: LogEntry) -> int:
        position = self.defined[key] = self.log(entry)
        return position

    def log(self, entry: LogEntry) -> int:
        body = layout.encode(entry)
        size = layout.PIECE.size + len(body)
        if size > layout.MAX_ENTRY_BYTES:
            raise OverflowError(f"{size} bytes do not fit a log entry")
        quarter = layout.LOG_BYTES // 4
        with self.lock:
            position = self._log_head
            if (position + size) // quarter != position // quarter:
                # No entry straddles a quarter, so a reader that fell behind finds a start at each.
                # A zero length tells one that kept up to skip there.
                self._put(position, bytes(min(layout.PIECE.size, -position % quarter)))
                position += -position % quarter
                self.defined.clear()
            self._put(position, layout.to_piece(body, position))
            self._log_head = self.words[layout.AT_LOG_HEAD] = position + size
        return position

    def _put(self, position: int, data: bytes) -> None:
        self.words[layout.AT_LOG_CLAIM] = position + len(data)
        start = self.log_offset + position % layout.LOG_BYTES
        self.memory[start : start + len(data)] = data

    def append(
        self, group: int, signature: int, stack: int, seq: int, batch: int, now: int, flags: int
    ) -> int:
        """Write a scheduled operation and return its id. It counts only once the head has moved."""
        id_ = self.head
        check = id_ + group + signature + stack + seq + batch + now
        offset = RECORDS_OFFSET + id_ % self.capacity * _RECORD_BYTES
        state = _SCHEDULED[flags] + (id_ << STATE_BITS)
        _pack(self.memory, offset, id_, group, signature, stack, seq, batch, now, check, 0, 0, 0, state)
        self.head = self.words[AT_HEAD] = id_ + 1
        return id_

    def update(self, id_: int, state: int, flags: int, started: int, ended: int = 0, gpu: int = 0) -> None:
        offset = RECORDS_OFFSET + id_ % self.capacity * _RECORD_BYTES
        state |= flags << FLAGS_SHIFT
        state |= ((id_ + state + gpu + started + ended) & SUM_MASK) << STATE_BITS
        if self.words[offset >> 3] == id_:
            _pack_changing(self.memory, offset + _CHANGING_OFFSET, started, ended, gpu, state)

    def complete(self, rows: list[tuple[int, int, int, int]]) -> None:
        """Each row is an id, its flags, when it started and its time on the GPU."""
        columns = np.fromiter(chain.from_iterable(rows), np.int64, 4 * len(rows)).reshape(-1, 4)
        ids, flags, started, gpu = columns.T
        ended = started + gpu
        state = flags << FLAGS_SHIFT | int(OpState.COMPLETED)
        state |= ((ids + state + gpu + started + ended) & SUM_MASK) << STATE_BITS
        changing = np.array([started, ended, gpu, state]).T
        table = self.records()
        places = ids % self.capacity
        with self.lock:
            held = table[places, layout.ID] == ids
            table[places[held], layout.STARTED :] = changing[held]
