"""Picks PyTorch's dumps out of a set of files, and finds which rank wrote each."""

from __future__ import annotations

import re
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import cached_property
from posixpath import basename, dirname

from nbflight.errors import FlightError
from nbflight.formats import limits
from nbflight.formats.pytorch.dump import Dump
from nbflight.formats.pytorch.workers import Answer, Workers
from nbflight.formats.reading import OpenFile
from nbflight.formats.sources import READ_ERRORS

_SPARSEST = 64  # Where no dump states the world's size: ranks for each dump that is there.
_DUMP_KEY = re.compile(rb"entries|pg_config|pg_status|profiling_name|nccl_comm_state|pg_id|frames")
_EXTENSION = re.compile(
    r"( \(\d+\)| - Copy| copy( \d+)?)?(\.(json|pkl|pickle|bin|dump|trace))*$", re.IGNORECASE
)
_DUMP_NAME = re.compile(r"(trace|rank|dump).*\d$|^\d+$", re.IGNORECASE)


@dataclass
class _File:
    name: str
    is_named: bool
    answer: Future[Answer] | Answer

    @cached_property
    def stem(self) -> str:
        return _stem(self.name)

    @cached_property
    def pattern(self) -> str:
        return re.sub(r"\d+", "0", basename(self.name))

    @cached_property
    def first_word(self) -> str:
        return re.split(r"[\W\d_]", self.stem.lstrip("_"))[0]

    @cached_property
    def dump(self) -> Dump:
        return Dump(self.name, self.result()[1])

    def result(self) -> Answer:
        return self.answer.result() if isinstance(self.answer, Future) else self.answer


@dataclass
class DumpSet:
    usable: dict[int, Dump] = field(default_factory=dict)
    damaged: dict[int, str] = field(default_factory=dict)  # A sentence for each.

    @property
    def least_world(self) -> int:
        return max((max(rank + 1, dump.least_world) for rank, dump in self.usable.items()), default=0)


def may_be_dump(file: OpenFile) -> bool:
    """True if the file looks like a dump, or may be a damaged one: it is empty, or named like a dump."""
    has_keys = file.syntax in ("json", "pickle") and _DUMP_KEY.search(file.head.replace(b"\0", b""))
    return bool(
        has_keys or not file.head or file.source.is_named or _DUMP_NAME.search(_stem(file.source.name))
    )


class Finder:
    """Parses the files that may be dumps, and works out which rank wrote each."""

    def __init__(self, workers: Workers) -> None:
        self._workers = workers
        self._files: list[_File] = []

    def add(self, file: OpenFile) -> None:
        try:
            answer = self._parse(file)
        except READ_ERRORS as error:
            answer = "damaged", getattr(error, "strerror", None) or str(error)
        self._files.append(_File(file.source.name, file.source.is_named, answer))

    def _parse(self, file: OpenFile) -> Future[Answer] | Answer:
        if file.syntax == "empty":
            file.read(0)  # Raises the error, if it only seems empty because it cannot be read.
            return "damaged", "the file is empty"
        if file.syntax not in ("json", "pickle"):
            return "damaged", f"it is neither JSON nor a pickle, and begins {repr(file.head[:24])[1:]}"
        if file.source.size <= limits.MAX_DOCUMENT_BYTES:
            data = file.head + file.read(file.source.size or limits.MAX_DOCUMENT_BYTES)
            if len(data) <= limits.MAX_DOCUMENT_BYTES:
                return self._workers.parse(data)
        return "refused", f"is over the limit of {limits.MAX_DOCUMENT_BYTES // limits.MIB} MiB for one dump"

    def _good(self) -> list[_File]:
        """The files that are dumps. An empty list counts only if its file is named like a dump."""
        parsed = [file for file in self._files if file.result()[0] == "dump"]
        patterns = {
            file.pattern for file in parsed if file.result()[1]["is_surely_one"] or file.result()[1]["kinds"]
        }
        return [
            file
            for file in parsed
            if file.pattern in patterns or (not patterns and _DUMP_NAME.search(file.stem))
        ]

    def dumps(self) -> DumpSet:
        good = self._good()
        rank_of = _numbering(good)
        dumps = DumpSet()
        for file in good:
            dump = file.dump
            rank = rank_of(file)
            assert rank is not None
            dumps.usable[rank] = _one_of(rank, dumps.usable[rank], dump) if rank in dumps.usable else dump
        patterns = {file.pattern for file in good}
        words = {file.first_word for file in good}
        world = dumps.least_world
        for file in self._files:
            outcome, why = file.result()
            rank = rank_of(file)
            fills_gap = (
                rank is not None
                and rank not in dumps.usable
                and (not good or (rank < world and file.first_word in words))
            )
            is_meant = file.pattern in patterns or (fills_gap and bool(_DUMP_NAME.search(file.stem)))
            if outcome == "refused" and (
                is_meant or (file.is_named and (not good or rank not in dumps.usable))
            ):
                raise FlightError(f"{file.name} {why}")
            if outcome != "dump" and is_meant and rank is not None and rank not in dumps.usable:
                problem = f"is half-written or damaged ({why})" if why else "is no Flight Recorder dump"
                dumps.damaged[rank] = f"{file.name} {problem}"
        return dumps


