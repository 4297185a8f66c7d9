"""The rank's side of a ring file."""

from __future__ import annotations

import os
import threading
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from nbflight.recording import ring
from nbflight.recording.ring import AT_HEAD, CHECK_SALT, FLAGS_SHIFT, RECORD, RECORD_WORDS, RECORDS_OFFSET
from nbflight.recording.states import OpState

_pack, _RECORD_BYTES = RECORD.pack_into, RECORD.size
_FIRST_WORD = RECORDS_OFFSET // 8


class RingWriter(ring.RingFile):
    """Callers hold ``lock`` around ``define`` and ``append``; the other methods take it themselves."""

    def __init__(self, path: Path, capacity: int, about: dict[str, Any]) -> None:
        unfinished = path.with_suffix(".new")
        descriptor = os.open(unfinished, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            # Claim every block now: on a full disk, a store to an unbacked page is a SIGBUS.
            os.posix_fallocate(descriptor, 0, ring.file_size(capacity))
            super().__init__(descriptor, capacity)
            self.words[ring.AT_MAGIC] = ring.MAGIC
            self.words[ring.AT_CAPACITY] = capacity
            self.write_slot(ring.ABOUT, about)
            unfinished.rename(path)
        finally:
            os.close(descriptor)
            unfinished.unlink(missing_ok=True)
        self.path = path
        self.lock = threading.RLock()
        self.head = 0
        # Positions of definitions, under keys of the caller's choice. It is emptied whenever the log
        # has moved on by a quarter, so it is bounded and never names what is about to be overwritten.
        self.defined: dict[Any, Any] = {}
        self._log_head = 0

    def define(self, key: Any, entry: dict[str, Any]) -> int:
        position = self.defined[key] = self.log(entry)
        return position

    def log(self, entry: dict[str, Any]) -> int:
        piece = ring.encode(entry)
        if len(piece) > ring.MAX_ENTRY_BYTES:
            raise OverflowError(f"{len(piece)} bytes do not fit a log entry")
        quarter = ring.LOG_BYTES // 4
        with self.lock:
            position = self._log_head
            if (position + len(piece)) // quarter != position // quarter:
                # No entry straddles a quarter, so a reader that fell behind finds a start at each.
                # A zero length tells one that kept up to skip there.
                self._put(position, bytes(min(ring.PIECE.size, -position % quarter)))
                position += -position % quarter
                self.defined.clear()
            self._put(position, piece)
            self._log_head = self.words[ring.AT_LOG_HEAD] = position + len(piece)
        return position

    def _put(self, position: int, data: bytes) -> None:
        self.words[ring.AT_LOG_CLAIM] = position + len(data)
        start = self.log_offset + position % ring.LOG_BYTES
        self.memory[start : start + len(data)] = data

    def append(
        self, group: int, signature: int, stack: int, seq: int, batch: int, now: int, flags: int
    ) -> int:
        """Write a scheduled operation and return its id. It counts only once the head has moved."""
        id_ = self.head
        check = (id_ + group + signature + stack + seq + batch + now) ^ CHECK_SALT
        offset = RECORDS_OFFSET + id_ % self.capacity * _RECORD_BYTES
        state = flags << FLAGS_SHIFT
        _pack(self.memory, offset, id_, group, signature, stack, seq, batch, now, check, 0, 0, 0, state)
        self.head = self.words[AT_HEAD] = id_ + 1
        return id_

    def update(self, id_: int, state: int, flags: int, started: int, ended: int = 0, gpu: int = 0) -> None:
        words = self.words
        at = _FIRST_WORD + id_ % self.capacity * RECORD_WORDS
        with self.lock:
            if words[at] == id_:
                words[at + ring.STARTED] = started
                words[at + ring.ENDED] = ended
                words[at + ring.GPU] = gpu
                words[at + ring.STATE] = state | flags << FLAGS_SHIFT

    def complete(self, rows: list[tuple[int, int, int, int]]) -> None:
        """Each row is an id, its flags, when it started and its time on the GPU."""
        table = self.records()
        columns = np.fromiter(chain.from_iterable(rows), np.int64, 4 * len(rows)).reshape(-1, 4)
        with self.lock:
            ids, flags, started, gpu = columns[
                table[columns[:, 0] % self.capacity, ring.ID] == columns[:, 0]
            ].T
            places = ids % self.capacity
            table[places, ring.STARTED], table[places, ring.GPU] = started, gpu
            table[places, ring.ENDED] = started + gpu
            table[places, ring.STATE] = flags << FLAGS_SHIFT | OpState.COMPLETED
