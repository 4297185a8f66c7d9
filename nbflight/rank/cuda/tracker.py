"""Learns from CUDA events when operations on a GPU start and end.

Operations that go to the GPU together are one launch, which the first of them stands for.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Sequence
from time import monotonic, time_ns

from nbflight.rank.cuda.driver import CudaError, Event, Gpu
from nbflight.rank.recorder import COMPLETED, FAILED, STARTED, Operation, Recorder

_STALLED_AFTER_S = 0.5


class GpuTracker:
    def __init__(self, recorder: Recorder, timed: bool, on_error: Callable[[str], None]) -> None:
        self.timed = timed
        self._recorder = recorder
        self._on_error = on_error
        self._new: deque[Operation] = deque()
        self._open: list[Operation] = []
        self._polling = threading.Lock()
        self._head = 0  # Of the ring, at the last poll.
        self._moved_at = monotonic()
        self.finished_at = -1e9  # When an operation's end was last seen.
        # Set while an abort rescues state and cuts: nothing may then ask CUDA or NCCL with the GIL held.
        self.is_cautious = False

    @property
    def busy(self) -> bool:
        holder = self._recorder.holder
        return bool(self._new or self._open) or (holder is not None and holder.has_gpu_work())

    @property
    def is_stalled(self) -> bool:
        return (
            bool(self._open) or self._polling.locked()
        ) and monotonic() - self._moved_at > _STALLED_AFTER_S

    def open_events(self) -> list[tuple[Gpu, Event]]:
        """An event of each open launch, oldest first."""
        self._recorder.take_over()
        launches = [*self._open, *self._new.copy()]
        return [(each.gpu, event) for each in launches if (event := each.start or each.end)]

    def begin(
        self, launch: Operation, gpu: Gpu, stream: int, followers: Sequence[Operation] = ()
    ) -> Operation:
        return self.follow(launch, gpu, stream, gpu.record(stream, True) if self.timed else None, followers)

    def follow(
        self,
        launch: Operation,
        gpu: Gpu,
        stream: int,
        start: Event | None,
        followers: Sequence[Operation] = (),
    ) -> Operation:
        """As ``begin``, with the start event given. Without one, the launch is not timed."""
        launch.gpu = gpu
        launch.stream = stream
        launch.followers = followers
        launch.end = launch.duration = None
        launch.start = start
        self._new.append(launch)
        return launch

    def end_on(self, launch: Operation, stream: int) -> None:
        """Record an event on ``stream`` whose completion counts as the end of ``launch``."""
        launch.end = launch.gpu.record(stream, self.timed)
        launch.duration = None

    def poll(self) -> None:
        """Record the starts and ends since the last poll. Gives up if another poll is stuck in the driver."""
        # What was open at the last poll too is worth the cost of following it in Python.
        head, self._head = self._head, self._recorder.ring.head
        if not self.busy or not self._polling.acquire(timeout=1):
            self._recorder.take_over(self._head)
            return
        try:
            finished = self._recorder.finished
            if not self._open:
                self._moved_at = monotonic()
            if (holder := self._recorder.holder) is not None and not self.is_cautious:
                holder.complete()
            self._recorder.take_over(head)
            self._open += [self._new.popleft() for _ in range(len(self._new))]
            for gpu in {launch.gpu for launch in self._open}:
                self._poll_gpu(
                    gpu, [each for each in self._open if each.gpu is gpu and each.state <= STARTED]
                )
            if finished != self._recorder.finished:
                self._moved_at = self.finished_at = monotonic()
        finally:
            self._polling.release()

    def _poll_gpu(self, gpu: Gpu, launches: list[Operation]) -> None:
        try:
            with gpu.current():
                for launch in self._complete_timed(gpu, launches) if self.timed else launches:
                    self._advance(launch)
                self._release(gpu)
        except CudaError as error:
            self._on_error(f"GPU {gpu.index} has failed: {error}")
            for launch in launches:
                for operation in (launch, *launch.followers):
                    self._recorder.finish(operation, FAILED)
            self._open = [launch for launch in self._open if launch.gpu is not gpu]

    def _complete_timed(self, gpu: Gpu, launches: list[Operation]) -> list[Operation]:
        """Complete finished single operations in bulk. Returns the open launches that may have begun."""
        waiting = [each for each in launches if not each.started_ns and each.start is not None]
        starts = gpu.fired_at([each.start for each in waiting], [each.issued_ns for each in waiting])
        for launch, started_ns in zip(waiting, starts, strict=True):
            launch.started_ns = started_ns
        usual = [each for each in launches if each.started_ns and each.end is not None and not each.followers]
        took = gpu.elapsed_ns([each.start for each in usual], [each.end for each in usual])
        over = [launch for launch, gpu_ns in zip(usual, took, strict=True) if gpu_ns is not None]
        self._recorder.complete(over, [gpu_ns for gpu_ns in took if gpu_ns is not None])
        return [each for each in launches if (each.started_ns or not each.start) and each.state <= STARTED]

    def _advance(self, launch: Operation) -> None:
        # `duration` before `end`: another thread's `end_on` sets them in the opposite order.
        ask = launch.duration
        end = launch.end
        started = launch.started_ns
        now = time_ns()
        if end is None:
            gpu_ns = None if ask is None or self.is_cautious else ask()
        elif self.timed:
            (gpu_ns,) = launch.gpu.elapsed_ns([launch.start], [end])
        else:
            gpu_ns = 0 if launch.gpu.has_fired(end) else None
        if end is None and gpu_ns:
            # The start event shows when it could begin. It then took its turn on the library's stream.
            started = max(started, min(launch.counted.ended_ns, now - gpu_ns))
            launch.counted.ended_ns = started + gpu_ns
        for operation in (launch, *launch.followers):
            if gpu_ns is not None:
                operation.started_ns = started and max(started, operation.issued_ns)
                self._recorder.finish(operation, COMPLETED, started + gpu_ns if gpu_ns else now, gpu_ns)
            elif started:
                self._recorder.start(operation, max(started, operation.issued_ns))

    def _release(self, gpu: Gpu) -> None:
        with self._recorder.ring.lock:  # So that none ends between the two lists.
            over = [each for each in self._open if each.state > STARTED and each.gpu is gpu]
            self._open = [each for each in self._open if each.state <= STARTED or each.gpu is not gpu]
        events = [each.start for each in over] + [each.end for each in over]
        if over and events[0] is not None and over[0].state == COMPLETED:
            events[0] = gpu.measure_from(events[0], over[0].issued_ns)
        gpu.spare[self.timed].extend([event for event in events if event is not None])
        for launch in over:
            launch.duration = None  # It holds the Work, and so its tensors.
