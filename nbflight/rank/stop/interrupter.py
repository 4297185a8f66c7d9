"""Raises an exception in the program from a signal handler, but not where that would do lasting harm.

One in ``no_grad.__exit__`` leaves gradients off for good. One in ``no_sync``'s lets DDP's replicas drift.
One in the import of ``torch._dynamo``, which the first optimizer sets off, leaves it unfit to import again.
"""

from __future__ import annotations

import math
import sys
import time
from collections.abc import Callable
from itertools import takewhile
from types import FrameType

from nbflight.rank import stacks
from nbflight.rank.stop.line_trap import LineTrap

# Their `with` blocks can end in collectives, or in minutes of work.
_SLOW = ("torch.distributed.", "torch.profiler.", "torch.autograd.profiler")
_STUCK_IMPORT_S = 3.0  # With no new module for this long, an import may be what hangs.


class Interrupter:
    """For the main thread."""

    def __init__(self, before_raising: Callable[[FrameType], None]) -> None:
        self._before_raising = before_raising
        self.trap = LineTrap()  # A thread has one tracer, so the stop between steps uses this one too.
        self.imported_at = -math.inf  # When an import that it waited for was last seen to move on.
        self._modules = 0

    def interrupt(
        self,
        frame: FrameType | None,
        error: Callable[[], BaseException],
        must_finish: Callable[[FrameType | None], bool] = lambda _: False,
    ) -> None:
        """Raise now, or as soon as the program has left what must not be cut short."""

        def may_raise(at: FrameType | None, event: str = "") -> bool:
            return event != "line" and not (_is_switching(at) or self._is_importing(at) or must_finish(at))

        def raise_error() -> None:
            self._before_raising(sys._getframe())
            raise error() from None

        self.trap.clear()
        if may_raise(frame):
            raise_error()
        self.trap.set(dict.fromkeys(stacks.foreign(frame), may_raise), raise_error)

    def _is_importing(self, frame: FrameType | None) -> bool:
        """Only a library counts. The user's own module may run a whole training loop as it is imported."""
        inner = takewhile(lambda each: not stacks.is_users(each.f_code), stacks.outwards(frame))
        if not any(stacks.is_import(each.f_code) for each in inner):
            return False
        if self._modules != len(sys.modules):
            self._modules = len(sys.modules)
            self.imported_at = time.monotonic()
        return time.monotonic() - self.imported_at < _STUCK_IMPORT_S


def _is_switching(frame: FrameType | None) -> bool:
    """True while PyTorch's own code enters or leaves a ``with`` block."""
    inner = takewhile(_is_quick, stacks.outwards(frame))
    return any(each.f_code.co_name in ("__enter__", "__exit__") for each in inner)


def _is_quick(frame: FrameType) -> bool:
    module = f"{frame.f_globals.get('__name__')}."
    if module.startswith(_SLOW):
        return frame.f_code.co_name == "no_sync"
    return module.startswith(("torch.", "contextlib.")) or stacks.is_own(frame.f_code)
