"""Sees ``init_process_group`` and ``new_group``, which pass no dispatcher and can hang all the same."""

from __future__ import annotations

import inspect
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any
from urllib.parse import parse_qs, urlsplit

import torch.distributed as dist

from nbflight.rank import session as sessions
from nbflight.rank.patch_registry import Patch
from nbflight.rank.patches import Patches
from nbflight.rank.pytorch import subgroups
from nbflight.rank.pytorch.backends import groups
from nbflight.rank.pytorch.private import backends, c10d
from nbflight.rank.pytorch.store import Barriers
from nbflight.rank.pytorch.tap import kernels
from nbflight.rank.pytorch.world import World
from nbflight.rank.recorder import FAILED, Operation, warn_once
from nbflight.rank.session import Opener
from nbflight.rank.status import THREAD_PREFIX
from nbflight.recording.model import UNRECORDED

_MPI = "the world on MPI (it has no store through which ranks could meet)"


class Setup:
    def __init__(self, open_session: Opener) -> None:
        self._open_session = open_session
        self._patches = Patches()
        self._initialising: Operation | None = None
        self._patches.install(
            {
                Patch.RENDEZVOUS: self._rendezvous,
                Patch.MAKE_GROUP: self._make_group,
                Patch.SET_WORLD: self._set_world,
                Patch.NEW_GROUP: self._new_group,
            }
        )

    def remove(self) -> None:
        self._patches.undo()
        # Groups that were rebuilt work only through the tap.
        if not any(group.boxed_target or group.aborted for group in groups.watched.values()):
            forget_world()
            kernels.uninstall()

    def adopt_world(self) -> None:
        """Start recording a world that was made before ``record()`` was called."""
        if dist.is_initialized() and kernels.world is None and dist.get_backend() != "fake":
            if dist.get_backend() == "mpi":
                _leave_unrecorded(_MPI)
                return
            store = c10d.world_store()
            if world := self._open_world(_address_of(store), dist.get_rank(), dist.get_world_size()):
                world.barriers = Barriers(world.session, store)
                world.all_groups()
                _link_hosts(world, store)

    def _open_world(self, address: str, rank: int, world_size: int) -> World | None:
        try:
            if kernels.world is not None:  # The last init_process_group failed.
                kernels.world.destroy()
                kernels.world = None
            if session := self._open_session(address, rank, world_size):
                kernels.install(session.settings.compiled)
                kernels.world = World(session)
        except Exception as error:
            _leave_unrecorded(f"the world of rank {rank} ({error})")
        return kernels.world

    def _begin_init(self, address: str, rank: int, world_size: int, timeout: timedelta | None) -> None:
        if world := self._open_world(address, rank, world_size):
            self._initialising = world.issue_setup(
                "init_process_group", tuple(range(world_size)), (), timeout
            )

    @contextmanager
    def _ending_init_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self._end_init(FAILED)
            raise

    def _end_init(self, *state: int) -> None:
        if self._initialising is not None and kernels.world is not None:
            kernels.world.session.recorder.finish(self._initialising, *state)
        self._initialising = None

    def _rendezvous(self, original: Any) -> Any:
        def rendezvous(url: str, rank: int = -1, world_size: int = -1, **options: Any) -> Iterator[Any]:
            with suppress(KeyError, ValueError):  # PyTorch says what is missing.
                if not dist.is_initialized():
                    self._begin_init(*_identity(url, rank, world_size), options.get("timeout"))
            with self._ending_init_on_error():
                return iter([next(original(url, rank, world_size, **options))])

        return rendezvous

    def _make_group(self, original: Any) -> Any:
        def make_group(
            size: int, rank: int, ranks: list[int], backend: Any, store: Any, *rest: Any, **options: Any
        ) -> Any:
            def make(store: Any = store) -> Any:
                return original(size, rank, ranks, backend, store, *rest, **options)

            if backend == "mpi" and not dist.is_initialized():
                _leave_unrecorded(_MPI)
            is_world = not ranks and not dist.is_initialized() and backend not in ("fake", "mpi")
            if is_world and self._initialising is None:
                self._begin_init(_address_of(store), rank, size, options.get("timeout"))
            world = kernels.world
            name = rest[0] if rest else options.get("group_name", "")
            if world is None or world.session.closed.is_set():
                return make()
            if not (ranks or is_world):
                world.foreign.add(name)
                return make()
            timeout = options.get("timeout") or backends.default_timeout(backend)
            creation = backends.Creation(timeout, options.get("backend_options"))
            if is_world or world.session.rank in ranks:
                world.creations[name] = creation
            with self._ending_init_on_error(), world.making_groups():
                if not is_world:
                    is_bound = options.get("device_id") is not None
                    with subgroups.joining(world, name, ranks, backend, creation, is_bound):
                        return make()
                world.barriers = Barriers(world.session, store)
                world.barriers.announce()
                _link_hosts(world, store)
                made = make(world.abortable(store))
            self._end_init()
            return made

        return make_group

    def _set_world(self, original: Any) -> Any:
        def set_world(group: dist.ProcessGroup | None) -> None:
            original(group)
            if group is None and kernels.world is not None:
                kernels.world.destroy()
                forget_world()
            elif kernels.world is not None:
                kernels.world.session.guarded(kernels.world.watch_new_world, group)

        return set_world

    def _new_group(self, original: Any) -> Any:
        parameters = inspect.signature(original)

        def new_group(*arguments: Any, **options: Any) -> Any:
            world = kernels.world
            if world is None or not dist.is_initialized():
                return original(*arguments, **options)
            given = parameters.bind(*arguments, **options).arguments
            return subgroups.new_group(world, given, lambda: original(*arguments, **options))

        return new_group


