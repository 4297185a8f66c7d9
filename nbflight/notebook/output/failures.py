"""How errors read in a cell: as their message, with none of nbflight's own frames."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

from nbflight.errors import FlightError

_Error = TypeVar("_Error", bound=BaseException)


class RankError(FlightError):
    """A cell raised on some ranks, or a rank died in it."""


def concise(error: _Error, lines: Sequence[str] = ()) -> _Error:
    """Have IPython show ``lines``, or else the message, instead of a traceback."""
    shown = list(lines) or [f"\x1b[31m{type(error).__name__}\x1b[0m: {error}"]
    vars(error).setdefault("_render_traceback_", lambda: shown)
    return error


def last_line(name: str, message: str) -> str:
    """An exception in one line."""
    first = message.strip().partition("\n")[0][:500]
    return f"{name}: {first}" if first else name
