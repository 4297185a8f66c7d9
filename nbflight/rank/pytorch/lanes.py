"""One backend of one process group: issuing an operation on it, and recording that."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from nbflight.errors import FlightError
from nbflight.rank.pytorch.private import c10d
from nbflight.rank.recorder import COLLECTIVES, DETACHED, Channel, Operation
from nbflight.recording.model import Group

if TYPE_CHECKING:
    from nbflight.rank.pytorch.groups import WatchedGroup

# The fields of calls.Call: signature, channel, asynchronous, written.
Call = tuple[tuple[Any, ...], Channel, bool, tuple[int, ...]]

OWN_FRAMES = 4  # The recorder, before, perform and the tap. Walking a frame is not free.


class Lane:
    name: str

    def __init__(self, group: WatchedGroup, backend: Any) -> None:
        self.group = group
        self.world = group.world
        self.session = session = group.world.session
        self.recorder = session.recorder
        self.backend = backend
        self.begin_epoch()

    def begin_epoch(self) -> None:
        group = self.group
        self.counted = self.session.count(Group(group.name, group.description, group.ranks, self.name))
        self.note_timeout()
        self.counted.seqs = self.world.past_counts.pop(self._key(), self.counted.seqs)
        self._connected: set[Channel] = set()

    @property
    def is_checked(self) -> bool:
        """Under TORCH_DISTRIBUTED_DEBUG=DETAIL each operation is first compared, on a hidden Gloo group."""
        return c10d.unwrapped(self.backend) is not self.backend

    def note_timeout(self) -> None:
        self.recorder.set_timeout(self.counted, c10d.timeout_of(c10d.unwrapped(self.backend)).total_seconds())

    def end(self) -> None:
        self.session.stop_counting(self.counted)
        self.backend = None
        # A name that is a hash of the ranks is given again, and its operations' numbers must not be.
        if not self.group.name.isdigit():
            self.world.past_counts[self._key()] = self.counted.seqs

    def _key(self) -> tuple[Any, ...]:
        return self.counted.group.epoch, self.group.name, self.name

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
        return self.perform(
            call, output.get_device(), asynchronous, lambda: getattr(self.backend, method)(*arguments), False
        )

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
