"""Tells whether a rank that issues no operation is making progress, as in tokenising or saving.

It is if it reaches a new line, moves on in a ``for`` loop or an import, or reads or writes much. A ``while``
loop does not count, because that is how programs wait.
"""

from __future__ import annotations

import dis
import sys
import time
from collections.abc import Hashable, Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import takewhile
from types import CodeType, FrameType

import psutil

from nbflight.rank import stacks
from nbflight.rank.insight.frame_variables import variables

_MIN_BYTES = 1 << 20
_MAX_PLACES = 10_000
_MAX_FRAMES = 48
_STORES = ("STORE_FAST", "STORE_NAME", "STORE_GLOBAL", "STORE_DEREF", "UNPACK_", "EXTENDED_ARG")

_Place = tuple[tuple[int, int], ...]  # Each user frame's code, by id, and its line. Outermost first.


class Motion:
    def __init__(self) -> None:
        self.since_ns = 0
        self.moved_ns = 0
        self._phase: Hashable = None
        self._is_moving = False
        self._place: _Place = ()
        self._places: set[_Place] = set()
        self._loops: dict[Hashable, Hashable] = {}
        self._bytes = 0
        self._modules = 0

    def observe(self, frames: list[FrameType], phase: Hashable) -> None:
        """``phase`` changes with each operation and cell. Progress counts only within one phase."""
        if phase != self._phase:
            self._phase = phase
            self._is_moving = False
            self._places = set()
            return
        is_first = not self._places
        frames = stacks.of_program(frames)[-_MAX_FRAMES:]
        signs = (
            self._is_at_new_line(frames),
            self._has_advanced_in_loop(frames),
            self._has_imported(frames),
            self._has_moved_data(),
        )
        if any(signs) and not is_first:
            self.moved_ns = time.time_ns()
            if not self._is_moving:
                self._is_moving = True
                self.since_ns = self.moved_ns

    def _is_at_new_line(self, frames: list[FrameType]) -> bool:
        own = (each for each in reversed(frames) if stacks.is_users(each.f_code))
        before, self._place = self._place, tuple((id(each.f_code), each.f_lineno or 0) for each in own)
        is_new = self._place not in self._places and len(self._places) < _MAX_PLACES
        if is_new:
            self._places.add(self._place)
        return is_new and not _goes_back(before, self._place)

    def _has_advanced_in_loop(self, frames: list[FrameType]) -> bool:
        before = self._loops
        self._loops = dict(_loop_values(frames))
        return any(before.get(key, value) != value for key, value in self._loops.items())

    def _has_imported(self, frames: list[FrameType]) -> bool:
        before, self._modules = self._modules, len(sys.modules)
        return self._modules > before and any(stacks.is_import(each.f_code) for each in frames)

    def _has_moved_data(self) -> bool:
        before = self._bytes
        with suppress(psutil.Error, AttributeError, ValueError):
            counters = psutil.Process().io_counters()
            self._bytes = counters.read_chars + counters.write_chars
        return self._bytes - before >= _MIN_BYTES


def _goes_back(before: _Place, now: _Place) -> bool:
    """Then a loop has gone round. One that polls is seldom seen on any line but that of its sleep."""
    changes = (pair for pair in zip(before, now, strict=False) if pair[0] != pair[1])
    return next((old[0] == new[0] and new[1] < old[1] for old, new in changes), False)


def _loop_values(frames: list[FrameType]) -> Iterator[tuple[Hashable, Hashable]]:
    """The variables of the ``for`` loops that are running, up to the first ``while`` loop from outside."""
    for depth in reversed(range(len(frames))):
        frame = frames[depth]
        for start, end, names in _loops(frame.f_code):
            if not start <= frame.f_lasti <= end:
                continue
            if names is None and not stacks.is_users(frame.f_code):
                return  # A library that polls goes through its connections or processes again and again.
            values = variables(frame, frames[depth - 1] if depth else None) if names else {}
            for name in names or ():
                value = values.get(name)
                is_plain = type(value) in (int, float, str)
                yield (id(frame.f_code), start, name), hash(value) if is_plain else id(value)


@lru_cache(maxsize=256)
def _loops(code: CodeType) -> list[tuple[int, int, tuple[str, ...] | None]]:
    """Each loop's first and last offset, and its variables, or None for ``while``. Outermost first."""
    instructions = list(dis.get_instructions(code))
    loops: dict[int, tuple[int, tuple[str, ...] | None]] = {}
    for index, each in enumerate(instructions):
        if each.opname == "FOR_ITER":
            stores = takewhile(lambda it: it.opname.startswith(_STORES), instructions[index + 1 :])
            names = [it.argval[0] if isinstance(it.argval, tuple) else it.argval for it in stores]
            loops[each.offset] = each.argval, tuple(name for name in names if isinstance(name, str))
        elif _is_jump_back(each):
            # The jump of a long ``for`` loop goes to the prefix of its instruction.
            starts = {start for start, (_, names) in loops.items() if names is not None}
            if starts.isdisjoint((each.argval, each.argval + 2)):
                loops[each.argval] = each.offset, None
    return [(start, end, names) for start, (end, names) in sorted(loops.items())]


def _is_jump_back(instruction: dis.Instruction) -> bool:
    is_jump = "JUMP" in instruction.opname and "NO_INTERRUPT" not in instruction.opname
    return is_jump and instruction.argval < instruction.offset
