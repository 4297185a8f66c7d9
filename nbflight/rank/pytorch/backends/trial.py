"""Checks a group that was just rebuilt, with one all_reduce that is not recorded."""

from __future__ import annotations

import time
from contextlib import nullcontext
from typing import Any

import torch

from nbflight.rank.nccl import plugin
from nbflight.rank.pytorch.private import c10d
from nbflight.rank.session import Session

_SHARE_OF_RESCUE_WAIT = 0.5  # A notebook waits for all of it, and must still hear why the trial failed.


def run(session: Session, backend: Any, device: torch.device, size: int) -> str:
    """Returns what went wrong, or "" if the sum is right. All members must call it."""
    # On a stream of its own, since the program's may be waiting for another group.
    stream: Any = torch.cuda.Stream(device) if device.type == "cuda" else None
    deadline = time.monotonic() + session.settings.rescue_wait * _SHARE_OF_RESCUE_WAIT
    try:
        with stream or nullcontext(), c10d.no_torch_function(), c10d.no_dispatch_modes(), plugin.claiming():
            total = torch.ones(1, dtype=torch.float32, device=device)
            if (work := backend.allreduce([total], c10d.bindings.AllreduceOptions())) is not None:
                work.wait()
            while stream is not None and not stream.query():
                session.aborter.admit()
                if time.monotonic() > deadline:
                    return "a trial all_reduce did not end"
                time.sleep(0.002)
            result = total.item()
    except Exception as error:
        return f"a trial all_reduce failed: {str(error).strip().partition(chr(10))[0]}"
    return "" if result == size else f"a trial all_reduce gave {result:g} instead of {size}"
