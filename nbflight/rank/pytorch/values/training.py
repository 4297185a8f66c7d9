"""Tells from the events of training what each collective is for, and what is to be read."""

from __future__ import annotations

import sys
import time
from itertools import islice, takewhile
from types import FrameType
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import torch

from nbflight.protocol.checks import Check
from nbflight.rank import stacks
from nbflight.rank.pytorch.private import c10d, fsdp, models
from nbflight.rank.pytorch.private import tensors as private_tensors
from nbflight.rank.pytorch.recovery.inventory import parameters_of
from nbflight.rank.pytorch.values.bypass import BypassSearch
from nbflight.rank.pytorch.values.history import History
from nbflight.rank.pytorch.values.keys import Keys
from nbflight.rank.pytorch.values.parameters import Bound, Parameters, ParameterSet
from nbflight.rank.pytorch.values.passes import Passes
from nbflight.rank.pytorch.values.readings import Reading, Readings
from nbflight.rank.pytorch.values.spots import Moment, Spots, position
from nbflight.rank.pytorch.values.steps import Steps
from nbflight.rank.session import Session
from nbflight.recording.user_code import is_outside_torch
from nbflight.recording.values import NO_LINE

if TYPE_CHECKING:
    from nbflight.rank.pytorch.tap.issuer import Issuer

Versions = dict[ParameterSet, object]
_FEW_NUMBERS = 4  # A collective of at most so many carries metrics or flags.
_NEAR_FRAMES = 9
_KEYED = ("all_reduce", "reduce", "all_gather", "reduce_scatter", "broadcast")
_ROUTING = ("all_to_all", "send", "recv")


