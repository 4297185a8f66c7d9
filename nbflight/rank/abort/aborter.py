"""A rank's part in an abort. docs/abort.md gives the order of the steps and the reasons for it."""

from __future__ import annotations

import itertools
import math
import signal
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from types import FrameType
from typing import TYPE_CHECKING

import psutil

from nbflight.errors import Aborted
from nbflight.protocol.abort import AbortOrder, AbortProgress, AbortStep, RankPhase
from nbflight.protocol.states import RankState
from nbflight.rank import stacks
from nbflight.rank.cuda.driver import Event, Gpu, drop_fired
from nbflight.rank.recorder import ABORTED, COMPLETED, Operation, warn
from nbflight.rank.status import THREAD_PREFIX
from nbflight.recording.ring import layout

if TYPE_CHECKING:
    from nbflight.rank.session import Session

SIGNAL = signal.SIGRTMIN + 7  # Launchers and schedulers have claimed the usual ones.
QUIET_S = 0.2
_QUIET_BYTES = 1 << 20
_ORDER_POLL_S = 0.005
_HEAD_START_S = 1.5
_WAKING_S = 2.0  # After a freeze, the watchdog can see an operation's end this long before the order is read.


@dataclass
class Abort:
    epoch: int
    reason: str
    cut_ordered: threading.Event = field(default_factory=threading.Event)
    was_cut: threading.Event = field(default_factory=threading.Event)
    written: list[int] = field(default_factory=list)  # Addresses that aborted operations wrote to.
    phase: RankPhase = RankPhase.NONE
    backlog: list[tuple[Gpu, Event]] = field(default_factory=list)  # Events that were pending at the cut.
    moved_at: float = -math.inf
    seen_at: float = field(default_factory=time.monotonic)
    reached_main: bool = False
    is_restoring: bool = False
    restored: bool = False


