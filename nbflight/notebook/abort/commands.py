"""``%flight abort`` and ``%flight restart``, and the recovery before any other use of the ranks."""

from __future__ import annotations

from collections.abc import Sequence

from nbflight.errors import FlightError
from nbflight.notebook.abort import sequence
from nbflight.notebook.abort.lost_ranks import explain_refusal, find_lost
from nbflight.notebook.cells import front_end
from nbflight.notebook.kernels.supervisor import Supervisor
from nbflight.notebook.output.printer import ASKED
from nbflight.text.escaping import printable
from nbflight.text.phrases import rank_list, ranks_do


def prepare(supervisor: Supervisor, ranks: Sequence[int]) -> None:
    """Recover from an abort since the last magic, and raise if one of ``ranks`` cannot take a request."""
    job = supervisor.job
    # Faults and dumps from before this cell are not its own. The view and `%flight why` have them.
    supervisor.shows_verdicts = False
    supervisor.tick(0)
    supervisor.refresh()
    has_failed_gpu = any(each["cause"] == "gpu_failed" for each in job.lost.values())
    if supervisor.abort:
        lines = sequence.report(supervisor, sequence.finish(supervisor))
        supervisor.transcript.say("The job was aborted before this cell. " + "\n".join(lines), "stdout")
    elif job.lost and not (has_failed_gpu or find_lost(supervisor, job.everyone)):
        lines = sequence.report(supervisor, sequence.rebuild(supervisor))
        supervisor.transcript.say("\n".join(["Every rank is free now.", *lines]), "stdout")
    else:
        _remind(supervisor)
    supervisor.shows_verdicts = True
    job.check_running()
    if lost := find_lost(supervisor, ranks):
        raise FlightError(explain_refusal(supervisor, lost))


def _remind(supervisor: Supervisor) -> None:
    """A page that has been reloaded got none of the output of the cell that was running then."""
    job = supervisor.job
    status = supervisor.status
    if job.reported_to not in (None, front_end()):
        lines = ["The last abort's report, in case this page has missed it:", *status["abort_report"]]
        supervisor.transcript.say("\n".join(map(printable, lines)), "stdout")
    elif status["can_dismiss"] and status["diagnosis"]["notices"] and not job.lost:
        lines = ["Still standing (`%flight dismiss` clears this):"]
        supervisor.transcript.say("\n".join(map(printable, lines + status["diagnosis"]["notices"])))
    job.reported_to = None


def abort(supervisor: Supervisor) -> None:
    supervisor.shows_verdicts = False  # The abort's reason has the verdict in it.
    sequence.begin(supervisor, ASKED)
    lines = sequence.report(supervisor, sequence.finish(supervisor))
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
    lines = sequence.report(supervisor, sequence.rebuild_if_free(supervisor))
    restarted = f"Restarted {rank_list(ranks)}, with no variables.{kept}"
    supervisor.transcript.say("\n".join([restarted, *lines]), "stdout")
