"""What the tap asks of a recorder. A recorder never issues, delays or redirects an operation."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any

from nbflight.rank.definitions import Channel
from nbflight.rank.recorder import Operation

if TYPE_CHECKING:
    from torch.distributed import Work

    from nbflight.rank.pytorch.backends.backend import WatchedBackend
    from nbflight.rank.pytorch.backends.groups import WatchedGroup

# The fields of calls.Call, as a plain tuple, which is quicker to make.
Call = tuple[tuple[Any, ...], Channel, bool, tuple[int, ...]]

# The stack walk skips Recorder.issue, CallRecorder.before, Issuer.run and the function that intercepted.
OWN_FRAMES = 4


class CallRecorder(ABC):
    """Records the operations of one backend on one type of device."""

    # True if operations run in the host's threads. A send then matches only the recv that has its tag.
    on_host = False

    def __init__(self, group: WatchedGroup, backend: WatchedBackend, device_type: str) -> None:
        self.group = group
        self.backend = backend
        self.device_type = device_type
        self.world = group.world
        self.session = group.world.session
        self.recorder = self.session.recorder
        self.batch: list[Operation] | None = None  # The operations of the open batch, if there is one.
        self.begin_epoch()

    def begin_epoch(self) -> None:  # noqa: B027 - optional.
        """Called at the start and after each abort."""

    def can_repeat(self, call: Call) -> bool:
        """True if the compiled tap can record a collective like this one, which has just been issued."""
        return False

    def even_sizes(self, signature: tuple[Any, ...]) -> tuple[int, list[tuple[int, ...]]]:
        """As ``size_table.even_sizes``, where the ranks' sizes are compared."""
        return 0, []

    @abstractmethod
    def before(self, call: Call, device: int) -> Operation | None:
        """Record a call that is about to be issued. Returns None if there is nothing more to record."""

    @abstractmethod
    def after(self, operation: Operation, work: Work | None, asynchronous: bool) -> None:
        """The backend has accepted the call. Arrange to learn when it ends."""

    def follow(self, operation: Operation, work: Work | None, asynchronous: bool) -> None:
        """As ``after``, for a call that is no part of whatever batch is open now."""
        self.after(operation, work, asynchronous)

    @abstractmethod
    def raised(self, operation: Operation, error: Exception) -> None:
        """The call has raised. Record it as failed, or as rejected if it was never issued."""
