"""Follows DataLoaders: which batch came from which, and whether a sampler repeats its order."""

from __future__ import annotations

from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple
from weakref import WeakKeyDictionary

from torch.utils.data import DistributedSampler, IterableDataset

from nbflight.rank.pytorch.private import models
from nbflight.rank.pytorch.values import fingerprints
from nbflight.rank.pytorch.values.readings import Reading
from nbflight.recording.values import Line

_RECENT = 64
_MAX_INDICES = 16
_MAX_PREFETCHED = 1024
_PASSES_IN_EPOCH = 2  # With fewer, the loop only looked at a batch.
# Epochs in one order that count as a mistake. A program that does call set_epoch may repeat one on purpose.
_REPEATS = 2
_REPEATS_AFTER_SET_EPOCH = 5


@dataclass
class _Order:
    """Of one DistributedSampler."""

    was_set: bool = False
    key: tuple[int, int, int] | None = None  # Its seed, its epoch, and the cell.
    epochs: int = 0  # Those that were trained on, since that changed.


@dataclass
class Epoch:
    """One loop over a loader."""

    line: Line
    number: int
    dataset: Literal["map", "stream"]
    has_distributed_sampler: bool
    order: _Order | None
    passes: int = 0

    def note_pass(self) -> int:
        """Returns ``Feed.repeats``."""
        self.passes += 1
        if self.order is None:
            return 0
        self.order.epochs += self.passes == _PASSES_IN_EPOCH
        is_mistake = self.order.epochs >= (_REPEATS_AFTER_SET_EPOCH if self.order.was_set else _REPEATS)
        return self.order.epochs * is_mistake


class Part(NamedTuple):
    """One tensor of a batch."""

    path: str
    shape: tuple[int, ...]
    checksum: Reading
    norm: Reading | None


class Loaded(NamedTuple):
    epoch: Epoch
    number: int
    indices: tuple[int, ...]
    size: int
    parts: list[Part]


@dataclass
class _Iterator:
    epoch: Epoch | None = None
    asked: deque[object] = field(default_factory=lambda: deque(maxlen=_MAX_PREFETCHED))  # Batches' indices.


def parts_of(batch: object, largest_norm: float) -> list[Part]:
    return [
        Part(
            path,
            tuple(tensor.shape),
            fingerprints.sample_checksum(tensor),
            fingerprints.norm(tensor)
            if fingerprints.has_norm(tensor) and tensor.numel() <= largest_norm
            else None,
        )
        for path, tensor in fingerprints.tensors_in(batch)
    ]


class Loaders:
    def __init__(self) -> None:
        self.recent: deque[Loaded] = deque(maxlen=_RECENT)
        self.fresh = 0  # Batches since the last backward pass.
        self._iterators: WeakKeyDictionary[Any, _Iterator] = WeakKeyDictionary()
        self._orders: WeakKeyDictionary[Any, _Order] = WeakKeyDictionary()
        self._epochs: WeakKeyDictionary[Any, int] = WeakKeyDictionary()  # By sampler.

    def note_set_epoch(self, sampler: Any) -> None:
        self._orders[sampler] = _Order(was_set=True)

    def note_reset(self, iterator: Any) -> None:
        """Persistent workers are about to begin another epoch."""
        self._iterators.pop(iterator, None)

    def note_indices(self, iterator: Any, indices: object) -> None:
        self._iterators.setdefault(iterator, _Iterator()).asked.append(indices)

    def skip_batch(self, iterator: Any) -> None:
        if (known := self._iterators.get(iterator)) and known.asked:
            known.asked.popleft()

    def note_batch(self, iterator: Any, batch: object, line: Line, cell: int) -> None:
        known = self._iterators.setdefault(iterator, _Iterator())
        known.epoch = known.epoch or self._begin_epoch(iterator, line, cell)
        asked = known.asked.popleft() if known.asked and models.yields_in_order(iterator) else None
        listed = asked if type(asked) is list else [asked]
        indices = tuple(each for each in listed[:_MAX_INDICES] if type(each) is int)
        parts = parts_of(batch, fingerprints.SAMPLE)
        self.recent.append(Loaded(known.epoch, models.batches_given(iterator), indices, len(listed), parts))
        self.fresh += 1

    def _begin_epoch(self, iterator: Any, line: Line, cell: int) -> Epoch:
        dataset, samplers = models.sources_of(iterator)
        number = 1
        with suppress(TypeError):  # It is a list.
            number = self._epochs[samplers[0]] = self._epochs.get(samplers[0], 0) + 1
        distributed = next((each for each in samplers if isinstance(each, DistributedSampler)), None)
        order = self._order_of(distributed, cell)
        kind: Any = "stream" if isinstance(dataset, IterableDataset) else "map"
        return Epoch(line, number, kind, distributed is not None and distributed.num_replicas > 1, order)

    def _order_of(self, sampler: Any, cell: int) -> _Order | None:
        if (
            sampler is None
            or not sampler.shuffle
            or type(sampler).__iter__ is not DistributedSampler.__iter__
        ):
            return None
        order = self._orders.setdefault(sampler, _Order())
        if order.key != (sampler.seed, sampler.epoch, cell):
            order = self._orders[sampler] = _Order(order.was_set, (sampler.seed, sampler.epoch, cell))
        return order
