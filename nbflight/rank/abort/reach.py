"""All that the user's variables lead to, with names such as ``trainer.optimizer`` and ``models[1]``.

None of the user's code is run for it.
"""

from __future__ import annotations

import gc
from abc import ABC, abstractmethod
from bisect import bisect_left
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import chain, pairwise, takewhile
from types import CodeType, FrameType, FunctionType, GeneratorType, ModuleType, TracebackType
from typing import TYPE_CHECKING, Any, NamedTuple

from nbflight.rank import stacks
from nbflight.rank.insight.frame_variables import all_variables

if TYPE_CHECKING:
    from nbflight.rank.session import Session

Part = tuple[str, bool, Any]  # The step to something, whether that is to an item, and the thing.

MAX_OBJECTS = 1_000_000
_LARGE = 2000  # A longer container is likely to hold data, and is searched last.
_SAMPLE = 100
_SHELL_NAMES = {"_", "In", "Out", "_ih", "_oh", "_dh", "get_ipython", "exit", "quit"}
_CODE = (FrameType, TracebackType, CodeType)
_INTERNALS = (
    *("nbflight.", "IPython.", "ipykernel.", "zmq.", "logging.", "threading."),
    *("torch.distributed.", "torch._", "torch.fx.", "torch.utils.hooks."),
)


class Path(NamedTuple):
    before: Path | None
    step: str
    is_item: bool  # Of a container or a model, as opposed to an attribute.

    def __str__(self) -> str:
        """Up to the first step that cannot be written down, as into a set or a closure."""
        return "".join(takewhile(bool, (each.step for each in self._steps())))

    def holder(self) -> str:
        """Up to the first container or model on the way."""
        steps = self._steps()
        count = next((at for at, each in enumerate(steps) if each.is_item), len(steps))
        return "".join(each.step for each in steps[:count])

    def _steps(self) -> list[Path]:
        steps = [self]
        while steps[-1].before is not None:
            steps.append(steps[-1].before)
        return steps[::-1]


def variables_of(session: Session) -> dict[str, Any]:
    """A script may catch an abort in a function, so the variables of its running functions count too."""
    variables = dict(session.namespace)
    frames = () if session.role.runs_cells else stacks.outwards(stacks.main_frame())
    for callee, frame in pairwise(chain([None], frames)):
        if frame and frame.f_globals is session.namespace and frame.f_code.co_name != "<module>":
            variables |= all_variables(frame, callee)
    return {name: value for name, value in variables.items() if name not in _SHELL_NAMES and name[:2] != "__"}


