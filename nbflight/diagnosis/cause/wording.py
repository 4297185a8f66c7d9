"""Says what each rank did at the statement where the ranks parted, and how to fix it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from nbflight.diagnosis.cause.choice import Choice
from nbflight.diagnosis.cause.likelihood import Variation, Weigher
from nbflight.diagnosis.cause.program import Program, is_in_first_arm
from nbflight.diagnosis.cause.suspects import Suspect, path_of, setters
from nbflight.diagnosis.cause.trail import arm_at, branch_of
from nbflight.diagnosis.findings import Cause, Location, Path
from nbflight.recording.control_flow import LOOPS, PASSED, TAKEN, Branch
from nbflight.recording.labels import place
from nbflight.recording.model import Frame, Recording
from nbflight.recording.user_code import is_user_file
from nbflight.text.phrases import rank_list, sentence

_MAX_PATHS = 4
_TOGETHER = "all_reduce the flag first, so that all ranks go the same way"
_ADVICE = {
    "continue": f"Decide together whether to skip a step: {_TOGETHER}.",
    "break": f"Decide together when to stop: {_TOGETHER}.",
    "return": f"Decide together whether to leave early: {_TOGETHER}.",
    "raise": f"Decide together when to stop: {_TOGETHER}.",
    "except": "Decide together whether to skip a batch: catch the error before the step's first "
    f"collective, and {_TOGETHER}.",
    "loop": "The loop calls a collective, so it must run equally often on every rank. Give all ranks "
    "the same number of items, or agree on the count first.",
    "rank": "Every rank of the group must make this call. Move it out of the branch, and keep only local "
    "work, such as printing or saving, under the condition.",
    "guard": f"Every rank of the group must make this call. Move it out of the branch, or {_TOGETHER}.",
    "flag": f"Set the flag on every rank at the same step: {_TOGETHER}.",
    "effect": "Every rank must use the same parameters in each step, and pass alike tensors. Make this "
    "choice the same on all ranks. With DDP, find_unused_parameters=True lets a branch skip parameters.",
    "elsewhere": "The other ranks wait while this branch runs. End its wait, or take it on all ranks.",
}


class Explanation(NamedTuple):
    cause: Cause
    advice: str
    odd_ranks: list[int]  # Those that went the unusual way.


class Writer:
    def __init__(self, recording: Recording, program: Program, weigher: Weigher) -> None:
        self._ranks = recording.ranks
        self._program = program
        self._weigher = weigher

    def explain(
        self, choice: Choice, ranks: Iterable[int], is_like_caller: Callable[[int], bool]
    ) -> Explanation:
        """``is_like_caller`` tells by a rank's position whether it went the way of the suspect's caller."""
        suspect = choice.suspect
        by_text: dict[str, list[int]] = defaultdict(list)
        sides: dict[bool, list[int]] = {True: [], False: []}
        for rank in ranks:
            is_with_caller, text = self._recorded(choice, rank) or self._inferred(
                suspect, rank, is_like_caller(rank)
            )
            sides[is_with_caller].append(rank)
            by_text[text].append(rank)
        odd = self._odd_side(choice, sides)
        paths = sorted(
            (Path(some, text) for text, some in by_text.items()), key=lambda it: it.ranks[0] not in odd
        )
        frame = self._program.frame(suspect.line)
        related = list(self._related(suspect, sides))
        if not is_user_file(frame.file):  # The line to change is the user's line that led there.
            own = [each for each, _ in path_of(suspect.caller) if is_user_file(each.file)]
            related = [Location(sides[True], *frame)] if own else []
            shown = own[-1] if own else frame
        else:
            shown = frame
        said = "; ".join(f"{rank_list(path.ranks)} {path.text}" for path in paths[:_MAX_PATHS])
        lead = "The ranks parted at" if choice.is_certain else "The ranks probably parted at"
        quoted = f", `{frame.source}`" if frame.source else ""
        summary = sentence(f"{lead} {place(frame)}{quoted}: {said}")
        cause = Cause(
            shown.file,
            shown.line,
            shown.source,
            summary,
            choice.is_certain,
            shown.function,
            paths[:_MAX_PATHS],
            related,
        )
        return Explanation(cause, self._advice(suspect), odd)

    def _recorded(self, choice: Choice, rank: int) -> tuple[bool, str] | None:
        """Whether the rank went the caller's way, and what it did, if its trail says."""
        suspect = choice.suspect
        fork = choice.fork
        branch = branch_of(self._ranks[rank], suspect.line)
        callers = branch_of(self._ranks[suspect.caller.rank], suspect.line)
        if fork is None or branch is None or callers is None or not fork.is_exact:
            return None
        if suspect.line.kind == "except":
            text = _caught(branch, fork.turn.visit if rank == fork.rank else 0)
            return branch.counts == callers.counts, text
        visit = fork.turn.visit
        arm = arm_at(branch, visit)
        if arm is None:
            return None
        values = next((turn.values for turn in branch.turns if turn.visit == visit), "")
        values = ", ".join(it for it in values.split(", ") if it != f"rank = {rank}")
        text = _rounds(branch, visit) if suspect.line.kind in LOOPS else self._went(suspect, arm)
        text += f" on visit {visit:,}" * (visit > 1 and suspect.line.kind == "if")
        return arm == arm_at(callers, visit), text + f", with {values}" * bool(
            values and (rank == fork.rank or suspect.line.kind in LOOPS)
        )

    def _inferred(self, suspect: Suspect, rank: int, is_with_caller: bool) -> tuple[bool, str]:
        line = suspect.line
        if suspect.role == "loop":
            text = "stayed in the loop" if is_with_caller else "left the loop sooner"
        elif line.kind == "except":
            text = (
                "caught an exception" if is_with_caller == (suspect.role == "handler") else "raised nothing"
            )
        elif suspect.through:
            text = "did not set the flag" if is_with_caller == bool(suspect.jump) else "set the flag"
        elif suspect.role == "effect":
            text = "went one way" if is_with_caller else "went the other way"
        else:
            held = suspect.jump.number if suspect.jump else suspect.call.line
            goes_to_held = is_with_caller == (suspect.jump is None)
            text = self._went(suspect, int(goes_to_held == is_in_first_arm(line.statement, held)))
        values = self._weigher.values(rank, line) if self._weigher.differs(suspect) else {}
        shown = ", ".join(f"{name} = {value}" for name, value in values.items() if name != "rank")
        return is_with_caller, text + f", and now has {shown}" * bool(shown)

    def _went(self, suspect: Suspect, arm: int) -> str:
        jump = suspect.jump if suspect.through is None else None
        does_jump = jump and is_in_first_arm(suspect.line.statement, jump.number) == (arm == TAKEN)
        then = f" and ran `{jump.kind}`" if jump and does_jump else ""
        return f"found it {'true' if arm == TAKEN else 'false'}{then}"

    def _odd_side(self, choice: Choice, sides: dict[bool, list[int]]) -> list[int]:
        """The minority. In a tie, those that left the common path."""
        if len(sides[True]) != len(sides[False]):
            return min(sides.values(), key=len)
        suspect = choice.suspect
        fork = choice.fork
        if suspect.line.kind == "except" and fork and fork.is_exact:  # The trail says who caught it.
            return sides[fork.rank in sides[True]]
        return sides[suspect.role == "handler" or (suspect.role == "guard" and suspect.is_extra)]

    def _related(self, suspect: Suspect, sides: dict[bool, list[int]]) -> Iterator[Location]:
        if suspect.through:
            yield Location(sides[False], *self._program.frame(suspect.through))
        elif suspect.line.kind == "if":
            guards = dict.fromkeys(
                guard
                for it, guard in setters(self._program, suspect.line)
                if guard and not it.statement.reads
            )
            for guard in [each for each in guards if each != suspect.line][:1]:
                yield Location([], *self._program.frame(guard))
        if suspect.jump and suspect.jump.number != suspect.line.number:
            yield Location(sides[False], *self._program.frame(suspect.jump))
        if is_user_file(suspect.call.file) and suspect.call.line != suspect.line.number:
            yield Location(sides[True], *suspect.call)

    def _advice(self, suspect: Suspect) -> str:
        if suspect.through:
            return _ADVICE["flag"]
        if suspect.line.kind == "except":
            return _ADVICE["except"]
        if suspect.role == "guard" and not suspect.caller.is_call:
            return _ADVICE["elsewhere"]
        if (
            suspect.role == "guard"
            and suspect.is_extra
            and self._weigher.variation(suspect.line) is Variation.RANK
        ):
            return _ADVICE["rank"]
        return _ADVICE[suspect.jump.kind if suspect.jump else suspect.role]


