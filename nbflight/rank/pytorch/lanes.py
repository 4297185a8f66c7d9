"""One backend of one process group: issuing an operation on it, and recording that."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any
from zlib import crc32

import torch.distributed as dist

from nbflight.errors import FlightError
from nbflight.rank import cuda_driver
from nbflight.rank.gpu_tracker import Launch
from nbflight.rank.pytorch.private import c10d
from nbflight.rank.recorder import COLLECTIVES, DETACHED, FAILED, REFUSED, TIMED, Channel, Operation
from nbflight.recording.model import NONE, Group

if TYPE_CHECKING:
    from nbflight.rank.pytorch.groups import WatchedGroup

# The fields of calls.Call: signature, channel, asynchronous, written.
Call = tuple[tuple[Any, ...], Channel, bool, tuple[int, ...]]

_OWN_FRAMES = 4  # The recorder, before, perform and the tap. Walking a frame is not free.


class Lane:
    name: str

    def __init__(self, group: WatchedGroup, backend: Any) -> None:
        self.group = group
        self.world = group.world
        self.session = session = group.world.session
        self.recorder = session.recorder
        self.backend = backend
        self._connected: set[Channel] = set()
        timeout = c10d.timeout_of(c10d.unwrapped(backend)).total_seconds()
        self.counted = session.count(Group(group.name, group.description, group.ranks, self.name, timeout))

    def admit(self) -> None:
        if (abort := self.session.aborter.refusing) is not None and not self.world.batching:
            self.session.aborter.refuse(abort)
        if self.group.broken:
            raise FlightError(self.group.broken)

    def perform(self, call: Call, device: int, detached: bool, issue: Callable[[], Any], boxed: bool) -> Any:
        """Run ``issue``, which returns the Work or, if ``boxed``, what the dispatcher's operator does."""
        recorder, group, noted = self.recorder, self.group, None
        if self.session.aborter.refusing is not None or group.broken:
            self.admit()
        try:
            if recorder.on:
                noted = self.before(call, device, DETACHED if detached else 0)
        except Exception as error:
            recorder.switch_off(error)
        if group.broken:
            raise FlightError(group.broken)
        try:
            if group.aborted:
                group.rebuild()
            if call[1] not in self._connected:
                self.connect(call[1])
            result = issue()
        except Exception as error:
            if noted is not None:
                self.raised(noted, call, error)
            raise
        try:
            if noted is not None:
                self.after(noted, _work_in(result) if boxed else result, call[2])
        except Exception as error:
            recorder.switch_off(error)
        return result

    def connect(self, channel: Channel) -> None:
        """Before a channel's first operation. Runs whether or not the recorder is on: peers count on it."""

    def before(self, call: Call, device: int, flags: int) -> Any:
        raise NotImplementedError

    def after(self, noted: Any, work: Any, asynchronous: bool) -> None:
        raise NotImplementedError

    def raised(self, noted: Any, call: Call, error: Exception) -> None:
        raise NotImplementedError


def _work_in(result: Any) -> Any:
    boxed = result[-1] if isinstance(result, tuple) else result
    return None if boxed is None else c10d.Work.unbox(boxed)


class GlooLane(Lane):
    name = "gloo"

    def __init__(self, group: WatchedGroup, backend: Any) -> None:
        super().__init__(group, backend)
        described = self.counted.group
        identity = (self.session.attempt, described.generation, described.epoch, group.name, group.ranks)
        self._identity = crc32(repr(identity).encode())
        self._any_source = False

    def before(self, call: Call, device: int, flags: int) -> Operation | None:
        signature, channel, _, written = call
        operation = self.recorder.issue(self.counted, signature, channel, flags, NONE, written, _OWN_FRAMES)
        if conflict := self._size_conflict(operation, call):
            operation.flags = REFUSED
            self.recorder.finish(operation, FAILED)
            self.group.broken = (
                f"Sizes differ in {signature[0]} #{operation.seq} on group {self.group.name}: {conflict}. "
                "Gloo would have killed the process. The group cannot be used until the job is aborted."
            )
            return None
        self.recorder.start(operation, operation.issued_ns)
        return operation

    def _size_conflict(self, operation: Operation, call: Call) -> str:
        signature, channel, _, written = call
        if channel != COLLECTIVES:
            # After a recv from any rank, the counts no longer say which send meets which recv.
            self._any_source |= channel[0] == NONE
            if self._any_source:
                return ""
        elif signature[2] and not written:  # Sparse tensors rightly differ.
            return ""
        return self.world.size_board.conflict(self._identity, operation, signature, self.session.rank)

    def after(self, noted: Operation, work: Any, asynchronous: bool) -> None:
        if work is None:
            self.recorder.finish(noted)
        elif asynchronous and noted.channel == COLLECTIVES:
            self.world.works.follow_future(work, noted)
        else:
            self.world.works.follow(work, [noted])

    def raised(self, noted: Operation, call: Call, error: Exception) -> None:
        if call[0][0] == "monitored_barrier" or "Connection" in str(error) or self.group.aborted:
            self.world.works.failed([noted], error)
        else:
            self.recorder.reject(noted)


