"""This user's running jobs, for the sidebar and the status bar."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from nbflight.errors import FlightError
from nbflight.job.client import Client
from nbflight.job.folder import RESTORE_S, JobFolder
from nbflight.job.registry import list_jobs
from nbflight.view.messages import RunningJob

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


def summaries() -> list[RunningJob]:
    """Asks all monitors at once. The status of a job whose monitor does not answer in time is unknown."""
    asked = [_ask_status(job) for job in list_jobs() if job.running]
    deadline = time.monotonic() + SUMMARY_WAIT_S
    for _, answered in asked:
        answered.wait(deadline - time.monotonic())
    return [summary.copy() for summary, _ in asked]


def _ask_status(job: JobFolder) -> tuple[RunningJob, threading.Event]:
    summary: RunningJob = {
        "id": job.id,
        "name": job.name,
        "ranks": job.world_size,
        "status": "unknown",
        "finding": "",
    }
    answered = threading.Event()

    def fill() -> None:
        with suppress(FlightError):
            diagnosis = Client(job).status()["diagnosis"]
            first = next((finding["summary"] for finding in diagnosis["findings"]), "")
            summary.update(
                {"ranks": diagnosis["world_size"], "status": diagnosis["status"], "finding": first}
            )
        answered.set()

    threading.Thread(target=fill, name="nbflight-status", daemon=True).start()
    return summary, answered
