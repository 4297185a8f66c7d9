"""The latest rows of a rank's value checks, and the ring's slot that holds them."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, TypeVar

from nbflight.protocol.checks import Check
from nbflight.recording.ring import layout
from nbflight.recording.ring.writer import RingWriter
from nbflight.recording.values import Feed, Key, Loop, Model, Pass, Spot, Step, Values

_WINDOW_NS = 3_000_000_000  # A monitor that is away for longer misses some rows.
_FEWEST_ROWS = 12
_MOST_ROWS = 128
_ROWS_WITH_PARTS = 3
_MAX_SUBJECTS = 8  # Of each kind.
_MAX_NAMES_BYTES = layout.MAX_ENTRY_BYTES // 2
_Subject = TypeVar("_Subject", Feed, Model, Loop)
_Row = TypeVar("_Row", Pass, Step, Key)


class History:
    def __init__(self, ring: RingWriter, checks: tuple[Check, ...]) -> None:
        self._ring = ring
        self.lock = threading.RLock()
        self._values = Values(checks)
        self._feeds: dict[str, tuple[Feed, deque[Pass]]] = {}
        self._models: dict[str, tuple[Model, deque[Step]]] = {}
        self._loops: dict[str, tuple[Loop, deque[Key]]] = {}
        self._is_changed = True

    def update(self, **fields: Any) -> None:
        """Change fields of ``Values`` that are not tables."""
        with self.lock:
            self._values = self._values._replace(**fields)
            self._is_changed = True

    @property
    def spots(self) -> tuple[Spot, ...]:
        return self._values.spots

    def begin_round(self, name: str) -> None:
        """What was seen of replicas before an abort or a repair no longer holds."""
        with self.lock:
            self._models.clear()
            self.update(round=name, counts=None)

    def add_pass(self, feed: Feed, row: Pass) -> None:
        self._add(self._feeds, feed, row)

    def add_key(self, loop: Loop, row: Key) -> None:
        self._add(self._loops, loop, row)

    def add_step(self, model: Model, row: Step | None, names: Sequence[str]) -> None:
        self._add(self._models, model, row)
        with self._ring.lock:
            if model.names not in self._ring.defined:
                room = _MAX_NAMES_BYTES // max(len(names), 1)
                listed = [name[-room:] for name in names]
                self._ring.define(model.names, {"type": "parameters", "key": model.names, "names": listed})

    def _add(
        self, table: dict[str, tuple[_Subject, deque[_Row]]], subject: _Subject, row: _Row | None
    ) -> None:
        with self.lock:
            rows = table.pop(subject.key, (subject, deque(maxlen=_MOST_ROWS)))[1]
            if row is not None:
                rows.append(row)
            table[subject.key] = subject, rows
            if len(table) > _MAX_SUBJECTS:
                del table[next(iter(table))]
            self._is_changed = True

    def write(self) -> None:
        with self.lock:
            if not self._is_changed:
                return
            self._is_changed = False
            for subjects, rows in ((_MAX_SUBJECTS, _MOST_ROWS), (_MAX_SUBJECTS, _FEWEST_ROWS), (2, 4)):
                with suppress(OverflowError):
                    self._ring.write_slot(layout.VALUES, {"rows": self._window(subjects, rows)})
                    return

    def _window(self, subjects: int, rows: int) -> Values:
        feeds = self._feeds.values()
        models = self._models.values()
        loops = self._loops.values()
        return self._values._replace(
            feeds=tuple(it._replace(passes=tuple(_latest(all_, rows))) for it, all_ in feeds)[-subjects:],
            models=tuple(it._replace(steps=_few_parts(_latest(all_, rows))) for it, all_ in models)[
                -subjects:
            ],
            loops=tuple(it._replace(keys=tuple(all_)[-rows // 2 :]) for it, all_ in loops)[-subjects:],
        )


def _latest(rows: deque[_Row], most: int) -> list[_Row]:
    oldest_ns = time.time_ns() - _WINDOW_NS
    count = max(sum(row.time_ns > oldest_ns for row in rows), _FEWEST_ROWS)
    return list(rows)[-min(count, most) :]


def _few_parts(rows: list[Step]) -> tuple[Step, ...]:
    for at in [at for at, row in enumerate(rows) if row.weights][:-_ROWS_WITH_PARTS]:
        rows[at] = rows[at]._replace(weights="", gradients="")
    return tuple(rows)
