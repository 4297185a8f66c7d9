"""The Python side of the code in ``native``: it names the calls to repeat there, and takes over the rest."""

from __future__ import annotations

import ctypes
import importlib.util
import sys
import sysconfig
import threading
import time
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from nbflight.rank import stacks
from nbflight.rank.builds import Build
from nbflight.rank.cuda import driver
from nbflight.rank.definitions import COLLECTIVES, Counted
from nbflight.rank.nccl import plugin
from nbflight.rank.pytorch.private import c10d
from nbflight.rank.pytorch.tap import size_table
from nbflight.rank.pytorch.tap.calls import Call
from nbflight.rank.pytorch.tap.issuer import Issuer
from nbflight.rank.recorder import TIMED, Operation
from nbflight.recording.model import NONE
from nbflight.recording.ring import layout

if TYPE_CHECKING:
    from nbflight.rank.pytorch.backends.backend import WatchedBackend
    from nbflight.rank.pytorch.backends.groups import WatchedGroup
    from nbflight.rank.pytorch.world import World

_NAME = "nbflight_tap"
_DRIVER = (
    *("cuEventRecord", "cuEventQuery", "cuEventElapsedTime", "cuStreamIsCapturing"),
    *("cuCtxPushCurrent_v2", "cuCtxPopCurrent_v2", "cuThreadExchangeStreamCaptureMode"),
)


@cache
def build() -> Build:
    folder = Path(torch.__file__).parent
    includes = folder / "include", folder / "include/torch/csrc/api/include", sysconfig.get_path("include")
    flags = [
        *("-fvisibility=hidden", "-DNDEBUG", "-fno-plt"),
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        *(f"-isystem{each}" for each in includes),
        *(f"-L{folder / 'lib'}", "-lc10", "-ltorch_cpu", "-ltorch_python"),
    ]
    identity = f"{torch.__version__} {torch.version.git_version} {sys.version}"
    return Build(_NAME, Path(__file__).with_name("native") / "module.cpp", flags, identity)


@cache
def import_build() -> ModuleType:
    spec = importlib.util.spec_from_file_location(_NAME, build().path)
    assert spec is not None
    assert spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def load(is_wanted: bool) -> tuple[ModuleType | None, str]:
    """The compiled module if it is ready, and what ``status`` says of the tap."""
    why = build().why_missing() if is_wanted else "NBFLIGHT_COMPILED is 0"
    try:
        return (None, f"Python, because {why}") if why else (import_build(), "compiled")
    except ImportError as error:
        return None, f"Python, because the compiled one cannot be loaded ({error})"


class Site(NamedTuple):
    """A call from one stack, with one group and one set of arguments."""

    issuer: Issuer
    group: WatchedGroup
    backend: WatchedBackend
    counted: Counted
    signature: tuple[Any, ...]
    positions: tuple[int, int, int]  # Of its definitions in the log.
    flags: int
    is_async: bool
    is_detached: bool
    gpu: driver.Gpu | None
    # What it must post in the SizeTable.
    size: int
    size_codes: list[int]
    size_table: int | None


def _address(memory: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))


