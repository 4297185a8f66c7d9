"""Reads the one-line messages of PyTorch's C++ code and of torchrun.

They are matched with all white space removed, so it does not matter where a line was wrapped. Every number
must be followed by its own punctuation, so that none is read from a line that was cut off.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator

from nbflight.formats.logs.facts import DEFAULT, Count, Exit, Facts, GroupName, RankFacts, Work, add
from nbflight.job.processes import describe_end
from nbflight.recording.model import NONE, Shape

OVERLAP = 2000  # No message is longer, up to the last part that is read.
_N = r"-?\d{1,20}"
_RANK = r"\d{1,7}"
_RANKS = r"\d{1,7}(?:,\d{1,7}){0,9999}"
_NAME = r"PG(?:ID)?(?P<id>\d+)(?:PGGUID(?P<guid>\w{1,64}?))?(?:\((?P<description>[\w:.-]{1,80})\))?"
_GROUP = rf"\[{_NAME}Rank(?P<member>{_RANK})\]"
_PREFIX = re.compile(rf"\[rank({_RANK})\]:(?:\[[EWFI][^\]]{{0,90}}\]|[\w.]{{1,60}}:)?$")
_REPEAT = re.compile(rf"{_GROUP}[A-Za-z]{{0,60}}exception:$")
_DESYNC_HEAD = re.compile(rf"\[({_RANK})\]Timeoutatcollective:(\w{{1,40}}),(?!.*joinedbut)")
_LOOK_BACK = 260
# Their numbers are not those of SeqNum.
DESYNC, FINGERPRINTS = GroupName("desync", "default_pg"), GroupName("fingerprints", "default_pg")
_BARRIER = GroupName("monitored_barrier", "default_pg")
_OPS = {
    "ALLREDUCE": "all_reduce",
    "ALLREDUCE_COALESCED": "all_reduce_coalesced",
    "ALLGATHER": "all_gather",
    "_ALLGATHER_BASE": "all_gather_into_tensor",
    "ALLGATHER_COALESCED": "all_gather_coalesced",
    "ALLGATHER_INTO_TENSOR_COALESCED": "all_gather_into_tensor_coalesced",
    "_REDUCE_SCATTER_BASE": "reduce_scatter_tensor",
    "ALLTOALL": "all_to_all",
    "ALLTOALL_BASE": "all_to_all_single",
    "RECVANYSOURCE": "recv",
    "_ALLREDUCE_SPARSE": "all_reduce",
}
_Match = re.Match[str]
_READERS: list[tuple[re.Pattern[str], Callable[[Facts, _Match], None]]] = []


def read_messages(facts: Facts, squeezed: str, start: int) -> None:
    """What stands before ``start`` has been read, and only shows who is speaking."""
    for pattern, read in _READERS:
        for match in pattern.finditer(squeezed, start):
            read(facts, match)


def _reads(pattern: str) -> Callable[[Callable[[Facts, _Match], None]], None]:
    return lambda read: _READERS.append((re.compile(pattern), read))


def _before(match: _Match, pattern: re.Pattern[str]) -> _Match | None:
    return pattern.search(match.string, max(match.start() - _LOOK_BACK, 0), match.start())


def _speaker(facts: Facts, match: _Match, group: GroupName | None) -> RankFacts:
    """`[rankN]:` counts within the world, and `[Rank n]` within the group."""
    if prefix := _before(match, _PREFIX):
        return facts.of(int(prefix[1]))
    return facts.of(int(match["member"]), is_global=group == DEFAULT)


def _group(match: _Match) -> GroupName:
    name, description = match["guid"] or match["id"], match["description"] or ""
    if name == DEFAULT.name or description == DEFAULT.description:
        return DEFAULT
    return GroupName(name, description, is_local=not match["guid"])


def _op(name: str) -> str:
    return _OPS.get(name, name.lower().strip("_"))


def _numbers(text: str) -> Iterator[int]:
    return map(int, re.findall(r"\d{1,18}", text))


def _count(text: str | None) -> int:
    """-1 stands for none yet. Older releases can print garbage."""
    return max(int(text), 0) if text and int(text) < 2**48 else NONE


@_reads(
    rf"\[(?:{_NAME})?Rank(?P<member>{_RANK})\]"
    r"(?:(?P<timed_out>Watchdogcaughtcollectiveoperationtimeout:)|Collective|Work)"
    r"WorkNCCL\((?:SeqNum=(?P<seq>\d{1,14}),)?OpType=(?P<op>\w{1,40}),"
    r"(?:NumelIn=(?P<input>\d{1,20}),NumelOut=(?P<output>\d{1,20}),)?"
    r"(?:(?:TensorShape=\[[\d,\[\]]*\],)?Timeout\(ms\)=(?P<timeout>\d{1,12})\)(?P<blocking>timedout)?)?"
)
def _work(facts: Facts, match: _Match) -> None:
    repeat = _before(match, _REPEAT)
    group = _group(repeat or match) if repeat or match["id"] else None
    sizes = _count(match["input"]), _count(match["output"])
    shapes = None if NONE in sizes else ((sizes[0],), (sizes[1],))
    timeout_s = int(match["timeout"] or 0) / 1000 * bool(match["timed_out"] or match["blocking"])
    work = Work(_op(match["op"]), int(match["seq"] or 0), shapes, timeout_s, group, int(match["member"]))
    add(_speaker(facts, repeat or match, group).works, work)


@_reads(
    rf"{_GROUP}(?:[A-Za-z()]{{1,50}}detectedbywatchdogatwork(?:sequenceid)?|TimeoutatNCCLwork):"
    r"(?P<seq>\d{1,14})(?:,|PGstatus)"
)
def _failure(facts: Facts, match: _Match) -> None:
    """It follows the line with the operation, and names its group."""
    group = _group(match)
    add(
        _speaker(facts, match, group).works, Work("", int(match["seq"]), None, 0, group, int(match["member"]))
    )


@_reads(
    rf"{_GROUP}Receiveda(?:dumpsignal|global(?:timeout|dumpsignal)|timeoutsignal)(?P<origin>.{{0,250}}?)"
    rf"LastenqueuedNCCLwork:(?P<issued>{_N}),(?:lastcompletedNCCLwork:(?P<completed>{_N})\.)?"
)
def _dump_signal(facts: Facts, match: _Match) -> None:
    """Every rank that lives prints it, with the default group's counters."""
    speaker = _speaker(facts, match, _group(match))
    issued, completed = _count(match["issued"]), _count(match["completed"])
    if issued != NONE and "Receiveda" not in match["origin"]:
        add(speaker.counts, Count(_group(match), issued, completed if completed <= issued else NONE))
    if "thislocalrank" in match["origin"]:
        add(speaker.works, Work(""))
    elif origin := re.search(rf"timeoutfromrank({_RANK})and", match["origin"]):
        add(facts.of(int(origin[1])).works, Work(""))