def _caught(branch: Branch, visit: int) -> str:
    count = branch.counts[TAKEN]
    if not count:
        return "raised nothing"
    described = sorted((it for it in branch.turns if it.caught), key=lambda turn: turn.visit != visit)[:1]
    what = next(
        (turn.caught + f", with {turn.values}" * bool(turn.values) for turn in described), "an exception"
    )
    return f"caught {what}" + f"; {count:,} in all" * (count > 1)


def _rounds(branch: Branch, visit: int) -> str:
    """How often a loop ran, in the run that holds this visit."""
    ends = [turn.visit for turn in branch.turns if turn.arm == PASSED]
    begun = max((end for end in ends if end < visit), default=0)
    ended = min((end for end in ends if end >= visit), default=0)
    if not ended:
        return f"went on to round {visit - begun:,}"
    rounds = ended - begun - 1
    return {0: "never ran it", 1: "ran it once", 2: "ran it twice"}.get(rounds, f"ran it {rounds:,} times")


def at_line(frame: Frame, ranks: list[int], text: str, is_certain: bool = True) -> Cause:
    """A cause that needs no comparison of branches."""
    quoted = f", `{frame.source}`" if frame.source else ""
    summary = sentence(f"at {place(frame)}{quoted}, {rank_list(ranks)} {text}")
    return Cause(
        frame.file, frame.line, frame.source, summary, is_certain, frame.function, [Path(ranks, text)]
    )
