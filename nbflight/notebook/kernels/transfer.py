"""Pickles variables for ``%flight push`` and ``pull``. Both ends are the same user's own kernels."""

from __future__ import annotations

import io
import linecache
import pickle
import sys
from collections.abc import Sequence
from types import CodeType
from typing import Any

import cloudpickle

from nbflight.errors import FlightError
from nbflight.notebook.cells import cell_numbers
from nbflight.notebook.output.failures import last_line

_brought: dict[str, Any] = {}  # Globals that came only because a function uses them.


def pack(shell: Any, names: Sequence[str]) -> list[memoryview]:
    """One pickle for each variable, made by one pickler so that they go on sharing what they share."""
    if missing := [name for name in names if name not in shell.user_ns]:
        raise FlightError(f"there is no variable named {', '.join(missing)}")
    file = io.BytesIO()
    pickler = _Pickler(file, shell)
    pickler.dump(list(names))
    for name in names:
        try:
            pickler.dump(shell.user_ns[name])
        except Exception as error:
            raise FlightError(f"{name} cannot be pickled ({_reason(error)})") from None
    pickler.dump(pickler.sources)
    return [file.getbuffer()]


def unpack(shell: Any, buffers: Sequence[Any]) -> dict[str, Any]:
    """The variables. Functions among them run in this namespace, and add to it only what it lacks."""
    namespace = shell.user_ns
    before = dict(namespace)
    try:
        values = _load(pickle.Unpickler(io.BytesIO(buffers[0])))
    except BaseException:
        namespace.update(before)
        raise
    for name, value in list(namespace.items()):
        if name not in before or (name in _brought and _brought[name] is before[name]):
            _brought[name] = value
        else:
            namespace[name] = before[name]
            _brought.pop(name, None)
    for name in values:
        _brought.pop(name, None)
    return values


def _load(unpickler: pickle.Unpickler) -> dict[str, Any]:
    values = {}
    for name in unpickler.load():
        try:
            values[name] = unpickler.load()
        except Exception as error:
            raise FlightError(
                f"{name} cannot be unpickled ({_reason(error)}); send plain data, such as a state_dict()"
            ) from None
    for file, lines in unpickler.load().items():
        linecache.cache.setdefault(file, (len(lines), None, lines, file))
    return values


def _reason(error: Exception) -> str:
    return last_line(type(error).__name__, str(error))


def _receiving_namespace() -> dict[str, Any]:
    return vars(sys.modules["__main__"])


def _in_file(code: CodeType, name: str) -> CodeType:
    return code.replace(co_filename=name)


class _Namespace:
    def __reduce__(self) -> Any:
        return _receiving_namespace, ()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, shell: Any) -> None:
        super().__init__(file, protocol=pickle.HIGHEST_PROTOCOL)
        self.globals_ref[id(shell.user_ns)] = _Namespace()
        self.sources: dict[str, list[str]] = {}  # So that tracebacks and findings can quote a cell.
        self._cells = cell_numbers(shell)
        self._tensor = getattr(sys.modules.get("torch"), "Tensor", None)

    def reducer_override(self, value: Any) -> Any:
        if type(value) is self._tensor and value.is_cuda:
            on_cpu = value.detach().cpu().requires_grad_(value.requires_grad)
            return on_cpu.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        if type(value) is CodeType and value.co_filename in self._cells:
            name = f"<cell {self._cells[value.co_filename]}>"
            self.sources[name] = linecache.getlines(value.co_filename)
            return _in_file, (value.replace(co_filename=""), name)  # cloudpickle may drop a file's name.
        return super().reducer_override(value)
