"""The limits that a container or a scheduler has put on this process."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath


def folders(controller: str, root: Path = Path("/")) -> Iterator[tuple[int, Path]]:
    """The version and the folder of this process's cgroup, and of each above that. Some may not exist."""
    lines = []
    with suppress(OSError):
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    for _, controllers, path in (line.split(":", 2) for line in lines):
        if not controllers or controller in controllers.split(","):
            own = PurePosixPath(path.lstrip("/"))
            # In a container the top folder can be the container's own cgroup, and the others missing.
            for group in (own, *own.parents):
                yield 1 if controllers else 2, root / "sys/fs/cgroup" / (controllers and controller) / group


def usable_cpus(root: Path = Path("/")) -> int:
    """Slurm limits them by a cpuset, and Docker and Kubernetes by a quota."""
    counts = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    for version, folder in folders("cpu", root):
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if version == 1 else ("cpu.max",)
        with suppress(OSError, ValueError):  # ValueError: its quota is "max".
            quota, period = map(int, " ".join((folder / name).read_text() for name in files).split())
            counts += [math.ceil(quota / period)] * (quota > 0)
    return min(counts)
