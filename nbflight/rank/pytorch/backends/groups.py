"""A process group of the user's, which stays the same object through aborts.

Subgroup variables, device meshes, DDP and FSDP2 all hold that object. After an abort the tap sends
its operations to a rebuilt group, the ``target``.
"""

from __future__ import annotations

import time
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from nbflight.rank.pytorch.backends import trial
from nbflight.rank.pytorch.backends.backend import WatchedBackend
from nbflight.rank.pytorch.private import backends
from nbflight.rank.pytorch.tap import gate
from nbflight.rank.pytorch.tap.issuer import CudaIssuer, Issuer, issuer_for

if TYPE_CHECKING:
    from nbflight.rank.pytorch.world import World

watched: dict[Any, WatchedGroup] = {}  # By the user's object.


class WatchedGroup:
    __slots__ = ("__dict__", "boxed_target", "broken", "target")  # For the compiled tap.

    def __init__(self, world: World, group: Any, ranks: tuple[int, ...]) -> None:
        self.world = world
        self.group = self.target = group
        self.boxed_target: Any = None  # `target` for the dispatcher, once the group has been rebuilt.
        self.name: str = world.agreed_names.pop(group.group_name, group.group_name)
        self.description: str = "" if group.group_desc == "undefined" else group.group_desc
        self.ranks = ranks
        self.creation = world.creations.pop(group.group_name, backends.Creation())
        self.aborted = False
        self.broken = ""  # Why it cannot be used.
        self.dropped = False
        self.splits = 0  # In this epoch.
        self.backends: dict[str, WatchedBackend] = {}  # By name. One may serve several device types.
        self.issuers: dict[str, Issuer] = {}  # By device type.
        for device_type in backends.device_types(group):
            name = backends.name_of(group, device_type)
            if name not in self.backends:
                self.backends[name] = WatchedBackend(
                    self, backends.backend_of(group, device_type), device_type
                )
            backend = self.backends[name]
            self.issuers[device_type] = issuer_for(self, backend, device_type)
        skippable = not backends.has_native_hooks(group)
        self.fast_issuers = {
            device_type: issuer
            for device_type, issuer in self.issuers.items()
            if skippable and issuer.backend.traits.takes_short_cuts
        }

    def mark_aborted(self) -> None:
        self.aborted = True
        self.broken = ""
        self.splits = 0
        for backend in self.backends.values():
            self.world.session.stop_counting(backend.counted)
            backend.begin_epoch()
        for issuer in self.issuers.values():
            issuer.begin_epoch()

    def timeout(self) -> timedelta:
        return next(iter(self.backends.values())).timeout()

    def rebuild(self) -> None:
        """Make a new target. Blocks until all of the group's ranks call it, or another abort comes."""
        barriers = self.world.barriers
        session = self.world.session
        # A short timeout is meant for ranks that are in step. These may still be putting their state back.
        timeout = max(self.timeout(), timedelta(seconds=session.settings.rescue_wait))
        barriers.wait(f"rebuild/{self.name}", self.ranks, timeout, everyone=True)
        # Groups that were split alike off different parents have the same name.
        store = self.world.abortable(barriers.store_for(f"{self.name}/{self.ranks[0]}"))
        with self.world.making_groups():
            fresh = backends.group_like(self.group, store, self.ranks, self.creation)
        for backend in self.backends.values():
            backend.native = backends.backend_of(fresh, backend.device_type)
        boxed = fresh.boxed()
        self.target = fresh
        self.boxed_target = boxed
        self.aborted = False  # Before the trial, so that another abort ends that too.
        for backend in self.backends.values():
            if failure := trial.run(session, backend.native, self._device_for(backend), len(self.ranks)):
                self.broken = f"Group {self.name} was made again, but {failure}. Another abort tries again."
            gate.admit(self)
            self.issuers[backend.device_type].router.note_rebuilt()

    def _device_for(self, backend: WatchedBackend) -> torch.device:
        bound = self.group.bound_device_id
        gpu = self.world.session.gpu
        if bound is not None and bound.type == backend.device_type:
            return torch.device(bound)
        if gpu is not None and backend.device_type == "cuda":
            return torch.device("cuda", gpu.index)
        return torch.device(backend.device_type)

    def wait_for_gpu(self) -> None:
        """Wait for the group's open operations. NCCL's own wait, at destruction, cannot be aborted."""
        issuer = self.issuers.get("cuda")
        session = self.world.session
        if isinstance(issuer, CudaIssuer) and session.role.handles_errors:
            recorder = session.recorder
            counted = issuer.backend.counted
            while recorder.on and any(each.counted is counted for each in recorder.all_open()):
                time.sleep(0.005)
                session.guarded(session.tracker.poll)
                session.aborter.admit()

    def drop(self) -> None:
        self.dropped = True
        self.broken = (
            f"Group {self.name} was not rebuilt, because not all of its ranks have it: make it again."
        )
        for backend in self.backends.values():
            self.world.session.stop_counting(backend.counted)

    def forget(self) -> None:
        watched.pop(self.group, None)
        self.world.session.recorder.take_over()
        # The issuers refer back to this object, and PyTorch expects a destroyed group to go at once.
        for backend in self.backends.values():
            backend.end()
        # The box first. As the last reference it would join Gloo's threads with the GIL, which they may need.
        self.boxed_target = None
        self.issuers = {}
        self.fast_issuers = {}
        self.backends = {}
        self.group = self.target = None


def target_of(group: dist.ProcessGroup) -> Any:
    return watched[group].target if group in watched else group
