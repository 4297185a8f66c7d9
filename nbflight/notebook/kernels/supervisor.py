"""The notebook's attention to its ranks for the length of one magic.

While it lasts, their output and the monitor's news go to the cell. Interrupts are counted and not
raised, so that none can leave an exchange with the ranks half done.
"""

from __future__ import annotations

import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import zmq

from nbflight.errors import FlightError
from nbflight.job.messages import AbortReport
from nbflight.job.processes import describe_end
from nbflight.notebook.kernels.job import NotebookJob
from nbflight.notebook.kernels.kernel import Kernel, Request
from nbflight.notebook.output.printer import Status, by_text
from nbflight.notebook.output.transcript import Transcript
from nbflight.text.phrases import sentence

_TICK_MS = 50
_STATUS_EVERY_S = 0.2


@contextmanager
def handling(number: int, handler: Callable[..., object]) -> Iterator[bool]:
    """Whether the handler could be set: a subshell's thread gets no signals."""
    if threading.current_thread() is not threading.main_thread():
        yield False
        return
    before = signal.signal(number, handler)
    try:
        yield True
    finally:
        signal.signal(number, before)


class Supervisor:
    def __init__(self, job: NotebookJob) -> None:
        self.job = job
        self.transcript = Transcript(job.folder.id, len(job.everyone))
        self.status: Status = {"abort": None}
        self.interrupts = 0
        self.way_out = ""  # Follows the verdict on a hang.
        self.verdicts = True  # Off when they would only describe what the user has just done.
        self.before_news: Callable[[], None] = lambda: None
        self._looked = time.monotonic()
        self._exits = ExitStack()

    def __enter__(self) -> Supervisor:
        self._exits.enter_context(handling(signal.SIGINT, self._count_interrupt))
        self._exits.callback(self.transcript.close)
        return self

    def __exit__(self, *_: object) -> None:
        self._exits.close()

    def _count_interrupt(self, *_: object) -> None:
        self.interrupts += 1

    @property
    def abort(self) -> AbortReport | None:
        """An abort, begun or done, that has not been dealt with."""
        abort = self.status["abort"]
        return abort if abort and abort["epoch"] > self.job.epoch else None

    def look(self) -> None:
        """Ask the monitor now."""
        self.status, self._looked = self.job.client.status(), time.monotonic()
        if news := self.job.bulletin.news(self.status, self.way_out, self.verdicts):
            self.before_news()
            self.transcript.say("\n".join(news))

    def tick(self, wait_ms: int = _TICK_MS) -> None:
        kernels = self.job.kernels.values()
        poller = zmq.Poller()
        for socket in (socket for kernel in kernels for socket in kernel.sockets):
            poller.register(socket, zmq.POLLIN)
        poller.poll(wait_ms)
        for kernel in kernels:
            self.job.report_death(kernel)
            for message in kernel.receive():
                self.transcript.add(kernel.rank, message)
        self.transcript.show([kernel.rank for kernel in kernels if kernel.busy])
        if time.monotonic() - self._looked > _STATUS_EVERY_S:
            self.look()

    def until(self, condition: Callable[[], object], limit_s: float = float("inf")) -> bool:
        deadline = time.monotonic() + limit_s
        while not condition():
            if time.monotonic() > deadline:
                return False
            self.tick()
        return True

    def call(
        self, ranks: Sequence[int], name: str, buffers: Sequence[Any] = (), **arguments: Any
    ) -> list[Request]:
        """Call a function on these ranks. An interrupt gives up waiting for it."""
        kernels, interrupts = [self.job.kernels[rank] for rank in ranks], self.interrupts
        requests = [kernel.call(name, buffers, **arguments) for kernel in kernels]
        self.finish(kernels, lambda: self.interrupts > interrupts)
        return requests

    def finish(self, kernels: Sequence[Kernel], give_up: Callable[[], object], grace_s: float = 2.0) -> None:
        """Wait for the kernels' calls. Once one has failed, the others may wait for it for ever."""

        def over() -> bool:
            return not any(kernel.busy for kernel in kernels)

        self.until(lambda: over() or give_up() or _failures(kernels))
        if _failures(kernels):
            self.until(over, grace_s)
            self.tick(0)  # A dead rank's last words.
            raise FlightError(
                " ".join(_named(why, ranks) for why, ranks in by_text(_failures(kernels)).items())
            )
        if not over():
            busy = by_text({kernel.rank: kernel.request.what for kernel in kernels if kernel.busy})
            raise FlightError(
                "gave up waiting for " + ", ".join(f"{what} on {who}" for what, who in busy.items())
            )


def _failures(kernels: Sequence[Kernel]) -> dict[int, str]:
    failed = {
        kernel.rank: (kernel.request.reply or {})["message"] for kernel in kernels if kernel.request.failed
    }
    ended = {kernel.rank: kernel.returncode for kernel in kernels}
    return failed | {
        rank: f"its process ended ({describe_end(code)})" for rank, code in ended.items() if code is not None
    }


def _named(why: str, ranks: str) -> str:
    return sentence(why if why.lower().startswith(f"{ranks} ") else f"{ranks}: {why}")
