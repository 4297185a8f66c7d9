"""The rule for ``diverged``: parameters that should be the same on several ranks are not."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from nbflight.diagnosis.findings import Cause
from nbflight.diagnosis.rule import Candidate, Context
from nbflight.diagnosis.rules.values.evidence import (
    checked_by,
    common_rows,
    dismissed_ns,
    is_at_rest,
    listing,
    sides,
    step_name,
    warning,
)
from nbflight.recording.model import Recording
from nbflight.recording.values import ZERO, Model, Step, Values, split_parts
from nbflight.text.phrases import rank_list

_MAX_FINDINGS = 4
_MAX_SIDES = 4
_LONGEST_LOCAL_RUN = 2000  # Steps. Local SGD and DiLoCo average their replicas more often than this.
_FEWEST_STEPS = 4
_SKIPPED = "skipped an optimizer step that the others took"
_SKIP_ADVICE = "Decide together whether to step, by an all_reduce of the condition."
Replicas = dict[int, Model]
Rows = dict[int, Step]


class _Reason(NamedTuple):
    text: str = ""
    advice: str = ""
    cause: Cause | None = None


def find_diverged(context: Context) -> list[Candidate]:
    recording = context.graph.recording
    checked = checked_by(recording, "diverged")
    dismissed = dismissed_ns(recording)
    found = {}
    for replicas in _replicas(checked):
        is_new = any(row.time_ns > dismissed for it in replicas.values() for row in it.steps[-1:])
        if is_new and (each := _differs(recording, checked, replicas) or _skips(recording, replicas)):
            model = replicas[min(replicas)]
            found[model.names, model.ranks] = each  # Its passes are compared until it takes its first step.
    return list(found.values())[:_MAX_FINDINGS]


def _replicas(checked: dict[int, Values]) -> Iterator[Replicas]:
    """Those that all their ranks have reported. A later cell's model replaces one of the same name."""
    alike: dict[tuple[str, tuple[int, ...]], Replicas] = defaultdict(dict)
    for rank, values in checked.items():
        latest = {(it.name, it.kind): it.steps[-1].cell for it in values.models if it.steps}
        for model in values.models:
            if not model.steps or model.steps[-1].cell >= latest[model.name, model.kind]:
                alike[model.key, model.ranks][rank] = model
    return (each for (_, ranks), each in alike.items() if len(ranks) > 1 and set(each) == set(ranks))


def _skips(recording: Recording, replicas: Replicas) -> Candidate | None:
    """A rank has gone past a step of the others, though it may have no later weights to compare."""
    if any(it.kind != "ddp" or it.exchanges or it.steps_alone for it in replicas.values()):
        return None
    leader = max(replicas.values(), key=lambda it: it.steps[-1].number if it.steps else 0)
    missed = {rank: row for rank, model in replicas.items() if (row := _skipped_step(model, leader))}
    if not missed or not _is_orderly(recording):
        return None
    row = min(missed.values())
    ahead = set(replicas).difference(missed)
    summary = f"{_title(leader)} on {rank_list(missed)} has fallen behind that on {rank_list(ahead)}"
    detail = f"{rank_list(missed)} {_SKIPPED}: {step_name(row.in_cell, row.cell)}"
    lines = dict.fromkeys(ahead, leader.line)
    return warning(
        "diverged",
        missed,
        summary,
        lines=lines,
        since_ns=row.time_ns,
        cell=row.cell,
        details=[detail],
        advice=_SKIP_ADVICE,
        step=row.in_cell,
    )


def _skipped_step(model: Model, leader: Model) -> Step | None:
    """The first step that the leader took after a pass, and this replica did not."""
    own = {row.number: row.passes for row in model.steps}
    taken = max(own, default=0)
    if not any(row.number > taken and 0 < row.passes <= model.passes for row in leader.steps):
        return None
    return next(row for row in leader.steps if row.number > taken or own.get(row.number, 0) > row.passes)


def _is_orderly(recording: Recording) -> bool:
    return not any(rank.error_type or rank.returncode for rank in recording.ranks)


