"""Settles whose each fact is, and tells a rank's own failure from one that only follows another's."""

from __future__ import annotations

import re
import signal
from itertools import takewhile

from nbflight.formats.logs.facts import DEFAULT, Count, Error, Facts, RankFacts, Work, add
from nbflight.formats.logs.messages import DESYNC
from nbflight.job.processes import describe_end
from nbflight.masking.message import mask_message
from nbflight.protocol.states import RankState
from nbflight.recording.backends import PEER_GONE
from nbflight.recording.calls import blocking_call
from nbflight.recording.labels import place
from nbflight.recording.model import NONE, Rank
from nbflight.recording.user_code import user_frame
from nbflight.text.phrases import rank_list, shorten

_WAITED = re.compile(
    r"Timed out waiting \d+ms|collective operation timeout|timed out in blocking wait|Socket Timeout"
    r"|wait timeout|communicator was aborted|monitoredBarrier|mismatch between collectives|clients joined"
    r"|ncclUniqueId|Timed out initializing process group|ncclSystemError|DistStoreError",
    re.IGNORECASE,
)
_TORN_DOWN = ("KeyboardInterrupt", "SignalException", "SystemExit")
_CRASHES = (signal.SIGKILL, signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL)
_GUESSED = "Some lines have no [rankN] prefix, so their [Rank n] is taken for a rank of the world."


def settle(facts: Facts) -> None:
    """Gives the lines without a prefix to ranks, as far as that is safe."""
    everyone = [*facts.ranks.values(), *facts.unprefixed.values()]
    for own in everyone:
        own.works = _paired(own.works)
    numbers = {work.group_rank in (rank, NONE) for rank, own in facts.ranks.items() for work in own.works}
    groups = {
        it.group for own in everyone for it in own.works if it.group and it.group.description != "default_pg"
    }
    # In a log with prefixes, a timeout without one only repeats another line.
    has_prefixes = any(
        work.timeout_s and work.op != "monitored_barrier"
        for own in facts.ranks.values()
        for work in own.works
    )
    if False not in numbers and not groups:
        for rank, own in facts.unprefixed.items():
            works = [work for work in own.works if not (has_prefixes and work.timeout_s)]
            facts.of(rank).works = _paired([*facts.of(rank).works, *works])
            add(facts.of(rank).counts, *own.counts)
            add(facts.notes, *[_GUESSED] * any(work.timeout_s for work in works))
        _renumber_desync(facts)
    elif facts.unprefixed and not has_prefixes:
        members = rank_list(rank for rank, own in facts.unprefixed.items() if own.works)
        add(
            facts.notes, f"Within their groups, {members} failed in a collective. The log has no world ranks."
        )
    _place_errors(facts)


def _paired(works: list[Work]) -> list[Work]:
    """Joins the lines about each operation: one has its name and sizes, and the next its group."""
    found: list[Work] = []
    for seq, member in dict.fromkeys((work.seq, work.group_rank) for work in works):
        alike = [work for work in works if (work.seq, work.group_rank) == (seq, member)]
        # A line that was cut off says less.
        most = max((bool(work.op), bool(work.timeout_s), bool(work.shapes)) for work in alike)
        named = [it for it in alike if (bool(it.op), bool(it.timeout_s), bool(it.shapes)) == most]
        groups = dict.fromkeys(work.group for work in alike if work.group)
        for number, group in enumerate(groups or [None]):
            own = next((work for work in named if work.group == group), named[min(number, len(named) - 1)])
            found.append(own._replace(group=group))
    return [work for work in found if work.seq or work.op] or found[:1]


def _renumber_desync(facts: Facts) -> None:
    """The desync report counts in its own way, so its numbers give way to those of the timeouts."""
    works = [work for own in facts.ranks.values() for work in own.works]
    joined = min((work.seq for work in works if work.group == DESYNC), default=0)
    timeout = min(
        (work for work in works if work.timeout_s and work.seq), key=lambda it: it.seq, default=None
    )
    for rank, own in facts.ranks.items() if timeout else ():
        assert timeout
        others = [work for work in own.works if work.group != DESYNC and work.seq]
        if len(others) < len(own.works):
            own.works = others or [timeout._replace(op="", shapes=None, group_rank=rank)]
        if any(count.group == DESYNC and count.issued < (joined or count.issued + 1) for count in own.counts):
            own.counts.append(Count(timeout.group or DEFAULT, timeout.seq - 1, timeout.seq - 1))
        own.counts = [count for count in own.counts if count.group != DESYNC]


