"""Writes a rank's operations to its ring. Knows no collective library."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Hashable, Sequence
from functools import cache
from threading import get_ident
from time import time_ns
from typing import TYPE_CHECKING, Any, Protocol

from nbflight.protocol.states import OpFlag, OpState
from nbflight.rank import stacks
from nbflight.rank.definitions import COLLECTIVES, Channel, Counted, Definitions, PastCall, Positions
from nbflight.recording.model import NONE
from nbflight.recording.ring.writer import RingWriter

if TYPE_CHECKING:
    from nbflight.rank.cuda.driver import Event, Gpu

# Plain integers: arithmetic on enum members costs more than the rest of a ring write.
SCHEDULED, STARTED, COMPLETED, FAILED, ABORTED, LOST = map(int, OpState)
TIMED, DETACHED, END_IS_BOUND, REFUSED, REJECTED, REPLAYED = map(int, OpFlag)


class Operation:
    """An open operation. It is one object, because each allocation brings garbage collection nearer."""

    __slots__ = (
        *("channel", "counted", "flags", "id", "issued_ns", "seq", "site", "started_ns", "state", "written"),
        *("duration", "end", "followers", "gpu", "start", "stream"),
    )
    channel: Channel
    counted: Counted
    flags: int
    id: int
    issued_ns: int
    seq: int
    site: Hashable  # Set by `issue`: the key in `ring.defined` of its group, signature and stack.
    started_ns: int
    state: int
    written: tuple[int, ...]  # The addresses that it writes to.

    # The rest is set by the GpuTracker, on a lone operation or on the first of a batch.
    followers: Sequence[Operation]
    gpu: Gpu
    stream: int
    start: Event | None
    end: Event | None
    # For work on a stream that only the library knows: None until it ends, then its GPU time or 0.
    duration: Callable[[], int | None] | None


class Holder(Protocol):
    """Compiled code that writes to the ring too, and keeps its open operations to itself for a while."""

    def has_gpu_work(self) -> bool: ...

    def complete(self) -> None:
        """Record the end of those that a GPU has run."""

    def hand_over_before(self, id_: int, /) -> None:
        """Make older ones than this operations of the Recorder's."""


