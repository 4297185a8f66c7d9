"""Making a group out of the world or another group: it is recorded, and an abort can end it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import torch.distributed as dist

from nbflight.rank.patch_registry import Patch
from nbflight.rank.patches import Patches
from nbflight.rank.pytorch.private import backends
from nbflight.rank.recorder import FAILED, Operation
from nbflight.recording.backends import traits

if TYPE_CHECKING:
    from nbflight.rank.pytorch.backends.groups import WatchedGroup
    from nbflight.rank.pytorch.world import World


def new_group(world: World, arguments: dict[str, Any], make: Callable[[], Any]) -> Any:
    world.session.aborter.admit()
    everyone = tuple(range(world.session.world_size))
    asked = arguments.get("ranks")
    members = (
        everyone if asked is None else tuple(sorted(map(int, asked))) if hasattr(asked, "__len__") else ()
    )
    callers = members if arguments.get("use_local_synchronization") else everyone
    if world.session.rank not in callers:
        return make()
    with _ending(world, world.issue_setup("new_group", callers, members)):
        first = None if dist.group.WORLD is None else world.watch(dist.group.WORLD)
        if first is not None and first.aborted and first.group.bound_device_id is not None:
            first.rebuild()  # The new group is split off the world's communicator.
        group = make()
    if isinstance(group, dist.ProcessGroup):
        world.session.guarded(world.watch, group)  # Now, since one that bypasses the tap is not seen again.
    return group


@contextmanager
def joining(
    world: World, name: str, ranks: list[int], backend: str, creation: backends.Creation, is_bound: bool
) -> Iterator[None]:
    """Within ``new_group``: if NCCL is about to make a communicator, first wait for its other ranks."""
    gpu_backend = traits(backends.built_name(backends.asked_names(backend).get("cuda", "gloo")))
    splits = backends.would_split(backend, creation.options)
    with ExitStack() as after:
        if splits and not gpu_backend.on_host and name.isdigit():
            world.barriers.wait(f"split/{name}", range(world.session.world_size), creation.timeout)
        elif splits and world.session.role.follows_notebook:
            # On Gloo only the outsiders would split, and with local synchronization only the members.
            # Either hangs for good, and it was not the user who bound the world.
            patches = Patches()
            after.callback(patches.undo)
            patches.install({Patch.SPLIT_SOURCE: lambda _: lambda *_: None})
            splits = False
        connects = (is_bound or gpu_backend.connects_when_made) and not backends.is_lazy(creation.options)
        if not splits and gpu_backend.on_stream and connects and world.session.rank in ranks:
            world.barriers.wait(f"split/{name}", ranks, creation.timeout)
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
        world.barriers.wait(purpose, parent.ranks, parent.timeout(), value=name)
        with world.making_groups():
            group = make()
    if group is not None:
        # Before torch 2.14 the name hashes how many groups this rank has, so the members' may differ.
        world.agreed_names[name] = world.barriers.value_of(purpose, parent.ranks[min(places)]) or name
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
