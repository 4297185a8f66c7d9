"""Writes a rank's operations to its ring. Knows no collective library."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Hashable, Sequence
from functools import cache
from threading import get_ident
from time import time_ns
from types import CodeType
from typing import TYPE_CHECKING, Any

from nbflight.protocol.messages import Definition, SignatureEntry, StackRows
from nbflight.protocol.states import OpFlag, OpState
from nbflight.rank import stacks
from nbflight.rank.insight import threads
from nbflight.recording.model import NONE, Group, Signature
from nbflight.recording.ring.writer import RingWriter

if TYPE_CHECKING:
    from nbflight.rank.cuda.driver import Event, Gpu

Channel = tuple[int, int, int]  # Sender, receiver and tag.
COLLECTIVES: Channel = (NONE, NONE, 0)
MAX_SITES = 20_000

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
    """An open operation. It is one object, because each allocation brings garbage collection nearer."""

    __slots__ = (
        *("channel", "counted", "flags", "id", "issued_ns", "seq", "started_ns", "state", "written"),
        *("duration", "end", "followers", "gpu", "start", "stream"),
    )
    channel: Channel
    counted: Counted
    flags: int
    id: int
    issued_ns: int
    seq: int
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


class _KeyWithCode(tuple[object, ...]):
    """Keeps its code objects alive, so that no others can come to have their addresses."""

    codes: list[CodeType]


class Recorder:
    def __init__(self, ring: RingWriter, rank: int) -> None:
        self.ring = ring
        self.rank = rank
        self.on = True
        self.open: dict[int, Operation] = {}
        self.finished = 0
        self.unoutlined: set[tuple[str, int]] = set()  # Files and lines of new stacks, for ``Outlines``.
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
        # Addresses and offsets, because hashing a code object and finding a line number are both slow.
        key: list[Any] = [counted, signature]
        frame, kernel_code = sys._getframe(own_frames - 1), self._kernel_code
        may_be_autograd = get_ident() != self._main_thread
        while True:
            outer = frame.f_back
            if outer is None and may_be_autograd:
                outer, may_be_autograd = stacks.continuation(frame), False
                if outer is None:
                    key.append(threading.current_thread().name)
            if outer is None or (code := outer.f_code) is kernel_code:
                break
            key += (id(code), outer.f_lasti)
            frame = outer
        ring, seqs, operation = self.ring, counted.seqs, Operation()
        with ring.lock:
            group, call, stack = ring.defined.get(tuple(key)) or self._define_site(key)
            operation.seq = seq = seqs[channel] = seqs.get(channel, 0) + 1
            operation.issued_ns = now = time_ns()
            operation.counted, operation.channel, operation.written = counted, channel, written
            operation.state, operation.flags, operation.started_ns = SCHEDULED, flags, 0
            operation.id = id_ = ring.append(group, call, stack, seq, batch, now, flags)
            self.open[id_] = operation
        return operation

    def _define_site(self, key: list[Any]) -> tuple[int, int, int]:
        """The positions of a group, a signature and a stack, each defined only if it is new."""
        ring, (counted, signature, *stack) = self.ring, key
        frames = list(stacks.outwards(sys._getframe()))
        ending: StackRows = []
        if get_ident() != self._main_thread:
            main = stacks.continuation(frames[-1])
            frames += stacks.outwards(main)
            ending = [] if main else threads.describe_current()
        self.unoutlined.update((frame.f_code.co_filename, frame.f_lineno or 0) for frame in frames)
        site_key, stack_key = _KeyWithCode(key), _KeyWithCode(stack)
        site_key.codes = stack_key.codes = [frame.f_code for frame in frames]
        if len(ring.defined) > MAX_SITES:
            ring.defined.clear()
        site = ring.defined[site_key] = (
            self.position(counted),
            self._define(signature, lambda: _describe_signature(signature)),
            self._define(
                stack_key, lambda: {"type": "stack", "frames": stacks.describe_frames(frames) + ending}
            ),
        )
        return site

    def _define(self, key: Hashable, describe: Callable[[], Definition]) -> int:
        known: int | None = self.ring.defined.get(key)
        return self.ring.define(key, describe()) if known is None else known

    def position(self, counted: Counted) -> int:
        """Where the group is defined in the log."""
        return self._define(counted, lambda: {"type": "group", "fields": counted.group._asdict()})

    def set_timeout(self, counted: Counted, timeout_s: float) -> None:
        """For the group's operations from now on."""
        if timeout_s == counted.group.timeout_s:
            return
        with self.ring.lock:
            counted.group = counted.group._replace(timeout_s=timeout_s)
            defined = self.ring.defined
            for key in [
                key for key in defined if key is counted or (isinstance(key, tuple) and counted in key[:1])
            ]:
                del defined[key]

    def start(self, operation: Operation, started_ns: int) -> None:
        with self.ring.lock:
            if operation.state == SCHEDULED:
                operation.state, operation.started_ns = STARTED, started_ns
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


def _describe_signature(signature: tuple[Any, ...]) -> SignatureEntry:
    fields = dict(zip(Signature._fields, signature, strict=False))
    for side in ("input_dtypes", "output_dtypes"):
        fields[side] = tuple(str(dtype).removeprefix("torch.") for dtype in fields.get(side, ()))
    defaults = Signature._field_defaults
    changed = {name: value for name, value in fields.items() if value != defaults.get(name)}
    return SignatureEntry(type="signature", fields=changed)
