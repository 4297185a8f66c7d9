"""Tab and Shift+Tab in a ``%%ranks`` cell, which ask a rank, and Tab after ``%flight``."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from nbflight.notebook.magics.syntax import command_names

if TYPE_CHECKING:
    from nbflight.notebook.kernels.kernel import Kernel

_MAGIC_LINE = re.compile(r"\s*%%ranks\b.*\n")
_ENDS = "cursor_start", "cursor_end"
_COMMAND = re.compile(r"(?:^|\n)[ \t]*%flight +(\w*)$")


class Completion:
    def __init__(self, shell: Any, find_rank: Callable[[], Kernel | None]) -> None:
        self._kernel = getattr(shell, "kernel", None)
        self._find_rank = find_rank
        if self._kernel is not None:
            self._complete_here = self._kernel.do_complete
            self._inspect_here = self._kernel.do_inspect
            vars(self._kernel).update(do_complete=self._complete, do_inspect=self._inspect)

    def close(self) -> None:
        for name in ("do_complete", "do_inspect") if self._kernel is not None else ():
            vars(self._kernel).pop(name, None)

    def _complete(self, code: str, cursor_pos: int) -> object:
        if typed := _COMMAND.search(code[:cursor_pos]):
            matches = [name for name in command_names() if name.startswith(typed[1])]
            span = {"cursor_start": typed.start(1), "cursor_end": cursor_pos}
            return {"status": "ok", "matches": matches, "metadata": {}, **span}
        return self._ask_rank("complete_request", code, cursor_pos) or self._complete_here(code, cursor_pos)

    def _inspect(
        self, code: str, cursor_pos: int, detail_level: int = 0, *more: Any, **options: Any
    ) -> object:
        reply = self._ask_rank("inspect_request", code, cursor_pos, detail_level=detail_level)
        return reply or self._inspect_here(code, cursor_pos, detail_level, *more, **options)

    def _ask_rank(self, kind: str, code: str, cursor_pos: int, **fields: object) -> dict[str, Any] | None:
        magic = _MAGIC_LINE.match(code)
        rank = self._find_rank() if magic and cursor_pos >= magic.end() else None
        if magic is None or rank is None:
            return None
        start = magic.end()
        reply = rank.consult(kind, {"code": code[start:], "cursor_pos": cursor_pos - start, **fields})
        return reply and reply | {end: reply[end] + start for end in _ENDS if end in reply}
