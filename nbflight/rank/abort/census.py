"""Knows which of the user's tensors had been computed before a hang.

A tensor whose computation is queued behind the hang holds no value yet, so its rescued copy is useless.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Generic, TypeVar

from nbflight.rank.cuda.stream_marks import StreamMark, StreamMarks

_Listing = TypeVar("_Listing")
_EARLY_EVENTS = 4  # Making the optimizer, and the three phases of the first step.


class Census(Generic[_Listing]):
    def __init__(self, marks: StreamMarks, list_now: Callable[[], _Listing]) -> None:
        """``list_now`` gives the tensors that there are, and must keep none alive."""
        self._marks = marks
        self._list_now = list_now
        self._listings: list[tuple[StreamMark, _Listing]] = []
        self._events = 0

    def begin_cell(self) -> None:
        self._listings = []
        self._events = 0
        self._list()

    def note_event(self) -> None:
        """Lists the tensors again at the first events of training, and then at each power of two."""
        self._events += 1
        if self._events <= _EARLY_EVENTS or self._events.bit_count() == 1:
            self._list()

    def _list(self) -> None:
        if listing := self._list_now():
            self._listings.append((self._marks.now(), listing))

    def before_hang(self) -> list[_Listing]:
        return [listing for mark, listing in self._listings if not mark.is_behind_hang]
