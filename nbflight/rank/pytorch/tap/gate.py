"""Keeps operations from being issued during an abort, or on a group that cannot be used."""

from __future__ import annotations

from typing import TYPE_CHECKING

from nbflight.errors import FlightError

if TYPE_CHECKING:
    from nbflight.rank.pytorch.backends.groups import WatchedGroup


def admit(group: WatchedGroup) -> None:
    """Raise unless an operation may be issued on ``group`` now.

    It does nothing while ``aborter.refusing`` is None and ``group.broken`` is empty, so the hot path
    tests those two itself and saves the call.
    """
    if not group.world.batching:  # NCCL cannot be aborted in the middle of a batch.
        group.world.session.aborter.admit()
    if group.broken:
        raise FlightError(group.broken)