def _differs(recording: Recording, checked: dict[int, Values], replicas: Replicas) -> Candidate | None:
    with_parts = common_rows(
        {rank: [row for row in it.steps if row.weights] for rank, it in replicas.items()}
    )
    if not with_parts or _agree(with_parts[-1], "whole"):
        return None
    history = common_rows({rank: it.steps for rank, it in replicas.items()})
    model = replicas[min(replicas)]
    places = _differing(with_parts[-1])
    has_healed = _agree(history[-1], "sample") and not _agree(with_parts[-1], "sample")
    if model.kind == "plain" and all(row.sync == "reduced" for row in history[-1].values()):
        if not any(_were_equal(rows) for rows in history[1:]):
            places = [at for at in places if len(with_parts) > 1 and _share_gradients(with_parts[-2:], at)]
    elif model.kind == "plain" or any(it.steps_alone for it in replicas.values()):
        places = places if _is_never_averaged(recording, checked, replicas, history) else []
    if has_healed or not places:
        return None
    equal, unequal = _onset(history)
    reason = _reason(replicas, equal, unequal)
    # Later on, every rank may differ from every other.
    groups = list(sides({rank: _fingerprint(unequal, rank) for rank in unequal}).values())
    if len(groups) < 2:
        return None
    has_majority = len(groups[0]) > len(groups[1])
    culprits = [rank for ranks in groups[has_majority:] for rank in ranks]
    who = f"on {rank_list(culprits)} differs from that on {rank_list(groups[0])}"
    summary = f"{_title(model)} {who if has_majority else f'differs between {rank_list(culprits)}'}"
    names = recording.parameters.get(model.names, ())
    total = len(split_parts(with_parts[-1][min(replicas)].weights))
    named = [names[at] for at in places if at < len(names)]
    parameters = f"all {total} parameters" if len(places) == total > 3 else listing(named)
    start = (equal or unequal)[min(replicas)]
    return warning(
        "diverged",
        culprits,
        f"{summary}, {_since(equal, unequal)}",
        lines={rank: it.bypass if it.bypass[0] else it.line for rank, it in replicas.items()},
        since_ns=start.time_ns,
        cell=start.cell,
        details=[reason.text, f"they differ in {parameters or f'{len(places)} parameters'}"],
        advice=reason.advice,
        step=start.in_cell,
        cause=reason.cause,
    )


def _title(model: Model) -> str:
    return f"the replica of `{model.name}`" if model.name else "the model's replica"


def _agree(rows: Rows, field: str) -> bool:
    return len({getattr(row, field) for row in rows.values()}) == 1


def _were_equal(rows: Rows) -> bool:
    return _agree(rows, "whole") and bool(rows[min(rows)].whole)


def _fingerprint(rows: Rows, rank: int) -> str:
    return rows[rank].whole or rows[rank].sample


def _differing(rows: Rows) -> list[int]:
    columns = zip(*map(split_parts, {row.weights for row in rows.values()}), strict=False)
    return [at for at, column in enumerate(columns) if len(set(column)) > 1]


def _share_gradients(some: Sequence[Rows], at: int) -> bool:
    """Equal gradients after a reduction show that the parameter is meant to be a replica."""
    seen = [
        {"".join(split_parts(text)[at : at + 1]) for text in {it.gradients for it in rows.values()}}
        for rows in some
    ]
    return all(len(parts) == 1 and parts.isdisjoint((ZERO, "")) for parts in seen)


def _is_never_averaged(
    recording: Recording, checked: dict[int, Values], replicas: Replicas, history: list[Rows]
) -> bool:
    """True if ranks that should train one model together have exchanged nothing of it, and will not."""
    if any(it.exchanges for it in replicas.values()) or not _agree(history[-1], "rates"):
        return False
    values = checked[min(replicas)]
    model = replicas[min(replicas)]
    last = history[-1][min(replicas)]
    beside = (it for it in values.models if it.kind == "ddp" and it.ranks == model.ranks and it.steps)
    is_beside_ddp = any(not it.steps_alone and it.steps[-1].cell == last.cell for it in beside)
    splits_data = any(feed.has_distributed_sampler and feed.cell == last.cell for feed in values.feeds)
    began_equal = history[0][min(replicas)].number == 1 and _agree(history[0], "whole")
    is_over = all(is_at_rest(recording.ranks[rank]) for rank in replicas) and _is_orderly(recording)
    if model.kind == "plain" and is_beside_ddp:
        return splits_data or began_equal
    is_meant = model.kind != "plain" or splits_data
    return is_meant and last.number >= (_FEWEST_STEPS if is_over else _LONGEST_LOCAL_RUN)


