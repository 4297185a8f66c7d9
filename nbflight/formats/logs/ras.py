"""Reads what ``ncclras`` prints, as text or as JSON."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass, field

from nbflight.errors import FlightError
from nbflight.formats import limits
from nbflight.formats.logs.facts import Count, Facts, GroupName, Work, add
from nbflight.recording.model import NONE

Process = tuple[str, int]  # Its host and its id.
_OPS = {"AllReduce": "all_reduce", "AllGather": "all_gather", "ReduceScatter": "reduce_scatter"}
_LOST = "NCCL cannot reach its process"
_MAX_COMMUNICATORS = 4096
_SUMMARY = re.compile(r"\s*\d+\s+(?:\d+|[\d-]+\s+[\d-]+)?\s*(?P<processes>\d{1,7})\s+(?P<gpus>\d{1,7})\s*$")
_TABLE_ROW = re.compile(r"\s*(?P<group>\d+)\s+\d+\s+\d+\s+[\d-]+\s+(?P<size>\d{1,7})\s+\d+\s+[A-Z]{3,}")
_HEADING = re.compile(r"#(?P<group>\d+)-\d+ \((?P<hash>\w{1,32})\) [A-Z]{4,}")
_KIND = re.compile(r"ranks have different (\w+) operation counts")
_SHARE = re.compile(
    r"(?:(?P<many>\d{1,7}) ranks have|Rank (?P<one>\d{1,7}) has) "
    r"(?:launched up to operation (?P<count>\d{1,14})|not launched any)"
)
_MEMBER = re.compile(r"Rank (?P<rank>\d{1,7})\b.* process (?P<pid>\d{1,10}) on node (?P<host>\S+)")
_MISSING = re.compile(r"Missing communicator data from|The missing ranks?: ?(?P<ranks>[\d, ]*)")


@dataclass
class _Communicator:
    name: str
    size: int
    counts: dict[int, dict[str, int]] = field(default_factory=dict)  # By rank, and by kind of operation.
    others: dict[str, list[tuple[int, int]]] = field(default_factory=dict)  # How many have which count.
    processes: dict[int, Process] = field(default_factory=dict)
    missing: set[int] = field(default_factory=set)


def read_json(name: str, text: str) -> Facts:
    # NCCL 2.28 leaves out a comma after the fields of a missing rank.
    text = re.sub(r'(?<=[\d"])(\s*\n\s*"status")', r",\1", text)
    try:
        communicators = [_from_json(each) for each in json.loads(text)["communicators"]]
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError, OverflowError) as error:
        raise FlightError(f"{name} is not ncclras's JSON, or is damaged: {error!r:.200}") from None
    facts = Facts()
    _add_facts(facts, communicators, 0)
    if not facts:
        facts.notes.append("ncclras shows no rank that is behind another.")
    return facts


def _from_json(fields: dict[str, object]) -> _Communicator:
    found = _Communicator(str(fields["hash"]).removeprefix("0x")[:32], int(str(fields["size"])))
    for key in ("ranks", "missing_ranks"):
        members = fields.get(key, [])
        for member in members if isinstance(members, list) else ():
            rank = int(member["rank"])
            found.processes[rank] = str(member["host"]), int(member["pid"])
            if key == "ranks":
                found.counts[rank] = {str(op): int(n) for op, n in member["collective_counts"].items()}
            elif any(member["status"].values()):
                found.missing.add(rank)
    return found


class TextReader:
    def __init__(self) -> None:
        self._world_size = 0
        self._is_in_summary = False
        self._sizes: dict[str, int] = {}
        self._communicators: dict[str, _Communicator] = {}
        self._current: _Communicator | None = None
        self._kind = ""
        self._count: int | None = None  # Of the ranks that are being listed. None for missing ones.

    def read(self, line: str) -> None:
        if self._is_in_summary and (summary := _SUMMARY.match(line)):
            self._world_size = int(summary["gpus"])
        self._is_in_summary = "(total)" in line
        if len(self._sizes) + len(self._communicators) > _MAX_COMMUNICATORS:
            return
        if row := _TABLE_ROW.match(line):
            self._sizes[row["group"]] = int(row["size"])
        elif heading := _HEADING.search(line):
            new = _Communicator(heading["hash"], self._sizes.get(heading["group"], 0))
            self._current = self._communicators.setdefault(new.name, new)
            self._kind = ""
        elif self._current and line.strip():
            self._read_detail(self._current, line)

    def _read_detail(self, current: _Communicator, line: str) -> None:
        if kind := _KIND.search(line):
            self._kind = kind[1]
            current.others[self._kind] = []
        elif missing := _MISSING.search(line):
            self._kind = "missing"
            self._count = None
            current.missing.update(map(int, re.findall(r"\d{1,7}", missing["ranks"] or "")))
        elif self._kind in current.others and (share := _SHARE.search(line)):
            self._count = int(share["count"] or 0)
            add(current.others[self._kind], (int(share["many"] or 1), self._count))
        if self._kind and (member := _MEMBER.search(line)) and int(member["rank"]) < limits.MAX_RANKS:
            rank = int(member["rank"])
            current.processes[rank] = member["host"], int(member["pid"])
            if self._count is None:
                current.missing.add(rank)
            else:
                current.counts.setdefault(rank, {})[self._kind] = self._count

    def finish(self, facts: Facts) -> None:
        for communicator in self._communicators.values():
            _fill_in(communicator)
        _add_facts(facts, list(self._communicators.values()), self._world_size)


def _fill_in(communicator: _Communicator) -> None:
    """The text lists only small sets of ranks. If one set is not listed, it is all the others."""
    for kind, shares in communicator.others.items():
        communicator.size = communicator.size or sum(many for many, _ in shares)
        limits.check_count("this log's job", communicator.size, limits.MAX_RANKS, "ranks")
        listed = {counts[kind] for counts in communicator.counts.values() if kind in counts}
        unlisted = [count for _, count in shares if count not in listed]
        for rank in range(communicator.size) if len(unlisted) == 1 else ():
            if rank not in communicator.missing:
                communicator.counts.setdefault(rank, {}).setdefault(kind, unlisted[0])


def _add_facts(facts: Facts, communicators: list[_Communicator], world_size: int) -> None:
    """Ranks count within their communicator. The largest is taken for the world."""
    world_size = max([world_size, *(each.size for each in communicators)])
    limits.check_count("this log's job", world_size, limits.MAX_RANKS, "ranks")
    facts.world_size = max(facts.world_size, world_size)
    rank_of = {
        process: rank
        for each in communicators
        if each.size == world_size
        for rank, process in each.processes.items()
    }
    for each in communicators:
        is_world = each.size in (world_size, 0)
        ranks = {
            rank: rank if is_world else rank_of.get(each.processes.get(rank, ("", 0)), NONE)
            for rank in (*each.counts, *each.missing)
        }
        if min(ranks.values(), default=0) < 0:
            _describe_subgroup(facts, each)
            continue
        for rank in each.missing:
            add(facts.of(ranks[rank]).lost, _LOST)
        _add_counts(facts, each, ranks)


def _describe_subgroup(facts: Facts, communicator: _Communicator) -> None:
    totals = {rank: sum(counts.values()) for rank, counts in communicator.counts.items()}
    most = max(totals.values(), default=0)
    for rank, (host, pid) in communicator.processes.items():
        if totals.get(rank, NONE) < most:
            who = f"Process {pid} on {host[:64]}"
            add(facts.notes, f"{who} is behind in communicator {communicator.name}, where it is rank {rank}.")


def _add_counts(facts: Facts, communicator: _Communicator, ranks: dict[int, int]) -> None:
    """A rank that has launched more of a kind than another is taken to wait in the first of those."""
    counts = communicator.counts
    kinds = {kind for own in counts.values() for kind in own}
    least = {kind: min(own.get(kind, 0) for own in counts.values()) for kind in sorted(kinds)}
    ahead = {rank: [kind for kind in least if own.get(kind, 0) > least[kind]] for rank, own in counts.items()}
    group = GroupName(communicator.name)
    common = min(max(sum(least.values()), 0), 2**48)
    for rank, extra in ahead.items() if any(ahead.values()) else ():
        if extra:
            op = _OPS.get(extra[0], extra[0].lower()[:40]) if len(extra) == 1 else ""
            add(facts.of(ranks[rank]).works, Work(op.replace("collective", ""), common + 1, group=group))
        else:
            add(facts.of(ranks[rank]).counts, Count(group, common, NONE))
        add(
            facts.notes,
            "Counts also differ in a job that is running. Check that a second ncclras shows the same.",
        )
