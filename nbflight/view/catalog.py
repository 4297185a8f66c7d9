"""Lasting numbers for groups, signatures and stacks, so that each crosses the wire once."""

from __future__ import annotations

import secrets
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nbflight.recording.model import NONE, Table

MIN_CAPACITY = 20_000


class Catalog:
    """Only grows, so a browser need only say how many entries it has. A snapshot's own numbers may change."""

    def __init__(self, origin_ns: int) -> None:
        self.token = secrets.token_hex(6)
        self.origin_ns = origin_ns
        self.entries: list[Any] = []
        self._numbers: dict[tuple[Any, Any], int] = {}
        self._capacity = 0

    def renumber(self, column: Table, table: Sequence[Any], describe: Callable[[Any], Any]) -> Table:
        """Turn indices into ``table`` into indices into ``entries``."""
        used, places = np.unique(column, return_inverse=True)
        numbers = [NONE if index == NONE else self._number(table[index], describe) for index in used.tolist()]
        return np.array(numbers, np.int32)[places]

    def settle(self) -> None:
        """Call after each answer. The first says how many entries the job needs at one time."""
        self._capacity = self._capacity or max(MIN_CAPACITY, 2 * len(self.entries))

    @property
    def full(self) -> bool:
        """A job whose shapes keep changing would grow it for ever, so it is replaced."""
        return len(self.entries) > self._capacity

    def _number(self, value: Any, describe: Callable[[Any], Any]) -> int:
        number = self._numbers.setdefault((describe, value), len(self.entries))
        if number == len(self.entries):
            self.entries.append(describe(value))
        return number
