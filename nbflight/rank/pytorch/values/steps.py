"""Reads each optimizer step: the weights that it starts from, its gradients, and the weights after it."""

from __future__ import annotations

import math
import time
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from nbflight.rank.pytorch.private import models
from nbflight.rank.pytorch.values.fingerprints import PerTensor, digest
from nbflight.rank.pytorch.values.history import History
from nbflight.rank.pytorch.values.parameters import Bound, ParameterSet
from nbflight.rank.pytorch.values.readings import Readings
from nbflight.rank.pytorch.values.spots import Moment, Seen, Spots
from nbflight.rank.session import Session
from nbflight.recording.values import NO_LINE, PART, ZERO, Line, Model, Step

_WHOLE_EVERY = 16  # Steps. Before that, each power of two and the third step have all parameters read.
_MAX_PARTS = 512  # With more parameters, neighbours share a digest.
_MAX_RATES = 4


@dataclass
class _Begun:
    parameters: ParameterSet
    is_whole: bool
    weights: PerTensor
    key: str


@dataclass
class _OpenStep:
    optimizer_id: int = 0
    begun: list[_Begun] = field(default_factory=list)


class Steps:
    def __init__(self, session: Session, readings: Readings, history: History, spots: Spots) -> None:
        self._session = session
        self._readings = readings
        self._history = history
        self._spots = spots
        self._open: list[_OpenStep] = []  # One optimizer's step can call another's.
        self._infinite: WeakKeyDictionary[ParameterSet, set[int]] = WeakKeyDictionary()
        self._lines: WeakKeyDictionary[ParameterSet, Line] = WeakKeyDictionary()
        self.exchanges = 0  # Collectives so far, other than DDP's own and those of a few numbers.

    def begin(self, optimizer: Any, stepped: list[Bound], round_: str) -> None:
        step = _OpenStep(id(optimizer))
        for each, owner, parameters in stepped:
            if _is_compared(each, owner):
                step.begun.append(self._begin(each, parameters, each.progress.steps + 1, round_))
        self._open = [*(it for it in self._open[-2:] if it.optimizer_id != id(optimizer)), step]

    def _begin(self, each: ParameterSet, parameters: list[Any], number: int, suffix: str) -> _Begun:
        is_whole = number % _WHOLE_EVERY == 0 or number.bit_count() == 1 or number == 3
        read = parameters if is_whole else [parameters[at] for at in each.sampled]
        return _Begun(each, is_whole, PerTensor.checksums(read), f"{each.identity} {suffix}")

    def is_open(self, optimizer: Any) -> bool:
        return any(step.optimizer_id == id(optimizer) for step in self._open)

    def end(self, optimizer: Any, stepped: list[Bound], moment: Moment, line: Line, checks_nan: bool) -> None:
        """Several optimizers that step one model after one backward pass take one step together."""
        step = next(it for it in self._open if it.optimizer_id == id(optimizer))
        self._open.remove(step)
        begun = {it.parameters: it for it in step.begun}
        rates = [rate for group in optimizer.param_groups if type(rate := group.get("lr")) is float]
        for each, _, parameters in stepped:
            progress = each.progress
            self._lines[each] = line
            if progress.stepped_at != moment.number:
                progress.steps_in_cell = progress.next_step(moment.cell)
                progress.cell = moment.cell
                progress.steps += 1
                if each in begun:
                    numbers = progress.steps, progress.steps_in_cell
                    self._end(begun[each], parameters, moment, numbers, tuple(rates[:_MAX_RATES]))
                progress.stepped_at = moment.number
                progress.forwards = progress.unstepped = 0
                progress.is_reduced = False
            if checks_nan:
                norms = PerTensor.norms(parameters)
                seen = Seen("weights", "", 0, line, moment.position)
                at = moment._replace(step=progress.steps_in_cell)
                self._readings.send(norms.readings, partial(self._check_weights, each, norms, at, seen))

    def take_unstepped(self, bound: Bound, moment: Moment) -> None:
        """For a DDP model that no optimizer is seen to step, each synchronised pass counts as a step."""
        each, owner, parameters = bound
        number = each.progress.unstepped
        if _is_compared(each, owner):
            begun = self._begin(each, parameters, number, f"{moment.round} by pass")
            self._end(begun, parameters, moment, (number, number), ())

    def _end(
        self, begun: _Begun, parameters: list[Any], moment: Moment, numbers: tuple[int, int], rates: Any
    ) -> None:
        each = begun.parameters
        progress = each.progress
        sync: Any = "reduced" if progress.is_reduced else "local"
        if each.kind == "ddp" and not progress.forwards:
            sync = "bypassed" if any(it.grad is not None for it in parameters) else "reduced"
        each.steps_alone |= sync == "local" and each.kind != "plain"
        has_all = begun.is_whole and each.kind == "plain"
        read = parameters if has_all else [parameters[at] for at in each.sampled]
        gradients = PerTensor.checksums([parameter.grad for parameter in read])
        row = Step(numbers[0], time.time_ns(), moment.cell, numbers[1], "", "", rates, progress.passes, sync)
        then = partial(self._arrive, begun, gradients, self.describe(each, begun.key), row)
        self._readings.send([*begun.weights.readings, *gradients.readings], then)

    def describe(self, each: ParameterSet, key: str) -> Model:
        kind: Any = each.kind
        exchanges = each.progress.exchanges not in (None, self.exchanges)
        line = self._lines.get(each, NO_LINE)
        names = digest((each.identity, each.names))
        return Model(
            key,
            names,
            each.name,
            kind,
            each.ranks,
            line,
            each.bypass,
            each.progress.passes,
            each.steps_alone,
            exchanges,
            (),
        )

    def note_passes(self, each: ParameterSet, round_: str) -> None:
        """A rank that goes on with no steps must still show how far it has come."""
        model = self.describe(each, f"{each.identity} {round_}")
        self._readings.send([], partial(self._history.add_step, model, None, _part_names(each.names)))

    def _arrive(self, begun: _Begun, gradients: PerTensor, model: Model, row: Step) -> None:
        each = begun.parameters
        weights = begun.weights.numbers
        sums = gradients.numbers
        if begun.is_whole:
            row = row._replace(whole=digest(weights), weights=_parts(weights))
            weights = [weights[at] for at in each.sampled]
            if each.kind == "plain":
                row = row._replace(gradients=_parts(sums))
                sums = [sums[at] for at in each.sampled]
        row = row._replace(sample=digest(weights), gradient_sample=digest(sums) if any(sums) else "")
        self._history.add_step(model, row, _part_names(each.names))

    def _check_weights(self, each: ParameterSet, norms: PerTensor, moment: Moment, seen: Seen) -> None:
        """A parameter that has held inf from the start is a mask."""
        numbers = norms.numbers
        meant = self._infinite.setdefault(each, {at for at, norm in enumerate(numbers) if math.isinf(norm)})
        numbers = [0 if at in meant and math.isinf(norm) else norm for at, norm in enumerate(numbers)]
        total = sum(numbers)
        weights = [] if math.isfinite(total) else list(zip(each.names, numbers, strict=True))
        self._spots.add_step(moment, seen._replace(number=total) if weights else None, weights)


def _is_compared(each: ParameterSet, owner: Any) -> bool:
    return len(each.ranks) > 1 and not (each.kind == "ddp" and models.lets_replicas_differ(owner))


def _chunks(items: list[Any]) -> list[list[Any]]:
    size = math.ceil(len(items) / _MAX_PARTS) or 1
    return [items[at : at + size] for at in range(0, len(items), size)]


def _parts(checksums: list[int]) -> str:
    return "".join(digest(some, PART) if any(some) else ZERO for some in _chunks(checksums))


def _part_names(names: list[str]) -> list[str]:
    if len(names) <= _MAX_PARTS:
        return names
    return [some[0] if len(some) == 1 else f"{some[0]} to {some[-1]}" for some in _chunks(names)]
