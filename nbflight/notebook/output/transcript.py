"""Turns the ranks' output messages into pieces, and has the folded pieces shown in the cell."""

from __future__ import annotations

import json
import re
import time
from collections.abc import Collection

from nbflight.notebook.kernels.messages import Display, Message
from nbflight.notebook.output.folding import OutputFolder, Piece
from nbflight.notebook.output.page import Page

_MAX_LINE = 20_000
_CHARACTERS_PER_LINE = 200
_DISPLAY_COST = 10
_CURSOR_MOVES = re.compile(r"\x1b\[\d*[ABK]")


class Transcript:
    def __init__(self, job_id: str, world_size: int) -> None:
        self._job_id = job_id
        self._folder = OutputFolder()
        self._page = Page(world_size)
        self._open: dict[tuple[int, str], Piece] = {}  # Lines without their end, such as progress bars.
        self._clearing: set[int] = set()  # Ranks whose output is to be cleared when they next write.

    def add(self, rank: int, message: Message) -> None:
        kind = message["msg_type"]
        content = message["content"]
        if kind == "stream":
            self.write(rank, content["name"], content["text"])
        elif kind in ("display_data", "execute_result"):
            self._display(rank, self._bundle(rank, content))
        elif kind == "update_display_data":
            self._page.update(rank, self._bundle(rank, content))
        elif kind == "clear_output" and content["wait"]:
            self._clearing.add(rank)
        elif kind == "clear_output":
            self._clear(rank, wait=False)
        elif kind.startswith("comm_"):
            self._page.pass_on(message)

    def write(self, rank: int, stream: str, text: str) -> None:
        self._clear_if_due(rank)
        *lines, rest = _CURSOR_MOVES.sub("", text).split("\n")
        now = time.monotonic()
        for line in lines:
            if piece := self._open.pop((rank, stream), None):
                piece.content = stream, _overwritten(piece.content[1] + line)
                piece.open = False
            else:
                content = stream, _overwritten(line).rstrip("\r")
                self._folder.add(
                    rank, Piece("line", content, content, now, 1 + len(content[1]) // _CHARACTERS_PER_LINE)
                )
        if not rest:
            return
        if (rank, stream) not in self._open:
            piece = self._open[rank, stream] = Piece("bar", ("bar", stream), (stream, ""), now, open=True)
            self._folder.add(rank, piece)
        piece = self._open[rank, stream]
        piece.content = stream, _overwritten(piece.content[1] + rest)

    def say(self, text: str, stream: str = "stderr") -> None:
        """Show nbflight's own text, after all that the ranks have written so far."""
        self.show(())
        self._page.say(text, stream)

    def show_card(self, card: dict[str, object]) -> None:
        self.show(())
        self._page.show_card(card)

    def show(self, writing: Collection[int]) -> None:
        self._page.add(self._folder.take(time.monotonic(), writing))

    def close(self) -> None:
        for piece in self._open.values():
            piece.open = False
        self.show(())

    def _bundle(self, rank: int, content: Display) -> Display:
        name = (content.get("transient") or {}).get("display_id")
        transient = {"display_id": f"{self._job_id}-{rank}-{name}"} if name else {}
        return {"data": content["data"], "metadata": content["metadata"], "transient": transient}

    def _display(self, rank: int, bundle: Display) -> None:
        self._clear_if_due(rank)
        self._folder.add(rank, Piece("display", json.dumps(bundle), bundle, time.monotonic(), _DISPLAY_COST))

    def _clear_if_due(self, rank: int) -> None:
        if rank in self._clearing:
            self._clear(rank, wait=True)

    def _clear(self, rank: int, wait: bool) -> None:
        self._clearing.discard(rank)
        self._open = {key: piece for key, piece in self._open.items() if key[0] != rank}
        self._folder.add(rank, Piece("clear", "clear", wait, time.monotonic(), cost=0))


def _overwritten(line: str) -> str:
    """What carriage returns leave of a line. One at its very end has yet to take effect."""
    text = line.rstrip("\r").rpartition("\r")[2]
    if len(text) > _MAX_LINE:
        text = f"{text[:_MAX_LINE]} ... (the rest of this line is left out)"
    return text + "\r" * line.endswith("\r")
