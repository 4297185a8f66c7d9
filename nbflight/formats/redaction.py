"""A recording fit to share: no source lines, locals or host names, and no text that could quote them."""

from __future__ import annotations

import re
from dataclasses import replace
from functools import lru_cache

from nbflight.diagnosis.wording import is_user_frame, user_frame
from nbflight.recording.model import Frame, Job, Recording, Stack
from nbflight.recording.states import RankState

NOTE = "Source lines, locals, host names, folders and the text of errors were left out for sharing."
_EXCEPTION = re.compile(r"[A-Za-z_][\w.]*(?=:|$)")
_ENDING = re.compile(r"killed by SIG[A-Z0-9]+|exit(ed)? (with )?(code|status) -?\d+")
_MAX_FOLDERS = 16


def redact(recording: Recording) -> Recording:
    """Free text is dropped, not searched, since an error or a dump's reason can quote anything."""
    hosts = dict.fromkeys(rank.host for rank in recording.ranks if rank.host)
    stand_ins = {host: f"host-{number}" for number, host in enumerate(hosts, 1)}
    return replace(
        recording,
        job=_job(recording.job),
        ranks=[
            replace(
                rank,
                host=stand_ins.get(rank.host, ""),
                detail=_detail(rank.state, rank.detail),
                stack=_stack(rank.stack),
                native_stack=_stack(rank.native_stack),
                locals={},
            )
            for rank in recording.ranks
        ],
        stacks=[_stack(stack) for stack in recording.stacks],
        changes=[
            change._replace(detail=_detail(change.state, change.detail), stack=_stack(change.stack))
            for change in recording.changes
        ],
        marks=[mark._replace(text="") for mark in recording.marks],
    )


def _job(job: Job) -> Job:
    notes = [NOTE]
    if dropped := sum(note != NOTE for note in job.notes):
        notes.append(f"Notes on what could not be read or recorded were left out too: {dropped}.")
    return replace(job, id="", name="", reason="", notes=notes)


def _detail(state: RankState, text: str) -> str:
    """The type of an exception, or how a process ended."""
    kept = _EXCEPTION.match(text) if state is RankState.RAISED else _ENDING.search(text)
    return kept[0] if kept else ""


def _stack(stack: Stack) -> Stack:
    return tuple(Frame(without_folders(frame.file), frame.line, frame.function) for frame in stack)


@lru_cache(maxsize=4096)
def without_folders(path: str) -> str:
    """Folders name users and hosts. Keep only those that tell a library's frame from the user's."""
    parts = path.replace("\\", "/").split("/")[-_MAX_FOLDERS:]
    endings = ("/".join(parts[first:]) for first in reversed(range(len(parts))))
    return next((ending for ending in endings if _owner(ending) == _owner(path)), parts[-1])


def _owner(path: str) -> tuple[bool, bool]:
    frame = Frame(path, 0, "")
    return is_user_frame(frame), user_frame((frame,)) is None
