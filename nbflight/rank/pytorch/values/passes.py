"""Reads one pass: its batch, what it exchanges, its loss, and its gradients before and after reduction."""

from __future__ import annotations

import math
import time
from collections import Counter, deque
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch

from nbflight.masking.message import mask_keys
from nbflight.rank.pytorch.private import tensors as private_tensors
from nbflight.rank.pytorch.values import fingerprints
from nbflight.rank.pytorch.values.fingerprints import PerTensor, digest
from nbflight.rank.pytorch.values.history import History
from nbflight.rank.pytorch.values.loaders import Loaded, Loaders, Part, parts_of
from nbflight.rank.pytorch.values.parameters import Bound, ParameterSet
from nbflight.rank.pytorch.values.readings import Reading, Readings
from nbflight.rank.pytorch.values.spots import Moment, Position, Seen, Spots, position
from nbflight.rank.session import Session
from nbflight.recording.values import NO_LINE, Batch, Feed, Line, Pass, Stage

_MAX_PROBES = 1024
_MAX_INPUTS = 32
_COLLAPSED_SCALE = 2.0**-8  # If gradients still overflow at this loss scale, the scale is not the cause.


class _Probe(NamedTuple):
    stage: Stage
    subject: str
    reading: Reading
    line: Line
    position: Position
    factor: float = 0  # For a bucket of gradients: what it was divided by before its reduction.


@dataclass
class OpenPass:
    probes: deque[_Probe] = field(default_factory=lambda: deque(maxlen=_MAX_PROBES))
    inputs: list[Part] = field(default_factory=list)
    ranks: tuple[int, ...] = ()  # The data-parallel ranks, from its first model.
    line: Line = NO_LINE  # Of that model's call.
    exchanges: bool = False
    reductions: set[str] = field(default_factory=set)  # The operations that have reduced gradients.
    has_own_reduction: bool = False  # The program has reduced gradients itself, in a hook.
    is_sharded: bool = False  # It went through FSDP.
    scale: Reading | None = None
    is_multiplied: bool = False  # Its loss is a product, as under a loss scaler of any kind.
    start: Position = field(default_factory=list)
    loaded: list[Loaded] = field(default_factory=list)
    fresh: int = 0
    gradients: list[tuple[ParameterSet, PerTensor]] = field(default_factory=list)


