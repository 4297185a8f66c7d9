"""Names the operation that a stack is blocked in, where nothing has recorded the call."""

from __future__ import annotations

import re
from itertools import takewhile

from nbflight.recording.model import Stack
from nbflight.recording.user_code import is_outside_torch

SOME_COLLECTIVE = "a collective"  # In place of an operation's name.
GPU_WAIT = "a wait for the GPU"
_COLLECTIVE = re.compile(
    r"all_(reduce|gather|to_all)\w*|reduce(_scatter\w*)?|(broadcast|scatter|gather|send|recv)(_object\w*)?"
    r"|(monitored_)?barrier|init_process_group|new_group|split_group|destroy_process_group"
)
# Functions of DDP and FSDP that call a backend from C++.
_WAITS = re.compile(
    r"wait\w*|_verify_param_shape_across_processes|_sync_params_and_buffers|_distributed_broadcast_coalesced"
)


def blocking_call(stack: Stack) -> str:
    """Empty if PyTorch's frames at the top of the stack show no call that waits for other ranks."""
    inner = [
        frame
        for frame in takewhile(lambda frame: not is_outside_torch(frame.file), stack)
        if "torch/distributed/" in frame.file or frame.file.endswith("parallel/distributed.py")
    ]
    if named := [frame.function for frame in inner if _COLLECTIVE.fullmatch(frame.function)]:
        return named[0]
    rebuilds_buckets = inner and "_rebuild_buckets" in inner[0].source
    return SOME_COLLECTIVE if rebuilds_buckets or any(_WAITS.fullmatch(it.function) for it in inner) else ""
