"""Which jobs this notebook is looking at, and their live widgets."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from IPython.display import display

from nbflight.errors import FlightError

if TYPE_CHECKING:
    from nbflight.job.folder import JobFolder


class Screen:
    def __init__(self) -> None:
        self._jobs: dict[str, JobFolder] = {}  # All that the user has selected and not detached from.
        self.current: JobFolder | None = None
        self._widgets: dict[str, Any] = {}

    @property
    def job(self) -> JobFolder:
        """The job that commands go to: the one that the user last selected, and never another."""
        job = self.current
        if job is not None and (job.running or job.wait_until_restored()):
            return job
        others = [
            f"`%flight attach {it.id}` switches to {it.name}" for it in self._jobs.values() if it.running
        ]
        if job is None or not others:
            ways = " or ".join(others) or "`%flight start` starts one, and `%flight attach` finds one"
            raise FlightError(f"no job is {'chosen' if others else 'running'} here; {ways}")
        raise FlightError(f"job {job.id} ({job.name}) has ended; {' or '.join(others)}")

    def select(self, job: JobFolder) -> None:
        self.current = self._jobs[job.id] = job

    def deselect(self, job: JobFolder) -> None:
        self._jobs.pop(job.id, None)
        if self.current is not None and self.current.id == job.id:
            self.current = None

    def show(self, job: JobFolder) -> None:
        from nbflight.notebook.widget import live_widget

        self.select(job)
        if job.id not in self._widgets:
            self._widgets[job.id] = live_widget(job)
        display(self._widgets[job.id])

    def close(self) -> None:
        while self._widgets:
            self._widgets.popitem()[1].close()
