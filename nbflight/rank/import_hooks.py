"""Runs a function right after a module is imported, without importing it.

wrapt's import hooks cannot be removed, and ``%unload_ext nbflight`` must leave ``sys.meta_path`` as it was.
"""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class AfterImport:
    """An import finder for one module. It wraps that module's loader, and calls ``then`` after loading."""

    def __init__(self, name: str, then: Callable[[], None]) -> None:
        self._name = name
        self._then = then
        self._loader: Any = None
        self._searching = False
        if sys.modules.get(name) is not None:
            then()
        else:
            sys.meta_path.insert(0, self)

    def cancel(self) -> None:
        sys.meta_path[:] = [finder for finder in sys.meta_path if finder is not self]

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self._name or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is not None and spec.loader is not None:
            self._loader = spec.loader
            spec.loader = self  # type: ignore[assignment]
        return spec

    def __getattr__(self, name: str) -> Any:
        # Someone may only look for the module, and then use its loader for something else.
        if name.startswith(("get_", "is_", "create_")):
            return getattr(self._loader, name)
        raise AttributeError(name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = module.__spec__.loader = self._loader  # type: ignore[union-attr]
        self._loader.exec_module(module)
        self.cancel()
        self._then()
