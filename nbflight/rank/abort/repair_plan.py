"""Decides, from every rank's description of its models, which rank's state the others take.

State is replaced unasked only where the abort or the interrupt explains the difference.
"""

from __future__ import annotations

from collections import defaultdict
from typing import Any, NamedTuple, TypedDict


class Replica(TypedDict):
    """One rank's copy of a DDP model, with its optimizers."""

    rank: int
    name: str
    ranks: list[int]
    digest: int
    steps: list[int]  # Of each optimizer.
    is_sound: bool  # It was rescued, no step is half applied, and its values are finite.
    steps_alone: bool  # It has taken steps without communicating, so it is meant to differ.
    averages: dict[str, int]  # The digest of each copy of the model, such as an EMA.


class Optimizer(TypedDict):
    """One rank's optimizer of a DDP or sharded model, with the schedulers and loss scalers that serve it."""

    rank: int
    name: str
    ranks: list[int]
    is_sharded: bool
    is_sound: bool
    steps_alone: bool
    steps: int
    last_step: list[Any]  # What its gradients had been through at its last step.
    next_step: list[Any]  # The same now, or [] if it cannot take a step.
    helper_names: list[str]  # Its schedulers, and the loss scalers.
    helpers: list[str]  # The state of each, in words.
    epochs: int  # Steps of its schedulers.
    awaits_update: bool  # A scaler's update() is still to come.


class State(TypedDict):
    replicas: dict[str, Replica]  # Both by identity, which is the same on every rank.
    optimizers: dict[str, Optimizer]


class Copy(NamedTuple):
    source: int
    receivers: list[int]


def replicas_by_model(states: list[State]) -> dict[str, list[Replica]]:
    found = defaultdict(list)
    for state in states:
        for identity, replica in state["replicas"].items():
            found[identity].append(replica)
    return dict(sorted(found.items()))


def complete_optimizers(states: list[State]) -> dict[str, list[Optimizer]]:
    """Those that all of their ranks have."""
    found = defaultdict(list)
    for state in states:
        for identity, optimizer in state["optimizers"].items():
            found[identity].append(optimizer)
    return {identity: each for identity, each in sorted(found.items()) if len(each) == len(each[0]["ranks"])}


def is_complete(replicas: list[Replica]) -> bool:
    return sorted(each["rank"] for each in replicas) == sorted(replicas[0]["ranks"])


def plan_model(replicas: list[Replica]) -> Copy | None:
    """The sound ranks that are furthest must agree. Each other rank must be damaged, or one step behind."""
    sound = [each for each in replicas if each["is_sound"]]
    if not sound or not is_complete(replicas) or any(each["steps_alone"] for each in replicas):
        return None
    source = max(sound, key=lambda each: (sum(each["steps"]), -each["rank"]))
    others = [each for each in replicas if each["digest"] != source["digest"]]
    if others and all(_is_explained(each, source) for each in others):
        return Copy(source["rank"], [each["rank"] for each in others])
    return None


def _is_explained(replica: Replica, source: Replica) -> bool:
    if len(replica["steps"]) != len(source["steps"]):
        return False
    lags = [ahead - behind for ahead, behind in zip(source["steps"], replica["steps"], strict=True)]
    return not replica["is_sound"] or (1 in lags and set(lags) <= {0, 1})


def plan_catch_up(optimizers: list[Optimizer]) -> list[int]:
    """The ranks that lack the last step of a sharded model, and still hold the gradients for it."""
    ahead = max(optimizers, key=lambda each: each["steps"])
    behind = [each for each in optimizers if each["steps"] != ahead["steps"]]
    can_step = (
        each["steps"] + 1 == ahead["steps"] and each["next_step"] and each["next_step"] == ahead["last_step"]
        for each in behind
    )
    is_sound = all(each["is_sound"] and not each["steps_alone"] for each in optimizers)
    return [each["rank"] for each in behind] if ahead["is_sharded"] and is_sound and all(can_step) else []


def plan_helpers(optimizers: list[Optimizer]) -> Copy | None:
    """Schedulers and scalers follow the sound rank that came furthest in the last step."""

    def progress(each: Optimizer) -> tuple[bool, int, int, bool]:
        return each["is_sound"], each["steps"], each["epochs"], not each["awaits_update"]

    source = max(optimizers, key=progress)
    others = [each for each in optimizers if each["helpers"] != source["helpers"]]
    is_explained = (
        len(each["helpers"]) == len(source["helpers"])
        and progress(each) < progress(source)
        and (not each["is_sound"] or max(source[key] - each[key] for key in ("steps", "epochs")) <= 1)
        for each in others
    )
    if others and source["is_sound"] and not source["steps_alone"] and all(is_explained):
        return Copy(source["rank"], [each["rank"] for each in others])
    return None
