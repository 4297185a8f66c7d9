"""What could not be seen, and failures that no rule calls a fault."""

from __future__ import annotations

from collections import defaultdict

from nbflight.diagnosis.analysis.namesakes import namesakes
from nbflight.diagnosis.analysis.wait_graph import WaitGraph
from nbflight.diagnosis.findings import Finding
from nbflight.protocol.states import RankState
from nbflight.recording.model import UNRECORDED, Mark, Recording
from nbflight.text.phrases import rank_list, ranks_do, sentence

_NOT_RECORDED = "is not recorded. A hang there is not seen, and Abort may not end it"
_NO_ABORT = "is recorded, but Abort may not be able to free or rebuild it"
_SCAN_EACH_HOST = "Run `nbflight scan -o FILE` on each host, and give all the files to `nbflight analyze`"
_MAX_LIMITS = 10


def blind_spots(graph: WaitGraph) -> list[str]:
    conditions = graph.conditions
    ranks = graph.recording.ranks
    unheard = conditions.unrecorded if graph.evidence.follows_ranks else set()
    unscanned = conditions.unrecorded if graph.evidence.is_sampled else set()
    unreachable = conditions.in_state[RankState.UNREACHABLE] - conditions.unrecorded
    spots = {
        "the host of {} cannot be reached, so what happens there is unknown": unreachable,
        "nothing has been heard from {}, so what happens there is unknown": unheard,
        "nothing is known of {}. " + _SCAN_EACH_HOST: unscanned,
        "recording is off on {}, so later operations there are unknown": conditions.switched_off,
        "a CUDA graph on {} has replays that cannot be seen, nor a hang in one": conditions.captured,
    }
    notes = [sentence(text.format(rank_list(some))) for text, some in spots.items() if some]
    reasons = [mark.text for mark in graph.recording.marks if mark.kind == "off" and mark.text]
    notes += [sentence(f"recording was switched off because of this: {why}") for why in reasons[:1]]
    notes += _limits(conditions.limits)
    overrun = [rank for rank in ranks if rank.lost]
    if overrun:
        notes.append(
            sentence(
                f"{ranks_do([rank.rank for rank in overrun], 'has', 'have')} a gap: "
                f"{sum(rank.lost for rank in overrun):,} operations were overwritten before they were read. "
                "A larger NBFLIGHT_BUFFER_SIZE prevents that"
            )
        )
    return notes


def _limits(marks: list[Mark]) -> list[str]:
    ranks = defaultdict(list)
    for mark in marks:
        ranks[mark.kind, mark.text or "a group"].append(mark.rank)
    return [
        sentence(f"on {rank_list(some)}, {subject} {_NOT_RECORDED if kind == UNRECORDED else _NO_ABORT}")
        for (kind, subject), some in list(ranks.items())[:_MAX_LIMITS]
    ]


def shared_names(recording: Recording, faults: list[Finding]) -> list[str]:
    """Groups that got one name from ``new_group``. Which ranks then connect is a race."""
    if any(fault.op == "new_group" for fault in faults):
        return []
    latest = max(((group.generation, group.epoch) for group in recording.groups), default=None)
    shared = namesakes(group for group in recording.groups if (group.generation, group.epoch) == latest)
    asked = {each.members for each in recording.signatures if each.op == "new_group"} if shared else set()
    for groups in shared:
        if len(twins := sorted({tuple(sorted(group.ranks)) for group in groups} & asked)) > 1:
            name = groups[0].name
            return [
                f"The groups of {rank_list(twins[0])} and of {rank_list(twins[1])} share the name {name}, "
                "because not every rank called new_group for both. Unless they are split off a world that "
                "has a device_id, they can hang or connect the wrong ranks. Make every group on every rank."
            ]
    return []


def failed_exits(graph: WaitGraph) -> list[str]:
    """``sys.exit(1)`` is an orderly end, but a bare "healthy" would hide that the job failed."""
    alike = defaultdict(list)
    for rank in graph.recording.ranks:
        if rank.state == RankState.EXITED and (rank.returncode or 0) > 0:
            alike[rank.returncode].append(rank.rank)
    return [sentence(f"{rank_list(ranks)} exited with status {code}") for code, ranks in alike.items()]
