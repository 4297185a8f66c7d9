"""What a rank reports of an exception: its text and the variables at its line, with no credential in them.

None of the user's code is run for the variables.
"""

from __future__ import annotations

import ast
import builtins
import gc
import linecache
import traceback
from collections.abc import Iterable, Iterator
from types import FrameType, FunctionType, ModuleType
from typing import Any

from nbflight.job import user_key
from nbflight.masking.message import mask_message, prose_words
from nbflight.masking.source import masked_file
from nbflight.masking.words import WORD, is_harmless_string
from nbflight.rank.insight.frame_variables import all_variables
from nbflight.rank.insight.summaries import given_to_process, summarise
from nbflight.rank.stacks import MAX_FRAMES, MAX_TEXT, is_own

Places = list[tuple[FrameType, int]]  # Frames and their lines, innermost first.
MAX_LOCALS = 30
_MAX_DETAIL = 500
_MAX_DEPTH = 4
_MAX_ITEMS = 200  # A larger container is data, such as a vocabulary, and no configuration.
_MAX_OBJECTS = 20_000


def describe(error: BaseException, places: Places) -> str:
    """``ValueError: no user *** on rank 3``."""
    lines = "".join(traceback.format_exception_only(error)).strip().splitlines()
    line = lines[-1] if isinstance(error, SyntaxError) else lines[0]
    if any(each.startswith("Original Traceback") for each in lines):  # From a DataLoader's worker.
        line += f" {lines[-1]}"
    # Without its module, which would hide what it is from the diagnosis and from the reader alike.
    name = type(error).__qualname__
    message = line.partition(": ")[2]
    frames = [frame for frame, _ in places[:MAX_FRAMES] if _is_users(frame)]
    held = list(_reachable(value for frame in frames for value in _variables(frame)))
    names = [name, *vars(builtins), *{type(value).__name__ for value in held}]
    known = {*WORD.findall(" ".join(names).lower()), *_words_of_code(places[:MAX_FRAMES])}
    message = mask_message(message, known, [*given_to_process(), *_strings(held)])
    return (f"{name}: {message}" if message else name)[:_MAX_DETAIL]


def summarise_locals(places: Places) -> tuple[dict[str, str], dict[str, str]]:
    """The variables of the innermost frame that is the user's, and a digest of each string that is hidden."""
    frame, line = next(((frame, line) for frame, line in places if _is_users(frame)), (None, 0))
    if frame is None:
        return {}, {}
    values = all_variables(frame)
    # At the top level the locals are all the globals, and most have nothing to do with this line.
    others = () if values is frame.f_globals else values
    names = dict.fromkeys([*_names_around(frame.f_code.co_filename, line), *others])
    summaries = ((name, summarise(values[name])) for name in names if name in values)
    shown = [(name, text) for name, text in summaries if text][:MAX_LOCALS]
    strings = ((name, value) for name, _ in shown if type(value := values[name]) is str)
    hidden = {name: text for name, text in strings if not is_harmless_string(text)}
    return (
        {name[:MAX_TEXT]: text[:MAX_TEXT] for name, text in shown},
        {name[:MAX_TEXT]: digest for name, digest in user_key.digests(hidden).items()},
    )


def _is_users(frame: FrameType) -> bool:
    return not is_own(frame.f_code) and "/lib/python" not in frame.f_code.co_filename


def _statements_around(file: str, line: int) -> list[ast.stmt]:
    """The line's statement, and then the blocks around it, from the inside out."""
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except Exception:  # The file may have been edited since it was run.
        return []
    return [
        node
        for node in ast.walk(tree)
        if isinstance(node, ast.stmt) and node.lineno <= (line or 0) <= (node.end_lineno or 0)
    ][::-1]


def _names_around(file: str, line: int) -> list[str]:
    heads = [
        part
        for statement in _statements_around(file, line)
        for part in ast.iter_child_nodes(statement)
        if isinstance(part, ast.expr | ast.withitem)
    ]
    return [node.id for head in heads for node in ast.walk(head) if isinstance(node, ast.Name)]


def _words_of_code(places: Places) -> Iterator[str]:
    """The names in the code that raised, and the words of the message as its author wrote it."""
    for file in {frame.f_code.co_filename for frame, _ in places}:
        yield from WORD.findall("\n".join(masked_file(file)).lower())
    for frame, line in places[:1]:
        yield from prose_words(" ".join(_written_message(frame, line)))


def _written_message(frame: FrameType, line: int) -> list[str]:
    if not _is_users(frame):  # A library often builds its message over several statements.
        return [text for text in frame.f_code.co_consts if isinstance(text, str) and " " in text]
    statement = next(iter(_statements_around(frame.f_code.co_filename, line)), None)
    message = statement.msg if isinstance(statement, ast.Assert) else getattr(statement, "exc", None)
    constants = (
        [node.value for node in ast.walk(message) if isinstance(node, ast.Constant)] if message else []
    )
    return [text for text in constants if isinstance(text, str)]


def _variables(frame: FrameType) -> list[Any]:
    scopes = (all_variables(frame), frame.f_globals)
    return [
        value for scope in scopes for name, value in list(scope.items()) if not str(name).startswith("__")
    ]


def _reachable(roots: Iterable[Any]) -> Iterator[Any]:
    """The roots, and what their items and attributes hold, nearest first."""
    seen: dict[int, Any] = {}
    level = list(roots)
    for _ in range(_MAX_DEPTH + 1):
        fresh = {id(value): value for value in level if id(value) not in seen}
        seen |= fresh
        yield from fresh.values()
        level = []
        for value in fresh.values():
            if len(seen) + len(level) < _MAX_OBJECTS and _may_hold_settings(value):
                inside = gc.get_referents(value)
                level += inside if len(inside) <= _MAX_ITEMS else ()


def _may_hold_settings(value: Any) -> bool:
    kind = type(value)
    if kind in (list, tuple, dict, set):
        return len(value) <= _MAX_ITEMS
    return not issubclass(kind, type | ModuleType | FunctionType | FrameType | BaseException)


def _strings(values: Iterable[Any]) -> Iterator[str]:
    for value in values:
        if issubclass(type(value), str) and str.__len__(value) <= _MAX_DETAIL:
            yield str.__str__(value)
        elif type(value) is bytes and len(value) <= _MAX_DETAIL:
            yield value.decode(errors="replace")
