"""The process groups of one ``init_process_group``, as a library of the rank's session."""

from __future__ import annotations

import os
import threading
import time
from contextlib import AbstractContextManager
from datetime import timedelta
from functools import cached_property
from types import FrameType
from typing import Any

import torch

from nbflight.rank.abort import Aborter, together
from nbflight.rank.environment import ERROR_HANDLING_OFF, environment
from nbflight.rank.pytorch import gloo_sockets, graphs, groups, tap
from nbflight.rank.pytorch.groups import WatchedGroup
from nbflight.rank.pytorch.private import c10d
from nbflight.rank.pytorch.recovery import Recovery
from nbflight.rank.pytorch.size_board import SizeBoard
from nbflight.rank.pytorch.store import AbortableStore, Meetings
from nbflight.rank.pytorch.works import Works
from nbflight.rank.recorder import FAILED, Channel, Counted, Operation
from nbflight.rank.session import Library, Session
from nbflight.recording.model import SETUP, Group, Signature

_EXIT_WAIT_S = 1.0

# The signal can arrive inside a compiled model, where torch.compile would take up its handler too.
c10d.untraced(Aborter.on_signal)


class World(Library):
    meetings: Meetings  # Set as soon as there is a store.

    def __init__(self, session: Session) -> None:
        self.session = session
        self.works = Works(session)
        self.recovery = Recovery(session, self.note_memory)
        self.batching = 0  # Open batches. NCCL cannot be left in the middle of one.
        self.past_counts: dict[tuple[Any, ...], dict[Channel, int]] = {}  # Of destroyed groups.
        self.agreed_names: dict[str, str] = {}  # Of groups that are yet to be watched, by this rank's name.
        # Names of second worlds, as made to send weights to an inference server. Their ranks are not ours.
        self.foreign: set[str] = set()
        self.destroyed = threading.Event()
        self.threads: list[threading.Thread] = []  # They end when `destroyed` is set.
        self._stores: list[AbortableStore] = []  # C++ holds them without keeping their Python half alive.
        self._setups: dict[tuple[str, tuple[int, ...]], Counted] = {}
        session.libraries = [*session.libraries, self]
        session.describe(library=_versions())

    @cached_property
    def size_board(self) -> SizeBoard:
        return SizeBoard(self.session.folder.path)

    def watch(self, group: Any) -> WatchedGroup | None:
        ranks = c10d.ranks_of(group)
        if group not in groups.watched and ranks is not None and group.group_name not in self.foreign:
            groups.watched[group] = WatchedGroup(self, group, ranks)
        return groups.watched.get(group)

    def all_groups(self) -> list[WatchedGroup]:
        return [
            group for group in map(self.watch, c10d.groups()) if group and group.lanes and not group.dropped
        ]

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

    def abortable(self, store: Any) -> Any:
        # PyTorch's own watchdog threads use the store, and must not come to need the GIL for it.
        if not self.session.takes_over:
            return store
        self._stores.append(AbortableStore(self.session, store))
        return self._stores[-1]

    def making_groups(self) -> AbstractContextManager[None]:
        """NCCL groups read their error handling from the environment when they are made."""
        return environment(ERROR_HANDLING_OFF if self.session.takes_over else {})

    def poll(self) -> None:
        self.works.poll()
        self.recovery.steps.poll()

    def check(self) -> None:
        if self.session.tracker.busy and self.session.aborter.refusing is None:
            for group in list(groups.watched.values()):
                backend = group.nccl_backend()
                error = "" if backend is None else backend.get_error().name
                if error == "COMM_ERROR":
                    self.session.report_error(f"Asynchronous NCCL error in group {group.name}")
                elif error == "TIMEOUT" and self._pytorch_aborts():
                    self._fail_open(group.lanes["cuda"].counted)

    def _pytorch_aborts(self) -> bool:
        return not self.session.takes_over and os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING") != "0"

    def _fail_open(self, counted: Counted) -> None:
        """Before PyTorch aborts the communicator, after which they would look completed."""
        for operation in list(self.session.recorder.open.values()):
            if operation.counted is counted:
                self.session.recorder.finish(operation, FAILED)

    def note_memory(self) -> None:
        if self.session.gpu is not None:
            self.session.gpu_memory = torch.cuda.memory_reserved(self.session.gpu.index)

    def must_finish(self, frame: FrameType | None) -> bool:
        return self.batching > 0 or self.recovery.steps.is_stepping(frame)

    def rescue(self) -> None:
        self.recovery.rescue()

    def cut(self) -> None:
        tap.forward_undispatched()
        everything = self.all_groups()
        backends = [backend for group in everything if (backend := group.nccl_backend()) is not None]
        self._setups.clear()
        self.works.has_failed = False
        for group in everything:
            group.mark_aborted()
        lanes = [lane for group in everything for lane in group.lanes.values()]
        cuts = [gloo_sockets.cut] if any(lane.name == "gloo" or lane.is_checked for lane in lanes) else []
        resets = graphs.resets()
        self.recovery.graphs_reset += len(resets)
        together([*(backend.abort for backend in backends), *cuts, *resets])

    def restore(self, written: list[int]) -> None:
        c10d.forget_batches()
        self.recovery.restore(written)

    def mend(self) -> dict[str, Any] | None:
        return None if self.recovery.report is None else self.recovery.mend()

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
        self._stop()
        self.settle_callbacks()
        session.poll()
        session.libraries = [library for library in session.libraries if library is not self]
        for counted in self._setups.values():
            session.stop_counting(counted)
        session.generation += 1
        # Holding the store would keep its port, and its old keys, from the next world.
        vars(self).pop("meetings", None)
        for store in self._stores:
            store.inner = None


def _versions() -> str:
    nccl = torch.cuda.nccl.version() if torch.distributed.is_nccl_available() else ()
    return f"torch {torch.__version__}" + (f", NCCL {'.'.join(map(str, nccl))}" if nccl else "")