class Aborter:
    __slots__ = ("__dict__", "refusing")  # The C++ tap reads `refusing` straight from its slot.

    def __init__(self, session: Session, sessions: list[Session]) -> None:
        self._session = session
        self._sessions = sessions  # All of this process, which has one main thread for them.
        self._latest: Abort | None = None
        self._thread: threading.Thread | None = None
        self._is_in_handler = False
        self._orders_version = 0
        self._taking_orders = threading.Lock()
        self.refusing: Abort | None = None  # While set, new operations raise.
        self._can_signal = threading.current_thread() is threading.main_thread()
        if self._can_signal:
            signal.signal(SIGNAL, self.on_signal)
            session.describe(abort_signal=int(SIGNAL))

    def take_orders(self) -> None:
        """In the heartbeat's thread, and in an abort's."""
        file = self._session.recorder.ring
        with self._taking_orders:
            version = file.slot_version(layout.ORDERS)
            if version != self._orders_version and (orders := file.read_orders()) is not None:
                if order := orders.get("abort"):
                    self._obey(order)
                self._orders_version = version

    def _let_orders_be_taken(self) -> None:
        """The monitor signals a rank that holds the GIL. Sleeping in the handler lets the heartbeat run."""
        file = self._session.recorder.ring
        deadline = time.monotonic() + _WAKING_S
        while file.slot_version(layout.ORDERS) != self._orders_version and time.monotonic() < deadline:
            time.sleep(0.01)

    def _obey(self, order: AbortOrder) -> None:
        if order["epoch"] > (self._latest.epoch if self._latest else self._session.epoch):
            before = self._latest
            self._latest = self.refusing = Abort(order["epoch"], order["reason"])
            if before is not None:
                before.cut_ordered.set()
            name = f"{THREAD_PREFIX}abort"
            arguments = (self._latest, self._thread)
            self._thread = threading.Thread(target=self._carry_out, args=arguments, name=name, daemon=True)
            self._thread.start()
        if self._latest is not None and order["phase"] == AbortStep.CUT:
            self._latest.cut_ordered.set()

    def missed_hold_at(self) -> float | None:
        """If this rank missed the hold, the time from which its GPU's results cannot be trusted.

        It did if the peers may have been cut before it read the order, and one of its GPU operations has
        ended at about that time or later.
        """
        abort = self._latest
        if abort is None or not abort.cut_ordered.is_set():
            return None
        woke_at = abort.seen_at - _WAKING_S
        return woke_at if self._session.tracker.finished_at > woke_at else None

    def resume(self) -> None:
        """Take new operations again. A notebook's ranks wait for this, to begin again together."""
        if self.refusing is not None:
            self.restore()
            self.refusing = None

    def admit(self) -> None:
        """Raises during an abort. Called before an operation, by any thread."""
        if (abort := self.refusing) is None:
            return
        if threading.current_thread() is threading.main_thread() or not self._can_signal:
            self._restore_all()
        abort.was_cut.wait()
        raise Aborted(abort.reason) from None

    def _carry_out(self, abort: Abort, earlier: threading.Thread | None) -> None:
        if earlier is not None:
            earlier.join()
        try:
            self._report(abort, RankPhase.HOLDING)
            self._let_traffic_stop()
            self._session.tracker.is_cautious = True
            self._signal_main()
            for library in self._session.libraries:
                self._step(library.rescue)
            self._step(self._session.arrays.rescue)
            held = self._session.recorder.all_open()  # A peer that cuts first makes them fail.
            self._report(abort, RankPhase.HELD)
            self._wait_to_cut(abort)
            self._cut(abort, held)
        finally:
            self._session.tracker.is_cautious = False
            abort.was_cut.set()
        self._report(abort, RankPhase.CUT)
        if self._free_main(abort):
            self._report(abort, RankPhase.FREED)

    def _report(self, abort: Abort, phase: RankPhase | None = None) -> None:
        with self._session.recorder.ring.lock:
            abort.phase = abort.phase.to(phase) if phase else abort.phase
            moving = time.monotonic() - abort.moved_at < self._session.settings.abort_wait
            self._session.status.set_abort(AbortProgress(epoch=abort.epoch, phase=abort.phase, moving=moving))

    def report_progress(self) -> None:
        """Keep the monitor waiting while this rank drains its GPU's queue, restores state or imports."""
        abort = self._latest
        if abort is not None and abort.phase in (RankPhase.HELD, RankPhase.CUT):
            if drop_fired(abort.backlog) or (abort.is_restoring and not abort.restored):
                abort.moved_at = time.monotonic()
            abort.moved_at = max(abort.moved_at, self._session.interrupter.imported_at)
            self._report(abort)

    def _let_traffic_stop(self) -> None:
        """Gloo can stay blocked for good if its sockets are cut in mid-transfer."""
        recorder = self._session.recorder
        deadline = time.monotonic() + self._session.settings.abort_wait
        recorder.take_over()
        while time.monotonic() < deadline:
            finished, written = recorder.finished, _bytes_written()
            time.sleep(QUIET_S)
            if not recorder.all_open() or (
                finished == recorder.finished and _bytes_written() - written < _QUIET_BYTES
            ):
                return

    def _wait_to_cut(self, abort: Abort) -> None:
        """PyTorch's watchdog ends the process if a peer's cut makes an open operation fail before this cut.

        So ranks with open operations cut at the same moment, and the others after them.
        """
        session = self._session
        deadline = time.monotonic() + session.settings.rescue_wait + 2 * session.settings.abort_wait
        while not abort.cut_ordered.wait(_ORDER_POLL_S) and time.monotonic() < deadline:
            session.guarded(self.take_orders)
        if session.gpu is not None and not (session.role.handles_errors or session.tracker.busy):
            session.closed.wait(min(_HEAD_START_S, session.settings.abort_wait / 4))

    def _cut(self, abort: Abort, held: list[Operation]) -> None:
        session = self._session
        abort.backlog = session.tracker.open_events()
        for operation in {*held, *session.recorder.all_open()}:
            session.recorder.finish(operation, ABORTED)
            abort.written += operation.written if operation.state != COMPLETED else ()
        session.begin_epoch(abort.epoch)
        in_parallel(partial(self._step, library.cut) for library in session.libraries)

    def _step(self, step: Callable[..., None], *arguments: object) -> None:
        try:
            step(*arguments)
        except Exception as error:
            warn(f"[rank {self._session.rank}] the abort's {step.__name__} step failed: {error!r}")

    def _free_main(self, abort: Abort) -> bool:
        session = self._session
        raised_at = time.monotonic()
        while self._latest is abort and not session.closed.is_set():
            if not self._can_signal or (abort.restored and not self._has_yet_to_raise):
                return True
            if not abort.restored:  # A second exception must not meet the first one's `finally` blocks.
                raised_at = time.monotonic()
            # The cell may have swallowed the exception, or have been just about to begin.
            if not abort.reached_main or time.monotonic() - raised_at > 1:
                raised_at = time.monotonic()
                self._signal_main()
            time.sleep(0.01)
        return False

    @property
    def _has_yet_to_raise(self) -> bool:
        """True while the signal's handler runs, its exception is deferred, or a notebook's cell goes on."""
        session = self._session
        in_cell = session.role.follows_notebook and session.status.state is RankState.RUNNING
        return self._is_in_handler or self._deferred_abort is not None or (in_cell and bool(self.refusing))

    @property
    def _deferred_abort(self) -> Abort | None:
        """The abort whose ``Aborted`` is deferred until it is safe to raise. None in a notebook's ranks."""
        session = self._session
        return self._latest if session.stopper is None and session.interrupter.trap.is_set else None

    def _signal_main(self) -> None:
        if self._can_signal:
            signal.pthread_kill(threading.main_thread().ident or 0, SIGNAL)

    def on_signal(self, _number: int, frame: FrameType | None) -> None:
        """Runs as soon as a blocked call returns, before the program can use its wrong result."""
        if not any(session.aborter.refusing for session in self._sessions):
            for session in self._sessions:
                session.aborter._let_orders_be_taken()
        abort = next(
            filter(None, (session.aborter.refusing for session in self._sessions)), self._deferred_abort
        )
        if abort is None or (abort.reached_main and not abort.restored):
            return
        if abort.restored and _is_finalising(frame):
            return
        for session in self._sessions:
            is_writing = session.recorder.ring.lock._is_owned()  # type: ignore[attr-defined]
            if is_writing or (
                not abort.restored and any(each.must_finish(frame) for each in session.libraries)
            ):
                return  # The abort's thread signals again.
        try:
            self._is_in_handler = True
            self._restore_all()
            if self._is_program(frame):
                self._session.interrupter.interrupt(frame, partial(Aborted, abort.reason))
        finally:
            self._is_in_handler = False

    def _restore_all(self) -> None:
        for session in self._sessions:
            session.aborter.restore()

    def restore(self) -> None:
        """Keeps the main thread still while state is rescued, and puts that state back."""
        abort = self.refusing
        if abort is None or abort.restored:
            return
        abort.reached_main = True
        while not abort.restored:
            # An interrupt here would leave the weights as the aborted work wrote them.
            with suppress(KeyboardInterrupt):
                abort.was_cut.wait()
                if self._session.gpu is not None:
                    self._step(self._session.gpu.synchronize)
                abort.is_restoring = True
                for library in self._session.libraries:
                    self._step(library.restore, abort.written)
                self._step(self._session.arrays.restore, abort.written)
                abort.restored = True
        if self._session.status.state is RankState.RAISED and self._session.role.runs_cells:
            self._session.status.enter(RankState.IDLE)
        if not self._session.role.follows_notebook and self.refusing is abort:
            self.refusing = None

    def _is_program(self, frame: FrameType | None) -> bool:
        """An exception in a kernel's own event loop would end the kernel."""
        codes = [caller.f_code for caller in stacks.outwards(frame)]
        if self._session.role.runs_cells:
            return any(stacks.is_cell(code) or code.co_name == "finish_cell" for code in codes)
        in_kernel = any("/ipykernel/" in code.co_filename for code in codes)
        pairs = itertools.pairwise(code.co_name for code in codes)
        return not in_kernel or ("<module>", "run_code") in pairs


def _is_finalising(frame: FrameType | None) -> bool:
    """True in ``__del__`` and the like, where Python would print the exception and drop it."""
    return any(
        caller.f_code.co_name == "__del__" or caller.f_code.co_filename.endswith("/weakref.py")
        for caller in stacks.outwards(frame)
    )


def in_parallel(aborts: Iterable[Callable[[], None]]) -> None:
    """Run them in parallel, since each NCCL abort waits for the other communicators' kernels."""
    threads = [threading.Thread(target=each, name=f"{THREAD_PREFIX}cut", daemon=True) for each in aborts]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def _bytes_written() -> int:
    with suppress(psutil.Error, AttributeError, ValueError):
        return int(psutil.Process().io_counters().write_chars)
    return 0
