"""Lets the steps of learning-rate schedulers be undone."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch.optim import lr_scheduler

from nbflight.rank.patches import Patches

_SCHEDULED = ("lr", "momentum", "betas")


def follow(before_step: Callable[[Any], None]) -> Patches:
    def wrap(original: Any) -> Any:
        @wraps(original)
        def step(scheduler: Any, *arguments: Any, **options: Any) -> Any:
            if not torch.compiler.is_compiling():
                before_step(scheduler)
            return original(scheduler, *arguments, **options)

        return step

    patches = Patches()
    for kind in vars(lr_scheduler).values():
        if isinstance(kind, type) and issubclass(kind, lr_scheduler.LRScheduler) and "step" in vars(kind):
            patches.wrap(kind, "step", wrap)
    return patches


def way_back(scheduler: Any) -> Callable[[], None]:
    """Returns what puts the scheduler, and the settings of its optimizer, back as they are now."""
    fields = dict(vars(scheduler))
    settings = [
        (group, {key: _kept(group[key]) for key in _SCHEDULED if key in group})
        for group in scheduler.optimizer.param_groups
    ]

    def go_back() -> None:
        vars(scheduler).update(fields)
        for group, values in settings:
            group.update(values)

    return go_back


def _kept(value: Any) -> Any:
    """A rate that is a tensor changes in place. On a GPU, the rescue keeps it."""
    return value.clone() if isinstance(value, torch.Tensor) and value.is_cpu else value
