"""Puts back a running job's folder when something deletes it, as a logout can with all of /dev/shm."""

from __future__ import annotations

import fcntl
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from nbflight.job import link, registry
from nbflight.job.folder import (
    DESCRIPTION,
    ENDING,
    INTERACTIVE,
    JOURNAL,
    MONITOR,
    MONITOR_LOCK,
    PIPES,
    SOCKET,
    JobFolder,
)
from nbflight.monitor.local.host import LocalRank
from nbflight.recording.ring import layout

_STORE = "store"  # Where a notebook's ranks meet again after an abort.
# The description comes last: once it is there, clients take the folder for complete.
_COPIED = (_STORE, link.LINK, link.PORT, PIPES, JOURNAL, MONITOR, DESCRIPTION)
_EMPTY = ("member-", INTERACTIVE, ENDING)


class FolderBackup:
    """Keeps the folder's files open, so that they can still be read after they are deleted."""

    def __init__(self, folder: JobFolder) -> None:
        self._path = folder.path
        self._open: dict[str, tuple[int, int]] = {}  # Each file's inode and descriptor.
        self._empty: set[str] = set()
        self._lock: int | None = None

    def missing(self, ranks: Iterable[LocalRank]) -> set[str]:
        """Takes note of new files, and returns the names of those that have been deleted."""
        present: dict[str, int] = {}
        with suppress(OSError), os.scandir(self._path) as entries:
            present = {entry.name: entry.inode() for entry in entries}
        for name in present.keys() & _COPIED:
            self._hold(name, present[name])
        self._empty |= {name for name in present if name.startswith(_EMPTY)}
        rings = [rank.reader.path.name for rank in ranks if not rank.over]
        return {SOCKET, DESCRIPTION, MONITOR_LOCK, *self._open, *self._empty, *rings} - present.keys()

    def _hold(self, name: str, inode: int) -> None:
        former = self._open.get(name)
        if former is None or former[0] != inode:
            with suppress(OSError):
                self._open[name] = inode, os.open(self._path / name, os.O_RDONLY)
                if former:
                    os.close(former[1])

    def restore(self, names: set[str], ranks: Iterable[LocalRank]) -> None:
        """Put back all but the socket."""
        registry.make_private(self._path.parent)
        self._path.mkdir(mode=0o700, exist_ok=True)
        if MONITOR_LOCK in names:
            self._lock_again()
        for name in names & self._empty:
            (self._path / name).touch()
        for rank in ranks:
            if rank.reader.path.name in names:
                _link_to_open_files(rank)
        for name in _COPIED:
            if name in names and name in self._open:
                self._copy(name)

    def _copy(self, name: str) -> None:
        descriptor = self._open[name][1]
        unfinished = self._path / f"{name}.restored"
        unfinished.write_bytes(os.pread(descriptor, os.fstat(descriptor).st_size, 0))
        unfinished.replace(self._path / name)

    def _lock_again(self) -> None:
        """The lock says that a monitor runs."""
        (self._path / MONITOR_LOCK).mkdir(exist_ok=True)
        if self._lock is not None:
            os.close(self._lock)
        self._lock = os.open(self._path / MONITOR_LOCK, os.O_RDONLY)
        fcntl.flock(self._lock, fcntl.LOCK_EX)


def _link_to_open_files(rank: LocalRank) -> None:
    """A deleted file cannot get its name back, but /proc leads to it while the rank has it open."""
    paths = [rank.reader.path, rank.reader.path.with_suffix(layout.GIL_SUFFIX)]
    wanted = {f"{path.parent.resolve() / path.name} (deleted)": path for path in paths}
    with suppress(OSError):
        for descriptor in list(Path(f"/proc/{rank.liveness.pid}/fd").iterdir()):
            with suppress(OSError):
                if path := wanted.pop(str(descriptor.readlink()), None):
                    path.symlink_to(descriptor)
