"""Has NCCL load ``plugin.cpp``, and reads its lists."""

from __future__ import annotations

import ctypes
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from ctypes import c_char, c_int64, c_uint64, c_void_p
from pathlib import Path
from typing import Any, cast

from nbflight.rank.builds import Build
from nbflight.rank.cuda import driver

MAX_CALLS = 8192
MAX_COMMUNICATORS = 4096
VARIABLE = "NCCL_PROFILER_PLUGIN"
BUILD = Build("nbflight_nccl_plugin", Path(__file__).with_suffix(".cpp"), [])
_DRIVER = (
    *("cuStreamGetCtx", "cuCtxPushCurrent_v2", "cuCtxPopCurrent_v2", "cuCtxGetDevice"),
    *("cuEventCreate", "cuEventRecord", "cuEventDestroy_v2"),
)


class Communicator(ctypes.Structure):
    _fields_ = (("number", c_int64), ("id", c_uint64), ("size", c_int64), ("is_claimed", c_int64))


class Call(ctypes.Structure):
    _fields_ = (
        *((name, c_int64) for name in ("number", "launched")),
        ("id", c_uint64),
        *((name, c_int64) for name in ("communicator", "size", "count", "time_ns", "is_captured")),
        *((name, c_int64) for name in ("previous", "device")),
        *((name, c_void_p) for name in ("stream", "event", "own_event", "own_context")),
        *((name, c_char * 32) for name in ("op", "dtype")),
    )


class State(ctypes.Structure):
    _fields_ = (
        *((name, c_int64) for name in ("calls_seen", "calls_read", "communicators_seen", "claims", "is_on")),
        ("driver", c_void_p * len(_DRIVER)),
        ("communicators", Communicator * MAX_COMMUNICATORS),
        ("calls", Call * MAX_CALLS),
    )


def _no_claim(_token: int, _begins: bool) -> None:
    pass


state: State | None = None  # Once it is loaded.
# Begins and ends a claim, by a token: calls into NCCL meanwhile are recorded by a tap, or are nbflight's own.
claim: Callable[[int, bool], object] = _no_claim


@contextmanager
def claiming() -> Iterator[None]:
    token = object()
    try:
        claim(id(token), True)
        yield
    finally:
        claim(id(token), False)


def addresses() -> tuple[int | None, int | None]:
    """Those of ``state`` and ``claim``, for the compiled tap."""
    if state is None:
        return None, None
    return ctypes.addressof(state), ctypes.cast(cast(Any, claim), c_void_p).value


def load() -> str:
    """Returns why the plugin is not in use, or "" once NCCL will load it with its first communicator."""
    global state, claim  # noqa: PLW0603 - NCCL has one plugin in a process.
    if state is not None:
        return ""
    if _has_other_plugin():
        return "another profiler plugin is in use, or plugins are switched off"
    if why := BUILD.why_missing():
        return why
    try:
        library = ctypes.PyDLL(str(BUILD.path))
        loaded = State.in_dll(library, "nbflight_state")
        loaded.driver[:] = driver.addresses(*_DRIVER)
    except OSError as error:
        return f"it cannot be loaded ({error})"
    library.nbflight_claim.argtypes = c_void_p, ctypes.c_int
    state = loaded
    claim = library.nbflight_claim
    os.environ[VARIABLE] = str(BUILD.path)
    return ""


def _has_other_plugin() -> bool:
    """NCCL takes the one that is named, or else the one with the default name, or else the network's."""
    if named := _setting(VARIABLE):
        return Path(named).name != "nbflight_nccl_plugin.so"  # A parent process may have named ours.
    for name in ["libnccl-profiler.so", *_network_plugins()]:
        with suppress(OSError):
            library = ctypes.CDLL(name)
            if any(hasattr(library, f"ncclProfiler_v{version}") for version in range(1, 32)):
                return True
    return False


def _network_plugins() -> list[str]:
    names = [name for name in _setting("NCCL_NET_PLUGIN").split(",") if name]
    return [file for name in names for file in (name, f"libnccl-net-{name}.so")] or ["libnccl-net.so"]


def _setting(name: str) -> str:
    """From the environment, or else from NCCL's configuration files."""
    values = [os.environ.get(name, "")]
    for file in (os.environ.get("NCCL_CONF_FILE") or "~/.nccl.conf", "/etc/nccl.conf"):
        with suppress(OSError, RuntimeError):
            values += re.findall(rf"^{name}=(.*)", Path(file).expanduser().read_text(errors="replace"), re.M)
    return next(filter(None, values), "").strip()
