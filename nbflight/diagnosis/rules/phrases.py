"""Putting calls, blocks and ranks into the words and fields of a finding."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence

from nbflight.diagnosis.analysis.matching import Call, MatchedOperation, Matching
from nbflight.diagnosis.analysis.purpose import Purpose, purpose
from nbflight.diagnosis.analysis.wait_graph import Block, WaitGraph
from nbflight.diagnosis.findings import Finding, Kind, Location
from nbflight.protocol.states import OpState, RankState
from nbflight.recording.labels import group_label, operation_label, place, place_with_source
from nbflight.recording.model import NONE, SETUP, Frame, Rank, Stack
from nbflight.recording.user_code import is_user_frame, user_frame
from nbflight.text.phrases import rank_list, ranks_do, sentence

MAX_LINES = 6
_INNER_FRAMES = 3


def purpose_of(matching: Matching, call: Call) -> Purpose:
    return purpose(matching.signature(call).op, matching.stack(call))


def operation(matching: Matching, call: Call) -> str:
    """``all_reduce #6 (gradient all_reduce in backward) on dp [0, 2]``."""
    signature = matching.signature(call)
    phrase = purpose_of(matching, call).phrase
    label = signature.op if signature.op == "init_process_group" else operation_label(signature, call.seq)
    return label + (f" ({phrase})" if phrase else "") + on_group(matching, call.group)


def on_group(matching: Matching, index: int) -> str:
    group = matching.recording.groups[index]
    if group.backend == SETUP or group.description == "default_pg":
        return ""
    return f" on {group_label(group._replace(ranks=matching.members(index)))}"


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


def places_of(matching: Matching, calls: Iterable[Call]) -> list[tuple[Frame, list[int]]]:
    return by_place((call.rank, matching.stack(call)) for call in calls)


def at(matching: Matching, calls: Iterable[Call]) -> str:
    """`` at train.py:41``, or nothing when no stack says."""
    names = list(dict.fromkeys(place(frame) for frame, _ in places_of(matching, calls)))
    return f" at {' and '.join(names[:2])}{' and elsewhere' * (len(names) > 2)}" if names else ""


def callers(matching: Matching, calls: Iterable[Call]) -> list[str]:
    """Sentences that name the caller of the function that holds each call. The mistake is often there."""
    by_stack: dict[int, list[Call]] = defaultdict(list)
    by_path: dict[Stack, list[int]] = defaultdict(list)
    for call in calls:
        by_stack[call.stack].append(call)
    for alike in by_stack.values():
        own = tuple(filter(is_user_frame, matching.stack(alike[0])))[:2]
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
    return f" for {rank_list(ranks)}" if ranks and block.match.channel.sender == NONE else ""


def wait_verb(calls: Sequence[Call]) -> str:
    """``ranks 0, 1 wait``."""
    ranks = [call.rank for call in calls]
    if all(call.state == OpState.FAILED for call in calls):
        return f"{rank_list(ranks)} failed while waiting"
    return ranks_do(ranks, "waits", "wait")


def current_places(ranks: Sequence[Rank]) -> list[str]:
    """Where the ranks are now, with the user's frames that led there."""
    lines = []
    for frame, together in by_place((rank.rank, rank.stack) for rank in ranks)[:MAX_LINES]:
        first = next(rank for rank in ranks if rank.rank == together[0])
        verb = ranks_do(together, "is", "are")
        if first.state is RankState.DEAD:
            verb = ranks_do(together, "was", "were") + " last seen"
        elif first.ended or first.was_interrupted:
            verb = f"{rank_list(together)} stopped"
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


def other_waits(
    graph: WaitGraph, culprits: Iterable[int], waiting: Iterable[int], described: Sequence[Block]
) -> list[str]:
    """A sentence for each block that holds up ``waiting`` ranks, other than those already ``described``."""
    named = [*sorted(culprits), *(rank for block in described for rank in block.ranks)]
    remaining = set(waiting).difference(named)
    lines: list[str] = []
    for block in graph.blocks_needing(named):
        calls = [call for call in block.calls if call.rank in remaining]
        if calls and len(lines) < MAX_LINES:
            remaining.difference_update(block.ranks)
            whom = for_whom(block, block.needs or block.unseen)
            where = f"{operation(graph.matching, calls[0])}{at(graph.matching, calls)}"
            lines.append(sentence(f"{wait_verb(calls)}{whom} in {where}"))
    return lines + (
        [sentence(f"{ranks_do(remaining, 'waits', 'wait')} further down the chain")] if remaining else []
    )


def finding_about(
    matching: Matching,
    match: MatchedOperation,
    calls: Sequence[Call],
    *,
    kind: Kind,
    culprits: Iterable[int],
    waiting: Iterable[int],
    summary: str,
    advice: str,
    details: Iterable[str] = (),
    proven: bool = False,
    since_ns: int | None = None,
    places: Iterable[tuple[Frame, list[int]]] | None = None,
) -> Finding:
    """A finding about one operation. ``since_ns`` and ``places`` default to those of ``calls``."""
    return Finding(
        kind=kind,
        proven=proven,
        culprits=sorted(culprits),
        waiting=sorted(waiting),
        group=match.group.name,
        op=matching.signature(calls[0]).op,
        seq=match.seq or None,
        summary=sentence(summary),
        locations=locations(places_of(matching, calls) if places is None else places),
        details=list(details),
        advice=advice,
        evidence=[(call.rank, call.id) for call in calls],
        since_ns=min(call.issued_ns for call in calls) if since_ns is None else since_ns,
    )
