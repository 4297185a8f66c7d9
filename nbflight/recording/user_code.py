"""Tells the user's frames from those of Python, PyTorch and other libraries, by their file names."""

from __future__ import annotations

import re
from functools import lru_cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # `%load_ext` imports this module, and must not load NumPy.
    from nbflight.recording.model import Frame, Stack

# The file of a frame that ends a thread's stack, and has its name. The frames that started it follow.
THREAD = "<thread>"
TORCH_FOLDERS = (
    "distributed|nn|autograd|utils|optim|cuda|amp|multiprocessing|fx|profiler|futures|jit|_dynamo|_inductor"
    "|_functorch|_subclasses|_library|_prims_common|_higher_order_ops"
)
NBFLIGHT_FOLDERS = "rank|recording|notebook|monitor|job|cli"
# By what follows the package's name, since users also have folders called torch and nbflight.
_LIBRARY = re.compile(
    rf"(^|/)(torch/(({TORCH_FOLDERS})/|(_\w+|overrides|library|functional)\.py$)|nbflight/({NBFLIGHT_FOLDERS})/"
    r"|debugpy/|cupyx?/|IPython/|ipykernel(/|_launcher)|tornado/|traitlets/|zmq/|nest_asyncio"
    r"|lib/python3[.\dt]*/(?!site-packages|dist-packages))"
    r"|^<(frozen |eval_with_key|string>|unknown>|thread>)"
    # Inductor names its files by a hash, wherever TORCHINDUCTOR_CACHE_DIR puts them.
    r"|/torchinductor_|/c[a-z2-7]{51}\.py$|\.(c|cc|cpp|cu|h|so[.\d]*)$|^(\?\?)?$"
)
_INSTALLED = re.compile(r"(^|/)(site|dist)-packages/(?!nbflight/gallery/)|/bin/[^/.]+$")


def is_user_frame(frame: Frame) -> bool:
    return is_user_file(frame.file)


def is_user_file(file: str) -> bool:
    return _ownership(file) == 2


def is_outside_torch(file: str) -> bool:
    """True for the user's code and for packages such as Lightning, but not for Python's and PyTorch's."""
    return _ownership(file) > 0


def is_in_debugger(stack: Stack) -> bool:
    return any(
        frame.function in ("interaction", "do_wait_suspend") and frame.file.endswith(("pdb.py", "pydevd.py"))
        for frame in stack
    )


def split_at_thread(stack: Stack) -> tuple[Stack, str, Stack]:
    """A thread's own frames, its name, and the frames that started it. The main thread has no name."""
    at = next((depth for depth, frame in enumerate(stack) if frame.file == THREAD), None)
    return (stack, "", ()) if at is None else (stack[:at], stack[at].function, stack[at + 1 :])


def user_frame(stack: Stack) -> Frame | None:
    """The innermost frame of the user's own code or, failing that, of a package other than PyTorch."""
    best = max(stack, key=lambda frame: _ownership(frame.file), default=None)
    return best if best and _ownership(best.file) else None


@lru_cache(maxsize=4096)
def _ownership(file: str) -> int:
    path = file.replace("\\", "/")
    return 0 if _LIBRARY.search(path) else 1 if _INSTALLED.search(path) else 2
