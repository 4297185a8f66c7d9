"""Passes a rank's ``input()``, and so its debugger, on to the user."""

from __future__ import annotations

import getpass
import signal

from nbflight.notebook.kernels.kernel import Kernel
from nbflight.notebook.kernels.supervisor import Supervisor, handling

_TICK_S = 0.1
_END_OF_FILE = "\x04"


class _Moot(BaseException):
    """The rank waits for the answer no longer. ipykernel would swallow an ``Exception``."""


def relay(watch: Supervisor, kernel: Kernel) -> None:
    """``input()`` blocks, so a timer's signal keeps output, verdicts and aborts coming meanwhile."""
    prompt, interrupts = kernel.request.prompt or {}, watch.interrupts
    asking = True

    def tick(*_: object) -> None:
        if not asking:
            return
        watch.tick(0)
        if (
            watch.abort
            or watch.interrupts > interrupts
            or not kernel.busy
            or kernel.request.prompt is not prompt
        ):
            raise _Moot
        signal.setitimer(signal.ITIMER_REAL, _TICK_S)

    watch.tick()  # What the rank printed just before it asked.
    watch.transcript.show(())
    with handling(signal.SIGALRM, tick) as has_timer:
        try:
            signal.setitimer(signal.ITIMER_REAL, _TICK_S * has_timer)
            line = _ask(f"[rank {kernel.rank}] {prompt['prompt']}", prompt["password"])
            asking = False
        except _Moot:
            return
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
    kernel.answer(line)


def _ask(question: str, secret: bool) -> str:
    try:
        return getpass.getpass(question) if secret else input(question)
    except EOFError:
        return _END_OF_FILE
