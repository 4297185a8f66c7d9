"""Reads logs, and keeps the facts of the last run that they hold."""

from __future__ import annotations

import re
from functools import partial
from posixpath import basename

from nbflight.errors import FlightError
from nbflight.formats import limits
from nbflight.formats.logs import ras
from nbflight.formats.logs.facts import Facts, add
from nbflight.formats.logs.messages import OVERLAP, read_messages
from nbflight.formats.logs.stacks import StackReader
from nbflight.formats.logs.tables import add_to_dumps, to_recording
from nbflight.formats.logs.text import relevant_parts, unwrapped_lines
from nbflight.formats.reading import OpenFile, Result
from nbflight.formats.sources import READ_ERRORS
from nbflight.recording.model import NONE

# In a folder, source code and data are text too.
_LOG_NAME = re.compile(r"^[^.]*$|\.(log|out|err|txt|text|stdout|stderr|output|[oe]?\d+)\b", re.IGNORECASE)
_RANK_IN_NAME = re.compile(r"rank\D?(\d{1,6})\D*$", re.IGNORECASE)
_NEW_RUN = "Setting OMP_NUM_THREADS environment variable"  # torchrun begins with it.
_OTHER_RUNS = "These logs hold more than one run of a job. This is the last that failed."


class LogReader:
    def __init__(self) -> None:
        self._facts = Facts()
        self._name = ""
        self._problems: list[str] = []

    def accepts(self, file: OpenFile) -> bool:
        if file.syntax == "json":
            return '"communicators' in file.head.decode(file.encoding, "replace")
        return file.syntax == "text" and bool(
            file.source.is_named or _LOG_NAME.search(basename(file.source.name))
        )

    def add(self, file: OpenFile) -> bool:
        try:
            return self._add_json(file) if file.syntax == "json" else self._add_text(file)
        except READ_ERRORS as error:
            self._problems.append(f"cannot read {file.source.name}: {error}")
        except FlightError as error:
            if file.source.is_named:
                raise
            self._problems.append(str(error))
        return True

    def _add_json(self, file: OpenFile) -> bool:
        limits.check_size(file.source.name, file.source.size)
        text = (file.head + file.read(limits.MAX_DOCUMENT_BYTES)).decode(file.encoding, "replace")
        return self._keep(ras.read_json(file.source.name, text), file)

    def _add_text(self, file: OpenFile) -> bool:
        named = _RANK_IN_NAME.search(file.source.name)
        stacks = StackReader(int(named[1]) if named else NONE)
        reports = ras.TextReader()
        facts = Facts()
        tail = ""
        has_any = False
        for part in relevant_parts(file):
            for number, text in enumerate(part.split(_NEW_RUN)):
                if number:
                    has_any |= self._keep(facts, file)
                    facts = Facts()
                    tail = ""
                tail = tail[-2 * OVERLAP :]
                squeezed = tail + "".join(text.split())
                read_messages(facts, squeezed, max(len(tail) - OVERLAP, 0))
                tail = squeezed
                for line in unwrapped_lines(text):
                    stacks.read(facts, line)
                    reports.read(line)
        stacks.finish(facts)
        reports.finish(facts)
        return self._keep(facts, file) or has_any

    def _keep(self, facts: Facts, file: OpenFile) -> bool:
        if self._facts.is_another_run(facts):
            self._facts = Facts()
            add(facts.notes, _OTHER_RUNS)
        if facts:
            self._name = self._name if self._facts else basename(file.source.name)
            self._facts.absorb(facts)
        return bool(facts)

    def finish(self) -> Result:
        if not self._facts:
            return Result(None, self._problems)
        add(self._facts.notes, *(f"Left out: {problem}." for problem in self._problems))
        build = partial(to_recording, self._facts, self._name)
        return Result(build, add_to=partial(add_to_dumps, self._facts))

    def close(self) -> None:
        """Nothing is held open."""
