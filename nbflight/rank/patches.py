"""Attributes of other libraries that nbflight has replaced, so that they can be put back."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any


class Patches:
    def __init__(self) -> None:
        self._undo: list[tuple[Any, str, Any]] = []

    def wrap(self, owner: Any, name: str, make: Callable[[Any], Any]) -> None:
        """Replace the attribute by ``make(original)``."""
        original = getattr(owner, name)
        replacement = make(original)
        with suppress(AttributeError, TypeError):
            replacement.__doc__ = original.__doc__
        self._undo.append((owner, name, vars(owner).get(name, original)))
        setattr(owner, name, replacement)

    def undo(self) -> None:
        while self._undo:
            setattr(*self._undo.pop())
