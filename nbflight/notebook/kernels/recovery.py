"""Gets the ranks ready for a cell: at the start, after an abort, and when one must be replaced."""

from __future__ import annotations

import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from nbflight.errors import FlightError
from nbflight.job.processes import describe_end
from nbflight.notebook.kernels.supervisor import Supervisor
from nbflight.notebook.output.printer import ASKED, abort_lines, stuck_lines, stuck_ranks
from nbflight.rank.abort.report import explain
from nbflight.text.phrases import numbers, rank_list, ranks_do, sentence

_UNANSWERING = {"stopped": "its process is suspended", "gil": "it holds the GIL"}
_GPU_FAILED = "CUDA has failed for good in its process"
_BRIEFLY_S = 1.0
_SLOW_S = 3.0
_LAST_CHANCE_S = 3.0


def launch(watch: Supervisor, ranks: Sequence[int]) -> None:
    interrupts = watch.interrupts
    for rank in ranks:
        watch.job.launch(rank)
    watch.finish([watch.job.kernels[rank] for rank in ranks], lambda: watch.interrupts > interrupts)


def prepare(watch: Supervisor, ranks: Sequence[int]) -> None:
    """Deal with what has happened since the last magic, and see that these ranks can take a request."""
    job = watch.job
    watch.tick(0)
    watch.look()
    has_failed_gpu = any(why.startswith(_GPU_FAILED) for why in job.lost.values())
    if watch.abort:
        watch.transcript.say("The job was aborted. " + "\n".join(conclude(watch)))
    elif job.lost and not (has_failed_gpu or _unusable(watch, job.everyone)):
        watch.transcript.say("\n".join(["Every rank is free now.", *_rebuild(watch)]))
    job.check_running()
    if unusable := _unusable(watch, ranks):
        raise FlightError(_refusal(watch, unusable))


def abort_now(watch: Supervisor) -> None:
    watch.verdicts = False  # The abort's reason has the verdict in it.
    abort(watch, ASKED)
    watch.transcript.say("Aborted. " + "\n".join(conclude(watch)), "stderr" if watch.job.lost else "stdout")


def abort(watch: Supervisor, reason: str) -> None:
    """Begin one, unless one is yet to be dealt with."""
    watch.look()
    if watch.abort:
        return
    # The request returns only when the abort is done, and the ranks' output must keep coming.
    pool = ThreadPoolExecutor(1)
    request = pool.submit(watch.job.client.abort, reason)
    pool.shutdown(wait=False)
    watch.until(lambda: watch.abort or request.done())
    watch.look()
    if not watch.abort:
        request.result()


def conclude(watch: Supervisor) -> list[str]:
    """See the abort through and rebuild the groups if every rank is free. Returns what the user must know."""
    job, state = watch.job, _wait_for_end(watch)
    if state["ends"]:
        job.ended = True
        return [*abort_lines(state), "The ranks have been ended; `%flight start` starts new ones."]
    if job.lost:
        return abort_lines(state) + stuck_lines(job.lost) + [*_hope(watch), offer(watch, list(job.lost))]
    return abort_lines(state) + _rebuild(watch)


def _hope(watch: Supervisor) -> list[str]:
    kernels = watch.job.kernels
    if living := [rank for rank in watch.job.lost if kernels[rank].returncode is None]:
        return [
            f"If {ranks_do(living, 'comes', 'come')} free later, the next cell goes on with nothing lost."
        ]
    return []


def settle(watch: Supervisor) -> list[str]:
    """After a cell that left a training step half done, with no operation open: no abort is needed."""
    return _rebuild(watch)


def restart(watch: Supervisor, ranks: Sequence[int]) -> None:
    job, watch.verdicts = watch.job, False
    for rank in ranks:
        job.end(rank)
    watch.tick(0)
    watch.look()
    others = [rank for rank in job.everyone if rank not in ranks]
    if watch.abort or not job.lost or any(rank not in job.lost for rank in _unusable(watch, others)):
        abort(watch, f"{ranks_do(ranks, 'is', 'are')} being restarted")
        _wait_for_end(watch)
    launch(watch, ranks)
    watch.look()
    kept = " The others have kept theirs." if others else ""
    lines = [f"Restarted {rank_list(ranks)}, with no variables.{kept}"]
    job.lost = _unusable(watch, others)
    lines += [*stuck_lines(job.lost), offer(watch, list(job.lost))] if job.lost else _rebuild(watch)
    watch.transcript.say("\n".join(lines), "stdout")


