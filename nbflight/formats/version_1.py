"""Brings a recording that was read from a file of format version 1 up to date.

Version 1 had no ``error_type`` or ``returncode``. It held both only in the sentence ``detail``.
"""

from __future__ import annotations

import re
import signal
from dataclasses import replace

from nbflight.protocol.states import RankState
from nbflight.recording.model import Recording

_EXCEPTION = re.compile(r"(?:[a-z_]\w*\.)*([A-Za-z_][\w.<>]*)(?::|$)")
_EXIT = re.compile(r"exit(?:ed)? (?:with )?(?:code|status) (-?\d{1,9})")
_SIGNAL = re.compile(r"killed by (?:(SIG[A-Z0-9]+)|signal (\d{1,3}))")
_MAX_NAME = 256


def migrate(recording: Recording) -> Recording:
    ranks = [
        replace(
            rank,
            error_type=_error_type(rank.state, rank.detail),
            returncode=_returncode(rank.state, rank.detail),
        )
        for rank in recording.ranks
    ]
    changes = [
        change._replace(
            error_type=_error_type(change.state, change.detail),
            returncode=_returncode(change.state, change.detail),
        )
        for change in recording.changes
    ]
    return replace(recording, ranks=ranks, changes=changes)


def _error_type(state: RankState, detail: str) -> str:
    found = _EXCEPTION.match(detail[:_MAX_NAME]) if state is RankState.RAISED else None
    return found[1] if found else ""


def _returncode(state: RankState, detail: str) -> int | None:
    if state is RankState.RAISED:  # The text is the exception's, and may be about some other process.
        return None
    if exited := _EXIT.search(detail):
        return int(exited[1])
    if killed := _SIGNAL.search(detail):
        number = int(killed[2]) if killed[2] else signal.Signals.__members__.get(killed[1])
        return -number if number else None
    return None
