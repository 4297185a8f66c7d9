"""What could not be seen, and failures that no rule calls a fault."""

from __future__ import annotations

from collections import defaultdict

from nbflight.diagnosis.graph import Graph
from nbflight.diagnosis.wording import rank_list, ranks_do, sentence
from nbflight.recording.states import RankState


def blind_spots(graph: Graph) -> list[str]:
    conditions, ranks = graph.conditions, graph.recording.ranks
    unheard = set() if conditions.is_timeless else conditions.unrecorded
    unreachable = conditions.in_state[RankState.UNREACHABLE]
    spots = {
        "the host of {} cannot be reached, so what happens there is unknown": unreachable,
        "nothing has been heard from {}": unheard - unreachable,
        "recording is off on {}, so later operations there are unknown": conditions.switched_off,
        "a CUDA graph was captured on {}. Its replays cannot be seen, nor a hang in one": conditions.captured,
    }
    notes = [sentence(text.format(rank_list(some))) for text, some in spots.items() if some]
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


def failed_exits(graph: Graph) -> list[str]:
    """``sys.exit(1)`` is an orderly end, but a bare "healthy" would hide that the job failed."""
    alike = defaultdict(list)
    for rank in graph.recording.ranks:
        if rank.state == RankState.EXITED and rank.detail.startswith("exited with status"):
            alike[rank.detail].append(rank.rank)
    return [sentence(f"{rank_list(ranks)} {detail}") for detail, ranks in alike.items()]
