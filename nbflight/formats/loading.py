"""From whatever paths the user names to a recording."""

from __future__ import annotations

import io
import os
from collections.abc import Sequence
from contextlib import closing, suppress
from fnmatch import fnmatch
from itertools import chain
from pathlib import Path
from posixpath import basename

from nbflight.diagnosis.verdict import diagnose
from nbflight.errors import FlightError
from nbflight.formats import limits, nbflight_file, sources
from nbflight.formats.pytorch import reader
from nbflight.formats.pytorch.files import DumpSet, Finder
from nbflight.formats.pytorch.workers import Workers
from nbflight.formats.sources import InputFile
from nbflight.recording.model import Recording
from nbflight.recording.ring.layout import SUFFIX as RING_SUFFIX
from nbflight.text.escaping import printable

_RINGS = f"rank-*{RING_SUFFIX}"
_OTHER_ARCHIVES = (".zst", ".7z", ".rar", ".lz4")


def load(*paths: str | os.PathLike[str]) -> Recording:
    """Read a .nbflight file or PyTorch Flight Recorder dumps: files, folders, or zip or tar archives.

    Raises FlightError if they cannot be used.
    """
    given = [Path(path).expanduser() for path in paths]
    if not given:
        raise FlightError("give the path of a .nbflight file or of PyTorch's dumps")
    try:
        return _load(given)
    except OSError as error:
        message = f"cannot read {error.filename or given[0]}: {error.strerror or error}"
    except FlightError as error:
        message = str(error)
    raise FlightError(printable(message))  # It quotes names from the input.


def _load(paths: list[Path]) -> Recording:
    for path in paths:
        path.stat()  # Says why it cannot be reached.
    if len(paths) == 1 and any(paths[0].glob(_RINGS)):
        from nbflight.recording.collector.black_box import read_rings

        return read_rings(paths[0])
    named = [path for path in paths if path.is_file()]
    inside = [file for path in paths if path.is_dir() for file in sources.files_under(path)]
    archives = [file for file in inside if file.suffix.lower() in sources.ARCHIVE_SUFFIXES]
    recordings, dumps, advice = _search(named, inside)
    if archives and not (recordings.best or dumps.usable):
        recordings, dumps, advice = _search(archives)
    elif archives and len(dumps.usable) < dumps.least_world:
        # Some hosts' dumps may have come packed. But the archives may as well be unrelated, and large.
        small = [file for file in archives if file.stat().st_size <= limits.MAX_DOCUMENT_BYTES]
        with suppress(FlightError):
            dumps = _search(named + small, inside)[1]
    if recordings.best:
        return recordings.chosen(bool(dumps.usable))
    if dumps.usable:
        return reader.assemble(dumps)
    problems = [*recordings.problems, *dumps.damaged.values(), *advice]
    where = paths[0] if len(paths) == 1 else f"these {len(paths)} paths"
    raise FlightError(problems[0] if problems else f"found no .nbflight file and no PyTorch dump in {where}")


def _search(to_unpack: Sequence[Path], plain: Sequence[Path] = ()) -> tuple[_Recordings, DumpSet, list[str]]:
    """Also gives advice on each file that may hold what is wanted, but is not opened."""
    recordings, advice = _Recordings(), []
    with closing(Workers()) as workers:
        finder = Finder(workers)
        for source in chain(*map(sources.unpacked, to_unpack), map(sources.plain, plain)):
            if basename(source.name).startswith("._"):  # macOS puts one beside each file in an archive.
                continue
            if why := _why_unopened(source):
                advice.append(f"{source.name} {why}")
            else:
                (recordings if source.is_recording else finder).offer(source)
        return recordings, finder.dumps(), advice


def _why_unopened(source: InputFile) -> str:
    name = basename(source.name).lower()
    if name.endswith(sources.ARCHIVE_SUFFIXES) and not source.is_named:
        return "is packed twice: unpack the outer archive, and give the folder"
    if name.endswith(_OTHER_ARCHIVES):
        return "is no zip, tar, gzip, bzip2 or xz file: unpack it, and give the folder"
    return "is a ring of a job: give the folder that it is in, unpacked" if fnmatch(name, _RINGS) else ""


class _Recordings:
    """Chooses among .nbflight files. It holds few at a time, as a long job may have left many."""

    def __init__(self) -> None:
        self.best: dict[tuple[str, int], tuple[str, Recording]] = {}  # The latest of each job and attempt.
        self.problems: list[str] = []
        self._count = 0

    def offer(self, source: InputFile) -> None:
        try:
            limits.check_count(source.name, source.size, limits.MAX_RECORDING_BYTES, "bytes")
            with closing(source.open()) as stream:
                data = stream.read(source.size or limits.MAX_DOCUMENT_BYTES)
            recording = nbflight_file.read_stream(io.BytesIO(data), source.name)
        except (FlightError, *sources.READ_ERRORS) as error:
            self.problems.append(str(error))
            return
        self._count += 1
        key = recording.job.id, recording.job.attempt
        if key not in self.best or recording.job.taken_ns > self.best[key][1].job.taken_ns:
            self.best[key] = source.name, recording

    def chosen(self, has_dumps: bool) -> Recording:
        """The latest job's first attempt that failed, since that is why there were others; else its last."""
        job = max(self.best.values(), key=lambda entry: entry[1].job.taken_ns)[1].job.id
        attempts = [entry for key, entry in sorted(self.best.items()) if key[0] == job]
        failed = (entry for entry in attempts[:-1] if diagnose(entry[1]).status == "fault")
        name, recording = next(failed, attempts[-1])
        notes = recording.job.notes
        if len(attempts) > 1:
            notes.append(f"This is attempt {recording.job.attempt} (from 0) of {len(attempts)} attempts.")
        if self._count > 1:
            jobs = len({key[0] for key in self.best})
            among = f"{self._count} recordings" + f" of {jobs} jobs" * (jobs > 1)
            notes.append(f"Of {among}, this is {name}. Name another to see that one.")
        if has_dumps:
            notes.append("PyTorch's own dumps lie beside this recording. Name those files to analyse them.")
        notes += [f"Left out: {problem}." for problem in self.problems[:8]]
        return recording
