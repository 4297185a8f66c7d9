"""A process group of the user's, which stays the same object through aborts.

Subgroup variables, device meshes, DDP and FSDP2 all hold that object. After an abort the tap sends
its operations to a fresh group that stands behind it.
"""

from __future__ import annotations

import time
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import torch.distributed as dist

from nbflight.rank.pytorch.gloo_lane import GlooLane
from nbflight.rank.pytorch.lanes import Lane
from nbflight.rank.pytorch.nccl_lane import NcclLane
from nbflight.rank.pytorch.private import c10d

if TYPE_CHECKING:
    from nbflight.rank.pytorch.world import World

_LANES: dict[str, type[Lane]] = {"gloo": GlooLane, "nccl": NcclLane}

watched: dict[Any, WatchedGroup] = {}  # By the user's object.


class WatchedGroup:
    def __init__(self, world: World, group: Any, ranks: tuple[int, ...]) -> None:
        self.world = world
        self.group = self.target = group
        self.boxed_target: Any = None  # Set once a fresh group stands behind the user's.
        self.name: str = world.agreed_names.pop(group.group_name, group.group_name)
        self.description: str = "" if group.group_desc == "undefined" else group.group_desc
        self.ranks = ranks
        self.aborted = False
        self.broken = ""  # Why it cannot be used.
        self.dropped = False
        self.splits = 0  # In this epoch.
        self.lanes: dict[str, Lane] = {}  # By device type. Backends other than these two are left alone.
        by_name: dict[str, Lane] = {}
        for device_type in ("cpu", "cuda"):
            backend = c10d.backend_of(group, device_type)
            name = "" if backend is None else c10d.unwrapped(backend).name()
            if name in _LANES:
                self.lanes[device_type] = by_name[name] = by_name.get(name) or _LANES[name](self, backend)

    def mark_aborted(self) -> None:
        self.aborted, self.broken, self.splits = True, "", 0
        for lane in set(self.lanes.values()):
            self.world.session.stop_counting(lane.counted)
            lane.begin_epoch()

    def nccl_backend(self) -> Any:
        lane = self.lanes.get("cuda")
        return c10d.unwrapped(lane.backend) if isinstance(lane, NcclLane) and not self.aborted else None

    def timeout(self) -> timedelta:
        return c10d.timeout_of(c10d.unwrapped(next(iter(self.lanes.values())).backend))

    def rebuild(self) -> None:
        """Blocks until every member has called it, in a way that another abort can end."""
        meetings = self.world.meetings
        # A short timeout is meant for ranks that are in step. These may still be putting their state back.
        timeout = max(self.timeout(), timedelta(seconds=self.world.session.settings.rescue_wait))
        meetings.meet(f"rebuild/{self.name}", self.ranks, timeout, everyone=True)
        # Groups that were split alike off different parents have the same name.
        store = self.world.abortable(meetings.store_for(f"{self.name}/{self.ranks[0]}"))
        with self.world.making_groups():
            fresh = c10d.group_like(self.group, store, self.ranks)
        self.target, self.boxed_target = fresh, fresh.boxed()
        for device_type, lane in self.lanes.items():
            lane.backend = c10d.backend_of(fresh, device_type)
        self.aborted = False

    def wait_for_gpu(self) -> None:
        """NCCL would wait for the group's operations as it is destroyed, where no abort can free it."""
        lane, session = self.lanes.get("cuda"), self.world.session
        if isinstance(lane, NcclLane) and session.takes_over:
            recorder = session.recorder
            while recorder.on and any(each.counted is lane.counted for each in list(recorder.open.values())):
                time.sleep(0.005)
                session.guarded(session.tracker.poll)
                session.aborter.admit()

    def drop(self) -> None:
        self.dropped = True
        self.broken = (
            f"Group {self.name} was not rebuilt, because not all of its ranks have it: make it again."
        )
        for lane in self.lanes.values():
            self.world.session.stop_counting(lane.counted)

    def forget(self) -> None:
        watched.pop(self.group, None)
        # The lanes refer back to this object, and PyTorch expects a destroyed group to go at once.
        for lane in self.lanes.values():
            lane.end()
        # The box first. As the last reference it would join Gloo's threads with the GIL, which they may need.
        self.boxed_target = None
        self.lanes, self.group, self.target = {}, None, None


def target_of(group: dist.ProcessGroup) -> Any:
    return watched[group].target if group in watched else group
