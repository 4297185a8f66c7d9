"""Lists the statements that could have made one rank leave out a call which another has made."""

from __future__ import annotations

import builtins
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from nbflight.diagnosis.cause.parting import Parting, Position, site_of
from nbflight.diagnosis.cause.program import Line, Program, holds, is_in_first_arm
from nbflight.recording.control_flow import JUMPS, LOOPS
from nbflight.recording.model import Frame
from nbflight.recording.user_code import is_outside_torch, is_user_file, split_at_thread

# guard: it holds the call. loop: it repeats the call. jump: it holds a jump past the call.
# swallow: it catches what is raised before the call. handler: a rank is inside it.
# effect: it changes what a later call does.
Role = Literal["guard", "loop", "jump", "swallow", "handler", "effect"]
_CALLED_DEPTH = 4
_COMPREHENSIONS = ("<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>")


@dataclass(frozen=True)
class Suspect:
    line: Line
    role: Role
    caller: Position  # The rank that is inside it, or that has made the call which it controls.
    other: Position
    call: Frame  # The line that it controls.
    jump: Line | None = None
    is_shared: bool = False  # Both ranks are past it, so it can only have acted in an earlier round.
    is_final: bool = True  # It comes from the fault's own pair of calls, and not from an earlier pair.
    is_extra: bool = False  # The other rank has never made this call.
    through: Line | None = None  # A library's statement, through which this one acts.


def suspects(program: Program, parting: Parting) -> list[Suspect]:
    found: dict[Line, Suspect] = {}
    for pair in parting.pairs:
        for caller, other in (pair, pair[::-1]):
            for suspect in _of_side(program, caller, other):
                if (
                    suspect.role == "guard"
                    and site_of(caller.stack) in parting.roles
                    and _is_innermost(program, suspect)
                ):
                    continue
                known = found.get(suspect.line)
                if known is None or (known.is_shared and not suspect.is_shared):
                    found[suspect.line] = replace(
                        suspect,
                        is_final=pair is parting.pairs[-1],
                        is_extra=site_of(caller.stack) not in parting.sites[other.rank],
                    )
    return [each for suspect in found.values() for each in _in_users_code(program, suspect)]


def _is_innermost(program: Program, suspect: Suspect) -> bool:
    """True if no other branch lies between the suspect and its call."""
    path = path_of(suspect.caller)
    around = [it for frame, called in path for it in program.around(frame.file, frame.line, called)]
    return [each for each in around if each.kind == "if" and is_user_file(each.file)][-1:] == [suspect.line]


def path_of(position: Position) -> list[tuple[Frame, frozenset[str]]]:
    """The frames outside PyTorch, outermost first, each with the names of the functions just inside it."""
    stack = split_at_thread(position.stack)[0]
    path = []
    for depth, frame in enumerate(stack):
        called = {inner.function for inner in stack[max(depth - _CALLED_DEPTH, 0) : depth]}
        if is_outside_torch(frame.file) and frame.function not in _COMPREHENSIONS:
            path.append((frame, frozenset(called)))
    return path[::-1]


def _of_side(program: Program, caller: Position, other: Position) -> Iterator[Suspect]:
    theirs = path_of(other)
    is_together = True  # Both ranks are in this call of this function.
    repeats = False  # A loop holds this frame.
    for depth, (frame, called) in enumerate(path_of(caller)):
        peer = theirs[depth] if is_together and depth < len(theirs) else None
        is_together = peer is not None and (peer[0].file, peer[0].function) == (frame.file, frame.function)
        beside = peer if is_together else None
        around = program.around(frame.file, frame.line, called)
        for line in around:
            is_shared = beside is not None and _is_in_same_arm(line, frame, *beside)
            if line.kind in LOOPS and not is_shared:
                yield Suspect(line, "loop", caller, other, frame)
            elif line.kind not in LOOPS and (repeats or not is_shared):
                role: Role = "guard" if line.kind == "if" else "handler"
                yield from _with_raise(
                    program, Suspect(line, role, caller, other, frame, is_shared=is_shared)
                )
            repeats |= line.kind in LOOPS
        if caller.is_call:
            for suspect in _skips(program, caller, other, frame):
                skipped = (suspect.jump or suspect.line).statement
                is_shared = beside is not None and skipped.first <= beside[0].line <= skipped.last
                if not is_shared or (repeats and skipped.kind != "break"):
                    yield replace(suspect, is_shared=is_shared)
        is_together = beside is not None and beside[0].line == frame.line