def _place_errors(facts: Facts) -> None:
    """A traceback without a prefix may have been caught. It counts if it explains how a rank ended."""
    own_errors = [error for error in facts.nameless_errors if not follows_another(error)]
    for error in facts.nameless_errors:
        if error.printed_by != NONE and follows_another(error):
            add(facts.of(error.printed_by).errors, error)
    failed = [
        rank
        for rank, own in facts.ranks.items()
        if not (own.errors or own.works)
        and any(row.is_root_cause and row.returncode > 0 for row in own.exits)
    ]
    # Other ranks' errors may stand in the same file, and torchrun's first failure may be one of theirs.
    is_sole = len(failed) == len(facts.nameless_errors) == 1
    for error in own_errors:
        is_last = error is [it for it in facts.nameless_errors if it.printed_by == error.printed_by][-1]
        if error.printed_by != NONE and is_last and not facts.of(error.printed_by).counts:
            add(facts.of(error.printed_by).errors, error)
        elif is_sole:
            add(facts.of(failed[0]).errors, error)
    placed = {error.stack for own in facts.ranks.values() for error in own.errors}
    for error in [it for it in [*own_errors, *facts.nameless_errors] if it.stack not in placed][:3]:
        there = f" at {place(frame)}" if (frame := user_frame(error.stack)) else ""
        role = (
            "It only follows from another rank's fault" if follows_another(error) else "It may be the cause"
        )
        add(facts.notes, f"A traceback names no rank: {shorten(_detail(error), 200)}{there}. {role}.")


def follows_another(error: Error) -> bool:
    text = f"{error.error_type}: {error.message}"
    return bool(PEER_GONE.search(text) or _WAITED.search(text)) or error.error_type in _TORN_DOWN


def _detail(error: Error) -> str:
    known = {word.lower() for frame in error.stack for word in re.findall(r"[^\W_]+", frame.source)}
    return ": ".join(filter(None, [error.error_type, mask_message(error.message, known)]))


def waits_of(own: RankFacts) -> list[Work]:
    """The operations in which the rank waited. An exception may be all that tells of one."""
    failed = [it for it in own.errors[:1] if follows_another(it) and it.error_type not in _TORN_DOWN]
    named = [Work(blocking_call(error.stack)) for error in failed]
    return [work for work in own.works if work.seq or work.op] or named or own.works


def describe(rank: int, own: RankFacts) -> Rank:
    """Only a rank that failed by itself is `raised` or `dead` without an operation."""
    described = Rank(rank, recorded=bool(waits_of(own) or own.counts))
    row = next(iter(own.exits), None)
    if row:
        described.pid = row.pid
        described.returncode = row.returncode
        described.ended = True
        described.detail = describe_end(row.returncode)
    errors = list(takewhile(lambda error: error.error_type not in _TORN_DOWN, own.errors))
    if errors:
        described.state = RankState.RAISED
        described.recorded = True
        described.ended = True
        described.error_type = errors[-1].error_type
        described.detail = _detail(errors[-1])
        described.stack = errors[-1].stack
    elif own.lost or (row and row.is_root_cause and -row.returncode in _CRASHES and not own.works):
        described.state = RankState.DEAD
        described.recorded = True
        described.detail = described.detail or own.lost[0]
    elif own.errors:
        described.stack = own.errors[0].stack
    return described


def root_cause_notes(facts: Facts) -> list[str]:
    roots = {rank: own for rank, own in facts.ranks.items() if any(row.is_root_cause for row in own.exits)}
    if victims := [rank for rank, own in roots.items() if waits_of(own)]:
        return [
            f'torchrun\'s "Root Cause" ({rank_list(victims)}) is only the first process to end. '
            "It is a victim: it was waiting for another rank."
        ]
    return [] if any(own.errors for own in roots.values()) else facts.first_failures[:3]
