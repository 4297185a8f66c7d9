"""Passes a rank's ``input()``, and so its debugger, on to the user."""

from __future__ import annotations

import getpass
import signal

from nbflight.notebook.kernels.kernel import Kernel
from nbflight.notebook.kernels.supervisor import Supervisor, handling

_TICK_S = 0.1
_END_OF_FILE = "\x04"


class _PromptCancelled(BaseException):
    """The rank no longer waits for the answer. ipykernel would swallow an ``Exception``."""


def relay(supervisor: Supervisor, kernel: Kernel) -> None:
    """``input()`` blocks, so a timer's signal keeps output, verdicts and aborts coming meanwhile."""
    prompt = kernel.request.prompt
    assert prompt is not None
    interrupts = supervisor.interrupts
    asking = True

    def tick(*_: object) -> None:
        if not asking:
            return
        supervisor.tick(0)
        if (
            supervisor.abort
            or supervisor.interrupts > interrupts
            or not kernel.busy
            or kernel.request.prompt is not prompt
        ):
            raise _PromptCancelled
        signal.setitimer(signal.ITIMER_REAL, _TICK_S)

    supervisor.tick()  # What the rank printed just before it asked.
    supervisor.transcript.show(())
    with handling(signal.SIGALRM, tick) as has_timer:
        try:
            signal.setitimer(signal.ITIMER_REAL, _TICK_S * has_timer)
            line = _ask(f"[rank {kernel.rank}] {prompt['prompt']}", prompt["password"])
            asking = False
        except _PromptCancelled:
            return
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
    kernel.answer(line)


def _ask(question: str, secret: bool) -> str:
    try:
        return getpass.getpass(question) if secret else input(question)
    except EOFError:
        return _END_OF_FILE
