"""Checks that DDP's replicas are still copies of each other, and makes them so again."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any
from zlib import crc32

import torch
import torch.distributed as dist

from nbflight.rank.pytorch.inventory import Inventory, optimizer_tensors, parameters_of
from nbflight.rank.pytorch.private import models

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def fingerprints(inventory: Inventory, steps_taken: Mapping[Any, int]) -> dict[str, Any]:
    """For each named DDP model, a digest of it and its optimizers; for each sharded optimizer, its steps."""
    replicas = {}
    for name, model in _named(inventory):
        tensors = [*model.parameters()]
        tensors += [tensor for each in _optimizers(inventory, model) for tensor in optimizer_tensors(each)]
        members = dist.get_process_group_ranks(model.process_group)
        replicas[name] = {"ranks": members, "digest": crc32(repr([_sum(each) for each in tensors]).encode())}
    sharded = (
        each for each in inventory.optimizers if any(models.local(p) is not p for p in parameters_of(each))
    )
    steps = {label: steps_taken.get(each, 0) for each in sharded if (label := inventory.name_of(each))}
    return {"replicas": replicas, "steps": steps}


def _named(inventory: Inventory) -> list[tuple[str, Any]]:
    """By name, since that is the only order on which ranks agree."""
    named = {name: model for model in inventory.replicas if (name := inventory.name_of(model))}
    return sorted(named.items())


def _optimizers(inventory: Inventory, model: Any) -> list[Any]:
    own = {id(parameter) for parameter in model.parameters()}
    replicated = (each for each in inventory.optimizers if not models.is_zero(each))
    named = {name: each for each in replicated if (name := inventory.name_of(each))}
    return [each for _, each in sorted(named.items()) if any(id(p) in own for p in parameters_of(each))]


def _sum(tensor: torch.Tensor) -> int:
    """Of its bits, in integers that wrap: exact in any order and on any GPU, with no wider copy."""
    tensor = models.local(tensor).detach()
    kind = _INTEGERS.get(tensor.element_size())
    return (
        0
        if kind is None or tensor.layout is not torch.strided
        else int(tensor.reshape(-1).view(kind).sum(dtype=kind))
    )


def copy_from(source: int, inventory: Inventory) -> list[str]:
    """Every rank calls it. Returns the names of the models that were copied."""
    mine = {
        name: model
        for name, model in _named(inventory)
        if source in dist.get_process_group_ranks(model.process_group)
    }
    holders: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(holders, list(mine))
    copied = []
    for name, model in mine.items():
        if all(name in holders[rank] for rank in dist.get_process_group_ranks(model.process_group)):
            _copy(model, _optimizers(inventory, model), source)
            copied.append(name)
    return copied


def _copy(model: Any, optimizers: list[Any], source: int) -> None:
    group = model.process_group
    for tensor in (*model.parameters(), *model.buffers()):
        dense = tensor.detach().contiguous()
        dist.broadcast(dense, source, group)
        tensor.detach().copy_(dense)
    for optimizer in optimizers:
        # As an object, since a rank that took no step has no state tensors to copy into.
        box = [_on_cpu(optimizer.state_dict()) if dist.get_rank() == source else None]
        dist.broadcast_object_list(box, source, group)
        if dist.get_rank() != source:
            optimizer.load_state_dict(box[0])


def _on_cpu(saved: dict[str, Any]) -> dict[str, Any]:
    states = {
        index: {
            key: value.cpu() if isinstance(value, torch.Tensor) else value for key, value in state.items()
        }
        for index, state in saved["state"].items()
    }
    return saved | {"state": states}
