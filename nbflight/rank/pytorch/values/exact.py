"""``%flight check``: reads every byte of the models that the user's variables lead to."""

from __future__ import annotations

from collections import defaultdict
from hashlib import sha256
from typing import Any

import torch

from nbflight.masking.message import mask_keys
from nbflight.protocol.checks import Checked, Copy
from nbflight.rank.pytorch.private import c10d, fsdp, models
from nbflight.rank.pytorch.recovery.inventory import Inventory, state_of
from nbflight.rank.pytorch.recovery.replicas import models_by_identity

_CHUNK_BYTES = 1 << 26


def check(inventory: Inventory, rank: int) -> Checked:
    reach = inventory.reach.found.values()
    found = {id(each): (each, path) for each, path in reach if _is_parameter(each)}
    copies = []
    for identity, (name, model) in models_by_identity(inventory).items():
        ignored = set(map(id, models.ignored_parameters(model))) - set(
            map(id, models.reduced_parameters(model))
        )
        digests = {key: _digest(it) for key, it in model.module.named_parameters() if id(it) not in ignored}
        ranks = list(c10d.ranks_of(model.process_group) or ())
        copies.append(
            Copy(identity=identity, name=mask_keys(name), ranks=ranks, is_ddp=True, digests=digests)
        )
    flat = {at: ranks for state in inventory.fsdp_states for at, ranks in fsdp.flat_replicas(state)}
    on_meshes: dict[tuple[str, tuple[int, ...]], dict[str, str]] = defaultdict(dict)
    for parameter, path in found.values():
        replicas = flat.get(id(parameter)) or models.replica_ranks(parameter) or ()
        if len(replicas) > 1:
            on_meshes[mask_keys(path.holder()), replicas][mask_keys(str(path))] = _digest(parameter)
    copies += [
        Copy(identity=f"{name} {replicas}", name=name, ranks=list(replicas), is_ddp=False, digests=digests)
        for (name, replicas), digests in on_meshes.items()
    ]
    nonfinite = defaultdict(list)
    for parameter, path in found.values():
        state = [tensor for optimizer in inventory.optimizers for tensor in state_of(optimizer, [parameter])]
        gradients = [] if parameter.grad is None else [parameter.grad]
        for part, tensors in (("weights", [parameter]), ("gradients", gradients), ("optimizer state", state)):
            if not all(_is_finite(each) for tensor in tensors for each in _parts(tensor)):
                nonfinite[part].append(mask_keys(str(path)))
    return Checked(rank=rank, copies=copies, parameters=len(found), nonfinite=dict(nonfinite))


def _is_parameter(value: object) -> bool:
    return issubclass(type(value), torch.Tensor) and isinstance(value, torch.nn.Parameter)


def _parts(tensor: Any) -> list[torch.Tensor]:
    parts = models.plain_parts(tensor)
    return [part.detach() for part in parts if part.numel() and models.storage_of(part).nbytes()]


def _is_finite(tensor: torch.Tensor) -> bool:
    is_wide = tensor.is_floating_point() and tensor.element_size() > 1
    return not is_wide or all(bool(extreme.isfinite()) for extreme in tensor.aminmax())


def _digest(tensor: Any) -> str:
    digest = sha256()
    for part in _parts(tensor):
        for chunk in part.contiguous().reshape(-1).view(torch.uint8).split(_CHUNK_BYTES):
            digest.update(chunk.cpu().numpy().data)
    return digest.hexdigest()
