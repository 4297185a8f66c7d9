"""Gives a finding its cause, and lets its advice and its culprits follow from that."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property

import numpy as np

from nbflight.diagnosis.analysis.purpose import is_implicit
from nbflight.diagnosis.analysis.wait_graph import WaitGraph
from nbflight.diagnosis.cause.choice import Choice, Chooser
from nbflight.diagnosis.cause.likelihood import Weigher
from nbflight.diagnosis.cause.parting import Parting, Position, partings, position_of, site_of
from nbflight.diagnosis.cause.program import Program, holds
from nbflight.diagnosis.cause.suspects import Suspect
from nbflight.diagnosis.cause.wording import Explanation, Writer, at_line
from nbflight.diagnosis.findings import Finding
from nbflight.diagnosis.rules.mismatch import NO_MAJORITY
from nbflight.diagnosis.rules.phrases import at, operation, stack_line
from nbflight.recording.control_flow import LOOPS
from nbflight.recording.labels import place
from nbflight.recording.user_code import is_user_frame, split_at_thread, user_frame
from nbflight.text.phrases import rank_list, ranks_do, sentence

_MAX_FINDINGS = 5
_TWO_THREADS = (
    "Two threads use one group, so their calls interleave differently on each rank. Give this work a process "
    "group of its own, or wait for it before the next collective."
)
_STUCK_WORKER = (
    "The worker does not get past this line. If it waits for a lock, note that a fork copies a lock as held."
)


def with_causes(graph: WaitGraph, findings: list[Finding]) -> list[Finding]:
    explainer = _Explainer(graph)
    return [
        explainer.explain(it) if it.is_fault and at < _MAX_FINDINGS else it for at, it in enumerate(findings)
    ]


class _Explainer:
    def __init__(self, graph: WaitGraph) -> None:
        self._graph = graph
        self._recording = graph.recording
        self._program = Program(graph.recording)

    @cached_property
    def _weigher(self) -> Weigher:
        return Weigher(self._recording, self._program)

    def explain(self, finding: Finding) -> Finding:
        ranks = [self._recording.ranks[rank] for rank in finding.culprits]
        own = ranks[0].stack if ranks else ()
        if ranks and finding.kind == "missing" and (frame := user_frame(ranks[0].worker_stack)):
            cause = at_line(frame, finding.culprits[:1], "has a DataLoader worker that is stuck")
            details = [*stack_line(ranks[0].worker_stack, "The worker's stack"), *finding.details]
            return replace(finding, cause=cause, details=details, advice=_STUCK_WORKER)
        # DDP and FSDP raise in the step after the one in which the ranks parted.
        has_parted = finding.kind in ("missing", "mismatch", "deadlock") or (
            finding.kind == "raised" and is_implicit(own)
        )
        found = list(partings(self._graph, finding)) if has_parted and finding.evidence else []
        explained = self._by_thread(finding, found) or self._by_branch(finding, found)
        if explained is None and finding.kind in ("raised", "gil") and (frame := user_frame(own)):
            text = (
                f"raised {ranks[0].error_type or 'an exception'}"
                if finding.kind == "raised"
                else "took the GIL"
            )
            return replace(finding, cause=at_line(frame, finding.culprits, text, not has_parted))
        return explained or self._without_branch(finding, found)

    def _by_thread(self, finding: Finding, found: list[Parting]) -> Finding | None:
        for pair in (pair for parting in found for pair in parting.pairs):
            for threaded, other in (pair, pair[::-1]):
                _, name, origin = split_at_thread(threaded.stack)
                frame = next(filter(is_user_frame, origin), None)
                if (
                    frame
                    and other.is_call
                    and name != split_at_thread(other.stack)[1]
                    and self._share_group(threaded)
                ):
                    text = f"started thread {name}, whose collectives share a group with the main thread's"
                    everyone = sorted({*finding.culprits, *finding.waiting})
                    return replace(finding, cause=at_line(frame, everyone, text), advice=_TWO_THREADS)
        return None

    def _share_group(self, position: Position) -> bool:
        """True if another thread of the rank uses the group of this position's operation."""
        own = self._graph.matching.of_rank(position.rank)
        groups = own["group"][own["id"] == position.operation]
        stacks = [*self._recording.stacks, ()]
        used = np.unique(own["stack"][np.isin(own["group"], groups)]).tolist()
        return len({split_at_thread(stacks[index])[1] for index in used}) > 1

    def _by_branch(self, finding: Finding, found: list[Parting]) -> Finding | None:
        if not self._recording.outlines:
            return None
        chooser = Chooser(self._recording, self._program, self._weigher)
        choices = [(choice, parting) for parting in found if (choice := chooser.choose(parting))]
        if not choices:
            return None
        choice, parting = max(choices, key=lambda each: each[0].weight)
        ranks = sorted({*finding.culprits, *finding.waiting, *parting.ranks})
        explanation = Writer(self._recording, self._program, self._weigher).explain(
            choice, ranks, lambda rank: self._is_like_caller(finding, choice.suspect, rank)
        )
        explained = replace(finding, cause=explanation.cause, advice=explanation.advice)
        is_tie = set(parting.ranks) <= set(finding.culprits)
        return self._narrowed(explained, choice, explanation) if is_tie else explained

    def _is_like_caller(self, finding: Finding, suspect: Suspect, rank: int) -> bool:
        caller, other = suspect.caller.rank, suspect.other.rank
        if rank in (caller, other):
            return rank == caller
        if (caller in finding.culprits) != (other in finding.culprits):
            return (rank in finding.culprits) == (caller in finding.culprits)
        places = [self._surroundings(each, suspect) for each in (rank, caller, other)]
        return places[0] == places[1] or places[0] != places[2]

    def _surroundings(self, rank: int, suspect: Suspect) -> list[bool]:
        """For the suspect and each loop around it, whether the rank is inside."""
        line = suspect.line
        around = [line, *(it for it in self._program.around(line.file, line.number) if it.kind in LOOPS)]
        site = site_of(position_of(self._graph, rank).stack)
        return [
            any(file == line.file and holds(it.statement, number) for file, number in site) for it in around
        ]

    def _narrowed(self, finding: Finding, choice: Choice, explanation: Explanation) -> Finding:
        """Where the calls alone give no majority, the cause says who went elsewhere."""
        odd = explanation.odd_ranks
        if not odd or (choice.suspect.role == "effect" and not choice.suspect.through):
            return finding
        waiting = sorted({*finding.culprits, *finding.waiting}.difference(odd))
        details = [line for line in finding.details if line != NO_MAJORITY]
        narrowed = replace(finding, culprits=odd, waiting=waiting, details=details)
        if finding.kind != "deadlock":
            return narrowed
        matching = self._graph.matching
        missed = next((block for block in self._graph.blocks if odd[0] in block.absent), None)
        frame = user_frame(position_of(self._graph, odd[0]).stack)
        if missed is None:
            return narrowed
        there = f" to {place(frame)}" if frame else ""
        summary = (
            f"{rank_list(odd)} went on{there} and never called {operation(matching, missed.calls[0])}; "
            f"{ranks_do(missed.ranks, 'waits', 'wait')} for it{at(matching, missed.calls)}"
        )
        return replace(narrowed, summary=sentence(summary), details=details)

    def _without_branch(self, finding: Finding, found: list[Parting]) -> Finding:
        """Different members are the one argument that parts the ranks by itself."""
        frames = [user_frame(position.stack) for parting in found for position in parting.pairs[-1]]
        if finding.kind == "mismatch" and finding.op == "new_group" and len(set(frames)) == 1 and frames[0]:
            return replace(
                finding, cause=at_line(frames[0], finding.culprits, "passed different ranks to one new_group")
            )
        return finding
