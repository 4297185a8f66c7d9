"""Making a group out of the world or another group: it is recorded, and an abort can end it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import torch.distributed as dist

from nbflight.rank.patches import Patches
from nbflight.rank.pytorch.private import c10d
from nbflight.rank.recorder import FAILED, Operation

if TYPE_CHECKING:
    from nbflight.rank.pytorch.groups import WatchedGroup
    from nbflight.rank.pytorch.world import World


def new_group(world: World, arguments: dict[str, Any], make: Callable[[], Any]) -> Any:
    world.session.aborter.admit()
    everyone, asked = tuple(range(world.session.world_size)), arguments.get("ranks")
    members = (
        everyone if asked is None else tuple(sorted(map(int, asked))) if hasattr(asked, "__len__") else ()
    )
    callers = members if arguments.get("use_local_synchronization") else everyone
    if world.session.rank not in callers:
        return make()
    with _ending(world, world.issue_setup("new_group", callers, members)):
        first = world.watch(dist.group.WORLD)
        if first is not None and first.aborted and first.group.bound_device_id is not None:
            first.rebuild()  # The new group is split off the world's communicator.
        return make()


@contextmanager
def joining(world: World, name: str, ranks: list[int], backend: str, timeout: Any) -> Iterator[None]:
    """Within ``new_group``. A world that is bound to a device splits its communicator, with every rank."""
    with ExitStack() as after:
        if getattr(dist.group.WORLD, "bound_device_id", None) is not None:
            if "nccl" in backend and name.isdigit():
                world.meetings.meet(f"split/{name}", range(world.session.world_size), timeout)
            elif world.session.in_notebook:
                # On Gloo only the outsiders would split, and with local synchronization only the members.
                # Either hangs for good, and it was not the user who bound the world.
                patches = Patches()
                after.callback(patches.undo)
                patches.wrap(c10d.module, c10d.SPLIT_SOURCE, lambda _: lambda _: None)
                if "nccl" in backend:
                    world.meetings.meet(f"split/{name}", ranks, timeout)
        yield


def split_group(parent: WatchedGroup, places: list[int], name: str, make: Callable[[], Any]) -> Any:
    """What a device mesh does in a world that is bound to a device. ``places`` are ranks in the parent."""
    world = parent.world
    world.session.aborter.admit()
    with _ending(world, world.issue_setup("split_group", parent.ranks)):
        if parent.aborted:
            parent.rebuild()
        parent.splits += 1
        purpose = f"split/{parent.name}/{parent.splits}"
        world.meetings.meet(purpose, parent.ranks, parent.timeout(), word=name)
        with world.making_groups():
            group = make()
    if group is not None:
        # Before torch 2.14 the name hashes how many groups this rank has, so the members' may differ.
        world.agreed_names[name] = world.meetings.word_of(purpose, parent.ranks[min(places)]) or name
    return group


@contextmanager
def _ending(world: World, operation: Operation | None) -> Iterator[None]:
    recorder = world.session.recorder
    try:
        yield
    except Exception as error:
        if operation is not None and isinstance(error, ValueError):
            recorder.reject(operation)
        elif operation is not None:
            recorder.finish(operation, FAILED)
        raise
    if operation is not None:
        recorder.finish(operation)
