"""Operations that are queued on a CUDA stream, as on NCCL."""

from __future__ import annotations

import os
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch.distributed import Work

from nbflight.rank.cuda import driver
from nbflight.rank.definitions import PastCall
from nbflight.rank.pytorch.private import backends, c10d
from nbflight.rank.pytorch.tap.recorders.base import OWN_FRAMES, Call, CallRecorder
from nbflight.rank.recorder import DETACHED, FAILED, TIMED, Operation
from nbflight.recording.model import NONE

if TYPE_CHECKING:
    from nbflight.rank.pytorch.backends.backend import WatchedBackend
    from nbflight.rank.pytorch.backends.groups import WatchedGroup

_BLOCKING_WAIT = "TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT"


class CudaRecorder(CallRecorder):
    def __init__(self, group: WatchedGroup, backend: WatchedBackend, device_type: str) -> None:
        super().__init__(group, backend, device_type)
        self._tracker = self.session.tracker
        self._timed = TIMED if self._tracker.timed else 0
        self._gpu: Any = None
        self._is_blocking = any(os.environ.get(name, "0") != "0" for name in _BLOCKING_WAIT)

    def begin_epoch(self) -> None:
        self._times_work: bool | None = None  # None until the backend has been asked to.

    def can_repeat(self, call: Call) -> bool:
        """The compiled tap expects that a wait only queues, and that the stream shows a synchronous end."""
        waits_on_host = call[0][0] == "barrier" or self.backend.is_checked or self._is_blocking
        return self.backend.traits.takes_short_cuts and not waits_on_host

    def before(self, call: Call, device: int) -> Operation | None:
        gpu = self._gpu
        stream = c10d.current_stream(device)
        if gpu is None or gpu.index != device:
            gpu = self._use_gpu(call[0][0], device)
        signature, channel, _, written = call
        batch = self.batch
        if stream and gpu.is_capturing(stream):
            stack = self.recorder.definitions.current_stack()
            self.session.graphs.note(
                PastCall(self.backend.counted, signature, channel, written, stack, batch)
            )
            return None
        first = NONE if batch is None else batch[0].id if batch else self.recorder.ring.head
        operation = self.recorder.issue(
            self.backend.counted, signature, channel, self._timed, first, written, OWN_FRAMES
        )
        if batch is None:
            if call[2]:
                self._time_work()
            return self._tracker.begin(operation, gpu, stream)
        batch.append(operation)
        return operation

    def _use_gpu(self, op: str, device: int) -> Any:
        """Before `set_device`, a barrier's tensor is on GPU 0 on every rank, and NCCL goes by the rank."""
        gpu = driver.gpu(device)
        if op == "barrier" and device == 0 and self.batch is None and not self.group.group.bound_device_id:
            if self.session.gpu is None:
                self.session.use_gpu(driver.gpu(self.session.rank % torch.cuda.device_count()), is_guess=True)
        else:
            self._gpu = gpu
            self.session.use_gpu(gpu)
        return gpu

    def _time_work(self) -> None:
        if self._timed and self._times_work is None and not self.group.aborted:
            # TORCH_DISTRIBUTED_DEBUG=DETAIL's wrapper lacks the switch, and has timing on anyway.
            self._times_work = self.backend.is_checked or backends.time_work(self.group.target)

    def after(self, operation: Operation, work: Work | None, asynchronous: bool) -> None:
        if self.batch is None:
            self.follow(operation, work, asynchronous)

    def follow(self, operation: Operation, work: Work | None, asynchronous: bool) -> None:
        # nccl2 returns a Work for a synchronous call too.
        if work is None or (not asynchronous and self.backend.traits.on_stream):
            self._tracker.end_on(operation, operation.stream)
        else:
            operation.duration = partial(self._gpu_time, work, bool(self._times_work))
            self.world.works.follow(work, [operation, *operation.followers], operation)

    def _gpu_time(self, work: Work, timed: bool) -> int | None:
        """The operation's time on the GPU in nanoseconds: None until it has ended, and 0 if unknown."""
        if not work.is_completed():
            return None
        failure = backends.failure_of(work)
        if failure == "COMM_ERROR" or (failure and self.backend.traits.timeout_breaks_group):
            return None
        try:
            return backends.gpu_time_ns(work) if timed else 0
        except (RuntimeError, ValueError):
            return 0

    def raised(self, operation: Operation, error: Exception) -> None:
        if "NCCL error" in str(error) or self.backend.error():
            self.session.report_error(f"NCCL error in group {self.group.name}: {error}")
            self.recorder.finish(operation, FAILED)
        else:
            self.recorder.reject(operation)

    def start_batch(self) -> None:
        self.batch = []

    def before_batch_launch(self) -> tuple[list[Operation], Operation | None]:
        """Close the batch. Returns its operations, and the one that stands for their launch on the GPU."""
        operations = [operation for operation in self.batch or [] if operation.id in self.recorder.open]
        self.batch = None
        if not (operations and self.recorder.on):
            return operations, None
        self._time_work()
        stream = c10d.current_stream(self._gpu.index)
        launch = self.session.guarded(self._tracker.begin, operations[0], self._gpu, stream, operations[1:])
        return operations, launch

    def after_batch_launch(self, operations: list[Operation], launch: Operation, work: Work | None) -> None:
        self.session.guarded(self.after, launch, work, True)
        if work is not None:
            for operation in operations:
                self.recorder.flag(operation, DETACHED)
