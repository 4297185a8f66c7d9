"""Polls the rank kernels and their monitor while one magic runs.

Meanwhile their output and the monitor's findings go to the cell. Interrupts are counted and not
raised, so that none can leave an exchange with the ranks half done.
"""

from __future__ import annotations

import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import zmq

from nbflight.errors import FlightError
from nbflight.job.messages import AbortReport, JobState
from nbflight.job.processes import describe_end
from nbflight.notebook.kernels.job import NotebookJob
from nbflight.notebook.kernels.kernel import Kernel, Request
from nbflight.notebook.output.printer import by_text
from nbflight.notebook.output.transcript import Transcript
from nbflight.protocol.requests import Answer, Argument, Call
from nbflight.text.phrases import sentence

_TICK_MS = 50
_STATUS_EVERY_S = 0.2


@contextmanager
def handling(number: int, handler: Callable[..., object]) -> Iterator[bool]:
    """Sets a signal's handler for a while. Yields False in a subshell's thread, which gets no signals."""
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
        self._status: JobState | None = None
        self.interrupts = 0
        self.hang_advice = ""  # Follows the verdict on a hang.
        self.shows_verdicts = True  # Off when they would only describe what the user has just done.
        self.after_findings: Callable[[], None] = lambda: None
        self._refreshed_at = time.monotonic()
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
    def status(self) -> JobState:
        """The monitor's latest answer."""
        return self._status or self.refresh()

    @property
    def abort(self) -> AbortReport | None:
        """An abort, begun or done, that has not been dealt with."""
        abort = self._status["abort"] if self._status else None
        return abort if abort and abort["epoch"] > self.job.epoch else None

    def refresh(self) -> JobState:
        """Ask the monitor for the job's status now, and print what is new in it."""
        status = self._status = self.job.client.status()
        self._refreshed_at = time.monotonic()
        news = self.job.printer.news(status, self.hang_advice, self.shows_verdicts)
        if news.warnings:
            self.transcript.say("\n".join(news.warnings))
        for card in news.cards:
            self.transcript.show_card(card)
        if news.has_fault:
            self.after_findings()
        if news.remarks:
            self.transcript.say("\n".join(news.remarks), "stdout")
        return status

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
        if time.monotonic() - self._refreshed_at > _STATUS_EVERY_S:
            self.refresh()

    def until(self, condition: Callable[[], object], limit_s: float = float("inf")) -> bool:
        deadline = time.monotonic() + limit_s
        while not condition():
            if time.monotonic() > deadline:
                return False
            self.tick()
        return True

    def launch(self, ranks: Sequence[int]) -> None:
        """Start these ranks' kernels, and wait until they have joined. An interrupt ends the wait."""
        interrupts = self.interrupts
        for rank in ranks:
            self.job.launch(rank)
        self.finish([self.job.kernels[rank] for rank in ranks], lambda: self.interrupts > interrupts)

    def call(
        self,
        ranks: Sequence[int],
        call: Call[Argument, Answer],
        argument: Argument,
        buffers: Sequence[memoryview] = (),
    ) -> list[Request[Answer]]:
        """Call a function on these ranks. An interrupt ends the wait."""
        kernels = [self.job.kernels[rank] for rank in ranks]
        interrupts = self.interrupts
        requests = [kernel.call(call, argument, buffers) for kernel in kernels]
        self.finish(kernels, lambda: self.interrupts > interrupts)
        return requests

    def call_all(self, call: Call[Argument, Answer], argument: Argument) -> list[Answer]:
        """Call a function on every rank. Interrupts are ignored, so that no recovery stops half way."""
        kernels = [kernel for _, kernel in sorted(self.job.kernels.items())]
        deadline = time.monotonic() + self.job.folder.settings.rescue_wait
        requests = [kernel.call(call, argument) for kernel in kernels]
        self.finish(kernels, lambda: self.abort or time.monotonic() > deadline)
        return [request.result for request in requests]

    def finish(self, kernels: Sequence[Kernel], give_up: Callable[[], object], grace_s: float = 2.0) -> None:
        """Wait for the kernels' calls. If one fails, the others get only ``grace_s``: they may hang on it."""

        def over() -> bool:
            return not any(kernel.busy for kernel in kernels)

        self.until(lambda: over() or give_up() or _has_failure(kernels))
        if _has_failure(kernels):
            self.until(over, grace_s)
            self.tick(0)  # What a rank wrote just before it died.
            raise FlightError(_explain_failures(kernels))
        if not over():
            busy = by_text({kernel.rank: kernel.request.what for kernel in kernels if kernel.busy})
            raise FlightError(
                "gave up waiting for " + ", ".join(f"{what} on {who}" for what, who in busy.items())
            )


def _has_failure(kernels: Sequence[Kernel]) -> bool:
    return any(kernel.request.failed or kernel.returncode is not None for kernel in kernels)


def _explain_failures(kernels: Sequence[Kernel]) -> str:
    reasons = {}
    with_rank = set()  # The reasons that name their rank themselves.
    for kernel in kernels:
        reply = kernel.request.reply
        if kernel.returncode is not None:
            reasons[kernel.rank] = f"its process ended ({describe_end(kernel.returncode)})"
        elif reply is not None and kernel.request.failed:
            reasons[kernel.rank] = reply["message"]
            if reply["names_rank"]:
                with_rank.add(reply["message"])
    return " ".join(
        sentence(why if why in with_rank else f"{ranks}: {why}") for why, ranks in by_text(reasons).items()
    )
