"""Finds this user's ranks on this host, and sorts them into jobs. It reads only /proc."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from nbflight.errors import FlightError
from nbflight.job import registry
from nbflight.job.folder import JobFolder

# In the order in which they are trusted. srun may have started a launcher, which then sets RANK.
_RANKS = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "LOCAL_RANK", "SLURM_PROCID")
_WORLD_SIZES = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_NTASKS")
_JOB_KEYS = (("MASTER_ADDR", "MASTER_PORT"), ("PMIX_NAMESPACE",), ("SLURM_JOB_ID", "SLURM_STEP_ID"))
_GROUP_THREADS = ("pt_nccl", "pt_gloo", "gloo_tcp", "NCCL")
_HELPERS = ("pt_elastic", "pt_data_worker")


@dataclass(frozen=True)
class Process:
    pid: int
    parent: int
    script: str
    directory: Path
    started: float
    environment: Mapping[str, str]  # As it was when the process began.
    given: frozenset[str]  # Its arguments and the values in its environment.
    has_group: bool
    uses_gpu: bool
    is_recorded: bool

    @property
    def rank(self) -> int | None:
        return self._number(_RANKS)

    @property
    def world_size(self) -> int | None:
        return self._number(_WORLD_SIZES)

    @property
    def has_whole_job_here(self) -> bool:
        return self._number(("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE")) == (self.world_size or 0)

    def _number(self, names: tuple[str, ...]) -> int | None:
        values = (self.environment.get(name, "") for name in names)
        return next((int(value) for value in values if value.isdecimal() and len(value) < 7), None)

    @property
    def job_key(self) -> str:
        """The same on all hosts of a job. Empty if the launcher has set no variable for it."""
        known = (names for names in _JOB_KEYS if all(name in self.environment for name in names))
        return " ".join(self.environment[name] for name in next(known, ()))


def find_jobs() -> list[list[Process]]:
    """The jobs that have made a group on this host."""
    candidates = {}
    for each in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if each.uids().real == os.getuid() and (process := _as_candidate(each)):
                candidates[each.pid] = process
    jobs = defaultdict(list)
    launchers = {
        child.parent: child for child in candidates.values() if child.has_group or child.rank is not None
    }
    for process in candidates.values():
        parent = candidates.get(process.parent)
        is_helper = parent and parent.has_group and not process.has_group
        if process.has_group or not (is_helper or process.pid in launchers):
            # Lightning's rank 0 starts the others, and only they begin with the job's variables.
            child = launchers.get(process.pid)
            key = process.job_key or (child.job_key if child and child.has_group else "")
            jobs[key or f"parent {process.parent}"].append(process)
    return [
        ranks for ranks in jobs.values() if any(process.has_group for process in ranks) or ranks[0].job_key
    ]


def unrecorded_jobs() -> list[list[Process]]:
    return [ranks for ranks in find_jobs() if not any(process.is_recorded for process in ranks)]


def offer() -> str:
    """A sentence that points to the scan, or nothing if it would find no job."""
    count = sum(map(len, unrecorded_jobs()))
    running = "1 rank is" if count == 1 else f"{count} ranks are"
    return f"{running} running here unrecorded. `nbflight scan` says where they are stuck." if count else ""


def named(pids: Collection[int]) -> list[Process]:
    """These processes. One that is no rank itself, such as torchrun, stands for the ranks under it."""
    ranks = {process.pid: process for job in find_jobs() for process in job}
    found: dict[int, Process] = {}
    for pid in pids:
        try:
            process = psutil.Process(pid)
            below = [ranks[child.pid] for child in process.children(recursive=True) if child.pid in ranks]
            found |= {it.pid: it for it in ([ranks[pid]] if pid in ranks else below or [_describe(process)])}
        except (psutil.AccessDenied, PermissionError):
            raise FlightError(f"process {pid} belongs to another user: run the scan as that user") from None
        except (psutil.Error, OSError, ValueError, OverflowError):
            raise FlightError(f"there is no process {pid}") from None
    return list(found.values())


def _as_candidate(process: psutil.Process) -> Process | None:
    if process.pid == os.getpid() or "python" not in process.exe() or process.name() in _HELPERS:
        return None
    if b"libtorch" not in Path(f"/proc/{process.pid}/maps").read_bytes():
        return None
    described = _describe(process)
    is_spawned = "--multiprocessing-fork" in process.cmdline()
    return described if described.has_group or described.rank is not None or is_spawned else None


def _describe(process: psutil.Process) -> Process:
    folder = Path(f"/proc/{process.pid}")
    maps = (folder / "maps").read_bytes()
    threads = []
    for file in folder.glob("task/*/comm"):
        with suppress(OSError):
            threads.append(file.read_text(errors="replace"))
    words = [*process.cmdline(), *(parent.cmdline() if (parent := process.parent()) else ())]
    return Process(
        pid=process.pid,
        parent=process.ppid(),
        script=Path(next((word for word in words if word.endswith(".py")), "python")).name,
        directory=Path(process.cwd()),
        started=process.create_time(),
        environment=process.environ(),
        given=frozenset([*process.environ().values(), *(word.split("=", 1)[-1] for word in words)]),
        has_group=any(name.startswith(_GROUP_THREADS) for name in threads),
        uses_gpu=b"/dev/nvidia" in maps or b"/dev/kfd" in maps,
        is_recorded=b".ring" in maps,
    )


def find_job_or_offer(wanted: str | None) -> JobFolder:
    """As ``registry.find_job``. If there is no job, the error points to ranks that could be scanned."""
    if not wanted and not registry.list_jobs() and (text := offer()):
        raise FlightError(f"no recorded job is running on this host. {text}")
    return registry.find_job(wanted)
