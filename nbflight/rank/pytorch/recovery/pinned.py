"""A copy of tensors in pinned host memory, which a transfer that is queued on the GPU can write to."""

from __future__ import annotations

import ctypes
from collections import defaultdict
from typing import Any

import numpy as np
import torch

from nbflight.rank.pytorch.private import models


class PinnedCopy:
    def __init__(self, tensors: list[torch.Tensor]) -> None:
        self._tensors = defaultdict(list)  # By the address of their storage.
        for tensor in tensors:
            self._tensors[models.storage_of(tensor).data_ptr()].append(tensor)
        self._copies: dict[int, tuple[Any, list[int]]] = {}

    def take(self) -> None:
        self._copies.clear()
        for address, tensors in self._tensors.items():
            versions = list(map(models.version_of, tensors))
            self._copies[address] = _bytes_of(tensors[0]).copy(), versions

    def changed_by_gpu(self) -> list[int]:
        """The addresses of those that differ from their copy.

        A queued transfer was counted in a tensor's version when it was issued. So a later version is the
        work of another thread, such as one that prefetches batches, and must stay.
        """
        return [
            address
            for address, (copy, versions) in self._copies.items()
            if versions == list(map(models.version_of, self._tensors[address]))
            and (now := _bytes_of(self._tensors[address][0])).size == copy.size  # It can be freed in place.
            and not np.array_equal(now, copy)
        ]

    def put_back(self, address: int) -> None:
        _bytes_of(self._tensors[address][0])[:] = self._copies[address][0]


def _bytes_of(tensor: torch.Tensor) -> Any:
    """Its whole storage. Writing there changes no version, which autograd would take for an edit."""
    storage = models.storage_of(tensor)
    return np.ctypeslib.as_array((ctypes.c_uint8 * storage.nbytes()).from_address(storage.data_ptr()))
