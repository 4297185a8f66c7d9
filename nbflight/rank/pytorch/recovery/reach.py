"""The models, optimizers and tensors that the user's variables lead to."""

from __future__ import annotations

from typing import Any

import torch

from nbflight.rank.abort.reach import Part, Path, Reach, attributes
from nbflight.rank.pytorch.private import models

_CONTENTS = ("_parameters", "_buffers", "_modules")


class TensorReach(Reach):
    def tensors(self) -> list[tuple[torch.Tensor, Path]]:
        """The dense tensors that were found. A subclass such as DTensor gives the plain tensors inside it."""
        return [
            (part, path) for value, path in self.instances(torch.Tensor) for part in models.plain_parts(value)
        ]

    def _holds_state(self) -> bool:
        is_on_device = (models.storage_of(each).device.type != "cpu" for each, _ in self.tensors())
        return bool(self.instances(torch.nn.Module)) or any(is_on_device)

    def _layers(self, value: Any) -> list[Part]:
        if not issubclass(type(value), torch.nn.Module):
            return []
        tables = (vars(value).get(name, {}) for name in _CONTENTS)
        return [(f".{name}", True, each) for table in tables for name, each in list(table.items())]

    def _is_dead_end(self, kind: type) -> bool:
        is_state = issubclass(kind, torch.nn.Module | torch.optim.Optimizer)
        return issubclass(kind, torch.Tensor) or (not is_state and super()._is_dead_end(kind))

    def _parts(self, value: Any) -> list[Part]:
        kind = type(value)
        if issubclass(kind, torch.nn.Module):
            return attributes(
                {name: each for name, each in vars(value).copy().items() if name not in _CONTENTS}
            )
        if issubclass(kind, torch.optim.Optimizer) and models.is_zero(value):
            return []  # Its inner optimizer is another on each rank.
        return super()._parts(value)
