"""Whether ranks that were interrupted can go on as they are."""

from collections import Counter

from nbflight.protocol.recovery import Counts


def out_of_step(counts: list[Counts]) -> bool:
    """True if some rank's next operation would be matched with the wrong one on its peers."""
    if any(rank["open"] or rank["broken"] for rank in counts):
        return True
    issued = {(group, seq) for rank in counts for group, seq in rank["collectives"].items()}
    sent = sum((Counter(rank["sent"]) for rank in counts), Counter[str]())
    received = sum((Counter(rank["received"]) for rank in counts), Counter[str]())
    return len(issued) > len({group for group, _ in issued}) or sent != received


def stopped_between_steps(counts: list[Counts]) -> bool:
    """True if the stop button has stopped each of these ranks at the end of a training step."""
    return all(rank["has_stopped"] for rank in counts)


def left_mid_step(counts: list[Counts], ended_alike: bool) -> bool:
    """True if these ranks' models must be reset and compared, after a cell that failed.

    ``ended_alike``: each rank raised an error of its own at the same line. Its gradients and its last forward
    pass are then kept for the user to look at, as in plain PyTorch.
    """
    if any(rank["is_mid_pass"] for rank in counts):
        return True
    places = {tuple(rank["training"]) for rank in counts}
    has_trained = any(map(any, places))
    return has_trained and not stopped_between_steps(counts) and (len(places) > 1 or not ended_alike)
