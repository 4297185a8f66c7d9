"""The file through which a notebook and its ranks agree on the training step after which they stop.

Each rank writes its progress and then reads the order. The notebook marks the order as being decided,
and then reads the progress. So a rank has either been counted, or sees the mark and waits for the order.
"""

from __future__ import annotations

import os
import struct
from pathlib import Path
from typing import NamedTuple

NO_ORDER, DECIDING, ORDERED = range(3)


class StopOrder(NamedTuple):
    """A rank stops at the end of the loop iteration in which it reaches either count."""

    state: int = NO_ORDER
    number: int = 0  # A cell that catches the interrupt can be given another.
    steps: int = 0
    passes: int = 0


class TrainingProgress(NamedTuple):
    """How far a rank has come in the running cell."""

    steps: int = 0  # Optimizer steps that followed an operation. Others may be this rank's alone.
    passes: int = 0  # Backward passes.
    obeyed: int = 0  # The number of the last order at which it stopped.
    active_at: float = 0.0  # time.monotonic() at its latest forward pass, backward pass or step.
    longest_gap_s: float = 0.0  # Between two of those, in the last two steps.
    is_coupled: bool = False  # It has issued an operation since it began to train.
    has_optimizer: bool = False


_ORDER = struct.Struct("4q")
_PROGRESS = struct.Struct("3q2d2?6x")


class StopFile:
    def __init__(self, job_folder: Path) -> None:
        self._file = os.open(job_folder / "stop", os.O_RDWR | os.O_CREAT, 0o600)

    def close(self) -> None:
        os.close(self._file)

    def clear(self) -> None:
        os.ftruncate(self._file, 0)

    def order(self) -> StopOrder:
        return StopOrder(*_ORDER.unpack(self._read(_ORDER.size, 0)))

    def give(self, order: StopOrder) -> None:
        # The state last, so that nobody reads it beside older counts.
        os.pwrite(self._file, _ORDER.pack(*order._replace(state=DECIDING)), 0)
        os.pwrite(self._file, _ORDER.pack(*order), 0)

    def progress(self, rank: int) -> TrainingProgress:
        return TrainingProgress(*_PROGRESS.unpack(self._read(_PROGRESS.size, _place(rank))))

    def publish(self, rank: int, progress: TrainingProgress) -> None:
        os.pwrite(self._file, _PROGRESS.pack(*progress), _place(rank))

    def _read(self, size: int, offset: int) -> bytes:
        return os.pread(self._file, size, offset).ljust(size, b"\0")


def _place(rank: int) -> int:
    return _ORDER.size + rank * _PROGRESS.size
