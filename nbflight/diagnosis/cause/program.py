"""Questions about the outlines of a recording's source files."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

from nbflight.recording.control_flow import JUMPS, LOOPS, Outline, Statement
from nbflight.recording.model import Frame, Recording
from nbflight.recording.user_code import is_user_file

BRANCHES = ("if", "except", *LOOPS)


class Line(NamedTuple):
    """A statement, with its file."""

    file: str
    statement: Statement

    @property
    def kind(self) -> str:
        return self.statement.kind

    @property
    def number(self) -> int:
        return self.statement.line


class Program:
    """It remembers its answers, so that a search does not go through a large program again at each step."""

    def __init__(self, recording: Recording) -> None:
        self._outlines = recording.outlines
        self.users_lines = cache(self._users_lines)
        self.function_at = cache(self._function_at)
        self.around = cache(self._around)
        self._by_name = cache(self._index_by_name)
        self._by_function = cache(self._index_by_function)
        self._functions = cache(self._index_functions)

    def outline(self, file: str) -> Outline:
        return self._outlines.get(file, ())

    def _users_lines(self, kind: str) -> list[Line]:
        files = filter(is_user_file, self._outlines)
        return [Line(file, each) for file in files for each in self.outline(file) if each.kind == kind]

    def setting(self, kind: str, names: Iterable[str]) -> list[Line]:
        """The user's statements of this kind that set a variable or an attribute of one of these names."""
        lines = self.users_lines(kind)
        places = self._by_name(kind)
        return [lines[at] for at in sorted({at for name in names for at in places.get(name, ())})]

    def _index_by_name(self, kind: str) -> dict[str, list[int]]:
        places = defaultdict(list)
        for at, line in enumerate(self.users_lines(kind)):
            for target in line.statement.sets:
                places[target.rpartition(".")[2]].append(at)
        return places

    def _index_functions(self, file: str) -> dict[int, Statement]:
        return {it.line: it for it in self.outline(file) if it.kind == "def"}

    def _function_at(self, file: str, line: int) -> int:
        return max(
            (it.line for it in self._functions(file).values() if it.first <= line <= it.last), default=0
        )

    def function_name(self, line: Line) -> str:
        own = self._functions(line.file).get(line.statement.function)
        return own.sets[0] if own and own.sets else "<module>"

    def _index_by_function(self, file: str) -> dict[int, list[Line]]:
        lines = defaultdict(list)
        for each in self.outline(file):
            lines[each.function].append(Line(file, each))
        return lines

    def beside(self, file: str, line: int) -> list[Line]:
        """The statements of the function that holds this line."""
        return self._by_function(file).get(self.function_at(file, line), [])

    def _around(self, file: str, line: int, called: frozenset[str] = frozenset()) -> list[Line]:
        """The branches and loops that hold a line, outermost first. ``called`` names what it is calling."""
        return [
            it for it in self.beside(file, line) if it.kind in BRANCHES and holds(it.statement, line, called)
        ]

    def guard_of(self, line: Line) -> Line | None:
        """The innermost ``if`` or ``except`` around a statement, unless a loop lies between them."""
        inner = [each for each in self.around(line.file, line.number) if each != line][-1:]
        return inner[0] if inner and inner[0].kind not in LOOPS else None

    def within(self, line: Line, kinds: tuple[str, ...] = JUMPS) -> list[Line]:
        """The statements of these kinds that a branch holds."""
        own = line.statement
        return [
            it
            for it in self.beside(line.file, own.line)
            if it.kind in kinds and own.line <= it.number <= own.end
        ]

    def frame(self, line: Line) -> Frame:
        return Frame(line.file, line.number, self.function_name(line), line.statement.source)


def holds(statement: Statement, line: int, called: frozenset[str] = frozenset()) -> bool:
    """True if the statement decides whether, or how often, this line runs."""
    if statement.calls:
        return statement.line <= line <= statement.end and not called.isdisjoint(statement.calls)
    if statement.kind in ("except", "while"):
        return statement.line <= line <= statement.end
    return statement.first <= line <= (statement.end if statement.kind == "if" else statement.last)


def is_in_first_arm(statement: Statement, line: int) -> bool:
    return statement.kind != "if" or line <= statement.last
