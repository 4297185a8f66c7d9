"""Runs a function when the program comes to a later line, by the means that a debugger uses."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

Condition = Callable[[FrameType, str], bool]  # Of a frame and a trace event, such as "line" or "return".


class LineTrap:
    """For the main thread. It costs nothing until it is set."""

    def __init__(self) -> None:
        self._conditions: dict[FrameType, Condition] = {}
        self._action: Callable[[], None] = lambda: None
        self._earlier_tracer: Any = None

    @property
    def is_set(self) -> bool:
        return bool(self._conditions)

    def set(self, conditions: dict[FrameType, Condition], action: Callable[[], None]) -> None:
        """Run ``action`` once, at the first event in any of these frames for which its condition holds."""
        self.clear()
        if conditions:
            self._conditions = conditions
            self._action = action
            self._earlier_tracer = sys.gettrace()
            for frame in conditions:
                frame.f_trace = self.on_event
                frame.f_trace_opcodes = True
            sys.settrace(self.on_call)
            # Python 3.12 needs the flag before the tracer. Beside the trail, later ones need it after.
            for frame in conditions:
                frame.f_trace_opcodes = False
                frame.f_trace_opcodes = True

    def clear(self) -> None:
        if self._conditions:
            sys.settrace(self._earlier_tracer)
            for frame in self._conditions:
                frame.f_trace = None
                frame.f_trace_opcodes = False
            self._conditions = {}

    def on_call(self, *_: object) -> None:
        """New frames are not traced."""

    def on_event(self, frame: FrameType, event: str, _argument: object) -> None:
        if frame in self._conditions and self._conditions[frame](frame, event):
            self.clear()
            self._action()


def loops_back_to(offset: int) -> Condition:
    """True when a loop around the instruction at ``offset`` begins its next iteration."""
    # Not at a line event, which can come with the jump: an exception there escapes a `try` around the loop.
    return lambda frame, event: event == "opcode" and frame.f_lasti <= offset
