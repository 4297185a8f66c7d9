"""A copy in host memory of blocks of GPU memory, which can be taken while streams are stuck."""

from __future__ import annotations

import threading
from collections.abc import Iterable
from contextlib import closing, suppress
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from nbflight.rank.cuda.driver import CudaError, Gpu
from nbflight.rank.cuda.outside_copy import OutsideCopy
from nbflight.rank.status import THREAD_PREFIX

_PATIENCE_S = 0.4
_COMPARED_BYTES = 1 << 24  # At a time.
_NO_ROOM = "that needs about 0.6 GB of free GPU memory, outside PyTorch's cache"


class Block(NamedTuple):
    gpu: Gpu
    address: int
    size: int


class DeviceCopy:
    def __init__(self) -> None:
        self.contents: dict[Block, Any] = {}  # An array of bytes for each.
        self._reader: OutsideCopy | None = None
        self._free_stream = cache(Gpu.free_stream)

    def take(self, blocks: Iterable[Block]) -> None:
        """It waits for no stream."""
        self.contents = {
            each: self.contents[each] if each in self.contents else np.empty(each.size, np.uint8)
            for each in blocks
        }
        self._free_stream.cache_clear()
        if _driver_answers({block.gpu for block in self.contents}):
            for (gpu, address, size), copy in self.contents.items():
                self._copy(gpu, copy.ctypes.data, address, size)
        else:
            self._take_through_reader()

    def has_changed(self, block: Block) -> bool:
        for start in range(0, block.size, _COMPARED_BYTES):
            before = self.contents[block][start : start + _COMPARED_BYTES]
            now = np.empty_like(before)
            self._copy(block.gpu, now.ctypes.data, block.address + start, now.size)
            if not np.array_equal(now, before):
                return True
        return False

    def put_back(self, block: Block) -> None:
        self._copy(block.gpu, block.address, self.contents[block].ctypes.data, block.size)

    def give_up(self) -> None:
        """From any thread."""
        if self._reader is not None:
            self._reader.kill()

    def _copy(self, gpu: Gpu, destination: int, source: int, size: int) -> None:
        with gpu.current():
            gpu.copy(destination, source, size, self._free_stream(gpu))

    def _take_through_reader(self) -> None:
        try:
            with closing(OutsideCopy()) as self._reader:
                for block, copy in self.contents.items():
                    self._reader.copy(block.gpu, block.address, copy.data)
        except (CudaError, OSError) as error:
            cause = _NO_ROOM if "OUT_OF_MEMORY" in str(error) else error
            raise CudaError(f"CUDA is blocked, and reading from outside failed: {cause}") from None


def copy_to_host(block: Block) -> Any:
    """Its bytes, as an array."""
    copy = DeviceCopy()
    copy.take([block])
    return copy.contents[block]


def _driver_answers(gpus: set[Gpu]) -> bool:
    answered = threading.Event()

    def ask() -> None:
        with suppress(CudaError):
            for gpu in gpus:
                with gpu.current():
                    gpu.free_stream()
            answered.set()

    # If it blocks, it ends when the abort frees the driver.
    threading.Thread(target=ask, name=f"{THREAD_PREFIX}probe", daemon=True).start()
    return answered.wait(_PATIENCE_S)
