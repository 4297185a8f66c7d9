"""The phrases from which findings are built."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache

from nbflight.recording.model import NONE, Frame, Group, Signature, Stack

_MAX_SPANS = 12
_MAX_SOURCE = 120
TORCH_FOLDERS = (
    "distributed|nn|autograd|utils|optim|cuda|amp|multiprocessing|fx|profiler|futures|jit|_dynamo|_inductor"
    "|_functorch|_subclasses|_library|_prims_common|_higher_order_ops"
)
NBFLIGHT_FOLDERS = "rank|recording|notebook|monitor|cli"
# By what follows the package's name, since users also have folders called torch and nbflight.
_LIBRARY = re.compile(
    rf"(^|/)(torch/(({TORCH_FOLDERS})/|(_\w+|overrides|library|functional)\.py$)|nbflight/({NBFLIGHT_FOLDERS})/"
    r"|cupyx?/|IPython/|ipykernel(/|_launcher)|tornado/|traitlets/|zmq/|nest_asyncio"
    r"|lib/python3[.\dt]*/(?!site-packages|dist-packages))"
    r"|^<(frozen |eval_with_key|string>|unknown>)|/torchinductor_|\.(c|cc|cpp|cu|h|so[.\d]*)$|^(\?\?)?$"
)
_INSTALLED = re.compile(r"(^|/)(site|dist)-packages/(?!nbflight/gallery/)|/bin/[^/.]+$")


def is_user_frame(frame: Frame) -> bool:
    return _ownership(frame.file) == 2


def user_frame(stack: Stack) -> Frame | None:
    """The innermost frame of the user's own code or, failing that, of a package other than PyTorch."""
    best = max(stack, key=lambda frame: _ownership(frame.file), default=None)
    return best if best and _ownership(best.file) else None


@lru_cache(maxsize=4096)
def _ownership(file: str) -> int:
    path = file.replace("\\", "/")
    return 0 if _LIBRARY.search(path) else 1 if _INSTALLED.search(path) else 2


def place(frame: Frame) -> str:
    if frame.cell is not None:
        return f"cell {frame.cell}, line {frame.line}"
    return f"{frame.file.rpartition('/')[2]}:{frame.line}"


def place_with_source(frame: Frame) -> str:
    source = shorten(frame.source.strip(), _MAX_SOURCE)
    return f"{place(frame)}: `{source}`" if source else place(frame)


def shorten(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 3] + "..."


def rank_list(ranks: Iterable[int]) -> str:
    ordered = sorted(set(ranks))
    return (
        f"rank {ordered[0]}" if len(ordered) == 1 else f"ranks {numbers(ordered)}" if ordered else "no rank"
    )


def numbers(ordered: Sequence[int]) -> str:
    """``0-2, 5``. A long list is cut short."""
    runs: list[list[int]] = []
    for number in ordered:
        if runs and number == runs[-1][-1] + 1:
            runs[-1].append(number)
        else:
            runs.append([number])
    shown = [f"{run[0]}-{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs[:_MAX_SPANS]]
    rest = sum(len(run) for run in runs[_MAX_SPANS:])
    return ", ".join(shown) + (f" and {rest:,} more" if rest else "")


def ranks_do(ranks: Iterable[int], singular: str, plural: str) -> str:
    """``rank 2 waits``, ``ranks 0, 1 wait``."""
    distinct = set(ranks)
    return f"{rank_list(distinct)} {singular if len(distinct) == 1 else plural}"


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


def sentence(text: str) -> str:
    return text[:1].upper() + text[1:] + ("" if text.endswith((".", "?", "!")) else ".")


def duration(nanoseconds: float) -> str:
    seconds = nanoseconds / 1e9
    if seconds < 0.9995:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 3:
        return f"{seconds:.1f} s"
    return f"{seconds:.0f} s" if seconds < 120 else f"{seconds / 60:.0f} min"


def harmless(text: str) -> str:
    """One line that cannot move the cursor, recolour a terminal or fail to encode."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
