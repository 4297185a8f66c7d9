"""Python frames, as plain data."""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterable, Iterator
from functools import lru_cache
from pathlib import Path
from types import CodeType, FrameType

from nbflight.masking.source import masked_line
from nbflight.protocol.messages import FrameRow, StackRows
from nbflight.recording.user_code import is_user_file

MAX_FRAMES = 96
MAX_TEXT = 200
MAX_CELL_NAMES = 4096

_OWN_FOLDER = str(Path(__file__).parent.parent) + "/"
_NOTEBOOK_RANK = str(Path(__file__).with_name("notebook_rank.py"))
THREAD_ENTRY = threading.Thread._bootstrap.__code__  # type: ignore[attr-defined]
_cell_names: dict[str, str] = {}


def name_cell(file: str, number: int) -> str:
    """Show the code that IPython compiles under ``file`` as that cell."""
    if len(_cell_names) >= MAX_CELL_NAMES:
        del _cell_names[next(iter(_cell_names))]
    name = _cell_names[file] = f"<cell {number}>"
    return name


def file_name(file: str) -> str:
    """As a recording has it."""
    return _cell_names.get(file, file)[-MAX_TEXT:]


def is_cell(code: CodeType) -> bool:
    return code.co_filename.startswith("<cell ") or code.co_filename in _cell_names


def is_import(code: CodeType) -> bool:
    return code.co_filename.startswith("<frozen importlib.")


def kernel_code() -> CodeType | None:
    """What runs a cell in IPython. The twenty frames outside it are the same for every operation."""
    shells = sys.modules.get("IPython.core.interactiveshell")
    return None if shells is None else shells.InteractiveShell.run_code.__code__


def outwards(frame: FrameType | None) -> Iterator[FrameType]:
    """A function must not end with its own frame in a variable.

    That is a reference cycle, which keeps the variables of all its callers until the next garbage collection.
    """
    while frame is not None:
        yield frame
        frame = frame.f_back


def lines(frame: FrameType | None) -> list[tuple[CodeType, int]]:
    """From this frame outwards."""
    return [(each.f_code, each.f_lineno or 0) for each in outwards(frame)]


def foreign(frame: FrameType | None) -> list[FrameType]:
    """From this frame outwards, without nbflight's."""
    return [each for each in outwards(frame) if not is_own(each.f_code)]


def within_cell(frame: FrameType | None) -> list[FrameType]:
    """From the cell's own frame in to this one, without nbflight's. Empty if no cell is running."""
    frames = foreign(frame)[::-1]
    return frames[next((at for at, each in enumerate(frames) if is_cell(each.f_code)), len(frames)) :]


def of_program(frames: list[FrameType]) -> list[FrameType]:
    """Of a thread's frames, innermost first, those that are neither nbflight's nor the kernel's."""
    cells = [depth for depth, frame in enumerate(frames) if is_cell(frame.f_code)]
    return [frame for frame in frames[: cells[-1] + 1 if cells else None] if not is_own(frame.f_code)]


def is_users(code: CodeType) -> bool:
    return not is_own(code) and is_user_file(code.co_filename)


def main_frame() -> FrameType | None:
    return sys._current_frames().get(threading.main_thread().ident or 0)


def continuation(outermost: CodeType) -> FrameType | None:
    """Where the stack of a thread other than the main one goes on.

    A thread that Python did not start is autograd's. It has no line of the user's, so its stack
    goes on with the main thread's, which is waiting in ``backward()``.
    """
    return None if outermost is THREAD_ENTRY else main_frame()


def describe(places: Iterable[tuple[FrameType, int | None]]) -> StackRows:
    """A stack from frames and their lines, innermost first, without nbflight's and the kernel's."""
    return describe_lines([(frame.f_code, line or 0) for frame, line in places])


def describe_lines(kept: list[tuple[CodeType, int]]) -> StackRows:
    ends = [index for index, (code, _) in enumerate(kept) if is_cell(code)]
    # What a notebook asks of its ranks between cells has no line of the user's.
    ends = ends or [index for index, (code, _) in enumerate(kept) if code.co_filename == _NOTEBOOK_RANK]
    kept = [place for place in kept[: ends[-1] + 1 if ends else None] if not is_own(place[0])]
    if len(kept) > MAX_FRAMES:
        # The user's own lines are usually at the outer end.
        kept = kept[: MAX_FRAMES // 2] + kept[-MAX_FRAMES // 2 :]
    return [describe_line(code, line) for code, line in kept]


def describe_frames(frames: Iterable[FrameType]) -> StackRows:
    return describe((frame, frame.f_lineno) for frame in frames)


def is_own(code: CodeType) -> bool:
    return is_own_file(code.co_filename)


def is_own_file(file: str) -> bool:
    return file.startswith(_OWN_FOLDER)


def describe_line(code: CodeType, line: int) -> FrameRow:
    file = code.co_filename
    source = masked_line(file, line)[:MAX_TEXT]
    return file_name(file), line, code.co_name[:MAX_TEXT], source


def user_line(frame: FrameType | None) -> FrameRow:
    """The innermost line of the user's, or one with no file if there is none."""
    while frame is not None and not is_users(frame.f_code):
        frame = frame.f_back
    return (
        ("", 0, "", "")
        if frame is None
        else _line_at(frame.f_code.co_filename, frame.f_code, frame.f_lineno or 0)
    )


@lru_cache(maxsize=256)
def _line_at(_: str, code: CodeType, line: int) -> FrameRow:
    """Equal code from two cells is equal whatever its file, so the file is part of the key."""
    return describe_line(code, line)
