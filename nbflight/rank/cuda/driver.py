"""The few CUDA driver calls that nbflight makes, for PyTorch and CuPy alike.

Any driver call can block while a stream is stuck, even a query, so they all release the GIL.
"""

from __future__ import annotations

import ctypes
import os
import time
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from ctypes import byref, c_float, c_int, c_size_t, c_uint64, c_void_p
from functools import cache
from itertools import repeat
from typing import Any

from nbflight.rank.cuda.gpu_reader import BY_DESCRIPTOR

NOT_READY = 600
_NON_BLOCKING = 1
_NO_TIMING = 2
_RELAXED_CAPTURE = 2
_MEMORY_TYPE = 2
ANCHOR_LIFE_NS = 2_000_000_000  # Elapsed times are 32-bit floats, so they coarsen as they grow.

Event = c_void_p


class CudaError(RuntimeError):
    pass


@cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def check(code: int) -> None:
    if code:
        name = ctypes.c_char_p(b"an unknown CUDA error")
        _library().cuGetErrorName(code, byref(name))
        raise CudaError((name.value or b"").decode())


def is_installed() -> bool:
    try:
        return bool(_library())
    except OSError:
        return False


def addresses(*functions: str) -> list[int]:
    """Of the driver's functions, for compiled code."""
    return [ctypes.cast(getattr(_library(), name), c_void_p).value or 0 for name in functions]


@cache
def gpu(index: int) -> Gpu:
    return Gpu(index)


