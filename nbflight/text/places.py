"""How messages name a line of a file or of a notebook's cell."""

from __future__ import annotations

import re


def cell_number(file: str) -> int | None:
    """The execution count, if ``file`` stands for a notebook's cell."""
    match = re.fullmatch(r"<cell (\d{1,9})>", file)
    return int(match[1]) if match else None


def line_name(file: str, line: int) -> str:
    """``train.py:12``, ``cell 5, line 12``."""
    cell = cell_number(file)
    return f"{file.rpartition('/')[2]}:{line}" if cell is None else f"cell {cell}, line {line}"
