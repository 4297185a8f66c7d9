"""Compares and repairs models after an abort where no notebook leads the ranks.

A model's ranks are known to be in step only when they next train it, so that is when they compare it.
"""

from __future__ import annotations

from typing import Any
from weakref import WeakSet

import torch

from nbflight.protocol.recovery import RankReport
from nbflight.protocol.replicas import Models
from nbflight.rank.abort.report import explain_differences, explain_repairs
from nbflight.rank.pytorch.private import c10d, fsdp, models
from nbflight.rank.pytorch.recovery.damage import Damage
from nbflight.rank.pytorch.recovery.inventory import Inventory
from nbflight.rank.pytorch.recovery.optimizer_steps import OptimizerSteps
from nbflight.rank.pytorch.recovery.repair import Repair, gather_states
from nbflight.rank.pytorch.recovery.replicas import describe
from nbflight.rank.recorder import warn
from nbflight.rank.session import Session
from nbflight.recording.model import DIFFERENCES


class Comparison:
    """Of the models that were there at one abort. ``report`` says what it damaged on this rank."""

    def __init__(
        self,
        session: Session,
        steps: OptimizerSteps,
        damage: Damage,
        inventory: Inventory,
        report: RankReport,
    ) -> None:
        self._session = session
        self._steps = steps
        self._damage = damage
        self._report = report
        self._uncompared: WeakSet[Any] = WeakSet([*inventory.replicas, *inventory.fsdp_states])
        self._sharing: set[tuple[int, ...] | None] = set()  # The ranks that have compared their shards.

    def before_forward(self, root: Any, model: torch.nn.Module) -> None:
        """``root`` is a DDP model, or the FSDP state of an outermost module."""
        if model.training and root in self._uncompared:
            self._uncompared.discard(root)
            if isinstance(root, torch.nn.parallel.DistributedDataParallel):
                self._compare_replicas(root)
            else:
                self._compare_shards(model)

    def _compare_replicas(self, model: Any) -> None:
        if models.is_joining(model):  # A rank that has run out of input answers only DDP's own collectives.
            return
        inventory = Inventory(self._session)
        inventory.replicas = [model]
        inventory.fsdp_states = []
        self._compare(inventory, model.process_group)

    def _compare_shards(self, model: torch.nn.Module) -> None:
        """One comparison covers all the optimizers that these ranks share."""
        group = fsdp.sharing_group(model)
        if group is not None and c10d.ranks_of(group) not in self._sharing:
            self._sharing.add(c10d.ranks_of(group))
            inventory = Inventory(self._session)
            inventory.replicas = []
            self._compare(inventory, group)

    def _compare(self, inventory: Inventory, group: Any) -> None:
        def gather(report: RankReport) -> list[Models]:
            return gather_states(describe(inventory, self._steps, report, self._damage.standing()), group)

        states = gather(self._report)
        repair = Repair(inventory, self._steps, states, group)
        repair.fix_explained_differences()
        self._damage.rule_out(repair.sound)
        if repair.done:
            states = gather(RankReport(rank=self._session.rank))
        differences = explain_differences(states, self._session.role)
        for sentence in [*explain_repairs(repair.done), *differences]:
            warn(sentence)
        self._session.post_notices(differences, DIFFERENCES)
