"""Keeps Python's garbage collector from freezing a rank whose main thread is stuck in the CUDA driver.

A collection runs in whichever thread happens to allocate. Freeing a CUDA event there, as an old DDP model
has, waits for the driver with the GIL held, and then nothing in the process could carry out an abort.
"""

from __future__ import annotations

import gc

from nbflight.rank import stacks


class GcPause:
    def __init__(self) -> None:
        self._is_paused = False
        self._place: tuple[int, int] | None = None

    def update(self, gpu_is_stalled: bool, is_rescuing: bool) -> None:
        """A program that runs on beside a stalled operation still needs its garbage collected."""
        frame = stacks.main_frame() if gpu_is_stalled else None
        before, self._place = self._place, None if frame is None else (id(frame), frame.f_lasti)
        if not is_rescuing and (before is None or before != self._place):
            self.end()
        elif gc.isenabled():
            self._is_paused = True
            gc.disable()

    def end(self) -> None:
        if self._is_paused:
            self._is_paused = False
            gc.enable()
