"""Tells from a jump in the bytecode which statement has branched, and to which of its arms."""

from __future__ import annotations

import dis
from functools import lru_cache
from types import CodeType
from typing import Any

from nbflight.masking.outline import Position, Span, parse
from nbflight.recording.control_flow import PASSED, TAKEN, Statement

UNDECIDED = -1  # The condition goes on, as after the first half of ``a and b``.
_MAX_HOPS = 8
_FILLERS = ("NOP", "NOT_TAKEN", "EXTENDED_ARG", "POP_TOP")


def arm_of(code: CodeType, source: int, destination: int) -> tuple[Statement, int] | None:
    """None if the jump belongs to no statement of the outline."""
    instructions = _instructions(code)
    jump = instructions.get(source)
    start = _start(jump) if jump else None
    if jump is None or start is None:
        return None
    spans = parse(code.co_filename).spans
    if jump.opname == "FOR_ITER":
        loop = next((it for it, (test, _) in spans.items() if _is_loop_of(it, test, jump, start)), None)
        return (loop, TAKEN if destination < jump.argval else PASSED) if loop else None
    tests = [it for it, (test, _) in spans.items() if it.kind in ("if", "while") and _holds(test, start)]
    if not tests:
        return None
    statement = max(tests, key=lambda each: spans[each][0][0])  # The innermost.
    return statement, _arm_at(instructions, destination, *spans[statement])


def handler_at(code: CodeType, line: int) -> Statement | None:
    """The ``except`` whose body begins on this line."""
    spans = parse(code.co_filename).spans
    return next((it for it, (_, body) in spans.items() if it.kind == "except" and body[0][0] == line), None)


def _is_loop_of(statement: Statement, iterable: Span, jump: Any, start: Position) -> bool:
    """A loop's jump has the position of its iterable, or of all of it. A comprehension's has another."""
    end = jump.positions.end_lineno, jump.positions.end_col_offset
    is_whole = start[0] == statement.line and end[0] >= statement.last and start < iterable[0] <= end
    is_own = (start, end) == iterable or (is_whole and end > iterable[1])
    return statement.kind == "for" and is_own


def _arm_at(instructions: dict[int, Any], offset: int, test: Span, body: Span) -> int:
    offsets = list(instructions)
    for _ in range(_MAX_HOPS):
        each = instructions[offset]
        start = _start(each)
        if start and _holds(body, start):
            return TAKEN
        if each.opname in _FILLERS or (start is None and not each.opname.startswith(("JUMP", "RETURN"))):
            offset = offsets[min(offsets.index(offset) + 1, len(offsets) - 1)]
        elif each.opname.startswith("JUMP") and (start is None or start <= test[1]):
            offset = each.argval
        else:
            is_leaving = each.opname.startswith("RETURN") or "RETURN" in _next_name(instructions, offset)
            return UNDECIDED if start and _holds(test, start) and not is_leaving else PASSED
    return PASSED


def _next_name(instructions: dict[int, Any], offset: int) -> str:
    return next((each.opname for at, each in instructions.items() if at > offset), "")


def _holds(span: Span, position: Position) -> bool:
    return span[0] <= position < span[1]


def _start(instruction: Any) -> Position | None:
    at = instruction.positions
    return None if at is None or at.lineno is None or at.col_offset is None else (at.lineno, at.col_offset)


@lru_cache(maxsize=64)
def _instructions(code: CodeType) -> dict[int, Any]:
    return {each.offset: each for each in dis.get_instructions(code)}
