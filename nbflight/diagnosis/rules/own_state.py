"""The rules for ``dead``, ``raised``, ``stopped`` and ``gil``: a rank's own state is the cause."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection

from nbflight.diagnosis.analysis.conditions import SKEW_NS
from nbflight.diagnosis.analysis.wait_graph import Block, WaitGraph
from nbflight.diagnosis.findings import Finding
from nbflight.diagnosis.rules.missing import first_left_out
from nbflight.diagnosis.rules.phrases import (
    at,
    by_place,
    finding_about,
    locations,
    operation,
    other_waits,
    stack_line,
    wait_verb,
)
from nbflight.protocol.states import OpState, RankState
from nbflight.recording.labels import place, place_with_source
from nbflight.recording.model import Rank
from nbflight.recording.user_code import user_frame
from nbflight.text.phrases import duration, rank_list, ranks_do, sentence, shorten

_MAX_LOCALS = 12
_ADVICE = {
    RankState.DEAD: "Read that rank's own output. SIGKILL is usually the out-of-memory killer (see dmesg), "
    "and SIGSEGV or SIGABRT a crash in native code.",
    RankState.RAISED: "Mend this exception. Errors and waits on the other ranks only follow from it.",
    RankState.STOPPED: "Resume it with `kill -CONT {pid}` on {host}, or detach the debugger that holds it.",
    RankState.GIL: "A call into C has kept the GIL, so no Python thread of that rank can run. Make the call "
    "shorter, or move it to another process.",
}


def find_own_states(graph: WaitGraph, excused: Collection[int]) -> list[Finding]:
    conditions, ranks = graph.conditions, graph.recording.ranks
    causes = [ranks[rank] for rank in conditions.dead]
    causes += [ranks[rank] for rank in conditions.raised if ranks[rank].ended or _is_awaited(graph, rank)]
    causes += [ranks[rank] for rank in conditions.frozen if _holds_others_up(graph, ranks[rank])]
    return report_states(graph, [rank for rank in causes if rank.rank not in excused])


def _is_awaited(graph: WaitGraph, rank: int) -> bool:
    """When all ranks hit the same mistake, one that gets there later may pass through an operation first."""
    return any(
        block.is_ripe
        or (
            block.binding
            and graph.conditions.has_finished(rank, block.binding[0])
            and (block.age_ns >= SKEW_NS or block.binding[0].state == OpState.FAILED)
        )
        for block in graph.needing.get(rank, ())
    )


def _holds_others_up(graph: WaitGraph, rank: Rank) -> bool:
    # Some calls keep the GIL while they wait for the GPU, and so for a peer.
    waits = (block for block in graph.blocks if block.absent and rank.rank in block.meeting.calls)
    if (
        rank.state == RankState.GIL
        and rank.rank in graph.blocked
        and any(rank.rank in block.ranks for block in waits)
    ):
        return False
    return any(block.is_ripe for block in graph.needing.get(rank.rank, ()))


def report_states(graph: WaitGraph, causes: list[Rank]) -> list[Finding]:
    """Ranks that are in the same state for the same reason share a finding."""
    alike = defaultdict(list)
    for rank in sorted(causes, key=lambda rank: rank.rank):
        frame = None if rank.state in (RankState.DEAD, RankState.STOPPED) else user_frame(rank.stack)
        alike[rank.state, rank.detail.partition(":")[0], frame].append(rank)
    return [_finding(graph, ranks) for ranks in alike.values()]


def _finding(graph: WaitGraph, ranks: list[Rank]) -> Finding:
    culprits, first = [rank.rank for rank in ranks], ranks[0]
    kind, summary = first.state.value, _what_happened(graph, ranks)
    block = _first_block(graph, culprits)
    if block:
        calls = [call for call in block.calls if call.rank not in culprits]
        where = operation(graph.meetings, calls[0]) + at(graph.meetings, calls)
        summary += f"; {wait_verb(calls)} for {'it' if len(ranks) == 1 else 'them'} in {where}"
        finding = finding_about(graph.meetings, block.meeting, calls, kind, culprits, summary)
    else:
        finding = Finding(kind, False, culprits, [], None, None, None, sentence(summary))
    finding.proven = first.state in (RankState.DEAD, RankState.RAISED)
    finding.since_ns = min(rank.since_ns for rank in ranks)
    finding.waiting = graph.waiting_for(culprits)
    finding.locations[:0] = locations(by_place((rank.rank, rank.stack) for rank in ranks))
    finding.details = _details(first) + other_waits(graph, finding, [block] if block else [])
    finding.advice = _ADVICE[first.state].format(pid=first.pid or "PID", host=first.host or "its host")
    return finding


def _first_block(graph: WaitGraph, culprits: list[int]) -> Block | None:
    own = set(culprits)
    blocks = [block for block in graph.needing.get(culprits[0], ()) if not own.issuperset(block.ranks)]
    return first_left_out(graph.meetings, culprits[0], blocks) if blocks else None


def _what_happened(graph: WaitGraph, ranks: list[Rank]) -> str:
    first, culprits = ranks[0], [rank.rank for rank in ranks]
    frame, detail = user_frame(first.stack), shorten(first.detail.strip(), 200)
    there = f" at {place(frame)}" if frame else ""
    if first.state == RankState.DEAD:
        return f"{rank_list(culprits)} died{f' ({detail})' if detail else ''}"
    if first.state == RankState.RAISED:
        name, _, message = detail.partition(": ")
        why = f" ({message})" if message else ""
        return f"{rank_list(culprits)} raised {name or 'an exception'}{there}{why}"
    lasted = f" for {duration(graph.conditions.now - first.since_ns)}" * (
        not first.ended and first.since_ns > 0
    )
    state = f"held the GIL{lasted}{there}" if first.state == RankState.GIL else f"been suspended{lasted}"
    return f"{ranks_do(culprits, 'has', 'have')} {state}"


def _details(rank: Rank) -> list[str]:
    frame, lines = user_frame(rank.stack), []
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
