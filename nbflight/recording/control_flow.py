"""What a recording holds of the program's control flow: its outline, and which way each branch went."""

from __future__ import annotations

from typing import NamedTuple

LOOPS = ("for", "while")
JUMPS = ("continue", "break", "return", "raise")
PASSED, TAKEN = range(2)  # The arms of a branch. A loop is TAKEN for each round, and PASSED when it ends.


class Statement(NamedTuple):
    """One statement of a source file, or an expression that branches or loops.

    ``first`` to ``last`` are the lines that it controls: the body of a loop or ``def``, the first arm of an
    ``if``, what an ``except`` protects, and what a jump leaves out.
    """

    kind: str  # "if", "except", "assign", "def", or one of LOOPS or JUMPS.
    line: int
    end: int  # Its last line, with its ``else``.
    first: int
    last: int
    function: int  # The line of the ``def`` that holds it, or 0.
    source: str = ""  # Its first line, masked. An assignment has none.
    reads: tuple[str, ...] = ()  # Names such as ``self.stopping``, in its condition, iterable or value.
    sets: tuple[str, ...] = ()  # What it assigns. For a ``def``, its name.
    calls: tuple[str, ...] = ()  # Of an expression: it controls only these calls on its lines.


Outline = tuple[Statement, ...]  # By line.


class Turn(NamedTuple):
    """One visit of a branch."""

    visit: int  # From 1.
    arm: int
    operation: int  # How many operations the rank had issued.
    order: int  # Counts the visits of all branches.
    values: str = ""  # "step = 3, loss = Tensor [] float32". They are kept where the arm is unusual.
    caught: str = ""  # For an ``except``: the exception, and where it was raised.


class Branch(NamedTuple):
    """Which way one statement has gone on one rank, since the start of the cell or the last abort."""

    file: str
    line: int
    counts: tuple[int, int]  # By arm.
    turns: tuple[Turn, ...]  # The first and the latest few of each arm, by visit.
    is_complete: bool = True  # False if it ran too fast to be followed.


FIRST_TURNS, LATEST_TURNS = 3, 6  # How many of each arm are kept.
