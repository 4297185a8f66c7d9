"""Copies models, optimizers and what belongs to them from one rank to others.

Each method issues collectives, so all ranks of the group concerned must call it with the same arguments.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from nbflight.protocol.replicas import (
    CaughtUp,
    Copied,
    CopyPlan,
    Models,
    RepairDone,
    Replica,
    complete_optimizers,
    replicas_by_model,
)
from nbflight.rank.abort import repair_plan
from nbflight.rank.pytorch.private import models
from nbflight.rank.pytorch.recovery import replicas, schedulers
from nbflight.rank.pytorch.recovery.averages import Average, averages_of
from nbflight.rank.pytorch.recovery.inventory import Inventory, parameters_of
from nbflight.rank.pytorch.recovery.optimizer_steps import OptimizerSteps

_T = TypeVar("_T")


class Repair:
    def __init__(self, inventory: Inventory, steps: OptimizerSteps, states: list[Models], group: Any) -> None:
        """``states`` has the models of each rank in ``group``."""
        self._inventory = inventory
        self._steps = steps
        self._group = group
        self._rank = dist.get_rank()
        self._own = replicas.models_by_identity(inventory)
        self._optimizers = complete_optimizers(states)
        self._trained = replicas.optimizers_by_identity(inventory, steps)
        self._models = {
            identity: copies
            for identity, copies in replicas_by_model(states).items()
            if repair_plan.is_complete(copies)
        }
        self.done: list[RepairDone] = []
        self.receivers: set[int] = set()  # The ranks that were given a model.
        self.sound: list[Any] = []  # This rank's models that are now equal to an intact replica.

    def ranks_behind(self) -> set[int]:
        """The ranks on which the repair will complete the unfinished step, and not drop it."""
        behind = {rank for each in self._optimizers.values() for rank in repair_plan.plan_catch_up(each)}
        for copies in self._models.values():
            if plan := repair_plan.plan_model(copies):
                behind |= {
                    each["rank"] for each in copies if each["rank"] in plan.receivers and each["is_intact"]
                }
        return behind

    def catch_up(self) -> None:
        """Take the step that a shard lacks. It needs the gradients still, and issues no collective."""
        for identity, each in self._optimizers.items():
            if behind := repair_plan.plan_catch_up(each):
                if self._rank in behind:
                    self._trained[identity].optimizer.step()
                self.done.append(CaughtUp(kind="caught_up", name=each[0]["name"], ranks=behind))

    def fix_explained_differences(self) -> None:
        """Copy from a rank that is plainly right, wherever the abort explains a difference."""
        for identity, copies in self._models.items():
            if identity not in self._own:
                continue
            plan = repair_plan.plan_model(copies)
            if plan is not None:
                self._copy_model(identity, plan, keeps_buffers=self._mine(copies)["is_intact"])
            intact = {each["digest"] for each in copies if each["is_intact"]}
            if plan is not None or self._mine(copies)["digest"] in intact:
                self.sound.append(self._own[identity][1])
            is_one_model = plan is not None or len({each["digest"] for each in copies}) == 1
            if is_one_model and not any(each["steps_alone"] for each in copies):
                self._copy_averages(identity, [each["rank"] for each in copies if each["is_intact"]])
        for identity, each in self._optimizers.items():
            if plan := repair_plan.plan_helpers(each):
                self._copy_helpers(identity, plan)

    def copy_all_from(self, source: int) -> None:
        for identity, copies in self._models.items():
            if identity in self._own and source in copies[0]["ranks"]:
                others = [rank for rank in copies[0]["ranks"] if rank != source]
                self._copy_model(identity, CopyPlan(source, others), keeps_buffers=False)
                self._copy_averages(identity, [source])
        for identity, each in self._optimizers.items():
            helpers = {one["rank"]: one["helpers"] for one in each}
            wanted = helpers.get(source, [])
            if others := [rank for rank, own in helpers.items() if own != wanted and len(own) == len(wanted)]:
                self._copy_helpers(identity, CopyPlan(source, others))

    def _mine(self, copies: list[Replica]) -> Replica:
        return next(each for each in copies if each["rank"] == self._rank)

    def _copy_model(self, identity: str, plan: CopyPlan, keeps_buffers: bool) -> None:
        """``keeps_buffers`` is for an intact rank, whose running statistics are its own and right."""
        name, model = self._own[identity]
        shared = models.replicated(model)
        receives = self._rank in plan.receivers
        for tensor, value in zip(shared, _broadcast(shared, plan.source, model), strict=True):
            if receives and (isinstance(tensor, torch.nn.Parameter) or not keeps_buffers):
                tensor.detach().copy_(value)
        optimizers = replicas.replicated_optimizers(self._trained, identity)
        # As objects, since a rank that took no step has no state tensors to copy into.
        box = [
            [
                (_on_cpu(each.state_dict()), self._steps.taken(each))
                for each in optimizers
                if self._rank == plan.source
            ]
        ]
        dist.broadcast_object_list(box, plan.source, model.process_group)
        replicated = set(map(id, shared))
        for optimizer, (saved, taken) in zip(optimizers if receives else (), box[0], strict=False):
            own = {
                each: optimizer.state[each] for each in parameters_of(optimizer) if id(each) not in replicated
            }
            optimizer.load_state_dict(saved)
            optimizer.state.update(own)
            self._steps.set_taken(optimizer, taken)
        self.receivers.update(plan.receivers)
        self._note_copy([name], plan, with_optimizers=bool(optimizers))

    def _copy_averages(self, identity: str, sources: list[int]) -> None:
        copies = self._models[identity]
        _, model = self._own[identity]
        for name in sorted(set.intersection(*(set(each["averages"]) for each in copies))):
            digests = {each["rank"]: each["averages"][name] for each in copies}
            if sources and len(set(digests.values())) > 1:
                average = averages_of(self._inventory, model)[name]
                distances = _gather((self._rank, average.distance()), model.process_group)
                source = min((distance, rank) for rank, distance in distances if rank in sources)[1]
                # Tensors of the model's shapes can also be each rank's own, as error feedback is.
                is_shared = (
                    list(digests.values()).count(digests[source]) > 1 or not self._mine(copies)["is_intact"]
                )
                self._copy_average(
                    name, average, source, model, is_shared, digests[self._rank] != digests[source]
                )

    def _copy_average(
        self, name: str, average: Average, source: int, model: Any, is_shared: bool, differs: bool
    ) -> None:
        values = enumerate(_broadcast(average.tensors, source, model))
        is_update = [average.could_become(at, value) for at, value in values]
        receives = differs and (is_shared or all(is_update))
        if receivers := [rank for rank, flag in _gather((self._rank, receives), model.process_group) if flag]:
            for tensor, value in zip(
                average.tensors, _broadcast(average.tensors, source, model), strict=True
            ):
                if receives:
                    tensor.detach().copy_(value)
            self._note_copy([name], CopyPlan(source, receivers))

    def _copy_helpers(self, identity: str, plan: CopyPlan) -> None:
        optimizer = self._trained[identity].optimizer if identity in self._trained else None
        helpers = replicas.helpers_of(self._inventory, optimizer)
        box: list[Any] = [None]
        if self._rank == plan.source:
            box = [
                (
                    {name: each.state_dict() for name, each in helpers.items()},
                    schedulers.settings_of(optimizer),
                )
            ]
        dist.broadcast_object_list(box, plan.source, self._group)
        saved, settings = box[0]
        if self._rank in plan.receivers:
            for helper, state in zip(helpers.values(), saved.values(), strict=True):
                helper.load_state_dict(state)
            schedulers.apply_settings(optimizer, settings)
        outermost = [name for name in saved if not any(name.startswith(f"{each}.") for each in saved)]
        self._note_copy(outermost, plan)

    def _note_copy(self, names: list[str], plan: CopyPlan, with_optimizers: bool = False) -> None:
        self.done.append(
            Copied(
                kind="copied",
                names=names,
                with_optimizers=with_optimizers,
                source=plan.source,
                ranks=plan.receivers,
            )
        )


def _broadcast(tensors: list[torch.Tensor], source: int, model: Any) -> Iterator[torch.Tensor]:
    """The source's values, one at a time, so that little memory is needed."""
    for tensor in tensors:
        value = tensor.detach().to(model.device, copy=True).contiguous()
        dist.broadcast(value, source, model.process_group)
        yield value.to(tensor.device)


def _gather(value: _T, group: Any) -> list[_T]:
    values: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group)
    return values


def gather_states(state: Models, group: Any) -> list[Models]:
    return _gather(state, group)


def _on_cpu(saved: dict[str, Any]) -> dict[str, Any]:
    states = {
        index: {
            key: value.cpu() if isinstance(value, torch.Tensor) else value for key, value in state.items()
        }
        for index, state in saved["state"].items()
    }
    return saved | {"state": states}
