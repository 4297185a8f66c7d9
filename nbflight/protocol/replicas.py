"""How a rank describes its models and optimizers, so that ranks can be compared, and what a repair did."""

from __future__ import annotations

from collections import defaultdict
from typing import Literal, NamedTuple, TypedDict

# What an optimizer's step starts from: the backward passes since its last step, the version counters of its
# first gradient, and the learning rates. Ranks with equal inputs have treated their gradients alike.
StepInputs = list[float]


class Replica(TypedDict):
    """One rank's copy of a DDP model, with its optimizers."""

    rank: int
    name: str
    ranks: list[int]  # All that should have a copy.
    digest: int  # Of its parameters and optimizer state.
    steps: list[int]  # Of each optimizer.
    is_intact: bool  # It was rescued, no step is half applied, and its values are finite.
    steps_alone: bool  # It has taken steps without communicating, so it is meant to differ.
    averages: dict[str, int]  # The digest of each copy of the model, such as an EMA.


class OptimizerSummary(TypedDict):
    """One rank's optimizer of a DDP or sharded model, with its helpers: schedulers and loss scalers."""

    rank: int
    name: str
    ranks: list[int]
    is_sharded: bool
    is_intact: bool
    steps_alone: bool
    steps: int
    last_step: StepInputs  # Empty if that step communicated, so that no rank can repeat it alone.
    next_step: StepInputs  # Empty if it cannot take a step now.
    helper_names: list[str]
    helpers: list[str]  # The state of each, such as "step 5".
    epochs: int  # Steps of its schedulers.
    awaits_update: bool  # A scaler's update() is still to come.


class Models(TypedDict):
    """All that one rank trains. The keys are identities, which are the same on every rank."""

    replicas: dict[str, Replica]
    optimizers: dict[str, OptimizerSummary]


class CopyPlan(NamedTuple):
    source: int
    receivers: list[int]


class Copied(TypedDict):
    """A repair that copied these variables from one rank to others."""

    kind: Literal["copied"]
    names: list[str]
    with_optimizers: bool
    source: int
    ranks: list[int]


class CaughtUp(TypedDict):
    """A repair in which an optimizer took the step that it lacked on these ranks."""

    kind: Literal["caught_up"]
    name: str
    ranks: list[int]


RepairDone = Copied | CaughtUp


def no_models() -> Models:
    return Models(replicas={}, optimizers={})


def replicas_by_model(ranks: list[Models]) -> dict[str, list[Replica]]:
    found = defaultdict(list)
    for models in ranks:
        for identity, replica in models["replicas"].items():
            found[identity].append(replica)
    return dict(sorted(found.items()))


def complete_optimizers(ranks: list[Models]) -> dict[str, list[OptimizerSummary]]:
    """The optimizers that exist on all of their ranks, by identity."""
    found = defaultdict(list)
    for models in ranks:
        for identity, optimizer in models["optimizers"].items():
            found[identity].append(optimizer)
    return {identity: each for identity, each in sorted(found.items()) if len(each) == len(each[0]["ranks"])}
