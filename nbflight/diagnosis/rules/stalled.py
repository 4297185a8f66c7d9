"""The rule for ``stalled``: all issued the operation, and it still does not end."""

from __future__ import annotations

from typing import NamedTuple

from nbflight.diagnosis.analysis.agreement import synchronises
from nbflight.diagnosis.analysis.matching import MatchedOperation
from nbflight.diagnosis.analysis.wait_graph import Block, WaitGraph
from nbflight.diagnosis.findings import Finding
from nbflight.diagnosis.rule import Candidate, Context
from nbflight.diagnosis.rules.phrases import (
    at,
    current_places,
    finding_about,
    operation,
    other_waits,
    wait_verb,
)
from nbflight.protocol.states import OpState
from nbflight.recording.calls import blocking_call
from nbflight.recording.model import NONE, RAW_NCCL, SETUP
from nbflight.text.phrases import duration, rank_list, ranks_do

_CONNECTING_PATIENCE = 12  # In stall times. Healthy ranks often need more than one to connect.
_NOT_BEGUN = (
    "Something earlier on that rank's GPU stream has not ended: an endless or very slow kernel, or a "
    "faulty GPU. Run with CUDA_LAUNCH_BLOCKING=1 to find the kernel, and check nvidia-smi and dmesg."
)
_NOT_ENDED = "Suspect that rank's network link or GPU: check its log, dmesg and, for a GPU, nvidia-smi."
_ALIKE = (
    "The calls agree, so suspect the network, a device, or a kernel that never ends. "
    "NCCL_DEBUG=INFO shows transport errors."
)
_UNCONNECTED = (
    "The ranks are still connecting. Check that they can reach each other: MASTER_ADDR, firewalls, and "
    "NCCL_SOCKET_IFNAME or GLOO_SOCKET_IFNAME. NCCL_DEBUG=INFO shows how far NCCL has come."
)
_RAW = "This call went to NCCL directly. Check that its peers make the call that matches it."
_UNLISTED = "These dumps do not list the group's members: check first whether one of them left no dump."
_UNTIMED = " With TORCH_NCCL_ENABLE_TIMING=1, the next dump shows which rank never started it."
_UNSTORED = " PyTorch's dumps hold no root, reduce op or splits, so those may still differ."


class Stall(NamedTuple):
    block: Block
    culprits: list[int]


def find_stalls(context: Context) -> list[Candidate]:
    """One finding for each stall that has a culprit, and one for all of those that have none."""
    graph = context.graph
    taken = {block for candidate in context.earlier for block in candidate.blocks}
    remaining = [stall for stall in stalls(context) if stall.block not in taken]
    found = [
        Candidate(_finding(graph, [block], culprits), [block]) for block, culprits in remaining if culprits
    ]
    # A batch may be held up by a peer that is itself held up by the other cause.
    has_other_cause = bool(found or context.earlier or context.disagreements)
    blameless = [
        block
        for block, culprits in remaining
        if not culprits and not (has_other_cause and block.calls[0].batch != NONE)
    ]
    return [*found, Candidate(_finding(graph, blameless, []), blameless)] if blameless else found


def stalls(context: Context) -> list[Stall]:
    """The stuck blocks that neither an unseen rank, another rank's failure nor connecting explains."""
    graph = context.graph
    explained = context.explained
    return [
        Stall(block, _culprits(graph, block))
        for block in _stuck_blocks(context)
        if not (
            _needs_unseen(graph, block)
            or _follows_a_failure(block, explained)
            or _may_yet_connect(graph, block)
        )
    ]


def waiting_for_unseen(context: Context) -> list[Block]:
    """The stuck blocks that are best explained by a rank that cannot be seen."""
    return [block for block in _stuck_blocks(context) if _needs_unseen(context.graph, block)]


def _stuck_blocks(context: Context) -> list[Block]:
    """The blocks that are stuck although they need no rank that can be seen."""
    explained = context.explained
    return [
        block
        for block in context.graph.blocks
        if block.is_suspect
        and block.blocking_calls
        and not block.needs
        and not explained.issuperset(block.ranks)
    ]


def _needs_unseen(graph: WaitGraph, block: Block) -> bool:
    return bool(block.unseen) and not (_not_begun(block) or _not_ended(graph, block))


def _follows_a_failure(block: Block, explained: set[int]) -> bool:
    """True if a peer's failure broke the operation, or left it open for ever on a rank that was torn down."""
    is_broken = any(call.state == OpState.FAILED for call in block.calls)
    return (is_broken and not block.timed_out) or not explained.isdisjoint(block.match.members)


def _culprits(graph: WaitGraph, block: Block) -> list[int]:
    culprits = _not_begun(block) or _not_ended(graph, block)
    return [] if any(_may_be_waiting_unseen(graph, rank) for rank in culprits) else culprits


