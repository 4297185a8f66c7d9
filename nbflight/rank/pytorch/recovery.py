"""Keeps a rank's models and optimizers whole through an abort, and reports what it could not keep."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.nn.modules.module import register_module_forward_pre_hook

from nbflight.rank import aftermath
from nbflight.rank.pytorch import replicas
from nbflight.rank.pytorch.inventory import Inventory, parameters_of
from nbflight.rank.pytorch.optimizer_steps import OptimizerSteps
from nbflight.rank.pytorch.private import c10d, models
from nbflight.rank.pytorch.rescue import Rescue, Snapshot
from nbflight.rank.pytorch.saving import wait_before_saving
from nbflight.rank.recorder import warn
from nbflight.rank.session import Session


class Recovery:
    def __init__(self, session: Session, between_steps: Callable[[], None]) -> None:
        self._session = session
        self.steps = OptimizerSteps(session, between_steps)
        self.report: dict[str, Any] | None = None  # Of the last abort, until the models are mended.
        self._snapshot: Snapshot | None = None
        self._failure = ""
        self._was_in_step = False
        self.graphs_reset = 0
        self._hook: Any = None
        self._inventory: Inventory | None = None
        # The models that the last reset left their buckets, with when the rank had last changed its state.
        self._kept_buckets: WeakKeyDictionary[Any, int] = WeakKeyDictionary()
        self._patches = replicas.follow(session)
        wait_before_saving()

    def close(self) -> None:
        self.steps.close()
        self._patches.undo()
        self._remove_hook()

    def inventory(self) -> Inventory:
        """Searching the heap is slow, so one search serves from the restoring to the mending."""
        self._inventory = self._inventory or Inventory(self._session.namespace)
        return self._inventory

    def rescue(self, has_other_device: bool) -> None:
        """Only a rank with an operation open on its device can have work queued behind the hang."""
        self._was_in_step = self.steps.is_between_closures()
        if has_other_device:
            self._failure = "only CUDA memory can be copied during a hang"
            return
        self._session.tracker.poll()
        if self.steps.frozen or not self._session.tracker.busy:
            return
        copying = Rescue(self._session, self.steps)
        copying.start()
        self._snapshot, self._failure = copying.outcome()
        self.steps.frozen = True

    def restore(self, written: list[int]) -> None:
        session = self._session
        self._inventory = None
        inventory = self.inventory()
        report = self.report or {"rank": session.rank, "written": [], "rescued": 0, "undone": 0, "lost": ""}
        report["written"] = sorted({*report["written"], *inventory.names_at(written)})
        if self._snapshot is not None:
            self._snapshot.put_back()
            report["rescued"] = self._snapshot.size
            report["undone"] += self.steps.undo_queued()
        elif self._failure:
            held = (inventory.name_of(thing) for thing in inventory.variables.values() if _holds_state(thing))
            report["lost"], report["at_risk"] = self._failure, sorted(set(filter(None, held)))
        if self._was_in_step or self.steps.is_stepping(sys._getframe()):
            report["half_stepped"] = True
        report["queued"] = self.steps.frozen
        self._snapshot, self._failure, self.steps.frozen, self.report = None, "", False, report
        if not session.has_cells and self._hook is None:
            # A script that catches Aborted gives no other sign that the aborted step has been left.
            self._hook = register_module_forward_pre_hook(self._mend_script)

    @c10d.untraced
    def _mend_script(self, *_: Any) -> None:
        if torch.compiler.is_compiling():  # It is being traced as part of the program's own function.
            return
        # The pass may be an evaluation, and buckets made in inference mode could never be trained with.
        with torch.inference_mode(False):
            report = self.mend()
        for sentence in aftermath.explain([report]):
            warn(sentence)

    def _remove_hook(self) -> None:
        if self._hook is not None:
            self._hook.remove()
            self._hook = None

    def is_settled(self, model: Any) -> bool:
        """A reset has DDP arrange its buckets once more, but nothing has changed until another cell runs."""
        return (
            models.is_settled(model)
            or self._kept_buckets.get(model) == self._session.status.fields["since_ns"]
        )

    def mend(self, unsettled: set[str] | None = None) -> dict[str, Any]:
        """Drop the step that was under way. Call it once the program has left that step.

        ``unsettled`` has the likeness of each DDP model that is not settled on some rank, if that is known.
        """
        self._remove_hook()
        report, self.report = self.report or {"rank": self._session.rank}, None
        inventory, report["unmended"] = self.inventory(), []
        self._inventory = None
        settled = [
            model
            for model in inventory.replicas
            if unsettled is not None and models.likeness(model) not in unsettled
        ]
        self._kept_buckets = WeakKeyDictionary(
            dict.fromkeys(settled, self._session.status.fields["since_ns"])
        )
        resets: list[Any] = [(model, models.reset_ddp, (model in settled,)) for model in inventory.replicas]
        resets += [(model, models.check_hooks, ()) for model in inventory.named(inventory.replicas).values()]
        resets += [(schedule, models.reset_schedule, ()) for schedule in inventory.pipelines]
        resets += [(state, models.reset_fsdp, ()) for state in inventory.fsdp_states]
        resets += [(scaler, models.reset_scaler, (inventory.optimizers,)) for scaler in inventory.scalers]
        for thing, reset, arguments in resets:
            try:
                reset(thing, *arguments)
            except Exception as error:
                report["unmended"].append(f"{inventory.name_of(thing) or type(thing).__name__} ({error})")
        parameters: list[torch.Tensor] = [each for model in inventory.replicas for each in model.parameters()]
        parameters += [each for optimizer in inventory.optimizers for each in parameters_of(optimizer)]
        report["graphs"], self.graphs_reset = bool(self.graphs_reset), 0
        report["gradients"] = any(parameter.grad is not None for parameter in parameters)
        for parameter in parameters:
            parameter.grad = None
        return report


def _holds_state(thing: Any) -> bool:
    return issubclass(type(thing), torch.nn.Module | torch.optim.Optimizer)
