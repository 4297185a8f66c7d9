"""Puts the ranks' reports on an abort into sentences for the user."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from nbflight.masking.message import mask_keys
from nbflight.rank.abort import repair_plan
from nbflight.rank.abort.repair_plan import State
from nbflight.text.phrases import rank_list

Report = dict[str, Any]

_MAX_NAMES = 20


def explain(reports: list[Report]) -> list[str]:
    """The warnings come first."""
    states = [report["state"] for report in reports if "state" in report]
    warnings = [*_losses(reports), *differences(states, in_notebook=True), *_untrusted(reports)]
    return list(map(mask_keys, [*warnings, *_left_ahead(reports), *_kept(reports)]))


def _by_value(pairs: Iterable[tuple[int, Any]]) -> dict[Any, list[int]]:
    ranks = defaultdict(list)
    for rank, value in pairs:
        ranks[value].append(rank)
    return ranks


def _having(reports: list[Report], key: str) -> dict[Any, list[int]]:
    values = ((report["rank"], report[key]) for report in reports if report.get(key))
    return _by_value((rank, tuple(value) if isinstance(value, list) else value) for rank, value in values)


def _names(names: Iterable[str]) -> str:
    quoted = [f"`{name}`" for name in names]
    more = f" and {len(quoted) - _MAX_NAMES} more" if len(quoted) > _MAX_NAMES else ""
    return ", ".join(quoted[:_MAX_NAMES]) + more


def _sides(values: Iterable[tuple[int, Any]]) -> str:
    """Who has which value, or "" if all have the same."""
    sides = _by_value(values)
    return (
        "; ".join(f"{rank_list(ranks)}: {value}" for value, ranks in sides.items()) if len(sides) > 1 else ""
    )


def _losses(reports: list[Report]) -> Iterator[str]:
    for reason, ranks in _having(reports, "lost").items():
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
    if ranks := _having(reports, "half_stepped").get(True, []):
        yield (
            f"On {rank_list(ranks)}, the abort came inside an optimizer's step, so that step "
            "is half done. Load a checkpoint if that matters."
        )
    if ranks := _having(reports, "graphs").get(True, []):
        yield f"On {rank_list(ranks)}, CUDA graphs with collectives in them were reset: capture them again."
    for places, ranks in _having(reports, "raw").items():
        yield (
            f"On {rank_list(ranks)}, NCCL's raw communicator was taken at {', '.join(places)}. The abort has "
            "destroyed it, and using it can crash the rank: set that code up again."
        )
    for models, ranks in _having(reports, "unmended").items():
        yield f"On {rank_list(ranks)}, {', '.join(models)} could not be reset: wrap the model again."
    for strayed in _having(reports, "strayed"):
        yield (
            f"The groups were not rebuilt, because destroy_process_group was called on {rank_list(strayed)}. "
            f"Save what you need, then run `%flight restart {','.join(map(str, strayed))}`."
        )
    for failures, ranks in _having(reports, "broken").items():
        yield f"On {rank_list(ranks)}: {' '.join(failures)}"
    for groups, ranks in _having(reports, "dropped").items():
        yield (
            f"On {rank_list(ranks)}, groups that not all of their members have were not rebuilt "
            f"({', '.join(groups)}): make them again, on all ranks."
        )


def differences(states: list[State], in_notebook: bool) -> Iterator[str]:
    """What still differs between the ranks, since no rank was plainly right."""
    for copies in repair_plan.replicas_by_model(states).values():
        counts = Counter(copy["digest"] for copy in copies)
        copies.sort(key=lambda copy: (not copy["is_sound"], -counts[copy["digest"]], copy["rank"]))
        sides = list(_by_value((copy["rank"], copy["digest"]) for copy in copies).values())
        name, repair = copies[0]["name"], f"`%flight repair --from {copies[0]['rank']}`"
        if len(sides) > 1 and not any(copy["steps_alone"] for copy in copies):
            yield (
                f"The replicas of `{name}` differ, in weights or optimizer state: "
                f"{' against '.join(map(rank_list, sides))}. "
                + (f"{repair} makes them one again." if in_notebook else "Load a checkpoint.")
            )
        if in_notebook and (lacking := sorted(set(copies[0]["ranks"]) - {copy["rank"] for copy in copies})):
            yield (
                f"`{name}` is missing on {rank_list(lacking)}. Build it and its optimizer there, and "
                "wrap it on all its ranks with `init_sync=False`, or the first rank's weights replace the "
                f"others'. Then run {repair}."
            )
    for optimizers in repair_plan.complete_optimizers(states).values():
        name = optimizers[0]["name"]
        if optimizers[0]["is_sharded"] and (
            steps := _sides((each["rank"], each["steps"]) for each in optimizers)
        ):
            yield (
                f"`{name}` has not taken the same number of steps on every rank ({steps}), so the shards "
                "of its model are from different steps. No rank has a copy of another's shard: load a "
                "checkpoint if that matters."
            )
        all_helpers = zip(*(each["helpers"] for each in optimizers), strict=False)
        for helper, helpers in zip(optimizers[0]["helper_names"], all_helpers, strict=False):
            if places := _sides(zip((each["rank"] for each in optimizers), helpers, strict=True)):
                advice = " `%flight repair --from RANK` copies it." if in_notebook else ""
                yield f"`{helper}` differs between ranks ({places}).{advice}"


def _untrusted(reports: list[Report]) -> Iterator[str]:
    for names, ranks in _having(reports, "written").items():
        yield f"Do not trust {_names(names)} on {rank_list(ranks)}: an aborted operation was writing there."
    for names, ranks in _having(reports, "computed").items():
        yield f"Do not trust {_names(names)} on {rank_list(ranks)}: that may have been made behind the hang."
    for names, ranks in _having(reports, "unsaved").items():
        yield (
            f"There was no room or time to rescue {_names(names)} on {rank_list(ranks)}. "
            "If work that was queued behind the hang writes there, the values are wrong."
        )
    if ranks := _having(reports, "queued").get(True, []):
        yield f"CuPy arrays that {rank_list(ranks)} computed behind the hang may hold wrong values."


def _left_ahead(reports: list[Report]) -> Iterator[str]:
    """The variables that count steps, and which only the user can set back."""
    ahead = [(report["rank"], report["ahead"]) for report in reports if report.get("ahead")]
    moves = (
        (rank, ", ".join(f"`{name}` is {now} and was {then}" for name, (then, now) in counters.items()))
        for rank, counters in ahead
    )
    for text, ranks in _by_value(moves).items():
        yield f"On {rank_list(ranks)}, the loop ran ahead: {text} at the dropped step."
    for names, ranks in _having(reports, "loaders").items():
        yield f"On {rank_list(ranks)}, {_names(names)} has already given the dropped step's batch."
    if not any(report.get("repaired") or report.get("rewound") for report in reports):
        return
    lead = 1 + max(report.get("undone", 0) for report in reports)
    names = set.intersection(*(set(report.get("counters", ())) for report in reports))
    for name in sorted(names.difference(*(counters for _, counters in ahead)))[:_MAX_NAMES]:
        values = {report["rank"]: report["counters"][name] for report in reports}
        if 0 < max(values.values()) - min(values.values()) <= lead and list(values) != list(values.values()):
            sides = _sides(values.items())
            yield f"`{name}` is not the same on every rank ({sides}). If it counts steps, make it equal."


def _kept(reports: list[Report]) -> Iterator[str]:
    yield from dict.fromkeys(sentence for report in reports for sentence in report.get("repaired", ()))
    if ranks := [report["rank"] for report in reports if report.get("rescued")]:
        yield f"Models, optimizers and other tensors on {rank_list(ranks)} are as they were at the hang."
    for count, ranks in _having(reports, "undone").items():
        steps = "1 queued optimizer step was" if count == 1 else f"{count} queued optimizer steps were"
        yield f"On {rank_list(ranks)}, {steps} undone, with the schedulers' steps."
    if _having(reports, "rewound"):
        yield "The unfinished step was dropped, with its gradients, random draws and running statistics."
    elif _having(reports, "gradients"):
        yield "The gradients were dropped."
