"""Which jobs this notebook is looking at, and their live widgets."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from IPython.display import display

from nbflight.errors import FlightError

if TYPE_CHECKING:
    from nbflight.monitor.jobs import JobFolder


class Screen:
    def __init__(self) -> None:
        self._jobs: dict[str, JobFolder] = {}  # In the order in which the user last turned to them.
        self._widgets: dict[str, Any] = {}

    @property
    def job(self) -> JobFolder:
        """The job that commands go to: the latest one that still runs."""
        for job in reversed(list(self._jobs.values())):
            if job.running:
                return job
        raise FlightError(
            "no job is running here; `%flight start` starts one, and `%flight attach` finds one"
        )

    def turn_to(self, job: JobFolder) -> None:
        self._jobs.pop(job.id, None)
        self._jobs[job.id] = job

    def turn_from(self, job: JobFolder) -> None:
        self._jobs.pop(job.id, None)

    def show(self, job: JobFolder) -> None:
        from nbflight.notebook.widget import live_widget

        self.turn_to(job)
        if job.id not in self._widgets:
            self._widgets[job.id] = live_widget(job)
        display(self._widgets[job.id])

    def close(self) -> None:
        while self._widgets:
            self._widgets.popitem()[1].close()
