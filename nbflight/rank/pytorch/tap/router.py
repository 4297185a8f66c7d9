"""Sends operations to the backend that now serves a group, and rebuilds or connects it first if needed.

All of this runs even when recording is switched off, because the rank's peers wait for it.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from nbflight.rank.definitions import COLLECTIVES, Channel
from nbflight.rank.pytorch.private import backends

if TYPE_CHECKING:
    from nbflight.rank.pytorch.backends.backend import WatchedBackend
    from nbflight.rank.pytorch.backends.groups import WatchedGroup


class Router:
    def __init__(self, group: WatchedGroup, backend: WatchedBackend) -> None:
        self.group = group
        self.backend = backend
        self.begin_epoch()

    def begin_epoch(self) -> None:
        self.connected: set[Channel] = {COLLECTIVES}  # These need no `prepare`, unless the group is aborted.

    def note_rebuilt(self) -> None:
        """Called once the rebuilt backend has run its first collective."""

    def prepare(self, channel: Channel, in_batch: bool) -> None:
        """Make the backend ready for an operation on ``channel``. This may wait for other ranks."""
        if self.group.aborted:
            self.group.rebuild()

    def call_backend(self, method: str, arguments: tuple[Any, ...]) -> Any:
        """Looks the backend up only now, since ``prepare`` may have replaced it."""
        return getattr(self.backend.native, method)(*arguments)


class CudaRouter(Router):
    """NCCL cannot be aborted while it makes a communicator, so its ranks first wait at a barrier that can."""

    def __init__(self, group: WatchedGroup, backend: WatchedBackend) -> None:
        super().__init__(group, backend)
        # Ask PyTorch now. Later its answer would also count the communicator of a pair of ranks.
        self._lacks_communicator = backend.traits.connects_at_first_use and backends.connects_later(
            group.group, backend.native
        )

    def begin_epoch(self) -> None:
        self.connected = set()

    def note_rebuilt(self) -> None:
        self._lacks_communicator = False

    def prepare(self, channel: Channel, in_batch: bool) -> None:
        super().prepare(channel, in_batch)
        if channel not in self.connected:
            self._wait_for_peers(channel, in_batch)

    def prepare_batch(self) -> None:
        if self.group.aborted:
            self.group.rebuild()
        if self._lacks_communicator:
            self.connected.clear()  # So that the batch's first operation waits for the whole group.

    def _wait_for_peers(self, channel: Channel, in_batch: bool) -> None:
        """If the operation is about to make a communicator, wait for the other ranks of that communicator."""
        group = self.group
        traits = self.backend.traits
        is_lone_transfer = channel != COLLECTIVES and not in_batch
        is_unbound = traits.connects_at_first_use and group.target.bound_device_id is None
        if is_lone_transfer and (traits.connects_pairs or is_unbound):
            pair = sorted(channel[:2])
            group.world.barriers.wait(f"{group.name}/{pair}", pair, self.backend.timeout())
        elif self._lacks_communicator:
            group.world.barriers.wait(f"{group.name}/all", group.ranks, self.backend.timeout())
            self._lacks_communicator = False
        if is_lone_transfer or channel == COLLECTIVES:
            self.connected.add(channel)


def with_rebuilt_group(arguments: tuple[Any, ...], at: int, group: WatchedGroup) -> tuple[Any, ...]:
    """An operator's arguments, with the group at index ``at`` replaced if it was rebuilt."""
    rebuilt = group.boxed_target
    return arguments if rebuilt is None else (*arguments[:at], rebuilt, *arguments[at + 1 :])
