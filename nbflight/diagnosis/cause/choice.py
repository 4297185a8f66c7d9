"""Chooses the one statement at which two ranks parted."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass

from nbflight.diagnosis.analysis.purpose import is_implicit
from nbflight.diagnosis.cause.likelihood import LIKELY, STRONG, Variation, Weigher, is_harmless
from nbflight.diagnosis.cause.parting import Pair, Parting, site_of
from nbflight.diagnosis.cause.program import Line, Program, holds
from nbflight.diagnosis.cause.suspects import Suspect, path_of, suspects
from nbflight.diagnosis.cause.trail import Fork, forks
from nbflight.recording.control_flow import JUMPS, LOOPS
from nbflight.recording.model import Recording
from nbflight.recording.user_code import is_user_file

RECORDED = 200  # The weight of a suspect at which the ranks' recorded branches differ.
_HARMLESS_PENALTY = 150
_OF_THE_MODEL = re.compile(r"^_*forward|forward(_pass|_step)?$|loss|training_step|criterion")


@dataclass(frozen=True)
class Choice:
    suspect: Suspect
    weight: int
    is_certain: bool = False
    fork: Fork | None = None  # Where the trails show it.


class Chooser:
    def __init__(self, recording: Recording, program: Program, weigher: Weigher) -> None:
        self._ranks = recording.ranks
        self._program = program
        self._weigher = weigher

    def choose(self, parting: Parting) -> Choice | None:
        listed = suspects(self._program, parting)
        known = {each: self._forks(each) for each in listed}
        if forked := [Choice(each, RECORDED, fork=found[0]) for each, found in known.items() if found]:
            return self._earliest(forked, [each for each, found in known.items() if found is None])
        unknown = [each for each, found in known.items() if found is None]
        guesses = [Choice(each, self._weigher.weigh(each)) for each in unknown]
        effects = [
            choice
            for choice in self._effects(parting.pairs[-1])
            if choice.suspect.line not in {it.line for it in listed}
        ]
        return self._heaviest(guesses + effects)

    def _forks(self, suspect: Suspect) -> list[Fork] | None:
        """The visits at which the two ranks went different ways. None if a trail is missing or old."""
        ranks = [self._ranks[each.rank] for each in (suspect.caller, suspect.other)]
        found = forks(suspect.line, *ranks)
        is_current = all(
            rank.trail_until >= it.operation
            for rank, it in zip(ranks, (suspect.caller, suspect.other), strict=True)
        )
        return found if found or is_current else None

    def _earliest(self, forked: list[Choice], unknown: list[Suspect]) -> Choice:
        """Once one branch has put the ranks out of step, the branches after it go different ways too."""

        def order(choice: Choice) -> tuple[bool, int, int, int]:
            assert choice.fork
            looks_harmless = is_harmless(self._program, choice.suspect) or self._is_balanced(choice.suspect)
            return (
                looks_harmless,
                choice.fork.turn.operation,
                choice.suspect.line.kind in LOOPS,
                choice.fork.turn.order,
            )

        first, *later = sorted(forked, key=order)
        assert first.fork
        rivals = [
            it for it in later if not order(it)[0] and not _follows(it.suspect.line, first.suspect.line)
        ]
        has_unknown_rival = any(
            is_user_file(it.line.file) and self._weigher.weigh(it) >= LIKELY for it in unknown
        )
        is_certain = not (order(first)[0] or rivals or has_unknown_rival) and first.fork.is_exact
        return Choice(first.suspect, RECORDED - order(first)[0] * _HARMLESS_PENALTY, is_certain, first.fork)

    def _is_balanced(self, suspect: Suspect) -> bool:
        """True if the other rank made a call in the branch's other way, which the job survived."""
        statement = suspect.line.statement
        if suspect.is_final or suspect.line.kind != "if" or suspect.is_shared:
            return False
        inside = [
            any(
                file == suspect.line.file and holds(statement, line) for file, line in site_of(position.stack)
            )
            for position in (suspect.caller, suspect.other)
        ]
        return all(inside) or (any(inside) and bool(self._program.within(suspect.line, JUMPS)))

    def _heaviest(self, guesses: list[Choice]) -> Choice | None:
        """None if all weigh less than LIKELY. Ties go to an earlier pair of calls, then to the innermost."""
        weighed = [
            Choice(it.suspect, it.weight - 45 * self._is_balanced(it.suspect), fork=it.fork) for it in guesses
        ]
        ranked = sorted(weighed, key=lambda each: (each.weight, not each.suspect.is_final))[::-1]
        if not ranked or ranked[0].weight < LIKELY:
            return None
        best = ranked[0]
        rivals = [
            it for it in ranked[1:] if it.weight >= LIKELY - 10 and it.suspect.line != best.suspect.line
        ]
        is_seen = (
            best.suspect.role in ("guard", "handler") and not best.suspect.is_shared and best.suspect.is_final
        )
        is_measured = best.suspect.role == "loop" and self._weigher.differs(best.suspect)
        is_certain = best.weight >= STRONG and not rivals and (is_seen or is_measured)
        return Choice(best.suspect, best.weight, is_certain, best.fork)

    def _effects(self, pair: Pair) -> Iterator[Choice]:
        """Branches that do not enclose the collective, but change its argument or what backward does."""
        for caller, other in (pair, pair[::-1]):
            frames = [frame for frame, _ in path_of(caller) if is_user_file(frame.file)]
            if not frames or not caller.is_call:
                continue
            call = frames[-1]
            is_same_line = site_of(caller.stack) == site_of(other.stack)
            is_implicit_call = is_implicit(caller.stack)
            words = set(re.findall(r"\w+", call.source))
            beside_call = set(self._program.beside(call.file, call.line))
            for line in [*self._program.users_lines("if"), *self._program.users_lines("except")]:
                changes = self._program.within(line, ("assign", "return", "continue"))
                is_before = line in beside_call and line.statement.end < call.line
                feeds_call = is_before and any(words.intersection(each.statement.sets) for each in changes)
                is_in_model = bool(changes and _OF_THE_MODEL.search(self._program.function_name(line)))
                if (is_implicit_call and (is_in_model or feeds_call)) or (is_same_line and feeds_call):
                    yield from self._weighed_effect(Suspect(line, "effect", caller, other, call))

    def _weighed_effect(self, suspect: Suspect) -> Iterator[Choice]:
        found = self._forks(suspect)
        if found is None:
            variation = self._weigher.variation(suspect.line) if suspect.line.kind == "if" else Variation.DATA
            yield Choice(suspect, (0, LIKELY + 1, LIKELY + 12, LIKELY + 16)[variation])
        elif found:
            # One that had always gone the same way until now is likelier than one that often differs.
            is_new = found[0].turn.visit == found[-1].turn.visit
            latest = next(fork for fork in found if fork.turn.visit == found[-1].turn.visit)
            yield Choice(suspect, STRONG + 20 * is_new, fork=latest)


def _follows(later: Line, first: Line) -> bool:
    """True if a fork of ``later`` is expected after one of ``first``: it is a loop, or lies after it."""
    is_beside = (later.file, later.statement.function) == (first.file, first.statement.function)
    return later.kind in LOOPS or (is_beside and later.number > first.number)
