"""From whatever paths the user names to a recording."""

from __future__ import annotations

import os
from pathlib import Path

from nbflight.errors import FlightError
from nbflight.formats import limits, sources
from nbflight.formats.dispatch import RINGS, read_files
from nbflight.formats.pytorch.outlines import outlines_at_hand
from nbflight.formats.reading import Result
from nbflight.recording.model import Recording
from nbflight.text.escaping import printable


def load(*paths: str | os.PathLike[str]) -> Recording:
    """Read a .nbflight file, PyTorch Flight Recorder dumps or logs: files, folders, or zip or tar archives.

    Raises FlightError if they cannot be used.
    """
    given = [Path(path).expanduser() for path in paths]
    if not given:
        raise FlightError("give the path of a .nbflight file, of PyTorch's dumps or of a log")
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
    if len(paths) == 1 and any(paths[0].glob(RINGS)):
        from nbflight.recording.collector.black_box import read_rings

        return read_rings(paths[0])
    named = [path for path in paths if path.is_file()]
    inside = [file for path in paths if path.is_dir() for file in sources.files_under(path)]
    archives = [file for file in inside if file.suffix.lower() in sources.ARCHIVE_SUFFIXES]
    results, advice = read_files(named, inside)
    if archives and not any(result.build and not result.add_to for result in results):
        results, advice = read_files(archives, inside if any(result.build for result in results) else ())
    elif archives:
        results = _with_packed_ranks(results, named, inside, archives)
    usable = sorted((result for result in results if result.build), key=lambda it: it.add_to is not None)
    if usable and usable[0].build:
        recording = usable[0].build()
        for result in usable[1:]:
            if (
                result.add_to
                and recording.evidence.expects_every_rank
                and not recording.evidence.follows_ranks
            ):
                result.add_to(recording)
        if not recording.evidence.follows_ranks:
            recording.outlines = recording.outlines or outlines_at_hand(recording.stacks)
        recording.job.notes += [result.note_if_unused for result in usable[1:] if result.note_if_unused]
        return recording
    problems = [*(problem for result in results for problem in result.problems), *advice]
    where = paths[0] if len(paths) == 1 else f"these {len(paths)} paths"
    if not problems and any(sources.is_too_deep(path) for path in paths):
        depth = limits.MAX_FOLDER_DEPTH
        problems = [
            f"found no dump in {where}, down to the limit of {depth} folders: name a folder further in"
        ]
    raise FlightError(
        problems[0]
        if problems
        else f"found no .nbflight file, no PyTorch dump and no log of a failure in {where}"
    )


def _with_packed_ranks(
    results: list[Result], named: list[Path], inside: list[Path], archives: list[Path]
) -> list[Result]:
    """Reads again with the archives if ranks are lacking, since some hosts' files may have come packed."""
    if not next(result for result in results if result.build and not result.add_to).lacks_ranks:
        return results
    # The archives may as well be unrelated, and large.
    small = [file for file in archives if file.stat().st_size <= limits.MAX_DOCUMENT_BYTES]
    try:
        fuller = read_files(named + small, inside)[0]
    except FlightError:
        return results
    return [new if old.lacks_ranks else old for old, new in zip(results, fuller, strict=True)]
