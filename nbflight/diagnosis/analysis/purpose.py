"""What an operation is for, read from PyTorch's frames in its stack."""

from __future__ import annotations

from itertools import takewhile
from typing import NamedTuple

from nbflight.recording.model import Stack
from nbflight.recording.user_code import is_user_frame


class Purpose(NamedTuple):
    phrase: str = ""
    advice: str = ""


_SAME_MODULES = "Under FSDP every rank must run the same modules in the same order, equally often."
_SAME_STEPS = "Under DDP every rank must run backward equally often."
_STATE_DICT = Purpose(
    "gathering a sharded state_dict",
    "A sharded model's state_dict is gathered by all ranks. Call it on every rank, and put only the saving "
    "under `if rank == 0:`.",
)
_DDP_START = Purpose("DDP's start-up check", "Build the same model, and wrap it in DDP, on every rank.")
_DDP_FORWARD = Purpose(
    "DDP's synchronisation in forward",
    "DDP's forward is a collective. To run the model on only some ranks, call `model.module` instead.",
)


def purpose(op: str, stack: Stack) -> Purpose:
    inner = _inside_call(stack)
    files = "\n".join(frame.file for frame in inner)
    functions = [frame.function for frame in inner]
    # An operator that can be differentiated passes autograd_impl in its forward call.
    in_backward = any("backward" in name or "autograd" in name for name in set(functions) - {"autograd_impl"})
    if "torch/distributed/" in files and any("state_dict" in name for name in functions):
        return _STATE_DICT
    if "/fsdp/" in files:
        return Purpose(_fsdp_phrase(op, in_backward), _SAME_MODULES)
    if is_join_stand_in(stack):
        return Purpose("Join standing in for a rank that has run out of data")
    if in_backward and op.startswith("all_reduce") and "torch/distributed/tensor" not in files:
        return Purpose("gradient all_reduce in backward", _SAME_STEPS)
    if "nn/parallel/distributed.py" in files:
        return _DDP_START if "__init__" in functions else _DDP_FORWARD
    if "full_tensor" in functions:
        return Purpose("gathering a DTensor", "Call full_tensor() on every rank of the mesh.")
    objects = [name for name in functions if name.endswith(("_object", "_object_list"))]
    return Purpose(f"inside {objects[0]}") if objects else Purpose("in backward" if in_backward else "")


def _inside_call(stack: Stack) -> Stack:
    return tuple(takewhile(lambda frame: not is_user_frame(frame), stack))


def _fsdp_phrase(op: str, in_backward: bool) -> str:
    if op.startswith("all_gather"):
        return f"FSDP's parameter all_gather in {'backward' if in_backward else 'forward'}"
    return "FSDP's gradient reduction in backward" if "reduce" in op else "inside FSDP"


def is_join_stand_in(stack: Stack) -> bool:
    return any(frame.function == "__exit__" and frame.file.endswith("algorithms/join.py") for frame in stack)


def is_loading(stack: Stack) -> bool:
    """True if the stack shows a wait for a batch from a DataLoader's workers."""
    return any(
        frame.function == "_get_data" and frame.file.endswith("data/dataloader.py")
        for frame in _inside_call(stack)
    )


def is_implicit(stack: Stack) -> bool:
    """True if DDP, FSDP or autograd issued the operation, so that the model's own branches decide on it."""
    files = "\n".join(frame.file for frame in _inside_call(stack))
    return any(part in files for part in ("/autograd/", "/fsdp/", "nn/parallel/distributed.py"))
