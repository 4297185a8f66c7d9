"""Reads the variables of a frame that another thread runs, without changing what that thread sees."""

from __future__ import annotations

import dis
import inspect
import sys
from collections.abc import Mapping
from functools import lru_cache
from itertools import pairwise
from types import CodeType, FrameType

# Before Python 3.13, reading ``f_locals`` rewrites the one dictionary that these use, and a bare ``vars()``.
_SHARE_THE_DICTIONARY = frozenset({"locals", "exec", "eval"})


def variables(frame: FrameType, callee: FrameType | None = None) -> Mapping[str, object]:
    """Empty if they cannot be read safely. ``callee`` is the frame that this one is calling."""
    if not frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        return frame.f_globals
    return {} if _uses_dictionary(frame.f_code) else all_variables(frame, callee)


def all_variables(frame: FrameType, callee: FrameType | None = None) -> Mapping[str, object]:
    """For where a missed variable does more harm than an update of what ``locals()`` has returned."""
    if not frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        return frame.f_locals
    shared = frame.f_locals
    copy = dict(shared)
    # Left in it, a tensor would outlive its variable. But a debugger or a profiler writes it back.
    is_traced = frame.f_trace is not None or (callee and "frame" in callee.f_code.co_varnames[:2])
    if sys.version_info < (3, 13) and not is_traced and not _uses_dictionary(frame.f_code):
        shared.clear()
    return copy


@lru_cache(maxsize=1024)
def _uses_dictionary(code: CodeType) -> bool:
    if sys.version_info >= (3, 13) or not {*_SHARE_THE_DICTIONARY, "vars"}.intersection(code.co_names):
        return False
    return any(
        load.opname == "LOAD_GLOBAL"
        and (load.argval in _SHARE_THE_DICTIONARY or (load.argval == "vars" and "CALL" in following.opname))
        for load, following in pairwise(dis.get_instructions(code))
    )
