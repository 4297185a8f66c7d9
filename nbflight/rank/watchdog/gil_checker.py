"""Gets the stacks of a process whose GIL is stuck. docs/architecture.md explains the gated pipe."""

from __future__ import annotations

import ctypes
import faulthandler
import fcntl
import math
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from operator import methodcaller
from pathlib import Path
from typing import Any

from nbflight.rank.patch_registry import Patch
from nbflight.rank.patches import Patches

_WANTED_BYTES = 1 << 16

_libc = ctypes.PyDLL(None)  # Its calls keep the GIL.
_lock = threading.RLock()
_checkers: list[GilChecker] = []  # At most one.
_arm = faulthandler.dump_traceback_later
_cancel = faulthandler.cancel_dump_traceback_later


def _run_keeping_the_gil(steps: list[Callable[[], object]]) -> None:
    """No bytecode runs between these C calls, so no other Python thread can."""
    deque(map(methodcaller("__call__"), steps), maxlen=0)


class GilChecker:
    def __init__(self, path: Path, gil_after: float) -> None:
        # The monitor wants the stacks only after a second, so the timer need not run out much sooner.
        after = min(2.5 * gil_after, 0.8)
        self._interval = 0.6 * after
        self._armed_at = -math.inf
        os.mkfifo(path, 0o600)
        self._reader = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        self._writer = os.open(path, os.O_WRONLY)
        self._ours = True
        # A pipe holds 16 pages, which is 1 MiB where they are of 64 KiB. The gate is shut only if it is full.
        with suppress(OSError):
            fcntl.fcntl(self._writer, fcntl.F_SETPIPE_SZ, _WANTED_BYTES)
        size = fcntl.fcntl(self._writer, fcntl.F_GETPIPE_SZ)
        drain = partial(_libc.read, self._reader, ctypes.create_string_buffer(size), size)
        # Cancelling waits for the timer's thread, so one that is blocked at the gate is let through first.
        self._open_gate = [partial(_libc.fcntl, self._writer, fcntl.F_SETFL, os.O_NONBLOCK), drain]
        self._arm_behind_gate = [
            partial(_arm, after, file=self._writer),
            drain,
            partial(_libc.write, self._writer, bytes(size), size),
            partial(_libc.fcntl, self._writer, fcntl.F_SETFL, 0),
        ]
        # A process has one such timer. A program that wants it gets it, until it cancels.
        self._patches = Patches()
        self._patches.install(
            {
                Patch.START_TRACEBACK_TIMER: lambda _: self._yield_timer,
                Patch.CANCEL_TRACEBACK_TIMER: lambda _: self._take_timer_back,
            }
        )
        _checkers.append(self)

    def rearm(self) -> None:
        """Restart the timer if it is due. That replaces a thread with the GIL held, so it is done rarely."""
        with _lock:
            if self._ours and time.monotonic() - self._armed_at >= self._interval:
                _run_keeping_the_gil([*self._open_gate, *self._arm_behind_gate])
                self._armed_at = time.monotonic()

    def disarm(self) -> None:
        with _lock:
            if self._ours:
                _run_keeping_the_gil([*self._open_gate, _cancel])
                self._armed_at = -math.inf

    def _yield_timer(self, *arguments: Any, **options: Any) -> None:
        with _lock:
            self.disarm()
            self._ours = False
        _arm(*arguments, **options)

    def _take_timer_back(self) -> None:
        with _lock:
            self.disarm()
            _cancel()
            self._ours = self._writer >= 0

    def close(self) -> None:
        """Call ``disarm`` first, except in a forked child, which has no timer."""
        self._patches.undo()
        self._ours = False
        _checkers.remove(self)
        os.close(self._reader)
        os.close(self._writer)
        self._writer = -1


def _before_fork() -> None:
    # A child would inherit the timer without its thread, and hang when it cancels that at exit.
    _lock.acquire()
    for checker in _checkers:
        checker.disarm()


def _in_child() -> None:
    _lock.release()
    for checker in list(_checkers):
        checker.close()


os.register_at_fork(before=_before_fork, after_in_parent=_lock.release, after_in_child=_in_child)
