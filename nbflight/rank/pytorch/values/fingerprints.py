"""Norms and checksums of tensors, computed where the tensors are."""

from __future__ import annotations

import math
from collections import UserDict, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import is_dataclass
from hashlib import blake2b
from itertools import islice
from typing import Any

import torch

from nbflight.rank.pytorch.private import models
from nbflight.rank.pytorch.private import tensors as private_tensors
from nbflight.rank.pytorch.values.readings import Reading

SAMPLE = 1 << 16  # Elements of a batch that go into its checksum.
_PLAIN = (torch.Tensor, torch.nn.Parameter)
_NORM_TYPES = dict.fromkeys((torch.float16, torch.bfloat16, torch.float32), torch.float32)
_NORM_TYPES[torch.float64] = torch.float64
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_MAX_TENSORS = 8
_MAX_ITEMS = 32


def readable(tensor: Any) -> torch.Tensor | None:
    """Its dense values on this rank, or None if there are none that can be read."""
    local = tensor if type(tensor) in _PLAIN else models.local_shard(tensor)
    if type(local) not in _PLAIN or local.layout is not torch.strided or local.is_nested:
        return None
    has_memory = (local.is_cuda or local.is_cpu) and local.numel() and local.untyped_storage().nbytes()
    return local if has_memory else None


def has_norm(tensor: torch.Tensor) -> bool:
    return tensor.dtype in _NORM_TYPES


def norm(tensor: torch.Tensor) -> Reading:
    """It is NaN or inf if any element is."""
    return Reading(torch.linalg.vector_norm(tensor, dtype=_NORM_TYPES[tensor.dtype]))


def sample_checksum(tensor: torch.Tensor) -> Reading:
    """The same on any device and in any memory layout, and cheap for a tensor of any size."""
    excess = tensor.numel() / SAMPLE
    steps = []
    for size in tensor.shape if excess > 1 else ():
        steps.append(max(min(math.ceil(excess), size // 2), 1))
        excess /= steps[-1]
    sample = tensor[tuple(slice(step // 2, None, step) for step in steps)] if steps else tensor
    return Reading(sample.view(_INTEGERS[tensor.element_size()]).sum(dtype=torch.int64))


def _norms(tensors: list[torch.Tensor]) -> Sequence[torch.Tensor]:
    return private_tensors.norms(tensors, _NORM_TYPES[tensors[0].dtype])


def _checksums(tensors: list[torch.Tensor]) -> Sequence[torch.Tensor]:
    """Sums of the bits, as integers that wrap. That is exact in any order, and copies nothing."""
    kind = _INTEGERS[tensors[0].element_size()]
    return [tensor.view(kind).sum(dtype=kind) for tensor in tensors]


class PerTensor:
    """One number for each of many tensors, or 0 for one that cannot be read."""

    def __init__(
        self, tensors: Sequence[Any], measure: Callable[[list[torch.Tensor]], Sequence[torch.Tensor]]
    ) -> None:
        alike: dict[tuple[int, torch.dtype], dict[int, torch.Tensor]] = defaultdict(dict)
        for at, tensor in enumerate(tensors):
            if (local := readable(tensor)) is not None and local.dtype in _NORM_TYPES:
                alike[local.get_device(), local.dtype][at] = local
        self._count = len(tensors)
        self._places = [list(some) for some in alike.values()]
        self.readings = [Reading(torch.stack(list(measure(list(it.values()))))) for it in alike.values()]

    @classmethod
    def norms(cls, tensors: Sequence[Any]) -> PerTensor:
        return cls(tensors, _norms)

    @classmethod
    def checksums(cls, tensors: Sequence[Any]) -> PerTensor:
        return cls(tensors, _checksums)

    @property
    def numbers(self) -> list[Any]:
        numbers = [0] * self._count
        for places, reading in zip(self._places, self.readings, strict=True):
            for at, number in zip(places, reading.numbers, strict=True):
                numbers[at] = number
        return numbers


def digest(value: object, characters: int = 8) -> str:
    return blake2b(repr(value).encode(errors="replace"), digest_size=characters // 2).hexdigest()


def tensors_in(batch: object) -> list[tuple[str, torch.Tensor]]:
    """The first tensors of a batch, each with its path. None of the user's code is run for it."""
    return list(islice(_walk(batch, "", 4), _MAX_TENSORS))


def _walk(value: Any, path: str, depth: int) -> Iterator[tuple[str, torch.Tensor]]:
    kind = type(value)
    if issubclass(kind, torch.Tensor):
        local = readable(value)
        if local is not None and local.element_size() in _INTEGERS and not local.is_complex():
            yield path, local
        return
    if issubclass(kind, UserDict):
        value = vars(value).get("data")
    elif is_dataclass(kind):
        value = getattr(value, "__dict__", None)
    base = next((base for base in (dict, list, tuple) if issubclass(type(value), base)), None)
    if base is not None and depth:
        items = dict.items(value) if base is dict else enumerate(base.__iter__(value))
        for key, item in islice(items, _MAX_ITEMS):
            yield from _walk(item, f"{path}[{key!r}]" if type(key) in (str, int) else path, depth - 1)
