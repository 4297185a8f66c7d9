"""Writes a rank's operations to its ring. Knows no collective library."""

from __future__ import annotations

import sys
import threading
from functools import cache
from threading import get_ident
from time import time_ns
from types import CodeType, FrameType
from typing import Any

from nbflight.rank import stacks
from nbflight.recording.model import NONE, Group, Signature
from nbflight.recording.ring_writer import RingWriter
from nbflight.recording.states import OpFlag, OpState

Channel = tuple[int, int, int]  # Sender, receiver and tag.
COLLECTIVES: Channel = (NONE, NONE, 0)

# Plain integers: arithmetic on enum members costs more than the rest of a ring write.
SCHEDULED, STARTED, COMPLETED, FAILED, ABORTED, LOST = map(int, OpState)
TIMED, DETACHED, END_IS_BOUND, REFUSED, REJECTED = map(int, OpFlag)


class Counted:
    """A group, and how many operations this rank has issued on each of its channels."""

    __slots__ = ("ended_ns", "group", "seqs")

    def __init__(self, group: Group) -> None:
        self.group = group
        self.seqs: dict[Channel, int] = {COLLECTIVES: 0}
        self.ended_ns = 0  # Of its latest operation on the library's own stream.


class Operation:
    __slots__ = ("channel", "counted", "flags", "id", "issued_ns", "seq", "started_ns", "state", "written")
    channel: Channel
    counted: Counted
    flags: int
    id: int
    issued_ns: int
    seq: int
    started_ns: int
    state: int
    written: tuple[int, ...]  # The addresses that it writes to.


class _StackKey(tuple[int, ...]):
    """Keeps its code objects alive, so that no others can come to have their addresses."""

    codes: list[CodeType]


class Recorder:
    def __init__(self, ring: RingWriter, rank: int) -> None:
        self.ring = ring
        self.rank = rank
        self.on = True
        self.open: dict[int, Operation] = {}
        self.finished = 0
        self._main_thread = threading.main_thread().ident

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
        if get_ident() == self._main_thread:
            frames, key = None, _walk(sys._getframe(own_frames - 1).f_back)
        else:
            frames = stacks.thread_frames(sys._getframe())
            key = _key_of(frames)
        ring, defined = self.ring, self.ring.defined
        operation = Operation()
        with ring.lock:
            stack, call, group = defined.get(key), defined.get(signature), defined.get(counted)
            if stack is None:
                stack = self._define_stack(key, frames or list(stacks.outwards(sys._getframe())))
            if call is None:
                call = ring.define(signature, _describe_signature(signature))
            if group is None:
                group = self.position(counted)
            operation.seq = seq = counted.seqs[channel] = counted.seqs.get(channel, 0) + 1
            operation.issued_ns = now = time_ns()
            operation.counted, operation.channel, operation.written = counted, channel, written
            operation.state, operation.flags, operation.started_ns = SCHEDULED, flags, 0
            operation.id = id_ = ring.append(group, call, stack, seq, batch, now, flags)
            self.open[id_] = operation
        return operation

    def position(self, counted: Counted) -> int:
        """Where the group is defined in the log."""
        known = self.ring.defined.get(counted)
        if known is None:
            return self.ring.define(counted, {"type": "group", **counted.group._asdict()})
        return known

    def _define_stack(self, key: tuple[int, ...], frames: list[FrameType]) -> int:
        keeper = _StackKey(key)
        keeper.codes = [frame.f_code for frame in frames]
        return self.ring.define(keeper, {"type": "stack", "frames": stacks.describe_frames(frames)})

    def start(self, operation: Operation, started_ns: int) -> None:
        with self.ring.lock:
            if operation.state == SCHEDULED:
                operation.state, operation.started_ns = STARTED, started_ns
                self.ring.update(operation.id, STARTED, operation.flags, started_ns)

    def attach(self, operation: Operation, flags: int = 0) -> None:
        """The rank has begun to wait for it."""
        with self.ring.lock:
            if operation.state <= STARTED:
                operation.flags = operation.flags & ~DETACHED | flags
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


def _walk(frame: FrameType | None) -> tuple[int, ...]:
    # Addresses and offsets, because hashing a code object and finding a line number are both slow.
    key: list[int] = []
    while frame is not None:
        key.append(id(frame.f_code))
        key.append(frame.f_lasti)
        frame = frame.f_back
    return tuple(key)


def _key_of(frames: list[FrameType]) -> tuple[int, ...]:
    return tuple([part for frame in frames for part in (id(frame.f_code), frame.f_lasti)])


def _describe_signature(signature: tuple[Any, ...]) -> dict[str, Any]:
    fields = dict(zip(Signature._fields, signature, strict=False))
    for side in ("input_dtypes", "output_dtypes"):
        fields[side] = tuple(str(dtype).removeprefix("torch.") for dtype in fields.get(side, ()))
    defaults = Signature._field_defaults
    return {"type": "signature"} | {
        name: value for name, value in fields.items() if value != defaults.get(name)
    }
