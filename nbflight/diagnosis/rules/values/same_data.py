"""The rule for ``same_data``: data-parallel ranks train on the same batches, or epochs on the same order."""

from __future__ import annotations

import math
from collections import defaultdict

from nbflight.diagnosis.rule import Candidate, Context
from nbflight.diagnosis.rules.values.evidence import checked_by, common_rows, dismissed_ns, sides, warning
from nbflight.recording.labels import place, place_with_source
from nbflight.recording.model import Frame
from nbflight.recording.values import Feed, Pass
from nbflight.text.phrases import rank_list

_PASSES = 16  # So many of the latest are compared.
_DISTINCT = 4  # With fewer different batches, the inputs may be constant, or equal by chance.
_CLOSE = 1e-3  # Equal batches give gradients that differ only by the order of a GPU's sums.
_MAX_GROUPS = 4
_MAX_FINDINGS = 4
Feeds = dict[int, Feed]


def find_same_data(context: Context) -> list[Candidate]:
    recording = context.graph.recording
    dismissed = dismissed_ns(recording)
    alike: dict[str, Feeds] = defaultdict(dict)
    for rank, values in checked_by(recording, "same_data").items():
        recent = [feed for feed in values.feeds if feed.passes and feed.passes[-1].time_ns > dismissed]
        for feed in recent:
            if feed.cell == recent[-1].cell:  # The user has since run other training, perhaps with the fix.
                alike[feed.key][rank] = feed
    found = [_same_batches(feeds) for feeds in alike.values()]
    repeating: dict[object, Feeds] = defaultdict(dict)
    for feeds in alike.values():
        if all(feed.repeats for feed in feeds.values()) and set(feeds) >= set(feeds[min(feeds)].ranks):
            repeating[feeds[min(feeds)].line] |= feeds
    return list(filter(None, [*found, *map(_same_order, repeating.values())]))[:_MAX_FINDINGS]


def _same_batches(feeds: Feeds) -> Candidate | None:
    feed = feeds[min(feeds)]
    if len(feed.ranks) < 2 or set(feeds) != set(feed.ranks):
        return None
    rows = common_rows({rank: each.passes[-4 * _PASSES :] for rank, each in feeds.items()})[-_PASSES:]
    batches = sides({rank: tuple(each[rank].batch for each in rows) for rank in feeds})
    groups = [
        ranks
        for digests, ranks in batches.items()
        if len(ranks) > 1
        and all(digests)
        and len(set(digests)) >= _DISTINCT
        and all(_do_same_work([each[rank] for rank in ranks]) for each in rows)
    ]
    if not groups:
        return None
    culprits = [rank for ranks in groups for rank in ranks]
    also = "".join(f", and so do {rank_list(ranks)}" for ranks in groups[1:_MAX_GROUPS])
    who = f"{rank_list(groups[0])} train on the same batches{also}"
    source = "the loader" if feed.dataset else "the model's call"
    where = f"{source} is at {place_with_source(Frame(*feed.line))}" if feed.line[0] else ""
    details = [f"the last {len(rows)} batches were equal, so these ranks do the work of one", where]
    first = feed.passes[0]
    lines = {rank: feeds[rank].line for rank in culprits}
    return warning(
        "same_data",
        culprits,
        who,
        lines=lines,
        since_ns=first.time_ns,
        cell=feed.cell,
        details=details,
        advice=_advice(feed),
    )


def _do_same_work(rows: list[Pass]) -> bool:
    """Ranks can share inputs and still split the work: by their labels, or as sequence-parallel partners."""
    norms = [row.norm for row in rows if row.is_local and row.norm is not None]
    exchanges = any(row.exchanges for row in rows)
    if len(norms) < len(rows):
        return not exchanges
    is_equal = math.isclose(min(norms), max(norms), rel_tol=_CLOSE / 100 if exchanges else _CLOSE)
    return is_equal or (not exchanges and all(row.is_random for row in rows))


def _advice(feed: Feed) -> str:
    if feed.has_distributed_sampler:
        return "Give each DistributedSampler its rank among all data-parallel ranks, and not a local rank."
    if feed.dataset == "stream":
        return "Split the stream by `dist.get_rank()` in the dataset's `__iter__`, as well as by worker."
    if feed.dataset == "map":
        return "Give the DataLoader `sampler=DistributedSampler(dataset)`."
    return "Give each rank its own part of the data, or its own seed."


def _same_order(feeds: Feeds) -> Candidate:
    feed = feeds[min(feeds)]
    at = f" at {place(Frame(*feed.line))}" if feed.line[0] else ""
    summary = f"the loader{at} gives its batches in the same order in every epoch"
    detail = "its DistributedSampler shuffles by its epoch, and `set_epoch` is not called between epochs"
    return warning(
        "same_data",
        feeds,
        summary,
        lines={rank: each.line for rank, each in feeds.items()},
        since_ns=feed.passes[0].time_ns,
        cell=feed.cell,
        details=[detail],
        advice="Call `sampler.set_epoch(epoch)` before each loop over the loader.",
    )
