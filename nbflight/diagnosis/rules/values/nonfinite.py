"""The rule for ``nonfinite``: the rank that had NaN or inf before any collective could have brought it."""

from __future__ import annotations

from nbflight.diagnosis.rule import Candidate, Context
from nbflight.diagnosis.rules.values.evidence import (
    checked_by,
    dismissed_ns,
    is_at_rest,
    listing,
    step_name,
    warning,
)
from nbflight.recording.labels import place, place_with_source
from nbflight.recording.model import Frame, Recording
from nbflight.recording.values import Batch, Counts, Spot, Values
from nbflight.text.phrases import rank_list, ranks_do

_PATIENCE_NS = 10_000_000_000  # For a rank that has not reported the same pass.
_ORDER = ("batch", "activations", "loss", "gradients", "weights")
_ADVICE = {
    "batch": "Clean or skip that batch's samples where they are loaded.",
    "activations": "Run that batch again on one rank, and look at each layer's output.",
    "loss": "Run that batch again on one rank. Look for a division by zero, or a log of zero, in the loss.",
    "gradients": "Run that batch again under `torch.autograd.detect_anomaly()`, which names the operation.",
    "weights": "Look at the optimizer's eps and learning rate, and at what changes gradients before it.",
}


def find_nonfinite(context: Context) -> list[Candidate]:
    recording = context.graph.recording
    checked = checked_by(recording, "nonfinite")
    dismissed = dismissed_ns(recording)
    harmful = [
        it for each in checked.values() for it in each.spots if it.is_harmful and it.time_ns > dismissed
    ]
    if not harmful:
        return []
    round_ = min(harmful, key=lambda spot: spot.time_ns).round
    spots = {
        rank: [it for it in values.spots if it.round == round_ and it.time_ns > dismissed]
        for rank, values in checked.items()
    }
    harmed = {rank: it for rank, some in spots.items() for it in reversed(some) if it.is_harmful}
    first = next(iter(_origins(harmed).values()))
    related = {
        rank: it
        for rank, some in spots.items()
        for it in reversed(some)
        if it is first or _overlaps(it, first)
    }
    if any(
        _may_yet_report(recording, rank, checked[rank], first) for rank in checked.keys() - related.keys()
    ):
        return []
    return [_finding(_origins(related), related)]


def _is_behind(counts: Counts, other: Counts) -> bool:
    return any(count < other.get(name, count) for name, count in counts.items() if ">" not in name)


def _overlaps(spot: Spot, harm: Spot) -> bool:
    """Whether the two runs of passes were at one time. An overflow in the pass before is no part of it."""
    if _is_behind(spot.last_end, harm.counts) or _is_behind(harm.last_end, spot.counts):
        return False
    return spot.is_harmful or harm.stage in ("gradients", "weights") or _is_behind(harm.counts, spot.last_end)


def _may_yet_report(recording: Recording, rank: int, values: Values, spot: Spot) -> bool:
    is_behind = values.round == spot.round and (
        not values.counts or _is_behind(values.counts, spot.first_end)
    )
    is_recent = recording.job.taken_ns - spot.time_ns < _PATIENCE_NS
    return is_behind and is_recent and not is_at_rest(recording.ranks[rank])


def _origins(spots: dict[int, Spot]) -> dict[int, Spot]:
    """Those that came before their rank had received anything from a rank that had one already."""
    earliest: dict[str, int] = {}
    for rank, spot in spots.items():
        for name, count in spot.counts.items():
            if not name.endswith(f">{rank}"):
                earliest[name] = min(earliest.get(name, count), count)

    def is_own(rank: int, spot: Spot) -> bool:
        received = ((name, n) for name, n in spot.counts.items() if name.partition(">")[2] in ("", str(rank)))
        return all(count <= earliest.get(name, count) for name, count in received)

    own = {rank: spot for rank, spot in spots.items() if is_own(rank, spot)} or spots
    first = min((spot.cell, spot.step) for spot in own.values())
    return {rank: spot for rank, spot in own.items() if (spot.cell, spot.step) == first}


def _finding(origins: dict[int, Spot], spots: dict[int, Spot]) -> Candidate:
    rank, spot = min(origins.items(), key=lambda item: (_ORDER.index(item[1].stage), item[0]))
    culprits = [other for other, each in origins.items() if each.stage == spot.stage]
    others = set(spots).difference(culprits)
    value = "NaN" if spot.is_nan else "inf"
    whose = "its" if len(culprits) == 1 else "their"
    first = " first" if others else ""
    when = step_name(spot.step, spot.cell)
    summary = f"{rank_list(culprits)} had {value}{first} in {whose} {spot.stage}, at {when}"
    if spot.stage == "weights":
        summary = f"the optimizer's {when} put {value} in the weights of {rank_list(culprits)}"
    if others:
        summary += f", and it spread to {rank_list(others)}"
    where = f"it was seen in {spot.subject}" if spot.subject and spot.stage != "loss" else ""
    if spot.line[0]:
        at = f"at {place_with_source(Frame(*spot.line))}"
        where = (
            f"{where}, {at}"
            if where
            else f"that pass ran {at}"
            if spot.stage != "weights"
            else f"that is {at}"
        )
    in_weights = [other for other, each in spots.items() if each.in_weights]
    details = [
        where,
        _parameters(spot, spots),
        _batch(rank, spot.batch) if spot.batch else "",
        f"{ranks_do(in_weights, 'has', 'have')} it in the weights now, so load a checkpoint"
        if in_weights
        else "",
    ]
    lines = {each: origins[each].line for each in culprits}
    return warning(
        "nonfinite",
        culprits,
        summary,
        lines=lines,
        since_ns=spot.time_ns,
        cell=spot.cell,
        details=details,
        advice=_ADVICE[spot.stage],
        step=spot.step,
    )


def _parameters(origin: Spot, spots: dict[int, Spot]) -> str:
    """Each rank sees only its own shard of a sharded model's gradients."""
    same_pass = [it for it in spots.values() if it.step == origin.step and it.total == origin.total]
    names = list(dict.fromkeys(name for it in (origin, *same_pass) for name in it.parameters))
    count = max(len(names), *(it.affected for it in same_pass))
    part = "weights" if origin.stage == "weights" else "gradients"
    if not count:
        return "the gradients of that pass stayed finite" if origin.total else ""
    if count >= origin.total > 3:
        return f"it reached the {part} of all {origin.total} parameters"
    return f"it reached the {part} of {listing(names, count) if names else f'{count} parameters'}"


def _batch(rank: int, batch: Batch) -> str:
    which = f"number {batch.number} in epoch {batch.epoch} (both from 1)"
    loader = f" of the loader at {place(Frame(*batch.line))}" if batch.line[0] else " of its loader"
    text = f"rank {rank}'s {'batch' if batch.is_certain else 'latest batch'} was {which}{loader}"
    if batch.indices:
        more = f", and {batch.size - len(batch.indices)} more" if batch.size > len(batch.indices) else ""
        text += f", with the dataset's items {list(batch.indices)}{more}"
    return text
