"""Learns of an operation's end through the ``Work`` that PyTorch returns for it."""

from __future__ import annotations

import sys
import threading
import time
from contextlib import suppress
from functools import partial
from typing import Any

from torch.distributed import DistBackendError

from nbflight.rank.pytorch.private import c10d
from nbflight.rank.recorder import COMPLETED, DETACHED, END_IS_BOUND, FAILED, LOST, STARTED, Operation
from nbflight.rank.session import Session
from nbflight.rank.status import WAITED_FOR


class Pending:
    __slots__ = ("future", "is_listening", "launch", "operations", "unheld")

    def __init__(self, operations: list[Operation], launch: Operation | None) -> None:
        self.operations = operations
        self.launch = launch
        self.future: Any = None
        self.is_listening = False  # A recv on Gloo, which a thread other than the main one waits for.
        self.unheld = 0  # Rounds for which nobody else has held its Work.


class Works:
    """A Work keeps its tensors alive, so each is let go as soon as it is waited for or over."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._recorder = session.recorder
        self.by_work: dict[Any, Pending] = {}
        self.by_address: dict[int, Any] = {}  # Functional collectives are waited for by their output.
        self.has_failed = False
        self._callback_at = 0.0

    def follow(self, work: Any, operations: list[Operation], launch: Operation | None = None) -> Pending:
        pending = self.by_work[work] = Pending(operations, launch)
        for address in operations[0].written:
            self.by_address[address] = work
        return pending

    def follow_future(self, work: Any, operation: Operation) -> None:
        pending = self.follow(work, [operation])
        with suppress(RuntimeError):  # Some of Gloo's operations have none.
            pending.future = work.get_future()
            pending.future.add_done_callback(partial(self._future_done, operation))

    def _future_done(self, operation: Operation, future: Any) -> None:
        try:
            future.value()
        except Exception as error:
            self.failed([operation], error)
        else:
            self._recorder.finish(operation)
        self._callback_at = time.monotonic()

    def wait(self, work: Any, wait: Any, *arguments: Any, **options: Any) -> Any:
        """Call ``wait``, which blocks the thread on Gloo and only the current stream on NCCL."""
        pending = self.by_work.get(work)
        if pending is None:
            return wait(*arguments, **options)
        launch = pending.launch
        if launch is None and pending.operations[0].channel[1] == self._session.rank:
            pending.is_listening = threading.current_thread() is not threading.main_thread()
        last = pending.operations[-1].id + 1 == self._recorder.ring.head
        for operation in pending.operations:
            self._recorder.flag(operation, 0 if last or launch is None else END_IS_BOUND, DETACHED)
        # A wait that runs out aborts NCCL's communicator, after which the Work looks completed.
        duration = None
        if launch is not None:
            duration, launch.duration = launch.duration, None
        try:
            result = wait(*arguments, **options)
        except Exception as error:
            if launch is None:
                self._wait_failed(pending, error)
            elif isinstance(error, DistBackendError) and not c10d.has_broken_off(work):
                self.failed(pending.operations, error)
            raise
        finally:
            if launch is not None and duration is not None and launch.state <= STARTED:
                launch.duration = duration
        self._session.guarded(self._waited, work, pending)
        return result

    def _wait_failed(self, pending: Pending, error: Exception) -> None:
        if pending.future is None or pending.future.done():
            self.failed(pending.operations, error)
        else:
            # Only the time given to ``wait`` has run out. The collective goes on if the program does.
            setattr(error, WAITED_FOR, pending.operations[0].id)
        # The signal lets an optimizer's step run on, but this one has failed.
        self._session.aborter.admit()

    def _waited(self, work: Any, pending: Pending) -> None:
        launch = pending.launch
        if launch is None:
            self._recorder.finish(pending.operations[0], COMPLETED)
        elif (duration := launch.duration) is not None:
            stream = c10d.current_stream(launch.gpu.index)
            if launch.gpu.is_capturing(stream):
                return
            if work.is_completed():
                gpu_ns = duration()
                launch.duration = lambda: gpu_ns
            else:
                self._session.tracker.end_on(launch, stream)
        self._forget(work, pending)

    def failed(self, operations: list[Operation], error: BaseException) -> None:
        if operations[0].state > STARTED:
            return
        self.has_failed = True
        for operation in operations:
            self._recorder.finish(operation, FAILED)
        if "timed out" in str(error).lower():
            self._session.report_error(f"Gloo timeout in group {operations[0].counted.group.name}: {error}")

    def _forget(self, work: Any, pending: Pending) -> None:
        self.by_work.pop(work, None)
        for address in pending.operations[0].written:
            if self.by_address.get(address) is work:
                self.by_address.pop(address, None)

    def poll(self) -> None:
        for work in list(self.by_work):
            pending = self.by_work.get(work)
            if pending is None:
                continue
            operation = pending.operations[0]
            if pending.is_listening and operation.id + 1 < self._recorder.ring.head:
                pending.is_listening = False
                self._recorder.flag(operation, DETACHED)  # The rank goes on without it.
            if pending.future is not None and pending.future.done():
                self._future_done(operation, pending.future)
            elif pending.launch is None and operation.channel[1] >= 0:
                # Only a wait shows the end of a send or recv on Gloo, and nobody is left who could wait.
                pending.unheld += sys.getrefcount(work) <= _OWN_REFERENCES + len(operation.written)
                if pending.unheld > 2:
                    self._recorder.finish(operation, LOST)
            if operation.state > STARTED:
                self._forget(work, pending)

    def has_callbacks(self) -> bool:
        """Whether a thread of Gloo's may yet want the GIL, which during Python's exit ends the process."""
        waiting = [pending.future for pending in list(self.by_work.values()) if pending.future is not None]
        return not all(future.done() for future in waiting) or time.monotonic() - self._callback_at < 0.05


_OWN_REFERENCES = 4  # The dictionary, its copy in poll, the loop's variable and getrefcount's argument.
