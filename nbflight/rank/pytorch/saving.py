"""Keeps ``torch.save`` and ``pickle`` from freezing a rank whose GPU waits for a peer.

They copy from the GPU with the GIL held, and no abort could then begin. So the wait for the stream, which
that copy would make anyway, is made beforehand and without the GIL.
"""

from __future__ import annotations

from functools import cache

import torch

from nbflight.rank import session as sessions

_PRIORITY = -4096  # Ahead of PyTorch's own taggers, and unlike any other's, since they are sorted by it.


@cache
def wait_before_saving() -> None:
    """PyTorch cannot take a tagger away again, but this one does nothing once no rank is recorded."""
    torch.serialization.register_package(_PRIORITY, _tag, lambda _storage, _location: None)


def _tag(storage: torch.types.Storage | torch.TypedStorage | torch.UntypedStorage) -> None:
    if any(session.tracker.busy for session in sessions.active) and storage.device.type == "cuda":
        torch.cuda.current_stream(storage.device).synchronize()