def _is_in_same_arm(line: Line, frame: Frame, peer: Frame, called: frozenset[str]) -> bool:
    statement = line.statement
    is_same = is_in_first_arm(statement, frame.line) == is_in_first_arm(statement, peer.line)
    return holds(statement, peer.line, called) and is_same


def _skips(program: Program, caller: Position, other: Position, frame: Frame) -> Iterator[Suspect]:
    """The jumps past the call's line, and the handlers that swallow an exception from before it."""
    for line in program.beside(frame.file, frame.line):
        statement = line.statement
        if not statement.first <= frame.line <= statement.last:
            continue
        if line.kind == "except" and not _raises_again(program, line):
            yield Suspect(line, "swallow", caller, other, frame)
        elif line.kind in JUMPS and (guard := program.guard_of(line)) and not _is_fatal(program, line):
            yield Suspect(guard, "swallow" if guard.kind == "except" else "jump", caller, other, frame, line)


def _raises_again(program: Program, handler: Line) -> bool:
    return any(program.guard_of(each) == handler for each in program.within(handler, ("raise",)))


def _is_fatal(program: Program, jump: Line) -> bool:
    """True for a ``raise``, unless the user catches a class of their own. Others count where caught."""
    return jump.kind == "raise" and not any(
        _catches_own(each, jump) for each in program.users_lines("except")
    )


def _catches_own(handler: Line, raised: Line) -> bool:
    names = set(handler.statement.reads) & set(raised.statement.reads)
    return any(name not in vars(builtins) for name in names)


def _with_raise(program: Program, suspect: Suspect) -> Iterator[Suspect]:
    """A program that raises an exception of its own class, and catches it, has parted where it raises."""
    raises = [
        it
        for it in program.users_lines("raise")
        if suspect.role == "handler" and _catches_own(suspect.line, it)
    ]
    guards = [(guard, raised) for raised in raises if (guard := program.guard_of(raised))]
    for guard, raised in guards:
        yield replace(
            suspect, line=guard, role="jump", jump=raised, caller=suspect.other, other=suspect.caller
        )
    if not guards:
        yield suspect


def _in_users_code(program: Program, suspect: Suspect) -> Iterator[Suspect]:
    """A library's branch matters only if the user's code sets what it tests."""
    if is_user_file(suspect.line.file) or suspect.role == "loop":
        yield suspect
    if not is_user_file(suspect.line.file) and not suspect.is_shared:
        for _, guard in setters(program, suspect.line):
            if guard is not None:
                yield replace(suspect, line=guard, role="effect", through=suspect.line)


def setters(program: Program, line: Line) -> Iterator[tuple[Line, Line | None]]:
    """The user's assignments to what a statement reads, each with the branch around it."""
    parts = (part for name in line.statement.reads for part in name.split("."))
    for assignment in program.setting("assign", parts):
        if any(
            _is_same(name, line, target, assignment)
            for name in line.statement.reads
            for target in assignment.statement.sets
        ):
            yield assignment, program.guard_of(assignment)


def _is_same(name: str, reader: Line, target: str, writer: Line) -> bool:
    """An attribute may be set through any object, and a variable in its function or at the top level."""
    if "." in target:
        return target.rpartition(".")[2] in name.split(".")[1:]
    scopes = reader.statement.function, writer.statement.function
    is_in_scope = (reader.file == writer.file and scopes[0] == scopes[1]) or 0 in scopes
    return name.partition(".")[0] == target and is_in_scope and is_user_file(reader.file)
