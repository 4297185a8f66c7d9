"""``%flight abort`` and ``%flight restart``, and the recovery before any other use of the ranks."""

from __future__ import annotations

from collections.abc import Sequence

from nbflight.errors import FlightError
from nbflight.notebook.abort import sequence
from nbflight.notebook.abort.lost_ranks import explain_refusal, find_lost
from nbflight.notebook.abort.outcome import describe
from nbflight.notebook.kernels.supervisor import Supervisor
from nbflight.notebook.output.printer import ASKED
from nbflight.text.phrases import rank_list, ranks_do


def prepare(supervisor: Supervisor, ranks: Sequence[int]) -> None:
    """Recover from an abort since the last magic, and raise if one of ``ranks`` cannot take a request."""
    job = supervisor.job
    supervisor.tick(0)
    supervisor.refresh()
    has_failed_gpu = any(each["cause"] == "gpu_failed" for each in job.lost.values())
    if supervisor.abort:
        lines = describe(sequence.finish(supervisor))
        supervisor.transcript.say("The job was aborted. " + "\n".join(lines))
    elif job.lost and not (has_failed_gpu or find_lost(supervisor, job.everyone)):
        lines = describe(sequence.rebuild(supervisor))
        supervisor.transcript.say("\n".join(["Every rank is free now.", *lines]))
    job.check_running()
    if lost := find_lost(supervisor, ranks):
        raise FlightError(explain_refusal(supervisor, lost))


def abort(supervisor: Supervisor) -> None:
    supervisor.shows_verdicts = False  # The abort's reason has the verdict in it.
    sequence.begin(supervisor, ASKED)
    lines = describe(sequence.finish(supervisor))
    supervisor.transcript.say("Aborted. " + "\n".join(lines), "stderr" if supervisor.job.lost else "stdout")


def restart(supervisor: Supervisor, ranks: Sequence[int]) -> None:
    job = supervisor.job
    supervisor.shows_verdicts = False
    for rank in ranks:
        job.end(rank)
    supervisor.tick(0)
    supervisor.refresh()
    others = [rank for rank in job.everyone if rank not in ranks]
    # After an abort that lost some ranks, the groups are still aborted, and the other ranks are free.
    if (
        supervisor.abort
        or not job.lost
        or any(rank not in job.lost for rank in find_lost(supervisor, others))
    ):
        sequence.begin(supervisor, f"{ranks_do(ranks, 'is', 'are')} being restarted")
        sequence.wait_for_end(supervisor)
    supervisor.launch(ranks)
    supervisor.refresh()
    job.lost = find_lost(supervisor, others)
    kept = " The others have kept theirs." if others else ""
    lines = describe(sequence.rebuild_if_free(supervisor))
    restarted = f"Restarted {rank_list(ranks)}, with no variables.{kept}"
    supervisor.transcript.say("\n".join([restarted, *lines]), "stdout")
