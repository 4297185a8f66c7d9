"""Decides, from every rank's description of its models, which rank's state the others take.

Unless the user asks, state is replaced only where the abort or the interrupt explains the difference.
"""

from __future__ import annotations

from nbflight.protocol.replicas import CopyPlan, OptimizerSummary, Replica


def is_complete(replicas: list[Replica]) -> bool:
    return sorted(each["rank"] for each in replicas) == sorted(replicas[0]["ranks"])


def plan_model(replicas: list[Replica]) -> CopyPlan | None:
    """Plans a copy from the intact rank that is furthest, if all that differ are damaged or a step behind."""
    intact = [each for each in replicas if each["is_intact"]]
    if not intact or not is_complete(replicas) or any(each["steps_alone"] for each in replicas):
        return None
    source = max(intact, key=lambda each: (sum(each["steps"]), -each["rank"]))
    others = [each for each in replicas if each["digest"] != source["digest"]]
    if others and all(_is_explained(each, source) for each in others):
        return CopyPlan(source["rank"], [each["rank"] for each in others])
    return None


def _is_explained(replica: Replica, source: Replica) -> bool:
    if len(replica["steps"]) != len(source["steps"]):
        return False
    lags = [ahead - behind for ahead, behind in zip(source["steps"], replica["steps"], strict=True)]
    return not replica["is_intact"] or (1 in lags and set(lags) <= {0, 1})


def plan_catch_up(optimizers: list[OptimizerSummary]) -> list[int]:
    """The ranks that lack the last step of a sharded model, and still hold the gradients for it."""
    ahead = max(optimizers, key=lambda each: each["steps"])
    behind = [each for each in optimizers if each["steps"] != ahead["steps"]]
    can_step = (
        each["steps"] + 1 == ahead["steps"] and each["next_step"] and each["next_step"] == ahead["last_step"]
        for each in behind
    )
    is_intact = all(each["is_intact"] and not each["steps_alone"] for each in optimizers)
    return [each["rank"] for each in behind] if ahead["is_sharded"] and is_intact and all(can_step) else []


def plan_helpers(optimizers: list[OptimizerSummary]) -> CopyPlan | None:
    """Schedulers and scalers follow the intact rank that came furthest in the last step."""

    def progress(each: OptimizerSummary) -> tuple[bool, int, int, bool]:
        return each["is_intact"], each["steps"], each["epochs"], not each["awaits_update"]

    source = max(optimizers, key=progress)
    others = [each for each in optimizers if each["helpers"] != source["helpers"]]
    is_explained = (
        len(each["helpers"]) == len(source["helpers"])
        and progress(each) < progress(source)
        and (not each["is_intact"] or max(source[key] - each[key] for key in ("steps", "epochs")) <= 1)
        for each in others
    )
    if others and source["is_intact"] and not source["steps_alone"] and all(is_explained):
        return CopyPlan(source["rank"], [each["rank"] for each in others])
    return None
