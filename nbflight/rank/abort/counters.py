"""The integers that the user's variables hold. Some of them count training steps."""

from __future__ import annotations

from contextlib import suppress
from itertools import islice
from typing import Any

_DEPTH = 3  # As in `trainer.state.global_step`.
_MAX_FIELDS = 200  # An object or dictionary with more holds data.
_MAX_OBJECTS = 2000
_MAX_FOLLOWED = 32
_EARLY_STEPS = 4
_LIBRARIES = ("builtins.", "torch.", "nbflight.", "IPython.", "ipykernel.", "numpy.", "threading.")

_Keys = tuple[str, ...]  # From a variable to one of its attributes or items.


class Counters:
    """Reads them at each step. A full search is slow, so it follows the attributes that it saw change."""

    def __init__(self) -> None:
        self._at_cell: dict[str, int] = {}
        self._at_search: dict[str, int] = {}
        self._followed: dict[str, _Keys] = {}  # By name, those that changed last first.
        self._steps = 0

    def begin_cell(self, namespace: dict[str, Any]) -> None:
        self._at_cell = self._at_search = all_counters(namespace)
        self._steps = 0

    def changed_in_cell(self, namespace: dict[str, Any]) -> list[str]:
        return [name for name, value in all_counters(namespace).items() if self._at_cell.get(name) != value]

    def at_step(self, namespace: dict[str, Any]) -> dict[str, int]:
        self._steps += 1
        if self._steps <= _EARLY_STEPS or self._steps.bit_count() == 1:
            return self._search_anew(namespace)
        found = {name: each for name, each in list(namespace.items()) if _is_counter(each) and name[0] != "_"}
        for name, keys in self._followed.items():
            value = namespace.get(keys[0])
            for key in keys[1:]:
                value = _fields(value).get(key)
            if _is_counter(value):
                found[name] = value
        return found

    def _search_anew(self, namespace: dict[str, Any]) -> dict[str, int]:
        found = _search(namespace)
        changed = {
            name: keys
            for name, (keys, value) in found.items()
            if len(keys) > 1 and self._at_search.get(name, value) != value
        }
        self._followed = dict(islice((changed | self._followed).items(), _MAX_FOLLOWED))
        self._at_search = {name: value for name, (_, value) in found.items()}
        return self._at_search


def all_counters(namespace: dict[str, Any]) -> dict[str, int]:
    """The variables, their attributes and the items of dictionaries. None of the user's code is run."""
    return {name: value for name, (_, value) in _search(namespace).items()}


def _search(namespace: dict[str, Any]) -> dict[str, tuple[_Keys, int]]:
    level: list[tuple[str, _Keys, Any]] = [(name, (name,), value) for name, value in _public(namespace)]
    found: dict[str, tuple[_Keys, int]] = {}
    for _ in range(_DEPTH):
        found |= {name: (keys, value) for name, keys, value in level if _is_counter(value)}
        level = [
            (f"{name}[{key!r}]" if type(value) is dict else f"{name}.{key}", (*keys, key), part)
            for name, keys, value in level[:_MAX_OBJECTS]
            for key, part in _public(_fields(value))
        ]
    return found


def _is_counter(value: Any) -> bool:
    return type(value) is int and value.bit_length() < 53


def _fields(value: Any) -> Any:
    kind = type(value)
    fields = value if kind is dict else {}
    if not f"{kind.__module__}.".startswith(_LIBRARIES):
        with suppress(AttributeError, TypeError):
            fields = object.__getattribute__(value, "__dict__")
    return fields if len(fields) <= _MAX_FIELDS else {}


def _public(fields: Any) -> list[tuple[str, Any]]:
    return [(name, part) for name, part in list(fields.items()) if type(name) is str and name[:1] != "_"]
