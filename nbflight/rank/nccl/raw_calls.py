"""Writes the calls that the plugin has listed to the ring.

The watchdog does it each round. So does a tap before each of its own operations, to keep the order.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from nbflight.rank.cuda import driver
from nbflight.rank.definitions import Counted, PastCall
from nbflight.rank.nccl import plugin
from nbflight.rank.recorder import LOST
from nbflight.recording.model import NONE, RAW_NCCL, UNABORTABLE, UNRECORDED, Group

if TYPE_CHECKING:
    from nbflight.rank.session import Session

_TOO_LATE = "off, because NCCL had started before nbflight, or is older than 2.28"
_OPS = {"AllGather": "all_gather_into_tensor", "ReduceScatter": "reduce_scatter_tensor"}
_MAX_GROUPS = 256


class _Batch(NamedTuple):
    id: int  # That of its first operation, or NONE if it has only one.


class RawCalls:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._state: plugin.State | None = None
        self._has_started = False
        self._awaits_nccl = False  # The plugin is offered, and NCCL has not been seen to take it.
        self._communicators_read = 0
        self._groups: dict[str, Counted] = {}  # By name.
        self._numbers: dict[int, int] = {}  # The communicator that stands for each id.
        self._batch = _Batch(NONE)  # The latest group call.

    def start(self) -> None:
        """Call it before NCCL makes its first communicator."""
        if self._has_started or not driver.is_installed():
            return
        self._has_started = True
        why = plugin.load() if self._session.settings.compiled else "NBFLIGHT_COMPILED is 0"
        self._session.describe(plugin=f"off, because {why}" if why else "on")
        if not why and (state := plugin.state) is not None and not state.is_on:
            self._state = state
            self._awaits_nccl = True
            self._communicators_read = state.communicators_seen
            state.calls_read = state.calls_seen
            state.is_on = True

    def close(self) -> None:
        plugin.BUILD.stop()
        if self._state is not None:
            self._state.is_on = False
            self._state.calls_read = self._state.calls_seen
            self._state = None

    def begin_epoch(self) -> None:
        """An abort leaves these communicators as they are, so their counts go on."""
        for counted in self._groups.values():
            group = counted.group._replace(epoch=self._session.epoch)
            self._session.recorder.definitions.change_group(counted, group)
        self._session.status.groups = [*self._session.status.groups, *self._groups.values()]

    def poll(self) -> None:
        if (state := self._state) is None:
            return
        if self._awaits_nccl and (state.communicators_seen or self._session.tracker.finished_at > 0):
            self._awaits_nccl = False
            if not state.communicators_seen:
                self._session.describe(plugin=_TOO_LATE)
        with self._session.recorder.ring.lock:
            for entry in _new(state.communicators, self._communicators_read, state.communicators_seen):
                self._communicators_read = entry.number
                if not entry.is_claimed and entry.size > 1:  # So that a member which never calls is known.
                    self._counted(_name(entry.id), ())
        self.record()

    def record(self) -> None:
        state = self._state
        if state is None or state.calls_read == state.calls_seen:
            return
        seen = state.calls_seen
        for device in {call.device for call in _new(state.calls, state.calls_read, seen)} - {NONE}:
            driver.gpu(device)  # Its first use can block in the driver, so not with the lock.
        with self._session.recorder.ring.lock:
            if state.calls_seen - state.calls_read > plugin.MAX_CALLS:
                # Without the lost calls, those that follow would be matched wrongly.
                self._session.limits.add(self, UNRECORDED, "what calls NCCL directly (it calls too often)")
                self.close()
                return
            calls = list(_new(state.calls, state.calls_read, seen))
            followed = {call.previous for call in calls}
            for call in calls:
                state.calls_read = call.number
                if not call.previous:
                    head = self._session.recorder.ring.head
                    self._batch = _Batch(head if call.number in followed else NONE)
                # One process may drive several of a communicator's ranks. It is one rank here.
                if self._numbers.setdefault(call.id, call.communicator) == call.communicator:
                    self._record(call)

    def _record(self, call: plugin.Call) -> None:
        session = self._session
        op = call.op.decode()
        name = _name(call.id)
        if op in ("Send", "Recv"):  # NCCL does not say to whom, so they cannot be matched.
            counted = self._counted(f"{name} of rank {session.rank}", (session.rank,))
            signature = _signature(f"nccl{op}", call)
        else:
            counted = self._counted(name, ())
            signature = _signature(_OPS.get(op) or re.sub(r"\B(to|[A-Z])", r"_\1", op).lower(), call)
        if counted is None:
            subject = f"a direct call to NCCL (there are over {_MAX_GROUPS} communicators)"
            session.limits.add(subject, UNRECORDED, subject)
        if counted is None or not session.recorder.on:
            return
        past = PastCall(counted, signature, batch=self._batch)
        session.limits.add(name, UNABORTABLE, f"group {name} (used without PyTorch or CuPy)")
        if call.is_captured:
            session.graphs.note(past)
            return
        operation = session.recorder.issue_past(past, self._batch.id, call.time_ns)
        if call.device < 0:
            session.recorder.finish(operation, LOST)
            return
        gpu = driver.gpu(call.device)
        launch = session.tracker.follow(operation, gpu, call.stream or 0, None)
        launch.duration = partial(_duration, gpu.has_fired, call, call.number)

    def _counted(self, name: str, ranks: tuple[int, ...]) -> Counted | None:
        if name not in self._groups and len(self._groups) < _MAX_GROUPS:
            counted = self._groups[name] = self._session.count(Group(name, "", ranks, RAW_NCCL))
            counted.group = counted.group._replace(generation=0)  # It outlives PyTorch's worlds.
        return self._groups.get(name)


def _new(entries: Any, read: int, seen: int) -> Iterator[Any]:
    """The entries after number ``read``, up to the first that is still being written."""
    for number in range(max(read, seen - len(entries)) + 1, seen + 1):
        entry = entries[(number - 1) % len(entries)]
        if entry.number != number:
            return
        yield entry


def _name(id_: int) -> str:
    return f"NCCL-{id_ >> 32:08x}"


def _signature(op: str, call: plugin.Call) -> tuple[Any, ...]:
    dtypes = (call.dtype.decode().removeprefix("nccl").lower(),)
    inputs = call.count * (call.size if op == "reduce_scatter_tensor" else 1)
    outputs = call.count * (call.size if op == "all_gather_into_tensor" else 1)
    return op, ((inputs,),), ((outputs,),), dtypes, dtypes


def _duration(has_fired: Callable[[driver.Event], bool], call: plugin.Call, number: int) -> int | None:
    """As ``Operation.duration``. No GPU is so far behind that an open call's entry is used again."""
    if call.number != number:
        return 0
    is_over = call.launched == number and (not call.event or has_fired(driver.Event(call.event)))
    return 0 if is_over else None
