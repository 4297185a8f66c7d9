"""This process's part in a job, from opening its ring to closing it."""

from __future__ import annotations

import atexit
import multiprocessing.util
import os
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import Any, TypeVar, cast

import psutil

from nbflight.errors import Aborted
from nbflight.job.exit_status import exit_if_results_are_wrong
from nbflight.job.folder import JobFolder
from nbflight.job.kinds import SCRIPT, RankRole
from nbflight.masking.source import mask_cell
from nbflight.protocol.messages import About, blank_about
from nbflight.protocol.recovery import RankReport
from nbflight.protocol.states import RankState
from nbflight.rank import stacks
from nbflight.rank.abort.aborter import Aborter
from nbflight.rank.abort.report import explain, explain_losses
from nbflight.rank.cuda.driver import Gpu
from nbflight.rank.cuda.graphs import Graphs
from nbflight.rank.cuda.tracker import GpuTracker
from nbflight.rank.cupy.arrays import Arrays
from nbflight.rank.definitions import Counted
from nbflight.rank.insight import threads as thread_origins
from nbflight.rank.insight.inspector import Inspector
from nbflight.rank.insight.snapshots import Snapshots
from nbflight.rank.library import Library
from nbflight.rank.limits import Limits
from nbflight.rank.nccl.raw_calls import RawCalls
from nbflight.rank.patches import Patches
from nbflight.rank.recorder import Recorder
from nbflight.rank.status import Status
from nbflight.rank.stop.interrupter import Interrupter
from nbflight.rank.stop.stopper import Stopper
from nbflight.rank.watchdog.gc_pause import GcPause
from nbflight.rank.watchdog.gil_checker import GilChecker
from nbflight.rank.watchdog.threads import Heartbeat, Watchdog
from nbflight.recording.model import LOSSES, NOTICE, Group
from nbflight.recording.ring import layout
from nbflight.recording.ring.writer import RingWriter

_T = TypeVar("_T")
MAX_CELL_LINES = 2000
_MAX_NOTICE = 2000
_SEEN_BY = "nbflight_sessions"  # On an exception.
_TORCH_PIPE = "TORCH_NCCL_DEBUG_INFO_PIPE_FILE"

active: list[Session] = []  # More than one only where CuPy drives several GPUs from this process.
_closed: list[tuple[str, int, int]] = []  # The job and rank, generation and epoch of earlier sessions.


