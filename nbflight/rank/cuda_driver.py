"""The few CUDA driver calls that nbflight makes, for PyTorch and CuPy alike.

Any driver call can block while a stream is stuck, so they release the GIL. The exceptions are the
watchdog's many small queries, which would otherwise each wait their turn to get the GIL back; it
makes them only after ``Gpu.wait_for_driver`` has shown that the driver answers.
"""

from __future__ import annotations

import ctypes
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref, c_float, c_int, c_size_t, c_uint64, c_void_p
from functools import cache

NOT_READY = 600
_NON_BLOCKING = 1
_NO_TIMING = 2
_RELAXED_CAPTURE = 2
_ANCHOR_LIFE_NS = 2_000_000_000  # Elapsed times are 32-bit floats, so they coarsen as they grow.

Event = c_void_p


class CudaError(RuntimeError):
    pass


@cache
def _libraries() -> tuple[ctypes.CDLL, ctypes.PyDLL]:
    return ctypes.CDLL("libcuda.so.1"), ctypes.PyDLL("libcuda.so.1")


def check(code: int) -> None:
    if code:
        name = ctypes.c_char_p(b"an unknown CUDA error")
        _libraries()[0].cuGetErrorName(code, byref(name))
        raise CudaError((name.value or b"").decode())


@cache
def gpu(index: int) -> Gpu:
    return Gpu(index)


class Gpu:
    """A device that the job already uses."""

    def __init__(self, index: int) -> None:
        self._driver, quick = _libraries()
        self._record, self._is_capturing = self._driver.cuEventRecord, self._driver.cuStreamIsCapturing
        self._query, self._elapsed = quick.cuEventQuery, quick.cuEventElapsedTime
        device, self._context, identity = c_int(), c_void_p(), ctypes.create_string_buffer(16)
        check(self._driver.cuDeviceGet(byref(device), index))
        check(self._driver.cuDevicePrimaryCtxRetain(byref(self._context), device))
        check(self._driver.cuDeviceGetUuid(identity, device))
        self.index = index
        self.uuid = f"GPU-{uuid.UUID(bytes=identity.raw)}"
        self.spare: dict[bool, list[Event]] = {True: [], False: []}
        self._milliseconds = c_float()
        self._into_milliseconds = byref(self._milliseconds)
        # Streams of its own: those of PyTorch's pool are shared with the job, and may be stuck.
        self._streams: list[int] = []
        self._anchor: Event | None = None  # The event that times are measured from.
        self._unused = self._new_event(False)
        self._anchor_ns = 0

    @contextmanager
    def current(self) -> Iterator[None]:
        """Make the device current, in a mode whose queries do not break another thread's graph capture."""
        mode = c_int(_RELAXED_CAPTURE)
        check(self._driver.cuCtxPushCurrent_v2(self._context))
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

    def _new_event(self, timed: bool) -> Event:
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
            event = self._new_event(timed)
        if self._record(event, c_void_p(stream) if stream else None):
            with self.current():  # The thread's own device is another one.
                check(self._record(event, c_void_p(stream)))
        return event

    def release(self, event: Event, timed: bool = False) -> None:
        self.spare[timed].append(event)

    def probe(self, event: Event) -> bool:
        """As ``has_fired``, but without the GIL."""
        return _ready(self._driver.cuEventQuery(event))

    def has_fired(self, event: Event) -> bool:
        return _ready(self._query(event))

    def elapsed_ns(self, start: Event, end: Event) -> int | None:
        """None until both have fired."""
        code = self._elapsed(self._into_milliseconds, start, end)
        return int(self._milliseconds.value * 1e6) if not code or _ready(code) else None

    def fired_at(self, event: Event, issued_ns: int, now_ns: int) -> int | None:
        """On the host's clock; None until it fires.

        The clocks are tied by what is known of each event: it fired after it was issued and before it
        was seen. Recording an event for the purpose would block whenever the default stream does.
        """
        if self._anchor is None:
            return issued_ns if self.has_fired(event) else None
        elapsed = self.elapsed_ns(self._anchor, event)
        if elapsed is None:
            return None
        fired = self._anchor_ns + elapsed
        if not issued_ns <= fired <= now_ns:
            fired = min(max(fired, issued_ns), now_ns)
            self._anchor_ns = fired - elapsed
        return fired

    def retire(self, event: Event, fired_ns: int) -> None:
        """Release an event whose time is known, or keep it to measure from."""
        if fired_ns - self._anchor_ns > _ANCHOR_LIFE_NS:
            older, self._anchor, self._anchor_ns = self._anchor, event, fired_ns
            if older is not None:
                self.spare[True].append(older)
        else:
            self.spare[True].append(event)

    def wait_for_driver(self) -> None:
        """Block, without the GIL, for as long as the queries that keep it would."""
        self.probe(self._unused)
        if self._anchor is not None:
            self._driver.cuEventElapsedTime(byref(c_float()), self._anchor, self._anchor)

    def free_stream(self) -> int:
        """A stream that moves. Streams share a few hardware queues, so one can be stuck behind another."""
        for attempt in range(32):
            if attempt == len(self._streams):
                self._streams.append(self._new_stream())
            event = self.record(self._streams[attempt])
            for _ in range(20):
                if self.probe(event):
                    self.release(event)
                    return self._streams[attempt]
                time.sleep(0.005)
            self.release(event)
        raise CudaError("every stream of the GPU is stuck")

    def copy(self, destination: int, source: int, size: int, stream: int) -> None:
        """Between host and device. It launches no kernel, whose loading would wait for stuck streams."""
        handle = c_void_p(stream)
        check(self._driver.cuMemcpyAsync(c_uint64(destination), c_uint64(source), c_size_t(size), handle))
        check(self._driver.cuStreamSynchronize(handle))

    def export(self, address: int) -> tuple[str, int]:
        """A handle by which another process can open the allocation, and the address's offset in it."""
        base, handle = c_uint64(), ctypes.create_string_buffer(64)
        check(self._driver.cuMemGetAddressRange_v2(byref(base), None, c_uint64(address)))
        check(self._driver.cuIpcGetMemHandle(handle, base))
        return handle.raw.hex(), address - base.value

    def synchronize(self) -> None:
        with self.current():
            check(self._driver.cuCtxSynchronize())


def _ready(code: int) -> bool:
    if code not in (0, NOT_READY):
        check(code)
    return not code
