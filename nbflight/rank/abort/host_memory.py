"""How much more memory this process can take before the kernel kills something."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from nbflight.job import cgroups


class _Files(NamedTuple):
    limit: str
    usage: str
    reclaimable: str  # A key in memory.stat.


_VERSION_1 = _Files("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")
_VERSION_2 = _Files("memory.max", "memory.current", "inactive_file")


def free_bytes(root: Path = Path("/")) -> int:
    """The least that is free on the host, in this process's cgroup, and in each cgroup above that."""
    return max(min([psutil.virtual_memory().available, *_free_in_cgroups(root)]), 0)


def _free_in_cgroups(root: Path) -> Iterator[int]:
    for version, folder in cgroups.folders("memory", root):
        with suppress(OSError, ValueError):  # ValueError: its limit is "max".
            yield _free_in(folder, _VERSION_1 if version == 1 else _VERSION_2)


def _free_in(folder: Path, files: _Files) -> int:
    free = int((folder / files.limit).read_text()) - int((folder / files.usage).read_text())
    with suppress(OSError):
        statistics = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
        free += int(statistics.get(files.reclaimable, 0))
    return free
