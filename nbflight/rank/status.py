"""What a rank says of itself, in its ring's status slot."""

from __future__ import annotations

import threading
import traceback
from itertools import islice
from time import time_ns
from typing import Any

from nbflight.protocol.states import RankState
from nbflight.rank import exceptions, stacks
from nbflight.rank.recorder import FAILED, Counted, Recorder
from nbflight.recording.ring import layout

THREAD_PREFIX = "nbflight-"
WAITED_FOR = "nbflight_operation"  # On an exception: the open operation that fails if nothing catches it.
MAX_CHANNELS = 400
MAX_THREADS = 100


class Status:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.end_of_cell: list[list[Any]] = []  # Where the rank is once the cell's own code has ended.
        self.groups: list[Counted] = []  # Those of this epoch that are still in use.
        self.fields: dict[str, Any] = {
            "state": RankState.RUNNING,
            "since_ns": time_ns(),
            "detail": "",
            "cell": 0,
            "stack": [],
            "locals": {},
            "digests": {},
            "gpu_memory": 0,
            "error": "",
            "abort": None,
        }

    @property
    def state(self) -> RankState:
        return RankState(self.fields["state"])

    def enter(self, state: RankState, **fields: Any) -> None:
        change = {"detail": "", "stack": [], "locals": {}, "digests": {}} | fields
        with self._recorder.ring.lock:
            self.publish(state=state, since_ns=time_ns(), **change)
            logged = {name: self.fields[name] for name in ("state", "detail", "cell", "stack")}
            self._recorder.ring.log({"type": "change", "time_ns": self.fields["since_ns"], **logged})

    def raised(self, error: BaseException) -> None:
        if operation := self._recorder.open.get(vars(error).get(WAITED_FOR, -1)):
            self._recorder.finish(operation, FAILED)
        places = list(traceback.walk_tb(error.__traceback__))[::-1]
        summaries, digests = exceptions.summarise_locals(places)
        self.enter(
            RankState.RAISED,
            detail=exceptions.describe(error, places),
            stack=stacks.describe(places),
            locals=summaries,
            digests=digests,
        )

    def sample(self, **fields: Any) -> None:
        """Say where the main thread is, if it is running."""
        since = self.fields["since_ns"]
        if self.state is RankState.RUNNING:
            frames = list(stacks.outwards(stacks.main_frame()))
            is_past = self.end_of_cell and not any(stacks.is_cell(frame.f_code) for frame in frames)
            fields["stack"] = self.end_of_cell if is_past else stacks.describe_frames(frames)
        with self._recorder.ring.lock:
            if since == self.fields["since_ns"]:
                self.publish(**fields)

    def publish(self, **fields: Any) -> None:
        writer = self._recorder.ring
        with writer.lock:
            whole: dict[str, Any] = (
                self.fields | fields | {"progress": self._progress(), "threads": _threads()}
            )
            if whole == self.fields:
                return
            self.fields = whole
            try:
                writer.write_slot(layout.STATUS, whole)
            except OverflowError:
                writer.write_slot(layout.STATUS, whole | {"stack": whole["stack"][:8], "locals": {}})

    def _progress(self) -> list[list[int]]:
        # A job can have any number of tags, and its operations wait for the lock that is held here.
        channels = [(each, *item) for each in self.groups for item in islice(each.seqs.items(), MAX_CHANNELS)]
        kept = sorted(channels, key=lambda row: row[1][1] >= 0)[:MAX_CHANNELS]  # Collectives first.
        return [[self._recorder.position(counted), *channel, seq] for counted, channel, seq in kept]


def _threads() -> dict[str, int | None]:
    theirs = [thread for thread in threading.enumerate() if not thread.name.startswith(THREAD_PREFIX)]
    theirs.sort(key=lambda thread: thread is not threading.main_thread())
    return {str(thread.ident): thread.native_id for thread in theirs[:MAX_THREADS]}
