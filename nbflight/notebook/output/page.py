"""Writes the ranks' folded output into the running cell, each part labelled with its ranks."""

from __future__ import annotations

import sys
import uuid
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field

from IPython.core.getipython import get_ipython
from IPython.display import clear_output, publish_display_data

from nbflight.notebook.kernels.messages import Display, Message
from nbflight.notebook.output.folding import Folded
from nbflight.text.phrases import rank_list

_REMEMBERED = 5000


def label(ranks: str) -> str:
    return f"\x1b[34m[{ranks}]\x1b[0m"


@dataclass
class _Entry:
    pieces: Folded
    words: tuple[str, str] | None = None  # nbflight's own: the stream and the text.
    card: dict[str, object] | None = None  # Or a display of its own.
    display_id: str = ""  # Of bars that are being kept up to date,
    text: str = ""  # and what they last read.


@dataclass
class Page:
    world_size: int
    # A front end can only clear the whole cell, so what the other ranks wrote is written again.
    _entries: deque[_Entry] = field(default_factory=lambda: deque(maxlen=_REMEMBERED))
    _bars: list[_Entry] = field(default_factory=list)
    _updates: dict[str, tuple[int, Display]] = field(default_factory=dict)
    _latest: dict[str, Display] = field(default_factory=dict)
    _stream: str = "stdout"

    def add(self, folded: Iterable[Folded]) -> None:
        new: list[_Entry] = []
        for pieces in folded:
            first = next(iter(pieces.values()))
            if first.kind == "clear":
                self._entries.extend(new)
                new = self._clear(pieces, wait=first.content)
            else:
                new.append(_Entry(pieces))
        for entry in new:
            self._write(entry)
        self._entries.extend(new)
        self._refresh()

    def say(self, text: str, stream: str) -> None:
        self._entries.append(_Entry({}, words=(stream, text + "\n")))
        self._write(self._entries[-1])
        self._refresh()

    def show_card(self, card: dict[str, object]) -> None:
        self._entries.append(_Entry({}, card=card))
        self._write(self._entries[-1])

    def update(self, rank: int, bundle: Display) -> None:
        """Only the latest of many updates is sent. It also replaces a display that is yet to be shown."""
        display_id = bundle["transient"].get("display_id", "")
        self._updates[display_id] = rank, bundle
        self._latest[display_id] = bundle

    def pass_on(self, message: Message) -> None:
        """A rank's widgets, such as tqdm's, are drawn and kept up to date. Nothing goes back to them."""
        if kernel := getattr(get_ipython(), "kernel", None):
            parts = {
                "metadata": message["metadata"],
                "buffers": message["buffers"],
                "parent": kernel.get_parent(),
            }
            kernel.session.send(kernel.iopub_socket, message["msg_type"], message["content"], **parts)

    def _clear(self, ranks: Folded, wait: bool) -> list[_Entry]:
        """Returns what is to be written again."""
        for entry in self._entries:
            entry.pieces = {rank: piece for rank, piece in entry.pieces.items() if rank not in ranks}
        kept = [entry for entry in self._entries if entry.pieces or entry.words or entry.card]
        self._entries.clear()
        self._bars.clear()
        clear_output(wait=wait)
        return kept

    def _write(self, entry: _Entry) -> None:
        if entry.words:
            self._print(*entry.words)
            return
        if entry.card:
            publish_display_data(entry.card)
            return
        first = next(iter(entry.pieces.values()))
        if first.kind == "display":
            self._display(
                entry.pieces, self._latest.get(first.content["transient"].get("display_id"), first.content)
            )
        elif any(piece.open for piece in entry.pieces.values()):
            entry.display_id = uuid.uuid4().hex
            entry.text = self._lines(entry.pieces)
            publish_display_data({"text/plain": entry.text}, transient={"display_id": entry.display_id})
            self._bars.append(entry)
        elif text := self._lines(entry.pieces):
            self._print("stderr" if first.content[0] == "stderr" else "stdout", text + "\n")

    def _display(self, ranks: Iterable[int], bundle: Display) -> None:
        if set(bundle["data"]) != {"text/plain"}:
            self._print("stdout", self._label(ranks).rstrip() + "\n")
        publish_display_data(**self._labelled(ranks, bundle))

    def _labelled(self, ranks: Iterable[int], bundle: Display) -> Display:
        if set(bundle["data"]) != {"text/plain"}:
            return bundle
        label = self._label(ranks)
        text = "\n".join(label + line for line in str(bundle["data"]["text/plain"]).split("\n"))
        return Display(data={"text/plain": text}, metadata=bundle["metadata"], transient=bundle["transient"])

    def _refresh(self) -> None:
        for entry in self._bars:
            if (text := self._lines(entry.pieces)) != entry.text:
                entry.text = text
                publish_display_data(
                    {"text/plain": text}, transient={"display_id": entry.display_id}, update=True
                )
        self._bars = [entry for entry in self._bars if any(piece.open for piece in entry.pieces.values())]
        while self._updates:
            rank, bundle = self._updates.popitem()[1]
            publish_display_data(**self._labelled([rank], bundle), update=True)

    def _lines(self, pieces: Folded) -> str:
        ranks: dict[str, list[int]] = {}
        for rank, piece in pieces.items():
            text = piece.content[1].rstrip("\r")
            if text.strip() or piece.kind == "line":  # A bar that has wiped itself leaves nothing.
                ranks.setdefault(text, []).append(rank)
        return "\n".join(self._label(some) + text for text, some in ranks.items())

    def _label(self, ranks: Iterable[int]) -> str:
        named = rank_list(ranks)
        return label(named) + " " * max(len(rank_list(range(self.world_size))) - len(named), 0) + " "

    def _print(self, stream: str, text: str) -> None:
        if stream != self._stream:  # Each is buffered by itself, which would change the order.
            getattr(sys, self._stream).flush()
        self._stream = stream
        getattr(sys, stream).write(text)
