"""Groups that the notebook kernel or its forks make: records them, and shows their jobs in the cell."""

from __future__ import annotations

import os
import sys
import threading
from contextlib import suppress
from typing import TYPE_CHECKING

from nbflight.errors import FlightError
from nbflight.monitor.client import Client
from nbflight.monitor.jobs import JobFolder, list_jobs
from nbflight.notebook.cells import Cell
from nbflight.notebook.interrupts import GRACE_S, INTERRUPTED, SURE_AFTER_S, WAY_OUT, Overheard
from nbflight.notebook.screen import Screen
from nbflight.rank import autostart

if TYPE_CHECKING:
    from nbflight.notebook.bulletin import Bulletin

_LOOK_EVERY_S = 0.25

# A fork in the middle of a look would inherit whatever locks it holds, such as an import's.
_looking = threading.RLock()
os.register_at_fork(
    before=_looking.acquire, after_in_parent=_looking.release, after_in_child=_looking.release
)


class OwnGroups:
    def __init__(self, screen: Screen) -> None:
        self._screen = screen
        self._bulletins: dict[str, Bulletin] = {}
        self._ended = threading.Event()
        self._thread: threading.Thread | None = None
        self._interrupts = Overheard()
        autostart.arm()

    def close(self) -> None:
        autostart.disarm()
        self._interrupts.close()

    def begin_cell(self, cell: Cell) -> None:
        autostart.begin_cell(cell.number, cell.name, cell.source)
        self._interrupts.begin()
        self._ended.clear()
        # One thread for each cell, because ipykernel sends a thread's output to the cell that started it.
        self._thread = threading.Thread(target=self._keep_looking, name="nbflight-cell", daemon=True)
        self._thread.start()

    def end_cell(self, error: BaseException | None) -> None:
        self._ended.set()
        self._interrupts.end()
        sentences = autostart.end_cell(error)
        if self._thread is not None:
            self._thread.join()
        self._look(hanging=False)
        if sentences:
            print("\n".join(sentences), file=sys.stderr)

    def _keep_looking(self) -> None:
        while not self._ended.wait(_LOOK_EVERY_S):
            self._look(hanging=True)

    def _look(self, hanging: bool) -> None:
        with _looking, suppress(FlightError):  # The job has just ended.
            for job in list_jobs():
                if job.origin_pid == os.getpid() and job.kind != "notebook" and job.running:
                    self._follow(job, hanging)

    def _follow(self, job: JobFolder, hanging: bool) -> None:
        from nbflight.notebook.bulletin import Bulletin, waiting_ranks

        if job.id not in self._bulletins:
            self._bulletins[job.id] = Bulletin(tells_aborts=True)
            self._screen.show(job)
        status = Client(job).status()
        if news := self._bulletins[job.id].news(status, WAY_OUT * hanging):
            print("\n".join(news), file=sys.stderr, flush=True)
        if hanging and self._interrupts.age_s() > GRACE_S and waiting_ranks(status, SURE_AFTER_S):
            self._interrupts.forget()
            Client(job).abort(INTERRUPTED)
