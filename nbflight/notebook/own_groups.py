"""Groups that the notebook kernel or its forks make: records them, and shows their jobs in the cell."""

from __future__ import annotations

import os
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from typing import TypeVar

from IPython.core.getipython import get_ipython
from IPython.display import publish_display_data

from nbflight.errors import Aborted, FlightError
from nbflight.job.client import Client
from nbflight.job.folder import JobFolder
from nbflight.job.messages import AbortReport, JobState
from nbflight.job.registry import list_jobs
from nbflight.notebook.cells import Cell
from nbflight.notebook.interrupts import GRACE_S, HANG_ADVICE, INTERRUPTED, SURE_AFTER_S, InterruptListener
from nbflight.notebook.output.failures import concise
from nbflight.notebook.screen import Screen
from nbflight.protocol.abort import AbortStep
from nbflight.rank import autostart

_Answer = TypeVar("_Answer")

_POLL_EVERY_S = 0.25
_ASK_EVERY_S = 0.05
_PATIENCE_S = 5.0  # A monitor that is starting on a busy machine can take this long.

# A fork in the middle of a poll would inherit whatever locks it holds, such as an import's.
_polling = threading.RLock()
os.register_at_fork(
    before=_polling.acquire, after_in_parent=_polling.release, after_in_child=_polling.release
)


class OwnGroups:
    def __init__(self, screen: Screen) -> None:
        self._screen = screen
        self._followed: dict[str, _Followed] = {}
        self._cell = Cell(0)
        self._ended = threading.Event()
        self._thread: threading.Thread | None = None
        self._interrupts = InterruptListener()
        autostart.arm()

    def close(self) -> None:
        autostart.disarm()
        self._interrupts.close()

    def begin_cell(self, cell: Cell) -> None:
        self._cell = cell
        autostart.begin_cell(cell.number, cell.name, cell.source)
        self._interrupts.begin()
        self._ended.clear()
        # One thread for each cell, because ipykernel sends a thread's output to the cell that started it.
        self._thread = threading.Thread(target=self._keep_polling, name="nbflight-cell", daemon=True)
        self._thread.start()

    def end_cell(self, error: BaseException | None) -> None:
        self._ended.set()
        self._interrupts.end()
        try:
            if self._thread is not None:
                self._thread.join()
            faults = [abort for job in _own_jobs() if (abort := self._poll_at_end(job))]
        finally:  # The user may interrupt the wait.
            sentences = autostart.end_cell(error)
        if faults and error is None:
            _fail_cell(faults[0], sentences)
        elif sentences:
            print("\n".join(sentences), file=sys.stderr)

    def _keep_polling(self) -> None:
        while not self._ended.wait(_POLL_EVERY_S):
            for job in _own_jobs():
                if status := self._follow(job).status(self._ended.is_set):
                    self._print_new(job, status, HANG_ADVICE)
                    self._abort_if_interrupted(job, status)

    def _poll_at_end(self, job: JobFolder) -> AbortReport | None:
        """Returns the abort that a fault has caused, if this cell is the first to end after it."""
        followed = self._follow(job)
        while status := followed.status(fresh=True):
            self._print_new(job, status)
            abort = status["abort"]
            if not abort or not abort["findings"] or abort["epoch"] <= followed.epoch:
                return None
            if abort["phase"] == AbortStep.DONE:
                followed.epoch = abort["epoch"]
                return abort
            time.sleep(_ASK_EVERY_S)
        return None

    def _follow(self, job: JobFolder) -> _Followed:
        if job.id not in self._followed:
            with _polling:
                self._followed[job.id] = _Followed(job)
                self._screen.show(job)
        return self._followed[job.id]

    def _print_new(self, job: JobFolder, status: JobState, hang_advice: str = "") -> None:
        with _polling:
            printer = self._followed[job.id].printer
            printer.note_cell(self._cell)
            news = printer.news(status, hang_advice)
            if news.warnings:
                print("\n".join(news.warnings), file=sys.stderr, flush=True)
            for card in news.cards:
                publish_display_data(card)
            if news.remarks:
                print("\n".join(news.remarks), flush=True)

    def _abort_if_interrupted(self, job: JobFolder, status: JobState) -> None:
        from nbflight.notebook.output.printer import waiting_ranks

        if self._interrupts.age_s() > GRACE_S and waiting_ranks(status, SURE_AFTER_S):
            self._interrupts.forget()
            _in_thread(partial(Client(job).abort, INTERRUPTED))


class _Followed:
    """One job of this kernel. Its monitor is asked from a side thread, so no cell depends on an answer."""

    def __init__(self, job: JobFolder) -> None:
        from nbflight.notebook.output.printer import FindingPrinter

        self.printer = FindingPrinter(prints_abort_dumps=True)
        self.epoch = 0  # Of the latest abort for a fault that has ended a cell.
        self._job = job
        self._overdue: Future[JobState] | None = None

    def status(self, give_up: Callable[[], bool] = lambda: False, fresh: bool = False) -> JobState | None:
        """None if there is no answer in time. A monitor that owes one is not waited for again."""
        if self._overdue is not None and not self._overdue.done():
            return None
        deadline = time.monotonic() + _PATIENCE_S
        if self._job.monitor_is_suspended:
            return None
        answer = _in_thread(partial(Client(self._job).status, fresh))
        while not wait([answer], _ASK_EVERY_S).done:
            if give_up() or self._job.monitor_is_suspended:
                return None
            if time.monotonic() > deadline:
                self._overdue = answer
                return None
        return None if answer.exception() else answer.result()


def _own_jobs() -> list[JobFolder]:
    with _polling, suppress(FlightError):
        return [
            job
            for job in list_jobs()
            if job.origin_pid == os.getpid() and job.kind.ranks_join and job.running
        ]
    return []


def _in_thread(call: Callable[[], _Answer]) -> Future[_Answer]:
    """A pool's thread would keep the kernel from exiting while the monitor is silent."""
    future: Future[_Answer] = Future()

    def run() -> None:
        try:
            future.set_result(call())
        except FlightError as error:
            future.set_exception(error)

    threading.Thread(target=run, name="nbflight-request", daemon=True).start()
    return future


def _fail_cell(abort: AbortReport, sentences: list[str]) -> None:
    """The cell's code has ended, but its result can still fail, and that stops the cells queued behind it."""
    from nbflight.notebook.output.printer import abort_lines

    shell = get_ipython()
    error = concise(Aborted("\n".join(abort_lines(abort) + sentences)))
    if shell is not None and shell.last_execution_result is not None:
        shell.last_execution_result.error_in_exec = error
        shell.last_execution_succeeded = False
        shell.showtraceback((Aborted, error, None))
