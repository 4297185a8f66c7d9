"""Putting calls, blocks and ranks into the words and fields of a finding."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence

from nbflight.diagnosis.analysis.matching import Call, MatchedOperation, Matching
from nbflight.diagnosis.analysis.purpose import Purpose, purpose
from nbflight.diagnosis.analysis.wait_graph import Block, WaitGraph
from nbflight.diagnosis.findings import Finding, Location
from nbflight.protocol.states import OpState
from nbflight.recording.labels import group_label, operation_label, place, place_with_source
from nbflight.recording.model import NONE, SETUP, Frame, Rank, Stack
from nbflight.recording.user_code import is_user_frame, user_frame
from nbflight.text.phrases import rank_list, ranks_do, sentence

MAX_LINES = 6
_INNER_FRAMES = 3


def purpose_of(meetings: Matching, call: Call) -> Purpose:
    return purpose(meetings.signature(call).op, meetings.stack(call))


def operation(meetings: Matching, call: Call) -> str:
    """``all_reduce #6 (gradient all_reduce in backward) on dp [0, 2]``."""
    signature, phrase = meetings.signature(call), purpose_of(meetings, call).phrase
    label = signature.op if signature.op == "init_process_group" else operation_label(signature, call.seq)
    return label + (f" ({phrase})" if phrase else "") + on_group(meetings, call.group)


def on_group(meetings: Matching, index: int) -> str:
    group = meetings.recording.groups[index]
    if group.backend == SETUP or group.description == "default_pg":
        return ""
    return f" on {group_label(group._replace(ranks=meetings.members(index)))}"


def by_place(stacks: Iterable[tuple[int, Stack]]) -> list[tuple[Frame, list[int]]]:
    """Ranks by their innermost user frame, with the most crowded place first."""
    ranks = defaultdict(list)
    frames: dict[int, Frame | None] = {}
    for rank, stack in stacks:
        if id(stack) not in frames:
            frames[id(stack)] = user_frame(stack)
        if frame := frames[id(stack)]:
            ranks[frame].append(rank)
    return sorted(ranks.items(), key=lambda item: -len(item[1]))


def places_of(meetings: Matching, calls: Iterable[Call]) -> list[tuple[Frame, list[int]]]:
    return by_place((call.rank, meetings.stack(call)) for call in calls)


def at(meetings: Matching, calls: Iterable[Call]) -> str:
    """`` at train.py:41``, or nothing when no stack says."""
    names = list(dict.fromkeys(place(frame) for frame, _ in places_of(meetings, calls)))
    return f" at {' and '.join(names[:2])}{' and elsewhere' * (len(names) > 2)}" if names else ""


def callers(meetings: Matching, calls: Iterable[Call]) -> list[str]:
    """A collective is often in a small function, and the mistake in the line that called that."""
    by_stack: dict[int, list[Call]] = defaultdict(list)
    by_path: dict[Stack, list[int]] = defaultdict(list)
    for call in calls:
        by_stack[call.stack].append(call)
    for alike in by_stack.values():
        own = tuple(filter(is_user_frame, meetings.stack(alike[0])))[:2]
        if len(own) == 2:
            by_path[own] += [call.rank for call in alike]
    return [
        sentence(f"{rank_list(ranks)} came to {place(inner)} from {place_with_source(outer)}")
        for (inner, outer), ranks in list(by_path.items())[:MAX_LINES]
    ]


def locations(places: Iterable[tuple[Frame, list[int]]]) -> list[Location]:
    return [Location(sorted(set(ranks)), *frame) for frame, ranks in places]


def for_whom(block: Block, ranks: Sequence[int]) -> str:
    """`` for rank 2``, unless the operation's own name says it."""
    return f" for {rank_list(ranks)}" if ranks and block.meeting.channel.sender == NONE else ""


def wait_verb(calls: Sequence[Call]) -> str:
    """``ranks 0, 1 wait``."""
    ranks = [call.rank for call in calls]
    if all(call.state == OpState.FAILED for call in calls):
        return f"{rank_list(ranks)} failed while waiting"
    return ranks_do(ranks, "waits", "wait")


def whereabouts(ranks: Sequence[Rank]) -> list[str]:
    """Where the ranks are now, with the user's frames that led there."""
    lines = []
    for frame, together in by_place((rank.rank, rank.stack) for rank in ranks)[:MAX_LINES]:
        first = next(rank for rank in ranks if rank.rank == together[0])
        verb = f"{rank_list(together)} stopped" if first.ended else ranks_do(together, "is", "are")
        lines.append(sentence(f"{verb} at {place_with_source(frame)}"))
        lines += stack_line(first.stack)
    return lines


def stack_line(stack: Stack, title: str = "Stack") -> list[str]:
    """The innermost frames and the user's own, without what lies between and around them."""
    own = [depth for depth, frame in enumerate(stack) if is_user_frame(frame)][:MAX_LINES]
    depths = sorted({*own, *range(min(_INNER_FRAMES, own[0]) if own else min(MAX_LINES, len(stack)))})
    shown = [
        "... < " * (depth > 0 and depth - 1 not in depths)
        + stack[depth].function
        + f" ({place(stack[depth])})" * (stack[depth].line > 0)
        for depth in depths
    ]
    return [f"{title}: {' < '.join(shown)}"] if len(shown) > 1 else []


def other_waits(graph: WaitGraph, finding: Finding, told: Sequence[Block]) -> list[str]:
    """A sentence for each further block in which the finding's waiting ranks are held up."""
    named = [*finding.culprits, *(rank for block in told for rank in block.ranks)]
    untold = set(finding.waiting).difference(named)
    lines: list[str] = []
    for block in graph.blocks_behind(named):
        calls = [call for call in block.calls if call.rank in untold]
        if calls and len(lines) < MAX_LINES:
            untold.difference_update(block.ranks)
            whom = for_whom(block, block.needs or block.unseen)
            where = f"{operation(graph.meetings, calls[0])}{at(graph.meetings, calls)}"
            lines.append(sentence(f"{wait_verb(calls)}{whom} in {where}"))
    return lines + (
        [sentence(f"{ranks_do(untold, 'waits', 'wait')} further down the chain")] if untold else []
    )


def finding_about(
    meetings: Matching,
    meeting: MatchedOperation,
    calls: Sequence[Call],
    kind: str,
    culprits: Iterable[int],
    summary: str,
) -> Finding:
    """A suspicion about one meeting, for a rule to fill in further."""
    return Finding(
        kind=kind,
        proven=False,
        culprits=sorted(culprits),
        waiting=[],
        group=meeting.group.name,
        op=meetings.signature(calls[0]).op,
        seq=meeting.seq or None,
        summary=sentence(summary),
        locations=locations(places_of(meetings, calls)),
        evidence=[(call.rank, call.id) for call in calls],
        since_ns=min(call.issued_ns for call in calls),
    )
