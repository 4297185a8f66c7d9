"""Short descriptions of values, with no credential in them. None of the user's code is run for them."""

from __future__ import annotations

import inspect
import os
import sys
from collections.abc import Iterable, Mapping
from types import GetSetDescriptorType, MemberDescriptorType, ModuleType
from typing import Any

from nbflight.masking.words import MAX_DIGITS, is_harmless_string

MISSING: Any = object()
KERNEL_NAMES = frozenset(
    {"In", "Out", "exit", "quit", "get_ipython", "open"}
)  # IPython puts them among the user's.
TENSORS = ("Tensor", "Parameter", "DTensor", "ndarray")
_MIN_PIN = 10**5  # A smaller number that is also in the environment is a rank, a size or a port.
_SIZED = (str, bytes, list, tuple, dict, set, frozenset, range)
_CALLABLES = ("function", "method", "descriptor")
_MODULE_PARTS = ("_parameters", "_buffers", "_modules")


def summarise(value: Any) -> str:
    """Empty for a module, class or function."""
    kind = type(value)
    if kind is int and abs(value) >= _MIN_PIN:
        is_shown = abs(value) < 10**MAX_DIGITS and str(value) not in given_to_process()
        return repr(value) if is_shown else f"int of {value.bit_length()} bits"
    if kind in (bool, int, float, type(None)) or (kind is str and is_harmless_string(value)):
        return repr(value)
    if (length := _length(value)) is not None:
        return f"{kind.__name__} of {length}"
    if kind.__name__ in TENSORS and not getattr(value, "is_nested", False):
        # Never its values: reading them would wait for a GPU that may be stuck.
        device = str(getattr(value, "device", "cpu"))
        dtype = str(value.dtype).removeprefix("torch.")
        return f"{kind.__name__} {list(value.shape)} {dtype}" + f" on {device}" * (device != "cpu")
    is_code = issubclass(kind, type | ModuleType) or kind.__name__.endswith(("function", "method"))
    return "" if is_code else kind.__name__


def _length(value: Any) -> int | None:
    """That of a container, or the number of samples that a DataLoader plainly has."""
    for base in _SIZED:
        if issubclass(type(value), base):
            return int(base.__len__(value))
    if type(value).__name__ != "DataLoader":
        return None
    samples = attribute(attribute(value, "sampler"), "num_samples")
    dataset = attribute(value, "dataset")
    for held in (dataset, attribute(dataset, "indices"), *list(_sequence(attribute(dataset, "tensors")))[:1]):
        if type(samples) is not int and (type(held) in _SIZED or type(held).__name__ in TENSORS):
            samples = len(held)
    return samples if type(samples) is int else None


def _sequence(value: Any) -> Iterable[Any]:
    return value if type(value) in (list, tuple) else ()


def attribute(owner: Any, name: str) -> Any:
    """MISSING if there is none, or if a property would have to run."""
    found = inspect.getattr_static(owner, name, MISSING)
    if isinstance(found, GetSetDescriptorType | MemberDescriptorType):
        try:
            return found.__get__(owner)
        except Exception:
            return MISSING
    if found is MISSING and name not in _MODULE_PARTS:
        parts = (attribute(owner, part) for part in _MODULE_PARTS)
        return next((part[name] for part in parts if isinstance(part, dict) and name in part), MISSING)
    return MISSING if isinstance(found, property) else found


def summarise_names(names: Iterable[str], *scopes: Mapping[str, object]) -> dict[str, str]:
    """For a name such as ``values.items``, that is of the longest part which is data: ``values``."""
    found = {}
    for name in names:
        head, *attributes = name.split(".")
        value = next((scope[head] for scope in scopes if head in scope), MISSING)
        for part in attributes:
            inner = MISSING if value is MISSING else attribute(value, part)
            if inner is MISSING or (callable(inner) and type(inner).__name__.endswith(_CALLABLES)):
                break
            head = f"{head}.{part}"
            value = inner
        if value is not MISSING and (text := summarise(value)):
            found[head] = text
    return found


def given_to_process() -> list[str]:
    return [*os.environ.values(), *(word.split("=", 1)[-1] for word in sys.argv[1:])]