class NcclLane(Lane):
    name = "nccl"

    def __init__(self, group: WatchedGroup, backend: Any) -> None:
        super().__init__(group, backend)
        self._tracker = self.session.tracker
        self._timed = TIMED if self._tracker.timed else 0
        self._gpu: Any = None
        self._times_work = False
        self.batch: list[Operation] | None = None

    def before(self, call: Call, device: int, flags: int) -> Launch | Operation | None:
        gpu, stream = self._gpu, c10d.current_stream(device)
        if gpu is None or gpu.index != device:
            gpu = self._gpu = cuda_driver.gpu(device)
            self.session.use_gpu(gpu)
        if stream and self._tracker.is_capturing(gpu, stream):
            return None
        signature, channel, _, written = call
        batch = self.batch
        first = NONE if batch is None else batch[0].id if batch else self.recorder.ring.head
        operation = self.recorder.issue(
            self.counted, signature, channel, flags | self._timed, first, written, _OWN_FRAMES
        )
        if batch is None:
            if call[2]:
                self._time_work()
            return self._tracker.begin([operation], gpu, stream)
        batch.append(operation)
        return operation

    def _time_work(self) -> None:
        if self._timed and not self._times_work and not self.group.aborted:
            self._times_work = True
            c10d.time_work(self.group.target)

    def connect(self, channel: Channel) -> None:
        # A group that is bound to a device has made its communicator. Otherwise the first operation
        # makes one: for the two ranks of a lone send or recv, and else for the whole group.
        backend = c10d.unwrapped(self.backend)
        lone = channel != COLLECTIVES and self.batch is None
        if self.group.target.bound_device_id is None and (lone or not c10d.has_communicator(backend)):
            ranks = sorted(channel[:2]) if lone else self.group.ranks
            purpose = f"{self.group.name}/{ranks if lone else 'all'}"
            self.world.meetings.meet(purpose, ranks, c10d.timeout_of(backend))
        self._connected.add(channel)

    def after(self, noted: Launch | Operation, work: Any, asynchronous: bool) -> None:
        if not isinstance(noted, Launch):
            return
        if work is None:
            self._tracker.end_on(noted, noted.stream)
        else:
            noted.duration = partial(_gpu_time, work, self._times_work)
            self.world.works.follow(work, noted.operations, noted)

    def raised(self, noted: Launch | Operation, call: Call, error: Exception) -> None:
        operation = noted.operations[0] if isinstance(noted, Launch) else noted
        if "NCCL error" in str(error):
            self.session.report_error(f"NCCL error in group {self.group.name}: {error}")
            self.recorder.finish(operation, FAILED)
        else:
            self.recorder.reject(operation)

    def start_batch(self, start: Callable[[], Any]) -> Any:
        self.admit()
        if self.group.aborted:
            self.group.rebuild()
        self.world.batching += 1
        self.batch = []
        return start()

    def end_batch(self, end: Callable[[], Any]) -> Any:
        """The batch's operations go to the GPU only now."""
        operations = [operation for operation in self.batch or [] if operation.id in self.recorder.open]
        self.batch, launch = None, None
        if operations and self.recorder.on:
            self._time_work()
            stream = c10d.current_stream(self._gpu.index)
            launch = self.session.guarded(self._tracker.begin, operations, self._gpu, stream)
        work = self._closing_batch(end)
        if launch is not None:
            self.session.guarded(self.after, launch, work, True)
        return work

    def as_batch(self, issue: Callable[[], Any]) -> Any:
        """For an operation that PyTorch makes into a batch by itself."""
        self.world.batching += 1
        return self._closing_batch(issue)

    def _closing_batch(self, end: Callable[[], Any]) -> Any:
        try:
            return end()
        except dist.DistBackendError:
            with suppress(OSError, AttributeError):
                c10d.close_failed_batch(self.backend)
            raise
        finally:
            self.world.batching = max(self.world.batching - 1, 0)
            self.admit()


def _gpu_time(work: Any, timed: bool) -> int | None:
    if not work.is_completed():
        return None
    try:
        return c10d.gpu_time_ns(work) if timed else 0
    except (RuntimeError, ValueError):
        return 0
