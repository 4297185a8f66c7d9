"""Reads the variables of a frame that another thread runs, without changing what that thread sees."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Mapping
from types import FrameType

# Before Python 3.13, reading ``f_locals`` rewrites the one dictionary that these functions use.
_SHARE_THE_DICTIONARY = frozenset({"locals", "vars", "exec", "eval"})


def variables(frame: FrameType, callee: FrameType | None = None) -> Mapping[str, object]:
    """Empty if they cannot be read safely. ``callee`` is the frame that this one is calling."""
    if not frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        return frame.f_globals
    if sys.version_info >= (3, 13):
        return dict(frame.f_locals)
    if not _SHARE_THE_DICTIONARY.isdisjoint(frame.f_code.co_names):
        return {}
    shared = frame.f_locals
    copy = dict(shared)
    # Left in it, a tensor would outlive its variable. But a debugger or a profiler writes it back.
    if frame.f_trace is None and not (callee and "frame" in callee.f_code.co_varnames[:2]):
        shared.clear()
    return copy
