"""Whether ranks that were interrupted can go on as they are."""

from collections import Counter
from typing import Any


def out_of_step(counts: list[dict[str, Any]]) -> bool:
    """True if, by each rank's ``member.counts()``, its next operation would meet the wrong partner."""
    if any(rank["open"] or rank["broken"] for rank in counts):
        return True
    issued = {(group, seq) for rank in counts for group, seq in rank["collectives"].items()}
    sent, received = (
        sum((Counter(rank[side]) for rank in counts), Counter()) for side in ("sent", "received")
    )
    return len(issued) > len({group for group, _ in issued}) or sent != received
