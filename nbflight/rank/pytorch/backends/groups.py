"""A process group of the user's, which stays the same object through aborts.

Subgroup variables, device meshes, DDP and FSDP2 all hold that object. After an abort the tap sends
its operations to a fresh group that stands behind it.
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
from nbflight.rank.pytorch.tap.cuda_lane import CudaLane
from nbflight.rank.pytorch.tap.device_lane import DeviceLane
from nbflight.rank.pytorch.tap.host_lane import HostLane
from nbflight.rank.pytorch.tap.lanes import Lane

if TYPE_CHECKING:
    from nbflight.rank.pytorch.world import World

watched: dict[Any, WatchedGroup] = {}  # By the user's object.


def lane_kind(backend: WatchedBackend, device_type: str) -> type[Lane]:
    if device_type == "cpu" or backend.traits.on_host:
        return HostLane
    return CudaLane if device_type == "cuda" and torch.version.hip is None else DeviceLane


class WatchedGroup:
    def __init__(self, world: World, group: Any, ranks: tuple[int, ...]) -> None:
        self.world = world
        self.group = self.target = group
        self.boxed_target: Any = None  # Set once a fresh group stands behind the user's.
        self.name: str = world.agreed_names.pop(group.group_name, group.group_name)
        self.description: str = "" if group.group_desc == "undefined" else group.group_desc
        self.ranks = ranks
        self.creation = world.creations.pop(group.group_name, backends.Creation())
        self.aborted = False
        self.broken = ""  # Why it cannot be used.
        self.dropped = False
        self.splits = 0  # In this epoch.
        self.backends: dict[str, WatchedBackend] = {}  # By name. One may serve several device types.
        self.lanes: dict[str, Lane] = {}  # By device type.
        for device_type in backends.device_types(group):
            name = backends.name_of(group, device_type)
            if name not in self.backends:
                self.backends[name] = WatchedBackend(
                    self, backends.backend_of(group, device_type), device_type
                )
            backend = self.backends[name]
            self.lanes[device_type] = lane_kind(backend, device_type)(self, backend, device_type)
        skippable = not backends.has_native_hooks(group)
        self.short_cut_lanes = {
            device_type: lane
            for device_type, lane in self.lanes.items()
            if skippable and lane.backend.traits.takes_short_cuts
        }

    def mark_aborted(self) -> None:
        self.aborted, self.broken, self.splits = True, "", 0
        for backend in self.backends.values():
            self.world.session.stop_counting(backend.counted)
            backend.begin_epoch()
        for lane in self.lanes.values():
            lane.begin_epoch()

    def timeout(self) -> timedelta:
        return next(iter(self.backends.values())).timeout()

    def rebuild(self) -> None:
        """Blocks until every member has called it, in a way that another abort can end."""
        meetings, session = self.world.meetings, self.world.session
        # A short timeout is meant for ranks that are in step. These may still be putting their state back.
        timeout = max(self.timeout(), timedelta(seconds=session.settings.rescue_wait))
        meetings.meet(f"rebuild/{self.name}", self.ranks, timeout, everyone=True)
        # Groups that were split alike off different parents have the same name.
        store = self.world.abortable(meetings.store_for(f"{self.name}/{self.ranks[0]}"))
        with self.world.making_groups():
            fresh = backends.group_like(self.group, store, self.ranks, self.creation)
        for backend in self.backends.values():
            backend.native = backends.backend_of(fresh, backend.device_type)
        self.target, self.boxed_target = fresh, fresh.boxed()
        self.aborted = False  # Before the trial, so that another abort ends that too.
        for backend in self.backends.values():
            if failure := trial.run(session, backend.native, self._device_for(backend), len(self.ranks)):
                self.broken = f"Group {self.name} was made again, but {failure}. Another abort tries again."
            self.lanes[backend.device_type].admit()
            self.lanes[backend.device_type].note_rebuilt()

    def _device_for(self, backend: WatchedBackend) -> torch.device:
        bound, gpu = self.group.bound_device_id, self.world.session.gpu
        if bound is not None and bound.type == backend.device_type:
            return torch.device(bound)
        if gpu is not None and backend.device_type == "cuda":
            return torch.device("cuda", gpu.index)
        return torch.device(backend.device_type)

    def wait_for_gpu(self) -> None:
        """NCCL would wait for the group's operations as it is destroyed, where no abort can free it."""
        lane, session = self.lanes.get("cuda"), self.world.session
        if isinstance(lane, CudaLane) and session.role.handles_errors:
            recorder, counted = session.recorder, lane.backend.counted
            while recorder.on and any(each.counted is counted for each in list(recorder.open.values())):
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
        # The lanes refer back to this object, and PyTorch expects a destroyed group to go at once.
        for backend in self.backends.values():
            backend.end()
        # The box first. As the last reference it would join Gloo's threads with the GIL, which they may need.
        self.boxed_target = None
        self.lanes, self.short_cut_lanes, self.backends = {}, {}, {}
        self.group = self.target = None


def target_of(group: dist.ProcessGroup) -> Any:
    return watched[group].target if group in watched else group
