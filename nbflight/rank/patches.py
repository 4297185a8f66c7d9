"""Installs the patches that ``patch_registry`` lists, and removes them again."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from nbflight.rank.patch_registry import Patch

Wrapper = Callable[[Any], Any]  # Takes the original attribute, and returns its replacement.

_INHERITED = object()


@dataclass(slots=True)
class _Replacement:
    owner: object
    name: str
    stored: object  # What the owner's own dictionary had.
    original: Any
    target: Any  # What calls go to: the replacement until it is undone, and then the original.
    installed: Any = None


def _forwarder(patch: _Replacement) -> Callable[..., Any]:
    def forward(*arguments: Any, **options: Any) -> Any:
        return patch.target(*arguments, **options)

    return forward


FORWARDER = _forwarder(_Replacement(None, "", None, None, None))  # Every patch's calls pass through its code.


class Patches:
    def __init__(self) -> None:
        self._patches: list[_Replacement] = []

    def install(self, wrappers: Mapping[Patch, Wrapper]) -> None:
        """Install all of these patches. If that raises, this object is left with none at all."""
        with self.all_or_none():
            # Probe first, so that an unsupported release is never patched even for a moment.
            found = [(place, make) for patch, make in wrappers.items() for place in patch.value.probe()]
            for (owner, name), make in found:
                self.wrap(owner, name, make)

    def wrap(self, owner: object, name: str, make: Wrapper) -> None:
        """Replace one attribute by ``make(original)``. It must be listed in the registry."""
        original = getattr(owner, name)
        patch = _Replacement(owner, name, vars(owner).get(name, _INHERITED), original, make(original))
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
