"""Writes a rank's variables and branches to its ring when it stops issuing operations, ends, or is asked."""

from __future__ import annotations

import threading
import time
import traceback
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import accumulate, islice, takewhile
from types import FrameType
from typing import TYPE_CHECKING

from nbflight.masking.outline import parse
from nbflight.protocol.messages import FrameRow, Snapshot, StackRows
from nbflight.protocol.states import RankState
from nbflight.rank import stacks
from nbflight.rank.insight.frame_variables import variables
from nbflight.rank.insight.outlines import Outlines
from nbflight.rank.insight.summaries import KERNEL_NAMES, summarise_names
from nbflight.rank.insight.trail import Trail
from nbflight.recording.ring import layout

if TYPE_CHECKING:
    from nbflight.rank.session import Session

Place = tuple[FrameType, int]  # A frame and its line.
_QUIET_S = 0.3
_AGAIN_S = 1.0
_WHILE_BUSY_S = 10.0
_MAX_SCOPES = 12
_MAX_VALUES = 60


class Snapshots:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._ring = session.recorder.ring
        self._outlines = Outlines(session.recorder)
        self.trail = Trail(self._ring, self._outlines.note_file)
        self.question = 0
        self._lock = threading.RLock()
        self._head = 0
        self._issued_at = self._taken_at = time.monotonic()
        self._last: Snapshot | None = None
        self._kept_at = -1  # The rank has left its program's frames since this many operations.

    def poll(self) -> None:
        """In the watchdog."""
        with self._lock:
            self._outlines.write_new()
        now = time.monotonic()
        if self._head != self._ring.head:
            self._head = self._ring.head
            self._issued_at = now
        status = self._session.status
        is_quiet = now - self._issued_at >= _QUIET_S
        is_first = self._taken_at < self._issued_at
        is_due = (
            is_first or now - self._taken_at >= _AGAIN_S
            if is_quiet
            else now - self._taken_at >= _WHILE_BUSY_S
        )
        if is_due and status.state is RankState.RUNNING:
            self.take(has_variables=is_quiet)

    def take(self, has_variables: bool = True) -> None:
        """Of the main thread as it is now. It can be called from any thread."""
        if self._session.status.state is not RankState.RUNNING or self._kept_at == self._ring.head:
            self._write(self._last["scopes"] if self._last else [])
            return
        frames = list(stacks.outwards(stacks.main_frame())) if has_variables else []
        self._write(self._scopes([(frame, frame.f_lineno or 0) for frame in frames]))

    def take_at_end(self, error: BaseException | None = None, file: str = "") -> None:
        """In the main thread, where the program or the cell in ``file`` ends. These variables are kept."""
        places = list(traceback.walk_tb(error.__traceback__))[::-1] if error else []
        if not places and self._kept_at == self._ring.head:
            return
        scopes = self._scopes(
            places or [(it, it.f_lineno or 0) for it in stacks.outwards(stacks.main_frame())]
        )
        namespace = self._session.namespace
        if not scopes and (file := file or str(namespace.get("__file__", ""))):
            self._outlines.note_file(file)
            scopes = [((stacks.file_name(file), 0, "<module>", ""), _values(file, 0, namespace, namespace))]
        self._kept_at = self._ring.head
        self._write(scopes)

    def restart(self) -> None:
        """A cell begins, or the groups are new."""
        self._kept_at = -1
        self.trail.restart()
        if self._last and (self._last["scopes"] or self._last["branches"]):
            self._write([])

    def _scopes(self, places: Sequence[Place]) -> list[tuple[FrameRow, dict[str, str]]]:
        scopes: list[tuple[FrameRow, dict[str, str]]] = []
        for depth, (frame, line) in enumerate(places):
            code = frame.f_code
            self._session.recorder.definitions.unoutlined.add((code.co_filename, line))
            if stacks.is_users(code) and len(scopes) < _MAX_SCOPES:
                values = {}
                with suppress(Exception):  # They can change while they are read. Recording must go on.
                    own = variables(frame, places[depth - 1][0] if depth else None)
                    values = _values(code.co_filename, line, own, frame.f_globals)
                scopes.append((stacks.describe([(frame, line)])[0], values))
        return scopes

    def _write(self, scopes: list[tuple[FrameRow, dict[str, str]]]) -> None:
        workers: list[StackRows] = [library.stuck_worker() for library in self._session.libraries]
        with self._lock:
            self._taken_at = time.monotonic()
            self._outlines.write_new()
            snapshot = Snapshot(
                question=self.question,
                operations=self._ring.head,
                scopes=scopes,
                branches=[*self.trail.branches()] if self.trail.is_on else None,
                worker_stack=next(filter(None, workers), []),
            )
            if snapshot != self._last:
                self._last = snapshot
                self._ring.write_slot(layout.SNAPSHOT, _fitted(snapshot))


def _fitted(snapshot: Snapshot) -> Snapshot:
    """Without what does not fit the slot. A branch that is left out is marked as not followed."""
    branches = snapshot["branches"]
    bare = [(*each[:3], (), False) for each in branches or ()]
    room = layout.room_beside(snapshot | {"branches": branches and bare})
    if room < 0:
        snapshot = snapshot | {"branches": None}
        while layout.room_beside(snapshot) < 0:
            snapshot = snapshot | {"scopes": snapshot["scopes"][:-1]}
    elif branches:
        needed = accumulate(_encoded_size(each[3]) for each in branches)
        kept = sum(1 for _ in takewhile(lambda size: size <= room, needed))
        snapshot = snapshot | {"branches": [*branches[:kept], *bare[kept:]]}
    return snapshot


@lru_cache(maxsize=1024)
def _encoded_size(turns: tuple[object, ...]) -> int:
    return len(layout.encode(turns))


def _values(file: str, line: int, own: Mapping[str, object], shared: Mapping[str, object]) -> dict[str, str]:
    """What the function's branches and loops use comes first, and then its other variables."""
    outline = parse(file).outline
    function = max((it.line for it in outline if it.kind == "def" and it.first <= line <= it.last), default=0)
    branches = [it for it in outline if it.function == function and it.kind in ("if", "for", "while")]
    names = [name for each in branches for name in (*each.sets, *each.reads)]
    names += [name for name in list(own) if isinstance(name, str) and not name.startswith("_")]
    values = summarise_names(dict.fromkeys(name for name in names if name not in KERNEL_NAMES), own, shared)
    return {
        name[: stacks.MAX_TEXT]: text[: stacks.MAX_TEXT] for name, text in islice(values.items(), _MAX_VALUES)
    }
