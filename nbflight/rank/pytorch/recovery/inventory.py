"""Finds the models and optimizers in this process, and the names that the user has for things."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import chain, compress, starmap
from typing import Any

import torch
from torch.amp.grad_scaler import GradScaler
from torch.nn.parallel import DistributedDataParallel

from nbflight.rank.abort.reach import names_of, spans_any, variables_of
from nbflight.rank.pytorch.private import c10d, fsdp, models
from nbflight.rank.pytorch.recovery.reach import TensorReach
from nbflight.rank.session import Session

_KINDS = (torch.nn.Module, torch.optim.Optimizer, GradScaler)


def _instances_of(bases: tuple[type, ...]) -> list[Any]:
    """By type and not isinstance, which would run the ``__class__`` of every proxy in the process."""
    kinds = list(bases)
    for kind in kinds:
        kinds += type.__subclasses__(kind)
    wanted = set(map(object.__hash__, kinds))
    # The list of all objects holds tuples that other threads are still filling, and they would raise
    # SystemError. So these lazy steps fill, filter and empty it in one call into C, with no thread switch.
    everything: list[object] = []
    fill: Iterator[None] = filter(None, map(everything.extend, starmap(gc.get_objects, [()])))
    pick = compress(everything, map(wanted.__contains__, map(object.__hash__, map(type, everything))))
    empty: Iterator[None] = iter(everything.clear, None)
    return list(chain(fill, pick, empty))


class Inventory:
    def __init__(self, session: Session) -> None:
        schedules = models.schedule_kinds()
        found = _instances_of((*_KINDS, *schedules))
        self.modules = [thing for thing in found if isinstance(thing, torch.nn.Module)]
        self.optimizers = [
            thing for thing in found if "param_groups" in vars(thing) and "state" in vars(thing)
        ]
        self.scalers = [thing for thing in found if isinstance(thing, GradScaler)]
        self.pipelines = [thing for thing in found if isinstance(thing, schedules)]
        self.replicas = [
            model
            for model in self.modules
            if isinstance(model, DistributedDataParallel)
            and "reducer" in vars(model)
            and c10d.ranks_of(model.process_group) is not None  # Its group may have been destroyed.
        ]
        self.fsdp_states = [state for state in map(fsdp.state_of, self.modules) if state is not None]
        self._session = session

    @cached_property
    def reach(self) -> TensorReach:
        return TensorReach(variables_of(self._session))

    @cached_property
    def pinned(self) -> list[torch.Tensor]:
        """The variables' pinned tensors, without FSDP's offloaded shards: the GPU only reads those."""
        if (gpu := self._session.gpu) is None:
            return []
        shards = (each for state in self.fsdp_states for each in fsdp.shards(state))
        offloaded = {
            models.storage_of(part).data_ptr() for each in shards for part in models.plain_parts(each)
        }
        return [
            tensor
            for tensor, _ in self.reach.tensors()
            if (storage := models.storage_of(tensor)).device.type == "cpu"
            and storage.data_ptr() not in offloaded
            and gpu.can_reach(storage.data_ptr())
        ]

    def name_of(self, thing: Any) -> str | None:
        """The shortest path from a variable to it. A compiled model has its wrapper's name."""
        path = self.reach.path_to(thing)
        return None if path is None else str(path).removesuffix("._orig_mod")

    def named(self, things: list[Any]) -> dict[str, Any]:
        """Those that have a name, by name, since that is the only order on which ranks agree."""
        return dict(sorted({name: thing for thing in things if (name := self.name_of(thing))}.items()))

    def state(self) -> list[torch.Tensor]:
        """Parameters, buffers, optimizer state and loss scales, whether or not a variable leads to them."""
        tensors = [tensor for module in self.modules for tensor in models.own_tensors(module).values()]
        tensors += [shard for state in self.fsdp_states for shard in fsdp.shards(state)]
        for optimizer in self.optimizers:
            parameters = parameters_of(optimizer)
            tensors += [*parameters, *state_of(optimizer, parameters), *_tensors_in(optimizer.param_groups)]
        tensors += [tensor for scaler in self.scalers for tensor in models.scaler_tensors(scaler)]
        return [part for tensor in tensors for part in models.plain_parts(tensor)]


def names_of_tensors(reach: TensorReach, is_meant: Callable[[torch.UntypedStorage], bool]) -> list[str]:
    return names_of(path for tensor, path in reach.tensors() if is_meant(models.storage_of(tensor)))


def holds_any(addresses: list[int]) -> Callable[[torch.UntypedStorage], bool]:
    spans = spans_any(addresses)
    return lambda storage: spans(storage.data_ptr(), storage.nbytes())


def parameters_of(optimizer: Any) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def state_of(optimizer: Any, parameters: list[torch.Tensor]) -> list[torch.Tensor]:
    return [tensor for each in parameters for tensor in _tensors_in(optimizer.state.get(each, {}))]


def _tensors_in(value: Any, depth: int = 2) -> Iterator[torch.Tensor]:
    kind = type(value)
    if issubclass(kind, torch.Tensor):
        yield value
    elif depth and issubclass(kind, list | tuple | dict):
        for item in list(value.values() if isinstance(value, dict) else value):
            yield from _tensors_in(item, depth - 1)
