"""The .nbflight file: a zip of one JSON document and raw columns. docs/file-format.md describes it."""

from __future__ import annotations

import json
import os
import zipfile
import zlib
from pathlib import Path
from typing import IO, Any

import numpy as np

from nbflight.errors import FlightError
from nbflight.formats import limits, version_1
from nbflight.formats.atomic import replacing
from nbflight.formats.progress import Progress, no_progress
from nbflight.protocol.codec import from_json, to_json
from nbflight.protocol.states import OpState
from nbflight.recording.control_flow import Outline
from nbflight.recording.model import (
    NONE,
    OPERATION,
    PROGRESS,
    Change,
    Group,
    Job,
    Mark,
    Rank,
    Recording,
    Signature,
    Stack,
    Table,
)

SUFFIX = ".nbflight"
VERSION = 2
DOCUMENT = "recording.json"
# zipfile raises RuntimeError for encryption and NotImplementedError, its subclass, for unknown methods.
ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError)

_PARTS: dict[str, Any] = {
    "job": Job,
    "ranks": list[Rank],
    "groups": list[Group],
    "signatures": list[Signature],
    "stacks": list[Stack],
    "changes": list[Change],
    "marks": list[Mark],
    "outlines": dict[str, Outline],
    "parameters": dict[str, tuple[str, ...]],
}
_TABLES = {"operations": OPERATION, "progress": PROGRESS}
# A file may lack any other part or column. A part is then empty, and a column holds its default, or 0.
_REQUIRED_PARTS = ("job", "ranks")
_REQUIRED_COLUMNS = {
    "operations": ("rank", "id", "group", "seq", "signature", "state"),
    "progress": ("rank", "group", "sender", "receiver", "tag", "issued"),
}
_DEFAULTS = {"operations/stack": NONE, "operations/batch": NONE, "progress/completed": NONE}


def write(recording: Recording, path: str | os.PathLike[str], progress: Progress = no_progress) -> None:
    document = {"format": "nbflight", "version": VERSION}
    document |= {name: to_json(getattr(recording, name), hint) for name, hint in _PARTS.items()}
    document["rows"] = {name: len(getattr(recording, name)) for name in _TABLES}
    with (
        replacing(path) as file,
        zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
    ):
        archive.writestr(DOCUMENT, json.dumps(document, separators=(",", ":")))
        columns = [(name, column) for name, dtype in _TABLES.items() for column in dtype.names or ()]
        for done, (name, column) in enumerate(columns):
            progress(done / len(columns))
            archive.writestr(f"{name}/{column}", getattr(recording, name)[column].tobytes())


def read(path: str | os.PathLike[str]) -> Recording:
    try:
        with Path(path).open("rb") as file:
            return read_stream(file, str(path))
    except OSError as error:
        raise FlightError(f"cannot read {path}: {error.strerror or error}") from None


def read_stream(file: IO[bytes], name: str) -> Recording:
    try:
        size = file.seek(0, os.SEEK_END)
        with zipfile.ZipFile(file) as archive:
            limits.check_expansion(name, size, sum(member.file_size for member in archive.infolist()))
            recording = _unpack(archive, name)
        _check(recording)
    except (*ZIP_ERRORS, KeyError, TypeError, ValueError, OverflowError) as error:
        cause = f"it lacks a part ({error.args[0]})" if isinstance(error, KeyError) else error
        raise FlightError(f"{name} is damaged or is no .nbflight file: {cause}") from None
    return recording


def _unpack(archive: zipfile.ZipFile, name: str) -> Recording:
    limits.check_size(name, archive.getinfo(DOCUMENT).file_size)
    document = json.loads(_member(archive, DOCUMENT))
    version = from_json(document["version"], int)
    if version > VERSION:
        raise FlightError(f"{name} has format version {version}: upgrade nbflight to read it")
    limits.check_count(name, len(document["ranks"]), limits.MAX_RANKS, "ranks")
    parts = {
        part: from_json(document[part], hint)
        for part, hint in _PARTS.items()
        if part in document or part in _REQUIRED_PARTS
    }
    row_counts = from_json(document["rows"], dict[str, int])
    for table, dtype in _TABLES.items():
        rows = row_counts.get(table, 0)
        limits.check_count(name, rows, limits.MAX_OPERATIONS, "operations")
        parts[table] = _read_table(archive, table, dtype, rows)
    recording = Recording(**parts)
    return version_1.migrate(recording) if version < 2 else recording


def _member(archive: zipfile.ZipFile, name: str) -> bytes:
    """Reads a member up to its stated size. Without a size, zipfile would inflate any amount first."""
    member = archive.getinfo(name)
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise ValueError(f"{name} is neither stored nor deflated")
    with archive.open(member) as stream:
        return stream.read(member.file_size + 1)


def _read_table(archive: zipfile.ZipFile, name: str, dtype: np.dtype[np.void], rows: int) -> Table:
    members = set(archive.namelist())
    required = _REQUIRED_COLUMNS[name] if rows else ()
    columns = [column for column in dtype.names or () if f"{name}/{column}" in members or column in required]
    for column in columns:
        if archive.getinfo(f"{name}/{column}").file_size != rows * dtype[column].itemsize:
            raise ValueError(f"{name}/{column} does not have {rows} rows")
    table = np.empty(rows, dtype)
    for column in dtype.names or ():
        member = f"{name}/{column}"
        if column in columns:
            table[column] = np.frombuffer(_member(archive, member), dtype[column])
        else:
            table[column] = _DEFAULTS.get(member, 0)
    return table


def _check(recording: Recording) -> None:
    """Checks that every index is in range, since all other code relies on that."""
    operations = recording.operations
    progress = recording.progress
    world = recording.world_size
    if [rank.rank for rank in recording.ranks] != list(range(world)):
        raise ValueError("its ranks are not numbered from 0")
    references: dict[str, tuple[Table | list[int], int, int]] = {
        "an operation's rank": (operations["rank"], 0, world),
        "an operation's group": (operations["group"], 0, len(recording.groups)),
        "an operation's signature": (operations["signature"], 0, len(recording.signatures)),
        "an operation's stack": (operations["stack"], NONE, len(recording.stacks)),
        "an operation's state": (operations["state"], 0, len(OpState)),
        "an operation's sequence number": (operations["seq"], 0, 2**62),
        "a counter's rank": (progress["rank"], 0, world),
        "a counter's group": (progress["group"], 0, len(recording.groups)),
        "a counter": (progress["issued"], NONE, 2**62),
        "a group's member": ([rank for group in recording.groups for rank in group.ranks], 0, world),
        "a replica's rank": (_ranks_in_values(recording), 0, world),
        "a change's rank": ([change.rank for change in recording.changes], 0, world),
        "a mark's rank": ([mark.rank for mark in recording.marks], NONE, world),
    }
    for what, (values, low, high) in references.items():
        if len(values) and not (low <= np.min(values) and np.max(values) < high):
            raise ValueError(f"{what} is out of range")
    ranks = operations["rank"]
    ids = operations["id"]
    if np.any((ranks[1:] < ranks[:-1]) | ((ranks[1:] == ranks[:-1]) & (ids[1:] <= ids[:-1]))):
        raise ValueError("its operations are out of order")


def _ranks_in_values(recording: Recording) -> list[int]:
    held = [rank.values for rank in recording.ranks if rank.values]
    groups = {it.ranks for each in held for it in each.feeds} | {
        it.ranks for each in held for it in each.models
    }
    groups |= {it.ranks for each in held for it in each.loops}
    return [rank for ranks in groups for rank in ranks]