class Session:
    def __init__(
        self,
        folder: JobFolder,
        rank: int,
        world_size: int,
        role: RankRole = SCRIPT,
        pipe_is_taken: bool = False,
    ) -> None:
        self.folder = folder
        self.settings = folder.settings
        self.rank = rank
        self.world_size = world_size
        earlier = [numbers for job, *numbers in _closed if job == f"{folder.id} {rank}"]
        self.generation, self.epoch = earlier[-1] if earlier else (0, 0)
        self.attempt = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"))
        self.role = role
        self.value_checks = self.settings.value_checks(by_default=role.follows_notebook)
        self.namespace: dict[str, Any] = vars(sys.modules["__main__"])
        self.libraries: list[Library] = []
        self.stopper: Stopper | None = None  # In a notebook's rank.
        self.gpu: Gpu | None = None
        self._gpu_is_guess = False
        self.gpu_memory = 0
        self.closed = threading.Event()
        self._about = self._introduce(pipe_is_taken)
        name = "-".join(map(str, ["rank", rank, os.getpid(), *([len(earlier)] if earlier else [])]))
        path = folder.path / (name + layout.SUFFIX)
        try:
            self.recorder = Recorder(RingWriter(path, self.settings.buffer_size, self._about), rank)
        except OSError as error:
            folder.note_failure_to_record(rank, error)
            raise
        self.status = Status(self.recorder)
        self.limits = Limits(self.recorder)
        self.tracker = GpuTracker(self.recorder, self.settings.timing, self.report_error)
        self.graphs = Graphs(self)
        self.raw_calls = RawCalls(self)
        gil_pipe = path.with_suffix(layout.GIL_SUFFIX)
        self.gil_checker = None if active else GilChecker(gil_pipe, self.settings.gil_after)
        self.gc_pause = GcPause()
        self.interrupter = Interrupter(self._note_interruption)
        self.arrays = Arrays(self)
        self.aborter = Aborter(self, active)
        self.snapshots = Snapshots(self)
        self.inspector = Inspector(self)
        self._cell_file = ""
        self._patches = Patches()
        if not active:
            thread_origins.follow_starts(self._patches)
        if self.settings.trail and not active:
            self.snapshots.trail.start()
        self._take_last_error()
        self._threads = self._start_threads()
        atexit.register(self._at_exit)
        # multiprocessing's children leave through os._exit, which runs only these.
        self._finalizer = multiprocessing.util.Finalize(None, self._at_exit, exitpriority=0)
        folder.adopt()
        active.append(self)

    def _introduce(self, pipe_is_taken: bool) -> About:
        pipe = self.settings.pipe
        if pipe and os.environ.get(_TORCH_PIPE) == pipe:
            # One pipe cannot have two readers: PyTorch keeps it if it has begun to read, else loses it.
            pipe = f"{pipe}nbflight." if pipe_is_taken else os.environ.pop(_TORCH_PIPE)
        return blank_about(self.rank, self.world_size) | {
            "attempt": self.attempt,
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "started": psutil.Process().create_time(),
            "device": "cpu",
            "pipe": pipe and str(self.folder.directory / f"{pipe}{self.rank}.pipe"),
        }

    def _start_threads(self) -> list[threading.Thread]:
        interval = self.settings.watchdog_interval
        threads = [Heartbeat(self, min(interval, self.settings.gil_after / 3)), Watchdog(self, interval)]
        self.status.enter(RankState.RUNNING)
        if self.gil_checker:
            self.gil_checker.rearm()
        for thread in threads:
            thread.start()
        self.describe(heartbeat_thread=threads[0].native_id or 0)
        return list(threads)

    def describe(self, **fields: str | int) -> None:
        """Change fields of the rank's ``About``."""
        with self.recorder.ring.lock:
            self._about = cast(About, {**self._about, **fields})
            self.recorder.ring.write_slot(layout.ABOUT, self._about)

    def use_gpu(self, gpu: Gpu, is_guess: bool = False) -> None:
        """The first one counts. A guess stands only until one is known."""
        if self.gpu is None or (self._gpu_is_guess and not is_guess):
            self.gpu = gpu
            self._gpu_is_guess = is_guess
            self.describe(device=f"cuda:{gpu.index}", gpu=gpu.uuid)

    def count(self, group: Group) -> Counted:
        """Begin to count the operations of a group, in this epoch and generation."""
        counted = Counted(group._replace(epoch=self.epoch, generation=self.generation))
        self.status.groups = [*self.status.groups, counted]
        return counted

    def stop_counting(self, counted: Counted) -> None:
        self.status.groups = [other for other in self.status.groups if other is not counted]

    def begin_epoch(self, epoch: int) -> None:
        self.epoch = epoch
        self.guarded(self.snapshots.restart)
        self.status.groups = []
        self.guarded(self.raw_calls.begin_epoch)
        self.status.set_error("", breaks_group=False)

    def guarded(self, step: Callable[..., _T], *arguments: object) -> _T | None:
        """Run a step of recording, whose failure must not reach the job."""
        try:
            return step(*arguments)
        except Exception as error:
            self.recorder.switch_off(error)
            return None

    def _note_interruption(self, frame: FrameType) -> None:
        for library in self.libraries:
            self.guarded(library.note_interruption, frame)

    def report_error(self, message: str, breaks_group: bool = False) -> None:
        """``breaks_group``: every later operation on the group would fail, until an abort rebuilds it."""
        if not self.status.fields["error"] and self.aborter.refusing is None:
            self.status.set_error(message[:500], breaks_group)

    def post_notices(self, sentences: list[str], topic: int) -> None:
        """Have every view show these until the user dismisses them."""
        for sentence in sentences:
            self.recorder.mark(NOTICE, sentence[:_MAX_NOTICE], topic)

    def explain_abort(self, reports: list[RankReport]) -> list[str]:
        """Where no notebook leads the ranks. What was lost is also shown in every view."""
        self.post_notices(explain_losses(reports), LOSSES)
        return explain(reports)

    def poll(self) -> None:
        self.raw_calls.poll()
        self.tracker.poll()
        for library in self.libraries:
            library.poll()
        self.recorder.forget_overrun()

    def begin_cell(self, number: int, file: str, source: str, cell_id: str = "") -> None:
        # The monitor cannot ask for the source of the line that holds the GIL.
        lines = [line[: stacks.MAX_TEXT] for line in mask_cell(source)[:MAX_CELL_LINES]]
        with suppress(OverflowError):
            self.recorder.ring.log({"type": "cell", "file": file, "name": f"<cell {number}>", "lines": lines})
        self._cell_file = file
        self.guarded(self.snapshots.restart)
        self.recorder.mark("cell", cell_id[: stacks.MAX_TEXT], number)
        # Other kernels' cells are numbered in their own way, so only a notebook's ranks compare theirs.
        self.status.enter(RankState.RUNNING, cell=number if self.role.follows_notebook else 0)
        for library in self.libraries:
            self.guarded(library.begin_cell)
        self.guarded(self.arrays.census.begin_cell)

    def end_cell(self, error: BaseException | None) -> None:
        self.poll()
        for library in self.libraries:
            self.guarded(library.note_memory)
        if not self.aborter.refusing:
            self.guarded(self.snapshots.take_at_end, error, self._cell_file)
        if isinstance(error, KeyboardInterrupt) and not self.aborter.refusing:
            self.status.interrupted(error)
        elif error is None or isinstance(error, Aborted) or self.aborter.refusing:
            self.status.enter(RankState.IDLE)
        else:
            self.status.raised(error)

    def notice_ending(self) -> None:
        has_ended = hasattr(sys, "last_value") and not threading.main_thread().is_alive()
        if has_ended and (error := self._take_last_error()) is not None:
            self.guarded(self.snapshots.take_at_end, error)
            self.status.raised(error)

    def _take_last_error(self) -> BaseException | None:
        """The last uncaught one, if it is new. It is marked, since keeping it would keep its tensors."""
        error = getattr(sys, "last_value", None)
        if not isinstance(error, BaseException) or id(self) in vars(error).setdefault(_SEEN_BY, []):
            return None
        vars(error)[_SEEN_BY].append(id(self))
        return error

    def _at_exit(self) -> None:
        error = sys.exc_info()[1]
        if isinstance(error, SystemExit):
            error = error.__context__ if error.code else None
        try:
            self.notice_ending()
            if self.status.state is RankState.RUNNING:
                self.guarded(self.snapshots.take_at_end, error)
            if error is not None:
                self.status.raised(error)
            if self.status.state is RankState.RUNNING and not self.role.runs_cells:
                for library in self.libraries:
                    library.drain()
                exit_if_results_are_wrong(self.folder, self.epoch)
        finally:
            self.close(ending=True)

    def close(self, ending: bool = False) -> None:
        if self.closed.is_set():
            return
        self._leave()
        for thread in self._threads:
            thread.join(2)
        self.gc_pause.end()
        if self.gil_checker:
            self.gil_checker.disarm()
            self.gil_checker.close()
        for library in self.libraries:
            library.close()
        self.poll()
        self.raw_calls.close()
        self.recorder.on = False
        if not (ending and self.status.state is RankState.RAISED):
            self.status.enter(RankState.EXITED)
        _closed.append((f"{self.folder.id} {self.rank}", self.generation, self.epoch))

    def _leave(self) -> None:
        self.closed.set()
        atexit.unregister(self._at_exit)
        self._finalizer.cancel()
        self.snapshots.trail.stop()
        self._patches.undo()
        active.remove(self)

    def forget_in_child(self) -> None:
        """The ring is the parent's, and the threads did not come along."""
        self.closed = threading.Event()
        self.recorder.on = False
        self.aborter.refusing = None
        self.gc_pause.end()
        self._leave()


# Gives the session for a rendezvous address, a rank and a world size; None leaves the job alone.
Opener = Callable[[str, int, int], Session | None]


def _forget_in_child() -> None:
    for session in list(active):
        session.forget_in_child()


os.register_at_fork(after_in_child=_forget_in_child)
