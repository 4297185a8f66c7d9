"""Records which way each branch of the user's code goes, and which exceptions it catches.

It uses ``sys.monitoring``, which Python has from 3.12 on. Only the user's own functions are instrumented, and
a branch that runs too fast to matter to a collective is switched off, so that data loading keeps its speed.
"""

from __future__ import annotations

import opcode
import sys
import threading
import traceback
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from threading import get_ident
from time import perf_counter
from types import CodeType, FrameType
from typing import Any

from nbflight.masking.outline import parse
from nbflight.rank import stacks
from nbflight.rank.insight import arms, exceptions
from nbflight.rank.insight.frame_variables import variables
from nbflight.rank.insight.summaries import summarise_names
from nbflight.recording.control_flow import FIRST_TURNS, LATEST_TURNS, TAKEN, Branch, Statement, Turn
from nbflight.recording.ring.writer import RingWriter
from nbflight.text.places import line_name

_monitoring: Any = getattr(sys, "monitoring", None)
_FREE_TOOLS = (4, 3)  # The others are meant for debuggers, coverage and profilers.
_BURST = 32  # So many visits with no operation between them,
_BURST_S = _BURST * 100e-6  # within this time, switch a branch off.
_UNUSUAL = 16  # An arm that has not been taken for so many visits has its values kept.
_MAX_FUNCTIONS = 50_000
_MAX_VALUES = 300
_CONSTANTS = ("True", "False", "None", "nan", "inf")  # Other single words are only the names of classes.
_CATCH = opcode.opmap.get("PUSH_EXC_INFO", 0)
_instrumented: list[CodeType] = []
_Row = tuple[int, int, int, int, str, str]  # The fields of a Turn.


class _Site:
    __slots__ = (
        "burst_at",
        "burst_head",
        "counts",
        "file",
        "first",
        "is_off",
        "last",
        "latest",
        "listed",
        "statement",
        "visits",
    )

    def __init__(self, file: str, statement: Statement) -> None:
        self.file = file
        self.statement = statement
        self.is_off = False
        self.reset()

    def reset(self) -> None:
        self.visits = 0
        self.counts = [0, 0]
        self.first: list[_Row] = []
        self.latest = deque[_Row](maxlen=LATEST_TURNS), deque[_Row](maxlen=LATEST_TURNS)
        self.burst_head = -1
        self.burst_at = 0.0
        self.last: _Row | None = None
        self.listed: tuple[object, Branch] | None = None  # With the state that it was made from.


