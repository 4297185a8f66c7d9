"""Writes each group, signature and stack to the ring's log once, so that a record need only say where."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Hashable
from types import CodeType
from typing import Any, NamedTuple

from nbflight.protocol.messages import Definition, FrameRow, SignatureEntry, StackRows
from nbflight.rank import stacks
from nbflight.rank.insight import threads
from nbflight.recording.model import NONE, Group, Signature
from nbflight.recording.ring.writer import RingWriter

Channel = tuple[int, int, int]  # Sender, receiver and tag.
COLLECTIVES: Channel = (NONE, NONE, 0)
Positions = tuple[int, int, int]  # Where the log defines a group, a signature and a stack.
_MAX_KEYS = 20_000


class Counted:
    """A group, and how many operations this rank has issued on each of its channels."""

    __slots__ = ("ended_ns", "group", "seqs")

    def __init__(self, group: Group) -> None:
        self.group = group
        self.seqs: dict[Channel, int] = {COLLECTIVES: 0}
        self.ended_ns = 0  # Of its latest operation on the library's own stream.


class PastCall(NamedTuple):
    """A call that is recorded after it was made: when its CUDA graph is replayed, or once it is known of."""

    counted: Counted
    signature: tuple[Any, ...]
    channel: Channel = COLLECTIVES
    written: tuple[int, ...] = ()
    stack: tuple[FrameRow, ...] = ()
    batch: object = None  # The same object in calls that are launched together.

    def is_launched_with(self, other: PastCall) -> bool:
        return self.batch is not None and self.batch is other.batch


class _Stack(NamedTuple):
    lines: list[tuple[CodeType, int]]
    ending: StackRows  # What follows them in a thread of the user's.

    def describe(self) -> StackRows:
        return stacks.describe_lines(self.lines) + self.ending


class _KeyWithCode(tuple[object, ...]):
    """Keeps its code objects alive, so that no others can come to have their addresses."""

    stack: _Stack

    @classmethod
    def of(cls, key: tuple[object, ...], stack: _Stack) -> _KeyWithCode:
        made = cls(key)
        made.stack = stack
        return made


class Definitions:
    """Callers hold the ring's lock, except for ``current_stack``, ``change_group`` and ``forget``."""

    def __init__(self, ring: RingWriter) -> None:
        self._ring = ring
        self.unoutlined: set[tuple[str, int]] = set()  # Files and lines of new stacks, for ``Outlines``.

    def of_call(self, key: tuple[Any, ...]) -> Positions:
        """For the call that is being made. ``key`` is its group and signature, then what names its stack."""
        counted, signature, *_ = key
        stack = self._stack()
        self.make_room()
        positions = self._ring.defined[_KeyWithCode.of(key, stack)] = (
            self.of_group(counted),
            self._of_signature(signature),
            self._once(
                _KeyWithCode.of(key[2:], stack), lambda: {"type": "stack", "frames": stack.describe()}
            ),
        )
        return positions

    def of_replay(self, key: tuple[Any, ...], calls: list[PastCall]) -> tuple[object, list[Positions]]:
        """The result keeps ``calls`` alive, since their address is in the key."""
        stack = self._stack()
        outer = tuple(stack.describe())
        self.make_room()
        defined = calls, [self.of_past_call(call, outer) for call in calls]
        self._ring.defined[_KeyWithCode.of(key, stack)] = defined
        return defined

    def of_past_call(self, call: PastCall, outer: tuple[FrameRow, ...] = ()) -> Positions:
        stack = call.stack + outer
        return (
            self.of_group(call.counted),
            self._of_signature(call.signature),
            self._once(("stack", stack), lambda: {"type": "stack", "frames": list(stack)}),
        )

    def of_group(self, counted: Counted) -> int:
        return self._once(counted, lambda: {"type": "group", "fields": counted.group._asdict()})

    def change_group(self, counted: Counted, group: Group) -> None:
        """For its operations from now on."""
        if group != counted.group:
            with self._ring.lock:
                counted.group = group
                self.forget()

    def make_room(self) -> None:
        if len(self._ring.defined) > _MAX_KEYS:
            self.forget()

    def forget(self) -> None:
        """Each is then written again at its next use."""
        with self._ring.lock:
            self._ring.defined.clear()

    def current_stack(self) -> tuple[FrameRow, ...]:
        return tuple(self._stack().describe())

    def _stack(self) -> _Stack:
        stack = _Stack(stacks.lines(sys._getframe()), [])
        if threading.get_ident() != threading.main_thread().ident:
            main = stacks.continuation(stack.lines[-1][0])
            stack = _Stack(stack.lines + stacks.lines(main), [] if main else threads.describe_current())
        self.unoutlined.update((code.co_filename, line) for code, line in stack.lines)
        return stack

    def _of_signature(self, signature: tuple[Any, ...]) -> int:
        return self._once(signature, lambda: _describe_signature(signature))

    def _once(self, key: Hashable, describe: Callable[[], Definition]) -> int:
        known: int | None = self._ring.defined.get(key)
        return self._ring.define(key, describe()) if known is None else known


def _describe_signature(signature: tuple[Any, ...]) -> SignatureEntry:
    fields = dict(zip(Signature._fields, signature, strict=False))
    for side in ("input_dtypes", "output_dtypes"):
        fields[side] = tuple(str(dtype).removeprefix("torch.") for dtype in fields.get(side, ()))
    defaults = Signature._field_defaults
    changed = {name: value for name, value in fields.items() if value != defaults.get(name)}
    return SignatureEntry(type="signature", fields=changed)
