"""The layout of a ring file, which one rank writes and other processes read without its help.

    counters     8-byte words, each written in one store
    about        a slot: who the rank is
    status       a slot: what it is doing
    orders       a slot: what the monitor wants of it; the only part that others write
    records      `capacity` operations of RECORD_WORDS words, at id % capacity
    log          a ring of bytes with definitions and events, each a checksummed piece of JSON

A record names its group, signature and stack by the position of their definitions in the log.
"""

from __future__ import annotations

import json
import mmap
import struct
import zlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

MAGIC = int.from_bytes(b"nbfring1", "little")
SUFFIX = ".ring"
GIL_SUFFIX = ".gil"  # Beside the ring: the pipe on which the GIL checker reports.

# Counters, by word.
AT_MAGIC, AT_CAPACITY, AT_HEAD, AT_LOG_HEAD, AT_LOG_CLAIM, AT_HEARTBEAT, AT_WATCHDOG = range(7)
_AT_SLOT_VERSIONS = 8
COUNTERS_BYTES = 4096

# Words of a record. Those after CHECK change as the operation goes on; STATE is written last.
ID, GROUP, SIGNATURE, STACK, SEQ, BATCH, ISSUED, CHECK, STARTED, ENDED, GPU, STATE = range(12)
RECORD_WORDS = 12
RECORD = struct.Struct(f"{RECORD_WORDS}q")
FLAGS_SHIFT = 8  # The STATE word holds OpState in its low byte and OpFlag above it.
CHECK_SALT = 0x5A5A5A5A

LOG_BYTES = 1 << 21
MAX_ENTRY_BYTES = LOG_BYTES // 8
PIECE = struct.Struct("II")  # Length and CRC-32 of the JSON that follows.

ABOUT, STATUS, ORDERS = range(3)
SLOT_BYTES = 1 << 16
RECORDS_OFFSET = COUNTERS_BYTES + 3 * 2 * SLOT_BYTES


def file_size(capacity: int) -> int:
    return RECORDS_OFFSET + capacity * RECORD.size + LOG_BYTES


def encode(value: Any) -> bytes:
    body = json.dumps(value, separators=(",", ":")).encode()
    return PIECE.pack(len(body), zlib.crc32(body)) + body


class RingFile:
    """A mapped ring file."""

    def __init__(self, descriptor: int, capacity: int) -> None:
        self.capacity = capacity
        self.memory = mmap.mmap(descriptor, file_size(capacity))
        self.words = memoryview(self.memory).cast("q")
        self.log_offset = RECORDS_OFFSET + capacity * RECORD.size

    def records(self) -> NDArray[np.int64]:
        """A view, which must be gone before the file is closed."""
        words = np.frombuffer(self.memory, np.int64, self.capacity * RECORD_WORDS, RECORDS_OFFSET)
        return words.reshape(self.capacity, RECORD_WORDS)

    def slot_version(self, slot: int) -> int:
        return self.words[_AT_SLOT_VERSIONS + slot]

    def write_slot(self, slot: int, value: Any) -> None:
        """Fill the half that is not in use and then switch, so a kill at any point leaves one whole."""
        piece = encode(value)
        if len(piece) > SLOT_BYTES:
            raise OverflowError(f"{len(piece)} bytes do not fit a slot")
        version = self.slot_version(slot) + 1
        start = _slot_offset(slot, version)
        self.memory[start : start + len(piece)] = piece
        self.words[_AT_SLOT_VERSIONS + slot] = version

    def read_slot(self, slot: int) -> dict[str, Any] | None:
        """None when it is empty, or was rewritten twice during the read."""
        start = _slot_offset(slot, self.slot_version(slot))
        length, crc = PIECE.unpack_from(self.memory, start)
        body = self.memory[start + PIECE.size : start + min(PIECE.size + length, SLOT_BYTES)]
        return dict(json.loads(body)) if length and zlib.crc32(body) == crc else None

    def close(self) -> None:
        self.words.release()
        self.memory.close()


def _slot_offset(slot: int, version: int) -> int:
    return COUNTERS_BYTES + (2 * slot + version % 2) * SLOT_BYTES
