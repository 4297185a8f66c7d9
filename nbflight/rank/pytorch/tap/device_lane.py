"""Operations on an accelerator other than CUDA, followed through PyTorch's public calls alone."""

from __future__ import annotations

from typing import Any

import torch

from nbflight.rank.pytorch.tap.lanes import OWN_FRAMES, Call, Lane
from nbflight.rank.recorder import Operation
from nbflight.recording.model import NONE


class DeviceLane(Lane):
    """Their start is not seen. Their end is that of the Work or, without one, of an event after them."""

    def before(self, call: Call, device: int) -> Operation | None:
        signature, channel, _, written = call
        return self.recorder.issue(self.backend.counted, signature, channel, 0, NONE, written, OWN_FRAMES)

    def after(self, noted: Operation, work: Any, asynchronous: bool) -> None:
        if work is not None:
            self.world.works.follow_queued(noted, work.is_completed, work)
        elif asynchronous:  # Part of a batch, whose Work comes later and passes no tap.
            self.world.works.give_up_on(noted)
        else:
            event = torch.Event(self.device_type)
            event.record()
            self.world.works.follow_queued(noted, event.query)

    def raised(self, noted: Operation, error: Exception) -> None:
        self.recorder.reject(noted)
