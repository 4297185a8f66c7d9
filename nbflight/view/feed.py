"""Answers a browser's queries about one job or one recording.

``{"cursor": C}`` gives what has changed since the answer that carried ``C``, and ``{}`` everything.
``{"at": T}`` gives the states and findings of a recording as they were at that time.
"""

from __future__ import annotations

import json
import threading
import time
import zlib
from collections.abc import Callable

from nbflight.diagnosis.findings import Diagnosis
from nbflight.diagnosis.verdict import diagnose
from nbflight.errors import FlightError
from nbflight.recording.model import Recording
from nbflight.recording.rewind import rewind, time_span
from nbflight.view import wire
from nbflight.view.catalog import Catalog
from nbflight.view.changes import SentOperations
from nbflight.view.wire import Json

# What a browser holds, which keeps its memory level however long the job runs.
MAX_OPERATIONS = 250_000
MIN_PER_RANK = 50
MAX_PER_LIVE_RANK = 10_000


class Feed:
    """Keeps nothing about any one browser, so any number of them can come and go."""

    def __init__(self, snapshot: Callable[[], tuple[Recording, Diagnosis]], live: bool) -> None:
        self.snapshot = snapshot
        self._live = live
        self._lock = threading.Lock()
        self._catalog: Catalog | None = None
        self._subject: tuple[str, int, int] | None = None

    @classmethod
    def of(cls, recording: Recording) -> Feed:
        snapshot = recording, diagnose(recording)
        return cls(lambda: snapshot, live=False)

    def answer(self, query: Json) -> Json:
        with self._lock:
            recording, diagnosis = self.snapshot()
            catalog = self._catalog_for(recording)
            try:
                if "at" in query:
                    return _moment(recording, catalog.origin_ns, float(query["at"]))
                cursor = query.get("cursor") or {}
                return self._update(
                    recording, diagnosis, catalog, cursor if cursor.get("token") == catalog.token else {}
                )
            except (TypeError, ValueError, LookupError, AttributeError, OverflowError) as error:
                raise FlightError(f"The view's query cannot be answered: {error!r}") from error

    def _catalog_for(self, recording: Recording) -> Catalog:
        subject = recording.job.id, recording.job.attempt, recording.world_size
        if self._catalog is None or subject != self._subject:
            self._catalog = Catalog(time_span(recording)[0] or time.time_ns())
        elif self._catalog.full:
            self._catalog = Catalog(self._catalog.origin_ns)
        self._subject = subject
        return self._catalog

    def _update(self, recording: Recording, diagnosis: Diagnosis, catalog: Catalog, cursor: Json) -> Json:
        limit = max(MIN_PER_RANK, MAX_OPERATIONS // max(recording.world_size, 1))
        limit = min(limit, MAX_PER_LIVE_RANK) if self._live else limit
        rows, position = SentOperations(recording, limit).changes(cursor, diagnosis)
        operations = wire.operations(rows, recording, catalog)
        catalog.settle()
        origin_ns = catalog.origin_ns
        sections = wire.setting(recording, origin_ns) | wire.moment(recording, diagnosis, origin_ns)
        digests = {name: zlib.crc32(json.dumps(section).encode()) for name, section in sections.items()}
        seen = cursor.get("digests", {})
        return {
            "cursor": position
            | {"token": catalog.token, "entries": len(catalog.entries), "digests": digests},
            "reset": not cursor,
            "live": self._live,
            "origin": origin_ns / 1e6,
            "now": wire.milliseconds(recording.job.taken_ns or time_span(recording)[1], origin_ns) or 0,
            "limit": limit,
            "total": len(recording.operations),
            "entries": catalog.entries[cursor.get("entries", 0) :],
            "operations": operations,
            "heartbeats": wire.heartbeat_ages(recording),
            "sections": {name: sections[name] for name in sections if digests[name] != seen.get(name)},
        }


def _moment(recording: Recording, origin_ns: int, at: float) -> Json:
    past = rewind(recording, origin_ns + round(at * 1e6))
    return {"at": at} | wire.moment(past, diagnose(past), origin_ns)
