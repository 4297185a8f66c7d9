"""What the interrupt button means for a hung job, and noticing it while the main thread is blocked."""

from __future__ import annotations

import os
import signal
import threading
import time
from contextlib import suppress

GRACE_S = 2.0  # Ranks that are still blocked this long after an interrupt are aborted.
SURE_AFTER_S = 1.0  # An operation that has been open for this long is not just passing by.
INTERRUPTED = "the kernel was interrupted"
HANG_ADVICE = "To free the ranks and keep their variables, press Abort or interrupt the kernel."


class InterruptListener:
    """Python runs a signal's handler only when a blocked call returns, but notes it in a pipe at once."""

    def __init__(self) -> None:
        self._read, self._write = os.pipe()
        os.set_blocking(self._read, False)
        os.set_blocking(self._write, False)
        self._interrupted_at: float | None = None

    def begin(self) -> None:
        self.forget()
        self._swap(-1, self._write)

    def end(self) -> None:
        self._swap(self._write, -1)

    def close(self) -> None:
        os.close(self._read)
        os.close(self._write)

    def age_s(self) -> float:
        """How long ago the first interrupt came, or 0."""
        with suppress(BlockingIOError):
            if signal.SIGINT in os.read(self._read, 1 << 16) and self._interrupted_at is None:
                self._interrupted_at = time.monotonic()
        return 0 if self._interrupted_at is None else time.monotonic() - self._interrupted_at

    def forget(self) -> None:
        self.age_s()
        self._interrupted_at = None

    def _swap(self, expected: int, new: int) -> None:
        """There is one such pipe in a process, and asyncio's comes first."""
        if threading.current_thread() is threading.main_thread():
            before = signal.set_wakeup_fd(new, warn_on_full_buffer=False)
            if before != expected:
                signal.set_wakeup_fd(before)
