"""Questions about the outlines of a recording's source files."""

from __future__ import annotations

from collections.abc import Iterator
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
    def __init__(self, recording: Recording) -> None:
        self._outlines = recording.outlines
        self._functions: dict[tuple[str, int], list[Line]] = {}

    def outline(self, file: str) -> Outline:
        return self._outlines.get(file, ())

    def users_lines(self, kind: str) -> Iterator[Line]:
        for file, outline in self._outlines.items():
            if is_user_file(file):
                yield from (Line(file, each) for each in outline if each.kind == kind)

    def function_at(self, file: str, line: int) -> int:
        around = (it.line for it in self.outline(file) if it.kind == "def" and it.first <= line <= it.last)
        return max(around, default=0)

    def function_name(self, line: Line) -> str:
        own = (
            it for it in self.outline(line.file) if it.kind == "def" and it.line == line.statement.function
        )
        return next((name for each in own for name in each.sets), "<module>")

    def beside(self, file: str, line: int) -> list[Line]:
        """The statements of the function that holds this line."""
        key = file, self.function_at(file, line)
        if key not in self._functions:
            self._functions[key] = [Line(file, it) for it in self.outline(file) if it.function == key[1]]
        return self._functions[key]

    def around(self, file: str, line: int, called: frozenset[str] = frozenset()) -> list[Line]:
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
