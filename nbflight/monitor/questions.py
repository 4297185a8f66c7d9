"""Asks the ranks for fresh snapshots and for ``inspect``, and waits for their answers."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable

from nbflight.errors import FlightError
from nbflight.monitor.tracker import JobTracker
from nbflight.protocol.inspection import Inspected, Inspection
from nbflight.protocol.messages import Question
from nbflight.protocol.states import RankState
from nbflight.recording.collector.rank_process import RankProcess
from nbflight.view.variables import compare

MAX_EXPRESSION = 10_000
_SNAPSHOT_S = 0.35
_ANSWER_S = 0.9
_LOOK_EVERY_S = 0.02
_CANNOT_ANSWER = {
    RankState.GIL: "it holds the GIL",
    RankState.STOPPED: "its process is suspended",
    RankState.UNREACHABLE: "its host cannot be reached",
    RankState.DEAD: "its process has died",
}


class Questions:
    def __init__(self, tracker: JobTracker) -> None:
        self._tracker = tracker
        self._inspecting = threading.Lock()  # A ring holds one question at a time.

    def refresh_snapshots(self) -> bool:
        """With the monitor's lock held. False if no rank had issued anything since its last snapshot."""
        tracker = self._tracker
        next_ids = tracker.collector.recent.next_id
        stale = [
            it for it in tracker.processes() if it.snapshot_id < next_ids[it.rank] and not _why_silent(it)
        ]
        if not stale or self._inspecting.locked():
            return False
        number = self._ask(None)
        self._wait(lambda: all(it.question >= number or _why_silent(it) for it in stale), _SNAPSHOT_S)
        return True

    def inspect(self, request: Inspection) -> Inspected:
        tracker = self._tracker
        if len(request["expression"]) > MAX_EXPRESSION:
            raise FlightError(f"an expression can have {MAX_EXPRESSION:,} characters at most")
        if request["frame"] < 0:
            raise FlightError("frames are counted from 0, the innermost")
        with self._inspecting, tracker.changed:
            everyone = range(tracker.collector.world_size)
            ranks = sorted(set(everyone if request["ranks"] is None else request["ranks"]))
            if unknown := set(ranks).difference(everyone):
                raise FlightError(f"there is no rank {min(unknown)}: the job has {len(everyone)}")
            processes = {rank: tracker.collector.by_rank.get(rank) for rank in ranks}
            number = self._ask(request)

            def has_answered(process: RankProcess | None) -> bool:
                return bool(process and process.answer and process.answer["question"] == number)

            self._wait(
                lambda: all(has_answered(it) or _why_silent(it) for it in processes.values()), _ANSWER_S
            )
            answers = {
                rank: it.answer for rank, it in processes.items() if it and it.answer and has_answered(it)
            }
            late = f"it has not answered within {_ANSWER_S:g} s"
            silent = {rank: _why_silent(it) or late for rank, it in processes.items() if rank not in answers}
        return compare(request, answers, silent)

    def _ask(self, request: Inspection | None) -> int:
        # The time makes a number that a restarted monitor has not used either.
        number = time.time_ns() // 1000
        self._tracker.host_orders.question = Question(number=number, asked_ns=0, inspect=request)
        self._tracker.send_orders()
        return number

    def _wait(self, is_done: Callable[[], bool], patience_s: float) -> None:
        tracker = self._tracker
        deadline = time.monotonic() + patience_s
        while not is_done() and time.monotonic() < deadline:
            tracker.changed.wait(_LOOK_EVERY_S)
            tracker.refresh()
        tracker.host_orders.question = None  # A host that comes back must not be asked it again.


def _why_silent(process: RankProcess | None) -> str:
    if process is None:
        return "it is not recorded"
    if process.is_limited:
        return "its host does not have this host's key"
    return _CANNOT_ANSWER.get(process.state) or ("its program has ended" if process.over else "")
