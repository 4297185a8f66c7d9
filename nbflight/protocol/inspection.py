"""``inspect``: what is asked of the ranks, what each answers, and what the user is shown."""

from __future__ import annotations

from typing import TypedDict


class Inspection(TypedDict):
    expression: str  # Empty for all the variables of the user's frames.
    ranks: list[int] | None  # None for all.
    frame: int  # Counts the user's frames outwards, from 0.
    only_reads: bool  # No code may run, and no string is shown: the request has come from another host.


class RankValue(TypedDict):
    name: str  # "" for an expression.
    place: str  # The function of its frame.
    text: str
    identity: str  # Equal for equal values, also where ``text`` does not show all of them.
    sample: list[float]  # Evenly spaced elements of a tensor.


class Answer(TypedDict):
    question: int
    frames: list[str]  # The user's frames, innermost first, as "train.py:12 in step".
    values: list[RankValue]


class Value(TypedDict):
    ranks: list[int]
    text: str


class Variable(TypedDict):
    name: str
    place: str
    values: list[Value]


class Inspected(TypedDict):
    """`values` is for an expression. Without one, `variables` has those that differ between ranks."""

    values: list[Value]
    variables: list[Variable]
    frames: list[Value]  # Where each rank's chosen frame is.
    depth: int  # How many frames there are to choose from.
    unanswered: list[Value]  # With the reason.
