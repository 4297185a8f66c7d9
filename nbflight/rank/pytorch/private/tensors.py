"""What the value checks need to look at tensors without being noticed."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from nbflight.rank import stacks

_C: Any = torch._C
_GRAPH_TREES = "torch._inductor.cudagraph_trees"


@contextmanager
def unobserved() -> Iterator[None]:
    """Within it, operators pass by autograd, autocast and the user's TorchFunctionMode."""
    had_gradients = torch.is_grad_enabled()
    _C._set_grad_enabled(False)
    try:
        with _C.DisableTorchFunction(), _C._DisableAutocast():
            yield
    finally:
        _C._set_grad_enabled(had_gradients)


def norms(tensors: list[torch.Tensor], dtype: torch.dtype) -> Sequence[torch.Tensor]:
    """In one kernel, on a GPU."""
    return torch._foreach_norm(tensors, 2, dtype)


def is_capturing() -> bool:
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


def is_warming_up_graph() -> bool:
    """Before torch.compile captures a CUDA graph it runs it once, and raises for any tensor left over."""
    frames = stacks.outwards(sys._getframe(1)) if _GRAPH_TREES in sys.modules else ()
    return any(frame.f_globals.get("__name__") == _GRAPH_TREES for frame in frames)


def is_in_backward() -> bool:
    return bool(_C._current_graph_task_id() != -1)


def is_product(tensor: torch.Tensor) -> bool:
    return type(tensor.grad_fn).__name__.startswith("MulBackward")


def random_state(gpu: int | None) -> int:
    """Changes when a random number is drawn. It waits for no GPU."""
    offset = 0 if gpu is None else torch.cuda.default_generators[gpu].get_offset()
    return hash((torch.default_generator.get_state().numpy().tobytes(), offset))
