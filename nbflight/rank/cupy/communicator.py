"""What programs get in place of CuPy's ``NcclCommunicator``. It stays the same object through aborts."""

from __future__ import annotations

import hashlib
import os
import sys
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

from nbflight.rank.cupy import calls
from nbflight.rank.cupy.library import Member

if TYPE_CHECKING:
    from nbflight.rank.cupy.setup import Setup


class Communicator:
    setup: ClassVar[Setup]

    def __init__(self, ndev: int, commId: Any, rank: int, *more: Any, **options: Any) -> None:
        device = sys.modules["cupy"].cuda.Device().id
        member = self.setup.member(_name(commId), rank, ndev, device)
        make = partial(self.setup.real_class, ndev, commId, rank, *more, **options)
        self._hold(member, self.setup.join(member, ndev, make), _config(more, options))

    def _hold(self, member: Member | None, real: Any, config: tuple[Any, ...] = ()) -> Communicator:
        self._member, self._unrecorded, self._splits = member, None if member else real, 0
        if member is not None:
            member.hold(real, config)
        return self

    @classmethod
    def initAll(cls, devices: Any) -> list[Communicator]:
        reals, name = cls.setup.real_class.initAll(devices), _name(os.urandom(8))
        members = [
            cls.setup.member(name, rank, len(reals), real.device_id()) for rank, real in enumerate(reals)
        ]
        return [cls.__new__(cls)._hold(member, real) for member, real in zip(members, reals, strict=True)]

    def commSplit(self, color: int, key: int, *more: Any, **options: Any) -> Communicator | None:
        parent, self._splits = self._member, self._splits + 1
        member = None
        if parent is not None and color >= 0:
            self.setup.group_start()  # It rebuilds the parent if need be.
            self.setup.group_end()
            member = Member(
                parent.library, f"{parent.name}.{self._splits}.{color}", (key, parent.real.rank_id())
            )
        real = self._real.commSplit(color, key, *more, **options)
        # NCCL gives a split its parent's configuration, unless it has its own.
        config = _config(more, options) or (parent.config if parent else ())
        return None if real is None else type(self).__new__(type(self))._hold(member, real, config)

    def destroy(self) -> None:
        self._end("destroy")

    def abort(self) -> None:
        self._end("abort")

    def _end(self, how: str) -> None:
        member, self._unrecorded, self._member = self._member, self._real, None
        if member is not None:
            member.library.release(member)
        if member is None or not member.aborted:
            getattr(self._unrecorded, how)()

    def __del__(self) -> None:
        # CuPy ends a communicator when its last reference goes, so the session must not keep one.
        if (member := vars(self).get("_member")) is not None:
            member.library.members = [other for other in member.library.members if other is not member]

    @property
    def _real(self) -> Any:
        return self._member.real if self._member else self._unrecorded

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        member = self._member
        if member is not None and name in calls.METHODS:
            return partial(self._call, member, name)
        known = {"rank_id": "index", "size": "size", "device_id": "device"}
        if member is not None and member.aborted and name in known:
            return partial(getattr, member, known[name])
        return getattr(self._real, name)

    def _call(self, member: Member, method: str, *arguments: Any, **options: Any) -> Any:
        op, names = calls.METHODS[method]
        named = dict(zip(names.split(), arguments, strict=False)) | options
        return self.setup.perform(
            member, op, named, lambda real: getattr(real, method)(*arguments, **options)
        )


def _config(more: tuple[Any, ...], options: dict[str, Any]) -> tuple[Any, ...]:
    """The NcclConfig among a call's optional arguments, as the arguments that pass it again."""
    config = more[0] if more else options.get("config")
    return () if config is None else (config,)


def _name(unique_id: Any) -> str:
    return "cupy-" + hashlib.sha256(repr(unique_id).encode()).hexdigest()[:8]
