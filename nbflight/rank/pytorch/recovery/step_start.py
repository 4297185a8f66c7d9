"""What a training step changes before its optimizer does: random state, running statistics, counters."""

from __future__ import annotations

import random
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from nbflight.rank.cuda.stream_marks import StreamMark
from nbflight.rank.pytorch.private import models
from nbflight.rank.session import Session

_MAX_ELEMENTS = 1 << 16  # A larger buffer is a mask or a table, and no statistic.

Slot = tuple[dict[str, Any], str]  # A module's buffers, and a name in them.


class _Statistics(NamedTuple):
    slots: list[Slot]
    values: torch.Tensor  # One after the other.
    mark: StreamMark


class StepStart:
    """Made when the step before has ended, since drawing the batch may use random numbers too."""

    def __init__(self, session: Session) -> None:
        variables = [each for each in list(session.namespace.items()) if type(each[1]) in _FOLLOWED]
        generators = [torch.default_generator, random, np.random, *(value for _, value in variables)]
        self._restorers = [each for each in map(_random_state, generators) if each is not None]
        if session.gpu is not None and torch.cuda.is_initialized():
            with suppress(RuntimeError):  # CUDA has failed in this process.
                generator = torch.cuda.default_generators[session.gpu.index]
                self._restorers.append(partial(generator.set_state, generator.get_state()))
        self._seed = torch.initial_seed()
        self._statistics: dict[int, list[_Statistics]] = {}  # By the model's id.
        self.batches = {name: count for name, each in variables if (count := models.batches_given(each)) >= 0}
        # The integers that may count steps, at the first pass of this step.
        self.counters: dict[str, int] | None = None
        self.forwards = self.passes = 0

    @property
    def has_begun(self) -> bool:
        return bool(self.forwards or self.passes)

    @property
    def was_seeded_since(self) -> bool:
        return torch.initial_seed() != self._seed

    def keep_statistics(self, model: Any, groups: list[list[Slot]], mark: Callable[[], StreamMark]) -> None:
        """Before each forward pass. Only the step's first one counts."""
        if groups and id(model) not in self._statistics:
            copies = [models.flattened([owner[name] for owner, name in slots]) for slots in groups]
            copied = mark()
            self._statistics[id(model)] = [
                _Statistics(*each, copied) for each in zip(groups, copies, strict=True)
            ]

    def rewind(self) -> None:
        for restore in self._restorers:
            restore()
        for slots, values, mark in (each for some in self._statistics.values() for each in some):
            buffers = [owner[name] for owner, name in slots]
            # Behind the hang, the rescue has put the buffers back, and this copy may be wrong.
            if not mark.is_behind_hang and sum(each.numel() for each in buffers) == values.numel():
                for buffer, saved in zip(
                    buffers, values.split([each.numel() for each in buffers]), strict=True
                ):
                    buffer.data.copy_(saved.view_as(buffer))


def statistics_of(model: torch.nn.Module) -> list[list[Slot]]:
    """Its small persistent buffers, in groups that can be copied at one go."""
    groups = defaultdict(list)
    for module in model.modules():
        for owner, name in models.persistent_buffers(module):
            buffer = owner[name]
            is_plain = type(buffer) is torch.Tensor and buffer.layout is torch.strided
            if is_plain and not (buffer.is_meta or buffer.requires_grad) and buffer.numel() <= _MAX_ELEMENTS:
                groups[buffer.dtype, buffer.device].append((owner, name))
    return list(groups.values())


_FOLLOWED = {
    torch.Generator,
    random.Random,
    np.random.RandomState,
    np.random.Generator,
    *models.LOADER_ITERATORS,
}


def _random_state(source: Any) -> Callable[[], object] | None:
    """Returns what puts a source of random numbers back as it is now."""
    if source is random or type(source) is random.Random:
        return partial(source.setstate, source.getstate())
    if type(source) is np.random.Generator:
        return partial(setattr, source.bit_generator, "state", source.bit_generator.state)
    if type(source) is torch.Generator:
        return partial(source.set_state, source.get_state())
    if source is np.random or type(source) is np.random.RandomState:
        return partial(source.set_state, source.get_state(legacy=False))
    return None