@_reads(rf"\[(?P<ranks>{_RANKS})\]joinedbutdidn'tfinishcollective#(?P<seq>\d{{1,14}})\(")
def _joined(facts: Facts, match: _Match) -> None:
    for rank in _numbers(match["ranks"]):
        add(facts.of(rank, is_global=False).works, Work("", int(match["seq"]), group=DESYNC, group_rank=rank))


@_reads(
    rf"\[(?P<ranks>{_RANKS})\](?:finishedcollective#(?P<seq>\d{{1,14}}),butdidn'tjoin"
    r"|arethelaggingranksthatcausedthistimeout\.Theyneverjoined)"
)
def _lagging(facts: Facts, match: _Match) -> None:
    seq = int(match["seq"] or 0)
    for rank in _numbers(match["ranks"]):
        add(facts.of(rank, is_global=False).counts, Count(DESYNC, seq, seq))
    if head := _before(match, _DESYNC_HEAD):
        work = Work(_op(head[2]), seq + 1, group=DESYNC, group_rank=int(head[1]))
        add(facts.of(work.group_rank, is_global=False).works, work)


@_reads(
    rf"\[Rank(?P<member>{_RANK})\]:Ranks?(?P<ranks>{_RANKS})failedtopassmonitoredBarrierin(?P<timeout>\d{{1,12}})ms"
)
def _monitored_barrier(facts: Facts, match: _Match) -> None:
    member = int(match["member"])
    work = Work("monitored_barrier", 1, None, int(match["timeout"]) / 1000, _BARRIER, member)
    add(_speaker(facts, match, None).works, work)
    for rank in _numbers(match["ranks"]):
        add(facts.of(rank, is_global=False).counts, Count(_BARRIER, 0, 0))


@_reads(
    rf"Rank(?P<member>{_RANK})isrunningcollective:CollectiveFingerPrint\((?:SequenceNumber=(?P<seq>\d{{1,14}}),?)?"
    r"OpType=(?P<op>\w{1,40})[,)](?:TensorShape=\[(?P<shape>[\d,]{0,200})\])?"
)
def _fingerprint(facts: Facts, match: _Match) -> None:
    """TORCH_DISTRIBUTED_DEBUG=DETAIL counts from 0."""
    shape: Shape = tuple(_numbers(match["shape"] or ""))
    rank = int(match["member"])
    work = Work(
        _op(match["op"]), int(match["seq"] or 0) + 1, (shape, shape) if shape else None, 0, FINGERPRINTS, rank
    )
    add(facts.of(rank, is_global=False).works, work)


@_reads(rf"{_GROUP}ProcessGroupNCCL'swatchdoggotstuck")
def _stuck_watchdog(facts: Facts, _match: _Match) -> None:
    text = "PyTorch's watchdog itself got stuck. That is usually a CUDA call or a thread that keeps the GIL."
    add(facts.notes, text)


@_reads(r"Timedoutafter\d+secondswaitingforclients\.(\d{1,7})/(\d{1,7})clientsjoined")
def _clients(facts: Facts, match: _Match) -> None:
    add(facts.notes, f"Only {match[1]} of {match[2]} ranks reached init_process_group.")


@_reads(
    rf"rank:(?P<rank>{_RANK})\(local_rank:\d+\).{{0,120}}?exitcode:(?P<code>-?\d{{1,3}})\(pid:(?P<pid>\d{{1,10}})\)"
)
def _table_row(facts: Facts, match: _Match) -> None:
    before = match.string[max(match.start() - OVERLAP // 3, 0) : match.start()]
    is_root_cause = "exitcode:" not in before.rpartition("RootCause(first")[2] and "RootCause(first" in before
    add(facts.of(int(match["rank"])).exits, Exit(int(match["code"]), int(match["pid"]), is_root_cause))


@_reads(r"failed\(exitcode:(-?\d{1,3})\)local_rank:(\d{1,4})\(pid:\d+\)")
def _first_failure(facts: Facts, match: _Match) -> None:
    text = (
        f"The first process that torchrun saw end was local rank {match[2]}: {describe_end(int(match[1]))}."
    )
    add(facts.first_failures, text)
