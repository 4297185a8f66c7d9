"""Remembers the line that started each thread, so that the thread's operations can name it."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from types import CodeType

from nbflight.protocol.messages import StackRows
from nbflight.rank import stacks
from nbflight.rank.patch_registry import Patch
from nbflight.rank.patches import Patches
from nbflight.recording.user_code import THREAD, is_outside_torch

_ORIGIN = "nbflight_origin"  # On a thread.
_MAX_FRAMES = 16


def follow_starts(patches: Patches) -> None:
    patches.install({Patch.START_THREAD: _noting_origin})


def _noting_origin(original: Callable[[threading.Thread], None]) -> Callable[[threading.Thread], None]:
    def start(thread: threading.Thread) -> None:
        with suppress(Exception):
            vars(thread)[_ORIGIN] = stacks.lines(sys._getframe())
        original(thread)

    return start


def describe_current() -> StackRows:
    """The frames that end the stack of this thread, which is neither the main one nor autograd's."""
    thread = threading.current_thread()
    origin: list[tuple[CodeType, int]] = vars(thread).get(_ORIGIN, [])
    started = [row for row in stacks.describe_lines(origin) if is_outside_torch(row[0])]
    return [(THREAD, 0, thread.name[: stacks.MAX_TEXT], ""), *started[:_MAX_FRAMES]]
