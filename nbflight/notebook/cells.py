"""Follows the notebook's cells: which one runs, under what number and file name."""

from __future__ import annotations

import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

from IPython.core.getipython import get_ipython


class Cell(NamedTuple):
    number: int  # The execution count.
    name: str = ""  # The file name that IPython compiles it under.
    id: str = ""  # The front end's.
    source: str = ""


def cell_numbers(shell: Any) -> dict[str, int]:
    """The execution count for each file name that a cell has been compiled under."""
    return dict(shell.compile._filename_map)


def front_end() -> str:
    """The id of the page that has sent the running cell. A reload changes it."""
    parent = getattr(get_ipython(), "parent_header", None) or {}
    return str(parent.get("header", {}).get("session", ""))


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
        self._begin(Cell(number, name, info.cell_id or "", source))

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
