"""A copy in host memory of the state on a GPU whose streams are stuck."""

from __future__ import annotations

import os
import threading
import time
from contextlib import closing, suppress
from functools import cache
from typing import Any

import numpy as np
import psutil
import torch

from nbflight.rank import cuda_driver
from nbflight.rank.cuda_driver import CudaError, Gpu
from nbflight.rank.outside_copy import OutsideCopy
from nbflight.rank.pytorch.inventory import Inventory
from nbflight.rank.pytorch.optimizer_steps import OptimizerSteps
from nbflight.rank.session import Session
from nbflight.rank.status import THREAD_PREFIX

_PATIENCE_S = 0.4
_STEP_S = 0.05  # For an optimizer's step that began during the copy to end, and so be seen.
_LONGEST_STILLNESS_S = 2.0
_BASE_WAIT_S = 20
_SLOWEST_BYTES_PER_S = 100e6
_NO_ROOM = "that needs about 0.6 GB of free GPU memory, outside PyTorch's cache"


class Snapshot:
    def __init__(self, tensors: list[torch.Tensor], sharers: int) -> None:
        """``sharers``: how many ranks on this host may be doing the same."""
        storages = (tensor.untyped_storage() for tensor in tensors if tensor.is_cuda)
        self._storages = {storage.data_ptr(): storage for storage in storages if storage.nbytes()}
        self._reader: OutsideCopy | None = None
        self.size = sum(storage.nbytes() for storage in self._storages.values())
        if self.size * sharers > psutil.virtual_memory().available * 0.9:
            raise MemoryError(f"{self.size / 2**30:.1f} GiB a rank do not fit in the host's free memory")
        self._copies = {
            address: np.empty(each.nbytes(), np.uint8) for address, each in self._storages.items()
        }

    def take(self) -> None:
        if _driver_answers({gpu for gpu, _, _ in self._pieces()}):
            self._copy(to_host=True)
        else:
            self._take_through_reader()

    def put_back(self) -> None:
        """The device must be idle."""
        self._copy(to_host=False)

    def give_up(self) -> None:
        if self._reader is not None:
            self._reader.kill()

    def _pieces(self) -> list[tuple[Gpu, int, Any]]:
        # FSDP frees its gathered parameters in place, and gathers them again before their next use.
        return [
            (cuda_driver.gpu(storage.device.index), address, self._copies[address])
            for address, storage in self._storages.items()
            if storage.data_ptr() == address and storage.nbytes() == self._copies[address].size
        ]

    def _copy(self, to_host: bool) -> None:
        free_stream = cache(Gpu.free_stream)
        for gpu, address, copy in self._pieces():
            destination, source = (copy.ctypes.data, address) if to_host else (address, copy.ctypes.data)
            with gpu.current():
                gpu.copy(destination, source, copy.size, free_stream(gpu))

    def _take_through_reader(self) -> None:
        try:
            with closing(OutsideCopy()) as self._reader:
                for gpu, address, copy in self._pieces():
                    self._reader.copy(gpu, address, copy.data)
        except (CudaError, OSError) as error:
            cause = _NO_ROOM if "OUT_OF_MEMORY" in str(error) else error
            raise RuntimeError(f"CUDA is blocked, and reading from outside failed: {cause}") from None


class Rescue(threading.Thread):
    """Takes the snapshot. It is a thread because it can block in the driver, and the abort must not."""

    def __init__(self, session: Session, steps: OptimizerSteps) -> None:
        super().__init__(name=f"{THREAD_PREFIX}rescue", daemon=True)
        self._session, self._steps = session, steps
        self._snapshot: Snapshot | None = None
        self._failure = "the GPU did not hand it over in time"
        self._deadline = time.monotonic() + _BASE_WAIT_S  # Of the current attempt.
        self._is_late = False

    def outcome(self) -> tuple[Snapshot | None, str]:
        """The snapshot, or why there is none."""
        limit = time.monotonic() + self._session.settings.rescue_wait * 0.9
        while self.is_alive() and time.monotonic() < min(self._deadline, limit):
            self.join(0.05)
        self._is_late, failure = True, self._failure
        if failure and self._snapshot is not None:
            self._snapshot.give_up()
        return None if failure else self._snapshot, failure

    def run(self) -> None:
        try:
            sharers = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
            snapshot = self._snapshot = Snapshot(Inventory(self._session.namespace).state(), sharers)
            # A GPU that moves is working off its queue, to which nothing is added, so it will stop.
            still_s = _STEP_S
            while not self._attempt(snapshot, still_s):
                self._failure, still_s = "the GPU kept changing it", min(2 * still_s, _LONGEST_STILLNESS_S)
                if self._is_late:
                    return
            self._failure = ""
        except Exception as error:
            self._failure = str(error) or type(error).__name__

    def _attempt(self, snapshot: Snapshot, still_s: float) -> bool:
        """The copy is of one moment only if the streams stood still all the while."""
        self._deadline = time.monotonic() + _BASE_WAIT_S + snapshot.size / _SLOWEST_BYTES_PER_S
        self._steps.drop_done()
        finished = self._session.recorder.finished
        snapshot.take()
        time.sleep(still_s)
        self._session.tracker.poll()
        return finished == self._session.recorder.finished and not self._steps.drop_done()


def _driver_answers(gpus: set[Gpu]) -> bool:
    answered = threading.Event()

    def ask() -> None:
        with suppress(CudaError):
            for gpu in gpus:
                with gpu.current():
                    gpu.free_stream()
            answered.set()

    # If it blocks, it ends when the abort frees the driver.
    threading.Thread(target=ask, name=f"{THREAD_PREFIX}probe", daemon=True).start()
    return answered.wait(_PATIENCE_S)
