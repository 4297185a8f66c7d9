"""Issues an intercepted operation: checks for an abort, records it, and forwards it to the backend."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeVar

import torch
import torch.distributed as dist

from nbflight.rank.nccl import plugin
from nbflight.rank.pytorch.private import backends, c10d
from nbflight.rank.pytorch.tap import gate
from nbflight.rank.pytorch.tap.recorders.base import Call, CallRecorder
from nbflight.rank.pytorch.tap.recorders.cuda import CudaRecorder
from nbflight.rank.pytorch.tap.recorders.device import DeviceRecorder
from nbflight.rank.pytorch.tap.recorders.host import HostRecorder
from nbflight.rank.pytorch.tap.router import CudaRouter, Router
from nbflight.rank.recorder import DETACHED, Operation

if TYPE_CHECKING:
    from nbflight.rank.pytorch.backends.backend import WatchedBackend
    from nbflight.rank.pytorch.backends.groups import WatchedGroup

_Result = TypeVar("_Result")


def issuer_for(group: WatchedGroup, backend: WatchedBackend, device_type: str) -> Issuer:
    if device_type == "cpu" or backend.traits.on_host:
        return Issuer(HostRecorder(group, backend, device_type), Router(group, backend))
    if is_cuda(device_type):
        return CudaIssuer(CudaRecorder(group, backend, device_type), CudaRouter(group, backend))
    return Issuer(DeviceRecorder(group, backend, device_type), Router(group, backend))


def is_cuda(device_type: str) -> bool:
    """PyTorch calls AMD's GPUs "cuda" too."""
    return device_type == "cuda" and torch.version.hip is None


class Issuer:
    """Serves one group on one type of device."""

    def __init__(self, calls: CallRecorder, router: Router) -> None:
        self.calls = calls
        self.router = router
        self.group = router.group
        self.backend = router.backend
        self.world = self.group.world
        self.session = self.world.session

    def begin_epoch(self) -> None:
        self.calls.begin_epoch()
        self.router.begin_epoch()

    def run(
        self,
        call: Call,
        device: int,
        detached: bool,
        issue: Callable[[], _Result],
        boxed: bool,
        learn: Callable[[Operation], None] | None = None,
    ) -> _Result:
        """The hot path. ``issue`` returns the Work or, if ``boxed``, the result of a dispatcher operator.

        ``call`` is the signature, the channel, whether it is asynchronous, and what it writes to.
        ``detached`` says that the program, and not only the backend, goes on without waiting for it.
        ``learn`` is called with the operation once that is issued and recorded without error.
        """
        group = self.group
        aborter = self.session.aborter
        recorder = self.session.recorder
        operation = None
        if aborter.refusing is not None or group.broken:
            gate.admit(group)
        try:
            if recorder.on:
                self.session.raw_calls.record()
                operation = self.calls.before(call, device)
        except Exception as error:
            recorder.switch_off(error)
        # Again, because recording an event waits while the launch queue is full, and an abort may have come.
        if aborter.refusing is not None or group.broken:
            gate.admit(group)
        try:
            plugin.claim(id(issue), True)  # So that NCCL's plugin does not record this call again.
            if group.aborted or call[1] not in self.router.connected:
                self.router.prepare(call[1], self.calls.batch is not None)
            result = issue()
        except Exception as error:
            if operation is not None:
                self.note_raised(operation, error)
            raise
        finally:
            plugin.claim(id(issue), False)
        try:
            if operation is not None:
                work: Any = _unbox_work(result) if boxed else result
                self.note_accepted(operation, work, call[2], detached)
                if learn is not None:
                    learn(operation)
        except Exception as error:
            recorder.switch_off(error)
        return result

    def note_raised(self, operation: Operation, error: Exception) -> None:
        self.calls.raised(operation, error)
        if self.calls.on_host:  # If an abort closed Gloo's sockets, raise Aborted instead.
            self.session.aborter.admit()

    def note_accepted(
        self, operation: Operation, work: dist.Work | None, asynchronous: bool, detached: bool
    ) -> None:
        self.calls.after(operation, work, asynchronous)
        # Flagged only after the call, since even an asynchronous one can block while NCCL connects.
        if detached and not self.world.batching:
            self.session.recorder.flag(operation, DETACHED)


class CudaIssuer(Issuer):
    """Adds batches: operations that NCCL collects, and launches together when the batch ends."""

    calls: CudaRecorder
    router: CudaRouter

    def start_batch(self, start: Callable[[], _Result]) -> _Result:
        gate.admit(self.group)
        self.router.prepare_batch()
        started = start()  # It raises if the backend has no batches.
        self.world.batching += 1
        self.calls.start_batch()
        return started

    def end_batch(self, end: Callable[[], dist.Work | None]) -> dist.Work | None:
        operations, launch = self.calls.before_batch_launch()
        work = self._close_batch(end)
        if launch is not None:
            self.calls.after_batch_launch(operations, launch, work)
        return work

    def as_batch(self, issue: Callable[[], _Result]) -> _Result:
        """Issue an operation that PyTorch turns into a batch by itself."""
        self.world.batching += 1
        return self._close_batch(issue)

    def _close_batch(self, end: Callable[[], _Result]) -> _Result:
        try:
            return end()
        except dist.DistBackendError:
            with suppress(OSError):
                backends.close_failed_batch(self.backend.native)
            raise
        finally:
            self.world.batching = max(self.world.batching - 1, 0)
            gate.admit(self.group)


def _unbox_work(result: object) -> dist.Work | None:
    boxed = result[-1] if isinstance(result, tuple) else result
    return None if boxed is None else c10d.Work.unbox(boxed)
