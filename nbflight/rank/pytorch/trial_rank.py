"""One of the two ranks that ``nbflight doctor`` starts. It prints a line of JSON after each step.

python -m nbflight.rank.pytorch.trial_rank RANK STORE_FILE
"""

from __future__ import annotations

import json
import os
import sys
from datetime import timedelta

import torch
import torch.distributed as dist

from nbflight.protocol.trial import TrialReport
from nbflight.rank import autostart, session
from nbflight.rank.environment import rank_environment
from nbflight.rank.pytorch import gpu_trial

_TIMEOUT = timedelta(seconds=60)


def _say(report: TrialReport) -> None:
    print(json.dumps(report), flush=True)


def _try_gpu(rank: int) -> int | None:
    """The index of this rank's GPU, if it has one that works."""
    if not (torch.version.cuda and (count := torch.cuda.device_count())):
        return None
    index = rank % count
    if problem := gpu_trial.why_unusable(index):
        _say({"gpu_problem": problem})
        return None
    major, minor = torch.cuda.get_device_capability(index)
    _say({"gpus": f"{count} x {torch.cuda.get_device_name(index)}, compute capability {major}.{minor}"})
    return index


def main(rank: int, store_file: str) -> None:
    backends = [name for name in ("gloo", "nccl", "mpi") if getattr(dist, f"is_{name}_available", bool)()]
    _say({"torch": str(torch.__version__), "cuda": torch.version.cuda or "", "backends": backends})
    gpu = _try_gpu(rank)
    store = dist.FileStore(store_file, 2)
    store.set_timeout(_TIMEOUT)
    store.set(f"has gpu {rank}", "yes" * (gpu is not None))
    backend = (
        "nccl" if "nccl" in backends and all(store.get(f"has gpu {each}") for each in (0, 1)) else "gloo"
    )
    device = "cuda" if backend == "nccl" else "cpu"
    os.environ.update(rank_environment(backend, rank, torch.cuda.device_count() < 2), LOCAL_WORLD_SIZE="2")
    _say({"backend": backend})
    autostart.record()
    dist.init_process_group(backend, store=store, rank=rank, world_size=2, timeout=_TIMEOUT)
    total = torch.ones(1, device=device)
    dist.all_reduce(total)
    _say({"total": total.item(), "job": "".join(str(each.folder.path) for each in session.active)})
    sys.stdin.read()  # The doctor asks the monitor meanwhile.
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
