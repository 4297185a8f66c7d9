"""Takes the snapshot of a rank whose streams are stuck: all that fits, with models and optimizers first."""

from __future__ import annotations

import os
import threading
import time

import torch

from nbflight.rank.abort import host_memory
from nbflight.rank.pytorch.private import models
from nbflight.rank.pytorch.recovery.inventory import Inventory
from nbflight.rank.pytorch.recovery.optimizer_steps import OptimizerSteps
from nbflight.rank.pytorch.recovery.snapshot import Snapshot
from nbflight.rank.pytorch.recovery.training import Training
from nbflight.rank.session import Session
from nbflight.rank.status import THREAD_PREFIX
from nbflight.recording.ring import layout

_STEP_S = 0.05  # For an optimizer's step that began during the copy to end, and so be seen.
_LONGEST_STILLNESS_S = 2.0
_BASE_WAIT_S = 20
_SLOWEST_BYTES_PER_S = 100e6
_SHARE_OF_FREE_MEMORY = 0.9
_OTHER_BYTES_PER_S_OF_WAIT = 100e6  # Other tensors must leave most of the rescue's time to the models.


class Rescue(threading.Thread):
    """It is a thread because it can block in the driver, and the abort must not."""

    def __init__(self, session: Session, steps: OptimizerSteps, training: Training) -> None:
        super().__init__(name=f"{THREAD_PREFIX}rescue", daemon=True)
        self._session = session
        self._steps = steps
        self._training = training
        self._snapshot: Snapshot | None = None
        self._failure = "the GPU did not hand it over in time"
        self._deadline = time.monotonic() + 2 * _BASE_WAIT_S  # Of the current attempt.
        self._is_late = False

    def outcome(self) -> tuple[Snapshot | None, str]:
        """The snapshot, or why there is none."""
        limit = time.monotonic() + self._session.settings.rescue_wait * 0.9
        while self.is_alive() and time.monotonic() < min(self._deadline, limit):
            self.join(0.05)
        self._is_late = True
        failure = self._failure
        if failure and self._snapshot is not None:
            self._snapshot.give_up()
        return None if failure else self._snapshot, failure

    def run(self) -> None:
        try:
            inventory = Inventory(self._session)
            state = list(filter(_is_on_gpu, inventory.state()))
            others = [*filter(_is_on_gpu, (each for each, _ in inventory.reach.tensors())), *inventory.pinned]
            room = int(host_memory.free_bytes() * _SHARE_OF_FREE_MEMORY / ranks_on_host(self._session))
            most_others = int(self._session.settings.rescue_wait * _OTHER_BYTES_PER_S_OF_WAIT)
            snapshot = self._snapshot = Snapshot(state, others, room, most_others)
            # A GPU that moves is working off its queue, to which nothing is added, so it will stop.
            still_s = _STEP_S
            while not self._attempt(snapshot, still_s):
                self._failure = "the GPU kept changing it"
                still_s = min(2 * still_s, _LONGEST_STILLNESS_S)
                if self._is_late:
                    return
            self._failure = ""
        except Exception as error:
            self._failure = str(error) or type(error).__name__

    def _attempt(self, snapshot: Snapshot, still_s: float) -> bool:
        """Takes the copy. Returns True if it is consistent, because the streams stood still meanwhile."""
        self._deadline = time.monotonic() + _BASE_WAIT_S + snapshot.size / _SLOWEST_BYTES_PER_S
        self._steps.drop_done()
        self._training.marks.probe()
        finished = self._session.recorder.finished
        snapshot.take()
        time.sleep(still_s)
        self._session.tracker.poll()
        return finished == self._session.recorder.finished and not self._steps.drop_done()


def _is_on_gpu(tensor: torch.Tensor) -> bool:
    return models.storage_of(tensor).device.type == "cuda"


def ranks_on_host(session: Session) -> int:
    """Counts the rings in the job's folder. LOCAL_WORLD_SIZE covers containers with a folder each."""
    ranks = {path.name.split("-")[1] for path in session.folder.path.glob(f"rank-*{layout.SUFFIX}")}
    return max(len(ranks), int(os.environ.get("LOCAL_WORLD_SIZE", "1")))
