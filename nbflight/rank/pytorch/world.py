"""The process groups of one ``init_process_group``, as a library of the rank's session."""

from __future__ import annotations

import os
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta
from functools import cached_property, partial
from types import FrameType

import torch
from torch.distributed import ProcessGroup, Store

from nbflight.protocol.checks import Check
from nbflight.protocol.inspection import RankValue
from nbflight.protocol.messages import StackRows
from nbflight.protocol.recovery import RankReport
from nbflight.rank import patches, stacks
from nbflight.rank.abort.aborter import Aborter, in_parallel
from nbflight.rank.definitions import Channel, Counted
from nbflight.rank.environment import ERROR_HANDLING_OFF, abortable_environment, environment
from nbflight.rank.insight.trail import Trail
from nbflight.rank.library import Library
from nbflight.rank.nccl import plugin
from nbflight.rank.patch_registry import Patch
from nbflight.rank.pytorch import inspection, loader_workers
from nbflight.rank.pytorch.backends import gloo_sockets, groups
from nbflight.rank.pytorch.backends.backend import WatchedBackend
from nbflight.rank.pytorch.backends.groups import WatchedGroup
from nbflight.rank.pytorch.private import backends, c10d, models
from nbflight.rank.pytorch.recovery.recovery import Recovery
from nbflight.rank.pytorch.store import AbortableStore, Barriers
from nbflight.rank.pytorch.tap import compiled, kernels
from nbflight.rank.pytorch.tap.issuer import CudaIssuer
from nbflight.rank.pytorch.tap.size_table import SizeTable
from nbflight.rank.pytorch.tap.works import Works
from nbflight.rank.pytorch.values.checks import Checks
from nbflight.rank.recorder import FAILED, Operation
from nbflight.rank.session import Session
from nbflight.recording.model import SETUP, UNABORTABLE, UNRECORDED, Group, Signature

_EXIT_WAIT_S = 1.0

# The signal can arrive inside a compiled model, where torch.compile would take up its handler too.
c10d.untraced(Aborter.on_signal)
for _callback in (Trail.on_start, Trail.on_branch, Trail.on_line):
    c10d.untraced(_callback)
c10d.untraced(patches.FORWARDER, callees_too=False)


