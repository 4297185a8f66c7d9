"""The ranks' named pipes, a write to which asks for a dump. They work for a stuck rank too."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress

from nbflight.job.folder import PIPES, JobFolder


class Pipes:
    def __init__(self, folder: JobFolder, warn: Callable[[str], None]) -> None:
        self._folder = folder
        self._warn = warn
        self._open: dict[str, tuple[int, int]] = {}  # Each path's rank and descriptor.

    def serve(self, rank: int, name: str) -> None:
        path = self._folder.directory / name
        if not name or str(path) in self._open:
            return
        try:
            if not path.is_fifo():
                path.parent.mkdir(parents=True, exist_ok=True)
                os.mkfifo(path, 0o600)
            # Open for writing too, so that it never reads as closed between two writers.
            self._open[str(path)] = rank, os.open(path, os.O_RDWR | os.O_NONBLOCK)
            self._folder.write(PIPES, self._folder.read(PIPES) | {str(path): rank})
        except OSError as error:
            self._warn(f"[rank {rank}] cannot make the pipe {path}: {error.strerror}")

    def written(self) -> list[int]:
        ranks = []
        for rank, descriptor in self._open.values():
            with suppress(BlockingIOError):
                os.read(descriptor, 1 << 16)
                ranks.append(rank)
        return ranks
