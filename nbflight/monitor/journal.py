"""What the monitor has said and done, kept in the job folder for a monitor that is restarted."""

from __future__ import annotations

import os
import queue
import threading
import traceback
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from nbflight.job.folder import DESCRIPTION, JOURNAL, JobFolder
from nbflight.job.messages import AbortReport, DumpRecord, Message, MessageKind, PastFault
from nbflight.protocol.codec import from_json, to_json
from nbflight.recording.model import Mark
from nbflight.text.escaping import printable

MAX_ENTRIES = 200
_MAX_MARKS = 2000


@dataclass
class _Entries:
    messages: list[Message] = field(default_factory=list)
    dumps: list[DumpRecord] = field(default_factory=list)
    attempt: int = 0
    closed: int = -1  # The latest attempt whose end has been recorded.
    heard: int = 0  # In a relay: the number of the hub's latest message.
    # The rest is of this attempt alone.
    marks: list[Mark] = field(default_factory=list)
    abort: AbortReport | None = None
    abort_report: list[str] = field(default_factory=list)
    last_fault: PastFault | None = None
    reported: dict[str, list[str]] = field(default_factory=dict)  # Keys of faults and alarms, by topic.
    end_reason: str = ""  # Why the job is being ended from outside.
    may_restart: bool = False  # Only this attempt is being ended.


class Journal(_Entries):
    """``say`` and ``save`` have a lock of their own. Other changes need the monitor's."""

    def __init__(self, folder: JobFolder) -> None:
        super().__init__(**vars(from_json(folder.read(JOURNAL), _Entries)))
        self._folder = folder
        self._lock = threading.RLock()
        self._errors: set[str] = set()
        self._lines: queue.Queue[str] = queue.Queue(MAX_ENTRIES)
        if folder.has_terminal:
            threading.Thread(target=self._print, daemon=True).start()

    def save(self) -> None:
        with self._lock:
            for entries in (self.messages, self.dumps):
                del entries[:-MAX_ENTRIES]
            del self.marks[:-_MAX_MARKS]
            with suppress(OSError):  # On a full disk, only a restarted monitor misses it.
                self._folder.write(JOURNAL, to_json(self, _Entries))

    def begin_attempt(self, attempt: int) -> None:
        if attempt > self.attempt:
            self.attempt = attempt
            self.marks = []
            self.abort = None
            self.abort_report = []
            self.reported = {}
            if self.may_restart:
                self.end_reason = ""
                self.may_restart = False
            self.save()

    def echo(self, text: str) -> None:
        """Print to a terminal what a notebook shows in its own way: a finding, a dump, an abort."""
        if self._folder.has_terminal:
            self.say(text, "echo")

    def say(self, text: str, kind: MessageKind = "event") -> None:
        text = "\n".join(map(printable, text.split("\n")))
        with self._lock:
            self.messages.append(Message(n=next_number(self.messages), text=text, kind=kind))
            self.save()
            if self._folder.has_terminal:
                with suppress(queue.Full):
                    self._lines.put_nowait(text)

    def say_once(self, text: str) -> None:
        with self._lock:
            if all(message["text"] != text for message in self.messages):
                self.say(text)

    def warn_of(self, error: Exception) -> None:
        """Report an error of the monitor's own, once for each line that raises."""
        frame = traceback.extract_tb(error.__traceback__)[-1]
        where = f"{frame.filename}:{frame.lineno}"
        if where not in self._errors and (self._folder.path / DESCRIPTION).exists():
            self._errors.add(where)
            self.say(f"Warning: the monitor met an error at {where} and goes on: {error!r}")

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


def next_number(entries: Sequence[Message | DumpRecord]) -> int:
    return entries[-1]["n"] + 1 if entries else 1
