"""How much more memory this process can take before the kernel kills something."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import psutil


class _Files(NamedTuple):
    folder: str
    limit: str
    usage: str
    reclaimable: str  # A key in memory.stat.


_VERSION_1 = _Files("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")
_VERSION_2 = _Files("", "memory.max", "memory.current", "inactive_file")


def free_bytes(root: Path = Path("/")) -> int:
    """The least that is free on the host, in this process's cgroup, and in each cgroup above that."""
    return max(min([psutil.virtual_memory().available, *_free_in_cgroups(root)]), 0)


def _free_in_cgroups(root: Path) -> Iterator[int]:
    lines = []
    with suppress(OSError):
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    for _, controllers, path in (line.split(":", 2) for line in lines):
        if controllers and "memory" not in controllers.split(","):
            continue
        files = _VERSION_1 if controllers else _VERSION_2
        own = PurePosixPath(path.lstrip("/"))
        # In a container the top folder can be the container's own cgroup, and the others missing.
        for group in (own, *own.parents):
            with suppress(OSError, ValueError):  # ValueError: its limit is "max".
                yield _free_in(root / "sys/fs/cgroup" / files.folder / group, files)


def _free_in(folder: Path, files: _Files) -> int:
    free = int((folder / files.limit).read_text()) - int((folder / files.usage).read_text())
    with suppress(OSError):
        statistics = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
        free += int(statistics.get(files.reclaimable, 0))
    return free
