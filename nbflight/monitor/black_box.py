"""What crashed jobs leave in their folders: reading it, saving it as a dump, and removing it."""

from __future__ import annotations

import shutil
from contextlib import suppress
from pathlib import Path

from nbflight.diagnosis.verdict import diagnose
from nbflight.errors import FlightError
from nbflight.formats import nbflight_file
from nbflight.job import registry, state
from nbflight.job.folder import LAST_RECORDING, JobFolder, JsonFile, jobs_in
from nbflight.job.messages import JobState, Outcome
from nbflight.job.settings import DUMP_FOLDER
from nbflight.recording.collector.black_box import read_rings
from nbflight.recording.model import Recording

KEPT_CRASHES = 5
_TIGHT_BYTES = 128 << 20
_SAVED = JsonFile[dict[str, str]]("saved.json")


def read(folder: JobFolder) -> Recording:
    with suppress(FlightError):
        return nbflight_file.read(folder.path / LAST_RECORDING)
    return read_rings(folder.path)


def final_state(folder: JobFolder) -> JobState:
    """The state of a job that has crashed, from what it left."""
    recording = read(folder)
    outcome = Outcome(
        how="crashed",
        text=f"Job {folder.id} has crashed. This is from what it left.",
        time_ns=recording.job.taken_ns,
        recording=folder.read(_SAVED).get("path", ""),
    )
    return state.ended(state.bare_state(folder, diagnose(recording)), outcome)


def dump_name(folder: JobFolder) -> str:
    return f"{folder.id}-crash{nbflight_file.SUFFIX}"


def save(folder: JobFolder, elsewhere: Path) -> str:
    """Write it once, with the job's other dumps, or under ``elsewhere`` if that cannot be done.

    Returns the dump's path, or "" if the job left nothing to read. Raises FlightError if it was not written.
    """
    if saved := folder.read(_SAVED):
        return saved["path"]
    try:
        recording = read(folder)
    except FlightError:
        return ""
    path = folder.dump_path(dump_name(folder))
    if not _write_beside_job(recording, path, folder):
        path = elsewhere / DUMP_FOLDER / dump_name(folder)
        nbflight_file.write(recording, path)
    with suppress(OSError):
        folder.write(_SAVED, {"path": str(path)})
    return str(path)


def _write_beside_job(recording: Recording, path: Path, folder: JobFolder) -> bool:
    """A working directory that the user has deleted since is not made again."""
    with suppress(FlightError, OSError):
        if path.parent.is_dir() or folder.directory.is_dir():
            nbflight_file.write(recording, path)
            return True
    return False


def clean(root: Path, elsewhere: Path, keep: int = KEPT_CRASHES) -> list[str]:
    """Save and then remove what crashed jobs left, but for the latest ``keep``. Returns a line for each."""
    crashed = [job for job in jobs_in(root) if not job.running]
    lines = []
    if shutil.disk_usage(root).free < _TIGHT_BYTES:  # The next job needs the room.
        keep = 0
    for job in crashed[: max(len(crashed) - keep, 0)]:
        # The lock keeps a second cleaner from saving rings that the first is removing.
        with suppress(FileNotFoundError), registry.locked(job.path):
            try:
                path = save(job, elsewhere)
            except FlightError as error:
                lines.append(f"Kept {job.id}, because its recording could not be saved: {error}")
                continue
            job.remove()
            lines.append(f"Removed {job.id}." + f" Its recording is saved as {path}" * bool(path))
    return lines
