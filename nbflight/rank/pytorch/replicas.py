"""Checks that DDP's replicas are still copies of each other, and makes them so again."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from functools import wraps
from typing import Any
from weakref import WeakKeyDictionary
from zlib import crc32

import torch
import torch.distributed as dist

from nbflight.rank.patches import Patches
from nbflight.rank.pytorch.inventory import Inventory, parameters_of, state_of
from nbflight.rank.pytorch.private import c10d, models
from nbflight.rank.session import Session

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_identities: WeakKeyDictionary[Any, str] = WeakKeyDictionary()


def follow(session: Session) -> Patches:
    """Number DDP models as their ranks make them. A loop's variable may hold another one on each rank."""
    made: Counter[str] = Counter()

    def number(original: Any) -> Any:
        @wraps(original)
        def init(model: Any, *arguments: Any, **options: Any) -> None:
            original(model, *arguments, **options)
            makers = f"{session.epoch} {c10d.ranks_of(model.process_group)}"
            made[makers] += 1
            _identities[model] = f"{makers} {made[makers]}"

        return init

    patches = Patches()
    patches.wrap(torch.nn.parallel.DistributedDataParallel, "__init__", number)
    return patches


def fingerprints(inventory: Inventory, steps_taken: Mapping[Any, int]) -> dict[str, Any]:
    """For each named DDP model, a digest of it and its optimizers; for each sharded optimizer, its steps."""
    replicas = {}
    for name, model in inventory.named(inventory.replicas).items():
        shared: list[torch.Tensor] = [
            each for each in models.replicated(model) if isinstance(each, torch.nn.Parameter)
        ]
        tensors = shared + [
            tensor for each in _optimizers(inventory, model) for tensor in state_of(each, shared)
        ]
        members = dist.get_process_group_ranks(model.process_group)
        digest = crc32(repr([_sum(each) for each in tensors]).encode())
        replicas[name] = {"identity": _identities.get(model, name), "ranks": members, "digest": digest}
    sharded = (
        each for each in inventory.optimizers if any(models.local(p) is not p for p in parameters_of(each))
    )
    steps = {label: steps_taken.get(each, 0) for each in sharded if (label := inventory.name_of(each))}
    return {"replicas": replicas, "steps": steps, "helpers": _helpers(inventory)}


def _helpers(inventory: Inventory) -> dict[str, str]:
    """Ranks whose schedulers or loss scales differ would drift apart from the next step on."""
    schedulers = inventory.named(inventory.schedulers).items()
    places = {name: f"step {each.last_epoch}" for name, each in schedulers if hasattr(each, "last_epoch")}
    return places | {name: models.describe_scale(each) for name, each in _scalers(inventory).items()}


def _scalers(inventory: Inventory) -> dict[str, Any]:
    return inventory.named([scaler for scaler in inventory.scalers if scaler.is_enabled()])


def _optimizers(inventory: Inventory, model: Any) -> list[Any]:
    own = {id(parameter) for parameter in model.parameters()}
    replicated = inventory.named([each for each in inventory.optimizers if not models.is_zero(each)])
    return [each for each in replicated.values() if any(id(p) in own for p in parameters_of(each))]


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
    """Every rank calls it. Returns a sentence for each model that was copied."""
    mine = {
        _identities.get(model, name): (name, model)
        for name, model in inventory.named(inventory.replicas).items()
        if source in dist.get_process_group_ranks(model.process_group)
    }
    holders: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(holders, list(mine))
    copied = []
    for identity, (name, model) in sorted(mine.items()):
        if all(identity in holders[rank] for rank in dist.get_process_group_ranks(model.process_group)):
            optimizers = _optimizers(inventory, model)
            schedulers = [each for each in inventory.schedulers if vars(each).get("optimizer") in optimizers]
            _copy(model, optimizers, source)
            _copy_helpers(inventory.named(schedulers) | _scalers(inventory), source, model.process_group)
            what = "and its optimizers are" if optimizers else "is"
            copied.append(f"`{name}` {what} now as on rank {source}.")
    return copied


def _copy(model: Any, optimizers: list[Any], source: int) -> None:
    group, shared = model.process_group, {id(each): each for each in models.replicated(model)}
    for tensor in shared.values():
        dense = tensor.detach().contiguous()
        dist.broadcast(dense, source, group)
        tensor.detach().copy_(dense)
    for optimizer in optimizers:
        # As an object, since a rank that took no step has no state tensors to copy into.
        box = [_on_cpu(optimizer.state_dict()) if dist.get_rank() == source else None]
        dist.broadcast_object_list(box, source, group)
        if dist.get_rank() != source:
            own = {each: optimizer.state[each] for each in parameters_of(optimizer) if id(each) not in shared}
            optimizer.load_state_dict(box[0])
            optimizer.state.update(own)


def _copy_helpers(helpers: dict[str, Any], source: int, group: Any) -> None:
    box = [{name: helper.state_dict() for name, helper in helpers.items()}]
    dist.broadcast_object_list(box, source, group)
    for name in helpers.keys() & box[0].keys():
        helpers[name].load_state_dict(box[0][name])


def _on_cpu(saved: dict[str, Any]) -> dict[str, Any]:
    states = {
        index: {
            key: value.cpu() if isinstance(value, torch.Tensor) else value for key, value in state.items()
        }
        for index, state in saved["state"].items()
    }
    return saved | {"state": states}