class Training:
    def __init__(self, session: Session, checks: tuple[Check, ...]) -> None:
        self._session = session
        self.checks = checks
        self.readings = Readings()
        self.history = History(session.recorder.ring, checks)
        self.parameters = Parameters(session)
        spots = Spots(self.history)
        self._passes = Passes(session, self.readings, self.history, spots)
        self._steps = Steps(session, self.readings, self.history, spots)
        self._keys = Keys(self.history)
        self.loaders = self._passes.loaders
        self._restarts = (session.epoch, 0)
        self._round = ""
        self._versions: Versions | None = None
        self._line = NO_LINE  # Of the backward pass.
        self._unstepped: list[ParameterSet] = []  # Those with gradients from a pass since the last step.
        self._unreduced: list[ParameterSet] = []  # Those of them that no wrapper reduces.
        self._is_wrapped = False  # The last pass went through DDP or FSDP.
        # The DDP models that have run since their last step, and whether they were to reduce gradients.
        self._forwarded: WeakKeyDictionary[Any, bool] = WeakKeyDictionary()
        self.bypasses = BypassSearch()
        self._begin_round()

    def switch(self, checks: tuple[Check, ...]) -> None:
        self.checks = checks
        self.history.update(checks=checks)

    def restart(self) -> None:
        epoch, count = self._restarts
        self._restarts = self._session.epoch, count + 1 if epoch == self._session.epoch else 1
        self._begin_round()

    def _begin_round(self) -> None:
        self._round = f"{self._session.generation}.{self._restarts[0]}.{self._restarts[1]}"
        self.parameters.restart()
        self.history.begin_round(self._round)
        self._passes.count = 0
        self.begin_cell()

    def begin_cell(self) -> None:
        self._passes.begin_cell()
        self._keys.begin_cell()

    @property
    def _cell(self) -> int:
        return self._session.status.fields["cell"]

    def _moment(self, bound: list[Bound]) -> Moment:
        sets = frozenset(each.identity for each, _, _ in bound)
        return Moment(
            self._round, self._passes.count, time.time_ns(), self._cell, 0, sets, position(self._session)
        )

    def note_batch(self, iterator: Any, batch: object, has_gradients: bool) -> None:
        if has_gradients:
            self.loaders.note_batch(iterator, batch, stacks.user_line(sys._getframe()), self._cell)
        else:
            self.loaders.skip_batch(iterator)

    def note_scale(self, scaler: Any) -> None:
        if scaler.is_enabled() and (tensors := models.scaler_tensors(scaler)):
            self._passes.open.scale = Reading(tensors[0].clone())

    def note_new_ddp(self, model: Any) -> None:
        self.parameters.add(model)
        self.parameters.forget_sorting()

    def note_ddp_forward(self, model: Any, inputs: object) -> None:
        self.parameters.add(model)
        self._passes.note_forward(
            inputs, c10d.ranks_of(model.process_group) or (), stacks.user_line(sys._getframe())
        )
        self._forwarded[model] = model.require_backward_grad_sync

    def note_fsdp_forward(self, state: Any, inputs: object) -> None:
        if state not in self.parameters.fsdp_roots:
            self.parameters.fsdp_roots.add(state)
            self.parameters.forget_sorting()
        self._passes.note_forward(inputs, fsdp.data_parallel_ranks(state), stacks.user_line(sys._getframe()))
        self._passes.open.is_sharded = True

    def note_collective(
        self, issuer: Issuer, signature: tuple[Any, ...], tensor: Any, caller: FrameType, is_in_backward: bool
    ) -> None:
        op = signature[0]
        current = self._passes.open
        near = [it for it in islice(stacks.outwards(caller), _NEAR_FRAMES) if not stacks.is_own(it.f_code)]
        in_torch = takewhile(lambda frame: not is_outside_torch(frame.f_code.co_filename), near)
        is_fsdp = fsdp.is_caller([it.f_code for it in in_torch], [it.f_code for it in near])
        is_direct = bool(near) and near[0].f_code.co_filename == c10d.FILE
        is_sum = signature[5] in ("sum", "avg", "premul_sum")
        if is_in_backward and is_sum and (is_fsdp or self._is_ddps(issuer, near)):
            is_second = op == "all_reduce" and not current.reductions <= {op}  # HSDP's, after its scatter.
            factor = 0 if is_second else 1 if is_fsdp else len(issuer.group.ranks)
            self._passes.note_tensor("gradients", "", tensor, self._line, factor)
            current.reductions.add(op)
            self._steps.exchanges += is_fsdp
        elif not is_fsdp:
            if is_direct and not is_in_backward and "crossed" in self.checks and _is_keyed(op, near):
                self._keys.note_collective(caller, issuer.backend.counted, op, self._passes.count, self._cell)
            if self.parameters:
                self._note_exchange(issuer, op, is_sum, tensor, is_in_backward)

    def _is_ddps(self, issuer: Issuer, near: list[FrameType]) -> bool:
        """DDP's reducer calls from C++, unless it has a communication hook."""
        is_native = not near or near[0].f_code.co_name == c10d.RUN_BACKWARD
        return any(
            is_native or models.has_hook(it)
            for it in self._forwarded
            if it.process_group is issuer.group.group
        )

    def _note_exchange(
        self, issuer: Issuer, op: str, is_sum: bool, tensor: Any, is_in_backward: bool
    ) -> None:
        current = self._passes.open
        is_float = tensor is not None and tensor.is_floating_point()
        is_gradient = (
            op == "all_reduce" and is_sum and is_float and self._is_like_gradient(tensor, is_in_backward)
        )
        if not (is_gradient or op.startswith(_ROUTING) or (is_float and tensor.numel() > _FEW_NUMBERS)):
            return
        self._steps.exchanges += 1
        if is_in_backward and is_sum:
            current.reductions.add(op)
        if is_gradient and not is_in_backward:
            self._passes.reducers = issuer.group.ranks
            while self._unreduced:
                progress = self._unreduced.pop().progress
                progress.is_reduced = True
                progress.passes += 1
            return
        current.has_own_reduction |= is_gradient
        if is_in_backward or current.inputs or not self._is_wrapped:
            current.exchanges = True
            if (
                (is_sum or "reduce" not in op)
                and op != "broadcast"
                and not private_tensors.is_warming_up_graph()
            ):
                stage: Any = "gradients" if is_in_backward else "activations"
                line = self._line if is_in_backward else stacks.user_line(sys._getframe())
                self._passes.note_tensor(stage, f"the input of {op}", tensor, line)

    def _is_like_gradient(self, tensor: torch.Tensor, is_in_backward: bool) -> bool:
        is_parameters = tuple(tensor.shape) in self.parameters.shapes
        if is_in_backward:
            return is_parameters
        is_flat = tensor.dim() == 1 and tensor.numel() >= self.parameters.largest > 0
        return bool(self._unstepped) and (is_parameters or is_flat)

    def begin_backward(self, roots: tuple[Any, ...]) -> None:
        self.bypasses.end()
        self.note_missed_steps()
        self._line = stacks.user_line(sys._getframe())
        self._versions = {each: _version(parameters) for each, _, parameters in self.parameters.bind()}
        self._passes.begin_backward(roots, self._line)

    def note_missed_steps(self) -> None:
        for each in self._unstepped:
            if each.kind == "ddp" and each.progress.is_reduced and "diverged" in self.checks:
                self._steps.note_passes(each, self._round)

    def leave_backward(self) -> Versions | None:
        versions, self._versions = self._versions, None
        return versions

    def end_backward(self, versions: Versions | None) -> None:
        if versions is None:
            return
        touched = [it for it in self.parameters.bind() if versions.get(it[0]) != _version(it[2])]
        self.parameters.name(touched)
        current = self._passes.open
        self._is_wrapped = bool(current.inputs)
        self._unstepped = [each for each, _, _ in touched]
        for bound in touched:
            self._note_gradients(bound)
        self._unreduced = [
            it for it in self._unstepped if it.kind == "plain" and not current.has_own_reduction
        ]
        self._passes.end_backward(touched, self._line, self._round)

    def _note_gradients(self, bound: Bound) -> None:
        each, owner, _ = bound
        progress = each.progress
        current = self._passes.open
        if progress.exchanges is None:
            progress.exchanges = self._steps.exchanges
        if each.kind == "ddp":
            progress.forwards += owner in self._forwarded
            is_reduced = self._forwarded.get(owner, False) and bool(current.reductions)
            if not progress.forwards and "diverged" in self.checks:
                self.bypasses.begin(owner, each)
        elif each.kind == "plain":
            is_reduced = current.has_own_reduction
        else:
            is_reduced = "all_reduce" in current.reductions or not current.is_sharded
        progress.is_reduced |= is_reduced
        progress.passes += is_reduced
        if each.kind == "ddp" and not progress.steps and (is_reduced or not progress.forwards):
            progress.unstepped += 1
            if "diverged" in self.checks:
                self._steps.take_unstepped(bound, self._moment([bound]))

    def _stepped_by(self, optimizer: Any) -> list[Bound]:
        self.parameters.add(optimizer)
        own = set(map(id, parameters_of(optimizer)))
        return [
            (each, owner, parameters)
            for each, owner, parameters in self.parameters.bind()
            if owner is optimizer or (each.kind == "ddp" and not own.isdisjoint(map(id, parameters)))
        ]

    def begin_step(self, optimizer: Any) -> None:
        stepped = self._stepped_by(optimizer) if "diverged" in self.checks else []
        self._steps.begin(optimizer, stepped, self._round)

    def end_step(self, optimizer: Any) -> None:
        if self._steps.is_open(optimizer):
            stepped = self._stepped_by(optimizer)
            self.parameters.name(stepped)
            self._unstepped = [it for it in self._unstepped if all(it is not each for each, _, _ in stepped)]
            line = stacks.user_line(sys._getframe())
            self._steps.end(optimizer, stepped, self._moment(stepped), line, "nonfinite" in self.checks)
            for _, owner, _ in stepped:
                self._forwarded.pop(owner, None)


def _is_keyed(op: str, near: list[FrameType]) -> bool:
    """An object says itself what it is, whatever order it comes in."""
    return op.startswith(_KEYED) and not any("_object" in frame.f_code.co_name for frame in near)


def _version(parameters: list[torch.Tensor]) -> object:
    """Changes when a backward pass gives these parameters gradients."""
    gradients = (each.grad for each in (*parameters[:2], *parameters[::-1]))
    found = list(islice((models.local_shard(each) for each in gradients if each is not None), 4))
    return [(id(each), models.version_of(each)) for each in found] or None
