"""The requests that a notebook sends to its rank kernels, each with the types of its argument and answer."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Generic, TypedDict, TypeVar

from nbflight.errors import FlightError
from nbflight.protocol.checks import Check, Checked, Switch
from nbflight.protocol.recovery import Counts, RankReport, Survey
from nbflight.protocol.replicas import RepairDone

Argument = TypeVar("Argument")
Answer = TypeVar("Answer")


@dataclass(frozen=True)
class Call(Generic[Argument, Answer]):
    """A function that a rank kernel offers. Its argument and its answer travel as JSON."""

    name: str


class Join(TypedDict):
    job_path: str
    rank: int
    world_size: int
    backend: str
    gpu: int | None
    epoch: int  # Above 0, the rank replaces a lost one, and connects to the others in RECOVER.
    timeout: float | None  # The group's, in seconds.


class JoinError(FlightError):
    """A rank could not join its job. The message names the rank."""


class UnusableGpuError(JoinError):
    """This build of torch cannot run on a rank's GPU, as when the GPU or its driver is too old."""


class CellId(TypedDict):
    number: int  # The notebook's execution count.
    id: str  # The front end's.


class CellInfo(CellId):
    """Goes with each ``%%ranks`` cell."""

    source: str
    first_line: int  # Of the code under the magic's line, in the editor.


JOIN = Call[Join, None]("join")
SIT_OUT = Call[CellId, None]("sit_out")  # The cell runs only on other ranks.
COUNTS = Call[None, Counts]("counts")
SURVEY = Call[None, Survey]("survey")
RECOVER = Call[list[Survey], RankReport]("recover")
REPAIR = Call[int, list[RepairDone]]("repair")  # Takes the rank to copy from.
CHECK = Call[None, Checked]("check")
SWITCH_CHECKS = Call[Switch, list[Check]]("switch_checks")
PACK = Call[list[str], None]("pack")  # Takes names. The pickled values come in the reply's buffers.
UNPACK = Call[None, None]("unpack")  # The pickled values go in the request's buffers.
