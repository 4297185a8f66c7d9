"""Puts the ranks' reports on an abort into sentences for the user."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from nbflight.diagnosis.wording import rank_list

Report = dict[str, Any]


def explain(reports: list[Report]) -> list[str]:
    """The warnings come first."""
    parts = _losses, _replicas, _shards, _helpers, _written, _kept
    return [sentence for part in parts for sentence in part(reports)]


def _by_value(pairs: Iterable[tuple[int, Any]]) -> dict[Any, list[int]]:
    ranks = defaultdict(list)
    for rank, value in pairs:
        ranks[value].append(rank)
    return ranks


def _having(reports: list[Report], key: str) -> dict[Any, list[int]]:
    values = ((report["rank"], report[key]) for report in reports if report.get(key))
    return _by_value((rank, tuple(value) if isinstance(value, list) else value) for rank, value in values)


def _names(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _losses(reports: list[Report]) -> Iterator[str]:
    for reason, ranks in _having(reports, "lost").items():
        at_risk = sorted(
            {name for report in reports if report["rank"] in ranks for name in report["at_risk"]}
        )
        yield (
            f"{_names(at_risk) or 'Models and optimizers'} could not be rescued on {rank_list(ranks)}: "
            f"{reason}. Work queued behind the hang may have written wrong values to them. Load a checkpoint "
            "or, for DDP, copy them from a rank that is whole with `%flight repair --from RANK`."
        )
    if ranks := _having(reports, "half_stepped").get(True, []):
        yield (
            f"On {rank_list(ranks)}, the abort came inside an optimizer's step, so that step "
            "is half done. Load a checkpoint if that matters."
        )
    if ranks := _having(reports, "graphs").get(True, []):
        yield f"On {rank_list(ranks)}, CUDA graphs with collectives in them were reset: capture them again."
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


class _Copy(NamedTuple):
    """One rank's replica."""

    was_lost: bool
    was_torn: bool
    rank: int
    name: str
    digest: int


def _replicas(reports: list[Report]) -> Iterator[str]:
    models = defaultdict(list)
    for report in reports:
        for name, replica in report.get("replicas", {}).items():
            was_torn = bool(report.get("half_stepped") or name in report.get("written", ()))
            copy = _Copy(bool(report.get("lost")), was_torn, report["rank"], name, replica["digest"])
            models[replica["identity"], tuple(replica["ranks"])].append(copy)
    for (_, members), copies in models.items():
        counts = Counter(copy.digest for copy in copies)
        copies.sort(key=lambda copy: (copy.was_lost, copy.was_torn, -counts[copy.digest], copy.rank))
        sides = list(_by_value((copy.rank, copy.digest) for copy in copies).values())
        name, repair = copies[0].name, f"`%flight repair --from {copies[0].rank}`"
        if len(sides) > 1:
            yield (
                f"The replicas of `{name}` differ, in weights or optimizer state: "
                f"{' against '.join(map(rank_list, sides))}. {repair} makes them one again."
            )
        if lacking := sorted(set(members) - {copy.rank for copy in copies}):
            yield (
                f"`{name}` is missing on {rank_list(lacking)}. Build it and its optimizer there, and "
                "wrap it on all its ranks with `init_sync=False`, or the first rank's weights replace the "
                f"others'. Then run {repair}."
            )


def _disagreements(reports: list[Report], key: str) -> Iterator[tuple[str, str]]:
    """Each name whose value differs between the ranks that have it, and who has which."""
    for name in sorted({name for report in reports for name in report.get(key, {})}):
        values = _by_value((each["rank"], each[key][name]) for each in reports if name in each.get(key, {}))
        if len(values) > 1:
            yield name, "; ".join(f"{rank_list(ranks)}: {value}" for value, ranks in values.items())


def _shards(reports: list[Report]) -> Iterator[str]:
    for name, sides in _disagreements(reports, "steps"):
        yield (
            f"`{name}` has not taken the same number of steps on every rank ({sides}), so the shards "
            "of its model are from different steps. No rank has a copy of another's shard: load a "
            "checkpoint if that matters."
        )


def _helpers(reports: list[Report]) -> Iterator[str]:
    for name, sides in _disagreements(reports, "helpers"):
        yield (
            f"`{name}` differs between ranks ({sides}). If it serves a DDP model, "
            "`%flight repair --from RANK` copies it too."
        )


def _written(reports: list[Report]) -> Iterator[str]:
    replicated = {name for report in reports for name in report.get("replicas", {})}
    for names, ranks in _having(reports, "written").items():
        yield f"Do not trust {_names(names)} on {rank_list(ranks)}: an aborted operation was writing there."
        if models := sorted(replicated.intersection(names)):
            yield f"`%flight repair --from RANK` copies {_names(models)} from a rank that is whole."
    if ranks := _having(reports, "queued").get(True, []):
        yield f"Whatever else {rank_list(ranks)} computed on the GPU behind the hang may hold wrong values."


def _kept(reports: list[Report]) -> Iterator[str]:
    if ranks := [report["rank"] for report in reports if report.get("rescued")]:
        yield f"Parameters, buffers and optimizer state on {rank_list(ranks)} are as they were at the hang."
    for count, ranks in _having(reports, "undone").items():
        steps = "1 queued optimizer step was" if count == 1 else f"{count} queued optimizer steps were"
        yield f"On {rank_list(ranks)}, {steps} undone, with the schedulers' steps; loop counters were not."
    if _having(reports, "gradients"):
        yield "The gradients of the unfinished step were dropped."
