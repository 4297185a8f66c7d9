"""A job whose ranks are kernels of this notebook."""

from __future__ import annotations

import os
import time
from contextlib import suppress
from pathlib import Path

import zmq

from nbflight.errors import FlightError
from nbflight.job import cgroups, kinds
from nbflight.job.client import Client
from nbflight.job.registry import create_job
from nbflight.job.settings import Settings
from nbflight.notebook.abort.outcome import LostRank
from nbflight.notebook.cells import Cell
from nbflight.notebook.kernels.devices import Placement
from nbflight.notebook.kernels.kernel import Kernel, Request
from nbflight.notebook.output.printer import FindingPrinter
from nbflight.protocol import requests
from nbflight.rank.environment import rank_environment

_UNREAD_MESSAGES = 100_000  # ZeroMQ drops output beyond this, and by default beyond 1,000.


class NotebookJob:
    def __init__(self, placement: Placement, settings: Settings, timeout: float | None) -> None:
        name = Path(os.environ.get("JPY_SESSION_NAME") or "notebook").name
        self.folder = create_job(name, kinds.NOTEBOOK, settings, placement.count)
        self.client = Client(self.folder)
        self.printer = FindingPrinter()
        self.placement = placement
        self.everyone = list(range(placement.count))
        self.kernels: dict[int, Kernel] = {}
        self.epoch = 0  # Of the latest abort that has been dealt with.
        self.lost: dict[int, LostRank] = {}  # The ranks that keep the groups from being rebuilt.
        self.reported_to: str | None = None  # The page that an abort's report has just gone to.
        self.background: tuple[list[int], Cell] | None = (
            None  # A cell that nobody has waited for, and its ranks.
        )
        self.failed_ranks: list[int] = []  # Those on which the last cell that failed had raised.
        self.ended = False  # By the policy "end".
        self._timeout = timeout
        self._pid = os.getpid()
        self._context = zmq.Context()
        self._context.setsockopt(zmq.RCVHWM, _UNREAD_MESSAGES)

    @property
    def running(self) -> bool:
        """Ranks that live count even without their folder, since starting anew would kill them."""
        lives = any(kernel.returncode is None for kernel in self.kernels.values())
        return not self.ended and (lives or self.folder.running)

    def check_running(self) -> None:
        if not self.running:
            raise FlightError("the ranks have ended; start new ones with `%flight start`")
        if not (self.folder.running or self.folder.wait_until_restored()):
            raise FlightError(
                f"the ranks live, but {self.folder.path} was deleted and their monitor has not put it back"
            )

    def launch(self, rank: int) -> Request[None]:
        """Start the rank's kernel, or its next one, and ask it to join."""
        placement = self.placement
        variables = rank_environment(placement.backend, rank, placement.shared) | placement.environment()
        threads = max(cgroups.usable_cpus() // placement.count, 1)
        environment = {"OMP_NUM_THREADS": str(threads), **os.environ, **variables}
        self.kernels[rank] = Kernel(rank, self.folder.path, environment, self._context)
        join = requests.Join(
            job_path=str(self.folder.path),
            rank=rank,
            world_size=placement.count,
            backend=placement.backend,
            gpu=placement.gpu(rank),
            epoch=self.epoch,
            timeout=self._timeout,
        )
        return self.kernels[rank].call(requests.JOIN, join)

    @property
    def why_gpu_is_unusable(self) -> str:
        """What a rank that could not join has said of that."""
        replies = (kernel.request.reply for kernel in self.kernels.values())
        return next((it["message"] for it in replies if it and it.get("gpu_is_unusable")), "")

    def end(self, rank: int) -> None:
        kernel = self.kernels[rank]
        kernel.close()
        self.report_death(kernel)

    def report_death(self, kernel: Kernel) -> None:
        if kernel.returncode is not None and not kernel.reaped:
            kernel.reap()
            with suppress(FlightError):
                self.client.rank_ended(kernel.rank, kernel.returncode)

    def stop(self, patience_s: float) -> None:
        """Let idle ranks leave in order, so that their files are flushed, and kill the others."""
        if os.getpid() != self._pid:  # A fork of the notebook kernel is exiting.
            return
        leaving = [kernel for kernel in self.kernels.values() if kernel.free]
        try:
            for kernel in leaving:
                kernel.ask_to_exit()
            deadline = time.monotonic() + patience_s
            while any(kernel.returncode is None for kernel in leaving) and time.monotonic() < deadline:
                time.sleep(0.02)
            self.client.stop()
        finally:
            for kernel in self.kernels.values():
                kernel.close()
            self._context.destroy(linger=0)
