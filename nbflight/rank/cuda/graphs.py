"""CUDA graphs that have captured operations. A replay passes no tap, so its operations are recorded here."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar
from weakref import WeakKeyDictionary

from nbflight.rank.cuda.driver import Gpu
from nbflight.rank.definitions import PastCall
from nbflight.rank.recorder import END_IS_BOUND, REPLAYED, TIMED, Operation
from nbflight.recording.model import RAW_NCCL

if TYPE_CHECKING:
    from nbflight.rank.session import Session

_Result = TypeVar("_Result")


class Graphs:
    """A graph is an object of PyTorch's. Those of other libraries give no way to see a replay."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._capture: list[PastCall] | None = None
        self._calls: WeakKeyDictionary[Any, list[PastCall]] = WeakKeyDictionary()
        self._marked_at = -1e9

    def begin_capture(self, graph: object) -> None:
        self._session.raw_calls.record()
        self._capture = self._calls[graph] = []

    def end_capture(self) -> None:
        self._session.raw_calls.record()
        self._capture = None

    def note(self, call: PastCall) -> None:
        """The call is being captured, and not run."""
        if self._capture is not None:
            self._capture.append(call)
        elif time.monotonic() - self._marked_at > 1:
            self._marked_at = time.monotonic()
            self._session.recorder.mark("graph")

    def has_operations(self, graph: object) -> bool:
        return bool(self._calls.get(graph))

    def replay(self, graph: object, gpu: Gpu, stream: int, launch: Callable[[], _Result]) -> _Result:
        session = self._session
        session.aborter.admit()
        calls = self._calls.get(graph, [])
        if gpu.is_capturing(stream):  # It becomes part of another graph.
            for call in calls:
                self.note(call)
            return launch()
        first = session.guarded(self._issue, calls, gpu, stream) if calls and session.recorder.on else None
        if first is None:
            return launch()
        try:
            session.aborter.admit()  # Again, because recording an event waits while the launch queue is full.
            return launch()
        except Exception:
            for operation in reversed([first, *first.followers]):
                session.recorder.reject(operation)
            raise
        finally:
            session.guarded(session.tracker.end_on, first, stream)

    def _issue(self, calls: list[PastCall], gpu: Gpu, stream: int) -> Operation:
        session = self._session
        session.raw_calls.record()
        first, *rest = session.recorder.issue_replay(
            calls, REPLAYED | END_IS_BOUND | TIMED * session.tracker.timed
        )
        return session.tracker.begin(first, gpu, stream, rest)

    def take_aborted(self) -> list[Any]:
        """The graphs whose communicators an abort ends. NCCL's abort waits while one of them lives."""
        aborted = [
            graph
            for graph, calls in list(self._calls.items())
            if any(call.counted.group.backend != RAW_NCCL for call in calls)
        ]
        for graph in aborted:
            del self._calls[graph]
        return aborted
