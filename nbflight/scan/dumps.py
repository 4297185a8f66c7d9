"""The dumps that PyTorch's own recorder has written for a job that is being scanned."""

from __future__ import annotations

import os
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from nbflight.diagnosis.findings import faults
from nbflight.diagnosis.verdict import diagnose
from nbflight.errors import FlightError
from nbflight.formats.loading import load
from nbflight.recording.model import Recording
from nbflight.scan.discovery import Process
from nbflight.text.phrases import duration

_PIPE = "TORCH_NCCL_DEBUG_INFO_PIPE_FILE"
_PREFIXES = ("TORCH_FR_DUMP_TEMP_FILE", "TORCH_NCCL_DEBUG_INFO_TEMP_FILE")
_DUMP_WAIT_S = 15.0
_WRITTEN_S = 0.5  # A dump that has not grown for this long is complete.


def with_dumps(scanned: Recording, ranks: Mapping[int, Process], ask: bool) -> Recording:
    """The dumps with the scan's stacks added, if they show the wait that the scan does. Else the scan."""
    pipes = [
        it.directory / f"{it.environment[_PIPE]}{rank}.pipe"
        for rank, it in ranks.items()
        if _PIPE in it.environment
    ]
    if ask and not _ask(pipes, ranks):
        scanned.job.notes.append(
            f"No new dump came. PyTorch reads its pipe only on NCCL, and if {_PIPE} is set."
        )
    elif pipes and not ask:
        scanned.job.notes.append("With --ask-for-dumps, PyTorch's own recorder adds each operation.")
    if not (files := _written(ranks, 0)):
        return scanned
    try:
        dumped = load(*files)
    except FlightError as error:
        scanned.job.notes.append(f"PyTorch's dumps are left out: {error}.")
        return scanned
    blocked = set(scanned.operations["rank"].tolist())
    waiting = {rank for finding in faults(diagnose(dumped)) for rank in finding.waiting or finding.culprits}
    is_whole = dumped.world_size == scanned.world_size == len(ranks)
    age = duration((time.time() - min(file.stat().st_mtime for file in files)) * 1e9)
    if not (is_whole and waiting and waiting <= blocked):
        scanned.job.notes.append(
            f"PyTorch wrote dumps to {files[0].parent} {age} ago. `nbflight analyze` reads them."
        )
        return scanned
    dumped.ranks = [
        replace(own, host=it.host, pid=it.pid, state=it.state, stack=it.stack, scopes=it.scopes)
        for own, it in zip(dumped.ranks, scanned.ranks, strict=True)
    ]
    dumped.outlines |= scanned.outlines
    dumped.job.name = scanned.job.name
    dumped.job.notes.append(
        f"The operations are from the dumps that PyTorch wrote to {files[0].parent} {age} ago."
    )
    return dumped


def _ask(pipes: list[Path], ranks: Mapping[int, Process]) -> bool:
    """Returns True once the ranks have dumped."""
    asked_at = time.time() - 0.1
    asked = 0
    for pipe in filter(Path.is_fifo, pipes):
        with suppress(OSError), os.fdopen(os.open(pipe, os.O_WRONLY | os.O_NONBLOCK), "wb", 0) as stream:
            asked += stream.write(b"1")
    while asked and time.time() < asked_at + _DUMP_WAIT_S:
        files = _written(ranks, asked_at)
        if len(files) >= asked and all(time.time() - file.stat().st_mtime > _WRITTEN_S for file in files):
            break
        time.sleep(0.1)
    return bool(_written(ranks, asked_at))


def _written(ranks: Mapping[int, Process], since: float) -> list[Path]:
    """Files from before a process began are of an earlier job."""
    found = []
    for rank, process in ranks.items():
        environment = process.environment
        cache = environment.get("XDG_CACHE_HOME") or f"{environment.get('HOME', '')}/.cache"
        defaults = f"{cache}/torch/comm_lib_trace_rank_", "/tmp/nccl_trace_rank_"
        prefixes = [environment[name] for name in _PREFIXES if name in environment][:1] or defaults
        files = (process.directory / f"{prefix}{rank}" for prefix in prefixes)
        found += [it for it in files if it.is_file() and it.stat().st_mtime > max(since, process.started)][:1]
    return found
