"""Operations on an accelerator other than CUDA, followed through PyTorch's public calls alone."""

from __future__ import annotations

import torch
from torch.distributed import Work

from nbflight.rank.pytorch.tap.recorders.base import OWN_FRAMES, Call, CallRecorder
from nbflight.rank.recorder import Operation
from nbflight.recording.model import NONE


class DeviceRecorder(CallRecorder):
    """An operation's start is not seen. Its Work shows its end, or else an event recorded after it."""

    def before(self, call: Call, device: int) -> Operation | None:
        signature, channel, _, written = call
        return self.recorder.issue(self.backend.counted, signature, channel, 0, NONE, written, OWN_FRAMES)

    def after(self, operation: Operation, work: Work | None, asynchronous: bool) -> None:
        if work is not None:
            self.world.works.follow_queued(operation, work.is_completed, work)
        elif asynchronous:  # Part of a batch, whose Work comes later and passes no tap.
            self.world.works.give_up_on(operation)
        else:
            event = torch.Event(self.device_type)
            event.record()
            self.world.works.follow_queued(operation, event.query)

    def raised(self, operation: Operation, error: Exception) -> None:
        self.recorder.reject(operation)
