"""The sidebar's offer to scan ranks that were started without nbflight."""

from __future__ import annotations

import time
from functools import lru_cache
from pathlib import Path

from nbflight.errors import FlightError
from nbflight.job.settings import DUMP_FOLDER
from nbflight.scan.discovery import unrecorded_jobs
from nbflight.view.messages import DumpResult, UnrecordedJob

_FRESH_S = 5  # Each open tab asks every second, and looking means reading all of /proc.


def unrecorded() -> list[UnrecordedJob]:
    return _unrecorded(time.monotonic() // _FRESH_S)


@lru_cache(maxsize=1)
def _unrecorded(_period: float) -> list[UnrecordedJob]:
    """Only those that have made a group. Until then, a rank may yet begin to record."""
    jobs = [job for job in unrecorded_jobs() if any(process.has_group for process in job)]
    return [UnrecordedJob(name=job[0].script, pids=[process.pid for process in job]) for job in jobs]


def scan_to_file(root: str, pid: int) -> DumpResult:
    """Scans the job that has a rank with this process id."""
    from nbflight.formats import nbflight_file
    from nbflight.scan.scanner import scan_job

    job = next((job for job in unrecorded_jobs() if pid in (process.pid for process in job)), None)
    if job is None:
        raise FlightError("those ranks have ended")
    recording = scan_job(job, is_whole_host=True)
    name = f"scan-{recording.job.id}-{time.strftime('%H%M%S')}{nbflight_file.SUFFIX}"
    path = Path(root, DUMP_FOLDER, name).absolute()
    nbflight_file.write(recording, path)
    return DumpResult(path=str(path))
