"""The two threads that watch a rank from inside."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from nbflight.rank.status import THREAD_PREFIX
from nbflight.recording.ring import layout

if TYPE_CHECKING:
    from nbflight.rank.session import Session


class Periodic(threading.Thread):
    """Stamps one of the ring's counters after each round."""

    counter: int

    def __init__(self, session: Session, interval: float) -> None:
        super().__init__(name=THREAD_PREFIX + type(self).__name__.lower(), daemon=True)
        self.session = session
        self._interval = interval
        self._stamp()

    def _stamp(self) -> None:
        self.session.recorder.ring.words[self.counter] = time.time_ns()

    def run(self) -> None:
        while not self.session.closed.wait(self._interval):
            self._stamp()  # Before the tasks too, so that no report on the GIL is taken for current.
            for task in self.tasks():
                self.session.guarded(task)
            self._stamp()

    def tasks(self) -> tuple[Callable[[], None], ...]:
        raise NotImplementedError


class Heartbeat(Periodic):
    """Needs the GIL and nothing else, so it goes on, and takes orders, when CUDA blocks the watchdog."""

    counter = layout.AT_HEARTBEAT

    def tasks(self) -> tuple[Callable[[], None], ...]:
        checker = self.session.gil_checker
        return (
            self.session.aborter.take_orders,
            self.session.inspector.take_question,
            self._pause_gc,
            *([checker.rearm] if checker else []),
        )

    def _pause_gc(self) -> None:
        tracker = self.session.tracker
        abort = self.session.aborter.refusing
        is_rescuing = tracker.busy and abort is not None and not abort.was_cut.is_set()
        self.session.gc_pause.update(tracker.is_stalled, is_rescuing)


class Watchdog(Periodic):
    """Follows open operations, says where the rank is, and brings back a monitor that has died."""

    counter = layout.AT_WATCHDOG
    _head = 0
    _sampled_at = _checked_at = 0.0
    _was_issuing = False

    def tasks(self) -> tuple[Callable[[], None], ...]:
        session = self.session
        own = self._sample, session.snapshots.poll, self._check_monitor
        return session.notice_ending, session.aborter.report_progress, session.poll, *own

    def _sample(self) -> None:
        """At once when the rank stops issuing, since that is where it may be stuck; otherwise seldom."""
        session = self.session
        now = time.monotonic()
        issuing, self._head = session.recorder.ring.head != self._head, session.recorder.ring.head
        if now - self._sampled_at >= (1 if issuing else 0.5) or (self._was_issuing and not issuing):
            self._sampled_at = now
            session.status.sample(gpu_memory=session.gpu_memory)
            session.limits.renew()
            for library in session.libraries:
                library.check()
        self._was_issuing = issuing

    def _check_monitor(self) -> None:
        if time.monotonic() - self._checked_at >= 1:
            self._checked_at = time.monotonic()
            self.session.folder.ensure_monitor()
