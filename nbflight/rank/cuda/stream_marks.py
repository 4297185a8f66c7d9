"""Tells whether the GPU had come to some point of the program before it got stuck."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING
from weakref import WeakSet

from nbflight.rank.cuda.driver import Event, Gpu

if TYPE_CHECKING:
    from nbflight.rank.session import Session


class StreamMark:
    def __init__(self, event: tuple[Gpu, Event] | None) -> None:
        self.event = event
        self.is_behind_hang = False

    def __del__(self) -> None:
        if self.event is not None:
            self.event[0].release(self.event[1])


class StreamMarks:
    def __init__(self, session: Session, current_stream: Callable[[int], int]) -> None:
        """``current_stream`` takes the index of a GPU."""
        self._session = session
        self._current_stream = current_stream
        self._marks: WeakSet[StreamMark] = WeakSet()

    def now(self) -> StreamMark:
        """With no operation open, nothing can hold up the work that has been queued so far."""
        gpu = self._session.gpu
        if gpu is None or not self._session.tracker.busy:
            return StreamMark(None)
        stream = self._current_stream(gpu.index)
        mark = StreamMark(None if gpu.is_capturing(stream) else (gpu, gpu.record(stream)))
        self._marks.add(mark)
        return mark

    def probe(self) -> None:
        """During a rescue, while the streams stand still."""
        for mark in list(self._marks):
            if mark.event is not None:
                gpu, event = mark.event
                with gpu.current():
                    mark.is_behind_hang = not gpu.has_fired(event)
