"""Keeps a rank's models and optimizers intact through an abort, and reports what it could not keep."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from typing import Any
from weakref import WeakSet

import torch
from torch.nn.modules.module import register_module_forward_pre_hook

from nbflight.masking.message import mask_message
from nbflight.protocol.recovery import RankReport
from nbflight.protocol.replicas import Models
from nbflight.rank.abort.counters import all_counters
from nbflight.rank.abort.reach import variables_of
from nbflight.rank.cuda.driver import CudaError
from nbflight.rank.pytorch.backends.raw_communicators import RawCommunicators
from nbflight.rank.pytorch.private import c10d, fsdp, models
from nbflight.rank.pytorch.recovery import replicas
from nbflight.rank.pytorch.recovery.comparison import Comparison
from nbflight.rank.pytorch.recovery.damage import Damage
from nbflight.rank.pytorch.recovery.inventory import Inventory, holds_any, names_of_tensors, parameters_of
from nbflight.rank.pytorch.recovery.optimizer_steps import OptimizerSteps
from nbflight.rank.pytorch.recovery.reach import TensorReach
from nbflight.rank.pytorch.recovery.snapshot import Snapshot
from nbflight.rank.pytorch.recovery.training import Training
from nbflight.rank.pytorch.saving import wait_before_saving
from nbflight.rank.recorder import warn
from nbflight.rank.session import Session

_MISSED_HOLD = "the other ranks were aborted before this one had saved its tensors"


class Recovery:
    def __init__(self, session: Session, between_steps: Callable[[], None]) -> None:
        self._session = session
        self.training = Training(session, self._before_forward)
        self.steps = OptimizerSteps(session, self.training, between_steps)
        self.damage = Damage(session.rank)
        self.report: RankReport | None = None  # Of the last abort, until the models are reset.
        self._snapshot: Snapshot | None = None
        self._failure = ""
        self._untrusted_from = math.inf  # Optimizer steps that have ended since then had wrong input.
        self._was_in_step = False
        self._written: list[torch.UntypedStorage] = []  # Aborted operations were writing to them.
        self._doubtful: list[torch.UntypedStorage] = []  # Perhaps results of work behind the hang.
        self.graphs_reset = 0
        self._raw_communicators = RawCommunicators()
        self._hook: Any = None
        self._inventory: Inventory | None = None
        self._untrained_since_reset: WeakSet[Any] = WeakSet()  # DDP models.
        self._comparison: Comparison | None = None
        self._patches = replicas.follow(session)
        wait_before_saving()

    def close(self) -> None:
        self.steps.close()
        self.damage.close()
        self.training.close()
        self._raw_communicators.close()
        self._patches.undo()
        self._remove_hook()

    def inventory(self) -> Inventory:
        """Searching the heap is slow, so one search serves from ``restore`` until the models are reset."""
        self._inventory = self._inventory or Inventory(self._session)
        return self._inventory

    def forget_inventory(self) -> None:
        self._inventory = None

    def rescue(self, has_other_device: bool) -> None:
        """Copy the GPU's tensors to the host. With no operation open, no work is stuck, so it is skipped."""
        self._was_in_step = self.steps.is_between_closures()
        if has_other_device:
            self._failure = "only CUDA memory can be copied during a hang"
            return
        self._session.tracker.poll()
        if not self.steps.frozen and self._session.tracker.busy:
            self._snapshot = Snapshot(self._session, self.steps, self.training)
            self._failure = self._snapshot.run()
            self.steps.frozen = True
        if (woke_at := self._session.aborter.missed_hold_at()) is not None:
            self._failure = self._failure or _MISSED_HOLD
            self._untrusted_from = min(self._untrusted_from, woke_at)
        if self._failure:
            self._snapshot = None

    def restore(self, written: list[int]) -> None:
        session = self._session
        self._inventory = None
        reach = self.inventory().reach
        report = self.report or RankReport(rank=session.rank, written_addresses=[], undone_steps=0)
        report["written_addresses"] += written
        self._written += filter(holds_any(written), (models.storage_of(each) for each, _ in reach.tensors()))
        report["raw_communicators"] = [
            *report.get("raw_communicators", []),
            *self._raw_communicators.take_places(),
        ]
        if self._snapshot is not None:
            self._doubtful += self._snapshot.put_back()
            left_out = holds_any([each.data_ptr() for each in self._snapshot.left_out])
            unsaved = [*names_of_tensors(reach, left_out), *reach.unsearched]
            report["unsaved"] = sorted({*report.get("unsaved", []), *unsaved})
            report["rescued_bytes"] = self._snapshot.size
            report["undone_steps"] += self.steps.undo_queued()
        elif self._failure:
            report["rescue_failure"] = self._failure
            is_pinned = holds_any(self._pinned_addresses())
            report["at_risk"] = names_of_tensors(reach, lambda it: it.device.type != "cpu" or is_pinned(it))
            self.damage.note(self.inventory(), self.steps.unfinished_at(self._untrusted_from))
        if self._was_in_step or self.steps.is_stepping(sys._getframe()):
            report["half_stepped"] = True
        self._snapshot = None
        self._failure = ""
        self._untrusted_from = math.inf
        self.steps.frozen = False
        self.report = report
        if not session.role.runs_cells:
            self._rewind(report)  # Now, since the script will draw its next batch before it calls a module.
            if self._hook is None:
                # A script that catches Aborted gives no other sign that the aborted step has been left.
                self._hook = register_module_forward_pre_hook(self._reset_in_script)

    def _pinned_addresses(self) -> list[int]:
        try:
            return [models.storage_of(each).data_ptr() for each in self.inventory().pinned]
        except CudaError:  # The GPU has failed, so no queued transfer has run.
            return []

    @c10d.untraced
    def _reset_in_script(self, *_: Any) -> None:
        if torch.compiler.is_compiling():  # It is being traced as part of the program's own function.
            return
        # The pass may be an evaluation, and buckets made in inference mode could never be trained with.
        with torch.inference_mode(False):
            report = self.reset_alone()
        for sentence in self._session.explain_abort([report]):
            warn(sentence)

    def _remove_hook(self) -> None:
        if self._hook is not None:
            self._hook.remove()
            self._hook = None

    def is_settled(self, model: Any) -> bool:
        """True if the DDP model's buckets are final, or as its last reset left them on every rank."""
        return models.is_settled(model) or (model in self._untrained_since_reset and not model.static_graph)

    def state(self) -> Models:
        report = self.report or RankReport(rank=self._session.rank)
        return replicas.describe(
            self.inventory(), self.steps, report, self.damage.standing(), self.training.is_mid_pass
        )

    def reset_alone(self) -> RankReport:
        """Reset the models where no notebook leads the ranks. They are compared when next trained."""
        inventory = self.inventory()
        report = self.reset(None, rewinds=self._session.role.runs_cells)
        self._comparison = Comparison(self._session, self.steps, self.damage, inventory, report)
        self.forget_inventory()
        return report

    def _before_forward(self, root: Any, model: torch.nn.Module) -> None:
        if torch.is_grad_enabled():
            self._untrained_since_reset.discard(root)
            if self._comparison is not None:
                self._comparison.before_forward(root, model)
            self.damage.check_model(model)

    def reset(self, unsettled: set[str] | None, rewinds: bool) -> RankReport:
        """Drop the step that was under way. Call it once the program has left that step.

        ``unsettled`` has the structure key of each DDP model whose buckets are not final on some rank. Such
        models get a new reducer. If it is None, that is not known, and they all do.
        """
        self._remove_hook()
        report = self.report or RankReport(rank=self._session.rank)
        self.report = None
        inventory = self.inventory()
        parameters: list[torch.Tensor] = [each for model in inventory.replicas for each in model.parameters()]
        parameters += [each for optimizer in inventory.optimizers for each in parameters_of(optimizer)]
        report["had_gradients"] = any(parameter.grad is not None for parameter in parameters)
        report["awaits_update"] = any(map(models.awaits_update, inventory.scalers))
        report["not_reset"] = self._reset_models(inventory, unsettled)
        for parameter in parameters:
            parameter.grad = None
        if rewinds:
            self._rewind(report)
        self.training.start = None
        self.steps.forget_passes()
        report["graphs_reset"] = bool(self.graphs_reset)
        self.graphs_reset = 0
        report["written"], report["computed"] = self._name_untrusted()
        return report

    def _name_untrusted(self) -> tuple[list[str], list[str]]:
        """Names the written and the doubtful tensors. Call it after FSDP has freed its gathered ones."""
        kinds = self._written, self._doubtful
        self._written = []
        self._doubtful = []
        reach = TensorReach(variables_of(self._session) if any(kinds) else {})
        addresses = ([each.data_ptr() for each in storages if each.nbytes()] for storages in kinds)
        written, computed = (names_of_tensors(reach, holds_any(each)) for each in addresses)
        return written, [name for name in computed if name not in written]

    def _reset_models(self, inventory: Inventory, unsettled: set[str] | None) -> list[str]:
        """Returns the name and the error of each model that could not be reset."""
        resets: list[Any] = [(model, self._reset_ddp, (unsettled,)) for model in inventory.replicas]
        resets += [(model, models.check_hooks, ()) for model in inventory.named(inventory.replicas).values()]
        resets += [(schedule, models.reset_schedule, ()) for schedule in inventory.pipelines]
        resets += [(state, fsdp.reset, ()) for state in inventory.fsdp_states]
        resets += [(scaler, models.reset_scaler, (inventory.optimizers,)) for scaler in inventory.scalers]
        failures = []
        for thing, reset, arguments in resets:
            try:
                reset(thing, *arguments)
            except Exception as error:
                name = inventory.name_of(thing) if isinstance(thing, torch.nn.Module) else ""
                failures.append(f"{name or type(thing).__name__} ({mask_message(str(error))})")
        return list(dict.fromkeys(failures))

    def _reset_ddp(self, model: Any, unsettled: set[str] | None) -> None:
        models.reset_ddp(model, unsettled is not None and models.structure_key(model) not in unsettled)
        self._untrained_since_reset.add(model)

    def _rewind(self, report: RankReport) -> None:
        """Go back to the dropped step's start, and name the variables that stay ahead of it."""
        start = self.training.start
        namespace = self._session.namespace
        if start is None or not (start.has_begun or self._session.role.follows_notebook):
            return
        start.rewind()
        report["rewound"] = start.has_begun
        report["loaders_ahead"] = sorted(
            name for name, count in start.batches.items() if models.batches_given(namespace.get(name)) > count
        )
        if report.get("undone_steps") and start.counters is not None:
            now = all_counters(namespace)
            moved = ((name, then, now.get(name, then)) for name, then in sorted(start.counters.items()))
            report["counters_ahead"] = {name: [then, value] for name, then, value in moved if value != then}
