"""The user's own dump writer. It runs in the user's process, after the monitor has written the file."""

from __future__ import annotations

import atexit
import logging
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from nbflight.errors import FlightError
from nbflight.job import processes
from nbflight.job.folder import JOURNAL, JobFolder, JsonFile, own_jobs

if TYPE_CHECKING:
    from nbflight.job.messages import DumpRecord

_INTERVAL_S = 0.1
_registered: dict[int, _Delivery] = {}  # By pid: a fork has none of its parent's threads.


def register_dump_writer(writer: Callable[[str], object]) -> None:
    """Call ``writer(path)`` in this process, from a side thread, after each dump of its jobs.

    The file is complete by then and stays where it is, whatever the writer does. A process can register once.
    """
    if not callable(writer):
        raise FlightError("register_dump_writer takes a function, which gets the path of each dump")
    delivery = _Delivery(writer)
    if _registered.setdefault(os.getpid(), delivery) is not delivery:
        raise FlightError("a dump writer is registered already, and a process can have only one")
    delivery.deliver()
    atexit.register(deliver_now)
    threading.Thread(target=delivery.run, name="nbflight-dump-writer", daemon=True).start()


def deliver_now() -> None:
    if delivery := _registered.get(os.getpid()):
        delivery.deliver()


class _Delivery:
    def __init__(self, writer: Callable[[str], object]) -> None:
        self._writer = writer
        self._lock = threading.RLock()
        self._done = {job.id: max((dump["n"] for dump in _dumps(job)), default=0) for job in own_jobs()}
        self._seen: dict[str, int] = {}
        self._receipt = "writer-{}-{}.json".format(*processes.identity(os.getpid()))

    def run(self) -> None:
        while True:
            time.sleep(_INTERVAL_S)
            self.deliver()

    def deliver(self) -> None:
        with self._lock:
            for job in own_jobs():
                with suppress(OSError):
                    self._deliver_from(job)

    def _deliver_from(self, job: JobFolder) -> None:
        changed_ns = job.path.stat().st_mtime_ns
        # File times are coarse, so a recent one may hide a second change.
        if self._seen.get(job.id) == changed_ns and time.time_ns() - changed_ns > 1e9:
            return
        new = [dump for dump in _dumps(job) if dump["n"] > self._done.get(job.id, 0)]
        for dump in new:
            self._done[job.id] = dump["n"]
            try:
                self._writer(dump["path"])
            except Exception:
                logging.getLogger("nbflight").exception(
                    "The dump writer failed. The dump is at %s", dump["path"]
                )
        if new or job.id not in self._seen:
            job.write(self._receipt, {"n": self._done.get(job.id, 0)})
        self._seen[job.id] = changed_ns


def _dumps(job: JobFolder) -> list[DumpRecord]:
    return job.read(JOURNAL).get("dumps", [])


def wait_for(job: JobFolder, number: int, seconds: float) -> None:
    """In the monitor: let living processes hand that dump to their writers before they are ended."""

    def is_behind(name: str) -> bool:
        pid, started = map(int, name.removesuffix(".json").split("-")[1:])
        return job.read(JsonFile[dict[str, int]](name)).get("n", number) < number and processes.is_alive(
            pid, started
        )

    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline and any(
        is_behind(file.name) for file in job.path.glob("writer-*.json")
    ):
        time.sleep(0.02)
