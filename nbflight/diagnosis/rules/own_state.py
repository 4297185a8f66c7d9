"""The rules for ``dead``, ``raised``, ``stopped`` and ``gil``: a rank's own state is the cause."""

from __future__ import annotations

from collections import defaultdict

from nbflight.diagnosis.analysis.conditions import SKEW_NS
from nbflight.diagnosis.analysis.wait_graph import Block, WaitGraph
from nbflight.diagnosis.findings import Finding, Kind
from nbflight.diagnosis.rule import Candidate, Context
from nbflight.diagnosis.rules.missing import first_left_out
from nbflight.diagnosis.rules.phrases import (
    at,
    by_place,
    locations,
    operation,
    other_waits,
    places_of,
    stack_line,
    wait_verb,
)
from nbflight.protocol.states import OpState, RankState
from nbflight.recording.labels import place, place_with_source
from nbflight.recording.model import Rank
from nbflight.recording.user_code import user_frame
from nbflight.text.phrases import duration, rank_list, ranks_do, sentence, shorten

_MAX_LOCALS = 12
_UNEXPLAINED_NS = 1_000_000_000  # How long a failure may wait for its cause to show.
_KINDS: dict[RankState, Kind] = {
    RankState.DEAD: "dead",
    RankState.RAISED: "raised",
    RankState.STOPPED: "stopped",
    RankState.GIL: "gil",
}
_ADVICE = {
    RankState.DEAD: "Read that rank's own output. SIGKILL is usually the out-of-memory killer (see dmesg), "
    "and SIGSEGV or SIGABRT a crash in native code.",
    RankState.RAISED: "Fix this exception. Errors and waits on the other ranks only follow from it.",
    RankState.STOPPED: "Resume it with `kill -CONT {pid}` on {host}, or detach the debugger that holds it.",
    RankState.GIL: "A call into C has kept the GIL, so no Python thread of that rank can run. Make the call "
    "shorter, or move it to another process.",
}


def find_own_states(context: Context) -> list[Candidate]:
    graph = context.graph
    excused = context.explained
    conditions = graph.conditions
    ranks = graph.recording.ranks
    causes = [ranks[rank] for rank in conditions.dead]
    causes += [ranks[rank] for rank in conditions.raised if ranks[rank].ended or _is_awaited(graph, rank)]
    causes += [ranks[rank] for rank in conditions.frozen if _holds_others_up(graph, ranks[rank])]
    return _candidates(graph, [rank for rank in causes if rank.rank not in excused])


def find_unexplained_failure(context: Context) -> list[Candidate]:
    """Reports the first rank that failed, if every failure looks like a consequence and nothing is found."""
    conditions = context.graph.conditions
    ranks = context.graph.recording.ranks
    if context.earlier or conditions.unseen:
        return []
    failed = [ranks[rank] for rank in conditions.in_state[RankState.DEAD]]
    failed += [
        ranks[rank]
        for rank in conditions.victims
        if ranks[rank].ended and conditions.raised_own_error(ranks[rank])
    ]
    if not failed:
        return []
    first = min(failed, key=lambda rank: (rank.since_ns, rank.rank))
    is_due = len(conditions.gone) == len(ranks) or conditions.now - first.since_ns >= _UNEXPLAINED_NS
    return _candidates(context.graph, [first]) if is_due else []


def _is_awaited(graph: WaitGraph, rank: int) -> bool:
    """True if others really wait for ``rank``, and are not just on their way to the same exception."""
    return any(
        block.is_suspect
        or (
            block.blocking_calls
            and graph.conditions.has_finished(rank, block.blocking_calls[0])
            and (block.age_ns >= SKEW_NS or block.blocking_calls[0].state == OpState.FAILED)
        )
        for block in graph.needing.get(rank, ())
    )


def _holds_others_up(graph: WaitGraph, rank: Rank) -> bool:
    # Some calls keep the GIL while they wait for the GPU, and so for a peer.
    waits = (block for block in graph.blocks if block.absent and rank.rank in block.match.calls)
    if (
        rank.state == RankState.GIL
        and rank.rank in graph.blocked
        and any(rank.rank in block.ranks for block in waits)
    ):
        return False
    return any(block.is_suspect for block in graph.needing.get(rank.rank, ()))


