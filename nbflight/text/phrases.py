"""Lists of ranks, durations and sentences, worded alike in every message."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

_MAX_SPANS = 12


def shorten(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 3] + "..."


def rank_list(ranks: Iterable[int]) -> str:
    ordered = sorted(set(ranks))
    return (
        f"rank {ordered[0]}" if len(ordered) == 1 else f"ranks {numbers(ordered)}" if ordered else "no rank"
    )


def numbers(ordered: Sequence[int]) -> str:
    """``0-2, 5``. A long list is cut short."""
    runs: list[list[int]] = []
    for number in ordered:
        if runs and number == runs[-1][-1] + 1:
            runs[-1].append(number)
        else:
            runs.append([number])
    shown = [f"{run[0]}-{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs[:_MAX_SPANS]]
    rest = sum(len(run) for run in runs[_MAX_SPANS:])
    return ", ".join(shown) + (f" and {rest:,} more" if rest else "")


def ranks_do(ranks: Iterable[int], singular: str, plural: str) -> str:
    """``rank 2 waits``, ``ranks 0, 1 wait``."""
    distinct = set(ranks)
    return f"{rank_list(distinct)} {singular if len(distinct) == 1 else plural}"


def sentence(text: str) -> str:
    return text[:1].upper() + text[1:] + ("" if text.endswith((".", "?", "!")) else ".")


def duration(nanoseconds: float) -> str:
    seconds = nanoseconds / 1e9
    if seconds < 0.9995:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 3:
        return f"{seconds:.1f} s"
    return f"{seconds:.0f} s" if seconds < 120 else f"{seconds / 60:.0f} min"
