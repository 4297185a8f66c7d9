"""Sees PyTorch's CUDA graphs being captured and replayed, also those of ``torch.compile``."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from nbflight.rank.cuda import driver
from nbflight.rank.patch_registry import Patch
from nbflight.rank.patches import Wrapper
from nbflight.rank.pytorch.private import c10d
from nbflight.rank.pytorch.tap.functional import CurrentWorld


def wrappers(current: CurrentWorld) -> dict[Patch, Wrapper]:
    return {
        Patch.BEGIN_CAPTURE: partial(_begin_capture, current),
        Patch.END_CAPTURE: partial(_end_capture, current),
        Patch.REPLAY_GRAPH: partial(_replay, current),
    }


def _begin_capture(current: CurrentWorld, original: Any) -> Any:
    def capture_begin(graph: torch.cuda.CUDAGraph, *arguments: Any, **options: Any) -> Any:
        result = original(graph, *arguments, **options)
        if (world := current()) is not None:
            world.session.guarded(world.session.graphs.begin_capture, graph)
        return result

    return c10d.untraced(capture_begin)


def _end_capture(current: CurrentWorld, original: Any) -> Any:
    def capture_end(graph: torch.cuda.CUDAGraph, *arguments: Any, **options: Any) -> Any:
        if (world := current()) is not None:
            world.session.guarded(world.session.graphs.end_capture)
        return original(graph, *arguments, **options)

    return c10d.untraced(capture_end)


def _replay(current: CurrentWorld, original: Any) -> Any:
    def replay(graph: torch.cuda.CUDAGraph, *arguments: Any, **options: Any) -> Any:
        world = current()
        if world is None or not world.session.graphs.has_operations(graph):
            return original(graph, *arguments, **options)
        gpu = world.session.gpu or driver.gpu(torch.cuda.current_device())
        launch = partial(original, graph, *arguments, **options)
        return world.session.graphs.replay(graph, gpu, c10d.current_stream(gpu.index), launch)

    return c10d.untraced(replay)
