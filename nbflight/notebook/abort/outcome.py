"""How an abort has turned out for a notebook's ranks: as data, and as text."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import Literal, TypedDict

from nbflight.job.messages import AbortReport
from nbflight.notebook.output.printer import abort_lines, stuck_lines
from nbflight.protocol.recovery import RankReport
from nbflight.rank.abort.report import explain
from nbflight.text.phrases import numbers, ranks_do, sentence


class LostRank(TypedDict):
    """A rank that cannot take part in rebuilding the groups."""

    rank: int
    cause: Literal["blocked", "ended", "gpu_failed"]  # Only a blocked rank can recover without a restart.
    why: str


class AbortOutcome(TypedDict):
    """At most one of ``lost``, ``rebuild_error`` and ``reports`` is set, and none if the ranks were ended."""

    world_size: int
    # Oldest first, since another can begin during the rebuild. Empty if only the groups were rebuilt.
    aborts: list[AbortReport]
    lost: list[LostRank]
    rebuild_error: str
    reports: list[RankReport]


def describe(outcome: AbortOutcome) -> list[str]:
    """What the user must know, in lines."""
    aborts = outcome["aborts"]
    lines = [line for abort in aborts for line in abort_lines(abort)]
    if aborts and aborts[-1]["ends"]:
        return [*lines, "The ranks have been ended; `%flight start` starts new ones."]
    if lost := outcome["lost"]:
        lines += stuck_lines({each["rank"]: each["why"] for each in lost})
        if aborts and (blocked := [each["rank"] for each in lost if each["cause"] == "blocked"]):
            who = ranks_do(blocked, "comes", "come")
            lines.append(f"If {who} free later, the next cell goes on with nothing lost.")
        return [*lines, restart_advice([each["rank"] for each in lost], range(outcome["world_size"]))]
    if outcome["rebuild_error"]:
        return [*lines, *describe_failure(outcome), "`%flight abort` tries again."]
    return lines + explain(outcome["reports"])


def describe_failure(outcome: AbortOutcome) -> list[str]:
    """What keeps the job from going on, and the monitor cannot see for itself."""
    failed = {each["rank"]: each["why"] for each in outcome["lost"] if each["cause"] == "gpu_failed"}
    error = outcome["rebuild_error"]
    return stuck_lines(failed) + [f"The groups could not be rebuilt. {sentence(error)}"] * bool(error)


def restart_advice(ranks: Collection[int], everyone: Iterable[int]) -> str:
    command = f"`%flight restart {','.join(map(str, sorted(ranks)))}`"
    loss = "it, which loses its variables" if len(ranks) == 1 else "them, which loses their variables"
    others = numbers([rank for rank in everyone if rank not in ranks]).replace(" ", "")
    kept = f" The others keep theirs, and `%%ranks {others}` can save them first." if others else ""
    return f"{command} replaces {loss}, and rebuilds the groups.{kept}"
