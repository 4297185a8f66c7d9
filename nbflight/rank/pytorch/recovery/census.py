"""Knows which of the user's tensors had been computed before a hang.

A tensor whose computation is queued behind the hang holds no value yet, so its rescued copy is useless.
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
        """Lists the tensors again at the first events of training, and then at each power of two."""
        self._events += 1
        if self._events <= _EARLY_EVENTS or self._events.bit_count() == 1:
            self._count()

    def _count(self) -> None:
        if self._session.gpu is not None:
            tensors = Reach(variables_of(self._session), quick=True).tensors()
            storages = {StorageWeakRef(models.storage_of(each)) for each, _ in tensors}
            self._counts.append((self._marks.now(), storages))

    def before_hang(self) -> set[StorageWeakRef]:
        return {each for mark, storages in self._counts if not mark.is_behind_hang for each in storages}
