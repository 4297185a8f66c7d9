"""The parts of Jupyter's messages that the notebook reads from its rank kernels."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypedDict


class _Content(TypedDict):
    msg_type: str
    content: Any  # Jupyter's protocol defines it for each type of message.


class Message(_Content, total=False):
    """Output that was read from a rank's console has only a type and content."""

    metadata: Mapping[str, object]
    buffers: list[memoryview]


class _Status(TypedDict):
    status: str  # "ok" or "error"


class Reply(_Status, total=False):
    payload: list[dict[str, object]]
    # Of a cell that raised.
    ename: str
    evalue: str
    traceback: list[str]
    # Of a call in ``protocol.requests``.
    result: object
    message: str  # Why it failed.
    names_rank: bool  # That message says which rank it is about.
    gpu_is_unusable: bool


class Prompt(TypedDict):
    prompt: str
    password: bool


class Display(TypedDict):
    data: Mapping[str, object]  # By MIME type.
    metadata: Mapping[str, object]
    transient: dict[str, str]
