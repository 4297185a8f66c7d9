"""Issuing an operation on one backend for one type of device, and recording that."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from nbflight.errors import FlightError
from nbflight.rank.pytorch.private import c10d
from nbflight.rank.recorder import COLLECTIVES, DETACHED, Channel, Operation

if TYPE_CHECKING:
    from nbflight.rank.pytorch.backends.backend import WatchedBackend
    from nbflight.rank.pytorch.backends.groups import WatchedGroup

# The fields of calls.Call: signature, channel, asynchronous, written.
Call = tuple[tuple[Any, ...], Channel, bool, tuple[int, ...]]

OWN_FRAMES = 4  # The recorder, before, perform and the tap. Walking a frame is not free.


class Lane:
    has_tags = False  # Whether a send meets only the recv that has its tag.

    def __init__(self, group: WatchedGroup, backend: WatchedBackend, device_type: str) -> None:
        self.group = group
        self.backend = backend
        self.device_type = device_type
        self.world = group.world
        self.session = group.world.session
        self.recorder = self.session.recorder
        self.begin_epoch()

    def begin_epoch(self) -> None:
        self._connected: set[Channel] = set()

    def note_rebuilt(self) -> None:
        """The fresh backend has carried out one collective."""

    def admit(self) -> None:
        if not self.world.batching:
            self.session.aborter.admit()
        if self.group.broken:
            raise FlightError(self.group.broken)

    def perform(self, call: Call, device: int, detached: bool, issue: Callable[[], Any], boxed: bool) -> Any:
        """Run ``issue``, which returns the Work or, if ``boxed``, what the dispatcher's operator does."""
        recorder, group, noted = self.recorder, self.group, None
        if self.session.aborter.refusing is not None or group.broken:
            self.admit()
        try:
            if recorder.on:
                noted = self.before(call, device)
        except Exception as error:
            recorder.switch_off(error)
        # Again, because recording an event waits while the launch queue is full, and an abort may have come.
        if self.session.aborter.refusing is not None or group.broken:
            self.admit()
        try:
            if group.aborted:
                group.rebuild()
            if call[1] not in self._connected:
                self.connect(call[1])
            result = issue()
        except Exception as error:
            if noted is not None:
                self.raised(noted, error)
            raise
        try:
            if noted is not None:
                self.after(noted, _work_in(result) if boxed else result, call[2])
                # Only now: the call itself can block, while NCCL connects.
                if detached and not self.world.batching:
                    recorder.flag(noted, DETACHED)
        except Exception as error:
            recorder.switch_off(error)
        return result

    def perform_plain(
        self, signature: tuple[Any, ...], output: Any, method: str, arguments: tuple[Any, ...]
    ) -> Any:
        """Call the backend itself. The last argument holds the options."""
        asynchronous = arguments[-1].asyncOp
        call = (signature, COLLECTIVES, asynchronous, (output.data_ptr(),))

        def issue() -> Any:
            return getattr(self.backend.native, method)(*arguments)

        return self.perform(call, output.get_device(), asynchronous, issue, False)

    def connect(self, channel: Channel) -> None:
        """Before a channel's first operation. Runs whether or not the recorder is on: peers count on it."""

    def before(self, call: Call, device: int) -> Operation | None:
        raise NotImplementedError

    def after(self, noted: Operation, work: Any, asynchronous: bool) -> None:
        raise NotImplementedError

    def raised(self, noted: Operation, error: Exception) -> None:
        raise NotImplementedError


def _work_in(result: Any) -> Any:
    boxed = result[-1] if isinstance(result, tuple) else result
    return None if boxed is None else c10d.Work.unbox(boxed)
