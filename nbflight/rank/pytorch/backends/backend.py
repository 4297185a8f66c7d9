"""One backend of one process group: its count of operations, its timeout, and its abort."""

from __future__ import annotations

from contextlib import suppress
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from nbflight.rank.pytorch.private import backends
from nbflight.recording.backends import traits
from nbflight.recording.model import Group

if TYPE_CHECKING:
    from nbflight.rank.pytorch.backends.groups import WatchedGroup


class WatchedBackend:
    __slots__ = ("__dict__", "counted")  # For the compiled tap.

    def __init__(self, group: WatchedGroup, native: Any, device_type: str) -> None:
        self._group = group
        self._session = group.world.session
        self.native = native  # PyTorch's object. After a rebuild, the fresh one.
        self.device_type = device_type  # The first that it serves.
        self.name = backends.name_of(group.group, device_type)
        self.traits = traits(self.name)
        self.begin_epoch()

    def begin_epoch(self) -> None:
        group = self._group
        described = Group(
            group.name, group.description, group.ranks, self.name, self.timeout().total_seconds()
        )
        self.counted = self._session.count(described)
        self.counted.seqs = group.world.past_counts.pop(self._key(), self.counted.seqs)

    def end(self) -> None:
        self._session.stop_counting(self.counted)
        self.native = None
        # A name that is a hash of the ranks is given again, and its operations' numbers must not be.
        if not self._group.name.isdigit():
            self._group.world.past_counts[self._key()] = self.counted.seqs

    def _key(self) -> tuple[int, str, str]:
        return self.counted.group.epoch, self._group.name, self.name

    @property
    def is_checked(self) -> bool:
        """True under TORCH_DISTRIBUTED_DEBUG=DETAIL, which first checks each call on a hidden Gloo group."""
        return backends.unwrapped(self.native) is not self.native

    @property
    def may_use_gloo(self) -> bool:
        """True for Gloo itself, and for a backend that may have Gloo inside."""
        return not self.traits.on_stream or self.is_checked

    def timeout(self) -> timedelta:
        return backends.timeout_of(self.native) or self._group.creation.timeout

    def note_timeout(self) -> None:
        group = self.counted.group._replace(timeout_s=self.timeout().total_seconds())
        self._session.recorder.definitions.change_group(self.counted, group)

    def error(self) -> str:
        """The name of its asynchronous error, such as "TIMEOUT", or "" if it has none or cannot say."""
        return backends.error_of(self.native) if self.traits.on_stream else ""

    def abort(self) -> None:
        with suppress(NotImplementedError):
            backends.unwrapped(self.native).abort()
