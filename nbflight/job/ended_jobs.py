"""Keeps the final states of jobs for the processes that show them, such as a Jupyter server.

Each such process has a folder beside the jobs' own. So nothing outlives a job that nobody is looking at.
"""

from __future__ import annotations

import atexit
import json
import os
import shutil
import time
from contextlib import suppress
from pathlib import Path

from nbflight.errors import FlightError
from nbflight.job import processes, registry
from nbflight.job.folder import JobFolder, write_json
from nbflight.job.messages import JobState

KEPT_JOBS = 20
KEPT_S = 3600.0
_SAVING_S = 5.0
_PREFIX = f"ended-{processes.namespace()}-"  # Containers may share the root, but not their process ids.


def is_wanted(root: Path) -> bool:
    return any(root.glob(f"{_PREFIX}*"))


def deliver(root: Path, state: JobState) -> None:
    for folder in root.glob(f"{_PREFIX}*"):
        with suppress(OSError, ValueError):
            pid, started = map(int, folder.name.split("-")[-2:])
            if processes.is_alive(pid, started):
                write_json(folder / f"{state['job']['id']}.json", state)
            else:
                shutil.rmtree(folder)


def subscribe() -> Path | None:
    """From now until it exits, this process gets the final state of each job. It can be called again."""
    try:
        folder = registry.root() / "{}{}-{}".format(_PREFIX, *processes.identity(os.getpid()))
        with suppress(FileExistsError):
            folder.mkdir()
            atexit.register(_unsubscribe, folder, os.getpid())
    except (FlightError, OSError):
        return None
    return folder


def _unsubscribe(folder: Path, pid: int) -> None:
    if pid == os.getpid():  # Not in a fork.
        shutil.rmtree(folder, ignore_errors=True)


def recent() -> list[JobState]:
    """The jobs that have ended lately, oldest first."""
    return [state for path in prune() if (state := _read(path))]


def prune() -> list[Path]:
    """Delete the states that are too old or too many. Returns the files of the others, oldest first."""
    folder = subscribe()
    found: list[tuple[float, Path]] = []
    for path in folder.glob("*.json") if folder else ():
        with suppress(OSError):
            found.append((path.stat().st_mtime, path))
    kept = [path for saved_at, path in sorted(found)[-KEPT_JOBS:] if time.time() - saved_at < KEPT_S]
    for _, path in found:
        if path not in kept:
            path.unlink(missing_ok=True)
            path.with_suffix(".reported").unlink(missing_ok=True)
    return kept


def find(job_id: str) -> JobState | None:
    folder = subscribe()
    return _read(folder / f"{job_id}.json") if folder else None


def take(job_id: str) -> JobState | None:
    """Like ``find``, for a process that needs each state once."""
    state = find(job_id)
    folder = subscribe()
    if state and folder:
        (folder / f"{job_id}.json").unlink(missing_ok=True)
    return state


def is_first_to_report(job_id: str) -> bool:
    """True in one of the processes that ask, such as the wrappers of a job's ranks."""
    own = subscribe()
    if own is None:
        return True
    with registry.locked(own.parent):
        is_first = not (own / f"{job_id}.reported").exists()
        for folder in own.parent.glob(f"{_PREFIX}*") if is_first else ():
            with suppress(OSError):
                (folder / f"{job_id}.reported").touch()
    return is_first


def wait_for(folder: JobFolder) -> JobState | None:
    """The final state of a job that has just ended. Its monitor may still be saving it."""
    deadline = time.monotonic() + _SAVING_S
    while not find(folder.id) and folder.has_monitor and time.monotonic() < deadline:
        time.sleep(0.05)
    return find(folder.id)


def _read(path: Path) -> JobState | None:
    try:
        state: JobState = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return None
    return state