class CompiledTap:
    """The compiled code reads the public attributes, and calls the public methods."""

    channel = COLLECTIVES
    size_entries = size_table.ENTRIES
    size_step = size_table.SEQ_STEP
    thread_entry = stacks.THREAD_ENTRY

    def __init__(self, module: ModuleType, world: World) -> None:
        self.world = world
        self.aborter = world.session.aborter
        self.recorder = world.session.recorder
        self.record_raw_calls = world.session.raw_calls.record
        self.kernel_code = stacks.kernel_code()
        self.main_thread = threading.main_thread().ident
        words = _address(self.recorder.ring.words)
        self.head = words + 8 * layout.AT_HEAD
        self.records = words + layout.RECORDS_OFFSET
        self.raw_calls, self.claim = plugin.addresses()
        self.last_key = module.last_key
        self._module = module
        self._gpus: dict[driver.Gpu, object] = {}  # Each with its compiled counterpart.
        native = module.Tap(self)
        self._open: Any = native.open_calls  # None once closed, which other threads may not know yet.
        self.recorder.holder = self
        module.use(native)

    def close(self) -> None:
        self._module.use(None)
        self.recorder.take_over()
        self.recorder.holder = None
        self.recorder.definitions.forget()
        # The garbage collector cannot see that it refers back to this object.
        self._open = None

    def learn(self, key: bytes, issuer: Issuer, call: Call, is_detached: bool, operation: Operation) -> None:
        """The Python tap has issued this call. If it is a usual one, leave its repeats to compiled code."""
        calls = issuer.calls
        if (
            self._open is None
            or call.channel != COLLECTIVES
            or self.world.batching
            or not calls.can_repeat(call)
        ):
            return
        gpu = None if calls.on_host else operation.gpu
        size, keys = calls.even_sizes(call.signature)
        flags = operation.flags & TIMED
        with self.recorder.ring.lock:
            if gpu is not None and gpu not in self._gpus:
                made = self._module.Gpu(gpu, bool(flags), c10d.current_stream, driver.addresses(*_DRIVER))
                self._gpus = {**self._gpus, gpu: made}
            self.recorder.definitions.make_room()
            defined = self.recorder.ring.defined
            if positions := defined.get(operation.site):
                site = Site(
                    issuer=issuer,
                    group=issuer.group,
                    backend=issuer.backend,
                    counted=operation.counted,
                    signature=call.signature,
                    positions=positions,
                    flags=flags,
                    is_async=call.asynchronous,
                    is_detached=is_detached,
                    gpu=gpu,
                    size=size,
                    size_codes=[hash(each) for each in keys],
                    size_table=_address(self.world.size_table.words) if keys else None,
                )
                defined[key] = self._module.site(site, gpu and self._gpus[gpu])

    def has_gpu_work(self) -> bool:
        return (calls := self._open) is not None and bool(calls.has_gpu_work())

    def hand_over_before(self, id_: int, /) -> None:
        if (calls := self._open) is not None:
            calls.hand_over_before(id_)

    def complete(self) -> None:
        """Only the GpuTracker renews an anchor. It gets one operation for that, or all if it is overdue."""
        calls = self._open
        for gpu, native in () if calls is None else self._gpus.items():
            age_ns = time.time_ns() - gpu.anchor_ns if self.world.session.tracker.timed else 0
            if age_ns < 2 * driver.ANCHOR_LIFE_NS:
                is_due = age_ns >= driver.ANCHOR_LIFE_NS
                gpu.anchor_ns = calls.complete_on(native, is_due, gpu.anchor, gpu.anchor_ns)

    @c10d.untraced
    def note_collective(self, site: Site, tensor: torch.Tensor | None) -> None:
        if (checks := self.world.checks) is not None:
            checks.note_collective(site.issuer, site.signature, tensor, sys._getframe())

    @c10d.untraced
    def adopt(
        self,
        site: Site,
        id_: int,
        seq: int,
        issued_ns: int,
        flags: int,
        written: tuple[int, ...],
        stream: int,
        start: driver.Event | None,
        end: driver.Event | None,
        gpu_ns: int,
        boxed_work: object,
    ) -> Operation:
        """Of the last three, it has at most one. It has none while the backend has not yet accepted it."""
        operation = self.recorder.adopt(id_, site.counted, COLLECTIVES, seq, flags, written, issued_ns)
        if site.gpu is None:
            self.recorder.start(operation, issued_ns)
        else:
            self.world.session.tracker.follow(operation, site.gpu, stream, start)
            operation.end = end
            operation.duration = None if gpu_ns == NONE else lambda: gpu_ns
        if boxed_work is not None:
            site.issuer.calls.follow(operation, c10d.Work.unbox(boxed_work), site.is_async)
        return operation

    @c10d.untraced
    def note_accepted(self, site: Site, operation: Operation, boxed_work: object) -> None:
        work = None if boxed_work is None else c10d.Work.unbox(boxed_work)
        site.issuer.note_accepted(operation, work, site.is_async, site.is_detached)

    @c10d.untraced
    def note_raised(self, site: Site, operation: Operation, message: str) -> None:
        site.issuer.note_raised(operation, RuntimeError(message))
