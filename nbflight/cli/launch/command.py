"""A child process that gets this one's signals, terminal and open files, and does not outlive it."""

from __future__ import annotations

import ctypes
import os
import signal
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import nbflight.job

ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_PASSED_ON = (*ENDING_SIGNALS, signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM, signal.SIGXCPU)
_STARTUP = Path(nbflight.job.__file__).with_name("startup")
_PR_SET_PDEATHSIG = 1
_SI_KERNEL = 0x80  # The sender of Ctrl-C.


class Signal(NamedTuple):
    number: signal.Signals
    has_reached_child: bool


class Command:
    def __init__(self, words: list[str], environment: Mapping[str, str], own_session: bool = False) -> None:
        """In its ``own_session``, the child gets Ctrl-C only through us, and so after the dump."""
        self._own_session = own_session
        # Signals are waited for and not handled, since a handler does not learn who sent them.
        self._signals = {number for number in _PASSED_ON if signal.getsignal(number) != signal.SIG_IGN}
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, {*self._signals, signal.SIGCHLD})
        prctl = ctypes.CDLL(None).prctl

        def prepare() -> None:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            prctl(_PR_SET_PDEATHSIG, int(signal.SIGTERM))

        path = os.pathsep.join(filter(None, [str(_STARTUP), environment.get("PYTHONPATH")]))
        self.process = subprocess.Popen(
            words,
            env={**environment, "PYTHONPATH": path},
            close_fds=False,  # mpirun and srun give a rank its PMI socket.
            start_new_session=own_session,
            preexec_fn=prepare,  # noqa: PLW1509 - no threads here.
        )

    @property
    def status(self) -> int | None:
        """As a shell gives it. None while the child runs."""
        code = self.process.poll()
        return code if code is None or code >= 0 else 128 - code

    def pause(self, seconds: float) -> Signal | None:
        """Sleep until the time is over, the child ends, or this process gets a signal."""
        caught = signal.sigtimedwait({*self._signals, signal.SIGCHLD}, seconds)
        if caught is None or caught.si_signo not in self._signals:
            return None
        is_key = caught.si_code == _SI_KERNEL and caught.si_signo in (signal.SIGINT, signal.SIGQUIT)
        return Signal(signal.Signals(caught.si_signo), is_key and not self._own_session)
