"""Groups that got one name, because not every rank called ``new_group`` for each of them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from nbflight.recording.model import SETUP, Group


def namesakes(groups: Iterable[Group]) -> list[list[Group]]:
    """Ranks meet under a group's name, so its description and timeout do not tell it from another."""
    alike = defaultdict(list)
    for group in groups:
        if group.backend != SETUP:
            alike[group.name, group.backend, group.generation, group.epoch].append(group)
    return [some for some in alike.values() if len({frozenset(group.ranks) for group in some}) > 1]
