"""The marks, changes of state and cell sources of an attempt, each bounded."""

from __future__ import annotations

from collections import deque
from typing import TypeVar

from nbflight.protocol.messages import CellEntry, ChangeEntry, MarkEntry, OutlineEntry, ParametersEntry
from nbflight.protocol.states import RankState
from nbflight.recording.collector.rank_process import RankProcess
from nbflight.recording.collector.tables import to_stack, to_statement
from nbflight.recording.control_flow import Outline
from nbflight.recording.model import LIMIT_ENDED, NONE, UNABORTABLE, UNRECORDED, Change, Frame, Mark, Stack

MAX_MARKS_OF_A_KIND = 2000
MAX_CHANGES = 20_000
MAX_CELLS = 2000
MAX_MODELS = 256
_ABOUT_A_LIMIT = (UNRECORDED, UNABORTABLE, LIMIT_ENDED)  # Kinds of mark.
_ABOUT_A_PROCESS = ("off", "graph", *_ABOUT_A_LIMIT)
_Key = TypeVar("_Key")
_Value = TypeVar("_Value")


def _put(table: dict[_Key, _Value], key: _Key, value: _Value, limit: int) -> None:
    table[key] = value
    if len(table) > limit:
        del table[next(iter(table))]


class EventLog:
    def __init__(self) -> None:
        self._marks: dict[str, dict[Mark, Mark]] = {}
        self._changes: deque[Change] = deque(maxlen=MAX_CHANGES)
        self.outlines: dict[str, Outline] = {}
        self.parameters: dict[str, tuple[str, ...]] = {}
        self._cells: dict[str, tuple[str, list[str]]] = {}

    def add_outline(self, entry: OutlineEntry) -> None:
        known = self.outlines.get(entry["file"], ())
        if added := set(map(to_statement, entry["statements"])).difference(known):
            merged = sorted(added.union(known), key=lambda each: (each.line, -each.end, each.kind))
            _put(self.outlines, entry["file"], tuple(merged), MAX_CELLS)

    def add_parameters(self, entry: ParametersEntry) -> None:
        _put(self.parameters, entry["key"], tuple(entry["names"]), MAX_MODELS)

    def marks(self) -> list[Mark]:
        return sorted(mark for marks in self._marks.values() for mark in marks.values())

    def changes(self) -> list[Change]:
        return sorted(self._changes, key=lambda change: change.time_ns)

    def mark(self, mark: Mark) -> None:
        if mark.kind in _ABOUT_A_LIMIT and len(self._marks.get(mark.kind, ())) >= MAX_MARKS_OF_A_KIND:
            self._forget_ended_limits()
        key = mark
        marks = self._marks.setdefault(mark.kind, {})
        if mark.kind == "cell":  # Every rank writes one; the first stands for all.
            key = mark._replace(time_ns=0, rank=NONE)
            mark = min(mark._replace(rank=NONE), marks.get(key, mark))
        _put(marks, key, mark, MAX_MARKS_OF_A_KIND)

    def _forget_ended_limits(self) -> None:
        """They must not crowd out a limit that stands, and a limit must not outlast its end."""
        ended_ns = {(end.rank, end.number): end.time_ns for end in self._marks.pop(LIMIT_ENDED, ())}
        for kind in self._marks.keys() & _ABOUT_A_LIMIT if ended_ns else ():
            self._marks[kind] = {
                it: it for it in self._marks[kind] if it.time_ns > ended_ns.get((it.rank, it.number), -1)
            }

    def forget_process(self, rank: int) -> None:
        """What a rank's earlier process could not record says nothing about the one that replaces it."""
        for kind in self._marks.keys() & _ABOUT_A_PROCESS:
            self._marks[kind] = {key: mark for key, mark in self._marks[kind].items() if mark.rank != rank}

    def change(self, change: Change) -> None:
        self._changes.append(change)

    def add_entry(self, process: RankProcess, entry: MarkEntry | ChangeEntry | CellEntry) -> None:
        if entry["type"] == "cell":
            _put(self._cells, entry["file"], (entry["name"], entry["lines"]), MAX_CELLS)
            return
        time_ns = process.local_time(entry["time_ns"])
        if entry["type"] == "mark":
            self.mark(Mark(time_ns, entry["kind"], entry["text"], entry["number"], process.rank))
        else:
            self.change(
                Change(
                    time_ns,
                    process.rank,
                    RankState(entry["state"]),
                    entry["detail"],
                    entry["cell"],
                    to_stack(entry["stack"]),
                    entry["error_type"],
                )
            )

    def with_cells(self, stack: Stack) -> Stack:
        """Give frames that were seen from outside their cells' names and lines, and drop the kernel's."""
        frames = tuple(map(self._with_cell, stack))
        in_cells = [depth for depth, frame in enumerate(frames) if frame.cell is not None]
        return frames[: in_cells[-1] + 1] if in_cells else frames

    def _with_cell(self, frame: Frame) -> Frame:
        name, lines = self._cells.get(frame.file, (frame.file, []))
        source = lines[frame.line - 1].strip() if 0 < frame.line <= len(lines) else frame.source
        return frame._replace(file=name, source=source)
