"""Turns the ranks' reports on an abort into sentences for the user."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator
from itertools import islice
from typing import TypeVar

from nbflight.job.kinds import NOTEBOOK_RANK, RankRole
from nbflight.masking.message import mask_keys
from nbflight.protocol.recovery import RankReport
from nbflight.protocol.replicas import (
    Models,
    OptimizerSummary,
    RepairDone,
    Replica,
    complete_optimizers,
    replicas_by_model,
)
from nbflight.text.phrases import rank_list

_MAX_NAMES = 20
_Value = TypeVar("_Value", bound=Hashable)
_Item = TypeVar("_Item", str, int)


def explain(reports: list[RankReport]) -> list[str]:
    """What the user must know: first the warnings, then what was kept. Dictionary keys are masked."""
    models = [report["models"] for report in reports if "models" in report]
    sentences = [
        *_rescue_failures(reports),
        *_to_set_up_again(reports),
        *_differences(models, NOTEBOOK_RANK),  # No other rank reports its models.
        *_untrusted(reports),
        *_left_ahead(reports),
        *_kept(reports),
    ]
    return list(map(mask_keys, sentences))


def explain_losses(reports: list[RankReport]) -> list[str]:
    """The part of ``explain`` that running the cell again does not put right, without the differences."""
    return list(map(mask_keys, [*_rescue_failures(reports), *_to_set_up_again(reports), *_unsaved(reports)]))


def explain_repairs(repairs: Iterable[RepairDone]) -> list[str]:
    """One sentence for each repair, however many ranks report it."""
    return list(dict.fromkeys(mask_keys(_repair(each)) for each in repairs))


def explain_differences(models: list[Models], role: RankRole) -> list[str]:
    """What still differs between the ranks, with the advice that ranks of this role can follow."""
    return list(map(mask_keys, _differences(models, role)))


def _rescue_failures(reports: list[RankReport]) -> Iterator[str]:
    for reason, ranks in _where_set((each["rank"], each.get("rescue_failure")) for each in reports):
        own = [report for report in reports if report["rank"] in ranks]
        at_risk = sorted({name for report in own for name in report["at_risk"]})
        advice = (
            "Compute or load again what was not copied from another rank."
            if all(report.get("was_given_model") for report in own)
            else "Load a checkpoint."
        )
        yield (
            f"{_names(at_risk) or 'Models and optimizers'} could not be rescued on {rank_list(ranks)}: "
            f"{reason}. Work queued behind the hang may have written wrong values to them. {advice}"
        )
    if ranks := [report["rank"] for report in reports if report.get("half_stepped")]:
        yield (
            f"On {rank_list(ranks)}, the abort came inside an optimizer's step, so that step "
            "is half done. Load a checkpoint if that matters."
        )


def _to_set_up_again(reports: list[RankReport]) -> Iterator[str]:
    if ranks := [report["rank"] for report in reports if report.get("graphs_reset")]:
        yield f"On {rank_list(ranks)}, CUDA graphs with collectives in them were reset: capture them again."
    for places, ranks in _where_listed((each["rank"], each.get("raw_communicators")) for each in reports):
        yield (
            f"On {rank_list(ranks)}, NCCL's raw communicator was taken at {', '.join(places)}. The abort has "
            "destroyed it, and using it can crash the rank: set that code up again."
        )
    for models, ranks in _where_listed((each["rank"], each.get("not_reset")) for each in reports):
        yield f"On {rank_list(ranks)}, {', '.join(models)} could not be reset: wrap the model again."
    for callers, _ in _where_listed((each["rank"], each.get("destroyed_world")) for each in reports):
        yield (
            f"The groups were not rebuilt, because destroy_process_group was called on {rank_list(callers)}. "
            f"Save what you need, then run `%flight restart {','.join(map(str, callers))}`."
        )
    for errors, ranks in _where_listed((each["rank"], each.get("group_errors")) for each in reports):
        yield f"On {rank_list(ranks)}: {' '.join(errors)}"
    for groups, ranks in _where_listed((each["rank"], each.get("dropped_groups")) for each in reports):
        yield (
            f"On {rank_list(ranks)}, these groups were not rebuilt, because some of their ranks do not have "
            f"them: {', '.join(groups)}. Make them again, on all ranks."
        )


def _differences(models: list[Models], role: RankRole) -> Iterator[str]:
    for copies in replicas_by_model(models).values():
        yield from _replica_differences(copies, role)
    for optimizers in complete_optimizers(models).values():
        yield from _optimizer_differences(optimizers, role)


def _replica_differences(copies: list[Replica], role: RankRole) -> Iterator[str]:
    counts = Counter(copy["digest"] for copy in copies)
    # The best source for a repair comes first: an intact replica that most ranks agree with.
    copies = sorted(copies, key=lambda copy: (not copy["is_intact"], -counts[copy["digest"]], copy["rank"]))
    sides = list(_by_value((copy["rank"], copy["digest"]) for copy in copies).values())
    name = copies[0]["name"]
    command = f"`%flight repair --from {copies[0]['rank']}`"
    if len(sides) > 1 and not any(copy["steps_alone"] for copy in copies):
        advice = f"{command} makes them equal again." if role.follows_notebook else "Load a checkpoint."
        yield (
            f"The replicas of `{name}` differ, in weights or optimizer state: "
            f"{' versus '.join(map(rank_list, sides))}. {advice}"
        )
    lacking = sorted(set(copies[0]["ranks"]) - {copy["rank"] for copy in copies})
    if lacking and role.follows_notebook:
        yield (
            f"`{name}` is missing on {rank_list(lacking)}. Build it and its optimizer there, and "
            "wrap it on all its ranks with `init_sync=False`, or the first rank's weights replace the "
            f"others'. Then run {command}."
        )


def _optimizer_differences(optimizers: list[OptimizerSummary], role: RankRole) -> Iterator[str]:
    first = optimizers[0]
    steps = _disagreement((each["rank"], each["steps"]) for each in optimizers)
    if first["is_sharded"] and steps:
        yield (
            f"`{first['name']}` has not taken the same number of steps on every rank ({steps}), so the "
            "shards of its model are from different steps. No rank has a copy of another's shard: load a "
            "checkpoint if that matters."
        )
    all_states = zip(*(each["helpers"] for each in optimizers), strict=False)
    for helper, states in zip(first["helper_names"], all_states, strict=False):
        if sides := _disagreement(zip((each["rank"] for each in optimizers), states, strict=True)):
            advice = " `%flight repair --from RANK` copies it." if role.follows_notebook else ""
            yield f"`{helper}` differs between ranks ({sides}).{advice}"


def _untrusted(reports: list[RankReport]) -> Iterator[str]:
    for names, ranks in _where_listed((each["rank"], each.get("written")) for each in reports):
        yield f"Do not trust {_names(names)} on {rank_list(ranks)}: an aborted operation was writing there."
    for names, ranks in _where_listed((each["rank"], each.get("computed")) for each in reports):
        yield (
            f"Do not trust {_names(names)} on {rank_list(ranks)}: the values may come from work that was "
            "queued behind the hang."
        )
    yield from _unsaved(reports)


def _unsaved(reports: list[RankReport]) -> Iterator[str]:
    for names, ranks in _where_listed((each["rank"], each.get("unsaved")) for each in reports):
        yield (
            f"There was no room or time to rescue {_names(names)} on {rank_list(ranks)}. "
            "If work that was queued behind the hang writes there, the values are wrong."
        )


def _left_ahead(reports: list[RankReport]) -> Iterator[str]:
    """Warns of variables that count steps, which only the user can set back."""
    ahead = {report["rank"]: report["counters_ahead"] for report in reports if report.get("counters_ahead")}
    moves = (
        (rank, ", ".join(f"`{name}` is {now} and was {then}" for name, (then, now) in counters.items()))
        for rank, counters in ahead.items()
    )
    for text, ranks in _by_value(moves).items():
        yield f"On {rank_list(ranks)}, the loop ran ahead: {text} at the dropped step."
    for loaders, ranks in _where_listed((each["rank"], each.get("loaders_ahead")) for each in reports):
        yield f"On {rank_list(ranks)}, {_names(loaders)} has already yielded the dropped step's batch."
    if any(report.get("repairs") or report.get("rewound") for report in reports):
        yield from islice(_unequal_counters(reports), _MAX_NAMES)


def _unequal_counters(reports: list[RankReport]) -> Iterator[str]:
    """Those that would differ even if they were set back on the ranks that ran ahead."""
    lead = 1 + max(report.get("undone_steps", 0) for report in reports)
    names = set.intersection(*(set(report.get("counters", ())) for report in reports))
    for name in sorted(names):
        values = {report["rank"]: report["counters"][name] for report in reports}
        set_back = [each.get("counters_ahead", {}).get(name, [each["counters"][name]])[0] for each in reports]
        is_rank_number = list(values) == list(values.values())
        if 0 < max(set_back) - min(set_back) <= lead and not is_rank_number:
            sides = _disagreement(values.items())
            yield f"`{name}` is not the same on every rank ({sides}). If it counts steps, make it equal."


def _kept(reports: list[RankReport]) -> Iterator[str]:
    yield from dict.fromkeys(_repair(each) for report in reports for each in report.get("repairs", ()))
    if ranks := [report["rank"] for report in reports if report.get("rescued_bytes")]:
        yield f"Models, optimizers and other tensors on {rank_list(ranks)} are as they were at the hang."
    for count, ranks in _where_set((each["rank"], each.get("undone_steps")) for each in reports):
        steps = "1 queued optimizer step was" if count == 1 else f"{count} queued optimizer steps were"
        yield f"On {rank_list(ranks)}, {steps} undone, with the schedulers' steps."
    if any(report.get("rewound") for report in reports):
        yield "The unfinished step was dropped, with its gradients, random draws and running statistics."
    elif any(report.get("had_gradients") for report in reports):
        yield "The gradients were dropped."


def _repair(done: RepairDone) -> str:
    ranks = rank_list(done["ranks"])
    if done["kind"] == "caught_up":
        return (
            f"`{done['name']}` was one step behind on {ranks}, and has now taken it. "
            "What your loop does after a step, such as updating an EMA, has not been done there."
        )
    names = ", ".join(f"`{name}`" for name in done["names"])
    verb = "and its optimizers are" if done["with_optimizers"] else "is" if len(done["names"]) == 1 else "are"
    return f"On {ranks}, {names} {verb} now as on rank {done['source']}."


def _by_value(values: Iterable[tuple[int, _Value]]) -> dict[_Value, list[int]]:
    """Takes pairs of a rank and its value, and returns the ranks that have each value."""
    ranks = defaultdict(list)
    for rank, value in values:
        ranks[value].append(rank)
    return ranks


def _where_set(values: Iterable[tuple[int, _Item | None]]) -> Iterable[tuple[_Item, list[int]]]:
    """Each value that is not empty, with its ranks."""
    return _by_value((rank, value) for rank, value in values if value).items()


def _where_listed(
    lists: Iterable[tuple[int, list[_Item] | None]],
) -> Iterable[tuple[tuple[_Item, ...], list[int]]]:
    """Each list that is not empty, with its ranks."""
    return _by_value((rank, tuple(items)) for rank, items in lists if items).items()


def _disagreement(values: Iterable[tuple[int, Hashable]]) -> str:
    """Says which ranks have which value, or is "" if all have the same."""
    sides = [f"{rank_list(ranks)}: {value}" for value, ranks in _by_value(values).items()]
    return "; ".join(sides) if len(sides) > 1 else ""


def _names(names: Iterable[str]) -> str:
    quoted = [f"`{name}`" for name in names]
    more = f" and {len(quoted) - _MAX_NAMES} more" if len(quoted) > _MAX_NAMES else ""
    return ", ".join(quoted[:_MAX_NAMES]) + more
