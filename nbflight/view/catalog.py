"""Gives groups, signatures and stacks numbers that never change, so that each is sent only once."""

from __future__ import annotations

import secrets
from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar

import numpy as np

from nbflight.recording.model import NONE, Table
from nbflight.view.messages import Entry

MIN_CAPACITY = 20_000
_T = TypeVar("_T", bound=Hashable)


class Catalog:
    """A list that only grows, so a browser need only say how many of its entries it has.

    The indices in a recording cannot serve, because they change from one snapshot of a job to the next.
    """

    def __init__(self, origin_ns: int) -> None:
        self.token = secrets.token_hex(6)
        self.origin_ns = origin_ns
        self.entries: list[Entry] = []
        self._numbers: dict[Hashable, int] = {}
        self._capacity = 0

    def renumber(self, column: Table, table: Sequence[_T], describe: Callable[[_T], Entry]) -> Table:
        """Turn indices into ``table`` into indices into ``entries``."""
        used, places = np.unique(column, return_inverse=True)
        numbers = [NONE if index == NONE else self._number(table[index], describe) for index in used.tolist()]
        return np.array(numbers, np.int32)[places]

    def fix_capacity(self) -> None:
        """Sets the capacity from the size of the first update. Later calls change nothing."""
        self._capacity = self._capacity or max(MIN_CAPACITY, 2 * len(self.entries))

    @property
    def full(self) -> bool:
        """True when it is time for a new catalog. A job whose shapes keep changing would grow it for ever."""
        return len(self.entries) > self._capacity

    def _number(self, value: _T, describe: Callable[[_T], Entry]) -> int:
        number = self._numbers.setdefault((describe, value), len(self.entries))
        if number == len(self.entries):
            self.entries.append(describe(value))
        return number
