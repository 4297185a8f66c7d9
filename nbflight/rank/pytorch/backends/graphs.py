"""CUDA graphs that have captured an NCCL operation. NCCL's abort waits for as long as one of them lives."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any
from weakref import WeakSet

from torch.cuda import CUDAGraph

_capturing: WeakSet[CUDAGraph] = WeakSet()
_with_operations: WeakSet[CUDAGraph] = WeakSet()


def follow_capture(original: Any) -> Any:
    def capture_begin(graph: CUDAGraph, *arguments: Any, **options: Any) -> Any:
        _capturing.clear()
        _capturing.add(graph)
        return original(graph, *arguments, **options)

    return capture_begin


def note_operation() -> None:
    _with_operations.update(_capturing)


def resets() -> list[Callable[[], None]]:
    """Functions that reset those graphs. Run them in parallel with the aborts, as a replay may be stuck."""
    found = [graph.reset for graph in _with_operations]
    _with_operations.clear()
    return found