def _onset(history: list[Rows]) -> tuple[Rows | None, Rows]:
    """The last step that began with equal weights, if one is known, and the first after it that did not."""
    first = len(history) - 1
    for at in reversed(range(len(history))):
        rows = history[at]
        is_whole = all(row.whole for row in rows.values())
        if not _agree(rows, "whole" if is_whole else "sample"):
            first = at
        elif is_whole:
            is_in_sample = not _agree(history[first], "sample")
            return history[first - 1 if is_in_sample else at], history[first]
    return None, history[first]


def _since(equal: Rows | None, unequal: Rows) -> str:
    after = unequal[min(unequal)]
    if equal is None:
        return (
            "from before its first step"
            if after.number == 1
            else f"since before {step_name(after.in_cell, after.cell)}"
        )
    before = equal[min(equal)]
    if after.number == before.number + 1:
        return f"since {step_name(before.in_cell, before.cell)}"
    if before.cell != after.cell:
        return f"since {step_name(before.in_cell, before.cell)} or later"
    return f"since some time from step {before.in_cell} to {step_name(after.in_cell - 1, after.cell)}"


def _reason(replicas: Replicas, equal: Rows | None, unequal: Rows) -> _Reason:
    rank = min(replicas)
    model = replicas[rank]
    rows = equal or unequal
    if bypassing := [each for each, row in rows.items() if row.sync == "bypassed"]:
        text = (
            f"on {rank_list(bypassing)} its layers were called without the DDP wrapper, "
            "as through `.module`, so its gradients were not reduced"
        )
        file, line, function, source = replicas[bypassing[0]].bypass
        cause = Cause(file, line, source, "This call bypasses DDP.", True, function) if file else None
        return _Reason(text, "Call the wrapper itself, and do that work in the model's `forward`.", cause)
    if rows[rank].sync == "local" and model.kind == "plain":
        text = "nothing reduces its gradients or averages its weights"
        return _Reason(text, "Make it part of a module that DistributedDataParallel wraps.")
    if rows[rank].sync == "local":
        text = (
            "it took steps with gradients that were not reduced, as under `no_sync`, and was never averaged"
        )
        return _Reason(text, "Run the last forward and backward pass before each step outside `no_sync`.")
    if equal is None:
        if unequal[rank].number > 1:
            return _Reason()
        advice = "Broadcast the weights from one rank before training, and load a checkpoint on every rank."
        return _Reason("the ranks began with different weights", advice)
    return _reason_in_step(equal, unequal)


def _reason_in_step(equal: Rows, unequal: Rows) -> _Reason:
    rank = min(equal)
    is_exact = unequal[rank].number == equal[rank].number + 1
    for rows in (equal,) if is_exact else (equal, unequal):
        if not _agree(rows, "passes"):
            fewest = min(row.passes for row in rows.values())
            late = [each for each, row in rows.items() if row.passes > fewest]
            return _Reason(f"{rank_list(late)} {_SKIPPED}", _SKIP_ADVICE)
        if not _agree(rows, "rates"):
            rates = list(sides({each: row.rates for each, row in rows.items()}).items())[:_MAX_SIDES]
            told = "; ".join(
                f"{', '.join(f'{it:.6g}' for it in some)} on {rank_list(ranks)}" for some, ranks in rates
            )
            advice = "Step the scheduler on every rank, and give it values that all ranks share."
            return _Reason(f"the learning rate differs: {told}", advice)
    if is_exact and not _agree(equal, "gradient_sample"):
        return _Reason("their gradients differed at that step, though they had been reduced")
    if is_exact and all(row.gradient_sample for row in equal.values()):
        return _Reason(
            "gradients and learning rates were equal, so the optimizer's state differed, "
            "or the weights were changed after that step"
        )
    return _Reason()
