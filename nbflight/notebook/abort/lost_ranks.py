"""Finds the ranks that cannot take a request, and says why."""

from __future__ import annotations

from collections.abc import Sequence

from nbflight.job.processes import describe_end
from nbflight.notebook.abort.outcome import LostRank, restart_advice
from nbflight.notebook.kernels.supervisor import Supervisor
from nbflight.protocol.states import RankState
from nbflight.text.phrases import ranks_do, sentence

LAST_CHANCE_S = 3.0  # For a rank that seems about to come free.
_BRIEFLY_S = 1.0


def find_lost(supervisor: Supervisor, ranks: Sequence[int]) -> dict[int, LostRank]:
    """Those of ``ranks`` that cannot take a request. It waits a little for one that is about to be free."""
    job = supervisor.job
    living = [rank for rank in ranks if job.kernels[rank].returncode is None]
    supervisor.until(
        lambda: not any(_check(supervisor, rank) for rank in living if rank not in job.lost), _BRIEFLY_S
    )
    idle = [rank for rank in living if _state(supervisor, rank) == RankState.IDLE]
    supervisor.until(lambda: not any(job.kernels[rank].busy for rank in idle), LAST_CHANCE_S)
    return {rank: lost for rank in ranks if (lost := _check(supervisor, rank))}


def explain_refusal(supervisor: Supervisor, lost: dict[int, LostRank]) -> str:
    """Why a command cannot be run on these ranks, and whether an abort or a restart will help."""
    job = supervisor.job
    if need_restart := [rank for rank in lost if rank in job.lost or not job.kernels[rank].busy]:
        reasons = [sentence(f"rank {rank} cannot run anything: {lost[rank]['why']}") for rank in need_restart]
        return " ".join([*reasons, restart_advice(need_restart, job.everyone)])
    what = job.kernels[min(lost)].request.what
    busy = sentence(f"{ranks_do(lost, 'is', 'are')} still in {what}")
    return f"{busy} `%flight abort` frees the ranks and keeps their variables."


def _check(supervisor: Supervisor, rank: int) -> LostRank | None:
    kernel = supervisor.job.kernels[rank]
    if kernel.returncode is not None:
        why = f"its process has ended ({describe_end(kernel.returncode)})"
        return LostRank(rank=rank, cause="ended", why=why)
    state = _state(supervisor, rank)
    if state == RankState.STOPPED:
        why = "its process is suspended"
    elif kernel.busy:
        why = "it holds the GIL" if state == RankState.GIL else f"it is still in {kernel.request.what}"
    else:
        return None
    return LostRank(rank=rank, cause="blocked", why=why)


def _state(supervisor: Supervisor, rank: int) -> RankState:
    return next(
        (row["state"] for row in supervisor.status["ranks"] if row["rank"] == rank), RankState.UNKNOWN
    )
