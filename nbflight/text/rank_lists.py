"""Reads a list of ranks or GPUs as a user types it."""

from __future__ import annotations

import re

from nbflight.errors import FlightError


def parse_numbers(text: str, count: int, noun: str = "rank") -> list[int]:
    """``0,2-3`` as a list in the order given. Each number must be below ``count``."""
    found: list[int] = []
    for part in re.split(r"\s*,\s*|\s+", re.sub(r"\s*-\s*", "-", text.strip(" [],"))):
        match = re.fullmatch(r"(\d{1,9})(?:-(\d{1,9}))?", part)
        if not match or int(match[1]) > int(match[2] or match[1]):
            raise FlightError(f"{text!r} is not a list of {noun}s; write it like 0,2-3")
        last = int(match[2] or match[1])
        if last >= count:
            known = f"the {noun}s are 0 to {count - 1}" if count > 1 else f"there is only {noun} 0"
            raise FlightError(f"there is no {noun} {last}: {known}")
        found += range(int(match[1]), last + 1)
    return list(dict.fromkeys(found))
