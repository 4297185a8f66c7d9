"""Operations that run on the host, as on Gloo, and block the thread that waits for them."""

from __future__ import annotations

from typing import Any
from zlib import crc32

from nbflight.rank.pytorch.tap.calls import is_uneven_list
from nbflight.rank.pytorch.tap.lanes import OWN_FRAMES, Call, Lane
from nbflight.rank.recorder import COLLECTIVES, FAILED, REFUSED, Operation
from nbflight.recording.model import NONE


class HostLane(Lane):
    has_tags = True

    def begin_epoch(self) -> None:
        super().begin_epoch()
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
            # After a recv from any rank, the counts no longer say which send meets which recv.
            self._any_source |= channel[0] == NONE
            if self._any_source:
                return ""
        elif (signature[2] and not written) or is_uneven_list(signature):
            # Sparse tensors rightly differ. On a list Gloo raises by itself, and the program may then pad.
            return ""
        board = self.world.size_board
        conflict = board.conflict(self._identity, operation, signature, self.session.rank)
        return "" if conflict and board.was_rejected(self._identity, operation) else conflict

    def after(self, noted: Operation, work: Any, asynchronous: bool) -> None:
        if work is None:
            self.recorder.finish(noted)
        elif asynchronous and noted.channel == COLLECTIVES:
            pending = self.world.works.follow_future(work, noted)
            if pending.future is None and not self.backend.traits.on_host:
                # An unknown backend's collective may be waited for in C++, where the tap does not see it.
                pending.is_over = work.is_completed
        else:
            self.world.works.follow(work, [noted])

    def raised(self, noted: Operation, error: Exception) -> None:
        if "monitoredBarrier" in str(error) or "Connection" in str(error) or self.group.aborted:
            self.world.works.failed([noted], error)
        else:
            self.recorder.reject(noted)
            if self.backend.traits.dies_on_size_mismatch:
                self.session.guarded(lambda: self.world.size_board.reject(self._identity, noted))
        self.session.aborter.admit()
