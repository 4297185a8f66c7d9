"""The ranks that share this job folder: reads their rings, watches their processes, passes on orders."""

from __future__ import annotations

import math
import os
import select
import signal
import time
from collections.abc import Container
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import psutil

from nbflight.job.folder import ENDING, JobFolder
from nbflight.monitor.local.liveness import Liveness
from nbflight.monitor.local.pipes import Pipes
from nbflight.monitor.local.probes import GpuUse, NativeStack, NativeStacks
from nbflight.protocol.messages import About, Orders, Question, RankStatus, blank_about, blank_status
from nbflight.protocol.states import RankState
from nbflight.recording.collector.rank_process import Health, ring_order
from nbflight.recording.ring import layout
from nbflight.recording.ring.reader import RingReader, RingUpdate


@dataclass
class Batch:
    """One poll of one host. Rings are known by keys that are unique across hosts."""

    updates: list[tuple[str, RingUpdate]] = field(default_factory=list)
    health: dict[str, Health] = field(default_factory=dict)  # Only what has changed.
    piped: list[int] = field(default_factory=list)  # Ranks whose named pipes were written to.
    warnings: list[str] = field(default_factory=list)
    sampled: int = 0  # The latest request for native stacks that it has answered.
    native: list[NativeStack] = field(default_factory=list)


@dataclass
class HostOrders:
    """What the job's monitor wants of every host now. Like the orders, a state and not a queue."""

    orders: Orders = field(default_factory=Orders)
    question: Question | None = None
    hurry: bool = False  # An abort is under way, so poll fast.
    end: bool = False  # End every rank, and let no launcher restart them.
    end_rings: list[str] = field(default_factory=list)  # End only the processes of these rings.
    sample: int = 0  # Counts the requests for native stacks.
    sample_ranks: list[int] = field(default_factory=list)


class LocalRank:
    def __init__(self, path: Path, key: str, folder: JobFolder) -> None:
        self.key = key
        self.reader = RingReader(path)
        self._about = blank_about(-1, 0)
        self._status = blank_status()
        self._versions = {layout.ABOUT: 0, layout.STATUS: 0}
        self.rank = self.about()["rank"]
        if self.rank < 0:
            raise ValueError("it does not say whose it is")
        self.order = ring_order(path.name, self.about())
        self.liveness = Liveness(
            self.about, self.status, self.heartbeat, path.with_suffix(layout.GIL_SUFFIX), folder.settings
        )
        self.health = Health()
        self.sent_health: Health | None = None
        self.exit_notice: int | None = None
        self.kill_at = math.inf

    def about(self) -> About:
        """It changes too: the rank adds its heartbeat thread and its GPU when it has them."""
        version = self.reader.slot_version(layout.ABOUT)
        if version != self._versions[layout.ABOUT] and (latest := self.reader.read_about()):
            self._versions[layout.ABOUT] = version
            self._about = latest
        return self._about

    def heartbeat(self) -> int:
        return self.reader.words[layout.AT_HEARTBEAT]

    def status(self) -> RankStatus:
        version = self.reader.slot_version(layout.STATUS)
        if version != self._versions[layout.STATUS] and (latest := self.reader.read_status()):
            self._versions[layout.STATUS] = version
            self._status = latest
        return self._status

    def wake_for_abort(self) -> None:
        """Help it to read its order if it is suspended, or holds the GIL in code that looks for signals."""
        order = (self.reader.read_orders() or {}).get("abort")
        progress = self.status()["abort"]
        if order and order["epoch"] > (progress["epoch"] if progress else 0):
            numbers = {"stopped": signal.SIGCONT, "gil": self.about()["abort_signal"]}
            if number := numbers.get(self.health.condition):
                self.liveness.signal(number, with_group=number == signal.SIGCONT)

    @property
    def over(self) -> bool:
        return self.liveness.gone or self.status()["state"] == RankState.EXITED


