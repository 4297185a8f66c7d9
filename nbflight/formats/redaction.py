"""A recording fit to share: no source lines, locals or host names, and no text that could quote them."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import pairwise

from nbflight.job.processes import describe_end
from nbflight.protocol.states import RankState
from nbflight.recording.backends import PEER_GONE, TIMED_OUT
from nbflight.recording.control_flow import Branch, Outline
from nbflight.recording.model import Frame, Job, Recording, Stack
from nbflight.recording.user_code import NBFLIGHT_FOLDERS, TORCH_FOLDERS, is_user_frame, user_frame
from nbflight.recording.values import Line, without_text

NOTE = "Source lines, locals, host names, folders and the text of errors were left out for sharing."
_CLASS_NAME = re.compile(r"[A-Za-z_][\w.<>]*")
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
                detail=shareable_detail(rank.state, rank.detail, rank.error_type, rank.returncode),
                error_type=_class_name(rank.error_type),
                stack=redact_stack(rank.stack),
                native_stack=redact_stack(rank.native_stack),
                locals={},
                scopes=(),
                branches=tuple(map(_branch, rank.branches)),
                worker_stack=redact_stack(rank.worker_stack),
                values=rank.values and without_text(rank.values, _line),
            )
            for rank in recording.ranks
        ],
        stacks=[redact_stack(stack) for stack in recording.stacks],
        changes=[
            change._replace(
                detail=shareable_detail(change.state, change.detail, change.error_type, change.returncode),
                error_type=_class_name(change.error_type),
                stack=redact_stack(change.stack),
            )
            for change in recording.changes
        ],
        marks=[mark._replace(text="") for mark in recording.marks],
        outlines={without_folders(file): _outline(outline) for file, outline in recording.outlines.items()},
        parameters={},
    )


def _line(line: Line) -> Line:
    return redact_stack((Frame(*line),))[0] if line[0] else line


def _branch(branch: Branch) -> Branch:
    turns = tuple(turn._replace(values="", caught="") for turn in branch.turns)
    return branch._replace(file=without_folders(branch.file), turns=turns)


def _outline(outline: Outline) -> Outline:
    """Only its shape stays, which is enough to find the line by the branches that were taken."""
    return tuple(
        each._replace(source="", reads=(), sets=(), calls=("",) * bool(each.calls)) for each in outline
    )


def _job(job: Job) -> Job:
    notes = [NOTE]
    if dropped := sum(note != NOTE for note in job.notes):
        notes.append(f"Notes on what could not be read or recorded were left out too: {dropped}.")
    return replace(job, id="", name="", reason="", notes=notes)


def shareable_detail(state: RankState, detail: str, error_type: str, returncode: int | None) -> str:
    """How a process ended, or an exception's class with the backend's phrases that mark it as a victim."""
    if state is not RankState.RAISED:
        return describe_end(returncode) if returncode is not None and detail else ""
    message = detail.removeprefix(error_type)
    phrases = [found[0] for phrase in (PEER_GONE, TIMED_OUT) if (found := phrase.search(message))]
    return ": ".join(filter(None, [_class_name(error_type), ", ".join(phrases)]))


def _class_name(text: str) -> str:
    return text if _CLASS_NAME.fullmatch(text) else ""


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
