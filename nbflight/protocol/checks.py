"""The kinds of value check, and a rank's answer to ``%flight check``."""

from __future__ import annotations

from typing import Literal, TypedDict, get_args

Check = Literal["nonfinite", "diverged", "same_data", "crossed"]
CHECKS: tuple[Check, ...] = get_args(Check)


class Copy(TypedDict):
    """One rank's copy of parameters that should be equal on ``ranks``."""

    identity: str  # The same on every rank.
    name: str
    ranks: list[int]
    is_ddp: bool
    digests: dict[str, str]  # Of every byte of each parameter, by name.


class Checked(TypedDict):
    rank: int
    copies: list[Copy]
    parameters: int  # How many were searched for NaN and inf.
    nonfinite: dict[str, list[str]]  # Names of parameters, by "weights", "gradients" or "optimizer state".


class Switch(TypedDict):
    on: list[Check]
    off: list[Check]