class Passes:
    def __init__(self, session: Session, readings: Readings, history: History, spots: Spots) -> None:
        self._session = session
        self._readings = readings
        self._history = history
        self._spots = spots
        self.loaders = Loaders()
        self.open = OpenPass()
        self.count = 0  # In this round.
        self.reducers: tuple[int, ...] = ()  # The ranks with which the program reduces gradients itself.
        self._in_feed: Counter[str] = Counter()
        self._in_cell = 0
        self._random_state = 0

    def begin_cell(self) -> None:
        self.open = OpenPass()
        self.loaders.recent.clear()
        self.loaders.fresh = self._in_cell = 0
        self.reducers = ()
        self._in_feed.clear()

    def note_forward(self, inputs: object, ranks: tuple[int, ...], line: Line) -> None:
        current = self.open
        if not current.inputs:
            current.ranks = ranks
            current.line = line
        parts = parts_of(inputs, math.inf)
        now = position(self._session)
        computed = {path for path, tensor in fingerprints.tensors_in(inputs) if tensor.grad_fn is not None}
        current.inputs = (current.inputs + parts)[-_MAX_INPUTS:]
        current.probes.extend(
            _Probe(
                "activations" if part.path in computed else "batch", _input_name(part), part.norm, line, now
            )
            for part in parts
            if part.norm
        )

    def note_tensor(self, stage: Stage, subject: str, tensor: Any, line: Line, factor: float = 0) -> None:
        local = fingerprints.readable(tensor)
        if local is not None and fingerprints.has_norm(local):
            probe = _Probe(stage, subject, fingerprints.norm(local), line, position(self._session), factor)
            self.open.probes.append(probe)

    def begin_backward(self, roots: tuple[Any, ...], line: Line) -> None:
        for root in roots[:_MAX_INPUTS]:
            if isinstance(root, torch.Tensor) and root.numel() == 1:
                self.open.is_multiplied |= private_tensors.is_product(root)
                self.note_tensor("loss", "the loss", root, line)

    def end_backward(self, touched: list[Bound], line: Line, round_: str) -> None:
        current, self.open = self.open, OpenPass()
        loaders = self.loaders
        current.loaded = list(loaders.recent)
        current.fresh, loaders.fresh = loaders.fresh, 0
        current.gradients = [(it, PerTensor.norms([each.grad for each in some])) for it, _, some in touched]
        current.start = current.probes[0].position if current.probes else []
        self.count += 1
        self._in_cell += 1
        cell = self._session.status.fields["cell"]
        stepped = [it.progress.next_step(cell) for it, _, _ in touched if not it.progress.unstepped > 1]
        sets = frozenset(it.identity for it, _, _ in touched)
        moment = Moment(
            round_,
            self.count,
            time.time_ns(),
            cell,
            max(stepped, default=self._in_cell),
            sets,
            position(self._session),
        )
        feed = self._feed(current, line, moment)
        self._in_feed[feed.key] += 1
        state = private_tensors.random_state(self._session.gpu.index if self._session.gpu else None)
        is_random, self._random_state = state != self._random_state, state
        row = Pass(
            self._in_feed[feed.key], moment.time_ns, moment.step, 0, False, "", is_random, current.exchanges
        )
        parts = [
            *current.inputs,
            *(part for batch in current.loaded[-current.fresh - 1 :] for part in batch.parts),
        ]
        readings = [probe.reading for probe in current.probes]
        readings += [reading for _, norms in current.gradients for reading in norms.readings]
        after = Seen("gradients", "", 0, line, moment.position)
        self._readings.send(
            [*readings, current.scale, *(each for part in parts for each in (part.checksum, part.norm))],
            partial(self._arrive, current, moment, feed, row, after),
        )

    def _feed(self, current: OpenPass, line: Line, moment: Moment) -> Feed:
        ranks = current.ranks or self.reducers
        feed = Feed("", ranks, moment.cell, current.line if current.inputs else line, "", False, 0, ())
        if current.loaded:
            epoch = current.loaded[-1].epoch
            feed = feed._replace(
                line=epoch.line,
                dataset=epoch.dataset,
                has_distributed_sampler=epoch.has_distributed_sampler,
                repeats=epoch.note_pass() if current.fresh else 0,
            )
        return feed._replace(key=digest((moment.round, moment.cell, ranks, feed.line[1:3])))

    def _arrive(self, current: OpenPass, moment: Moment, feed: Feed, row: Pass, after: Seen) -> None:
        gradients = [
            pair for each, norms in current.gradients for pair in zip(each.names, norms.numbers, strict=True)
        ]
        total = math.hypot(*(norm for _, norm in gradients))
        buckets = [probe.factor * probe.reading.numbers[0] for probe in current.probes if probe.factor]
        scale = current.scale.numbers[0] if current.scale else 1.0
        norm = (math.hypot(*buckets) if buckets else total) / (scale or math.nan)
        source, is_certain = _source(current)
        self._history.add_pass(
            feed,
            row._replace(
                norm=float(f"{norm:.6g}") if math.isfinite(norm) else None,
                is_local=bool(buckets) or not current.reductions,
                batch=_batch_digest(current),
                is_random=row.is_random and bool(current.inputs),
            ),
        )
        seen = _in_batch(current, source, is_certain) + [
            Seen(probe.stage, probe.subject, number, probe.line, probe.position)
            for probe in current.probes
            if not math.isfinite(number := probe.reading.numbers[0])
        ]
        if not math.isfinite(total):
            seen.append(after._replace(number=sum(norm for _, norm in gradients)))
        losses = [each.number for each in seen if each.stage == "loss"]
        is_harmful = any(math.isnan(loss) or not current.is_multiplied for loss in losses)
        batch = source and Batch(
            source.epoch.line, source.epoch.number, source.number, source.indices, source.size, is_certain
        )
        is_scaled = current.scale is not None
        self._spots.add_pass(
            moment, seen, gradients, batch, is_harmful or scale < _COLLAPSED_SCALE, is_scaled
        )


def _input_name(part: Part) -> str:
    """The path of an input leads through the positional or the keyword arguments."""
    return mask_keys(f"the model's input {part.path[3:]}")


def _identity(part: Part) -> tuple[object, ...]:
    return part.shape, *part.checksum.numbers


def _source(current: OpenPass) -> tuple[Loaded | None, bool]:
    """The loader's batch that the pass was given. A loop can fetch batches before it needs them."""
    inputs = set(map(_identity, current.inputs))
    matches = [len(inputs.intersection(map(_identity, batch.parts))) for batch in current.loaded]
    if any(matches) and (matches[-1] == max(matches) or matches.count(max(matches)) == 1):
        return current.loaded[max(range(len(matches)), key=lambda at: (matches[at], at))], True
    return (current.loaded[-1] if current.fresh else None), False


def _in_batch(current: OpenPass, source: Loaded | None, is_certain: bool) -> list[Seen]:
    """This finds NaN in labels, which the model is not given."""
    parts = source.parts if source and (is_certain or current.fresh == 1) else []
    return [
        Seen("batch", mask_keys(f"batch{part.path}"), part.norm.numbers[0], source.epoch.line, current.start)
        for part in parts
        if source and part.norm and part.norm.numbers and not math.isfinite(part.norm.numbers[0])
    ]


def _batch_digest(current: OpenPass) -> str:
    inputs = list(map(_identity, current.inputs))
    loaded = (
        [part for batch in current.loaded[-current.fresh :] for part in batch.parts] if current.fresh else []
    )
    if loaded:
        largest = max(loaded, key=lambda part: math.prod(part.shape))
        # Noise may have been added to it since. If it was cut up, only the model's inputs count.
        if _identity(largest) not in inputs and (
            not inputs or largest.shape in [part.shape for part in current.inputs]
        ):
            return digest(list(map(_identity, loaded)))
    return digest(inputs) if inputs else ""
