"""What programs get in place of CuPy's ``NcclCommunicator``. It stays the same object through aborts."""

from __future__ import annotations

import hashlib
import os
import sys
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

from nbflight.rank.cupy import calls
from nbflight.rank.cupy.library import Endpoint

if TYPE_CHECKING:
    from nbflight.rank.cupy.setup import Setup


class Communicator:
    setup: ClassVar[Setup]

    def __init__(self, ndev: int, commId: Any, rank: int, *more: Any, **options: Any) -> None:
        device = sys.modules["cupy"].cuda.Device().id
        endpoint = self.setup.endpoint(_name(commId), rank, ndev, device)
        make = partial(self.setup.real_class, ndev, commId, rank, *more, **options)
        self._hold(endpoint, self.setup.join(endpoint, ndev, make), _config(more, options))

    def _hold(self, endpoint: Endpoint | None, real: Any, config: tuple[Any, ...] = ()) -> Communicator:
        self._endpoint = endpoint
        self._unrecorded = None if endpoint else real
        self._splits = 0
        if endpoint is not None:
            endpoint.hold(real, config)
        return self

    @classmethod
    def initAll(cls, devices: Any) -> list[Communicator]:
        reals = cls.setup.real_class.initAll(devices)
        name = _name(os.urandom(8))
        endpoints = [
            cls.setup.endpoint(name, rank, len(reals), real.device_id()) for rank, real in enumerate(reals)
        ]
        return [
            cls.__new__(cls)._hold(endpoint, real) for endpoint, real in zip(endpoints, reals, strict=True)
        ]

    def commSplit(self, color: int, key: int, *more: Any, **options: Any) -> Communicator | None:
        parent = self._endpoint
        self._splits += 1
        endpoint = None
        if parent is not None and color >= 0:
            self.setup.group_start()  # It rebuilds the parent if need be.
            self.setup.group_end()
            endpoint = Endpoint(
                parent.library, f"{parent.name}.{self._splits}.{color}", (key, parent.real.rank_id())
            )
        real = self._real.commSplit(color, key, *more, **options)
        # NCCL gives a split its parent's configuration, unless it has its own.
        config = _config(more, options) or (parent.config if parent else ())
        return None if real is None else type(self).__new__(type(self))._hold(endpoint, real, config)

    def destroy(self) -> None:
        self._end("destroy")

    def abort(self) -> None:
        self._end("abort")

    def _end(self, how: str) -> None:
        endpoint = self._endpoint
        self._unrecorded = self._real
        self._endpoint = None
        if endpoint is not None:
            endpoint.library.release(endpoint)
        if endpoint is None or not endpoint.aborted:
            getattr(self._unrecorded, how)()

    def __del__(self) -> None:
        # CuPy ends a communicator when its last reference goes, so the session must not keep one.
        if (endpoint := vars(self).get("_endpoint")) is not None:
            endpoint.library.endpoints = [
                other for other in endpoint.library.endpoints if other is not endpoint
            ]

    @property
    def _real(self) -> Any:
        return self._endpoint.real if self._endpoint else self._unrecorded

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        endpoint = self._endpoint
        if endpoint is not None and name in calls.METHODS:
            return partial(self._call, endpoint, name)
        known = {"rank_id": "index", "size": "size", "device_id": "device"}
        if endpoint is not None and endpoint.aborted and name in known:
            return partial(getattr, endpoint, known[name])
        return getattr(self._real, name)

    def _call(self, endpoint: Endpoint, method: str, *arguments: Any, **options: Any) -> Any:
        op, names = calls.METHODS[method]
        named = dict(zip(names.split(), arguments, strict=False)) | options
        return self.setup.perform(
            endpoint, op, named, lambda real: getattr(real, method)(*arguments, **options)
        )


def _config(more: tuple[Any, ...], options: dict[str, Any]) -> tuple[Any, ...]:
    """The NcclConfig among a call's optional arguments, as the arguments that pass it again."""
    config = more[0] if more else options.get("config")
    return () if config is None else (config,)


def _name(unique_id: Any) -> str:
    return "cupy-" + hashlib.sha256(repr(unique_id).encode()).hexdigest()[:8]