class Trail:
    def __init__(self, ring: RingWriter, note_file: Callable[[str], None]) -> None:
        """``note_file`` is told of each file that has a branch."""
        self._ring = ring
        self._note_file = note_file
        self._main_thread = threading.main_thread().ident
        self._sites: dict[tuple[str, Statement], _Site] = {}
        self._arms: dict[tuple[int, int, int], tuple[_Site, int]] = {}
        self._codes: dict[int, CodeType] = {}  # Kept alive, since ``_arms`` knows them by their addresses.
        self._order = count(1)
        self._tool: int | None = None

    @property
    def is_on(self) -> bool:
        return self._tool is not None

    def start(self) -> None:
        """Does nothing before Python 3.12, or if other tools have taken all of Python's places."""
        free = [tool for tool in _FREE_TOOLS if _monitoring and _monitoring.get_tool(tool) is None]
        if not free:
            return
        self._tool = tool = free[0]
        events = _monitoring.events
        _monitoring.use_tool_id(tool, "nbflight")
        _monitoring.register_callback(tool, events.PY_START, self.on_start)
        _monitoring.register_callback(tool, events.BRANCH, self.on_branch)
        _monitoring.register_callback(tool, events.LINE, self.on_line)
        _monitoring.set_events(tool, events.PY_START)
        for code in [*_instrumented, *(frame.f_code for frame in stacks.outwards(stacks.main_frame()))]:
            self.on_start(code, 0)

    def stop(self) -> None:
        tool, self._tool = self._tool, None
        if tool is not None:
            _monitoring.set_events(tool, 0)
            for code in self._codes.values():
                _monitoring.set_local_events(tool, code, 0)
            # Python does not report their start again, so the next trail must be told of them.
            _instrumented[:] = self._codes.values()
            _monitoring.free_tool_id(tool)

    def restart(self) -> None:
        """Count from here, where all ranks are in step again."""
        for site in list(self._sites.values()):
            site.reset()

    def on_start(self, code: CodeType, _offset: int) -> object:
        with suppress(Exception):
            if self._tool is not None and stacks.is_users(code) and len(self._codes) < _MAX_FUNCTIONS:
                events = _monitoring.events
                self._codes[id(code)] = code
                catches = _CATCH in code.co_code[::2] and _has_handler(code)
                _monitoring.set_local_events(self._tool, code, events.BRANCH | events.LINE * catches)
        return _monitoring.DISABLE

    def on_branch(self, code: CodeType, source: int, destination: int) -> object:
        """The hot path."""
        key = id(code), source, destination
        try:
            site, arm = self._arms.get(key) or self._resolve(key, code)
            if site.is_off:
                return _monitoring.DISABLE
            if arm >= 0 and get_ident() == self._main_thread:
                self._visit(site, arm)
            elif arm >= 0:
                site.is_off = True  # Its visits cannot be paired with another rank's.
        except Exception:  # Also a jump of no statement. Nothing may reach the program.
            return _monitoring.DISABLE
        return None

    def on_line(self, code: CodeType, line: int) -> object:
        try:
            handler = arms.handler_at(code, line)
            if handler is None or sys.exc_info()[1] is None:
                return None if handler else _monitoring.DISABLE
            site = self._site(code, handler)
            if get_ident() == self._main_thread:
                self._visit(site, TAKEN)
        except Exception:
            return _monitoring.DISABLE
        return _monitoring.DISABLE if site.is_off else None

    def _resolve(self, key: tuple[int, int, int], code: CodeType) -> tuple[_Site, int]:
        found = arms.arm_of(code, *key[1:])
        if found is None:
            raise LookupError
        resolved = self._arms[key] = self._site(code, found[0]), found[1]
        return resolved

    def _site(self, code: CodeType, statement: Statement) -> _Site:
        file = code.co_filename
        if (file, statement) not in self._sites:
            self._sites[file, statement] = _Site(file, statement)
            self._note_file(file)
        return self._sites[file, statement]

    def _visit(self, site: _Site, arm: int) -> None:
        head = self._ring.head
        site.visits = visit = site.visits + 1
        site.counts[arm] = taken = site.counts[arm] + 1
        latest = site.latest[arm]
        if taken <= FIRST_TURNS or visit - latest[-1][0] > _UNUSUAL:
            row = visit, arm, head, next(self._order), *_describe(site, sys._getframe(2))
            if taken <= FIRST_TURNS:
                site.first.append(row)
        else:
            row = visit, arm, head, next(self._order), "", ""
        latest.append(row)
        site.last = row
        if not visit % _BURST:
            now = perf_counter()
            site.is_off = head == site.burst_head and now - site.burst_at < _BURST_S
            site.burst_head = head
            site.burst_at = now

    def branches(self) -> list[Branch]:
        """Those that were visited last come first."""
        sites = [site for site in list(self._sites.values()) if site.visits or site.is_off]
        found = [_to_branch(site) for site in sites]
        return sorted(found, key=lambda each: -(each.turns[-1].order if each.turns else 0))


def _has_handler(code: CodeType) -> bool:
    """Line events cost something even when they are off, so a function that only has ``with`` gets none."""
    lines = {line for *_, line in code.co_lines()}
    return any(each.kind == "except" and each.line in lines for each in parse(code.co_filename).outline)


def _to_branch(site: _Site) -> Branch:
    """Most branches of a large program have not run since they were last listed."""
    state = site.last, site.is_off
    if (listed := site.listed) and listed[0] == state:
        return listed[1]
    rows = sorted({*site.first, *site.latest[0].copy(), *site.latest[1].copy()})
    if not all(site.counts) and site.statement.kind != "except":
        rows = rows[:1] + rows[1:][-2:]  # The counts say all about the visits between these.
    turns = () if site.is_off else tuple(Turn(*row) for row in rows)
    counts = site.counts[0], site.counts[1]
    branch = Branch(stacks.file_name(site.file), site.statement.line, counts, turns, not site.is_off)
    site.listed = state, branch
    return branch


def _describe(site: _Site, frame: FrameType) -> tuple[str, str]:
    """The values that decided a branch and the counters of the loops around it, and what it has caught."""
    statement = site.statement
    outline = parse(site.file).outline
    loops = [
        it for it in outline if it.kind == "for" and it.first <= statement.line <= it.last and not it.calls
    ]
    scope = variables(frame)
    counters = summarise_names([name for loop in loops for name in loop.sets], scope, frame.f_globals)
    values = summarise_names(statement.reads, scope, frame.f_globals)
    values |= {name: text for name, text in counters.items() if text.isdecimal()}
    shown = ", ".join(
        f"{name} = {text}" for name, text in values.items() if not text.isidentifier() or text in _CONSTANTS
    )
    error = sys.exc_info()[1]
    return shown[:_MAX_VALUES], _describe_caught(error) if error and statement.kind == "except" else ""


def _describe_caught(error: BaseException) -> str:
    places = list(traceback.walk_tb(error.__traceback__))[::-1]
    frame, line = next((place for place in places if stacks.is_users(place[0].f_code)), places[0])
    where = line_name(stacks.file_name(frame.f_code.co_filename), line)
    return f"{exceptions.describe(error, places)[:_MAX_VALUES]} (raised at {where})"
