"""The layout of a ring file, which one rank writes and other processes read without its help.

    counters     8-byte words, each written in one store
    about        a slot: who the rank is
    status       a slot: what it is doing
    orders       a slot: what the monitor wants of it
    question     a slot: what the monitor asks of it; others write only this and the orders
    snapshot     a slot: its variables and the branches that it has taken
    answer       a slot: its answer to `inspect`
    values       a slot: the latest fingerprints of its batches, gradients and weights
    records      `capacity` operations of RECORD_WORDS words, at id % capacity
    log          a ring of bytes with definitions and events, each a checksummed piece of JSON

A record names its group, signature and stack by the position of their definitions in the log.

A reader on another CPU, as on ARM, can see stores in another order than they were made. So every part has
a checksum, and each checksum covers the id, position or version: what an earlier lap left does not pass.
"""

from __future__ import annotations

import json
import mmap
import struct
import zlib
from collections.abc import Mapping
from typing import cast

import numpy as np
from numpy.typing import NDArray

from nbflight.protocol.inspection import Answer
from nbflight.protocol.messages import (
    About,
    Orders,
    Question,
    RankStatus,
    Snapshot,
    ValueWindow,
    blank_about,
    blank_status,
)

MAGIC = int.from_bytes(b"nbfring2", "little")
SUFFIX = ".ring"
GIL_SUFFIX = ".gil"  # Beside the ring: the pipe on which the GIL checker reports.

# Counters, by word.
AT_MAGIC, AT_CAPACITY, AT_HEAD, AT_LOG_HEAD, AT_LOG_CLAIM, AT_HEARTBEAT, AT_WATCHDOG = range(7)
_AT_SLOT_VERSIONS = 8
COUNTERS_BYTES = 4096

# Words of a record. CHECK is the sum of those before it. Those after it change as the operation goes on.
ID, GROUP, SIGNATURE, STACK, SEQ, BATCH, ISSUED, CHECK, STARTED, ENDED, GPU, STATE = range(12)
RECORD_WORDS = 12
RECORD = struct.Struct(f"{RECORD_WORDS}q")
FLAGS_SHIFT = 8  # The STATE word holds OpState in its low byte and OpFlag above it.
# In the file, the rest of the STATE word is the sum of the id and of the four words that change.
STATE_BITS = 16
STATE_MASK = (1 << STATE_BITS) - 1
SUM_MASK = (1 << 63 - STATE_BITS) - 1

LOG_BYTES = 1 << 21
MAX_ENTRY_BYTES = LOG_BYTES // 8
PIECE = struct.Struct("II")  # Length and CRC-32 of the JSON that follows.
READS = 3  # How often one poll reads something that fails its checksum.

ABOUT, STATUS, ORDERS, QUESTION, SNAPSHOT, ANSWER, VALUES = _SLOTS = range(7)
SLOT_BYTES = 1 << 16
RECORDS_OFFSET = COUNTERS_BYTES + len(_SLOTS) * 2 * SLOT_BYTES


def file_size(capacity: int) -> int:
    return RECORDS_OFFSET + capacity * RECORD.size + LOG_BYTES


def encode(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def room_beside(value: object) -> int:
    """How many bytes of a slot this would leave. Negative if it does not fit."""
    return SLOT_BYTES - PIECE.size - len(encode(value))


def checksum(body: bytes, place: int) -> int:
    """``place`` is the position in the log, or the version of the slot."""
    return zlib.crc32(body, place & 0xFFFFFFFF)


def to_piece(body: bytes, place: int) -> bytes:
    return PIECE.pack(len(body), checksum(body, place)) + body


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

    def write_slot(self, slot: int, value: Mapping[str, object]) -> None:
        """Fill the half that is not in use and then switch, so a kill at any point leaves one intact."""
        version = self.slot_version(slot) + 1
        piece = to_piece(encode(value), version)
        if len(piece) > SLOT_BYTES:
            raise OverflowError(f"{len(piece)} bytes do not fit a slot")
        start = _slot_offset(slot, version)
        self.memory[start : start + len(piece)] = piece
        self.words[_AT_SLOT_VERSIONS + slot] = version

    def read_slot(self, slot: int) -> dict[str, object] | None:
        """None when it is empty, or no read of it passed its checksum."""
        for _ in range(READS if self.slot_version(slot) else 0):
            version = self.slot_version(slot)
            if body := self.read_piece(_slot_offset(slot, version), SLOT_BYTES, version):
                return dict(json.loads(body))
        return None

    def read_about(self) -> About | None:
        fields = self.read_slot(ABOUT)
        return None if fields is None else cast(About, {**blank_about(-1, 0), **fields})

    def read_status(self) -> RankStatus | None:
        fields = self.read_slot(STATUS)
        return None if fields is None else cast(RankStatus, {**blank_status(), **fields})

    def read_orders(self) -> Orders | None:
        return cast("Orders | None", self.read_slot(ORDERS))

    def read_question(self) -> Question | None:
        return cast("Question | None", self.read_slot(QUESTION))

    def read_snapshot(self) -> Snapshot | None:
        return cast("Snapshot | None", self.read_slot(SNAPSHOT))

    def read_answer(self) -> Answer | None:
        return cast("Answer | None", self.read_slot(ANSWER))

    def read_values(self) -> ValueWindow | None:
        return cast("ValueWindow | None", self.read_slot(VALUES))

    def read_piece(self, start: int, room: int, place: int) -> bytes:
        """The JSON at that offset, or nothing if it fails its checksum."""
        length, crc = PIECE.unpack_from(self.memory, start)
        body = self.memory[start + PIECE.size : start + min(PIECE.size + length, room)]
        return body if checksum(body, place) == crc else b""

    def close(self) -> None:
        self.words.release()
        self.memory.close()


def _slot_offset(slot: int, version: int) -> int:
    return COUNTERS_BYTES + (2 * slot + version % 2) * SLOT_BYTES
