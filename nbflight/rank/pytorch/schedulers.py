"""Lets the steps of learning-rate schedulers be undone."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch.optim import lr_scheduler

from nbflight.rank.patches import Patches

_SCHEDULED = ("lr", "momentum", "betas")

_known: WeakValueDictionary[int, Any] = WeakValueDictionary()


def follow() -> Patches:
    """Note each new scheduler. Wrapping its step instead would add a graph break to compiled code."""

    def wrap(original: Any) -> Any:
        @wraps(original)
        def init(scheduler: Any, *arguments: Any, **options: Any) -> None:
            original(scheduler, *arguments, **options)
            _known[id(scheduler)] = scheduler

        return init

    patches = Patches()
    for name in ("LRScheduler", "SequentialLR", "ChainedScheduler"):  # The last two skip the first's.
        patches.wrap(getattr(lr_scheduler, name), "__init__", wrap)
    return patches


def way_back(optimizer: Any) -> Callable[[], None]:
    """Returns what puts the optimizer's schedulers, and the settings that they change, back as now."""
    fields = [
        (vars(each), dict(vars(each))) for each in _known.values() if vars(each).get("optimizer") is optimizer
    ]
    fields += [
        (group, {key: _kept(group[key]) for key in _SCHEDULED if key in group})
        for group in optimizer.param_groups
    ]

    def go_back() -> None:
        for owner, values in fields:
            owner.update(values)

    return go_back


def _kept(value: Any) -> Any:
    """A rate that is a tensor changes in place. On a GPU, the rescue keeps it."""
    return value.clone() if isinstance(value, torch.Tensor) and value.is_cpu else value
