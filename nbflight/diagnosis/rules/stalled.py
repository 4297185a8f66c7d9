"""The rule for ``stalled``: all issued the operation, and it still does not end."""

from __future__ import annotations

from nbflight.diagnosis.analysis.agreement import synchronises
from nbflight.diagnosis.analysis.matching import MatchedOperation
from nbflight.diagnosis.analysis.wait_graph import Block, WaitGraph
from nbflight.diagnosis.findings import Finding
from nbflight.diagnosis.rules.phrases import at, finding_about, operation, other_waits, wait_verb, whereabouts
from nbflight.protocol.states import OpState
from nbflight.recording.model import NONE, SETUP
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
_UNLISTED = "These dumps do not list the group's members: check first whether one of them left no dump."
_UNTIMED = " With TORCH_NCCL_ENABLE_TIMING=1, the next dump shows which rank never started it."
_UNSTORED = " PyTorch's dumps hold no root, reduce op or splits, so those may still differ."


def find_stall(graph: WaitGraph, block: Block) -> Finding | None:
    """For a ripe block that needs no rank that can be seen. None when an unseen rank explains it better."""
    meetings, meeting = graph.meetings, block.meeting
    not_begun, not_ended = _not_begun(block), _not_ended(graph, block)
    if block.unseen and not (not_begun or not_ended):
        return None
    culprits = not_begun or not_ended
    if any(_is_obscure(graph, rank) for rank in culprits):
        culprits = []
    what = operation(meetings, block.calls[0]) + at(meetings, block.calls)
    is_final, ago = graph.conditions.is_timeless or block.timed_out, duration(block.age_ns)
    who, others = rank_list(culprits), [call for call in block.calls if call.rank not in culprits]
    if not culprits:
        outcome = "it never completed" if is_final else f"it has not completed for {ago}"
        is_all = meeting.group.ranks and len(meeting.calls) == len(meeting.members)
        callers = "all ranks" if is_all else rank_list(meeting.calls)
        agreed = f"{what} has its match" if meeting.is_p2p else f"{callers} called {what} alike"
        summary = f"{agreed}, but {outcome}; nothing singles out a rank"
        advice = _ALIKE if meeting.group.ranks else f"{_UNLISTED} {_ALIKE}"
    elif not_begun:
        outcome = "never started it" if is_final else f"has not started it for {ago}"
        summary, advice = f"{who} issued {what}, but its GPU {outcome}", _NOT_BEGUN
        summary += f"; {wait_verb(others)} in it" if others else ""
    else:
        verb = f"{who} never finished" if is_final else f"{ranks_do(culprits, 'has', 'have')} not finished"
        summary, advice = (
            f"{verb} {what}{'' if is_final else f' for {ago}'}, though the others have",
            _NOT_ENDED,
        )
    finding = finding_about(meetings, meeting, block.calls, "stalled", culprits, summary)
    finding.since_ns = block.since_ns
    finding.waiting = sorted({*block.ranks, *graph.waiting_for(block.ranks)} - set(culprits))
    finding.details = whereabouts([graph.recording.ranks[rank] for rank in culprits])
    finding.details += other_waits(graph, finding, [block])
    if not culprits and graph.conditions.is_timeless:
        is_untimed = any(call.state == OpState.SCHEDULED and not call.not_begun for call in block.calls)
        advice += _UNSTORED + _UNTIMED * is_untimed
    finding.advice = _UNCONNECTED if _is_connecting(graph, meeting) else advice
    return finding


def may_yet_connect(graph: WaitGraph, block: Block) -> bool:
    conditions = graph.conditions
    return (
        _is_connecting(graph, block.meeting)
        and block.age_ns < _CONNECTING_PATIENCE * conditions.stall_ns
        and not block.timed_out
        and conditions.gone.isdisjoint(block.meeting.members)
    )


def _is_connecting(graph: WaitGraph, meeting: MatchedOperation) -> bool:
    """It makes a group, or is a group's first operation, before which NCCL makes its communicator."""
    if meeting.group.traits.connects_at_first_use and meeting.seq == 1 and not graph.conditions.is_timeless:
        return all(call.state == OpState.SCHEDULED for call in meeting.calls.values())
    return meeting.group.backend == SETUP


def _not_begun(block: Block) -> list[int]:
    late = [call.rank for call in block.calls if call.not_begun]
    some_began = any(call.state != OpState.SCHEDULED for call in block.meeting.calls.values())
    return late if some_began or (len(late) == 1 and block.unseen) else []


def _not_ended(graph: WaitGraph, block: Block) -> list[int]:
    """Ranks that are still in it, if at least as many have left it and that tells something."""
    meeting, held = block.meeting, set(block.ranks)
    # A batch reads open until all of it has ended.
    if any(call.state == OpState.FAILED or call.batch != NONE for call in meeting.calls.values()):
        return []
    done = set(meeting.members) - held - set(block.unseen) - _counted_as_open(graph, meeting)
    is_telling = synchronises(graph.meetings.signature(block.calls[0]).op) or (
        len(held) == 1 and not block.unseen
    )
    return block.ranks if is_telling and len(done) >= len(held) else []


def _counted_as_open(graph: WaitGraph, meeting: MatchedOperation) -> set[int]:
    """A CPU that runs far ahead overwrites operations that are still open. Only a counter tells."""
    progress = graph.recording.progress
    rows = progress[
        (progress["group"] == meeting.channel.group) & (progress["receiver"] == meeting.channel.receiver)
    ]
    behind = rows["rank"][(rows["completed"] != NONE) & (rows["completed"] < meeting.seq)]
    return set(behind.tolist()).difference(meeting.calls)


def _is_obscure(graph: WaitGraph, rank: int) -> bool:
    """It may only be waiting, behind a graph's replay or an operation that its ring has lost."""
    states = graph.meetings.of_rank(rank)["state"]
    return rank in graph.conditions.captured or bool((states == OpState.LOST).any())


def without_repeats(
    stalls: list[tuple[Block, Finding]], has_other_cause: bool
) -> list[tuple[Block, Finding]]:
    """Stalls that blame nobody are told as one, and a batch may be held by a peer that is held in turn."""
    named = [(block, finding) for block, finding in stalls if finding.culprits]
    nameless = [
        (block, finding)
        for block, finding in stalls
        if not finding.culprits and not (block.calls[0].batch != NONE and (named or has_other_cause))
    ]
    if len(nameless) > 1:
        first = nameless[0][1]
        first.waiting = sorted({rank for _, finding in nameless for rank in finding.waiting})
        first.details.append(f"In all, {len(nameless)} operations are stuck like this one.")
    return named + nameless[:1]
