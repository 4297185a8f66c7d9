"""The rule for a log, which shows only the operations in which ranks failed, and some counters.

A log may be an excerpt, so a rank is blamed only for what the log says of it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice

import numpy as np

from nbflight.diagnosis.analysis.agreement import family, synchronises
from nbflight.diagnosis.analysis.matching import Call
from nbflight.diagnosis.analysis.wait_graph import WaitGraph
from nbflight.diagnosis.findings import Finding, Kind
from nbflight.diagnosis.rule import Candidate, Context
from nbflight.diagnosis.rules.mismatch import NO_MAJORITY
from nbflight.diagnosis.rules.own_state import findings_on
from nbflight.diagnosis.rules.phrases import MAX_LINES, at, callers, locations, places_of, purpose_of
from nbflight.protocol.states import RankState
from nbflight.recording.calls import SOME_COLLECTIVE
from nbflight.recording.labels import group_label
from nbflight.recording.matching import P2P
from nbflight.text.phrases import rank_list, sentence

NEXT_TIME = (
    "To get the line, start the job with `nbflight exec -- COMMAND`, or set TORCH_FR_BUFFER_SIZE=2000 and "
    "TORCH_NCCL_DUMP_ON_TIMEOUT=1 and analyse the dumps."
)
_UNNUMBERED = (*P2P, "coalesced")  # SeqNum counts these apart from collectives.
_SAME_SIZE = ("all_reduce", "broadcast", "reduce", "all_gather_into_tensor", "reduce_scatter_tensor")


def find_in_log(context: Context) -> list[Candidate]:
    log = _Log(context.graph)
    return [Candidate(finding) for finding in log.own_failures() or islice(log.explanations(), 1)]


class _Log:
    def __init__(self, graph: WaitGraph) -> None:
        self._graph = graph
        self._matching = graph.matching
        self._recording = graph.recording
        self._calls = self._matching.calls(np.arange(len(self._matching.operations)))
        self._waiting = {call.rank for call in self._calls}
        self._counts: dict[int, dict[int, tuple[int, int]]] = defaultdict(dict)  # By group and rank.
        for rank, group, *_, issued, completed in self._recording.progress.tolist():
            self._counts[group][rank] = issued, completed
        by_group: dict[int, dict[int, Call]] = defaultdict(dict)  # Each rank's oldest.
        for call in sorted(self._calls, key=lambda call: -call.seq):
            by_group[call.group][call.rank] = call
        self._numbered = [
            [call for _, call in sorted(calls.items())]
            for _, calls in sorted(by_group.items())
            if all(call.seq and self._op(call) not in _UNNUMBERED for call in calls.values())
        ]

    def own_failures(self) -> list[Finding]:
        failed = (RankState.RAISED, RankState.DEAD)
        ranks = [it for it in self._recording.ranks if it.state in failed and it.rank not in self._waiting]
        waits = self._other_waits(set())
        return [
            replace(it, waiting=sorted(self._waiting), details=it.details + waits * (not it.waiting))
            for it in findings_on(self._graph, ranks)
        ]

    def explanations(self) -> Iterator[Finding]:
        """The best comes first."""
        for explain in (self._different_calls, self._behind, self._ahead):
            yield from filter(None, map(explain, self._numbered))
        if self._calls:
            yield self._alive() or self._undecided()

    def _different_calls(self, calls: list[Call]) -> Finding | None:
        first = min(call.seq for call in calls)
        sides = defaultdict(list)
        named = [call for call in calls if call.seq == first and self._op(call) != SOME_COLLECTIVE]
        has_sizes = all(self._matching.signature(call).input_shapes for call in named)
        for call in named:
            sizes = self._matching.signature(call).input_shapes
            sides[family(self._op(call)), sizes if has_sizes and self._op(call) in _SAME_SIZE else ()].append(
                call
            )
        if len({name for name, _ in sides}) < 2 and sum(bool(sizes) for _, sizes in sides) < 2:
            return None
        *odd, most = sorted(sides.values(), key=len)
        is_tie = len(odd[-1]) == len(most)
        said = [
            f"{self._who(side)} called {self._sized(side[0])}{at(self._matching, side)}"
            for side in (*odd[:3], most)
        ]
        culprits = [call.rank for side in (*odd, *[most] * is_tie) for call in side]
        summary = f"{', '.join(said[:-1])}, but {said[-1]}"
        return self._finding("mismatch", culprits, named, summary, [NO_MAJORITY] * is_tie)

    def _behind(self, calls: list[Call]) -> Finding | None:
        """Their counters show that they did not get as far, and they are waiting for nothing."""
        last = max(call.seq for call in calls)
        behind = {
            rank: issued
            for rank, (issued, completed) in self._counts[calls[0].group].items()
            if issued < last and rank not in self._waiting and not 0 <= completed < issued
        }
        if not behind:
            return None
        first = min(call.seq for call in calls if call.seq > min(behind.values()))
        culprits = [rank for rank, issued in behind.items() if issued < first]
        waiters = [call for call in calls if call.seq == first]
        what = self._label(waiters)
        there = at(self._matching, waiters)
        summary = f"{rank_list(culprits)} never called {what}; {self._who(waiters)} waited in it{there}"
        if len(waiters) < len(culprits):
            summary = f"only {self._who(waiters)} called {what}{there}; {rank_list(culprits)} never did"
        return self._finding("missing", culprits, waiters, summary)

    def _ahead(self, calls: list[Call]) -> Finding | None:
        """They have finished an operation of this number that cannot end before all have called it."""
        first = min(call.seq for call in calls)
        stuck = [call for call in calls if call.seq == first]
        ahead = {rank for rank, (_, completed) in self._counts[calls[0].group].items() if completed >= first}
        ahead = (ahead | {call.rank for call in calls}) - {call.rank for call in stuck}
        if not ahead or not any(synchronises(self._op(call)) for call in stuck):
            return None
        what = self._label(stuck) + at(self._matching, stuck)
        if len(ahead) > len(stuck):
            summary = f"{self._who(stuck)} never finished {what}, though {rank_list(ahead)} did"
            hint = "It may have made another call than they did, or its GPU or network link may have failed."
            return self._finding("stalled", [call.rank for call in stuck], stuck, summary, [hint])
        summary = (
            f"{rank_list(ahead)} finished operation #{first} while {self._who(stuck)} waited in {what}, "
            "so the calls presumably differed"
        )
        is_tie = len(ahead) == len(stuck)
        culprits = [*ahead, *(call.rank for call in stuck if is_tie)]
        return self._finding("mismatch", culprits, stuck, summary, [NO_MAJORITY] * is_tie)

    def _alive(self) -> Finding | None:
        """Every rank is in the log, and all but one were waiting. That one answered the call to dump."""
        quiet = [rank for rank in self._recording.ranks if rank.rank not in self._waiting]
        counts = [own[quiet[0].rank] for own in self._counts.values() if quiet and quiet[0].rank in own]
        if len(quiet) != 1 or not counts or any(issued != completed for issued, completed in counts):
            return None
        if any(quiet[0].rank in self._counts[calls[0].group] for calls in self._numbered):
            return None  # Its counter for their group does not show it behind.
        summary = f"rank {quiet[0].rank} was alive and in no collective, while all others waited in one"
        return self._finding("missing", [quiet[0].rank], (), summary)

    def _undecided(self) -> Finding:
        absent = [rank.rank for rank in self._recording.ranks if not rank.recorded]
        details = [f"The log shows no operation of {rank_list(absent)}. Read their output first."] * bool(
            absent
        )
        if len({(call.rank, call.group) for call in self._calls}) >= 2 * len(self._waiting):
            details.append(
                "Each waited in several groups at once. Check that all ranks use them in one order."
            )
        summary = f"{rank_list(self._waiting)} waited in a collective, and the log singles out no rank"
        return self._finding("stalled", [], (), summary, details)

    def _finding(
        self,
        kind: Kind,
        culprits: Collection[int],
        calls: Sequence[Call],
        summary: str,
        details: Iterable[str] = (),
    ) -> Finding:
        """``calls`` are those that the summary describes."""
        matching = self._matching
        shown = calls or self._calls
        first = next((call for call in shown if self._op(call) != SOME_COLLECTIVE), shown[0])
        places = places_of(matching, shown)
        return Finding(
            kind=kind,
            proven=False,
            culprits=sorted(culprits),
            waiting=sorted(self._waiting.difference(culprits)),
            group=self._recording.groups[first.group].name if first.seq else None,
            op=self._op(first) if self._op(first) != SOME_COLLECTIVE else None,
            seq=first.seq or None,
            summary=sentence(summary),
            locations=locations(places),
            details=[*self._other_waits(set(calls)), *details, *callers(matching, shown)],
            advice=f"{purpose_of(matching, first).advice} {NEXT_TIME}".strip(),
            evidence=[(call.rank, call.id) for call in shown if call.seq and call.group == first.group],
        )

    def _other_waits(self, described: set[Call]) -> list[str]:
        alike = defaultdict(list)
        for call in (call for call in self._calls if call not in described):
            alike[self._label([call])].append(call)
        return [
            sentence(f"{self._who(calls)} waited in {label}{at(self._matching, calls)}")
            for label, calls in list(alike.items())[:MAX_LINES]
        ]

    def _op(self, call: Call) -> str:
        return self._matching.signature(call).op

    def _who(self, calls: Iterable[Call]) -> str:
        return rank_list(call.rank for call in calls)

    def _label(self, calls: Sequence[Call]) -> str:
        call = min(calls, key=lambda call: self._op(call) == SOME_COLLECTIVE)
        group = self._recording.groups[call.group]
        op = self._op(call).replace(SOME_COLLECTIVE, "collective" if call.seq else SOME_COLLECTIVE)
        name = f"{op} #{call.seq}" if call.seq else op
        if group.description in ("default_pg", "unnamed"):
            return name
        is_ambiguous = group.description and group.description != "undefined"  # As the rows of a mesh are.
        return f"{name} on {group_label(group)}" + f" (group {group.name})" * bool(is_ambiguous)

    def _sized(self, call: Call) -> str:
        shapes = self._matching.signature(call).input_shapes
        return self._label([call]) + (f" with size {list(shapes[0])}" if shapes else "")