class Recorder:
    __slots__ = ("__dict__", "finished", "on")  # For the compiled tap.

    def __init__(self, ring: RingWriter, rank: int) -> None:
        self.ring = ring
        self.rank = rank
        self.on = True
        self.open: dict[int, Operation] = {}  # Without the holder's: see `all_open`.
        self.holder: Holder | None = None
        self.finished = 0
        self.definitions = Definitions(ring)
        self._main_thread = threading.main_thread().ident
        self._kernel_code = stacks.kernel_code()

    def issue(
        self,
        counted: Counted,
        signature: tuple[Any, ...],
        channel: Channel = COLLECTIVES,
        flags: int = 0,
        batch: int = NONE,
        written: tuple[int, ...] = (),
        own_frames: int = 1,
    ) -> Operation:
        """The hot path. ``signature`` holds the first fields of a Signature, with dtypes as they come."""
        key = self._with_stack([counted, signature], own_frames)
        with self.ring.lock:
            positions = self.ring.defined.get(key) or self.definitions.of_call(key)
            operation = self._append(positions, counted, channel, flags, batch, written, time_ns())
        operation.site = key
        return operation

    def _with_stack(self, key: list[Any], own_frames: int) -> tuple[Any, ...]:
        """Adds addresses and offsets, because hashing a code object and finding a line number are slow."""
        frame = sys._getframe(own_frames)
        kernel_code = self._kernel_code
        may_be_autograd = get_ident() != self._main_thread
        while True:
            outer = frame.f_back
            if outer is None and may_be_autograd:
                outer = stacks.continuation(frame.f_code)
                may_be_autograd = False
                if outer is None:
                    key.append(threading.current_thread().name)
            if outer is None or (code := outer.f_code) is kernel_code:
                break
            key += (id(code), outer.f_lasti)
            frame = outer
        return tuple(key)

    def _append(
        self,
        positions: Positions,
        counted: Counted,
        channel: Channel,
        flags: int,
        batch: int,
        written: tuple[int, ...],
        issued_ns: int,
    ) -> Operation:
        seq = counted.seqs[channel] = counted.seqs.get(channel, 0) + 1
        id_ = self.ring.append(*positions, seq, batch, issued_ns, flags)
        return self.adopt(id_, counted, channel, seq, flags, written, issued_ns)

    def adopt(
        self,
        id_: int,
        counted: Counted,
        channel: Channel,
        seq: int,
        flags: int,
        written: tuple[int, ...],
        issued_ns: int,
    ) -> Operation:
        """Follow an operation that is in the ring. The caller holds the ring's lock."""
        operation = self.open[id_] = Operation()
        operation.id = id_
        operation.seq = seq
        operation.issued_ns = issued_ns
        operation.counted = counted
        operation.channel = channel
        operation.written = written
        operation.state = SCHEDULED
        operation.flags = flags
        operation.started_ns = 0
        return operation

    def issue_past(self, call: PastCall, batch: int, issued_ns: int) -> Operation:
        with self.ring.lock:
            positions = self.definitions.of_past_call(call)
            return self._append(positions, call.counted, call.channel, 0, batch, call.written, issued_ns)

    def issue_replay(self, calls: list[PastCall], flags: int) -> list[Operation]:
        """The stack of each is the one that captured it, and then the one that replays it."""
        key = self._with_stack([id(calls)], 1)
        operations: list[Operation] = []
        with self.ring.lock:
            _, defined = self.ring.defined.get(key) or self.definitions.of_replay(key, calls)
            now = time_ns()
            for at, (call, positions) in enumerate(zip(calls, defined, strict=True)):
                if not (at and call.is_launched_with(calls[at - 1])):
                    begins_batch = at + 1 < len(calls) and call.is_launched_with(calls[at + 1])
                    batch = self.ring.head if begins_batch else NONE
                operations.append(
                    self._append(positions, call.counted, call.channel, flags, batch, call.written, now)
                )
        return operations

    def take_over(self, before: int = sys.maxsize) -> None:
        """Move the holder's operations to ``open``."""
        if (holder := self.holder) is not None:
            holder.hand_over_before(before)

    def all_open(self) -> list[Operation]:
        self.take_over()
        return list(self.open.values())

    def start(self, operation: Operation, started_ns: int) -> None:
        with self.ring.lock:
            if operation.state == SCHEDULED:
                operation.state = STARTED
                operation.started_ns = started_ns
                self.ring.update(operation.id, STARTED, operation.flags, started_ns)

    def flag(self, operation: Operation, add: int = 0, remove: int = 0) -> None:
        with self.ring.lock:
            if operation.state <= STARTED:
                operation.flags = operation.flags & ~remove | add
                self.ring.update(operation.id, operation.state, operation.flags, operation.started_ns)

    def finish(
        self, operation: Operation, state: int = COMPLETED, ended_ns: int = 0, gpu_ns: int = 0
    ) -> None:
        """The first end counts: an operation that was aborted later looks completed."""
        with self.ring.lock:
            if self.open.pop(operation.id, None) is not None:
                operation.state = state
                self.finished += 1
                ended_ns = ended_ns or time_ns()
                self.ring.update(operation.id, state, operation.flags, operation.started_ns, ended_ns, gpu_ns)

    def complete(self, operations: list[Operation], gpu_ns: list[int]) -> None:
        """As ``finish`` for many that have run on a GPU, at a fraction of the cost."""
        with self.ring.lock:
            pop = self.open.pop
            rows = [
                (each.id, each.flags, each.started_ns, took)
                for each, took in zip(operations, gpu_ns, strict=True)
                if pop(each.id, None) is not None
            ]
            for operation in operations:
                if operation.state <= STARTED:
                    operation.state = COMPLETED
            self.finished += len(rows)
            self.ring.complete(rows)

    def reject(self, operation: Operation) -> None:
        """The library raised without issuing it, so it takes no place in the order."""
        with self.ring.lock:
            if operation.id in self.open and operation.counted.seqs[operation.channel] == operation.seq:
                operation.counted.seqs[operation.channel] -= 1
                operation.flags |= REJECTED
            self.finish(operation, FAILED)

    def forget_overrun(self) -> None:
        """Drop open operations that the ring no longer holds, so that unwaited ones cannot pile up."""
        with self.ring.lock:
            oldest = self.ring.head - self.ring.capacity
            while self.open and (first := next(iter(self.open.values()))).id < oldest:
                self.finish(first, LOST)

    def mark(self, kind: str, text: str = "", number: int = 0) -> None:
        self.ring.log({"type": "mark", "time_ns": time_ns(), "kind": kind, "text": text, "number": number})

    def switch_off(self, error: BaseException) -> None:
        """An error of the recorder's own must not reach the job."""
        if self.on:
            self.on = False
            reason = f"{type(error).__name__}: {error}"[:500]
            warn(f"[rank {self.rank}] recording is switched off after an error in the recorder: {reason}")
            self.mark("off", reason)


@cache
def warn_once(message: str) -> None:
    warn(message)


def warn(message: str) -> None:
    # Not the warnings module, whose filters can turn a warning into an exception in the job.
    print(f"nbflight: {message}", file=sys.stderr, flush=True)
