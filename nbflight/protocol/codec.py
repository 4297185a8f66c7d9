"""Converts typed records to JSON values and back, for input that cannot be trusted.

NamedTuples become objects, as .nbflight files store them. Unknown keys are dropped.
"""

from __future__ import annotations

import math
import operator
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar, cast

from cattrs import Converter
from cattrs.cols import is_namedtuple, namedtuple_dict_structure_factory, namedtuple_dict_unstructure_factory

if TYPE_CHECKING:
    from typing_extensions import TypeForm

_T = TypeVar("_T")


def to_json(value: _T, hint: TypeForm[_T]) -> Any:
    return _converter.unstructure(value, hint)


def from_json(value: object, hint: TypeForm[_T]) -> _T:
    """Raises TypeError, ValueError or KeyError if the value does not fit the type."""
    try:
        return _converter.structure(value, cast("type[_T]", hint))
    except AttributeError:  # cattrs takes for granted that a mapping is one.
        raise TypeError("expected an object") from None


def from_rows(value: object, hint: TypeForm[_T]) -> _T:
    """For NamedTuples that ``json.dumps`` has written as arrays."""
    return _plain.structure(value, cast("type[_T]", hint))


def _exactly(value: object, kind: type[_T]) -> _T:
    """cattrs would convert instead, and so take 3 for "3"."""
    if not isinstance(value, kind) or (kind is int and type(value) is bool):
        raise TypeError(f"expected {kind.__name__}, found {type(value).__name__}")
    return value


def _integer(value: object, _: object) -> int:
    number = _exactly(value, int)
    if not -(2**63) <= number < 2**63:
        raise ValueError("a number does not fit 64 bits")
    return number


def _number(value: float, _: object) -> float:
    if not math.isfinite(value):
        raise ValueError("a number is not finite")
    return float(value)


_plain = Converter(detailed_validation=False)
_converter = Converter(detailed_validation=False)
_converter.register_structure_hook_factory(is_namedtuple, namedtuple_dict_structure_factory)
_converter.register_unstructure_hook_factory(is_namedtuple, namedtuple_dict_unstructure_factory)
# The hook for str also gets the enums that derive from it.
_converter.register_structure_hook(str, lambda value, kind: kind(_exactly(value, str)))
_converter.register_structure_hook(bool, _exactly)
_converter.register_structure_hook(int, _integer)
_converter.register_structure_hook(float, _number)
# These also turn NumPy's numbers into Python's.
for _kind in (bool, int, float):
    _converter.register_unstructure_hook_func(partial(operator.is_, _kind), _kind)
