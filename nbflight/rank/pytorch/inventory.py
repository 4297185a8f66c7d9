"""Finds the models and optimizers in this process, and the names that the user has for things."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import torch
from torch.amp.grad_scaler import GradScaler
from torch.nn.parallel import DistributedDataParallel
from torch.optim.lr_scheduler import LRScheduler

from nbflight.rank.pytorch.paths import paths_from
from nbflight.rank.pytorch.private import c10d, models


class Inventory:
    def __init__(self, namespace: dict[str, Any]) -> None:
        # By type and not isinstance, which would run the __class__ of every proxy in the process.
        everything, schedules = gc.get_objects(), models.schedule_kinds()
        wanted = {kind for kind in set(map(type, everything)) if issubclass(kind, (*_KINDS, *schedules))}
        found = [thing for thing in everything if type(thing) in wanted]
        self.modules = [thing for thing in found if isinstance(thing, torch.nn.Module)]
        self.optimizers = [
            thing for thing in found if "param_groups" in vars(thing) and "state" in vars(thing)
        ]
        self.scalers = [thing for thing in found if isinstance(thing, GradScaler)]
        self.schedulers = [thing for thing in found if isinstance(thing, LRScheduler)]
        self.pipelines = [thing for thing in found if isinstance(thing, schedules)]
        self.replicas = [
            model
            for model in self.modules
            if isinstance(model, DistributedDataParallel)
            and "reducer" in vars(model)
            and c10d.ranks_of(model.process_group) is not None  # Its group may have been destroyed.
        ]
        self.fsdp_states = [state for state in map(models.fsdp_state, self.modules) if state is not None]
        self.variables = {name: value for name, value in list(namespace.items()) if not name.startswith("_")}

    def name_of(self, thing: Any) -> str | None:
        """Its variable, that of a model which contains it, as a compiled one does, or else a path to it."""
        for name, value in self.variables.items():
            if value is thing:
                return name
        holders = (name for name, value in self.variables.items() if issubclass(type(value), torch.nn.Module))
        held = (name for name in holders if thing in self.variables[name].modules())
        return next(held, None) or self._paths.get(id(thing))

    @cached_property
    def _paths(self) -> dict[int, str]:
        return paths_from(self.variables)

    def named(self, things: list[Any]) -> dict[str, Any]:
        """Those that have a name, by name, since that is the only order on which ranks agree."""
        return dict(sorted({name: thing for thing in things if (name := self.name_of(thing))}.items()))

    def state(self) -> list[torch.Tensor]:
        """Parameters, buffers, optimizer state and loss scales."""
        tensors = [tensor for module in self.modules for tensor in models.own_tensors(module).values()]
        tensors += [shard for state in self.fsdp_states for shard in models.shards(state)]
        for optimizer in self.optimizers:
            parameters = parameters_of(optimizer)
            tensors += [*parameters, *state_of(optimizer, parameters), *_tensors_in(optimizer.param_groups)]
        tensors += [tensor for scaler in self.scalers for tensor in models.scaler_tensors(scaler)]
        return [tensor for tensor in map(models.local, tensors) if _has_storage(tensor)]

    def names_at(self, addresses: list[int]) -> list[str]:
        """The variables that hold a tensor at one of these addresses."""

        def is_hit(tensor: torch.Tensor) -> bool:
            storage = tensor.untyped_storage()
            return any(0 <= address - storage.data_ptr() < storage.nbytes() for address in addresses)

        return [
            name
            for name, value in self.variables.items()
            if any(is_hit(tensor) for tensor in map(models.local, _tensors_in(value)) if _has_storage(tensor))
        ]


_KINDS = (torch.nn.Module, torch.optim.Optimizer, GradScaler, LRScheduler)
_MAX_ITEMS = 10_000


def parameters_of(optimizer: Any) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def state_of(optimizer: Any, parameters: list[torch.Tensor]) -> list[torch.Tensor]:
    return [tensor for each in parameters for tensor in _tensors_in(optimizer.state.get(each, {}))]


def _tensors_in(value: Any, depth: int = 2) -> Iterator[torch.Tensor]:
    kind = type(value)
    if issubclass(kind, torch.Tensor):
        yield value
    elif issubclass(kind, torch.nn.Module):
        yield from (tensor for module in value.modules() for tensor in models.own_tensors(module).values())
    elif depth and issubclass(kind, list | tuple | dict) and len(value) <= _MAX_ITEMS:
        for item in list(value.values() if isinstance(value, dict) else value):
            yield from _tensors_in(item, depth - 1)


def _has_storage(tensor: torch.Tensor) -> bool:
    plain = type(tensor) in (torch.Tensor, torch.nn.Parameter)
    return plain and tensor.layout is torch.strided and not tensor.is_meta
