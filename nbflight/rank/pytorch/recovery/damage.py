"""Keeps a model from training on after an optimizer's step has written wrong values to it.

That happens if the step was queued behind a hang, and the rescue failed.
"""

from __future__ import annotations

from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from nbflight.errors import FlightError
from nbflight.masking.message import mask_keys
from nbflight.rank.pytorch.private import c10d, fsdp, models
from nbflight.rank.pytorch.recovery.inventory import Inventory, parameters_of
from nbflight.rank.pytorch.recovery.replicas import digest


class _Weights(NamedTuple):
    """Those of one optimizer, as the abort left them."""

    optimizer_name: str
    tensors: list[torch.Tensor]
    fingerprint: tuple[int, ...]


class Damage:
    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._damaged: WeakKeyDictionary[Any, _Weights] = WeakKeyDictionary()  # By optimizer.
        self._hook: Any = None

    def close(self) -> None:
        if self._hook is not None:
            self._hook.remove()
            self._hook = None

    def note(self, inventory: Inventory, optimizers: list[Any]) -> None:
        """These have taken a step that was queued behind the hang."""
        for optimizer in optimizers:
            tensors = fsdp.lasting_values(inventory.fsdp_states, parameters_of(optimizer))
            name = mask_keys(inventory.name_of(optimizer) or type(optimizer).__name__)
            try:
                self._damaged[optimizer] = _Weights(name, tensors, _fingerprint(tensors))
            except RuntimeError:  # CUDA has failed, so that nothing can be trained anyway.
                return
            self._hook = self._hook or register_optimizer_step_pre_hook(self._before_step)

    def standing(self) -> list[Any]:
        """The optimizers whose weights have not been replaced since they were damaged."""
        for optimizer, weights in list(self._damaged.items()):
            if _fingerprint(weights.tensors) != weights.fingerprint:
                del self._damaged[optimizer]
        return list(self._damaged)

    def rule_out(self, sound_models: list[Any]) -> None:
        for model in sound_models:
            for optimizer in self._optimizers_of(model):
                del self._damaged[optimizer]

    def check_model(self, model: torch.nn.Module) -> None:
        """Before a forward pass, so that no other rank is given gradients from wrong weights."""
        for optimizer in self._optimizers_of(model):
            self._check(optimizer)

    @c10d.untraced
    def _before_step(self, optimizer: Any, *_: Any) -> None:
        if not torch.compiler.is_compiling() and optimizer in self._damaged:
            self._check(optimizer)

    def _optimizers_of(self, model: torch.nn.Module) -> list[Any]:
        own = set(map(id, model.parameters() if self._damaged else ()))
        return [each for each in self._damaged if not own.isdisjoint(map(id, parameters_of(each)))]

    def _check(self, optimizer: Any) -> None:
        if optimizer in self.standing():
            name = self._damaged[optimizer].optimizer_name
            raise FlightError(
                f"Rank {self._rank} could not undo a step of `{name}` that was queued behind the hang, so "
                "its weights cannot be trusted. Load a checkpoint of the model and the optimizer."
            )


def _fingerprint(tensors: list[torch.Tensor]) -> tuple[int, ...]:
    """``load_state_dict`` changes the versions even with equal values. Other loaders change only values."""
    parts = [part for each in tensors for part in models.plain_parts(each)]
    return digest(parts), *map(models.version_of, [*tensors, *parts])