class Reach(ABC):
    """A subclass knows one library's arrays and models."""

    def __init__(self, variables: dict[str, Any], quick: bool = False) -> None:
        """``quick`` leaves out large containers."""
        self.found: dict[int, tuple[Any, Path]] = {}  # By id, nearest first.
        self.unsearched: list[str] = []  # The variables that lead to more than MAX_OBJECTS.
        # Names that begin with an underscore come last, and the order is the same on every rank.
        names = sorted(variables, key=lambda name: (name.startswith("_"), name))
        near: deque[tuple[Any, Path]] = deque()
        large: deque[tuple[Any, Path]] = deque(maxlen=0 if quick else None)
        self._add(None, ((name, False, variables[name]) for name in names), near, large)
        limit = MAX_OBJECTS // 10 if quick else MAX_OBJECTS
        while (near or large) and len(self.found) < limit:
            is_large = not near
            value, path = (near or large).popleft()
            if inner := self._layers(value):
                # They come next, so that no parameter is named by its place in some list of them.
                layers: deque[tuple[Any, Path]] = deque()
                self._add(path, inner, layers, large)
                near.extendleft(reversed(layers))
            if not self._is_dead_end(type(value)) and (not is_large or self._may_hold_state(value)):
                self._add(path, self._parts(value), near, large)
        self.unsearched = sorted({path.holder() for _, path in (*near, *large)})

    def path_to(self, thing: Any) -> Path | None:
        return self.found[id(thing)][1] if id(thing) in self.found else None

    def instances(self, kind: type) -> list[tuple[Any, Path]]:
        """By type and not isinstance, which would run the ``__class__`` of a proxy."""
        return [(value, path) for value, path in self.found.values() if issubclass(type(value), kind)]

    def _add(self, before: Path | None, parts: Iterable[Part], near: deque[Any], large: deque[Any]) -> None:
        for step, is_item, value in parts:
            if id(value) not in self.found and gc.is_tracked(value):
                entry = self.found[id(value)] = value, Path(before, step, is_item)
                is_large = type(value) in (list, tuple, dict, set, deque) and len(value) > _LARGE
                (large if is_large else near).append(entry)

    @abstractmethod
    def _holds_state(self) -> bool:
        """Whether it has found anything that an abort must keep."""

    def _may_hold_state(self, container: Any) -> bool:
        """False for a large container of data on the host, going by one item of each type and some others."""
        items = list(container.values() if type(container) is dict else container)
        one_of_each = dict(zip(map(type, items), items, strict=True)).values()
        sample = [*one_of_each, *items[:: len(items) // _SAMPLE + 1]]
        return type(self)({"sample": sample[:_LARGE]}, quick=True)._holds_state()

    def _layers(self, value: Any) -> list[Part]:
        """What it holds as a model."""
        return []

    def _is_dead_end(self, kind: type) -> bool:
        return issubclass(kind, _CODE) or f"{kind.__module__}.".startswith(_INTERNALS)

    def _parts(self, value: Any) -> list[Part]:
        kind = type(value)
        if issubclass(kind, type | ModuleType):
            return attributes(vars(value)) if _is_users(value) else []
        if kind is FunctionType:
            return [("", True, each) for each in (value.__closure__, value.__defaults__)]
        if kind is GeneratorType:
            frame = value.gi_frame
            return [("", True, each) for each in (list(all_variables(frame).values()) if frame else ())]
        parts = _items(value)
        with suppress(AttributeError, TypeError):  # It has no attributes of its own.
            parts += attributes(object.__getattribute__(value, "__dict__"))
        if kind not in (list, tuple, dict):  # Slots, sets, closures, partials and so on.
            parts += [("", True, each) for each in gc.get_referents(value) if each is not kind]
        return parts


def names_of(paths: Iterable[Path]) -> list[str]:
    """One thing is named by its path, and several in one container or model by the name of that."""
    by_holder: dict[str, list[Path]] = defaultdict(list)
    for path in paths:
        by_holder[path.holder()].append(path)
    return sorted(str(some[0]) if len(some) == 1 else holder for holder, some in by_holder.items())


def spans_any(addresses: list[int]) -> Callable[[int, int], bool]:
    """Returns a test of the start and the size of some memory."""
    ordered = sorted(addresses)
    return lambda start, size: bisect_left(ordered, start) != bisect_left(ordered, start + size)


def _items(value: Any) -> list[Part]:
    kind = type(value)
    if issubclass(kind, dict):
        items = list(dict.items(value))
        return [
            (f"[{key!r}]" if type(key) in (str, int) else "", True, each)
            for key, each in items
            if gc.is_tracked(each)
        ]
    for base in (list, tuple, deque):
        if issubclass(kind, base):
            listed = list(base.__iter__(value))
            return [(f"[{at}]", True, each) for at, each in enumerate(listed) if gc.is_tracked(each)]
    return []


def attributes(fields: Any) -> list[Part]:
    return [(f".{name}", False, each) for name, each in list(fields.items()) if str(name)[:2] != "__"]


def _is_users(owner: Any) -> bool:
    """True for a class or a module that is not part of an installed package."""
    if issubclass(type(owner), type):
        return bool(vars(owner).get("__module__") == "__main__")
    file = str(vars(owner).get("__file__") or "/lib/python")
    name = f"{vars(owner).get('__name__')}."
    return "/lib/python" not in file and not name.startswith(("torch.", *_INTERNALS))
