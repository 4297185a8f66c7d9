"""What a trial rank tells ``nbflight doctor``. A key is missing if the rank did not get that far."""

from typing import TypedDict


class TrialReport(TypedDict, total=False):
    torch: str
    cuda: str  # The version that torch was built for, or "".
    backends: list[str]
    gpus: str
    gpu_problem: str
    backend: str  # The one that it is trying.
    total: float  # Of an all_reduce of ones.
    job: str  # The folder of its job, or "" if it is not recorded.
