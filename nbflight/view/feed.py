"""Answers a browser's queries about one job or one recording."""

from __future__ import annotations

import json
import threading
import time
import zlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import cast

from nbflight.diagnosis.findings import Diagnosis, faults
from nbflight.diagnosis.verdict import diagnose
from nbflight.errors import FlightError
from nbflight.formats import nbflight_file
from nbflight.job.messages import JobOverview, JobState
from nbflight.job.state import overview
from nbflight.protocol.codec import from_json
from nbflight.protocol.states import RankState
from nbflight.recording.model import Job, Rank, Recording
from nbflight.recording.rewind import Rewinder, time_span
from nbflight.view import encoding, variables
from nbflight.view.catalog import Catalog
from nbflight.view.changes import SentOperations
from nbflight.view.messages import Cursor, Moment, Query, Sections, Update

# How many operations a browser keeps, so that its memory does not grow with the length of the job.
MAX_OPERATIONS = 250_000
MIN_PER_RANK = 50
MAX_PER_LIVE_RANK = 10_000
_MOMENT_OPERATIONS = 100_000  # The verdict on an earlier moment looks this far back.


class Feed:
    """Serves any number of browsers. It keeps no state for them: each query says what its sender has."""

    def __init__(
        self,
        snapshot: Callable[[], tuple[Recording, Diagnosis]],
        live: bool,
        overview: Callable[[], JobOverview | None] = lambda: None,
    ) -> None:
        self._overview = overview
        self.snapshot = snapshot
        self._live = live
        self._lock = threading.Lock()
        self._rewinder: Rewinder | None = None
        self._catalog: Catalog | None = None
        self._subject: tuple[str, int, int] | None = None

    @classmethod
    def of(cls, recording: Recording) -> Feed:
        snapshot = recording, diagnose(recording)
        return cls(lambda: snapshot, live=False)

    @classmethod
    def of_ended(cls, state: JobState) -> Feed:
        """A job that has ended: its last dump, if that is still there, under its final verdict."""
        job = state["job"]
        diagnosis = Diagnosis.from_dict(state["diagnosis"])
        try:
            recording = nbflight_file.read(state["outcome"]["recording"] if state["outcome"] else "")
        except FlightError:
            ranks = [Rank(each["rank"], state=RankState(each["state"])) for each in state["ranks"]]
            recording = Recording(Job(job["id"], job["name"], taken_ns=diagnosis.time_ns), ranks)
        snapshot = (
            recording,
            diagnose(recording) if len(recording.operations) else replace(diagnosis, waits=[]),
        )
        if diagnosis.status == "fault" and snapshot[1].status != "fault":  # The dump is an earlier one.
            snapshot = recording, replace(diagnosis, waits=[])
        return cls(lambda: snapshot, live=False, overview=lambda: overview(state))

    def answer(self, query: Mapping[str, object]) -> dict[str, object]:
        """Takes a ``Query`` that has not been checked, and gives an ``Update`` or a ``Moment``."""
        try:
            asked = from_json(query, Query)
            return dict(self.moment(asked["at"]) if "at" in asked else self.update(asked.get("cursor")))
        except (TypeError, ValueError, LookupError, OverflowError) as error:
            raise FlightError(f"The view's query cannot be answered: {error!r}") from error

    def update(self, cursor: Cursor | None = None) -> Update:
        """What has changed since the update that carried ``cursor``. Without a cursor, everything."""
        with self._lock:
            recording, diagnosis = self.snapshot()
            catalog = self._catalog_for(recording)
            is_current = cursor is not None and cursor["token"] == catalog.token
            return self._update(recording, diagnosis, catalog, cursor if is_current else None)

    def moment(self, at: float) -> Moment:
        """The states and findings as they were ``at`` milliseconds after the recording began."""
        with self._lock:
            recording, final = self.snapshot()
            origin_ns = self._catalog_for(recording).origin_ns
            time_ns = origin_ns + round(at * 1e6)
            # PyTorch's dumps end where the hang begins, so there is no time in which it could grow old.
            onsets = [finding.since_ns for finding in faults(final) if not recording.evidence.shows_ages]
            if any(0 < onset <= time_ns for onset in onsets):
                return encoding.moment(recording, final, origin_ns, at)
            if self._rewinder is None or self._live:
                self._rewinder = Rewinder(recording)
            tail = max(_MOMENT_OPERATIONS // max(recording.world_size, 1), MIN_PER_RANK)
            pinned = [pair for finding in final.findings for pair in finding.evidence]
            past = self._rewinder.at(time_ns, tail, pinned)
            return encoding.moment(past, final if past is recording else diagnose(past), origin_ns, at)

    def _catalog_for(self, recording: Recording) -> Catalog:
        subject = recording.job.id, recording.job.attempt, recording.world_size
        if self._catalog is None or subject != self._subject:
            self._catalog = Catalog(time_span(recording)[0] or time.time_ns())
        elif self._catalog.full:
            self._catalog = Catalog(self._catalog.origin_ns)
        self._subject = subject
        return self._catalog

    def _update(
        self, recording: Recording, diagnosis: Diagnosis, catalog: Catalog, cursor: Cursor | None
    ) -> Update:
        limit = max(MIN_PER_RANK, MAX_OPERATIONS // max(recording.world_size, 1))
        limit = min(limit, MAX_PER_LIVE_RANK) if self._live else limit
        rows, position = SentOperations(recording, limit).changes(cursor, diagnosis)
        operations = encoding.operations(rows, recording, catalog)
        catalog.fix_capacity()
        origin_ns = catalog.origin_ns
        sections = encoding.sections(recording, diagnosis, origin_ns)
        sections["variables"] = None if self._live else variables.recorded(recording)
        sections["overview"] = self._overview()
        digests = {name: zlib.crc32(json.dumps(section).encode()) for name, section in sections.items()}
        seen = cursor["digests"] if cursor else {}
        changed = {name: section for name, section in sections.items() if digests[name] != seen.get(name)}
        return {
            "cursor": {
                **position,
                "token": catalog.token,
                "entries": len(catalog.entries),
                "digests": digests,
            },
            "reset": not cursor,
            "live": self._live,
            "origin": origin_ns / 1e6,
            "now": encoding.milliseconds(recording.job.taken_ns or time_span(recording)[1], origin_ns) or 0,
            "limit": limit,
            "total": len(recording.operations),
            "entries": catalog.entries[cursor["entries"] if cursor else 0 :],
            "operations": operations,
            "heartbeats": encoding.heartbeat_ages(recording),
            "sections": cast(Sections, changed),
        }
