"""A notebook rank's part in the stop button: it raises KeyboardInterrupt between two training steps."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import suppress
from types import CodeType, FrameType
from typing import TYPE_CHECKING

from nbflight.protocol.stop_file import DECIDING, ORDERED, StopFile, StopOrder, TrainingProgress
from nbflight.rank.stop.line_trap import Condition, loops_back_to

if TYPE_CHECKING:
    from nbflight.rank.session import Session

_DECISION_WAIT_S = 10.0


class Stopper:
    """Its ``note_`` methods are for the main thread. ``frames`` is the stack, from the cell inwards."""

    def __init__(self, session: Session, wait_for_gpu: Callable[[Callable[[], None]], None]) -> None:
        """``wait_for_gpu`` calls its argument now and then while it waits."""
        self._session = session
        self._wait_for_gpu = wait_for_gpu
        self._stop_file: StopFile | None = None
        self._trap = session.interrupter.trap
        self._reset()

    def _reset(self) -> None:
        self.has_stopped = False  # True from a stop between two steps until it trains again.
        self._progress = TrainingProgress()
        self._steps = self._passes = 0
        self._active_at = self._gap_s = self._earlier_gap_s = 0.0
        self._first_head = self._head_at_step = self._session.recorder.ring.head
        self._backward_call: list[tuple[CodeType, int]] = []

    def begin_cell(self) -> None:
        self._reset()
        with suppress(OSError):  # Without it the notebook sees no training, and interrupts at once.
            self._stop_file = StopFile(self._session.folder.path)

    def end_cell(self) -> None:
        self._trap.clear()
        if self._stop_file is not None:
            self._stop_file.close()
            self._stop_file = None

    def note_forward(self, has_optimizer: bool) -> None:
        self._exchange(has_optimizer)

    def note_backward(self, frames: list[FrameType], has_optimizer: bool) -> None:
        self._passes += 1
        self._backward_call = [(frame.f_code, frame.f_lasti) for frame in frames]
        order = self._exchange(has_optimizer)
        if order is not None and self._passes >= order.passes:
            self._stop_after_iteration(frames, order)

    def note_step(self, frames: list[FrameType]) -> None:
        head = self._session.recorder.ring.head
        if head != self._head_at_step:  # A step with no operation before it may be this rank's alone.
            self._steps += 1
            self._head_at_step = head
            self._earlier_gap_s = self._gap_s
            self._gap_s = 0.0
        order = self._exchange(has_optimizer=True)
        if order is not None and self._steps >= order.steps:
            self._stop_after_iteration(frames, order)

    def _exchange(self, has_optimizer: bool) -> StopOrder | None:
        """Publishes this rank's progress, and returns the order that it is yet to obey."""
        now = time.monotonic()
        head = self._session.recorder.ring.head
        if not self._active_at:
            self._active_at = now
            self._first_head = self._head_at_step = head
        self._gap_s = max(self._gap_s, now - self._active_at)
        self._active_at = now
        self.has_stopped = False
        if self._stop_file is None:
            return None
        gap_s = max(self._gap_s, self._earlier_gap_s)
        obeyed = self._progress.obeyed
        self._publish(
            TrainingProgress(
                self._steps, self._passes, obeyed, now, gap_s, head != self._first_head, has_optimizer
            )
        )
        while (
            order := self._stop_file.order()
        ).state == DECIDING and time.monotonic() < now + _DECISION_WAIT_S:
            time.sleep(0.001)
        return order if order.state == ORDERED and order.number > obeyed else None

    def _publish(self, progress: TrainingProgress) -> None:
        self._progress = progress
        if self._stop_file is not None:
            self._stop_file.publish(self._session.rank, progress)

    def _stop_after_iteration(self, frames: list[FrameType], order: StopOrder) -> None:
        """Stop at the next iteration of the innermost loop that holds this call and the last backward()."""
        conditions: dict[FrameType, Condition] = {}
        backward_call = self._backward_call or [(frame.f_code, frame.f_lasti) for frame in frames]
        for frame, (code, offset) in zip(frames, backward_call, strict=False):
            if frame.f_code is not code:
                break
            conditions[frame] = loops_back_to(min(offset, frame.f_lasti))
            if frame.f_lasti != offset:
                break
        self._trap.set(conditions, lambda: self._stop(order))

    def _stop(self, order: StopOrder) -> None:
        recorder = self._session.recorder
        finished = recorder.finished

        def note_progress() -> None:
            """A GPU that is working off a long queue is still training."""
            nonlocal finished
            if finished != recorder.finished:
                finished = recorder.finished
                self._publish(self._progress._replace(active_at=time.monotonic()))

        self._wait_for_gpu(note_progress)
        self._publish(self._progress._replace(obeyed=order.number))
        self.has_stopped = True
        raise KeyboardInterrupt

    def interrupt(self, frame: FrameType | None) -> None:
        """Raise KeyboardInterrupt now or, in an optimizer's step or a switch of modes, once that is over."""
        if self._stop_file is not None and 0 < self._progress.obeyed == self._stop_file.order().number:
            return  # It stopped by itself while the signal was on its way.
        self._session.interrupter.interrupt(frame, KeyboardInterrupt, self._must_finish)

    def _must_finish(self, frame: FrameType | None) -> bool:
        return any(library.must_finish(frame) for library in self._session.libraries)
