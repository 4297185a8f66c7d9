"""Turns a log's facts into a recording, or adds them to one that was made from PyTorch's dumps."""

from __future__ import annotations

from dataclasses import replace
from typing import TypeVar

import numpy as np

from nbflight.diagnosis.rules.logs import NEXT_TIME
from nbflight.diagnosis.verdict import diagnose
from nbflight.formats.logs.facts import DEFAULT, Facts, GroupName, RankFacts, Work
from nbflight.formats.logs.ranks import describe, root_cause_notes, settle, waits_of
from nbflight.protocol.states import OpState, RankState
from nbflight.recording.calls import SOME_COLLECTIVE
from nbflight.recording.matching import P2P
from nbflight.recording.model import NONE, OPERATION, PROGRESS, Group, Job, Rank, Recording, Signature
from nbflight.text.phrases import rank_list

_T = TypeVar("_T")
_UNNAMED = "unnamed"


def to_recording(facts: Facts, name: str) -> Recording:
    settle(facts)
    world_size = max(facts.world_size, max(facts.ranks, default=NONE) + 1)
    ranks = [describe(rank, facts.ranks.get(rank, RankFacts())) for rank in range(world_size)]
    recording = Recording(Job(name=name, source="log", notes=facts.notes + root_cause_notes(facts)), ranks)
    _Tables(recording).add(facts, facts.ranks)
    has_clue = len(recording.operations) or any(rank.state is not RankState.UNKNOWN for rank in ranks)
    recording.job.notes += [NEXT_TIME] * (not has_clue)
    return recording


def add_to_dumps(facts: Facts, recording: Recording) -> None:
    """Adds how ranks ended, and where those without a dump were waiting."""
    settle(facts)
    if not _is_same_failure(facts, recording):
        recording.job.notes.append("A log beside these dumps seems to be of another run, and is left out.")
        return
    undumped = {rank: own for rank, own in facts.ranks.items() if not recording.ranks[rank].recorded}
    named = {group.name for group in recording.groups}
    told = {
        rank: replace(
            own,
            works=[it for it in own.works if it.seq and (it.group or DEFAULT).name in named],
            errors=[],
        )
        for rank, own in undumped.items()
    }
    told = {rank: own for rank, own in told.items() if own.works or (own.counts and not undumped[rank].works)}
    _Tables(recording).add(facts, told)
    for rank, own in facts.ranks.items():
        described = describe(rank, own)
        if described.state is not RankState.UNKNOWN and not waits_of(own):
            recording.ranks[rank] = replace(described, library=recording.ranks[rank].library)
        elif rank in told:
            recording.ranks[rank] = Rank(rank)
    recording.job.notes += [f"What is known of {rank_list(told)} is from the log."] * bool(told)
    recording.job.notes += root_cause_notes(facts)


def _is_same_failure(facts: Facts, recording: Recording) -> bool:
    if max(facts.ranks, default=0) >= recording.world_size or diagnose(recording).status == "healthy":
        return False
    rows = recording.operations
    return all(
        work.seq in rows["seq"][rows["rank"] == rank]
        for rank, own in facts.ranks.items()
        for work in own.works[:1]
        if work.timeout_s and work.op not in (*P2P, "coalesced") and rank in rows["rank"]
    )


class _Tables:
    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._groups = {group.name: index for index, group in enumerate(recording.groups)}
        self._signatures = {signature: index for index, signature in enumerate(recording.signatures)}
        self._stacks = {stack: index for index, stack in enumerate(recording.stacks)}

    def add(self, facts: Facts, ranks: dict[int, RankFacts]) -> None:
        recording = self._recording
        works = [(rank, work) for rank, own in facts.ranks.items() for work in own.works]
        # A line that names no group is of the world's, unless there is a sign of other groups.
        is_one_group = all(
            work.group_rank in (rank, NONE) and (work.group or DEFAULT).description == DEFAULT.description
            for rank, work in works
        )
        rows = []
        counts = []
        for rank, own in sorted(ranks.items()):
            stacks = own.stacks or [error.stack for error in own.errors[:1]]
            for number, work in enumerate(waits_of(own)):
                is_of_world = is_one_group and work.seq
                group = work.group or (DEFAULT if is_of_world else GroupName(f"{_UNNAMED} {rank}", _UNNAMED))
                if group.is_local and work.group_rank != rank:
                    group = group._replace(name=f"{group.name} of rank {rank}")
                stack = _index(self._stacks, stacks[number]) if number < len(stacks) else NONE
                state = OpState.STARTED if work.seq else OpState.FAILED
                index = self._group(group, work.timeout_s)
                call = index, work.seq, self._signature(work, index), stack
                rows.append((rank, number, *call, NONE, state, 0, 0, 0, 0, 0))
            for count in {count.group: count for count in sorted(own.counts)}.values():
                counts.append((rank, self._group(count.group), NONE, NONE, 0, count.issued, count.completed))
        operations = np.concatenate([recording.operations, np.array(rows, OPERATION)])
        recording.operations = operations[np.argsort(operations["rank"], kind="stable")]
        recording.progress = np.concatenate([recording.progress, np.array(counts, PROGRESS)])
        recording.signatures = list(self._signatures)
        recording.stacks = list(self._stacks)

    def _group(self, name: GroupName, timeout_s: float = 0.0) -> int:
        groups = self._recording.groups
        if name.name not in self._groups:
            self._groups[name.name] = len(groups)
            is_world = name.description == DEFAULT.description
            groups.append(
                Group(
                    name.name, name.description, tuple(range(self._recording.world_size)) if is_world else ()
                )
            )
        index = self._groups[name.name]
        groups[index] = groups[index]._replace(timeout_s=groups[index].timeout_s or timeout_s)
        return index

    def _signature(self, work: Work, group: int) -> int:
        """A log has only counts of elements. So where a dump has the same call, its shapes are taken."""
        dumped = self._recording.operations
        for index in set(
            dumped["signature"][(dumped["group"] == group) & (dumped["seq"] == work.seq)].tolist()
        ):
            if work.op in (
                "",
                "all_reduce" if (op := self._recording.signatures[index].op) == "barrier" else op,
            ):
                return int(index)
        shapes = [(shape,) for shape in work.shapes] if work.shapes else [(), ()]
        return _index(self._signatures, Signature(work.op or SOME_COLLECTIVE, shapes[0], shapes[1]))


def _index(known: dict[_T, int], item: _T) -> int:
    return known.setdefault(item, len(known))
