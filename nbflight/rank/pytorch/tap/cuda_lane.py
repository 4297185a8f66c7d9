"""Operations that are queued on a CUDA stream, as on NCCL."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import torch.distributed as dist

from nbflight.rank.cuda import driver
from nbflight.rank.pytorch.backends import graphs
from nbflight.rank.pytorch.private import backends, c10d
from nbflight.rank.pytorch.tap.lanes import OWN_FRAMES, Call, Lane
from nbflight.rank.recorder import COLLECTIVES, DETACHED, FAILED, TIMED, Channel, Operation
from nbflight.recording.model import NONE

if TYPE_CHECKING:
    from nbflight.rank.pytorch.backends.backend import WatchedBackend
    from nbflight.rank.pytorch.backends.groups import WatchedGroup


class CudaLane(Lane):
    def __init__(self, group: WatchedGroup, backend: WatchedBackend, device_type: str) -> None:
        super().__init__(group, backend, device_type)
        self._tracker = self.session.tracker
        self._timed = TIMED if self._tracker.timed else 0
        self._gpu: Any = None
        self.batch: list[Operation] | None = None
        # Only now can PyTorch be asked: later, a pair's communicator would count too.
        self._lacks_communicator = backend.traits.connects_at_first_use and backends.connects_later(
            group.group, backend.native
        )

    def begin_epoch(self) -> None:
        super().begin_epoch()
        self._times_work: bool | None = None  # None until the backend has been asked to.

    def note_rebuilt(self) -> None:
        self._lacks_communicator = False

    def before(self, call: Call, device: int) -> Operation | None:
        gpu, stream = self._gpu, c10d.current_stream(device)
        if gpu is None or gpu.index != device:
            gpu = self._gpu = driver.gpu(device)
            self.session.use_gpu(gpu)
        if stream and self._tracker.is_capturing(gpu, stream):
            graphs.note_operation()
            return None
        signature, channel, _, written = call
        batch = self.batch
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

    def perform_plain(
        self, signature: tuple[Any, ...], output: Any, method: str, arguments: tuple[Any, ...]
    ) -> Any:
        """``perform`` with all left out that a synchronous call on a working group does not need."""
        gpu, recorder, tracker = self._gpu, self.recorder, self._tracker
        if (
            arguments[-1].asyncOp
            or not (recorder.on and gpu and output.get_device() == gpu.index)
            or self.session.aborter.refusing
            or self.group.aborted
            or self.group.broken
            or self.world.batching
            or ((stream := c10d.current_stream(gpu.index)) and gpu.is_capturing(stream))
            or COLLECTIVES not in self._connected
        ):
            return super().perform_plain(signature, output, method, arguments)
        try:
            written = (output.data_ptr(),)
            operation = recorder.issue(
                self.backend.counted, signature, COLLECTIVES, self._timed, NONE, written, 3
            )
            tracker.begin(operation, gpu, stream)
        except Exception as error:
            recorder.switch_off(error)
            return getattr(self.backend.native, method)(*arguments)
        if self.session.aborter.refusing:  # It came while the event waited for room in the launch queue.
            self.admit()
        try:
            work = getattr(self.backend.native, method)(*arguments)
        except Exception as error:
            self.raised(operation, error)
            raise
        try:
            self.after(operation, work, False)
        except Exception as error:
            recorder.switch_off(error)
        return work

    def _time_work(self) -> None:
        if self._timed and self._times_work is None and not self.group.aborted:
            # The checker cannot be told to, and has timing on anyway.
            self._times_work = self.backend.is_checked or backends.time_work(self.group.target)

    def connect(self, channel: Channel) -> None:
        """Meet the ranks with which the operation is about to make a communicator, if it is."""
        traits, is_lone = self.backend.traits, channel != COLLECTIVES and self.batch is None
        is_unbound = traits.connects_at_first_use and self.group.target.bound_device_id is None
        if is_lone and (traits.connects_pairs or is_unbound):
            pair = sorted(channel[:2])
            self.world.meetings.meet(f"{self.group.name}/{pair}", pair, self.backend.timeout())
        elif self._lacks_communicator:
            self.world.meetings.meet(f"{self.group.name}/all", self.group.ranks, self.backend.timeout())
            self._lacks_communicator = False
        if is_lone or channel == COLLECTIVES:
            self._connected.add(channel)

    def after(self, noted: Operation, work: Any, asynchronous: bool) -> None:
        if self.batch is not None:
            return
        # nccl2 returns a Work for a synchronous call too.
        if work is None or (not asynchronous and self.backend.traits.on_stream):
            self._tracker.end_on(noted, noted.stream)
        else:
            noted.duration = partial(self._gpu_time, work, bool(self._times_work))
            self.world.works.follow(work, [noted, *noted.followers], noted)

    def _gpu_time(self, work: Any, timed: bool) -> int | None:
        """None until it has ended, and 0 if its time is unknown."""
        if not work.is_completed():
            return None
        failure = backends.failure_of(work)
        if failure == "COMM_ERROR" or (failure and self.backend.traits.timeout_breaks_group):
            return None
        try:
            return backends.gpu_time_ns(work) if timed else 0
        except (RuntimeError, ValueError):
            return 0

    def raised(self, noted: Operation, error: Exception) -> None:
        if "NCCL error" in str(error) or self.backend.error():
            self.session.report_error(f"NCCL error in group {self.group.name}: {error}")
            self.recorder.finish(noted, FAILED)
        else:
            self.recorder.reject(noted)

    def start_batch(self, start: Callable[[], Any]) -> Any:
        self.admit()
        if self.group.aborted:
            self.group.rebuild()
        if self._lacks_communicator:
            self._connected.clear()  # So that the batch's first operation meets the whole group.
        started = start()  # It raises if the backend has no batches.
        self.world.batching += 1
        self.batch = []
        return started

    def end_batch(self, end: Callable[[], Any]) -> Any:
        """The batch's operations go to the GPU only now."""
        operations = [operation for operation in self.batch or [] if operation.id in self.recorder.open]
        self.batch, launch = None, None
        if operations and self.recorder.on:
            self._time_work()
            stream = c10d.current_stream(self._gpu.index)
            launch = self.session.guarded(
                self._tracker.begin, operations[0], self._gpu, stream, operations[1:]
            )
        work = self._closing_batch(end)
        if launch is not None:
            self.session.guarded(self.after, launch, work, True)
            for operation in operations if work is not None else ():
                self.recorder.flag(operation, DETACHED)
        return work

    def as_batch(self, issue: Callable[[], Any]) -> Any:
        """For an operation that PyTorch makes into a batch by itself."""
        self.world.batching += 1
        return self._closing_batch(issue)

    def _closing_batch(self, end: Callable[[], Any]) -> Any:
        try:
            return end()
        except dist.DistBackendError:
            with suppress(OSError):
                backends.close_failed_batch(self.backend.native)
            raise
        finally:
            self.world.batching = max(self.world.batching - 1, 0)
            self.admit()
