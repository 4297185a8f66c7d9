"""Takes a notebook's ranks through an abort. ``protocol/abort.py`` has the steps of monitor and ranks.

    begin         asks the monitor, which goes through DUMP, HOLD and CUT
    wait_for_end  waits until the monitor is DONE, and notes the ranks that are not FREED
    rebuild       has every rank SURVEY its state, and then RECOVER with all the surveys

``finish`` does the last two, whoever began the abort.
"""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from nbflight.errors import FlightError
from nbflight.job.kinds import NOTEBOOK_RANK
from nbflight.job.messages import AbortReport, RecoveryReport
from nbflight.notebook.abort.lost_ranks import LAST_CHANCE_S, find_lost
from nbflight.notebook.abort.outcome import AbortOutcome, LostRank, describe, describe_failure
from nbflight.notebook.cells import front_end
from nbflight.notebook.kernels.supervisor import Supervisor
from nbflight.notebook.output.printer import stuck_ranks
from nbflight.protocol import requests
from nbflight.protocol.abort import AbortStep
from nbflight.protocol.recovery import RankReport
from nbflight.rank.abort.report import explain_differences, explain_losses

_SLOW_S = 3.0  # After this long the user is told why the abort has not ended.


def begin(supervisor: Supervisor, reason: str) -> None:
    """Begin an abort, unless there is one that the notebook has not finished."""
    supervisor.refresh()
    if supervisor.abort:
        return
    # The request returns only when the abort is done, and the ranks' output must keep coming.
    pool = ThreadPoolExecutor(1)
    request = pool.submit(supervisor.job.client.abort, reason)
    pool.shutdown(wait=False)
    supervisor.until(lambda: supervisor.abort or request.done())
    supervisor.refresh()
    if not supervisor.abort:
        request.result()


def finish(supervisor: Supervisor) -> AbortOutcome:
    """Wait for the abort to end, and rebuild the groups if every rank is free."""
    job = supervisor.job
    abort = wait_for_end(supervisor)
    if abort["ends"]:
        job.ended = True
        outcome = _outcome(supervisor)
    else:
        outcome = rebuild_if_free(supervisor)
    outcome["aborts"].insert(0, abort)
    return outcome


def report(supervisor: Supervisor, outcome: AbortOutcome) -> list[str]:
    """The outcome in lines. The monitor gets them too, so that they do not depend on this cell's output."""
    job = supervisor.job
    lines = describe(outcome)
    reports = outcome["reports"]
    differences = explain_differences([each["models"] for each in reports if "models" in each], NOTEBOOK_RANK)
    with suppress(FlightError):  # The job may have been ended.
        job.client.recovered(
            RecoveryReport(
                report=lines if outcome["aborts"] else None,
                differences=differences + describe_failure(outcome),
                losses=explain_losses(reports),
            )
        )
    job.reported_to = front_end() if outcome["aborts"] else None
    return lines


def wait_for_end(supervisor: Supervisor) -> AbortReport:
    """Moves the job on to the abort's epoch, and sets ``job.lost``. Raises if the abort itself failed."""
    job = supervisor.job

    def is_done() -> bool:
        supervisor.refresh()
        return _latest_abort(supervisor)["phase"] == AbortStep.DONE

    if not supervisor.until(is_done, _SLOW_S):
        supervisor.transcript.say("Aborting. Waiting for every rank to save its state ...", "stdout")
        supervisor.until(is_done)
    abort = _latest_abort(supervisor)
    if abort["error"]:
        job.epoch = abort["epoch"]
        raise FlightError(f"the abort failed: {abort['error']}. `%flight abort` tries again")

    # A restart loses a rank's variables, so one that is only late gets a last chance.
    supervisor.until(
        lambda: all(each["cause"] == "ended" for each in _not_freed(supervisor, abort).values()),
        LAST_CHANCE_S,
    )
    stuck = _not_freed(supervisor, abort)
    freed = [kernel for rank, kernel in job.kernels.items() if rank not in stuck]
    supervisor.until(lambda: not any(kernel.busy for kernel in freed), job.folder.settings.abort_wait)
    job.lost = find_lost(supervisor, [kernel.rank for kernel in freed]) | stuck
    job.epoch = abort["epoch"]
    return abort


def rebuild_if_free(supervisor: Supervisor) -> AbortOutcome:
    lost = list(supervisor.job.lost.values())
    return _outcome(supervisor, lost=lost) if lost else rebuild(supervisor)


def rebuild(supervisor: Supervisor) -> AbortOutcome:
    """Rebuild aborted groups, drop the unfinished training step, and repair the models.

    This also serves without an abort, after a cell that ended in mid-step with no operation open.
    """
    job = supervisor.job
    job.lost = {}
    try:
        surveys = supervisor.call_all(requests.SURVEY, None)
        job.lost = {
            each["rank"]: LostRank(
                rank=each["rank"],
                cause="gpu_failed",
                why=f"CUDA has failed for good in its process ({each['gpu_error']})",
            )
            for each in surveys
            if each["gpu_error"]
        }
        if job.lost:
            return _outcome(supervisor, lost=list(job.lost.values()))
        return _outcome(supervisor, reports=supervisor.call_all(requests.RECOVER, surveys))
    except FlightError as error:
        supervisor.refresh()
        if supervisor.abort:  # Another one began meanwhile.
            return finish(supervisor)
        return _outcome(supervisor, rebuild_error=str(error))


def _latest_abort(supervisor: Supervisor) -> AbortReport:
    abort = supervisor.status["abort"]
    assert abort is not None
    return abort


def _not_freed(supervisor: Supervisor, abort: AbortReport) -> dict[int, LostRank]:
    """The ranks that the monitor has named as stuck, and that have not come free since."""
    freed = {row["rank"] for row in supervisor.status["ranks"] if row["freed_epoch"] >= abort["epoch"]}
    alive = {rank for rank, kernel in supervisor.job.kernels.items() if kernel.returncode is None}
    return {
        rank: LostRank(rank=rank, cause="blocked" if rank in alive else "ended", why=why)
        for rank, why in stuck_ranks(abort).items()
        if rank not in freed & alive
    }


def _outcome(
    supervisor: Supervisor,
    lost: Sequence[LostRank] = (),
    rebuild_error: str = "",
    reports: Sequence[RankReport] = (),
) -> AbortOutcome:
    return AbortOutcome(
        world_size=len(supervisor.job.everyone),
        aborts=[],
        lost=list(lost),
        rebuild_error=rebuild_error,
        reports=list(reports),
    )
