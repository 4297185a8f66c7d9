"""Learns of an operation's end through the ``Work`` that PyTorch returns for it."""

from __future__ import annotations

import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from torch.distributed import DistBackendError, Work

from nbflight.rank.pytorch.private import backends, c10d
from nbflight.rank.recorder import COMPLETED, DETACHED, END_IS_BOUND, FAILED, LOST, STARTED, Operation
from nbflight.rank.session import Session
from nbflight.rank.status import WAITED_FOR

_ROUNDS_HELD = 3  # By then the call has returned, and the program holds the Work if it wants to.


class Pending:
    """Operations whose end is yet to be seen."""

    __slots__ = (
        *("addresses", "future", "held", "is_listening", "is_over", "is_queued", "is_waited_for"),
        *("launch", "operations", "rounds", "work"),
    )

    def __init__(self, operations: list[Operation], work: Work | None, launch: Operation | None) -> None:
        self.operations = operations
        self.launch = launch  # Set if the GpuTracker follows them.
        self.held = work
        self.work: Callable[[], Any] = weakref.ref(work) if work is not None else lambda: None
        self.addresses = [address for operation in operations for address in operation.written if address]
        self.future: Any = None
        self.is_over: Callable[[], bool] | None = None  # Asked by the watchdog.
        self.is_queued = False  # On a device, so that a wait returns before they have ended.
        self.is_waited_for = False
        self.is_listening = False  # A recv on the host, which a thread other than the main one waits for.
        self.rounds = 0


class Works:
    """Tracks open Works. A Work keeps its tensors alive, so each is dropped once it has ended."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._recorder = session.recorder
        self._pending: dict[Pending, None] = {}
        self.by_work: weakref.WeakKeyDictionary[Work, Pending] = weakref.WeakKeyDictionary()
        self.by_address: dict[int, Pending] = {}  # Functional collectives are waited for by their output.
        self.has_failed = False
        self._callback_at = 0.0
        self._collected: dict[int, list[Pending]] = {}  # By thread.

    def follow(
        self, work: Work | None, operations: list[Operation], launch: Operation | None = None
    ) -> Pending:
        """End ``operations`` when ``work`` is waited for or, given a ``launch``, when the GPU has run it."""
        pending = Pending(operations, work, launch)
        if work is not None:
            self.by_work[work] = pending
        for address in pending.addresses:
            self.by_address[address] = pending
        if self._collected:
            self._collected.get(threading.get_ident(), []).append(pending)
        self._pending[pending] = None
        return pending

    def follow_future(self, work: Work, operation: Operation) -> Pending:
        pending = self.follow(work, [operation])
        with suppress(RuntimeError):  # Some operations have none.
            pending.future = work.get_future()
            pending.future.add_done_callback(partial(self._future_done, operation))
        return pending

    def follow_queued(
        self, operation: Operation, is_over: Callable[[], bool], work: Work | None = None
    ) -> None:
        pending = self.follow(work, [operation])
        pending.is_over = is_over
        pending.is_queued = True

    def give_up_on(self, operation: Operation) -> None:
        self._recorder.finish(operation, LOST)

    @contextmanager
    def collecting(self) -> Iterator[list[Pending]]:
        """Yields a list that collects what this thread issues within the block."""
        collected = self._collected[threading.get_ident()] = []
        try:
            yield collected
        finally:
            self._collected.pop(threading.get_ident(), None)

    def alias(self, address: int, pending: Pending) -> None:
        """A wait for the tensor at this address is a wait for ``pending``."""
        if address and pending in self._pending:
            pending.addresses.append(address)
            self.by_address[address] = pending

    @property
    def has_queued(self) -> bool:
        """True while an operation is open on an accelerator other than CUDA."""
        return any(each.is_queued and each.operations[0].state <= STARTED for each in list(self._pending))

    def _future_done(self, operation: Operation, future: Any) -> None:
        try:
            future.value()
        except Exception as error:
            self.failed([operation], error)
        else:
            self._recorder.finish(operation)
        self._callback_at = time.monotonic()

    def wait(self, pending: Pending | None, wait: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """Call ``wait``, which blocks the thread on the host and only the current stream on a device."""
        if pending is None:
            return wait(*arguments, **options)
        launch = pending.launch
        work = pending.work()
        if launch is None and pending.operations[0].channel[1] == self._session.rank:
            pending.is_listening = threading.current_thread() is not threading.main_thread()
        last = pending.operations[-1].id + 1 == self._recorder.ring.head
        for operation in pending.operations:
            self._recorder.flag(operation, 0 if last or launch is None else END_IS_BOUND, DETACHED)
        # A wait that runs out aborts NCCL's communicator, after which the Work looks completed.
        duration = None
        if launch is not None:
            duration = launch.duration
            launch.duration = None
        pending.is_waited_for = True
        try:
            result = wait(*arguments, **options)
        except Exception as error:
            if launch is None:
                self._wait_failed(pending, error)
            elif isinstance(error, DistBackendError) and backends.failure_of(work) != "COMM_ERROR":
                self.failed(pending.operations, error)
            raise
        finally:
            pending.is_waited_for = False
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
        if pending.is_queued:
            return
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
        self._forget(pending)

    def failed(self, operations: list[Operation], error: BaseException) -> None:
        if operations[0].state > STARTED:
            return
        self.has_failed = True
        for operation in operations:
            self._recorder.finish(operation, FAILED)
        if "timed out" in str(error).lower():
            group = operations[0].counted.group
            message = f"Timeout in group {group.name} ({group.backend}): {error}"
            self._session.report_error(message, breaks_group=group.traits.timeout_breaks_group)

    def _forget(self, pending: Pending) -> None:
        self._pending.pop(pending, None)
        if (work := pending.work()) is not None and self.by_work.get(work) is pending:
            self.by_work.pop(work, None)
        for address in pending.addresses:
            if self.by_address.get(address) is pending:
                self.by_address.pop(address, None)
        pending.held = pending.is_over = None

    def poll(self) -> None:
        for pending in list(self._pending):
            operation = pending.operations[0]
            if pending.is_listening and operation.id + 1 < self._recorder.ring.head:
                pending.is_listening = False
                self._recorder.flag(operation, DETACHED)  # The rank goes on without it.
            if pending.future is not None and pending.future.done():
                self._future_done(operation, pending.future)
            elif (is_over := pending.is_over) is not None:
                if not pending.is_waited_for and self._session.aborter.refusing is None and is_over():
                    self._recorder.finish(operation)
            elif pending.launch is None and operation.channel[1] >= 0:
                self._check_if_dropped(pending, operation)
            if operation.state > STARTED:
                self._forget(pending)

    def _check_if_dropped(self, pending: Pending, operation: Operation) -> None:
        """Only a wait shows the end of a send or recv on the host. Nobody can wait once the Work is gone."""
        pending.rounds += 1
        if pending.rounds >= _ROUNDS_HELD and operation.flags & DETACHED:
            pending.held = None
        if pending.work() is None:
            self.give_up_on(operation)

    def has_callbacks(self) -> bool:
        """True if Gloo may still call back into Python. During Python's exit that would kill the process."""
        waiting = [pending.future for pending in list(self._pending) if pending.future is not None]
        return not all(future.done() for future in waiting) or time.monotonic() - self._callback_at < 0.05
