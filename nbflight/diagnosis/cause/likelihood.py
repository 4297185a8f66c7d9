"""Weighs a suspect by the source and by the ranks' variables, where no trail says which way it went."""

from __future__ import annotations

import re
from collections.abc import Iterator
from enum import IntEnum

from nbflight.diagnosis.cause.parting import site_of
from nbflight.diagnosis.cause.program import Line, Program
from nbflight.diagnosis.cause.suspects import Suspect, setters
from nbflight.recording.control_flow import LOOPS
from nbflight.recording.model import Rank, Recording
from nbflight.recording.user_code import is_user_file, user_frame

LIKELY, STRONG = 40, 75  # Below the first, no cause is given. Below the second, none is certain.
_OF_A_RANK = re.compile(
    r"(?i)(^|[._])(rank|getpid|gethostname|process_index|process_zero|global_zero|main_process)($|[._])"
    r"|(^|\.)_?is_(main|master|chief|primary|leader|root)($|_)"
)
_OF_CHANCE = re.compile(
    r"(^|\.)(random|rand\w*|uniform|bernoulli|time|monotonic|perf_counter|now|exists|is_?file)$"
)
_COUNTING = re.compile(
    r"(?i)(^|[._])(\w*steps?|\w*epochs?|iter(ation)?s?|it|i|idx|index|count|every|interval|freq)($|_)"
)
_SETTINGS = re.compile(
    r"(^|\.)(args|cfg|config|opts?|hparams)\.|(^|\.)(training|world_size|get_world_size|__name__|is_initialized|is_available|[A-Z_0-9]+)$"
)
_PLAIN = (
    "range",
    "len",
    "enumerate",
    "zip",
    "int",
    "min",
    "max",
    "bool",
    "float",
    "abs",
    "tqdm",
    "trange",
    "isinstance",
)
_LOADER_LOOP = re.compile(r"batch|step|load|iter|done")
_AGREEING = re.compile(r"\b(all_reduce|broadcast\w*|all_gather\w*)\(\s*([\w.]+)")
_MAX_DEPTH = 4
_BASES = {"handler": 100, "guard": 50, "jump": 45, "swallow": 52, "loop": 48, "effect": 35}


class Variation(IntEnum):
    """How much a condition can be expected to differ between ranks."""

    NONE = 0  # Constants, settings and counters.
    DATA = 1
    CHANCE = 2  # Random draws, clocks and files.
    RANK = 3


