"""The few CUDA driver calls that nbflight makes, for PyTorch and CuPy alike.

Any driver call can block while a stream is stuck, so they release the GIL. The exceptions are the
watchdog's many small queries, which would otherwise each wait their turn to get the GIL back; it
makes them only after ``Gpu.probe`` has shown that the driver answers.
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
_MAX_SPARE_EVENTS = 4096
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
        self._spare: dict[bool, list[Event]] = {True: [], False: []}
        self._milliseconds = c_float()
        self._into_milliseconds = byref(self._milliseconds)
        # Streams of its own: those of PyTorch's pool are shared with the job, and may be stuck.
        self._streams = [self._new_stream()]
        self._anchor, self._next_anchor = self._new_event(True), self._new_event(True)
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
        spare = self._spare[timed]
        try:
            event = spare.pop()
        except IndexError:
            event = self._new_event(timed)
        if self._record(event, c_void_p(stream)):
            with self.current():  # The thread's own device is another one.
                check(self._record(event, c_void_p(stream)))
        return event

    def release(self, event: Event, timed: bool = False) -> None:
        if len(self._spare[timed]) < _MAX_SPARE_EVENTS:
            self._spare[timed].append(event)
        else:
            self._driver.cuEventDestroy_v2(event)

    def probe(self, event: Event) -> bool:
        """As ``has_fired``, but without the GIL."""
        return _ready(self._driver.cuEventQuery(event))

    def has_fired(self, event: Event) -> bool:
        return _ready(self._query(event))

    def elapsed_ns(self, start: Event, end: Event) -> int | None:
        """None until both have fired."""
        code = self._elapsed(self._into_milliseconds, start, end)
        return int(self._milliseconds.value * 1e6) if not code or _ready(code) else None

    def fired_at(self, event: Event, now_ns: int) -> int | None:
        """On the host's clock, or ``now_ns`` if the clocks could not be tied. None until it fires."""
        if not self._anchor_ns:
            return now_ns if self.has_fired(event) else None
        elapsed = self.elapsed_ns(self._anchor, event)
        return None if elapsed is None else self._anchor_ns + elapsed

    def tie_clocks(self) -> None:
        """Relate the GPU's clock to the host's, by an event that fires at once. Also a ``probe``."""
        now = time.time_ns()
        if self.probe(self._next_anchor) and now - self._anchor_ns > _ANCHOR_LIFE_NS:
            now = time.time_ns()
            check(self._record(self._next_anchor, c_void_p(self._streams[0])))
            if any(self.has_fired(self._next_anchor) for _ in range(200)):
                self._anchor, self._next_anchor, self._anchor_ns = self._next_anchor, self._anchor, now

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

    def synchronize(self) -> None:
        with self.current():
            check(self._driver.cuCtxSynchronize())


def _ready(code: int) -> bool:
    if code not in (0, NOT_READY):
        check(code)
    return not code
