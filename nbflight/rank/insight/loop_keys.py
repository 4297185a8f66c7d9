"""Finds the loops over keys that a frame is in, and their present keys, from its bytecode."""

from __future__ import annotations

import dis
from collections.abc import Iterator, Mapping
from enum import Enum
from functools import lru_cache
from itertools import pairwise
from types import CodeType, FrameType
from typing import NamedTuple

from nbflight.rank.insight.frame_variables import variables
from nbflight.rank.insight.summaries import MISSING, attribute

_VIEWS = ("items", "keys")
_CONTAINERS = (dict, set, frozenset)
_ITERATORS = ("dict_keyiterator", "dict_itemiterator", "set_iterator", "odict_iterator")
_SKIPPED = ("GET_ITER", "CALL", "PRECALL", "CALL_METHOD", "EXTENDED_ARG", "NOP", "PUSH_NULL", "SWAP")


class _Loop(NamedTuple):
    start: int
    end: int
    line: int
    variable: str
    source: tuple[str, ...]  # What it loops over, if that is a name with attributes.
    # Its variable selects something: it is unpacked with a value beside it, or is used as a subscript.
    selects: bool


def keys_in(frame: FrameType) -> Iterator[tuple[int, object]]:
    """The line and the key of each such loop. Loops over data or over numbers are left out."""
    loops = _loops_at(frame.f_code, frame.f_lasti)
    scope = variables(frame) if loops else {}
    if scope is frame.f_globals and any(loop.variable in frame.f_code.co_varnames for loop in loops):
        scope = dict(frame.f_locals)  # From Python 3.12 on, a comprehension has no frame of its own.
    for loop in loops:
        key = scope.get(loop.variable, MISSING)
        is_plain = type(key) in (str, int) or isinstance(key, Enum) or _is_plain_tuple(key)
        if is_plain and ((type(key) is str and loop.selects) or _is_over_keys(loop, frame, scope)):
            yield loop.line, key


def _is_plain_tuple(key: object) -> bool:
    return type(key) is tuple and all(type(each) in (str, int) for each in key)


def _is_over_keys(loop: _Loop, frame: FrameType, scope: Mapping[str, object]) -> bool:
    if not loop.source or loop.source[-1] in _VIEWS:
        return bool(loop.source)
    value = scope.get(loop.source[0], frame.f_globals.get(loop.source[0]))
    for name in loop.source[1:]:
        value = attribute(value, name)
    return isinstance(value, _CONTAINERS) or type(value).__name__ in _ITERATORS


@lru_cache(maxsize=4096)
def _loops_at(code: CodeType, offset: int) -> tuple[_Loop, ...]:
    loops = [loop for loop in _loops(code) if loop.start <= offset < loop.end]
    # Lightning's `log` reduces at once, under a name that its caller gives.
    if {"name", "sync_dist"} <= set(code.co_varnames[: code.co_argcount]):
        loops.append(_Loop(0, 0, 0, "name", (), selects=True))
    return tuple(loops)


@lru_cache(maxsize=1024)
def _loops(code: CodeType) -> list[_Loop]:
    instructions = list(dis.get_instructions(code))
    lines = {start: line for start, _, line in code.co_lines() if line}
    loops = []
    for at, instruction in enumerate(instructions):
        if instruction.opname != "FOR_ITER":
            continue
        body = [each for each in instructions[at + 1 :] if each.offset < instruction.argval]
        is_unpacked = body[0].opname == "UNPACK_SEQUENCE"
        if not body[is_unpacked].opname.startswith("STORE_"):
            continue
        variable = _names(body[is_unpacked])[0]
        is_subscript = any(
            _names(first)[-1] == variable and "LOAD_" in first.opname and _is_subscript(second)
            for first, second in pairwise(body)
        )
        line = lines[max(start for start in lines if start <= instruction.offset)]
        source = _source(instructions[:at])
        loops.append(
            _Loop(instruction.offset, instruction.argval, line, variable, source, is_unpacked or is_subscript)
        )
    return loops


def _names(instruction: dis.Instruction) -> tuple[str, ...]:
    """From Python 3.13 on, one instruction can name two variables."""
    value = instruction.argval
    return value if type(value) is tuple and value and "FAST" in instruction.opname else (str(value),)


def _is_subscript(instruction: dis.Instruction) -> bool:
    return instruction.opname in ("BINARY_SUBSCR", "STORE_SUBSCR") or instruction.argrepr == "[]"


def _source(before: list[dis.Instruction]) -> tuple[str, ...]:
    """``("self", "totals", "items")`` for a loop over ``self.totals.items()``."""
    names: list[str] = []
    is_called = False
    for instruction in reversed(before):
        name = instruction.opname
        if name in ("LOAD_ATTR", "LOAD_METHOD"):
            names.append(instruction.argval)
        elif name.startswith(("LOAD_FAST", "LOAD_NAME", "LOAD_GLOBAL", "LOAD_DEREF")) and "CLEAR" not in name:
            names.append(_names(instruction)[-1])
            break
        elif name in _SKIPPED or "CLEAR" in name or name.startswith("BUILD_"):
            is_called |= name.startswith("CALL")
        else:
            break
    return () if is_called and names[:1] not in (["items"], ["keys"]) else tuple(reversed(names))
