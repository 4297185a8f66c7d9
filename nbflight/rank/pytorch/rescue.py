"""A copy in host memory of the state on a GPU whose streams are stuck."""

from __future__ import annotations

from typing import Any

import numpy as np
import psutil
import torch

from nbflight.rank import cuda_driver


class Snapshot:
    def __init__(self, tensors: list[torch.Tensor], sharers: int) -> None:
        """``sharers``: how many ranks on this host may be doing the same."""
        storages = (tensor.untyped_storage() for tensor in tensors if tensor.is_cuda)
        self._storages = {storage.data_ptr(): storage for storage in storages if storage.nbytes()}
        self.size = sum(storage.nbytes() for storage in self._storages.values())
        if self.size * sharers > psutil.virtual_memory().available * 0.9:
            raise MemoryError(f"{self.size / 2**30:.1f} GiB a rank do not fit in the host's free memory")
        self._copies = {
            address: np.empty(each.nbytes(), np.uint8) for address, each in self._storages.items()
        }

    def take(self) -> None:
        self._copy(to_host=True)

    def put_back(self) -> None:
        """The device must be idle."""
        self._copy(to_host=False)

    def _copy(self, to_host: bool) -> None:
        streams: dict[Any, int] = {}
        for address, storage in self._storages.items():
            copy = self._copies[address]
            # FSDP frees its gathered parameters in place, and gathers them again before their next use.
            if storage.data_ptr() == address and storage.nbytes() == copy.size:
                gpu = cuda_driver.gpu(storage.device.index)
                with gpu.current():
                    if gpu not in streams:
                        streams[gpu] = gpu.free_stream()
                    ends = (copy.ctypes.data, address) if to_host else (address, copy.ctypes.data)
                    gpu.copy(*ends, copy.size, streams[gpu])
