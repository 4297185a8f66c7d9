"""What a rank's value checks have seen. Digests tell only whether two things are equal."""

# Its annotations are not postponed, since cattrs reads them as they stand.
from collections.abc import Callable
from typing import Literal, NamedTuple

from nbflight.protocol.checks import Check

Line = tuple[str, int, str, str]  # The fields of a Frame.
NO_LINE: Line = ("", 0, "", "")
PART = 4  # Characters of each parameter's digest in ``Step.weights`` and ``Step.gradients``.
ZERO = "0" * PART  # The digest of a gradient that is absent or zero.
# How many operations a rank had issued, by group. The name for sends and receives ends in ">receiver".
Counts = dict[str, int]
Stage = Literal["batch", "activations", "loss", "gradients", "weights"]


class Pass(NamedTuple):
    """One backward pass, with the forward passes that led to it."""

    number: int  # From 1, within its Feed.
    time_ns: int
    step: int  # From 1, within its cell.
    norm: float | None  # Of the gradients. None if it is not finite.
    is_local: bool  # The norm is from before the gradients were reduced.
    batch: str  # A digest, or "" if the batch was not seen.
    is_random: bool  # Random numbers were drawn, so equal batches can give different gradients.
    exchanges: bool  # It exchanged more than gradients, as tensor-parallel partners do.


class Feed(NamedTuple):
    """The passes whose batches come from one line, in one cell."""

    key: str  # The same on every rank.
    ranks: tuple[int, ...]  # The data-parallel ranks, or none if they are not known.
    cell: int
    line: Line
    dataset: Literal["", "map", "stream"]  # Empty without a DataLoader.
    has_distributed_sampler: bool
    repeats: int  # Epochs that its shuffling DistributedSampler began in one order, if that is a mistake.
    passes: tuple[Pass, ...]


class Step(NamedTuple):
    """One optimizer step. Its weights are those from before it."""

    number: int  # From 1, within its Model.
    time_ns: int
    cell: int
    in_cell: int  # From 1.
    sample: str  # A digest of a few parameters.
    gradient_sample: str
    rates: tuple[float, ...]
    passes: int  # Backward passes so far that reduced gradients.
    sync: Literal["reduced", "local", "bypassed"]  # What became of its gradients.
    whole: str = ""  # In some steps, a digest of all parameters.
    weights: str = ""  # In the latest of those, a digest of each.
    gradients: str = ""


class Model(NamedTuple):
    """Parameters that are trained together, and have copies on the same ranks."""

    key: str  # The same on every rank.
    names: str  # The key of its names in ``Recording.parameters``.
    name: str  # The variable that holds it, or "".
    # "ddp"; "mesh" for the replicas of HSDP and DTensor; "plain" if nothing declares it to be replicated.
    kind: Literal["ddp", "mesh", "plain"]
    ranks: tuple[int, ...]
    line: Line  # Of its optimizer's step.
    bypass: Line  # Where it was called without its DDP wrapper.
    passes: int  # As in a Step, up to the last after which the rank has had its chance to step.
    steps_alone: bool  # It has taken a step with unreduced gradients on purpose, as under no_sync.
    exchanges: bool  # Since its first step, the rank has exchanged tensors other than DDP's gradients.
    steps: tuple[Step, ...]


class Batch(NamedTuple):
    """Where a DataLoader's batch came from."""

    line: Line
    epoch: int  # How often a loop over that loader had begun, from 1.
    number: int  # From 1.
    indices: tuple[int, ...]  # The first of its indices into the dataset, if it has any.
    size: int  # How many indices it has.
    is_certain: bool  # The model's input was found in it. Otherwise it is only the loader's latest.


class Spot(NamedTuple):
    """A rank's first NaN or inf, in a run of passes that all had one."""

    round: str  # Changes with each abort and repair.
    time_ns: int
    cell: int
    step: int
    stage: Stage
    is_nan: bool
    subject: str  # The input or the operation in which it was seen.
    line: Line
    counts: Counts
    first_end: Counts  # At the end of the run's first pass, and of its last.
    last_end: Counts
    parameters: tuple[str, ...]  # The first of those whose gradients or weights had one.
    affected: int
    total: int
    batch: Batch | None
    is_harmful: bool  # It reached the loss or the weights, unlike an overflow that a loss scaler skips.
    in_weights: bool = False


class Key(NamedTuple):
    seq: int  # Of the loop's first collective with this key.
    time_ns: int
    text: str
    digest: str
    follows: bool  # No backward pass came between the key before and this one.


class Loop(NamedTuple):
    """A loop over keys that calls collectives on one group."""

    key: str
    ranks: tuple[int, ...]
    cell: int
    line: Line
    caller: Line  # The user's innermost line.
    op: str
    keys: tuple[Key, ...]


class Values(NamedTuple):
    checks: tuple[Check, ...]  # Those that are on.
    round: str = ""
    counts: Counts | None = None  # At the end of the latest pass that has been read from the device.
    feeds: tuple[Feed, ...] = ()
    models: tuple[Model, ...] = ()
    spots: tuple[Spot, ...] = ()
    loops: tuple[Loop, ...] = ()


def split_parts(digests: str) -> list[str]:
    return [digests[at : at + PART] for at in range(0, len(digests), PART)]


def until(values: Values, time_ns: int) -> Values:
    """As they were at that time."""
    is_cut = any(feed.passes[-1].time_ns > time_ns for feed in values.feeds if feed.passes)
    return values._replace(
        counts=None if is_cut else values.counts,
        feeds=tuple(
            it._replace(passes=tuple(row for row in it.passes if row.time_ns <= time_ns))
            for it in values.feeds
        ),
        models=tuple(
            it._replace(passes=0, steps=tuple(row for row in it.steps if row.time_ns <= time_ns))
            for it in values.models
        ),
        spots=tuple(it for it in values.spots if it.time_ns <= time_ns),
        loops=tuple(
            it._replace(keys=tuple(row for row in it.keys if row.time_ns <= time_ns)) for it in values.loops
        ),
    )


def without_text(values: Values, shorten: Callable[[Line], Line]) -> Values:
    """For sharing: no names, keys, indices or learning rates. ``shorten`` does the same for a line."""
    return values._replace(
        feeds=tuple(it._replace(line=shorten(it.line)) for it in values.feeds),
        models=tuple(
            it._replace(
                name="",
                line=shorten(it.line),
                bypass=shorten(it.bypass),
                steps=tuple(row._replace(rates=()) for row in it.steps),
            )
            for it in values.models
        ),
        spots=tuple(
            it._replace(subject="", line=shorten(it.line), parameters=(), batch=None) for it in values.spots
        ),
        loops=tuple(
            it._replace(
                line=shorten(it.line),
                caller=shorten(it.caller),
                keys=tuple(row._replace(text="") for row in it.keys),
            )
            for it in values.loops
        ),
    )
