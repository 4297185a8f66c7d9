"""What this rank cannot record or abort. Each limit is a mark in its ring, so that every verdict says so."""

from __future__ import annotations

import itertools
from collections.abc import Hashable
from time import time_ns

from nbflight.protocol.messages import MarkEntry
from nbflight.rank.recorder import Recorder
from nbflight.recording.model import LIMIT_ENDED


class Limits:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._numbers = itertools.count(1)
        self._active: dict[Hashable, MarkEntry] = {}  # Their entries in the ring's log.

    def add(self, key: Hashable, kind: str, subject: str) -> None:
        """``kind`` is UNRECORDED or UNABORTABLE. ``subject`` names what it is about, as in "group 2"."""
        if key not in self._active:
            number = next(self._numbers)
            self._active[key] = MarkEntry(
                type="mark", time_ns=time_ns(), kind=kind, text=subject, number=number
            )
            self.renew()

    def renew(self) -> None:
        """Write again those that the log is going to overwrite, for a monitor that starts later."""
        ring = self._recorder.ring
        for entry in list(self._active.values()):
            if ("limit", entry["number"]) not in ring.defined:
                ring.define(("limit", entry["number"]), entry)

    def end(self, key: Hashable) -> None:
        if entry := self._active.pop(key, None):
            self._recorder.mark(LIMIT_ENDED, "", entry["number"])

    def end_all(self) -> None:
        for key in list(self._active):
            self.end(key)
