"""What optional tools add: native stacks from py-spy, and GPU use from nvidia-ml-py.

Either can hang on a sick process or GPU, so both run beside the poll and never in it.
"""

from __future__ import annotations

import json
import subprocess
import threading
import time
from contextlib import suppress
from typing import NamedTuple

from nbflight.job.py_spy import find_py_spy
from nbflight.protocol.messages import StackRows

_GPU_INTERVAL_S = 2.0


class NativeStack(NamedTuple):
    rank: int
    frames: StackRows
    problem: str  # Why there are no frames.


class NativeStacks:
    def __init__(self) -> None:
        self.request = 0
        self._running: dict[int, subprocess.Popen[bytes]] = {}
        self._answered = 0
        self._rows: list[NativeStack] = []

    def is_sampling(self, rank: int) -> bool:
        """py-spy suspends the process that it reads."""
        return rank in self._running

    def start(self, request: int, pids: dict[int, int], seconds: float) -> None:
        if self._answered == self.request:
            self.request = request
            # Leave time for the answer to travel before the dump's deadline.
            arguments = pids, time.monotonic() + 0.85 * seconds
            threading.Thread(target=self._sample, args=arguments, daemon=True).start()

    def take(self) -> tuple[int, list[NativeStack]]:
        if self._answered != self.request:
            return self._answered, []
        rows, self._rows = self._rows, []
        return self._answered, rows

    def _sample(self, pids: dict[int, int], deadline: float) -> None:
        try:
            program = find_py_spy()
            for rank, pid in pids.items() if program else ():
                command = [str(program), "dump", "--native", "--json", "--pid", str(pid)]
                self._running[rank] = subprocess.Popen(
                    command, stdout=subprocess.PIPE, stderr=subprocess.PIPE
                )
            self._rows = [
                NativeStack(rank, *_result(spy, pids[rank], deadline)) for rank, spy in self._running.items()
            ]
        finally:
            self._running = {}
            self._answered = self.request

    def stop(self) -> None:
        for spy in list(self._running.values()):
            spy.kill()


def _result(spy: subprocess.Popen[bytes], pid: int, deadline: float) -> tuple[StackRows, str]:
    """The main thread's frames, or why there are none."""
    try:
        output, errors = spy.communicate(timeout=max(deadline - time.monotonic(), 0.01))
    except subprocess.TimeoutExpired:
        spy.kill()
        spy.communicate()
        return [], "py-spy did not finish before the dump's deadline"
    with suppress(ValueError, LookupError):
        frames = {thread["os_thread_id"]: thread["frames"] for thread in json.loads(output)}[pid]
        return [(frame["filename"], frame["line"], frame["name"], "") for frame in frames], ""
    complaint = errors.decode(errors="replace").strip().partition("\n")[0]
    return [], f"py-spy says: {complaint or 'nothing'}"


class GpuUse:
    def __init__(self) -> None:
        self._readings: dict[str, tuple[int, int] | None] = {}

    def of(self, uuid: str) -> tuple[int, int] | None:
        """The latest percentage of use and total memory, if they can be had."""
        if uuid and uuid not in self._readings:
            self._readings[uuid] = None
            threading.Thread(target=self._follow, args=(uuid,), daemon=True).start()
        return self._readings.get(uuid)

    def _follow(self, uuid: str) -> None:
        try:
            import pynvml
        except ImportError:
            return
        with suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            gpu = pynvml.nvmlDeviceGetHandleByUUID(
                uuid if uuid.startswith(("GPU-", "MIG-")) else f"GPU-{uuid}"
            )
            total = int(pynvml.nvmlDeviceGetMemoryInfo(gpu).total)
            while True:
                self._readings[uuid] = int(pynvml.nvmlDeviceGetUtilizationRates(gpu).gpu), total
                time.sleep(_GPU_INTERVAL_S)
        self._readings[uuid] = None
