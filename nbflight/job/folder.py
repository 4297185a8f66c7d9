"""The folder of one job: its description, its files, and starting its monitor.

Ranks and ``%load_ext`` import this, so it needs neither NumPy nor ZeroMQ.
"""

from __future__ import annotations

import fcntl
import json
import os
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Generic, TypedDict, TypeVar, cast

from nbflight.errors import FlightError
from nbflight.job import processes, wrapper
from nbflight.job.kinds import KINDS
from nbflight.job.settings import Settings

if TYPE_CHECKING:
    from nbflight.job.messages import DumpRecord

_Content = TypeVar("_Content", bound=Mapping[str, object])


class JsonFile(str, Generic[_Content]):
    """The name of a file in the folder. A missing file reads as empty, so no key of its type is required."""


class _MonitorIdentity(TypedDict, total=False):
    identity: tuple[int, int]


class _JournalsDumps(TypedDict, total=False):
    """The part of the monitor's journal that other processes read."""

    dumps: list[DumpRecord]


DESCRIPTION = "job.json"
JOURNAL = JsonFile[_JournalsDumps]("journal.json")
PIPES = JsonFile[dict[str, int]]("pipes.json")  # The rank of each named pipe, by its path.
SOCKET = "monitor.sock"
MONITOR = JsonFile[_MonitorIdentity]("monitor.json")
# A folder, since the kernel locks those by itself. On NFS and Lustre, locking a file can fail.
MONITOR_LOCK = "monitor.lock"
LAST_RECORDING = "last.nbflight"
OVER = "over"  # The monitor has left for good, and the rings are kept as a black box.
ENDING = "ending"  # The monitor is ending the ranks, so their launcher must not restart them.
INTERACTIVE = "interactive"  # A rank is a kernel or a prompt, whose variables must outlive a fault.
RESTORE_S = 0.5  # A monitor gets this long, plus two polls, to restore a folder that was deleted.

_SILENT_S = 60.0
_PACKAGE_PARENT = str(Path(__file__).resolve().parents[2])
_START = "import sys; sys.path.append(sys.argv[1]); from nbflight.monitor.main import main; main(sys.argv[2])"
# Each request has a thread, and glibc would give each a heap of its own that never shrinks.
_ONE_ARENA = {"MALLOC_ARENA_MAX": "1"}
_FOR_RANKS = ("NBFLIGHT_JOB", wrapper.VARIABLE)
_own: dict[Path, JobFolder] = {}


class JobFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).absolute()
        self.id = self.path.name
        try:
            described = json.loads((self.path / DESCRIPTION).read_bytes())
            self.settings = Settings(**described["settings"])
            self.name: str = described["name"]
            self.kind = KINDS[described["kind"]]
            self.world_size: int = described["world_size"]
            self.origin_pid: int = described["origin_pid"]
            self.created_ns: int = described["created_ns"]
            self.directory = Path(described["directory"])  # Relative paths in the settings start here.
            # Its process ids are another host's or container's, or from before a reboot.
            self.is_foreign: bool = described["namespace"] != processes.namespace()
            self.key: str = described["key"]
            self.owner: tuple[int, int] | None = described["owner"] and tuple(described["owner"])
            # How long a suspected fault may last before the job is ended; 0 for its group's timeout.
            self.abort_after: float | None = described["abort_after"]
        except (OSError, ValueError, KeyError, TypeError):
            raise FlightError(f"{self.path} is not the folder of a job, or the job has ended") from None

    def __repr__(self) -> str:
        return f"<Job {self.id}: {self.name}>"

    def adopt(self) -> None:
        """Count this job among the process's own."""
        _own[self.path] = self

    @property
    def running(self) -> bool:
        if self.is_foreign or (self.path / OVER).exists() or not (self.path / DESCRIPTION).exists():
            return False
        with self._monitor_lock(fcntl.LOCK_SH) as free:
            return free is None or self.owner_lives() or bool(self.members())

    @property
    def runs_elsewhere(self) -> bool:
        """Containers can share /dev/shm, and hosts a file system. Only a monitor's sign of life tells."""
        with suppress(OSError):
            is_fresh = time.time() - (self.path / MONITOR_LOCK).stat().st_mtime < _SILENT_S
            return self.is_foreign and is_fresh and not (self.path / OVER).exists()
        return False

    def show_life(self) -> None:
        with suppress(OSError):
            os.utime(self.path / MONITOR_LOCK)

    @property
    def has_monitor(self) -> bool:
        return not self.is_foreign and processes.is_alive(*self.read(MONITOR).get("identity", (0, 0)))

    def wait_until_restored(self) -> bool:
        """True if the folder is missing, and comes back because it was deleted under a running job."""
        deadline = time.monotonic() + RESTORE_S + 2 * self.settings.poll_interval
        while not (self.path / DESCRIPTION).exists() and time.monotonic() < deadline:
            time.sleep(0.02)
        return self.running

    @property
    def interactive(self) -> bool:
        return bool(self.origin_pid) or (self.path / INTERACTIVE).exists()

    @property
    def replaces_timeouts(self) -> bool:
        """True if the monitor deals with a script's timeouts, so that PyTorch must not."""
        if self.kind.survives_abort:
            return self.settings.on_timeout == "abort"
        return self.abort_after is not None or self.settings.on_timeout != "report"

    @property
    def monitor_is_suspended(self) -> bool:
        pid, started = self.read(MONITOR).get("identity", (0, 0))
        found = processes.stat(pid)
        return found is not None and found.started == started and found.state in "Tt"

    def owner_lives(self) -> bool:
        return self.owner is not None and processes.is_alive(*self.owner)

    def members(self) -> dict[int, int]:
        """The living processes that joined, each with the time at which it last did."""
        found: dict[int, int] = {}
        for file in self.path.glob("member-*"):
            pid, started, joined_ns = map(int, file.name.split("-")[1:])
            if processes.is_alive(pid, started):
                found[pid] = max(joined_ns, found.get(pid, 0))
        return found

    def note_failure_to_record(self, rank: int, error: OSError) -> None:
        """The file is empty, so that it can be made on a full disk."""
        with suppress(OSError):
            (self.path / f"unrecorded-{rank}-{error.errno or 0}").touch()

    def failures_to_record(self) -> dict[str, list[int]]:
        """The ranks that could not make their rings, by the reason."""
        found: dict[str, list[int]] = {}
        for file in sorted(self.path.glob("unrecorded-*")):
            rank, number = map(int, file.name.split("-")[1:])
            found.setdefault(f"{os.strerror(number)} in {self.path.parent}", []).append(rank)
        return found

    def read(self, name: JsonFile[_Content]) -> _Content:
        """One of the folder's JSON files, or nothing if it is not there."""
        try:
            content = dict(json.loads((self.path / name).read_bytes()))
        except (OSError, ValueError):
            content = {}
        return cast(_Content, content)

    def write(self, name: str, value: Mapping[str, object]) -> None:
        write_json(self.path / name, value)

    def dump_path(self, name: str) -> Path:
        return self.directory / os.path.expanduser(self.settings.dump_prefix + name)  # noqa: PTH111 - never raises.

    def ensure_monitor(self) -> None:
        """Start the monitor unless it runs or the job is over. Does not wait for it."""
        with self._monitor_lock(fcntl.LOCK_EX) as lock, suppress(OSError):
            if lock is not None and (self.path / DESCRIPTION).exists() and not (self.path / OVER).exists():
                self._start_monitor(lock)

    @contextmanager
    def _monitor_lock(self, mode: int) -> Iterator[int | None]:
        """The locked descriptor, or None while a monitor holds the lock."""
        lock = None
        try:
            lock = os.open(self.path / MONITOR_LOCK, os.O_RDONLY)
            fcntl.flock(lock, mode | fcntl.LOCK_NB)
            free = True
        except OSError:
            free = False
        try:
            yield lock if free else None
        finally:
            if lock is not None:
                os.close(lock)

    @property
    def has_terminal(self) -> bool:
        """Whether the monitor prints its messages itself. In a notebook, the kernel shows them."""
        return not self.origin_pid

    def _start_monitor(self, lock: int) -> None:
        environment = {name: value for name, value in os.environ.items() if name not in _FOR_RANKS}
        # The monitor inherits the lock, so no second one starts while it loads. The shell leaves at
        # once, so the monitor is nobody's child: no zombie, and no launcher's teardown reaches it.
        subprocess.run(
            ["/bin/sh", "-c", '"$@" &', "sh", sys.executable, "-c", _START, _PACKAGE_PARENT, str(self.path)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=None if self.has_terminal else subprocess.DEVNULL,
            cwd=self.path.parent,
            env=environment | {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"} | _ONE_ARENA,
            pass_fds=[lock],
            start_new_session=True,
            check=False,
        )

    def remove_pipes(self) -> None:
        """All but those that a later job, with the same setting, now serves."""
        others = (job for job in jobs_in(self.path.parent) if job.id != self.id and job.running)
        for path in map(Path, self.read(PIPES).keys() - {path for job in others for path in job.read(PIPES)}):
            with suppress(OSError):
                if path.is_fifo():
                    path.unlink()

    def remove(self) -> None:
        self.remove_pipes()
        # The description goes first: without it nothing starts a monitor here or lists the job.
        with suppress(OSError):
            (self.path / DESCRIPTION).unlink()
        for _ in range(2):  # The job's other processes may be writing a last file.
            shutil.rmtree(self.path, ignore_errors=True)


def write_json(path: Path, value: Mapping[str, object]) -> None:
    unfinished = path.with_suffix(f".{threading.get_native_id()}")
    try:
        unfinished.write_text(json.dumps(value), encoding="utf-8")
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)


def jobs_in(folder: Path) -> list[JobFolder]:
    jobs = []
    for description in folder.glob(f"*/{DESCRIPTION}"):
        with suppress(FlightError):
            jobs.append(JobFolder(description.parent))
    return sorted((job for job in jobs if not job.runs_elsewhere), key=lambda job: job.created_ns)


def own_jobs() -> list[JobFolder]:
    """The jobs that this process created, joined or is a rank of, while their folders last."""
    return [job for job in list(_own.values()) if job.path.exists()]