def _candidates(graph: WaitGraph, causes: list[Rank]) -> list[Candidate]:
    return [Candidate(finding, explains=finding.culprits) for finding in findings_on(graph, causes)]


def findings_on(graph: WaitGraph, causes: list[Rank]) -> list[Finding]:
    """Ranks that are in the same state for the same reason share a finding."""
    alike = defaultdict(list)
    for rank in sorted(causes, key=lambda rank: rank.rank):
        frame = None if rank.state in (RankState.DEAD, RankState.STOPPED) else user_frame(rank.stack)
        reason = rank.error_type if rank.state == RankState.RAISED else rank.detail
        alike[rank.state, reason, frame].append(rank)
    return [_finding(graph, ranks) for ranks in alike.values()]


def _finding(graph: WaitGraph, ranks: list[Rank]) -> Finding:
    matching = graph.matching
    first = ranks[0]
    culprits = [rank.rank for rank in ranks]
    waiting = graph.waiting_for(culprits)
    summary = _what_happened(graph, ranks)
    block = _first_block(graph, culprits)
    calls = [call for call in block.calls if call.rank not in culprits] if block else []
    if calls:
        where = operation(matching, calls[0]) + at(matching, calls)
        summary += f"; {wait_verb(calls)} for {'it' if len(ranks) == 1 else 'them'} in {where}"
    return Finding(
        kind=_KINDS[first.state],
        proven=first.state in (RankState.DEAD, RankState.RAISED),
        culprits=culprits,
        waiting=waiting,
        group=block.match.group.name if block else None,
        op=matching.signature(calls[0]).op if calls else None,
        seq=(block.match.seq or None) if block else None,
        summary=sentence(summary),
        locations=locations(by_place((rank.rank, rank.stack) for rank in ranks) + places_of(matching, calls)),
        details=_details(first) + other_waits(graph, culprits, waiting, [block] if block else []),
        advice=_ADVICE[first.state].format(pid=first.pid or "PID", host=first.host or "its host"),
        evidence=[(call.rank, call.id) for call in calls],
        since_ns=min(rank.since_ns for rank in ranks),
    )


def _first_block(graph: WaitGraph, culprits: list[int]) -> Block | None:
    own = set(culprits)
    blocks = [block for block in graph.needing.get(culprits[0], ()) if not own.issuperset(block.ranks)]
    return first_left_out(graph.matching, culprits[0], blocks) if blocks else None


def _what_happened(graph: WaitGraph, ranks: list[Rank]) -> str:
    first = ranks[0]
    culprits = [rank.rank for rank in ranks]
    frame = user_frame(first.stack)
    detail = shorten(first.detail.strip(), 200)
    there = f" at {place(frame)}" if frame else ""
    if first.state == RankState.DEAD:
        return f"{rank_list(culprits)} died{f' ({detail})' if detail else ''}"
    if first.state == RankState.RAISED:
        message = detail.removeprefix(first.error_type).removeprefix(": ")
        why = f" ({message})" if message else ""
        return f"{rank_list(culprits)} raised {first.error_type or 'an exception'}{there}{why}"
    lasted = f" for {duration(graph.conditions.now - first.since_ns)}" * (
        not first.ended and first.since_ns > 0
    )
    state = f"held the GIL{lasted}{there}" if first.state == RankState.GIL else f"been suspended{lasted}"
    return f"{ranks_do(culprits, 'has', 'have')} {state}"


def _details(rank: Rank) -> list[str]:
    frame = user_frame(rank.stack)
    lines = []
    if frame:
        verb = {RankState.RAISED: "raised", RankState.GIL: "is"}.get(rank.state, "was last seen")
        lines.append(sentence(f"rank {rank.rank} {verb} at {place_with_source(frame)}"))
    lines += stack_line(rank.stack)
    native = stack_line(rank.native_stack, "Native stack")
    lines += (
        native
        if {frame.file for frame in rank.native_stack[:3]} - {frame.file for frame in rank.stack}
        else []
    )
    if rank.state == RankState.RAISED:
        lines.append(f"Exception: {shorten(rank.detail, 1000)}")
        shown = [f"{name} = {shorten(value, 80)}" for name, value in list(rank.locals.items())[:_MAX_LOCALS]]
        lines += [f"Locals: {'; '.join(shown)}"] if shown else []
    return lines
