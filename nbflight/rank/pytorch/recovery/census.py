"""Knows which of the user's GPU tensors had been computed before a hang.

One that was made behind the hang holds nothing yet, so a copy of it that is taken then is worth nothing.
"""

from __future__ import annotations

from torch.multiprocessing.reductions import StorageWeakRef

from nbflight.rank.pytorch.private import models
from nbflight.rank.pytorch.recovery.reach import Reach, variables_of
from nbflight.rank.pytorch.recovery.stream_marks import StreamMark, StreamMarks
from nbflight.rank.session import Session

_EARLY_EVENTS = 4  # Making the optimizer, and the three phases of the first step.


class Census:
    def __init__(self, session: Session, marks: StreamMarks) -> None:
        self._session = session
        self._marks = marks
        self._counts: list[tuple[StreamMark, set[StorageWeakRef]]] = []
        self._events = 0

    def begin_cell(self) -> None:
        self._counts = []
        self._events = 0
        self._count()

    def note_event(self) -> None:
        """Counts again at a training run's first events, and then ever more seldom."""
        self._events += 1
        if self._events <= _EARLY_EVENTS or self._events.bit_count() == 1:
            self._count()

    def _count(self) -> None:
        if self._session.gpu is not None:
            tensors = Reach(variables_of(self._session), quick=True).tensors()
            storages = {StorageWeakRef(models.storage_of(each)) for each, _ in tensors if each.is_cuda}
            self._counts.append((self._marks.now(), storages))

    def before_hang(self) -> set[StorageWeakRef]:
        return {each for mark, storages in self._counts if not mark.is_behind_hang for each in storages}
