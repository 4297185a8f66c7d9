"""Outlines for PyTorch's dumps, which hold no source, from the files that are at hand."""

from __future__ import annotations

import linecache
from pathlib import Path

from nbflight.masking.outline import parse
from nbflight.recording.control_flow import Outline
from nbflight.recording.model import Frame, Stack
from nbflight.recording.user_code import is_user_frame

_MAX_FILES = 50
_MAX_BYTES = 1 << 20


def outlines_at_hand(stacks: list[Stack]) -> dict[str, Outline]:
    """A file is used only if each frame's line lies in a function of the frame's name."""
    frames: dict[str, set[Frame]] = {}
    for frame in filter(is_user_frame, {frame for stack in stacks for frame in stack}):
        frames.setdefault(frame.file, set()).add(frame)
    found = {file: _outline(file) for file in sorted(frames)[:_MAX_FILES]}
    return {file: it for file, it in found.items() if it and all(_fits(it, frame) for frame in frames[file])}


def _outline(file: str) -> Outline:
    try:
        is_source = file.endswith(".py") and Path(file).is_file() and Path(file).stat().st_size <= _MAX_BYTES
    except (OSError, ValueError):
        return ()
    linecache.checkcache(file if is_source else "")
    return parse(file).outline if is_source else ()


def _fits(outline: Outline, frame: Frame) -> bool:
    around = [it.sets[0] for it in outline if it.kind == "def" and it.first <= frame.line <= it.last]
    is_nameless = frame.function.startswith("<") and frame.function != "<module>"
    return is_nameless or ["<module>", *around][-1] == frame.function
