"""Follows the notebook's cells: which one runs, under what number and file name."""

from __future__ import annotations

import linecache
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

from IPython.core.getipython import get_ipython

from nbflight.text.places import cell_number


class Cell(NamedTuple):
    number: int  # The execution count.
    name: str = ""  # The file name that IPython compiles it under.
    id: str = ""  # The front end's.
    source: str = ""


def cell_numbers(shell: Any) -> dict[str, int]:
    """The execution count for each file name that a cell has been compiled under."""
    if hasattr(shell.compile, "_filename_map"):
        return dict(shell.compile._filename_map)
    # IPython 7, which Colab has, keeps no such list. Its history drops a cell's last line break.
    found = {name: number for name in list(linecache.cache) if (number := cell_number(name))}
    for number, source in enumerate(shell.history_manager.input_hist_raw):
        found |= {shell.compile.get_code_name(text, text, number): number for text in (source, f"{source}\n")}
    return found


def front_end() -> str:
    """The id of the page that has sent the running cell. A reload changes it."""
    return str(_request().get("header", {}).get("session", ""))


def _request() -> dict[str, Any]:
    return getattr(get_ipython(), "parent_header", None) or {}


class CellTracker:
    def __init__(
        self, shell: Any, began: Callable[[Cell], None], ended: Callable[[BaseException | None], None]
    ) -> None:
        self._shell = shell
        self._began = began
        self._ended = ended
        self._info: Any = None
        # IPython 8 counts a cell when it ends and IPython 9 when it begins. Between cells they agree.
        self._next_number: int = shell.execution_count
        self.current = Cell(self._next_number)
        self._running = False
        self._events = {"pre_run_cell": self._before, "post_run_cell": self._after}
        for event, callback in self._events.items():
            shell.events.register(event, callback)
        self._begin_loading_cell()

    def close(self) -> None:
        for event, callback in self._events.items():
            self._shell.events.unregister(event, callback)
        self._end(None)

    def _begin_loading_cell(self) -> None:
        """The cell that loads the extension may go on to make a group and hang."""
        known = cell_numbers(self._shell)
        names = [frame.f_code.co_filename for frame, _ in traceback.walk_stack(None)]
        if name := next((name for name in reversed(names) if name in known), None):
            self._begin(Cell(known[name], name))

    def _before(self, info: Any) -> None:
        if self._running:  # Magics such as %%capture run a cell within the cell.
            return
        self._info = info
        source = info.raw_cell
        number = self._next_number
        code = getattr(info, "transformed_cell", None) or source
        name = self._shell.compile.get_code_name(source, code, number)
        cell_id = _request().get("metadata", {}).get("cellId") or ""
        self._begin(Cell(number, name, cell_id, source))

    def _after(self, result: Any) -> None:
        if result is None or self._info is None or result.info is self._info or result.info.store_history:
            self._next_number = self._shell.execution_count
            self._end(result and (result.error_before_exec or result.error_in_exec))

    def _begin(self, cell: Cell) -> None:
        self.current = cell
        self._running = True
        self._began(cell)

    def _end(self, error: BaseException | None) -> None:
        if self._running:
            self._running = False
            self._ended(error)
