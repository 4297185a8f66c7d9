"""Chooses one recording among the .nbflight files that the user gave."""

from __future__ import annotations

import io

from nbflight.diagnosis.verdict import diagnose
from nbflight.errors import FlightError
from nbflight.formats import limits, nbflight_file, scans, sources
from nbflight.formats.reading import OpenFile, Result
from nbflight.recording.model import Recording


class RecordingReader:
    """Keeps only the latest file of each job and attempt in memory, as a long job may have left many."""

    def __init__(self) -> None:
        self._latest: dict[tuple[str, int], tuple[str, Recording]] = {}
        self._problems: list[str] = []
        self._count = 0

    def accepts(self, file: OpenFile) -> bool:
        return file.source.is_recording

    def add(self, file: OpenFile) -> bool:
        source = file.source
        try:
            limits.check_count(source.name, source.size, limits.MAX_RECORDING_BYTES, "bytes")
            data = file.head + file.read(source.size or limits.MAX_DOCUMENT_BYTES)
            recording = nbflight_file.read_stream(io.BytesIO(data), source.name)
        except (FlightError, *sources.READ_ERRORS) as error:
            self._problems.append(str(error))
            return True
        self._count += 1
        key = recording.job.id, recording.job.attempt
        known = self._latest[key][1] if key in self._latest else None
        if known and known.evidence.is_sampled and recording.evidence.is_sampled:
            self._count -= 1
            self._latest[key] = source.name, scans.merge(known, recording)
        elif known is None or recording.job.taken_ns > known.job.taken_ns:
            self._latest[key] = source.name, recording
        return True

    def finish(self) -> Result:
        return Result(self._choose if self._latest else None, self._problems)

    def close(self) -> None:
        """Nothing is held open."""

    def _choose(self) -> Recording:
        """The latest job's first attempt that failed, since that is why there were others; else its last."""
        job = max(self._latest.values(), key=lambda entry: entry[1].job.taken_ns)[1].job.id
        attempts = [entry for key, entry in sorted(self._latest.items()) if key[0] == job]
        failed = (entry for entry in attempts[:-1] if diagnose(entry[1]).status == "fault")
        name, recording = next(failed, attempts[-1])
        notes = recording.job.notes
        if len(attempts) > 1:
            notes.append(f"This is attempt {recording.job.attempt} (from 0) of {len(attempts)} attempts.")
        if self._count > 1:
            jobs = len({key[0] for key in self._latest})
            among = f"{self._count} recordings" + f" of {jobs} jobs" * (jobs > 1)
            notes.append(f"Of {among}, this is {name}. Name another to see that one.")
        notes += [f"Left out: {problem}." for problem in self._problems[:8]]
        return recording
