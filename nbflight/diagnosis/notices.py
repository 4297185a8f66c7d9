"""What an abort has left for the user to see to. While there is any, the job is not called healthy."""

from __future__ import annotations

from collections import defaultdict

from nbflight.recording.model import ALL_TOPICS, FREED, NOTICE, NOTICE_ENDED, STUCK, Mark
from nbflight.text.phrases import rank_list, sentence

_MAX_NOTICES = 20
_WITHOUT_TEXT = "An abort left something to see to. Its text was left out for sharing."


def standing_notices(marks: list[Mark]) -> list[str]:
    """The ranks that are still stuck, and then what has been neither repaired nor dismissed."""
    return [*_stuck_ranks(marks), *dismissible_notices(marks)]


def dismissible_notices(marks: list[Mark]) -> list[str]:
    topics: dict[str, int] = {}
    for mark in marks:
        if mark.kind == NOTICE:
            topics[mark.text or _WITHOUT_TEXT] = mark.number
        elif mark.kind == NOTICE_ENDED:
            topics = {text: topic for text, topic in topics.items() if mark.number not in (ALL_TOPICS, topic)}
    return list(topics)[-_MAX_NOTICES:]


def _stuck_ranks(marks: list[Mark]) -> list[str]:
    reasons: dict[int, str] = {}
    for mark in marks:
        if mark.kind == STUCK:
            reasons[mark.rank] = mark.text
        elif mark.kind == FREED:
            reasons.pop(mark.rank, None)
    alike = defaultdict(list)
    for rank, why in reasons.items():
        alike[why].append(rank)
    return [
        sentence(f"the last abort could not free {rank_list(ranks)}" + f": {why}" * bool(why))
        for why, ranks in list(alike.items())[:_MAX_NOTICES]
    ]