class Gpu:
    """A device that the job already uses."""

    def __init__(self, index: int) -> None:
        self._driver = _library()
        self._record = self._driver.cuEventRecord
        self._is_capturing = self._driver.cuStreamIsCapturing
        device = c_int()
        self.context = c_void_p()
        identity = ctypes.create_string_buffer(16)
        check(self._driver.cuDeviceGet(byref(device), index))
        check(self._driver.cuDevicePrimaryCtxRetain(byref(self.context), device))
        check(self._driver.cuDeviceGetUuid(identity, device))
        self.index = index
        self.uuid = f"GPU-{uuid.UUID(bytes=identity.raw)}"
        self.spare: dict[bool, list[Event]] = {True: [], False: []}
        self._milliseconds = (c_float * 0)()
        self._places: list[Any] = []  # A pointer to each of those.
        # Streams of its own: those of PyTorch's pool are shared with the job, and may be stuck.
        self._streams: list[int] = []
        self.anchor: Event | None = None  # The event that times are measured from.
        self.anchor_ns = 0  # When it fired, on the host's clock.

    @contextmanager
    def current(self) -> Iterator[None]:
        """Make the device current, in a mode whose queries do not break another thread's graph capture."""
        mode = c_int(_RELAXED_CAPTURE)
        check(self._driver.cuCtxPushCurrent_v2(self.context))
        self._driver.cuThreadExchangeStreamCaptureMode(byref(mode))
        try:
            yield
        finally:
            self._driver.cuThreadExchangeStreamCaptureMode(byref(mode))
            self._driver.cuCtxPopCurrent_v2(byref(c_void_p()))

    def _new_stream(self) -> int:
        stream = c_void_p()
        with self.current():
            check(self._driver.cuStreamCreate(byref(stream), _NON_BLOCKING))
        return stream.value or 0

    def new_event(self, timed: bool) -> Event:
        event = Event()
        with self.current():
            check(self._driver.cuEventCreate(byref(event), 0 if timed else _NO_TIMING))
        return event

    def is_capturing(self, stream: int) -> bool:
        if not stream:
            return False
        status = c_int()
        self._is_capturing(c_void_p(stream), byref(status))
        return bool(status.value)

    def record(self, stream: int, timed: bool = False) -> Event:
        try:
            event = self.spare[timed].pop()
        except IndexError:
            event = self.new_event(timed)
        if self._record(event, c_void_p(stream) if stream else None):
            with self.current():  # The thread's own device is another one.
                check(self._record(event, c_void_p(stream)))
        return event

    def release(self, event: Event, timed: bool = False) -> None:
        self.spare[timed].append(event)

    def has_fired(self, event: Event) -> bool:
        return _ready(self._driver.cuEventQuery(event))

    def elapsed_ns(self, starts: Iterable[Event | None], ends: Sequence[Event | None]) -> list[int | None]:
        """The time between each pair of events, or None if they have not both fired."""
        if len(ends) > len(self._milliseconds):
            self._milliseconds = (c_float * (2 * len(ends)))()
            self._places = [byref(self._milliseconds, 4 * index) for index in range(2 * len(ends))]
        codes = list(map(self._driver.cuEventElapsedTime, self._places, starts, ends))
        for code in set(codes):
            _ready(code)
        pairs = zip(codes, self._milliseconds[: len(codes)], strict=True)
        return [None if code else int(milliseconds * 1e6) for code, milliseconds in pairs]

    def fired_at(self, events: Sequence[Any], issued_ns: list[int]) -> list[int]:
        """When each event fired, on the host's clock, or 0 if it has not fired.

        The clocks are tied by what is known of each event: it fired after it was issued and before it
        was seen. Recording an event for the purpose would block whenever the default stream does.
        """
        if self.anchor is None:
            return [issued * self.has_fired(each) for each, issued in zip(events, issued_ns, strict=True)]
        elapsed = self.elapsed_ns(repeat(self.anchor), events)
        fired = [
            (since, issued) for since, issued in zip(elapsed, issued_ns, strict=True) if since is not None
        ]
        if fired:
            not_after = time.time_ns() - max(fired)[0]
            self.anchor_ns = max(min(self.anchor_ns, not_after), *[issued - since for since, issued in fired])
        anchor_ns = self.anchor_ns
        return [0 if since is None else anchor_ns + since for since in elapsed]

    def measure_from(self, event: Event, issued_ns: int) -> Event | None:
        """Offer a fired event as the reference for timing. Returns whichever event is no longer needed."""
        if issued_ns - self.anchor_ns < ANCHOR_LIFE_NS:
            return event
        (fired_ns,) = self.fired_at([event], [issued_ns])
        older = self.anchor
        self.anchor = event
        self.anchor_ns = fired_ns
        return older

    def free_stream(self) -> int:
        """A stream that is not stuck. Streams share a few hardware queues, so one can block another."""
        for attempt in range(32):
            if attempt == len(self._streams):
                self._streams.append(self._new_stream())
            event = self.record(self._streams[attempt])
            for _ in range(20):
                if self.has_fired(event):
                    self.release(event)
                    return self._streams[attempt]
                time.sleep(0.005)
            self.release(event)
        raise CudaError("every stream of the GPU is stuck")

    def copy(self, destination: int, source: int, size: int, stream: int) -> None:
        """Copy between host and device without a kernel, since loading one would wait for stuck streams."""
        handle = c_void_p(stream)
        check(self._driver.cuMemcpyAsync(c_uint64(destination), c_uint64(source), c_size_t(size), handle))
        check(self._driver.cuStreamSynchronize(handle))

    def can_reach(self, address: int) -> bool:
        """False for host memory that is not pinned, of which the driver knows nothing."""
        with self.current():
            return not self._driver.cuPointerGetAttribute(byref(c_int()), _MEMORY_TYPE, c_uint64(address))

    def allocation_at(self, address: int) -> tuple[int, int]:
        """The base and the size of the allocation that contains this address."""
        base, size = c_uint64(), c_size_t()
        check(self._driver.cuMemGetAddressRange_v2(byref(base), byref(size), c_uint64(address)))
        return base.value, size.value

    @contextmanager
    def exported(self, base: int) -> Iterator[tuple[str, list[int]]]:
        """What another process can open an allocation by: an IPC handle, or a descriptor if it is mapped."""
        driver = self._driver
        memory = c_uint64()
        descriptor = c_int()
        if driver.cuMemRetainAllocationHandle(byref(memory), c_void_p(base)):
            handle = ctypes.create_string_buffer(64)
            check(driver.cuIpcGetMemHandle(handle, c_uint64(base)))
            yield handle.raw.hex(), []
            return
        with ExitStack() as after:
            after.callback(driver.cuMemRelease, memory)
            check(driver.cuMemExportToShareableHandle(byref(descriptor), memory, BY_DESCRIPTOR, c_uint64()))
            after.callback(os.close, descriptor.value)
            yield "", [descriptor.value]

    def synchronize(self) -> None:
        with self.current():
            check(self._driver.cuCtxSynchronize())


def drop_fired(events: list[tuple[Gpu, Event]]) -> bool:
    """Remove the fired events at the front of the list. Returns whether there were any."""
    before = len(events)
    with suppress(CudaError):
        while events:
            device, event = events[0]
            with device.current():
                if not device.has_fired(event):
                    break
            del events[0]
    return len(events) < before


def _ready(code: int) -> bool:
    if code not in (0, NOT_READY):
        check(code)
    return not code
