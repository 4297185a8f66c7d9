"""Describes this rank's models and optimizers, so that the ranks can be compared."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from functools import wraps
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary
from zlib import crc32

import torch
import torch.distributed as dist

from nbflight.masking.message import mask_message
from nbflight.protocol.recovery import RankReport
from nbflight.protocol.replicas import Models, OptimizerSummary, Replica, no_models
from nbflight.rank.patches import Patches
from nbflight.rank.pytorch.private import c10d, fsdp, models
from nbflight.rank.pytorch.recovery import schedulers
from nbflight.rank.pytorch.recovery.averages import averages_of
from nbflight.rank.pytorch.recovery.inventory import Inventory, holds_any, parameters_of, state_of
from nbflight.rank.pytorch.recovery.optimizer_steps import OptimizerSteps
from nbflight.rank.recorder import warn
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


def models_by_identity(inventory: Inventory) -> dict[str, tuple[str, Any]]:
    """Each DDP model that has a name, with that name."""
    named = inventory.named(inventory.replicas).items()
    return {_identities.get(model, name): (name, model) for name, model in named}


class Trained(NamedTuple):
    """An optimizer whose parameters are replicated or sharded."""

    name: str
    optimizer: Any
    ranks: list[int]
    model: str  # The identity of its DDP model, or "" if the parameters are sharded.


def optimizers_by_identity(inventory: Inventory, steps: OptimizerSteps) -> dict[str, Trained]:
    """The optimizers that have a name. Similar ones are told apart by the order in which they were made."""
    named = models_by_identity(inventory)
    owners = {id(each): identity for identity, (_, model) in named.items() for each in model.parameters()}
    found = {}
    alike = Counter[str]()
    for optimizer in steps.oldest_first(inventory.optimizers):
        parameters = parameters_of(optimizer)
        model = next((owners[id(each)] for each in parameters if id(each) in owners), "")
        if name := inventory.name_of(optimizer):
            group = named[model][1].process_group if model else None
            ranks = c10d.ranks_of(group) if model else fsdp.sharing_ranks(inventory.fsdp_states, parameters)
            kind = f"{model} {ranks} {type(optimizer).__name__} {len(parameters)}"
            alike[kind] += 1
            if ranks:
                found[f"{kind} {alike[kind]}"] = Trained(name, optimizer, list(ranks), model)
    return found


def replicated_optimizers(optimizers: dict[str, Trained], model: str) -> list[Any]:
    """The optimizers of a DDP model that have the same state on every rank."""
    own = (each.optimizer for _, each in sorted(optimizers.items()) if each.model == model)
    return [each for each in own if not models.is_zero(each)]


def helpers_of(inventory: Inventory, optimizer: Any) -> dict[str, Any]:
    """The optimizer's schedulers, oldest first, and then all loss scalers, by name."""
    own = [each for each in schedulers.of(optimizer) if hasattr(each, "last_epoch")]
    scalers = inventory.named([each for each in inventory.scalers if each.is_enabled()])
    return {name: each for each in own if (name := inventory.name_of(each))} | scalers


def describe(
    inventory: Inventory,
    steps: OptimizerSteps,
    report: RankReport,
    damaged: list[Any],
    is_mid_pass: bool = False,
) -> Models:
    """``report`` says what the last abort has damaged on this rank. ``damaged`` is ``Damage.standing()``."""
    try:
        return _Describer(inventory, steps, report, damaged, is_mid_pass).state()
    except Exception as error:  # An unusual model must not keep the job from going on.
        why = mask_message(f"{type(error).__name__}: {error}", {type(error).__name__.lower()})
        warn(f"[rank {report['rank']}] the models could not be compared with other ranks': {why}")
        return no_models()


