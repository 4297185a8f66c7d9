"""Python frames, as plain data."""

from __future__ import annotations

import ast
import linecache
import reprlib
import sys
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

MAX_FRAMES = 96
MAX_TEXT = 200
MAX_LOCALS = 30
MAX_CELL_NAMES = 4096

_OWN_FOLDER = str(Path(__file__).parent.parent) + "/"
_MEMBER = str(Path(__file__).with_name("member.py"))
_THREAD_ENTRY = threading.Thread._bootstrap.__code__  # type: ignore[attr-defined]
_cell_names: dict[str, str] = {}


def name_cell(file: str, number: int) -> str:
    """Show the code that IPython compiles under ``file`` as that cell."""
    if len(_cell_names) >= MAX_CELL_NAMES:
        del _cell_names[next(iter(_cell_names))]
    name = _cell_names[file] = f"<cell {number}>"
    return name


def is_cell(code: CodeType) -> bool:
    return code.co_filename.startswith("<cell ") or code.co_filename in _cell_names


def kernel_code() -> CodeType | None:
    """What runs a cell in IPython. The twenty frames outside it are the same for every operation."""
    shells = sys.modules.get("IPython.core.interactiveshell")
    return None if shells is None else shells.InteractiveShell.run_code.__code__


def outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def within_cell(frame: FrameType | None) -> list[FrameType]:
    """From the cell's own frame in to this one, without nbflight's. Empty if no cell is running."""
    frames = [each for each in outwards(frame) if not is_own(each.f_code)][::-1]
    return frames[next((at for at, each in enumerate(frames) if is_cell(each.f_code)), len(frames)) :]


def main_frame() -> FrameType | None:
    return sys._current_frames().get(threading.main_thread().ident or 0)


def continuation(outermost: FrameType) -> FrameType | None:
    """Where the stack of a thread other than the main one goes on.

    A thread that Python did not start is autograd's. It has no line of the user's, so its stack
    goes on with the main thread's, which is waiting in ``backward()``.
    """
    return None if outermost.f_code is _THREAD_ENTRY else main_frame()


def describe(places: Iterable[tuple[FrameType, int | None]]) -> list[list[Any]]:
    """A stack from frames and their lines, innermost first, without nbflight's and the kernel's."""
    kept = [(frame.f_code, line or 0) for frame, line in places]
    ends = [index for index, (code, _) in enumerate(kept) if is_cell(code)]
    # What a notebook asks of its ranks between cells has no line of the user's.
    ends = ends or [index for index, (code, _) in enumerate(kept) if code.co_filename == _MEMBER]
    kept = [place for place in kept[: ends[-1] + 1 if ends else None] if not is_own(place[0])]
    if len(kept) > MAX_FRAMES:
        # The user's own lines are usually at the outer end.
        kept = kept[: MAX_FRAMES // 2] + kept[-MAX_FRAMES // 2 :]
    return [_describe_one(code, line) for code, line in kept]


def describe_frames(frames: Iterable[FrameType]) -> list[list[Any]]:
    return describe((frame, frame.f_lineno) for frame in frames)


def is_own(code: CodeType) -> bool:
    return code.co_filename.startswith(_OWN_FOLDER)


def _describe_one(code: CodeType, line: int) -> list[Any]:
    file = code.co_filename
    source = linecache.getline(file, line).strip()[:MAX_TEXT]
    return [_cell_names.get(file, file)[-MAX_TEXT:], line, code.co_name[:MAX_TEXT], source]


def summarise_locals(places: list[tuple[FrameType, int]]) -> dict[str, str]:
    """The variables of the innermost frame that is the user's. None of the user's code is run for it."""
    theirs = (
        (frame, line)
        for frame, line in places
        if not is_own(frame.f_code) and "/lib/python" not in frame.f_code.co_filename
    )
    frame, line = next(theirs, (None, 0))
    if frame is None:
        return {}
    values = frame.f_locals
    # At the top level the locals are all the globals, and most have nothing to do with this line.
    others = () if values is frame.f_globals else values
    names = dict.fromkeys([*_names_around(frame.f_code.co_filename, line or 0), *others])
    summaries = ((name, _summarise(values[name])) for name in names if name in values)
    return dict([(name[:MAX_TEXT], text[:MAX_TEXT]) for name, text in summaries if text][:MAX_LOCALS])


def _names_around(file: str, line: int) -> list[str]:
    """Those in the line's statement, and then in the heads of the blocks around it, from the inside out."""
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except Exception:  # The file may have been edited since it was run.
        return []
    statements = [
        node
        for node in ast.walk(tree)
        if isinstance(node, ast.stmt) and node.lineno <= line <= (node.end_lineno or 0)
    ]
    heads = [
        part
        for statement in reversed(statements)
        for part in ast.iter_child_nodes(statement)
        if isinstance(part, ast.expr | ast.withitem)
    ]
    return [node.id for head in heads for node in ast.walk(head) if isinstance(node, ast.Name)]


def _summarise(value: Any) -> str:
    kind = type(value)
    if kind in (bool, float, str, type(None)) or (kind is int and value.bit_length() < 256):
        return reprlib.repr(value)
    if kind in (list, tuple, dict, set):
        return f"{kind.__name__} of {len(value)}"
    if kind.__name__ in ("Tensor", "Parameter", "DTensor", "ndarray") and not getattr(
        value, "is_nested", False
    ):
        # Never its values: reading them would wait for a GPU that may be stuck.
        return f"{kind.__name__} {list(value.shape)} {str(value.dtype).removeprefix('torch.')}"
    is_code = issubclass(kind, type) or kind.__name__ in ("module", "function", "builtin_function_or_method")
    return "" if is_code else kind.__name__