def _wait_for_end(watch: Supervisor) -> Any:
    job = watch.job

    def done() -> bool:
        watch.look()
        return bool(watch.status["abort"]["phase"] == "done")

    if not watch.until(done, _SLOW_S):
        watch.transcript.say("Aborting. Some ranks are still saving their state, or cannot be freed ...")
        watch.until(done)
    state = watch.status["abort"]
    if state["error"]:
        job.epoch = state["epoch"]
        raise FlightError(f"the abort failed: {state['error']}. `%flight abort` tries again")

    def still_stuck() -> dict[int, str]:
        freed = {row["rank"] for row in watch.status["ranks"] if row["freed_epoch"] >= state["epoch"]}
        alive = {rank for rank, kernel in job.kernels.items() if kernel.returncode is None}
        return {rank: why for rank, why in stuck_ranks(state).items() if rank not in freed & alive}

    # A restart loses a rank's variables, so one that is only late gets a last chance.
    watch.until(
        lambda: all(job.kernels[rank].returncode is not None for rank in still_stuck()), _LAST_CHANCE_S
    )
    stuck = still_stuck()
    freed = [kernel for rank, kernel in job.kernels.items() if rank not in stuck]
    watch.until(lambda: not any(kernel.busy for kernel in freed), job.folder.settings.abort_wait)
    job.epoch, job.lost = state["epoch"], _unusable(watch, [kernel.rank for kernel in freed]) | stuck
    return dict(state)


def _rebuild(watch: Supervisor) -> list[str]:
    watch.job.lost = {}
    try:
        surveys = on_all(watch, "survey")
        watch.job.lost = {
            each["rank"]: f"{_GPU_FAILED} ({each['gpu_error']})" for each in surveys if each["gpu_error"]
        }
        if watch.job.lost:
            return [*stuck_lines(watch.job.lost), offer(watch, list(watch.job.lost))]
        reports = on_all(watch, "recover", surveys=surveys)
    except FlightError as error:
        watch.look()
        if watch.abort:  # Another one came meanwhile.
            return conclude(watch)
        return [f"The groups could not be rebuilt. {sentence(str(error))}", "`%flight abort` tries again."]
    return explain(reports)


def on_all(watch: Supervisor, name: str, **arguments: Any) -> list[Any]:
    """Deaf to interrupts: ranks that stopped half way would be worse off than before."""
    kernels = [kernel for _, kernel in sorted(watch.job.kernels.items())]
    deadline = time.monotonic() + watch.job.folder.settings.rescue_wait
    requests = [kernel.call(name, **arguments) for kernel in kernels]
    watch.finish(kernels, lambda: watch.abort or time.monotonic() > deadline)
    return [request.result for request in requests]


def _unusable(watch: Supervisor, ranks: Sequence[int]) -> dict[int, str]:
    """The ranks that cannot take a request, and why. One that is about to be free is waited for."""
    job = watch.job
    living = [rank for rank in ranks if job.kernels[rank].returncode is None]
    watch.until(
        lambda: not any(_hindrance(watch, rank) for rank in living if rank not in job.lost), _BRIEFLY_S
    )
    idle = [row["rank"] for row in watch.status["ranks"] if row["state"] == "idle" and row["rank"] in living]
    watch.until(lambda: not any(job.kernels[rank].busy for rank in idle), _LAST_CHANCE_S)
    return {rank: why for rank in ranks if (why := _hindrance(watch, rank))}


def _hindrance(watch: Supervisor, rank: int) -> str:
    kernel, states = watch.job.kernels[rank], {row["rank"]: row["state"] for row in watch.status["ranks"]}
    if kernel.returncode is not None:
        return f"its process has ended ({describe_end(kernel.returncode)})"
    if kernel.busy:
        return _UNANSWERING.get(states.get(rank, ""), f"it is still in {kernel.request.what}")
    return _UNANSWERING["stopped"] if states.get(rank) == "stopped" else ""


def _refusal(watch: Supervisor, unusable: dict[int, str]) -> str:
    job = watch.job
    gone = {rank: why for rank, why in unusable.items() if rank in job.lost or not job.kernels[rank].busy}
    if gone:
        reasons = [sentence(f"rank {rank} cannot run anything: {why}") for rank, why in gone.items()]
        return " ".join([*reasons, offer(watch, list(gone))])
    what = job.kernels[min(unusable)].request.what
    busy = sentence(f"{ranks_do(unusable, 'is', 'are')} still in {what}")
    return f"{busy} `%flight abort` frees the ranks and keeps their variables."


def offer(watch: Supervisor, ranks: list[int]) -> str:
    command = f"`%flight restart {','.join(map(str, sorted(ranks)))}`"
    loss = "it, which loses its variables" if len(ranks) == 1 else "them, which loses their variables"
    others = numbers([rank for rank in watch.job.everyone if rank not in ranks]).replace(" ", "")
    kept = f" The others keep theirs, and `%%ranks {others}` can save them first." if others else ""
    return f"{command} replaces {loss}, and rebuilds the groups.{kept}"
