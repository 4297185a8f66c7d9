"""Operations that run on the host, as on Gloo, and block the thread that waits for them."""

from __future__ import annotations

from typing import Any
from zlib import crc32

from torch.distributed import Work

from nbflight.rank.definitions import COLLECTIVES
from nbflight.rank.pytorch.tap import size_table
from nbflight.rank.pytorch.tap.calls import is_uneven_list
from nbflight.rank.pytorch.tap.recorders.base import OWN_FRAMES, Call, CallRecorder
from nbflight.rank.recorder import FAILED, REFUSED, Operation
from nbflight.recording.model import NONE


class HostRecorder(CallRecorder):
    on_host = True

    def begin_epoch(self) -> None:
        described = self.backend.counted.group
        identity = (
            self.session.attempt,
            described.generation,
            described.epoch,
            described.name,
            described.ranks,
        )
        self._identity = crc32(repr(identity).encode())
        self._any_source = False

    def can_repeat(self, call: Call) -> bool:
        is_even = not (call[0][0].startswith("all_to_all") or is_uneven_list(call[0]))
        return self.backend.traits.takes_short_cuts and is_even

    def even_sizes(self, signature: tuple[Any, ...]) -> tuple[int, list[tuple[int, ...]]]:
        return size_table.even_sizes(self._identity, signature, self.group.ranks, self.session.rank)

    def before(self, call: Call, device: int) -> Operation | None:
        signature, channel, _, written = call
        operation = self.recorder.issue(
            self.backend.counted, signature, channel, 0, NONE, written, OWN_FRAMES
        )
        if self.backend.traits.dies_on_size_mismatch and (conflict := self._size_conflict(operation, call)):
            operation.flags = REFUSED
            self.recorder.finish(operation, FAILED)
            self.group.broken = (
                f"Sizes differ in {signature[0]} #{operation.seq} on group {self.group.name}: {conflict}. "
                "Gloo would have killed the process. The group cannot be used until the job is aborted."
            )
            return None
        self.recorder.start(operation, operation.issued_ns)
        return operation

    def _size_conflict(self, operation: Operation, call: Call) -> str:
        signature, channel, _, written = call
        if channel != COLLECTIVES:
            # After a recv from any rank, the counts no longer say which send matches which recv.
            self._any_source |= channel[0] == NONE
            if self._any_source:
                return ""
        elif (signature[2] and not written) or is_uneven_list(signature):
            # Sparse tensors rightly differ. On a list Gloo raises by itself, and the program may then pad.
            return ""
        table = self.world.size_table
        conflict = table.conflict(self._identity, operation, signature, self.session.rank)
        return "" if conflict and table.was_rejected(self._identity, operation) else conflict

    def after(self, operation: Operation, work: Work | None, asynchronous: bool) -> None:
        if work is None:
            self.recorder.finish(operation)
        elif asynchronous and operation.channel == COLLECTIVES:
            pending = self.world.works.follow_future(work, operation)
            if pending.future is None and not self.backend.traits.on_host:
                # An unknown backend's collective may be waited for in C++, where the tap does not see it.
                pending.is_over = work.is_completed
        else:
            self.world.works.follow(work, [operation])

    def raised(self, operation: Operation, error: Exception) -> None:
        if "monitoredBarrier" in str(error) or "Connection" in str(error) or self.group.aborted:
            self.world.works.failed([operation], error)
        else:
            self.recorder.reject(operation)
            if self.backend.traits.dies_on_size_mismatch:
                self.session.guarded(lambda: self.world.size_table.reject(self._identity, operation))
