"""Attributes of other libraries that nbflight has replaced, so that they can be put back."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

_INHERITED = object()


@dataclass(slots=True)
class _Patch:
    owner: Any
    name: str
    stored: Any  # What the owner's own dictionary had.
    original: Any
    target: Any  # What calls go to: the replacement until it is undone, and then the original.
    installed: Any = None


def _forwarder(patch: _Patch) -> Callable[..., Any]:
    def forward(*arguments: Any, **options: Any) -> Any:
        return patch.target(*arguments, **options)

    return forward


FORWARDER = _forwarder(_Patch(None, "", None, None, None))  # Every patch's calls pass through its code.


class Patches:
    def __init__(self) -> None:
        self._patches: list[_Patch] = []

    def wrap(self, owner: Any, name: str, make: Callable[[Any], Any]) -> None:
        """Replace the attribute by ``make(original)``."""
        original = getattr(owner, name)
        patch = _Patch(owner, name, vars(owner).get(name, _INHERITED), original, make(original))
        patch.installed = patch.target
        if inspect.isroutine(patch.target) or isinstance(patch.target, partial):
            patch.installed = _forwarder(patch)
            for attribute in ("__name__", "__qualname__", "__module__", "__doc__"):
                with suppress(AttributeError, TypeError):
                    setattr(patch.installed, attribute, getattr(original, attribute))
            patch.installed.__wrapped__ = original
            if isinstance(patch.stored, staticmethod):
                patch.installed = staticmethod(patch.installed)
        setattr(owner, name, patch.installed)
        self._patches.append(patch)

    def undo(self) -> None:
        """A patch that another library has wrapped in turn stays in place, and only passes its calls on."""
        while self._patches:
            patch = self._patches.pop()
            patch.target = patch.original
            if vars(patch.owner).get(patch.name) is not patch.installed:
                continue
            if patch.stored is _INHERITED:
                delattr(patch.owner, patch.name)
            else:
                setattr(patch.owner, patch.name, patch.stored)

    @contextmanager
    def all_or_none(self) -> Iterator[None]:
        """Undoes every patch if the block raises."""
        try:
            yield
        except BaseException:
            self.undo()
            raise
