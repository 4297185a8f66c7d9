"""What this rank cannot record or abort. Each limit is a mark in its ring, so that every verdict says so."""

from __future__ import annotations

import itertools
from collections.abc import Hashable

from nbflight.rank.recorder import Recorder
from nbflight.recording.model import LIMIT_ENDED


class Limits:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._numbers = itertools.count(1)
        self._standing: dict[Hashable, int] = {}

    def add(self, key: Hashable, kind: str, subject: str) -> None:
        """``kind`` is UNRECORDED or UNABORTABLE. ``subject`` names what it is about, as in "group 2"."""
        if key not in self._standing:
            self._standing[key] = next(self._numbers)
            self._recorder.mark(kind, subject, self._standing[key])

    def end(self, key: Hashable) -> None:
        if number := self._standing.pop(key, 0):
            self._recorder.mark(LIMIT_ENDED, "", number)

    def end_all(self) -> None:
        for key in list(self._standing):
            self.end(key)
