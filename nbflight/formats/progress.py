"""Going through a large table in pieces, so that memory stays level and the user sees how far it has come."""

from __future__ import annotations

from collections.abc import Callable, Iterator

Progress = Callable[[float], None]  # Takes the share that is done, from 0 to 1.
_PIECE = 20_000


def no_progress(_share: float) -> None:
    """For a caller that shows none."""


def pieces(start: int, end: int, total: int, progress: Progress) -> Iterator[slice]:
    """Slices that cover the rows from ``start`` to ``end``, of a table of ``total`` rows."""
    for first in range(start, end, _PIECE):
        progress(first / total)
        yield slice(first, min(first + _PIECE, end))
