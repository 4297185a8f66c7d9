"""Learns from CUDA events when operations on a GPU start and end."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from time import monotonic, time_ns

from nbflight.rank.cuda_driver import CudaError, Event, Gpu
from nbflight.rank.recorder import COMPLETED, FAILED, STARTED, Operation, Recorder


class Launch:
    """Operations that go to the GPU together: one, or a batch."""

    __slots__ = ("duration", "end", "gpu", "operations", "start", "started_ns", "stream")

    def __init__(self, operations: list[Operation], gpu: Gpu, stream: int, start: Event | None) -> None:
        self.operations = operations
        self.gpu = gpu
        self.stream = stream
        self.start = start
        self.started_ns = 0
        self.end: Event | None = None
        # For work on a stream that only the library knows: None until it ends, then its GPU time or 0.
        self.duration: Callable[[], int | None] | None = None


class GpuTracker:
    def __init__(self, recorder: Recorder, timed: bool, on_error: Callable[[str], None]) -> None:
        self.timed = timed
        self._recorder = recorder
        self._on_error = on_error
        self._new: deque[Launch] = deque()
        self._open: dict[Gpu, list[Launch]] = {}
        self._polling = threading.Lock()
        self._captured_at = -1e9

    @property
    def busy(self) -> bool:
        return bool(self._new or self._open)

    def is_capturing(self, gpu: Gpu, stream: int) -> bool:
        """What is captured does not run now, and its replays pass no tap."""
        if not gpu.is_capturing(stream):
            return False
        if monotonic() - self._captured_at > 1:
            self._captured_at = monotonic()
            self._recorder.mark("graph")
        return True

    def begin(self, operations: list[Operation], gpu: Gpu, stream: int) -> Launch:
        launch = Launch(operations, gpu, stream, gpu.record(stream, True) if self.timed else None)
        self._new.append(launch)
        return launch

    def end_on(self, launch: Launch, stream: int) -> None:
        """It has ended when the stream has come this far."""
        launch.end = launch.gpu.record(stream, self.timed)
        launch.duration = None

    def poll(self, patience: float = 1) -> None:
        """Gives up if another thread's poll is stuck in the driver."""
        if not self.busy or not self._polling.acquire(timeout=patience):
            return
        try:
            for _ in range(len(self._new)):
                launch = self._new.popleft()
                self._open.setdefault(launch.gpu, []).append(launch)
            polled = {gpu: self._poll_gpu(gpu, launches) for gpu, launches in self._open.items()}
            self._open = {gpu: launches for gpu, launches in polled.items() if launches}
        finally:
            self._polling.release()

    def _poll_gpu(self, gpu: Gpu, launches: list[Launch]) -> list[Launch]:
        try:
            with gpu.current():
                gpu.wait_for_driver()
                stuck: set[int] = set()
                return [launch for launch in launches if not self._advance(launch, stuck)]
        except CudaError as error:
            self._on_error(f"GPU {gpu.index} has failed: {error}")
            for launch in launches:
                for operation in launch.operations:
                    self._recorder.finish(operation, FAILED)
            return []

    def _advance(self, launch: Launch, stuck: set[int]) -> bool:
        """True once it is over. Launches behind one that has not started need no query."""
        operations, gpu, start = launch.operations, launch.gpu, launch.start
        if operations[0].state > STARTED:
            return self._release(launch)
        now = time_ns()
        if start is not None and not launch.started_ns:
            fired = None if launch.stream in stuck else gpu.fired_at(start, operations[-1].issued_ns, now)
            if fired is None:
                stuck.add(launch.stream)
                return False
            launch.started_ns = fired
        ask, end, started = launch.duration, launch.end, launch.started_ns
        if end is None:
            gpu_ns = None if ask is None else ask()
        else:
            gpu_ns = gpu.elapsed_ns(start, end) if start is not None else 0 if gpu.has_fired(end) else None
        if gpu_ns is None:
            for operation in operations if started else ():
                self._recorder.start(operation, started)
            return False
        if end is None and gpu_ns:
            # The start event shows when it could begin. It then took its turn on the library's stream.
            counted = operations[0].counted
            started = max(started, min(counted.ended_ns, now - gpu_ns))
            counted.ended_ns = started + gpu_ns
        ended = started + gpu_ns if gpu_ns else now
        for operation in operations:
            operation.started_ns = started
            self._recorder.finish(operation, COMPLETED, ended, gpu_ns)
        return self._release(launch)

    def _release(self, launch: Launch) -> bool:
        gpu, start, end = launch.gpu, launch.start, launch.end
        if start is not None:
            gpu.retire(start, launch.started_ns)
        if end is not None:
            gpu.spare[self.timed].append(end)
        launch.start = launch.end = launch.duration = None
        return True
