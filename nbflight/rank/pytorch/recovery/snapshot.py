"""A copy in host memory of the tensors that the work in stuck streams can write to."""

from __future__ import annotations

import threading
from contextlib import closing, suppress
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import UntypedStorage
from torch.multiprocessing.reductions import StorageWeakRef

from nbflight.rank.cuda import driver
from nbflight.rank.cuda.driver import CudaError, Gpu
from nbflight.rank.cuda.outside_copy import OutsideCopy
from nbflight.rank.pytorch.private import models
from nbflight.rank.pytorch.recovery.pinned import PinnedCopy
from nbflight.rank.status import THREAD_PREFIX

_PATIENCE_S = 0.4
_COMPARED_BYTES = 1 << 24  # At a time.
_NO_ROOM = "that needs about 0.6 GB of free GPU memory, outside PyTorch's cache"


class Snapshot:
    def __init__(
        self, state: list[torch.Tensor], others: list[torch.Tensor], room: int, most_others: int
    ) -> None:
        """All of ``state`` must fit in ``room`` bytes. Of ``others``, the smallest are taken that fit too.

        Each tensor must be on a GPU, or pinned.
        """
        self._storages = _storages(state)
        self.size = sum(storage.nbytes() for storage in self._storages.values())
        if self.size > room:
            raise MemoryError(
                f"its {self.size / 2**30:.1f} GiB do not fit in this rank's share of free memory"
            )
        # A tensor that was changed in place is likely to be older than the change.
        self._kept = set(self._storages) | set(
            _storages([each for each in others if models.version_of(each)])
        )
        self.left_out: list[UntypedStorage] = []
        limit = min(room, self.size + most_others)
        for address, storage in sorted(_storages(others).items(), key=lambda item: item[1].nbytes()):
            if address in self._storages:
                continue
            if self.size + storage.nbytes() <= limit:
                self._storages[address] = storage
                self.size += storage.nbytes()
            else:
                self.left_out.append(storage)
        self._reader: OutsideCopy | None = None
        self._copies = {
            address: np.empty(each.nbytes(), np.uint8)
            for address, each in self._storages.items()
            if each.device.type == "cuda"
        }
        on_host = self._storages.keys() - self._copies.keys()
        self._pinned = PinnedCopy([each for each in others if models.storage_of(each).data_ptr() in on_host])

    def take(self) -> None:
        self._pinned.take()
        if _driver_answers({gpu for gpu, _, _ in self._pieces()}):
            free_stream = cache(Gpu.free_stream)
            for gpu, address, copy in self._pieces():
                with gpu.current():
                    gpu.copy(copy.ctypes.data, address, copy.size, free_stream(gpu))
        else:
            self._take_through_reader()

    def put_back(self, before_hang: set[StorageWeakRef]) -> list[UntypedStorage]:
        """The device must be idle. Returns the storages that may have been first computed behind the hang.

        Such a one held nothing when it was copied, so it is put back only if it has been changed in place.
        """
        free_stream = cache(Gpu.free_stream)
        doubtful = []
        for gpu, address, copy in self._pieces():
            with gpu.current():
                is_old = StorageWeakRef(self._storages[address]) in before_hang
                if not is_old and _has_changed(gpu, address, copy, free_stream(gpu)):
                    doubtful.append(self._storages[address])
                if is_old or address in self._kept:
                    gpu.copy(address, copy.ctypes.data, copy.size, free_stream(gpu))
        for address in self._pinned.changed_by_gpu():
            is_old = StorageWeakRef(self._storages[address]) in before_hang
            if not is_old:
                doubtful.append(self._storages[address])
            if is_old or address in self._kept:
                self._pinned.put_back(address)
        return doubtful

    def give_up(self) -> None:
        if self._reader is not None:
            self._reader.kill()

    def _pieces(self) -> list[tuple[Gpu, int, Any]]:
        # FSDP frees its gathered parameters in place, and gathers them again before their next use.
        return [
            (driver.gpu(storage.device.index), address, copy)
            for address, copy in self._copies.items()
            if (storage := self._storages[address]).data_ptr() == address and storage.nbytes() == copy.size
        ]

    def _take_through_reader(self) -> None:
        try:
            with closing(OutsideCopy()) as self._reader:
                for gpu, address, copy in self._pieces():
                    self._reader.copy(gpu, address, copy.data)
        except (CudaError, OSError) as error:
            cause = _NO_ROOM if "OUT_OF_MEMORY" in str(error) else error
            raise RuntimeError(f"CUDA is blocked, and reading from outside failed: {cause}") from None


def copy_to_host(device: int, address: int, size: int) -> Any:
    """The bytes at a GPU's address, as an array. It waits for no stream."""
    gpu = driver.gpu(device)
    copy = np.empty(size, np.uint8)
    if _driver_answers({gpu}):
        with gpu.current():
            gpu.copy(copy.ctypes.data, address, size, gpu.free_stream())
    else:
        with closing(OutsideCopy()) as reader:
            reader.copy(gpu, address, copy.data)
    return copy


def _storages(tensors: list[torch.Tensor]) -> dict[int, UntypedStorage]:
    storages = (models.storage_of(tensor) for tensor in tensors)
    return {each.data_ptr(): each for each in storages if each.nbytes()}


def _has_changed(gpu: Gpu, address: int, copy: Any, stream: Any) -> bool:
    for start in range(0, copy.size, _COMPARED_BYTES):
        before = copy[start : start + _COMPARED_BYTES]
        now = np.empty_like(before)
        gpu.copy(now.ctypes.data, address + start, now.size, stream)
        if not np.array_equal(now, before):
            return True
    return False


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
