"""A recording fit to share: no source lines, locals or host names, and no text that could quote them."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import pairwise

from nbflight.protocol.states import RankState
from nbflight.recording.backends import PEER_GONE, TIMED_OUT
from nbflight.recording.model import Frame, Job, Recording, Stack
from nbflight.recording.user_code import NBFLIGHT_FOLDERS, TORCH_FOLDERS, is_user_frame, user_frame

NOTE = "Source lines, locals, host names, folders and the text of errors were left out for sharing."
_EXCEPTION = re.compile(r"[A-Za-z_][\w.]*(?=:|$)")
_ENDING = re.compile(r"killed by SIG[A-Z0-9]+|exit(ed)? (with )?(code|status) -?\d+")
_MAX_FOLDERS = 16
_SPECIAL_FILE = re.compile(r"<[\w. -]*>")
_PYTHON = re.compile(r"python3[.\dt]*")
_INDUCTOR = "torchinductor_"
_INSTALLED = ("site-packages", "dist-packages")
_LIBRARIES = (
    "torch|torchvision|torchtitan|triton|numpy|cupy|cupyx|lightning|pytorch_lightning|transformers|accelerate"
    "|datasets|deepspeed|megatron|ray|IPython|ipykernel|tornado|traitlets|zmq|nest_asyncio|nbflight"
)
# A library may be run from its source tree, among the user's folders. The diagnosis looks for these.
_KNOWN_FOLDERS = {
    *_INSTALLED,
    *f"{_LIBRARIES}|lib|bin|fsdp|tensor|parallel|algorithms|data|{TORCH_FOLDERS}|{NBFLIGHT_FOLDERS}".split(
        "|"
    ),
}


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
                detail=redact_detail(rank.state, rank.detail),
                stack=redact_stack(rank.stack),
                native_stack=redact_stack(rank.native_stack),
                locals={},
            )
            for rank in recording.ranks
        ],
        stacks=[redact_stack(stack) for stack in recording.stacks],
        changes=[
            change._replace(
                detail=redact_detail(change.state, change.detail), stack=redact_stack(change.stack)
            )
            for change in recording.changes
        ],
        marks=[mark._replace(text="") for mark in recording.marks],
    )


def _job(job: Job) -> Job:
    notes = [NOTE]
    if dropped := sum(note != NOTE for note in job.notes):
        notes.append(f"Notes on what could not be read or recorded were left out too: {dropped}.")
    return replace(job, id="", name="", reason="", notes=notes)


def redact_detail(state: RankState, text: str) -> str:
    """How a process ended, or an exception's type with the stock phrases that mark its rank as a victim."""
    if state is not RankState.RAISED:
        return ending[0] if (ending := _ENDING.search(text)) else ""
    kind = _EXCEPTION.match(text)
    message = text[kind.end() :] if kind else text
    phrases = [found[0] for phrase in (PEER_GONE, TIMED_OUT) if (found := phrase.search(message))]
    return ": ".join(filter(None, [kind[0] if kind else "", ", ".join(phrases)]))


def redact_stack(stack: Stack) -> Stack:
    return tuple(Frame(without_folders(frame.file), frame.line, frame.function) for frame in stack)


@lru_cache(maxsize=4096)
def without_folders(path: str) -> str:
    """Folders name users and projects. Keep only a library's own, as far as they tell it from user code."""
    if special := _SPECIAL_FILE.match(path):
        return special[0]
    *folders, name = posixpath.normpath(path.replace("\\", "/")).split("/")
    parts = ["", *_library_folders(folders[-_MAX_FOLDERS:]), name]
    endings = ["/".join(parts[first:]) for first in reversed(range(len(parts)))]
    endings += [f"site-packages/{name}", f"lib/python3/{name}"]  # Where a dropped folder made the difference.
    return next((ending for ending in endings if _owner(ending) == _owner(path)), name) if path else ""


def _library_folders(folders: list[str]) -> Iterator[str]:
    is_inside_library = False
    for parent, folder in pairwise(["", *folders]):
        is_inside_library |= parent in _INSTALLED and folder in _LIBRARIES.split("|")
        if folder.startswith(_INDUCTOR):
            yield _INDUCTOR  # The user's name follows it.
        elif is_inside_library or folder in _KNOWN_FOLDERS or _PYTHON.fullmatch(folder):
            yield folder


def _owner(path: str) -> tuple[bool, bool]:
    frame = Frame(path, 0, "")
    return is_user_frame(frame), user_frame((frame,)) is None