class Host:
    def __init__(self, folder: JobFolder, poller: select.poll) -> None:
        self.folder = folder
        self.ranks: dict[tuple[str, int], LocalRank] = {}  # By the name and inode of the ring.
        self._poller = poller
        self._unreadable: set[tuple[str, int]] = set()
        self._pending = Batch()
        self._pipes = Pipes(folder, self._warn)
        self._gpus = GpuUse()
        self._native = NativeStacks()
        self._kill_at = math.inf
        self._question = 0
        self.spans_hosts = False
        self._scan()
        orders = [order for rank in self.ranks.values() if (order := rank.reader.read_orders())]
        self.orders = max(orders, key=lambda order: order["abort"]["epoch"], default=Orders())

    def _warn(self, text: str) -> None:
        self._pending.warnings.append(text)

    def ranks_behind(self, descriptors: set[int]) -> set[int]:
        """The ranks whose exit notices are among the descriptors. Each notice is used once."""
        noticed = [rank for rank in self.ranks.values() if rank.exit_notice in descriptors]
        for rank in noticed:
            self._forget_exit_notice(rank)
        return {rank.rank for rank in noticed}

    def check(self, suspects: Container[int] = ()) -> None:
        """Look for new rings, and at the processes; at ``suspects`` even if their heartbeat is fresh."""
        self._scan()
        now_ns = time.time_ns()
        for rank in self.ranks.values():
            traced = self._native.is_sampling(rank.rank)
            rank.health = rank.liveness.check(rank.heartbeat(), now_ns, rank.rank in suspects, traced)
            if use := self._gpus.of(rank.about()["gpu"]):
                rank.health = replace(rank.health, gpu_use=use[0], gpu_memory_total=use[1])
            if time.monotonic() > min(self._kill_at, rank.kill_at):
                rank.liveness.signal(signal.SIGKILL, self.folder.kind.signals_groups)
        self._pending.piped = sorted({*self._pending.piped, *self._pipes.written()})

    def read(self) -> Batch:
        """All that is new. It comes after ``check``, so a rank seen gone has had its last records read."""
        batch, self._pending = self._pending, Batch()
        for rank in sorted(self.ranks.values(), key=lambda rank: rank.order):
            batch.updates.append((rank.key, rank.reader.poll()))
            if rank.health != rank.sent_health:
                batch.health[rank.key] = rank.sent_health = rank.health
        batch.sampled, batch.native = self._native.take()
        self._drop_superseded()
        return batch

    def rewind(self) -> None:
        """Read everything again, for a monitor that has heard nothing yet."""
        for rank in self.ranks.values():
            with suppress(OSError, ValueError):
                former = rank.reader
                rank.reader = RingReader(former.path)
                rank.sent_health = None
                former.close()

    def _scan(self) -> None:
        """A ring that someone has deleted stays open, since its rank still writes to it."""
        known = {name[0]: name for name in self.ranks}
        found: set[tuple[str, int]] = set()
        with suppress(FileNotFoundError), os.scandir(self.folder.path) as entries:
            rings = (entry for entry in entries if entry.name.endswith(layout.SUFFIX))
            found = {(it.name, it.inode()) for it in rings if not (it.name in known and it.is_symlink())}
        for name in found - self.ranks.keys() - self._unreadable:
            if name[0] in known:
                self._close(known[name[0]])
            try:
                self._open(name)
            except (OSError, ValueError, KeyError) as error:
                self._unreadable.add(name)
                self._warn(f"{name[0]} cannot be read, so its rank is not watched: {error}")

    def _open(self, name: tuple[str, int]) -> None:
        key = f"{self.folder.id}/{name[0]}/{name[1]}"
        rank = self.ranks[name] = LocalRank(self.folder.path / name[0], key, self.folder)
        self.spans_hosts = _spans_hosts(rank.liveness.pid, rank.about()["world_size"])
        self._pipes.serve(rank.rank, rank.about()["pipe"])
        # Learning of an end at once tells a death from the teardown that follows it, and catches
        # the exit status before the parent collects it. Where pidfd is missing, polling finds the end.
        with suppress(OSError, AttributeError):
            rank.exit_notice = os.pidfd_open(rank.liveness.pid)
            self._poller.register(rank.exit_notice, select.POLLIN)

    def _forget_exit_notice(self, rank: LocalRank) -> None:
        if rank.exit_notice is not None:
            self._poller.unregister(rank.exit_notice)
            os.close(rank.exit_notice)
            rank.exit_notice = None

    def _close(self, name: tuple[str, int]) -> None:
        rank = self.ranks.pop(name)
        self._forget_exit_notice(rank)
        rank.reader.close()

    def _drop_superseded(self) -> None:
        """Restarts must not fill the disk."""
        by_age = sorted(self.ranks.values(), key=lambda rank: rank.order)
        latest = {rank.rank: rank for rank in by_age}
        for name, rank in list(self.ranks.items()):
            if (latest[rank.rank] is not rank or rank.order[0] < by_age[-1].order[0]) and rank.over:
                rank.reader.path.with_suffix(layout.GIL_SUFFIX).unlink(missing_ok=True)
                rank.reader.path.unlink(missing_ok=True)
                self._close(name)

    def obey(self, host_orders: HostOrders) -> None:
        # A ring made later gets no orders: its process has nothing to do with an abort before it.
        if host_orders.orders and host_orders.orders != self.orders:
            for rank in self.ranks.values():
                rank.reader.write_slot(layout.ORDERS, host_orders.orders)
        self.orders = host_orders.orders
        question = host_orders.question
        if question and question["number"] != self._question:
            self._question = question["number"]
            for rank in self.ranks.values():
                rank.reader.write_slot(layout.QUESTION, question | {"asked_ns": time.time_ns()})
        for rank in self.ranks.values() if host_orders.hurry else ():
            rank.wake_for_abort()
        if host_orders.sample != self._native.request:
            wanted = [
                rank
                for rank in self.ranks.values()
                if rank.rank in host_orders.sample_ranks and not rank.over
            ]
            pids = {rank.rank: rank.liveness.pid for rank in wanted}
            self._native.start(host_orders.sample, pids, self.folder.settings.dump_deadline)
        doomed = set(host_orders.end_rings)
        for rank in self.ranks.values():
            if rank.key in doomed and rank.kill_at == math.inf:
                rank.kill_at = time.monotonic() + self.folder.settings.abort_wait
                self._terminate(rank)
        if host_orders.end:
            self.end_ranks(self.folder.settings.abort_wait)
        elif self.gone:
            self._kill_at = math.inf

    def end_ranks(self, grace_s: float) -> None:
        """SIGTERM now, and SIGKILL from a later ``check``."""
        if self._kill_at == math.inf:
            with suppress(OSError):
                (self.folder.path / ENDING).touch()
            self._kill_at = time.monotonic() + grace_s
            for rank in self.ranks.values():
                self._terminate(rank)

    def _terminate(self, rank: LocalRank) -> None:
        for number in (signal.SIGTERM, signal.SIGCONT):
            rank.liveness.signal(number, self.folder.kind.signals_groups)

    @property
    def gone(self) -> bool:
        return all(rank.liveness.gone for rank in self.ranks.values())

    @property
    def over(self) -> bool:
        """Every rank has ended, and nobody who joined has yet to open a ring."""
        if not all(rank.over for rank in self.ranks.values()):
            return False
        by_age = sorted(self.ranks.values(), key=lambda rank: rank.order)
        exits = {rank.liveness.pid: rank.status()["since_ns"] for rank in by_age}
        return all(joined_ns < exits.get(pid, 0) for pid, joined_ns in self.folder.members().items())

    def close(self) -> None:
        self._native.stop()
        self.folder.remove_pipes()


def _spans_hosts(pid: int, world_size: int) -> bool:
    """What the launcher told the rank. It is known before the world stands and the hosts are linked."""
    try:
        environment = psutil.Process(pid).environ()
        hosts = int(environment.get("SLURM_STEP_NUM_NODES", 1))
        return hosts > 1 or int(environment.get("LOCAL_WORLD_SIZE", world_size)) < world_size
    except (psutil.Error, ValueError):
        return False