class Weigher:
    def __init__(self, recording: Recording, program: Program) -> None:
        self._ranks = recording.ranks
        self._program = program
        self._variations: dict[tuple[Line, int], Variation] = {}
        frames = set(filter(None, map(user_frame, recording.stacks)))
        # What a collective has made equal cannot part the ranks. By file, function and name.
        self._agreed = {
            (frame.file, program.function_at(frame.file, frame.line), found[2])
            for frame in frames
            if (found := _AGREEING.search(frame.source))
        }

    def weigh(self, suspect: Suspect) -> int:
        line = suspect.line
        weight = _BASES[suspect.role] - 10 * suspect.is_shared - 45 * is_harmless(self._program, suspect)
        lead = self._lead(suspect)
        if suspect.role == "handler" or (
            suspect.jump and suspect.jump.kind == "raise" and not suspect.is_shared
        ):
            return max(weight, _BASES["handler"] - 60 * suspect.is_shared)
        if not is_user_file(line.file):
            return (
                LIKELY + 2 if _LOADER_LOOP.search(" ".join(line.statement.reads + line.statement.sets)) else 0
            )
        if suspect.role == "loop":
            weight += 45 * self.differs(suspect) + {None: 0, -1: 25, 0: -60, 1: -60}[lead]
            return weight - 45 * (self.variation(line) is Variation.NONE and not self.differs(suspect))
        if line.kind == "if":
            weight += (-40, 8, 28, 32)[self.variation(line)] + 10 * self.differs(suspect)
        if lead is not None and suspect.role != "effect":
            weight += _fits_lead(suspect, lead)
        return weight

    def variation(self, line: Line, depth: int = _MAX_DEPTH) -> Variation:
        if (line, depth) not in self._variations:  # Many paths lead to one assignment.
            found = (self._of_name(name, line, depth) for name in line.statement.reads)
            self._variations[line, depth] = max(found, default=Variation.NONE)
        return self._variations[line, depth]

    def _of_name(self, name: str, reader: Line, depth: int) -> Variation:
        if _OF_A_RANK.search(name):
            return Variation.RANK
        if _OF_CHANCE.search(name):
            return Variation.CHANCE
        head = name.partition(".")[0]
        is_agreed = (reader.file, reader.statement.function, head) in self._agreed
        if name in _PLAIN or _SETTINGS.search(name) or is_agreed or self._is_counter(head, reader):
            return Variation.NONE
        only_this = Line(reader.file, reader.statement._replace(reads=(name,)))
        sources = (
            [it for it in setters(self._program, only_this) if it[0].number != reader.number] if depth else []
        )
        found = [self._of_assignment(*source, depth - 1) for source in sources]
        found += self._of_function(name) if depth else []
        return max(found, default=Variation.NONE if _COUNTING.search(name) else Variation.DATA)

    def _of_assignment(self, assignment: Line, guard: Line | None, depth: int) -> Variation:
        own = self.variation(assignment, depth)
        if len(assignment.statement.reads) > 2 and own is not Variation.NONE:
            own = Variation.DATA  # It may be made with the rank or a seed, but differs only as data does.
        is_flag = not assignment.statement.reads and (guard or self._is_called_back(assignment))
        inherited = self.variation(guard, depth) if guard and guard.kind == "if" else Variation.CHANCE
        return max(own, inherited) if is_flag or guard else own

    def _is_called_back(self, assignment: Line) -> bool:
        """True for a flag that is set in a signal handler or the like."""
        return bool(assignment.statement.function) and self._program.function_name(assignment) not in (
            "__init__",
            "main",
        )

    def _of_function(self, name: str) -> Iterator[Variation]:
        """A condition that calls one of the user's functions depends on what that does."""
        for function in self._program.setting("def", [name.rpartition(".")[2]]):
            body = self._program.beside(function.file, function.statement.first)
            words = re.findall(r"[\w.]+", " ".join(it.statement.source for it in body))
            if any(map(_OF_A_RANK.search, words)):
                yield Variation.RANK
            else:
                yield Variation.CHANCE if any(map(_OF_CHANCE.search, words)) else Variation.DATA

    def _is_counter(self, name: str, reader: Line) -> bool:
        loops = self._program.around(reader.file, reader.number)
        return any(name == _counter_of(loop) for loop in loops)

    def differs(self, suspect: Suspect) -> bool:
        """True if something that the statement reads, other than a counter, is known to differ."""
        own, theirs = (self.values(rank, suspect.line) for rank in (suspect.caller.rank, suspect.other.rank))
        shared = [name for name in own.keys() & theirs.keys() if not self._is_counter(name, suspect.line)]
        return any(
            own[name] != theirs[name]
            for name in shared
            if not _OF_A_RANK.search(name) and not _COUNTING.search(name)
        )

    def values(self, rank: int, line: Line) -> dict[str, str]:
        """The rank's present values of what a statement reads."""
        held = self._scope(self._ranks[rank], line)
        reads = line.statement.reads
        return {
            name: text for name, text in held.items() if any(f"{it}.".startswith(f"{name}.") for it in reads)
        }

    def _scope(self, rank: Rank, line: Line) -> dict[str, str]:
        for frame, values in rank.scopes:
            if (
                frame.file == line.file
                and self._program.function_at(frame.file, frame.line) == line.statement.function
            ):
                return values
        return {}

    def _lead(self, suspect: Suspect) -> int | None:
        """Whether the rank without the call is ahead (1), level or behind (-1) in the call's loop."""
        around = self._program.around(suspect.call.file, suspect.call.line)
        loops = (
            [suspect.line]
            if suspect.role == "loop"
            else [it for it in around if it.kind == "for" and it.number <= suspect.line.number]
        )
        for loop in loops[-1:] if suspect.is_final else ():
            name = _counter_of(loop)
            own, theirs = (
                self._scope(self._ranks[it.rank], loop).get(name, "")
                for it in (suspect.caller, suspect.other)
            )
            if own.isdecimal() and theirs.isdecimal():
                return (int(theirs) > int(own)) - (int(theirs) < int(own))
            # Its last call was earlier in the same round, so it had begun that round.
            earlier = range(loop.statement.first, suspect.call.line)
            if any(file == loop.file and line in earlier for file, line in site_of(suspect.other.previous)):
                return 0
        return None


def _counter_of(loop: Line) -> str:
    counts = loop.kind == "for" and not {"range", "enumerate", "trange", "itertools.count"}.isdisjoint(
        loop.statement.reads[:2]
    )
    return loop.statement.sets[0] if counts and loop.statement.sets else ""


def _fits_lead(suspect: Suspect, lead: int) -> int:
    """A rank that skips a round still counts it. One that leaves the loop stops counting."""
    jump = suspect.jump
    if jump is None or jump.kind == "continue":
        return (-35, 5, 25)[lead + 1]
    is_before_call = jump.number < suspect.call.line
    return 25 if lead == (0 if is_before_call else -1) else -35 if jump.kind == "break" else 0


def is_harmless(program: Program, suspect: Suspect) -> bool:
    """True for the parts of a retry, whose loop is left as soon as an attempt succeeds."""
    line = suspect.line
    handlers = (
        [line] if line.kind == "except" else program.within(line, ("except",)) if line.kind in LOOPS else []
    )
    for handler in handlers:
        loops = [it for it in program.around(handler.file, handler.number) if it.kind in LOOPS]
        if loops and (line.kind == "except" or line == loops[-1]):
            exits = program.within(loops[-1], ("break", "return"))
            if any(program.around(each.file, each.number)[-1] == loops[-1] for each in exits):
                return True
    return False
