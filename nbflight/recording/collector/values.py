"""Joins the windows of value checks that a rank writes into a history, which thins out with age."""

from __future__ import annotations

import os
from bisect import bisect_left
from collections import deque
from collections.abc import Sequence
from functools import lru_cache
from hashlib import blake2b
from typing import TypeVar

from nbflight.protocol.codec import from_rows
from nbflight.recording.values import PART, ZERO, Key, Pass, Step, Values, split_parts

_ROWS_IN_JOB = 32_768
_MOST_ROWS = 256
_FEWEST_ROWS = 24
_ROWS_WITH_PARTS = 6
_PINNED_AROUND = 4
_MAX_PINS = 16
_KEYS = 48
# A short input can be found from its digest by trying all. So a recording gets digests under a secret key.
_SECRET = os.urandom(16)
_Row = TypeVar("_Row", Pass, Step)


@lru_cache(maxsize=1 << 16)
def _seal(digest: str) -> str:
    if digest in ("", ZERO):
        return digest
    return blake2b(digest.encode(), key=_SECRET).hexdigest()[: len(digest)]


@lru_cache(maxsize=64)
def _seal_parts(digests: str, names: str) -> str:
    """Each parameter gets a key of its own, so that a known one does not give away another."""
    parts = enumerate(split_parts(digests))
    return "".join(part if part == ZERO else _seal(f"{names} {at} {part}")[:PART] for at, part in parts)


class ValueHistory:
    def __init__(self, world_size: int) -> None:
        self._recent = min(max(_ROWS_IN_JOB // max(world_size, 1), _FEWEST_ROWS), _MOST_ROWS)
        self._pins: deque[int] = deque(maxlen=_MAX_PINS)

    def pin(self, time_ns: int) -> None:
        """Keep the rows from around this time, since a warning rests on them."""
        if time_ns not in self._pins:
            self._pins.append(time_ns)

    def merge(self, known: Values | None, rows: object, offset_ns: int) -> Values:
        """``rows`` is a rank's latest window. What it no longer lists is dropped."""
        window = from_rows(rows, Values)
        passes = {feed.key: feed.passes for feed in (known.feeds if known else ())}
        steps = {model.key: model.steps for model in (known.models if known else ())}
        keys = {loop.key: loop.keys for loop in (known.loops if known else ())}
        return window._replace(
            feeds=tuple(
                it._replace(passes=self._passes(passes.get(it.key, ()), it.passes, offset_ns))
                for it in window.feeds
            ),
            models=tuple(
                it._replace(steps=self._steps(steps.get(it.key, ()), it.steps, offset_ns, it.names))
                for it in window.models
            ),
            spots=tuple(it._replace(time_ns=it.time_ns + offset_ns) for it in window.spots),
            loops=tuple(
                it._replace(keys=_keys(keys.get(it.key, ()), it.keys, offset_ns)) for it in window.loops
            ),
        )

    def _passes(self, old: Sequence[Pass], window: Sequence[Pass], offset_ns: int) -> tuple[Pass, ...]:
        new = [
            it._replace(time_ns=it.time_ns + offset_ns, batch=_seal(it.batch)) for it in _after(old, window)
        ]
        return self._thinned([*old, *new])

    def _steps(
        self, old: Sequence[Step], window: Sequence[Step], offset_ns: int, names: str
    ) -> tuple[Step, ...]:
        new = [
            it._replace(
                time_ns=it.time_ns + offset_ns,
                sample=_seal(it.sample),
                gradient_sample=_seal(it.gradient_sample),
                whole=_seal(it.whole),
                weights=_seal_parts(it.weights, names),
                gradients=_seal_parts(it.gradients, names),
            )
            for it in _after(old, window)
        ]
        rows = [*old, *new]
        for at in [at for at, row in enumerate(rows) if row.weights][:-_ROWS_WITH_PARTS]:
            rows[at] = rows[at]._replace(weights="", gradients="")
        return self._thinned(rows)

    def _thinned(self, rows: list[_Row]) -> tuple[_Row, ...]:
        """The first, the latest, the pinned, and every 2nd, 4th, ... of the rest: the same on every rank."""
        if len(rows) <= 2 * self._recent:
            return tuple(rows)
        stride = 1 << (2 * rows[-1].number // self._recent).bit_length()
        times = [row.time_ns for row in rows]
        kept = {0, *range(len(rows) - self._recent, len(rows))}
        for place in (bisect_left(times, pin) for pin in self._pins):
            kept.update(range(place - _PINNED_AROUND, place + _PINNED_AROUND))
        return tuple(row for at, row in enumerate(rows) if at in kept or row.number % stride == 0)


def _after(old: Sequence[_Row], window: Sequence[_Row]) -> list[_Row]:
    return [row for row in window if not old or row.number > old[-1].number]


def _keys(old: Sequence[Key], window: Sequence[Key], offset_ns: int) -> tuple[Key, ...]:
    """The first and the latest."""
    new = (row for row in window if not old or row.seq > old[-1].seq)
    rows = [*old, *(row._replace(time_ns=row.time_ns + offset_ns, digest=_seal(row.digest)) for row in new)]
    del rows[_KEYS:-_KEYS]
    return tuple(rows)
