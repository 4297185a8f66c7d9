"""Samples a job's ranks, and tells those that are blocked from the rest."""

from __future__ import annotations

import hashlib
import re
import socket
import time
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor

from nbflight.errors import FlightError
from nbflight.formats import limits, scans
from nbflight.formats.pytorch.outlines import outlines_at_hand
from nbflight.protocol.states import RankState
from nbflight.recording.calls import GPU_WAIT, SOME_COLLECTIVE, blocking_call
from nbflight.recording.model import Job, Rank, Recording
from nbflight.scan import discovery, dumps
from nbflight.scan.discovery import Process
from nbflight.scan.sampler import SPAN_S, Sample, watch
from nbflight.text.phrases import rank_list, ranks_do

_MAX_AT_ONCE = 64
_READS_GPU = re.compile(r"\.(item|cpu|tolist|numpy)\(\)|synchronize\(")
_WAITS_FOR_WORK = re.compile(r"\b(\w*(work|handle|req|fut)\w*(\[\w+\])?|async_op=True\))\.wait\(\)")


def scan(pids: Collection[int] = (), ask_for_dumps: bool = False) -> Recording:
    return scan_job(discovery.named(pids) if pids else _the_only_job(), not pids, ask_for_dumps)


def scan_job(found: list[Process], is_whole_host: bool, ask_for_dumps: bool = False) -> Recording:
    """``is_whole_host``: these are all the job's processes here, so a rank that has none has ended."""
    with ThreadPoolExecutor(_MAX_AT_ONCE) as pool:
        watched = [pool.submit(watch, process) for process in found]
    problems = [str(error) for each in watched if (error := each.exception())]
    read = [
        (process, each.result()) for process, each in zip(found, watched, strict=True) if not each.exception()
    ]
    if not read:
        watched[0].result()  # Raises.
    numbers, notes = _number(read)
    recording = _recording(
        dict(zip(numbers, read, strict=True)), notes + problems[:3], is_whole_host and not problems
    )
    by_rank = {rank: process for rank, (process, _) in zip(numbers, read, strict=True)}
    return dumps.with_dumps(recording, by_rank, ask_for_dumps)


def _the_only_job() -> list[Process]:
    jobs = discovery.unrecorded_jobs() or discovery.find_jobs()
    if not jobs:
        raise FlightError(
            "found no rank of yours on this host. Run the scan where the job runs, or give process ids"
        )
    if len(jobs) > 1:
        choices = [
            f"`nbflight scan {' '.join(str(it.pid) for it in job)}` for {job[0].script}" for job in jobs
        ]
        raise FlightError(f"{len(jobs)} jobs are running here. Use {', or '.join(choices)}")
    return jobs[0]


def _number(read: list[tuple[Process, list[Sample]]]) -> tuple[list[int], list[str]]:
    """Each process's rank. One that does not say, as Lightning's first, gets the number that is left."""
    from_environment = [process.rank for process, _ in read]
    from_variables = [samples[0].rank for _, samples in read]
    for stated in (from_environment, from_variables):
        known = {rank for rank in stated if rank is not None and rank < limits.MAX_RANKS}
        left = min(set(range(len(read) + 1)) - known)
        if len(known) == len(read) or (len(known) == len(read) - 1 and stated.count(None) == 1):
            return [left if rank is None else rank for rank in stated], []
    pids = sorted(process.pid for process, _ in read)
    note = f"These processes do not say their ranks, so they are numbered by process id, from {pids[0]}."
    return [pids.index(process.pid) for process, _ in read], [note]


def _recording(
    read: dict[int, tuple[Process, list[Sample]]], notes: list[str], is_whole_host: bool
) -> Recording:
    now_ns = time.time_ns()
    processes = [process for process, _ in read.values()]
    world_size = max(max(read) + 1, *(process.world_size or 0 for process in processes))
    limits.check_count("this job", world_size, limits.MAX_RANKS, "ranks")
    ranks = [Rank(rank, recorded=False) for rank in range(world_size)]
    if is_whole_host and all(process.has_whole_job_here for process in processes):
        ranks = [Rank(rank, state=RankState.EXITED, ended=True) for rank in range(world_size)]
    waits: dict[int, str] = {}
    moving = _moving(read)
    for rank, (process, samples) in read.items():
        ranks[rank] = _rank(rank, process, samples, rank in moving, now_ns)
        if ranks[rank].state is RankState.RUNNING and not ranks[rank].moved_ns:
            waits |= {rank: op} if (op := _blocked_in(process, samples)) else {}
    if not waits:
        progress = f", and {ranks_do(moving, 'is', 'are')} making progress" if moving else ""
        notes.append(f"No rank stayed in one collective for the scan's {SPAN_S:g} s{progress}.")
    elif set(waits.values()) == {GPU_WAIT} and len(waits) == len(read):
        notes.append(
            f"For the scan's {SPAN_S:g} s, {rank_list(waits)} waited for the GPU. A step may be slow."
        )
    first = next((process for process in processes if process.job_key), processes[0])
    key = first.job_key or f"{socket.gethostname()} {first.parent}"
    identity = hashlib.sha256(key.encode(errors="replace")).hexdigest()[:8]
    job = Job(identity, first.script, source="scan", taken_ns=now_ns, stall_after_s=SPAN_S, notes=notes)
    recording = scans.assemble(job, ranks, waits)
    recording.outlines = outlines_at_hand([rank.stack for rank in ranks])
    return recording


def _moving(read: dict[int, tuple[Process, list[Sample]]]) -> set[int]:
    changed = {
        rank for rank, (_, some) in read.items() if len({(it.stack, it.raw_values) for it in some}) > 1
    }
    # A rank that has woken is in a new call at the same line. But NCCL's waits and the GPU's wake by
    # themselves, and these two calls look at the store meanwhile.
    return changed | {
        rank
        for rank, (process, samples) in read.items()
        if samples[-1].sleeps > samples[0].sleeps + 1
        and not process.uses_gpu
        and _blocked_in(process, samples) not in ("", "init_process_group", "new_group")
    }


def _rank(number: int, process: Process, samples: list[Sample], is_moving: bool, now_ns: int) -> Rank:
    last = samples[-1]
    since_ns = now_ns - int(SPAN_S * 1e9)
    return Rank(
        number,
        host=socket.gethostname(),
        pid=process.pid,
        state=RankState.STOPPED if all(it.state in ("T", "t") for it in samples) else RankState.RUNNING,
        since_ns=since_ns,
        stack=last.stack,
        scopes=last.scopes,
        moving_since_ns=since_ns * is_moving,
        moved_ns=now_ns * is_moving,
    )


def _blocked_in(process: Process, samples: list[Sample]) -> str:
    """The operation that the process is blocked in, if it stays where it is. Empty if there is none."""
    stack = samples[-1].stack
    if not stack:
        return ""
    if op := blocking_call(stack):
        return op
    # NCCL's calls return at once. The rank then spins, without the GIL, wherever it next needs the GPU.
    is_spinning = all(sample.state == "R" and not sample.owns_gil for sample in samples)
    is_in_backward = stack[0].function == "_engine_run_backward"
    if process.uses_gpu and (is_spinning or is_in_backward or _READS_GPU.search(stack[0].source)):
        return GPU_WAIT
    is_asleep = all(sample.state == "S" for sample in samples)
    return (
        SOME_COLLECTIVE if is_asleep and (is_in_backward or _WAITS_FOR_WORK.search(stack[0].source)) else ""
    )