class World(Library):
    __slots__ = ("batching", "checks")  # For the compiled tap.
    barriers: Barriers  # Set as soon as there is a store.

    def __init__(self, session: Session) -> None:
        self.session = session
        self.works = Works(session)
        self.recovery = Recovery(session, self.note_memory)
        self.checks: Checks | None = None
        self.batching = 0  # Open batches. NCCL cannot be left in the middle of one.
        self.past_counts: dict[tuple[int, str, str], dict[Channel, int]] = {}  # Of destroyed groups.
        self.agreed_names: dict[str, str] = {}  # Of groups that are yet to be watched, by this rank's name.
        self.creations: dict[str, backends.Creation] = {}  # Likewise.
        # Names of second worlds, as made to send weights to an inference server. Their ranks are not ours.
        self.foreign: set[str] = set()
        self.destroyed = threading.Event()
        self.threads: list[threading.Thread] = []  # They end when `destroyed` is set.
        self._stores: list[AbortableStore] = []  # C++ holds them without keeping their Python half alive.
        self._setups: dict[tuple[str, tuple[int, ...]], Counted] = {}
        self._unwatched: weakref.WeakSet[ProcessGroup] = weakref.WeakSet()
        self._limited: dict[
            int | str, weakref.ref[ProcessGroup]
        ] = {}  # Subgroups that have a limit, by its key.
        if not session.libraries:
            session.limits.end_all()  # Those of the world before.
        if session.role.handles_errors and session.folder.kind.survives_abort:
            os.environ.update(abortable_environment())
        session.libraries = [*session.libraries, self]
        session.describe(library=_versions(), tap=kernels.description)
        session.guarded(session.raw_calls.start)
        self.compiled = kernels.native and compiled.CompiledTap(kernels.native, self)
        self._patches = patches.Patches()
        self._patches.install(
            {Patch.LOADER_WORKER: partial(loader_workers.WatchedWorker, session.folder.path)}
        )
        self.switch_checks(session.value_checks)

    def switch_checks(self, wanted: tuple[Check, ...]) -> None:
        self.session.value_checks = wanted  # For the next world too.
        if self.checks is not None:
            self.checks.switch(wanted)
        elif wanted:
            self.checks = Checks(self.session, wanted)

    @cached_property
    def size_table(self) -> SizeTable:
        return SizeTable(self.session.folder.path)

    def watch(self, group: ProcessGroup, ranks: tuple[int, ...] | None = None) -> WatchedGroup | None:
        """Start recording a group, unless that is already done. Returns None if it cannot be recorded."""
        if group in groups.watched or group in self._unwatched:
            return groups.watched.get(group)
        ranks = ranks or c10d.ranks_of(group)
        if ranks is None or (name := c10d.name_of(group)) in self.foreign:
            return None
        if backends.bypasses_dispatcher(group):
            self._leave_unrecorded(
                group, f"group {name} (class {type(group).__name__}, which bypasses the tap)"
            )
        elif backends.is_reconfigurable(group):
            self._leave_unrecorded(group, f"group {name} (reconfigurable, so its members can change)")
        else:
            known = groups.watched[group] = WatchedGroup(self, group, ranks)
            if unsure := [each.name for each in known.backends.values() if not each.traits.can_abort]:
                self._add_limit(group, UNABORTABLE, f"group {known.name} (backend {', '.join(unsure)})")
        return groups.watched.get(group)

    def watch_new_world(self, group: ProcessGroup) -> None:
        """Check a new world at once, because one that bypasses the tap would never be seen again."""
        if backends.bypasses_dispatcher(group):
            self.watch(group, tuple(range(self.session.world_size)))

    def note_use_of_unwatched(self, group: ProcessGroup) -> None:
        """An operation was issued on a group for which ``watch`` gives None."""
        if group in self._unwatched:
            return
        if c10d.ranks_of(group) is None:
            self._leave_unrecorded(group, "a group that torch.distributed does not list")
        else:
            self._leave_unrecorded(group, f"group {c10d.name_of(group)} (a second world)")

    def _leave_unrecorded(self, group: ProcessGroup, subject: str) -> None:
        self._unwatched.add(group)
        self._add_limit(group, UNRECORDED, subject)

    def _add_limit(self, group: ProcessGroup, kind: str, subject: str) -> None:
        """Note what nbflight cannot do for a group. The note ends with a subgroup, but not with the world."""
        key = id(group) if c10d.ranks_of(group) else subject
        self.session.limits.add(key, kind, subject)
        if c10d.ranks_of(group) and group is not torch.distributed.group.WORLD:
            self._limited[key] = weakref.ref(group)

    def _end_limits_of_destroyed_groups(self) -> None:
        for key, group in list(self._limited.items()):
            if c10d.ranks_of(group()) is None and torch.distributed.is_initialized():
                self.session.limits.end(key)
                del self._limited[key]

    def all_groups(self) -> list[WatchedGroup]:
        return [group for group in map(self.watch, c10d.groups()) if group and not group.dropped]

    def batching_issuer(self, group: ProcessGroup, device: torch.device) -> CudaIssuer | None:
        known = self.watch(group)
        issuer = None if known is None else known.issuers.get(device.type)
        return issuer if isinstance(issuer, CudaIssuer) else None

    def issue_setup(
        self, op: str, ranks: tuple[int, ...], members: tuple[int, ...] = (), timeout: timedelta | None = None
    ) -> Operation | None:
        """A call that makes a group is counted in a stand-in group of the ranks that must call it."""
        recorder = self.session.recorder
        if not recorder.on:
            return None
        try:
            if (op, ranks) not in self._setups:
                timeout_s = timeout.total_seconds() if timeout else 0.0
                self._setups[op, ranks] = self.session.count(Group(op, "", ranks, SETUP, timeout_s))
            operation = recorder.issue(self._setups[op, ranks], Signature(op, members=members))
            recorder.start(operation, operation.issued_ns)
        except Exception as error:
            recorder.switch_off(error)
            return None
        return operation

    def abortable(self, store: Store) -> Store:
        # PyTorch's own watchdog threads use the store, and must not come to need the GIL for it.
        if not self.session.role.handles_errors:
            return store
        self._stores.append(AbortableStore(self.session, store))
        return self._stores[-1]

    @contextmanager
    def making_groups(self) -> Iterator[None]:
        """NCCL groups read their error handling from the environment when they are made."""
        with environment(ERROR_HANDLING_OFF if self.session.role.handles_errors else {}), plugin.claiming():
            yield

    def poll(self) -> None:
        self.works.poll()
        if self.checks is not None:
            self.checks.poll()

    def check(self) -> None:
        self._end_limits_of_destroyed_groups()
        self.recovery.steps.poll()
        if self.session.tracker.busy and self.session.aborter.refusing is None:
            for group in list(groups.watched.values()):
                for backend in () if group.aborted else list(group.backends.values()):
                    self._check_backend(group, backend)

    def _check_backend(self, group: WatchedGroup, backend: WatchedBackend) -> None:
        error = backend.error()
        if error == "COMM_ERROR":
            self.session.report_error(f"Asynchronous NCCL error in group {group.name}")
        elif error == "TIMEOUT" and self._pytorch_aborts():
            self._fail_open(backend.counted)
        elif error == "TIMEOUT" and backend.traits.timeout_breaks_group:
            self.session.report_error(f"Timeout in group {group.name} ({backend.name})", breaks_group=True)

    def _pytorch_aborts(self) -> bool:
        return (
            not self.session.role.handles_errors and os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING") != "0"
        )

    def _fail_open(self, counted: Counted) -> None:
        """Mark a group's open operations as failed. Once PyTorch aborts the group they look completed."""
        for operation in self.session.recorder.all_open():
            if operation.counted is counted:
                self.session.recorder.finish(operation, FAILED)

    def note_memory(self) -> None:
        if self.session.gpu is not None:
            self.session.gpu_memory = torch.cuda.memory_reserved(self.session.gpu.index)

    def must_finish(self, frame: FrameType | None) -> bool:
        return self.batching > 0 or self.recovery.steps.is_stepping(frame)

    def begin_cell(self) -> None:
        self.recovery.forget_inventory()
        self.recovery.training.begin_cell()
        if self.checks is not None:
            self.checks.training.begin_cell()

    def note_interruption(self, frame: FrameType | None) -> None:
        """An exception inside a DataLoader can leave a message from a worker half read."""
        for caller in stacks.outwards(frame):
            if caller.f_globals.get("__name__") == torch.utils.data.DataLoader.__module__:
                models.abandon_workers(caller.f_locals.get("self"))

    def rescue(self) -> None:
        self.recovery.rescue(has_other_device=self.works.has_queued)

    def cut(self) -> None:
        kernels.forward_undispatched()
        everything = self.all_groups()
        live = [backend for group in everything if not group.aborted for backend in group.backends.values()]
        cuts = [backend.abort for backend in live if not backend.traits.on_host]
        if any(backend.may_use_gloo for group in everything for backend in group.backends.values()):
            cuts.append(gloo_sockets.cut)
        self._setups.clear()
        self.works.has_failed = False
        for group in everything:
            group.mark_aborted()
        # In parallel with the aborts, since a replay may be stuck.
        resets = [graph.reset for graph in self.session.graphs.take_aborted()]
        self.recovery.graphs_reset += len(resets)
        in_parallel([*cuts, *resets])

    def restore(self, written: list[int]) -> None:
        c10d.forget_batches()
        self.recovery.restore(written)

    def recover(self) -> RankReport | None:
        return None if self.recovery.report is None else self.recovery.reset_alone()

    def stuck_worker(self) -> StackRows:
        return loader_workers.stuck_worker(self.session.folder.path)

    def inspecting(self) -> AbstractContextManager[object]:
        return inspection.inspecting()

    def describe_tensor(self, value: object, is_brief: bool) -> RankValue | None:
        return inspection.describe_tensor(value, is_brief)

    def drain(self) -> None:
        # A slower peer may still need this rank for an operation that it never waited for.
        while self.works.has_callbacks():
            time.sleep(0.01)

    def close(self) -> None:
        self._stop()
        if not self.settle_callbacks():
            gloo_sockets.cut()
            self.settle_callbacks()

    def _stop(self) -> None:
        self.destroyed.set()
        compiled.build().stop()
        if self.compiled is not None:
            self.compiled.close()
            self.compiled = None
        if self.checks is not None:
            self.checks.close()
        self._patches.undo()
        self.recovery.close()
        for thread in self.threads:
            thread.join(_EXIT_WAIT_S)

    def settle_callbacks(self) -> bool:
        deadline = time.monotonic() + _EXIT_WAIT_S
        while self.works.has_callbacks() and time.monotonic() < deadline:
            time.sleep(0.01)
        return not self.works.has_callbacks()

    def destroy(self) -> None:
        """The user has destroyed the world. The session goes on, for the next one."""
        session = self.session
        session.guarded(session.snapshots.take_at_end)
        self._stop()
        self.settle_callbacks()
        session.poll()
        session.libraries = [library for library in session.libraries if library is not self]
        for counted in self._setups.values():
            session.stop_counting(counted)
        session.generation += 1
        # Holding the store would keep its port, and its old keys, from the next world.
        vars(self).pop("barriers", None)
        for store in self._stores:
            store.inner = None


def _versions() -> str:
    nccl = torch.cuda.nccl.version() if torch.distributed.is_nccl_available() else ()
    return f"torch {torch.__version__}" + (f", NCCL {'.'.join(map(str, nccl))}" if nccl else "")
