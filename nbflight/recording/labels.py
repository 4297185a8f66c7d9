"""How messages and views name a line, a group and an operation."""

from __future__ import annotations

from nbflight.recording.model import NONE, Frame, Group, Signature
from nbflight.text.phrases import numbers, shorten
from nbflight.text.places import line_name

_MAX_SOURCE = 120


def place(frame: Frame) -> str:
    return line_name(frame.file, frame.line)


def place_with_source(frame: Frame) -> str:
    source = shorten(frame.source.strip(), _MAX_SOURCE)
    return f"{place(frame)}: `{source}`" if source else place(frame)


def group_label(group: Group) -> str:
    """``tp [2, 3]``."""
    name = group.description if group.description not in ("", "undefined") else f"group {group.name}"
    name = "the world group" if name == "default_pg" else shorten(name, _MAX_SOURCE)
    return f"{name} [{numbers(sorted(group.ranks))}]" if group.ranks else name


def operation_label(signature: Signature, seq: int) -> str:
    """``all_reduce #6``, ``recv #2 from rank 1``."""
    label = f"{signature.op} #{seq}" if seq else signature.op
    if signature.op not in ("send", "recv"):
        return label
    peer = "any rank" if signature.peer == NONE else f"rank {signature.peer}"
    tag = f" with tag {signature.tag}" if signature.tag else ""
    return f"{label} {'to' if signature.op == 'send' else 'from'} {peer}{tag}"