def _stem(name: str) -> str:
    return _EXTENSION.sub("", basename(name), count=1)


def _numbering(files: list[_File]) -> Callable[[_File], int | None]:
    """Chooses how to read a rank from a file's name, which may also hold a host's number or a time."""
    readings: list[Callable[[_File], int | None]] = [
        lambda file: _number(r"(\d+)\D*$", file.stem),
        lambda file: _number(r"rank\D?(\d+)", file.stem),
        lambda file: _number(r"(\d+)", file.stem),
        lambda file: None if re.search(r"\d", file.stem) else _number(r"(\d+)$", dirname(file.name)),
        lambda file: _number(r".*rank\D?(\d+)", file.name),
        lambda file: _number(r"(\d+)\D+\d+\D*$", file.stem),
    ]
    possible = [read for read in readings if None not in map(read, files)]
    if not possible:
        name = next((file.name for file in files if readings[0](file) is None), files[0].name)
        raise FlightError(
            f"{name} is a dump, but its name does not end in a rank below {limits.MAX_RANKS:,}: "
            "name it like nccl_trace_rank_3"
        )
    return max(possible, key=lambda read: _score(files, read))


def _score(files: list[_File], read: Callable[[_File], int | None]) -> tuple[bool, bool, int]:
    """Rates a way to read ranks: best if no rank gets two runs, all fit the world, and most differ."""
    firsts: dict[int, Dump] = {}
    clashes = 0
    for file in files:
        first = firsts.setdefault(read(file) or 0, file.dump)
        clashes += first is not file.dump and not first.is_same_run(file.dump)
    world = max((file.dump.world_size or 0 for file in files), default=0) or _SPARSEST * len(files)
    return not clashes, max(firsts, default=0) < world, len(firsts)


def _number(pattern: str, text: str) -> int | None:
    match = re.search(pattern, text, re.IGNORECASE)
    return int(match[1]) if match and int(match[1][:20]) < limits.MAX_RANKS else None


def _one_of(rank: int, one: Dump, other: Dump) -> Dump:
    """A rank may have dumped twice, or in both forms. Then the fuller dump is kept."""
    if not one.is_same_run(other):
        advice = "Give the files of one job, each named by its global rank"
        raise two_jobs(f"{one.name} and {other.name} are both rank {rank}", advice)
    return max(one, other, key=Dump.fullness)


def two_jobs(evidence: str, advice: str = "Give the files of one job") -> FlightError:
    return FlightError(f"these dumps are of two different jobs: {evidence}. {advice}")