def _finding(graph: WaitGraph, blocks: list[Block], culprits: list[int]) -> Finding:
    """Describes the first of ``blocks``, and counts the others."""
    block = blocks[0]
    summary, advice = _summary_and_advice(graph, block, culprits)
    waiting = [{*each.ranks, *graph.waiting_for(each.ranks)} - set(culprits) for each in blocks]
    details = current_places([graph.recording.ranks[rank] for rank in culprits])
    details += other_waits(graph, culprits, waiting[0], [block])
    if len(blocks) > 1:
        details.append(f"In all, {len(blocks)} operations are stuck like this one.")
    return finding_about(
        graph.matching,
        block.match,
        block.calls,
        kind="stalled",
        culprits=culprits,
        waiting=set().union(*waiting),
        summary=summary,
        details=details,
        advice=advice,
        since_ns=block.since_ns,
    )


def _summary_and_advice(graph: WaitGraph, block: Block, culprits: list[int]) -> tuple[str, str]:
    matching = graph.matching
    match = block.match
    what = operation(matching, block.calls[0]) + at(matching, block.calls)
    is_final = block.timed_out or not graph.evidence.shows_ages
    ago = duration(block.age_ns)
    who = rank_list(culprits)
    others = [call for call in block.calls if call.rank not in culprits]
    if match.group.backend == RAW_NCCL and len(match.members) == 1:
        return f"{rank_list(match.calls)} has been in {what} for {ago}, and its peers are not known", _RAW
    if not culprits:
        outcome = "it never completed" if is_final else f"it has not completed for {ago}"
        is_all = match.group.ranks and len(match.calls) == len(match.members)
        callers = "all ranks" if is_all else rank_list(match.calls)
        agreed = f"{what} has its match" if match.is_p2p else f"{callers} called {what} alike"
        summary = f"{agreed}, but {outcome}; nothing singles out a rank"
        advice = _ALIKE if graph.knows_members(match) else f"{_UNLISTED} {_ALIKE}"
    elif _not_begun(block):
        outcome = "never started it" if is_final else f"has not started it for {ago}"
        summary = f"{who} issued {what}, but its GPU {outcome}"
        advice = _NOT_BEGUN
        summary += f"; {wait_verb(others)} in it" if others else ""
    else:
        verb = f"{who} never finished" if is_final else f"{ranks_do(culprits, 'has', 'have')} not finished"
        summary = f"{verb} {what}{'' if is_final else f' for {ago}'}, though the others have"
        advice = _NOT_ENDED
    if not culprits and not graph.evidence.shows_arguments:
        is_untimed = any(call.state == OpState.SCHEDULED and not call.not_begun for call in block.calls)
        advice += _UNSTORED + _UNTIMED * is_untimed
    return summary, _UNCONNECTED if _is_connecting(graph, match) else advice


def _may_yet_connect(graph: WaitGraph, block: Block) -> bool:
    conditions = graph.conditions
    return (
        _is_connecting(graph, block.match)
        and block.age_ns < _CONNECTING_PATIENCE * conditions.stall_ns
        and not block.timed_out
        and conditions.gone.isdisjoint(block.match.members)
    )


def _is_connecting(graph: WaitGraph, match: MatchedOperation) -> bool:
    """True for a call that makes a group, and for a first operation, for which NCCL must connect."""
    if match.group.traits.connects_at_first_use and match.seq == 1 and graph.evidence.shows_ages:
        states = {call.state for call in match.calls.values()}
        # A timed operation reads as started meanwhile. But the call itself returns only once connected.
        is_in_call = any(blocking_call(graph.recording.ranks[rank].stack) for rank in match.calls)
        return states == {OpState.SCHEDULED} or (states == {OpState.STARTED} and is_in_call)
    return match.group.backend == SETUP


def _not_begun(block: Block) -> list[int]:
    late = [call.rank for call in block.calls if call.not_begun]
    some_began = any(call.state != OpState.SCHEDULED for call in block.match.calls.values())
    return late if some_began or (len(late) == 1 and block.unseen) else []


def _not_ended(graph: WaitGraph, block: Block) -> list[int]:
    """The ranks that are still in the operation, if at least as many others have finished it."""
    match = block.match
    held = set(block.ranks)
    # A batch reads open until all of it has ended.
    if any(call.state == OpState.FAILED or call.batch != NONE for call in match.calls.values()):
        return []
    done = set(match.members) - held - set(block.unseen) - _counted_as_open(graph, match)
    is_conclusive = synchronises(graph.matching.signature(block.calls[0]).op) or (
        len(held) == 1 and not block.unseen
    )
    return block.ranks if is_conclusive and len(done) >= len(held) else []


def _counted_as_open(graph: WaitGraph, match: MatchedOperation) -> set[int]:
    """The ranks whose rings have overwritten the operation, but whose counters show it unfinished."""
    progress = graph.recording.progress
    rows = progress[
        (progress["group"] == match.channel.group) & (progress["receiver"] == match.channel.receiver)
    ]
    behind = rows["rank"][(rows["completed"] != NONE) & (rows["completed"] < match.seq)]
    return set(behind.tolist()).difference(match.calls)


def _may_be_waiting_unseen(graph: WaitGraph, rank: int) -> bool:
    """True if the rank may be waiting in a CUDA graph's replay, or in an operation that its ring lost."""
    states = graph.matching.of_rank(rank)["state"]
    return rank in graph.conditions.captured or bool((states == OpState.LOST).any())
