"""Names such as ``trainer.optimizer`` and ``models[1]``, for things that have no variable of their own."""

from __future__ import annotations

import gc
from types import FunctionType, ModuleType
from typing import Any

import torch

from nbflight.rank.pytorch.private import models

_MAX_DEPTH = 4  # With the variable itself.
_MAX_ITEMS = 300  # A longer container holds data.
_MAX_PATHS = 50_000  # At one depth.


def paths_from(variables: dict[str, Any]) -> dict[int, str]:
    """The shortest path to each thing, by its id. None of the user's code is run."""
    paths: dict[int, str] = {}
    level = sorted(variables.items())
    for _ in range(_MAX_DEPTH):
        inner: list[tuple[str, Any]] = []
        for path, value in level:
            if id(value) not in paths:
                paths[id(value)] = path
                if len(inner) < _MAX_PATHS:
                    inner += [(path + step, part) for step, part in _parts(value) if gc.is_tracked(part)]
        level = inner
    return paths


def _parts(value: Any) -> list[tuple[str, Any]]:
    kind = type(value)
    if issubclass(kind, type | ModuleType | FunctionType | torch.Tensor):
        return []
    if issubclass(kind, torch.optim.Optimizer) and models.is_zero(value):
        return []  # Its inner optimizer is another on each rank.
    if kind in (list, tuple):
        return [(f"[{at}]", part) for at, part in enumerate(value)] if len(value) <= _MAX_ITEMS else []
    if issubclass(kind, dict):
        items = list(dict.items(value)) if dict.__len__(value) <= _MAX_ITEMS else []
        return [(f"[{key!r}]", part) for key, part in items if type(key) in (str, int)]
    try:
        return [(f".{name}", part) for name, part in list(object.__getattribute__(value, "__dict__").items())]
    except Exception:  # It has no attributes of its own, or is a proxy.
        return []
