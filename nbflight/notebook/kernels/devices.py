"""Chooses the backend and each rank's GPU, with neither torch nor CUDA in the notebook kernel."""

from __future__ import annotations

import os
import runpy
import subprocess
import sys
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from nbflight.errors import ASK_DOCTOR, FlightError
from nbflight.text.phrases import numbers as abridged
from nbflight.text.rank_lists import parse_numbers

_VISIBLE = "CUDA_VISIBLE_DEVICES"
_RANKS_WITHOUT_GPU = 2
_DRIVER_PATIENCE_S = 60
# The driver applies CUDA_VISIBLE_DEVICES itself, with its UUIDs and MIG names. It is asked in another
# process, because forks of a process that has touched it cannot use CUDA.
_COUNT_GPUS = """
import ctypes
cuda, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count))
print(count.value)
"""


@dataclass(frozen=True)
class Placement:
    count: int
    backend: str
    gpus: tuple[int, ...] = ()
    why_gloo: str = ""

    @property
    def shared(self) -> bool:
        return 0 < len(self.gpus) < self.count

    def gpu(self, rank: int) -> int | None:
        """Among those that the ranks see."""
        return rank % len(self.gpus) if self.gpus else None

    def environment(self) -> dict[str, str]:
        """The ranks see only their GPUs, so that LOCAL_RANK counts from 0 and is the device's index too."""
        if self.gpus == tuple(range(len(self.gpus))):
            return {}
        visible = os.environ.get(_VISIBLE, "").split(",") if _VISIBLE in os.environ else None
        return {_VISIBLE: ",".join(visible[gpu].strip() if visible else str(gpu) for gpu in self.gpus)}

    def on_cpu(self, why: str) -> Placement:
        return Placement(self.count, "gloo", why_gloo=why)

    def describe(self) -> str:
        started = f"Started {self.count} rank{'s' * (self.count > 1)}"
        if not self.gpus:
            return f"{started} on Gloo{self.why_gloo and ', since ' + self.why_gloo}."
        gpus = f"GPU{'s' * (len(self.gpus) > 1)} {abridged(sorted(self.gpus))}"
        if self.shared:
            return f"{started} on NCCL. They share {gpus}, so hangs and aborts are real but timings are not."
        return f"{started} on NCCL, on {gpus}."


def place(count: int | None, backend: str, wanted_gpus: str | None) -> Placement:
    has_cuda = _torch_has_cuda()
    if backend == "gloo":
        if wanted_gpus is not None:
            raise FlightError("--gpus needs NCCL; with --backend gloo the ranks run on the CPU")
        return Placement(count or _RANKS_WITHOUT_GPU, "gloo")
    visible = _count_gpus() if has_cuda else 0
    if not visible:
        why = "no GPU is visible" if has_cuda else "this torch was built without CUDA"
        if backend == "nccl" or wanted_gpus is not None:
            raise FlightError(
                f"NCCL cannot be used, since {why}; plain `%flight start` uses Gloo. {ASK_DOCTOR}"
            )
        return Placement(count or _RANKS_WITHOUT_GPU, "gloo", why_gloo=why)
    gpus = list(range(visible)) if wanted_gpus is None else parse_numbers(wanted_gpus, visible, "GPU")
    return Placement(count or len(gpus), "nccl", tuple(gpus[:count]))


def _torch_has_cuda() -> bool:
    spec = find_spec("torch")
    if spec is None or spec.origin is None:
        raise FlightError("the ranks need PyTorch, which this kernel lacks; run `%pip install torch`")
    return bool(runpy.run_path(str(Path(spec.origin).with_name("version.py")))["cuda"])


def _count_gpus() -> int:
    command = [sys.executable, "-I", "-S", "-c", _COUNT_GPUS]
    try:
        return int(
            subprocess.run(command, capture_output=True, timeout=_DRIVER_PATIENCE_S, check=False).stdout or 0
        )
    except subprocess.TimeoutExpired:
        raise FlightError("the CUDA driver does not answer; `--backend gloo` does without it") from None
