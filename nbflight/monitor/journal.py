"""What the monitor has said and done, kept in the job folder for a monitor that is restarted."""

from __future__ import annotations

import os
import queue
import threading
from contextlib import suppress
from typing import Any

from nbflight.job.folder import JOURNAL, JobFolder
from nbflight.text.escaping import printable

MAX_ENTRIES = 200


class Journal:
    def __init__(self, folder: JobFolder) -> None:
        self._folder = folder
        kept = folder.read(JOURNAL)
        self.messages: list[dict[str, Any]] = kept.get("messages", [])
        self.dumps: list[dict[str, Any]] = kept.get("dumps", [])
        self.attempt: int = kept.get("attempt", 0)
        self.closed: int = kept.get("closed", -1)  # The latest attempt whose end has been recorded.
        self.heard: int = kept.get("heard", 0)  # In a relay: the hub's latest message.
        # The rest is of this attempt alone.
        self.marks: list[Any] = kept.get("marks", [])
        self.abort: dict[str, Any] | None = kept.get("abort")
        self.told: list[str] = kept.get("told", [])  # The faults and alarms that have had their dump.
        self.last_word: str = kept.get("last_word", "")  # Why the job is being ended from outside.
        self.may_restart: bool = kept.get("may_restart", False)  # The last word is only for this attempt.
        self._lines: queue.Queue[str] = queue.Queue(MAX_ENTRIES)
        if folder.has_terminal:
            threading.Thread(target=self._print, daemon=True).start()

    def save(self) -> None:
        for entries in (self.messages, self.dumps, self.marks):
            del entries[:-MAX_ENTRIES]
        with suppress(OSError):  # On a full disk, only a restarted monitor misses it.
            self._folder.write(JOURNAL, {name: value for name, value in vars(self).items() if name[0] != "_"})

    def begin_attempt(self, attempt: int) -> None:
        if attempt > self.attempt:
            self.attempt, self.marks, self.abort, self.told = attempt, [], None, []
            if self.may_restart:
                self.last_word, self.may_restart = "", False
            self.save()

    def echo(self, text: str) -> None:
        """Say what a notebook shows in its own way: a finding, a dump, an abort."""
        if self._folder.has_terminal:
            self.say(text, "echo")

    def say(self, text: str, kind: str = "event") -> None:
        text = "\n".join(map(printable, text.split("\n")))
        self.messages.append({"n": next_number(self.messages), "text": text, "kind": kind})
        self.save()
        if self._folder.has_terminal:
            with suppress(queue.Full):
                self._lines.put_nowait(text)

    def _print(self) -> None:
        # In a thread, because a terminal that nobody reads must not stop the monitor.
        while True:
            lines = [f"nbflight: {line}\n" for line in self._lines.get().split("\n") if line]
            with suppress(OSError):
                os.write(2, "".join(lines).encode())
            self._lines.task_done()

    def flush(self) -> None:
        waiter = threading.Thread(target=self._lines.join, daemon=True)
        waiter.start()
        waiter.join(1)


def next_number(entries: list[dict[str, Any]]) -> int:
    return int(entries[-1]["n"]) + 1 if entries else 1
