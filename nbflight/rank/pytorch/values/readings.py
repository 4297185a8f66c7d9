"""Brings small results from the device to the host, with no wait on any stream."""

from __future__ import annotations

import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch

from nbflight.rank.cuda import driver
from nbflight.rank.pytorch.private import c10d

_ARENA_BYTES = 1 << 21
_MAX_PENDING = 4096
_streams: dict[tuple[int, int], Any] = {}


class Reading:
    """A few numbers. For a GPU's tensor, ``numbers`` is filled in once it has been sent and has arrived."""

    __slots__ = ("numbers", "stream", "tensor")

    def __init__(self, tensor: torch.Tensor) -> None:
        flat = tensor.reshape(-1)
        self.tensor = flat if flat.is_cuda else None
        self.numbers: list[Any] = [] if flat.is_cuda else flat.tolist()
        self.stream = (0, 0)  # The GPU and the stream on which it is computed.
        if flat.is_cuda:
            device = flat.get_device()
            self.stream = device, c10d.current_stream(device)
            if self.stream not in _streams:
                _streams[self.stream] = torch.cuda.current_stream(device)


class _Parcel(NamedTuple):
    start: int  # How much of the arena had been used before it.
    places: list[tuple[Reading, Any]]  # Each with its part of the arena.
    events: list[tuple[driver.Gpu, driver.Event]]
    then: Callable[[], None]


class Readings:
    def __init__(self) -> None:
        self._pending: deque[_Parcel] = deque()
        self._lock = threading.Lock()
        # One block of pinned memory, used in turns. Freeing pinned memory would record an event.
        self._arena: torch.Tensor | None = None
        self._bytes = np.zeros(0, np.uint8)
        self._used = 0

    @property
    def is_waiting(self) -> bool:
        return bool(self._pending)

    def send(self, readings: Iterable[Reading | None], then: Callable[[], None]) -> None:
        """``poll`` calls ``then`` once these have arrived, and after those that were sent earlier."""
        alike: dict[tuple[tuple[int, int], torch.dtype], dict[Reading, torch.Tensor]] = defaultdict(dict)
        for reading in readings:
            if reading is not None and reading.tensor is not None:
                alike[reading.stream, reading.tensor.dtype][reading] = reading.tensor
        oldest = next(iter(self._pending.copy()), None) if alike else None
        if len(self._pending) > _MAX_PENDING or (oldest and self._used - oldest.start > _ARENA_BYTES // 2):
            raise OverflowError("the GPU is too far behind")
        parcel = _Parcel(self._used, [], [], then)
        for (stream, _), tensors in alike.items():
            if c10d.current_stream(stream[0]) == stream[1]:
                self._copy(tensors, parcel)
            else:
                with torch.cuda.stream(_streams[stream]):
                    self._copy(tensors, parcel)
        for device, handle in {stream for stream, _ in alike}:
            parcel.events.append((driver.gpu(device), driver.gpu(device).record(handle)))
        self._pending.append(parcel)

    def _copy(self, tensors: dict[Reading, torch.Tensor], parcel: _Parcel) -> None:
        if self._arena is None:
            with torch.inference_mode(False):
                self._arena = torch.empty(_ARENA_BYTES, dtype=torch.uint8, device="cpu", pin_memory=True)
            self._bytes = self._arena.numpy()
        flat = torch.cat(list(tensors.values()))
        if self._used % _ARENA_BYTES + flat.nbytes > _ARENA_BYTES:
            self._used += -self._used % _ARENA_BYTES
        start = self._used % _ARENA_BYTES
        self._used += flat.nbytes + -flat.nbytes % 8
        self._arena[start : start + flat.nbytes].view(flat.dtype).copy_(flat, non_blocking=True)
        numbers = self._bytes[start : start + flat.nbytes].view(str(flat.dtype).removeprefix("torch."))
        for reading, tensor in tensors.items():
            parcel.places.append((reading, numbers[: len(tensor)]))
            numbers = numbers[len(tensor) :]
            reading.tensor = None

    def poll(self, is_aborted: Callable[[], bool]) -> None:
        """In any thread. What was queued behind an aborted operation is garbage, and is dropped."""
        if not self._lock.acquire(timeout=1):
            return
        try:
            while self._pending and self._has_arrived(self._pending[0]):
                parcel = self._pending.popleft()
                for gpu, event in parcel.events:
                    gpu.release(event)
                if not (parcel.events and is_aborted()):
                    for reading, numbers in parcel.places:
                        reading.numbers = numbers.tolist()
                    parcel.then()
        finally:
            self._lock.release()

    def _has_arrived(self, parcel: _Parcel) -> bool:
        for gpu, event in parcel.events:
            with gpu.current():
                if not gpu.has_fired(event):
                    return False
        return True
