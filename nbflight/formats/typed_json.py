"""The model's records as plain JSON values and back, checked against their annotations."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from enum import Enum
from functools import cache
from typing import Any, get_args, get_origin, get_type_hints

Converter = Callable[[Any], Any]


@cache
def encoder(hint: Any) -> Converter:
    origin = get_origin(hint)
    if origin in (list, tuple):
        item = encoder(get_args(hint)[0])
        return lambda values: [item(value) for value in values]
    if origin is dict:
        return lambda values: {str(key): str(value) for key, value in values.items()}
    if issubclass(hint, Enum):
        return lambda value: hint(value).value
    if _is_record(hint):
        fields = {name: encoder(inner) for name, inner in get_type_hints(hint).items()}
        return lambda record: {name: encode(getattr(record, name)) for name, encode in fields.items()}
    convert: Converter = hint  # int() and its like also turn NumPy's numbers into Python's.
    return convert


@cache
def decoder(hint: Any) -> Converter:
    """Its result raises TypeError or ValueError on a value that does not fit. Unknown fields are dropped."""
    origin = get_origin(hint)
    if origin in (list, tuple):
        item = decoder(get_args(hint)[0])
        return lambda values: origin(map(item, _expect(values, list)))
    if origin is dict:
        return lambda values: {key: _expect(value, str) for key, value in _expect(values, dict).items()}
    if issubclass(hint, Enum):
        return lambda value: hint(_expect(value, str))
    if _is_record(hint):
        fields = {name: decoder(inner) for name, inner in get_type_hints(hint).items()}
        return lambda values: hint(
            **{name: fields[name](value) for name, value in _expect(values, dict).items() if name in fields}
        )
    return {int: _integer, float: _number}.get(hint, lambda value: _expect(value, hint))


def _is_record(hint: Any) -> bool:
    return dataclasses.is_dataclass(hint) or hasattr(hint, "_fields")


def _expect(value: Any, kind: type) -> Any:
    if type(value) is not kind:
        raise TypeError(f"expected {kind.__name__}, found {type(value).__name__}")
    return value


def _integer(value: Any) -> int:
    if not -(2**63) <= _expect(value, int) < 2**63:
        raise ValueError("a number does not fit 64 bits")
    return int(value)


def _number(value: Any) -> float:
    if not math.isfinite(value):
        raise ValueError("a number is not finite")
    return float(value)
