"""The processes that run parser.py."""

from __future__ import annotations

import marshal
import subprocess
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from nbflight.formats.pytorch import parser
from nbflight.formats.pytorch.parser import HEADER_BYTES
from nbflight.job import cgroups

Answer = tuple[str, Any]
_MAX_WORKERS = 4


class Workers:
    """Each thread feeds one process. Only a few files wait in memory at a time."""

    def __init__(self) -> None:
        count = min(cgroups.usable_cpus(), _MAX_WORKERS)
        self._threads = ThreadPoolExecutor(count)
        self._room = threading.Semaphore(2 * count)
        self._processes: dict[int, subprocess.Popen[bytes]] = {}

    def parse(self, data: bytes) -> Future[Answer]:
        self._room.acquire()
        future = self._threads.submit(self._ask, data)
        future.add_done_callback(lambda _: self._room.release())
        return future

    def _ask(self, data: bytes) -> Answer:
        thread = threading.get_ident()
        if thread not in self._processes:
            command = [sys.executable, "-I", "-S", parser.__file__]
            self._processes[thread] = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
            )
        process = self._processes[thread]
        assert process.stdin
        assert process.stdout
        try:
            process.stdin.writelines([len(data).to_bytes(HEADER_BYTES, "little"), data])
            process.stdin.flush()
            answer: Answer = marshal.loads(
                process.stdout.read(int.from_bytes(process.stdout.read(HEADER_BYTES), "little"))
            )
        except (BrokenPipeError, EOFError):
            _end(self._processes.pop(thread))
            return "refused", "needs more time, memory or nesting than the limits allow for its size"
        return answer

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        for process in self._processes.values():
            _end(process)


def _end(process: subprocess.Popen[bytes]) -> None:
    with suppress(BrokenPipeError), process:
        process.kill()