def _leave_unrecorded(subject: str) -> None:
    warn_once(f"{subject} is not recorded")
    for session in sessions.active:
        session.limits.add(subject, UNRECORDED, subject)


def forget_world() -> None:
    kernels.world = None
    for group in list(groups.watched.values()):
        group.forget()


def _forget_in_child() -> None:
    # The groups are kept, since destroying one whose threads stayed in the parent would hang.
    _parents_groups.append((kernels.world, dict(groups.watched)))
    kernels.world = None
    groups.watched.clear()


_parents_groups: list[object] = []
os.register_at_fork(after_in_child=_forget_in_child)


def _identity(url: str, rank: int, world_size: int) -> tuple[str, int, int]:
    parts = urlsplit(url)
    query = {name: values[0] for name, values in parse_qs(parts.query).items()}
    if parts.scheme == "env":
        address = _address(os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"])
    else:
        address = parts.path if parts.scheme == "file" else _address(parts.hostname, parts.port)
    return (
        address,
        rank if rank >= 0 else int(query.get("rank") or os.environ["RANK"]),
        world_size if world_size > 0 else int(query.get("world_size") or os.environ["WORLD_SIZE"]),
    )


def _address(host: str | None, port: int | str | None) -> str:
    return f"{'localhost' if host in ('127.0.0.1', '::1') else host}:{port}"


def _address_of(store: dist.Store) -> str:
    """What ``_identity`` gives for the rendezvous that makes such a store."""
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    if isinstance(store, dist.TCPStore):
        return _address(store.host, store.port)
    if isinstance(store, dist.FileStore):
        return str(store.path)  # type: ignore[attr-defined]
    return str(store.compare_set("nbflight/job", "", os.urandom(8).hex()).decode())


def _link_hosts(world: World, store: Any) -> None:
    session = world.session
    if (
        session.role.follows_notebook
        or os.environ.get("LOCAL_WORLD_SIZE") == str(session.world_size)
        or session.world_size == 1
    ):
        return
    from nbflight.job.link import introduce  # Most jobs never need it.

    # A client of its own, since a store's client serves one call at a time.
    with suppress(RuntimeError):
        arguments = (session.folder, store.clone(), session.rank, session.world_size, world.destroyed)
        thread = threading.Thread(
            target=_quietly, args=(introduce, *arguments), name=f"{THREAD_PREFIX}link", daemon=True
        )
        thread.start()
        world.threads.append(thread)


def _quietly(function: Callable[..., None], *arguments: Any) -> None:
    with suppress(Exception):  # The store has gone, and with it the job.
        function(*arguments)
