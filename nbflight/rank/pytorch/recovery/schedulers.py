"""Lets the steps of learning-rate schedulers be undone."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from functools import wraps
from typing import Any
from weakref import WeakValueDictionary, ref

import torch
from torch.optim import lr_scheduler

from nbflight.rank.patches import Patches

_SCHEDULED = ("lr", "momentum", "betas")
_LINKS = ("optimizer", "_schedulers")

_known: WeakValueDictionary[int, Any] = WeakValueDictionary()
_numbers = itertools.count()


def follow() -> Patches:
    """Note each new scheduler. Wrapping its step instead would add a graph break to compiled code."""

    def wrap(original: Any) -> Any:
        @wraps(original)
        def init(scheduler: Any, *arguments: Any, **options: Any) -> None:
            original(scheduler, *arguments, **options)
            _known[next(_numbers)] = scheduler

        return init

    patches = Patches()
    for name in ("LRScheduler", "SequentialLR", "ChainedScheduler"):  # The last two skip the first's.
        patches.wrap(getattr(lr_scheduler, name), "__init__", wrap)
    return patches


def of(optimizer: Any) -> list[Any]:
    """Its schedulers, oldest first."""
    return [each for each in _known.values() if vars(each).get("optimizer") is optimizer]


class Saved:
    """An optimizer's schedulers, and what they change, as they are now. It keeps none of them alive."""

    def __init__(self, optimizer: Any) -> None:
        self._schedulers = [
            (ref(each), {name: value for name, value in vars(each).items() if name not in _LINKS})
            for each in of(optimizer)
        ]
        self._groups = _settings(optimizer, _kept)

    def put_back(self, optimizer: Any) -> None:
        for scheduler, fields in self._schedulers:
            if (alive := scheduler()) is not None:
                vars(alive).update(fields)
        for group, settings in zip(optimizer.param_groups, self._groups, strict=False):
            group.update(settings)


def settings_of(optimizer: Any) -> list[dict[str, Any]]:
    """What schedulers change in each group of parameters, in a form that can be sent to another rank."""
    return _settings(optimizer, lambda value: value.cpu() if torch.is_tensor(value) else value)


def _settings(optimizer: Any, copy: Callable[[Any], Any]) -> list[dict[str, Any]]:
    return [{key: copy(group[key]) for key in _SCHEDULED if key in group} for group in optimizer.param_groups]


def apply_settings(optimizer: Any, settings: list[dict[str, Any]]) -> None:
    for group, values in zip(optimizer.param_groups, settings, strict=True):
        for key, value in values.items():
            group[key] = group[key].copy_(value) if torch.is_tensor(group.get(key)) else value


def _kept(value: Any) -> Any:
    """A rate that is a tensor changes in place. On a GPU, the rescue keeps it."""
    return value.clone() if isinstance(value, torch.Tensor) and value.is_cpu else value
