"""This user's jobs, running and lately ended, for the sidebar, the status bar and the views."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import TYPE_CHECKING, TypeVar

from nbflight.errors import FlightError
from nbflight.job import ended_jobs
from nbflight.job.client import Client
from nbflight.job.folder import RESTORE_S, JobFolder
from nbflight.job.messages import JobOverview, JobState
from nbflight.job.registry import list_jobs
from nbflight.job.state import overview, unanswered

if TYPE_CHECKING:
    from nbflight.view.feed import Feed

SUMMARY_WAIT_S = 2.0
_T = TypeVar("_T")


class EndedError(FlightError):
    def __init__(self, job_id: str) -> None:
        super().__init__(f"job {job_id} is not running on this server's machine")


def running_job(job_id: str) -> JobFolder:
    """Waits briefly for a deleted job folder to be restored, since a view never polls an ended job again."""
    deadline = time.monotonic() + RESTORE_S
    while time.monotonic() < deadline:
        for job in list_jobs():
            if job.id == job_id and job.running:
                return job
        if ended_jobs.find(job_id):
            break
        time.sleep(0.05)
    raise EndedError(job_id)


def ask(job_id: str, question: Callable[[JobFolder], _T]) -> _T:
    job = running_job(job_id)
    try:
        return question(job)
    except FlightError:
        if job.running:
            raise
        raise EndedError(job_id) from None


def known_job(job_id: str) -> str:
    """Its id. Raises EndedError if this server knows nothing of it."""
    return job_id if ended_jobs.find(job_id) else running_job(job_id).id


def view(job_id: str, query: Mapping[str, object]) -> object:
    try:
        return ask(job_id, lambda job: Client(job).view(query))
    except EndedError:
        return _final_feed(job_id).answer(query)


@lru_cache(maxsize=2)
def _final_feed(job_id: str) -> Feed:
    from nbflight.view.feed import Feed

    return Feed.of_ended(_final_state(job_id))


def _final_state(job_id: str) -> JobState:
    """A job whose monitor was killed has left only its rings."""
    folder = next((job for job in list_jobs() if job.id == job_id), None)
    if state := ended_jobs.wait_for(folder) if folder else ended_jobs.find(job_id):
        return state
    if folder is not None:
        from nbflight.monitor import black_box

        with suppress(FlightError):
            state = black_box.final_state(folder)
            ended_jobs.deliver(folder.path.parent, state)
            return state
    raise EndedError(job_id)


_seen_running: set[str] = set()


def overviews() -> list[JobOverview]:
    """Asks all monitors at once. The state of a job whose monitor does not answer in time is unknown."""
    folders = {job: job.running for job in list_jobs()}
    asked = [_Question(job) for job, is_running in folders.items() if is_running]
    for job in (job for job, is_running in folders.items() if not is_running and job.id in _seen_running):
        with suppress(EndedError):
            _final_state(job.id)
    _seen_running.clear()
    _seen_running.update(question.answer["job"]["id"] for question in asked)
    deadline = time.monotonic() + SUMMARY_WAIT_S
    for question in asked:
        question.join(deadline - time.monotonic())
    ended = {state["job"]["id"]: overview(state) for state in ended_jobs.recent()}
    return [*ended.values(), *(each.answer for each in asked if each.answer["job"]["id"] not in ended)]


class _Question(threading.Thread):
    def __init__(self, job: JobFolder) -> None:
        super().__init__(name="nbflight-status", daemon=True)
        self._job = job
        self.answer = unanswered(job)
        self.start()

    def run(self) -> None:
        with suppress(FlightError):
            self.answer = Client(self._job).overview()
