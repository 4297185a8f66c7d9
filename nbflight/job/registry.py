"""This user's jobs on this host: making, joining and finding them.

Ranks and ``%load_ext`` import this, so it needs neither NumPy nor ZeroMQ.
"""

from __future__ import annotations

import fcntl
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

from nbflight.errors import ASK_DOCTOR, FlightError
from nbflight.job import processes
from nbflight.job.folder import DESCRIPTION, INTERACTIVE, MONITOR_LOCK, JobFolder, jobs_in, write_json
from nbflight.job.kinds import SELF_RECORDED, WRAPPED, JobKind
from nbflight.job.link import LINK
from nbflight.job.link import from_environment as link_from_environment
from nbflight.job.settings import Settings
from nbflight.job.wrapper import Wrapper

AMPLE_BYTES = 512 << 20
_ELSEWHERE = f"set NBFLIGHT_DIR to a local folder. {ASK_DOCTOR}"


def root() -> Path:
    """The folder of this user's jobs."""
    path = Path(os.environ.get("NBFLIGHT_DIR") or f"{_base()}/nbflight-{os.getuid()}").expanduser().absolute()
    make_private(path)
    return path


def _base() -> str:
    """NCCL and DataLoaders need all of a small /dev/shm. TMPDIR differs between shells."""
    if os.access("/dev/shm", os.W_OK) and shutil.disk_usage("/dev/shm").total >= AMPLE_BYTES:
        return "/dev/shm"
    return next((path for path in ("/tmp", "/dev/shm") if os.access(path, os.W_OK)), tempfile.gettempdir())


def make_private(path: Path) -> None:
    """Make the folder if it is missing, and see that no other user owns it or can enter it."""
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        if {path.lstat().st_uid, path.stat().st_uid} != {os.getuid()}:
            raise FlightError(f"{path} belongs to another user; set NBFLIGHT_DIR to a folder of your own")
        if path.stat().st_mode & 0o077:
            path.chmod(0o700)
    except OSError as error:
        raise FlightError(f"cannot keep jobs in {path} ({error.strerror}); {_ELSEWHERE}") from None


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Held on the root to join a job or to end one, so that nobody joins one that is ending."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # A fork may have copied the descriptor meanwhile.
        os.close(descriptor)


def create_job(
    name: str, kind: JobKind, settings: Settings, world_size: int = 0, abort_after: float | None = None
) -> JobFolder:
    """A new job that the calling process owns. Its monitor is starting."""
    owner = processes.identity(os.getpid())
    origin_pid = os.getpid() if kind.ends_with_owner else 0
    with _changing_root():
        folder = _make(
            name,
            kind,
            settings,
            world_size=world_size,
            owner=owner,
            origin_pid=origin_pid,
            abort_after=abort_after,
        )
    return _enter(folder)


def join_job(key: str, name: str, settings: Settings, origin_pid: int = 0) -> JobFolder:
    """The job of this host's living processes that gave the same key, or else a new one."""
    is_interactive = _is_interactive()
    wrapper = None if is_interactive else Wrapper.from_environment()
    with _changing_root():
        joined = (job for job in list_jobs() if job.key == key and job.running and job.members())
        if folder := next(joined, None):
            _enrol(folder.path)
        elif wrapper:
            test = os.environ.get("PYTEST_CURRENT_TEST", "").rpartition(" ")[
                0
            ]  # It tells a suite's jobs apart.
            name = test.rpartition("/")[2] or name
            folder = _make(
                name, WRAPPED, settings, key=key, directory=wrapper.directory, abort_after=wrapper.abort_after
            )
        else:
            folder = _make(name, SELF_RECORDED, settings, key=key, origin_pid=origin_pid)
        if is_interactive:
            (folder.path / INTERACTIVE).touch()
        if wrapper:
            wrapper.note_job(folder.id)
    return _enter(folder)


def _is_interactive() -> bool:
    """True in a Jupyter kernel, in an ipyparallel engine and at Python's or IPython's prompt."""
    get_shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)
    return get_shell() is not None or bool(sys.flags.interactive) or hasattr(sys, "ps1")


def _enrol(path: Path) -> None:
    pid, started = processes.identity(os.getpid())
    (path / f"member-{pid}-{started}-{time.time_ns()}").touch()


@contextmanager
def _changing_root() -> Iterator[None]:
    try:
        with locked(root()):
            yield
    except OSError as error:
        raise FlightError(f"cannot make a job in {root()} ({error.strerror}); {_ELSEWHERE}") from None


def _enter(folder: JobFolder) -> JobFolder:
    folder.adopt()
    folder.ensure_monitor()
    return folder


def _make(name: str, kind: JobKind, settings: Settings, **fields: object) -> JobFolder:
    linked = link_from_environment() if kind.has_launcher else {}
    path = root() / os.urandom(4).hex()
    described = {"name": name, "kind": kind.name, "settings": asdict(settings), "created_ns": time.time_ns()}
    defaults = {
        "world_size": 0,
        "owner": None,
        "origin_pid": 0,
        "key": "",
        "abort_after": None,
        "directory": str(Path.cwd()),
    }
    path.mkdir(mode=0o700)
    try:
        (path / MONITOR_LOCK).mkdir()
        if kind.ranks_join:  # First, since a job with neither owner nor member reads as ended.
            _enrol(path)
        if linked:
            write_json(path / LINK, linked)
        write_json(path / DESCRIPTION, described | defaults | fields | {"namespace": processes.namespace()})
    except OSError:
        shutil.rmtree(path)
        raise
    return JobFolder(path)


def list_jobs() -> list[JobFolder]:
    """This user's jobs on this host, running and crashed, oldest first."""
    return jobs_in(root())


def find_job(wanted: str | None = None) -> JobFolder:
    """The job whose id starts with ``wanted``; without it the only running job, or else the only job."""
    jobs = [job for job in list_jobs() if job.id.startswith(wanted or "")]
    if not wanted:
        jobs = [job for job in jobs if job.running] or jobs
    if len(jobs) > 1:
        raise FlightError("say which job: " + ", ".join(f"{job.id} ({job.name})" for job in jobs))
    if not jobs:
        missing = f"there is no job {wanted!r}; `nbflight jobs` lists them"
        raise FlightError(missing if wanted else "no job is running on this host")
    return jobs[0]
