"""The integers that the user's variables hold. Some of them count training steps."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

_DEPTH = 3  # As in `trainer.state.global_step`.
_MAX_FIELDS = 200  # An object or dictionary with more holds data.
_MAX_OBJECTS = 2000
_LIBRARIES = ("builtins.", "torch.", "nbflight.", "IPython.", "ipykernel.", "numpy.", "threading.")


def plain_counters(namespace: dict[str, Any]) -> dict[str, int]:
    """Only the variables themselves, which is quick enough for every step."""
    return {name: value for name, value in list(namespace.items()) if _is_counter(value) and name[0] != "_"}


def all_counters(namespace: dict[str, Any]) -> dict[str, int]:
    """Also attributes and the items of dictionaries. None of the user's code is run."""
    level = [(name, value) for name, value in list(namespace.items()) if name[0] != "_"]
    found: dict[str, int] = {}
    for _ in range(_DEPTH):
        found |= {path: value for path, value in level if _is_counter(value)}
        level = [(path + step, part) for path, value in level[:_MAX_OBJECTS] for step, part in _fields(value)]
    return found


def _is_counter(value: Any) -> bool:
    return type(value) is int and value.bit_length() < 53


def _fields(value: Any) -> list[tuple[str, Any]]:
    kind = type(value)
    fields = {}
    form = ".{}"
    if kind is dict:
        fields = value
        form = "[{!r}]"
    elif not f"{kind.__module__}.".startswith(_LIBRARIES):
        with suppress(AttributeError, TypeError):
            fields = object.__getattribute__(value, "__dict__")
    items = list(fields.items()) if len(fields) <= _MAX_FIELDS else []
    return [(form.format(name), part) for name, part in items if type(name) is str and name[:1] != "_"]
