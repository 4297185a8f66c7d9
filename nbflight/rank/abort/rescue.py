"""Copies GPU memory to the host while a rank's streams are stuck, within the room and the time for it."""

from __future__ import annotations

import os
import threading
import time
from abc import ABC, abstractmethod
from itertools import accumulate
from typing import TYPE_CHECKING, TypeVar

from nbflight.rank.abort import host_memory
from nbflight.rank.cuda.device_copy import DeviceCopy
from nbflight.rank.status import THREAD_PREFIX
from nbflight.recording.ring import layout

if TYPE_CHECKING:
    from nbflight.rank.session import Session

_Key = TypeVar("_Key")
_STEP_S = 0.05  # For an optimizer's step that began during the copy to end, and so be seen.
_LONGEST_STILLNESS_S = 2.0
_BASE_WAIT_S = 20
_SLOWEST_BYTES_PER_S = 100e6
_SHARE_OF_FREE_MEMORY = 0.9
_OTHER_BYTES_PER_S_OF_WAIT = 100e6  # Other tensors must leave most of the rescue's time to the models.


class Rescue(ABC):
    """A subclass says what to copy. That runs in a thread, since it can block in the driver."""

    def __init__(self, session: Session) -> None:
        self.size = 0  # Of what was chosen.
        self._session = session
        self._copy = DeviceCopy()
        self._failure = "the GPU did not hand it over in time"
        self._deadline = time.monotonic() + 2 * _BASE_WAIT_S  # Of the current attempt.
        self._is_late = False

    @abstractmethod
    def _choose(self) -> None:
        """Find what there is to copy, and keep what ``_fitting`` returns of it."""

    @abstractmethod
    def _take(self) -> None:
        """It is called again if the GPU made progress meanwhile."""

    def _has_stepped(self) -> bool:
        """Whether the GPU has made progress since ``_take`` began, other than by ending an operation."""
        return False

    def run(self) -> str:
        """Returns why there is no copy, or ""."""
        limit = time.monotonic() + self._session.settings.rescue_wait * 0.9
        thread = threading.Thread(target=self._copy_until_still, name=f"{THREAD_PREFIX}rescue", daemon=True)
        thread.start()
        while thread.is_alive() and time.monotonic() < min(self._deadline, limit):
            thread.join(0.05)
        self._is_late = True
        if failure := self._failure:
            self._copy.give_up()
        return failure

    def _fitting(self, needed: dict[_Key, int], others: dict[_Key, int]) -> list[_Key]:
        """Takes sizes. Returns all that is needed, and the smallest of the others that fit beside it."""
        room = host_memory.free_bytes() * _SHARE_OF_FREE_MEMORY / ranks_on_host(self._session)
        size = sum(needed.values())
        if size > room:
            raise MemoryError(f"its {size / 2**30:.1f} GiB do not fit in this rank's share of free memory")
        left = min(room - size, self._session.settings.rescue_wait * _OTHER_BYTES_PER_S_OF_WAIT)
        ordered = sorted((key for key in others if key not in needed), key=others.__getitem__)
        totals = [total for total in accumulate(others[key] for key in ordered) if total <= left]
        self.size = size + max(totals, default=0)
        return [*needed, *ordered[: len(totals)]]

    def _copy_until_still(self) -> None:
        try:
            self._choose()
            # A GPU that moves is working off its queue, to which nothing is added, so it will stop.
            still_s = _STEP_S
            while not self._attempt(still_s):
                self._failure = "the GPU kept changing it"
                still_s = min(2 * still_s, _LONGEST_STILLNESS_S)
                if self._is_late:
                    return
            self._failure = ""
        except Exception as error:
            self._failure = str(error) or type(error).__name__

    def _attempt(self, still_s: float) -> bool:
        """Takes the copy. Returns True if it is consistent, because the streams stood still meanwhile."""
        self._deadline = time.monotonic() + _BASE_WAIT_S + self.size / _SLOWEST_BYTES_PER_S
        finished = self._session.recorder.finished
        self._take()
        time.sleep(still_s)
        self._session.tracker.poll()
        return finished == self._session.recorder.finished and not self._has_stepped()


def ranks_on_host(session: Session) -> int:
    """Counts the rings in the job's folder. LOCAL_WORLD_SIZE covers containers with a folder each."""
    ranks = {path.name.split("-")[1] for path in session.folder.path.glob(f"rank-*{layout.SUFFIX}")}
    return max(len(ranks), int(os.environ.get("LOCAL_WORLD_SIZE", "1")))