class _Describer:
    def __init__(
        self,
        inventory: Inventory,
        steps: OptimizerSteps,
        report: RankReport,
        damaged: list[Any],
        is_mid_pass: bool,
    ) -> None:
        self._inventory = inventory
        self._steps = steps
        self._report = report
        self._damaged = damaged
        self._is_mid_pass = is_mid_pass
        self._rank = dist.get_rank()

    def state(self) -> Models:
        trained = optimizers_by_identity(self._inventory, self._steps)
        replicas = {
            identity: self._replica(name, model, replicated_optimizers(trained, identity))
            for identity, (name, model) in models_by_identity(self._inventory).items()
        }
        optimizers = {key: self._optimizer(each, replicas.get(each.model)) for key, each in trained.items()}
        return {"replicas": replicas, "optimizers": optimizers}

    def _are_intact(self, optimizers: list[Any]) -> bool:
        was_harmed = self._report.get("rescue_failure") or self._report.get("half_stepped")
        return not (was_harmed or any(each in self._damaged for each in optimizers))

    def _replica(self, name: str, model: Any, optimizers: list[Any]) -> Replica:
        shared: list[torch.Tensor] = [
            each for each in models.replicated(model) if isinstance(each, torch.nn.Parameter)
        ]
        tensors = shared + [tensor for each in optimizers for tensor in state_of(each, shared)]
        is_hit = holds_any(self._report.get("written_addresses", []))
        parts = [part for each in shared for part in models.plain_parts(each)]
        averages = averages_of(self._inventory, model)
        return {
            "rank": self._rank,
            "name": name,
            "ranks": dist.get_process_group_ranks(model.process_group),
            "digest": digest(tensors),
            "steps": [self._steps.count(each) for each in optimizers],
            "is_intact": self._are_intact(optimizers)
            and are_finite(parts)
            and not any(map(is_hit, map(models.storage_of, parts))),
            "steps_alone": any(map(self._steps.steps_alone, optimizers)),
            "averages": {label: digest(each.tensors) for label, each in averages.items()},
        }

    def _optimizer(self, trained: Trained, owner: Replica | None) -> OptimizerSummary:
        optimizer = trained.optimizer
        helpers = helpers_of(self._inventory, optimizer)
        scalers = [each for each in helpers.values() if not hasattr(each, "last_epoch")]
        gradients = [each.grad for each in parameters_of(optimizer) if each.grad is not None]
        parts = [part for each in gradients for part in models.plain_parts(each)]
        can_step = owner is None and not (scalers or self._is_mid_pass) and are_finite(parts)
        return {
            "rank": self._rank,
            "name": trained.name,
            "ranks": trained.ranks,
            "is_sharded": owner is None,
            "is_intact": self._are_intact([optimizer]) if owner is None else owner["is_intact"],
            "steps_alone": self._steps.steps_alone(optimizer),
            "steps": self._steps.count(optimizer),
            "last_step": self._steps.last_inputs(optimizer),
            "next_step": self._steps.inputs(optimizer) if can_step else [],
            "helper_names": list(helpers),
            "helpers": list(map(_describe, helpers.values())),
            "epochs": max((getattr(each, "last_epoch", 0) for each in helpers.values()), default=0),
            "awaits_update": self._report.get("awaits_update") or any(map(models.awaits_update, scalers)),
        }


def _describe(helper: Any) -> str:
    return f"step {helper.last_epoch}" if hasattr(helper, "last_epoch") else models.describe_scale(helper)


def are_finite(tensors: Iterable[torch.Tensor]) -> bool:
    wide = (each.detach() for each in tensors if each.is_floating_point() and each.element_size() > 1)
    return all(bool(extreme.isfinite()) for each in wide if each.numel() for extreme in each.aminmax())


def digest(tensors: Iterable[torch.Tensor]) -> int:
    return crc32(repr([_sum(part) for each in tensors for part in models.plain_parts(each)]).encode())


def _sum(tensor: torch.Tensor) -> int:
    """Sums its bits as integers that wrap. That is exact in any order and on any GPU, and copies nothing."""
    kind = _INTEGERS.get(tensor.element_size())
    return 0 if kind is None else int(tensor.detach().reshape(-1).view(kind).sum(dtype=kind))
