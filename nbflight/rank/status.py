"""What a rank says of itself, in its ring's status slot."""

from __future__ import annotations

import threading
import traceback
from itertools import islice
from time import time_ns
from types import FrameType

from nbflight.protocol.abort import AbortProgress
from nbflight.protocol.messages import ChangeEntry, ProgressRow, RankStatus, StackRows, blank_status
from nbflight.protocol.states import RankState
from nbflight.rank import stacks
from nbflight.rank.definitions import Counted
from nbflight.rank.insight import exceptions
from nbflight.rank.recorder import FAILED, Recorder
from nbflight.rank.watchdog.motion import Motion
from nbflight.recording.ring import layout

THREAD_PREFIX = "nbflight-"
WAITED_FOR = "nbflight_operation"  # On an exception: the open operation that fails if nothing catches it.
MAX_CHANNELS = 400
MAX_THREADS = 100


class Status:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.end_of_cell: StackRows = []  # Where the rank is once the cell's own code has ended.
        self.groups: list[Counted] = []  # Those of this epoch that are still in use.
        self._motion = Motion()
        self.fields = blank_status()
        self.fields["since_ns"] = time_ns()

    @property
    def state(self) -> RankState:
        return self.fields["state"]

    def enter(self, state: RankState, cell: int | None = None) -> None:
        with self._recorder.ring.lock:
            self._enter(self._cleared(state) | {"cell": self.fields["cell"] if cell is None else cell})

    def _cleared(self, state: RankState) -> RankStatus:
        """The status in a new state, without what belonged to the old one."""
        return self.fields | {
            "state": state,
            "since_ns": time_ns(),
            "detail": "",
            "error_type": "",
            "stack": [],
            "locals": {},
            "digests": {},
        }

    def _enter(self, status: RankStatus) -> None:
        self._publish(status)
        entry = ChangeEntry(
            type="change",
            time_ns=status["since_ns"],
            state=status["state"],
            detail=status["detail"],
            error_type=status["error_type"],
            cell=status["cell"],
            stack=status["stack"],
        )
        self._recorder.ring.log(entry)

    def raised(self, error: BaseException) -> None:
        if operation := self._recorder.open.get(vars(error).get(WAITED_FOR, -1)):
            self._recorder.finish(operation, FAILED)
        places = list(traceback.walk_tb(error.__traceback__))[::-1]
        summaries, digests = exceptions.summarise_locals(places)
        detail = exceptions.describe(error, places)
        stack = stacks.describe(places)
        with self._recorder.ring.lock:
            self._enter(
                self._cleared(RankState.RAISED)
                | {
                    "detail": detail,
                    "error_type": type(error).__qualname__[: stacks.MAX_TEXT],
                    "stack": stack,
                    "locals": summaries,
                    "digests": digests,
                }
            )

    def interrupted(self, error: KeyboardInterrupt) -> None:
        """The verdict must go on saying where the rank was, and not that it has finished its cell."""
        stack = stacks.describe(list(traceback.walk_tb(error.__traceback__))[::-1])
        with self._recorder.ring.lock:
            self._enter(
                self._cleared(RankState.IDLE) | {"error_type": KeyboardInterrupt.__name__, "stack": stack}
            )

    def sample(self, gpu_memory: int) -> None:
        """Report where the main thread is, if it is running."""
        since = self.fields["since_ns"]
        stack = self.fields["stack"]
        if self.state is RankState.RUNNING:
            frames = list(stacks.outwards(stacks.main_frame()))
            stack = self._describe(frames)
            self._motion.observe(frames, (since, self._recorder.ring.head, self._recorder.finished))
        with self._recorder.ring.lock:
            if since == self.fields["since_ns"]:
                self._publish(
                    self.fields
                    | {
                        "stack": stack,
                        "gpu_memory": gpu_memory,
                        "moving_since_ns": self._motion.since_ns,
                        "moved_ns": self._motion.moved_ns,
                    }
                )

    def _describe(self, frames: list[FrameType]) -> StackRows:
        is_past = self.end_of_cell and not any(stacks.is_cell(frame.f_code) for frame in frames)
        return self.end_of_cell if is_past else stacks.describe_frames(frames)

    def set_error(self, error: str, breaks_group: bool) -> None:
        with self._recorder.ring.lock:
            self._publish(self.fields | {"error": error, "breaks_group": breaks_group})

    def set_abort(self, progress: AbortProgress) -> None:
        with self._recorder.ring.lock:
            self._publish(self.fields | {"abort": progress})

    def _publish(self, status: RankStatus) -> None:
        status |= {"progress": self._progress(), "threads": _threads()}
        if status == self.fields:
            return
        self.fields = status
        try:
            self._recorder.ring.write_slot(layout.STATUS, status)
        except OverflowError:
            self._recorder.ring.write_slot(
                layout.STATUS, status | {"stack": status["stack"][:8], "locals": {}}
            )

    def _progress(self) -> list[ProgressRow]:
        # A job can have any number of tags, and its operations wait for the lock that is held here.
        channels = [(each, *item) for each in self.groups for item in islice(each.seqs.items(), MAX_CHANNELS)]
        kept = sorted(channels, key=lambda row: row[1][1] >= 0)[:MAX_CHANNELS]  # Collectives first.
        position = self._recorder.definitions.of_group
        return [(position(counted), *channel, seq) for counted, channel, seq in kept]


def _threads() -> dict[str, int | None]:
    theirs = [thread for thread in threading.enumerate() if not thread.name.startswith(THREAD_PREFIX)]
    theirs.sort(key=lambda thread: thread is not threading.main_thread())
    return {str(thread.ident): thread.native_id for thread in theirs[:MAX_THREADS]}
