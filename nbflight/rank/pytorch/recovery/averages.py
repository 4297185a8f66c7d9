"""Finds copies of a model that follow it, such as an EMA, among the user's variables."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch.nn.parallel import DistributedDataParallel

from nbflight.rank.pytorch.private import models
from nbflight.rank.pytorch.recovery.inventory import Inventory

_ROUNDING = 4  # In units of the last place.


class Average(NamedTuple):
    tensors: list[torch.Tensor]
    pairs: dict[int, torch.nn.Parameter]  # For a place in ``tensors``, the parameter that it follows.

    def distance(self) -> float:
        """How far the copy is from the model. Each update brings it closer."""
        gaps = (self.tensors[at].detach() - self._parameter(at) for at in self.pairs)
        return sum(float(gap.abs().sum(dtype=torch.float64)) for gap in gaps)

    def could_become(self, at: int, value: torch.Tensor) -> bool:
        """True if ``value`` lies between that tensor and its parameter, as the result of an update does."""
        if at not in self.pairs:
            return True
        own = self.tensors[at].detach()
        parameter = self._parameter(at)
        slack = _ROUNDING * torch.finfo(own.dtype).eps * torch.maximum(own.abs(), parameter.abs())
        low, high = torch.minimum(own, parameter) - slack, torch.maximum(own, parameter) + slack
        return bool(((low <= value) & (value <= high)).all())

    def _parameter(self, at: int) -> torch.Tensor:
        return self.pairs[at].detach().to(self.tensors[at])


def averages_of(inventory: Inventory, model: Any) -> dict[str, Average]:
    """By name: each module, list or dictionary whose tensors have the shapes of the model's, in order."""
    parameters = list(model.parameters())
    layouts = [parameters, [each for each in parameters if each.requires_grad], models.saved_tensors(model)]
    taken = {models.storage_of(part).data_ptr() for each in parameters for part in models.plain_parts(each)}
    found: dict[str, Average] = {}
    for value, path in inventory.reach.found.values():
        followers, extras = _contents(value, len(layouts[2]))
        layout = next((each for each in layouts if _are_alike(followers, each)), None)
        if layout and taken.isdisjoint(
            addresses := [models.storage_of(each).data_ptr() for each in followers]
        ):
            taken.update(addresses)
            pairs = {at: each for at, each in enumerate(layout) if isinstance(each, torch.nn.Parameter)}
            found.setdefault(str(path), Average([*followers, *extras], pairs))
    return found


def _contents(value: Any, most: int) -> tuple[list[Any], list[torch.Tensor]]:
    """The values in it that may be copies of a model's parameters, and its buffers."""
    kind = type(value)
    if issubclass(kind, torch.nn.Module) and "_parameters" in vars(value):
        is_replicated = issubclass(kind, DistributedDataParallel)
        return ([], []) if is_replicated else (list(value.parameters()), list(value.buffers()))
    if issubclass(kind, dict) and dict.__len__(value) <= most:
        return list(dict.values(value)), []
    return (list(value), []) if kind in (list, tuple) and len(value) <= most else ([], [])


def _are_alike(some: list[Any], others: list[torch.Tensor]) -> bool:
    return len(some) == len(others) and all(
        type(one) in (torch.Tensor, torch.nn.Parameter)
        and one.layout is torch.strided
        and (one.shape, one.is_floating_point(), one.is_meta)
        == (other.shape, other.is_floating_point(), False)
        and (one.is_floating_point() or not isinstance(other, torch.nn.Parameter))
        for one, other in zip(some, others, strict=True)
    )
