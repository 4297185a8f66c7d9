"""A small job whose rank 1 goes wrong in the way that the first argument names."""

import os
import signal
import subprocess
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from nbflight.rank.environment import sharing_environment


def join(rank, world_size, **options):
    backend = os.environ.get("JOB_BACKEND", "gloo")
    device = torch.device("cuda:0" if backend == "nccl" else "cpu")
    if backend == "nccl":
        os.environ.update(sharing_environment(rank))
        options["device_id"] = device
    dist.init_process_group(backend, rank=rank, world_size=world_size, **options)
    return device


def step(device, group=None):
    x = torch.ones(4, device=device)
    dist.all_reduce(x, group=group)
    return x[0].item()


def wait_for_file(name):
    while not Path(name).exists():
        time.sleep(0.05)


def use_subprocesses():
    loader = torch.utils.data.DataLoader(range(4), num_workers=1, multiprocessing_context="fork")
    assert sum(batch.item() for batch in loader) == 6
    code = "import os, sys; print(os.environ.get('PYTHONPATH'), 'nbflight' in sys.modules)"
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout


def disagree(rank, device):
    """Both backends complete this with no error."""
    x = torch.ones(4, device=device, dtype=torch.int32 if rank else torch.float32)
    dist.all_reduce(x)
    x.cpu()


def work(fault, rank, device):
    is_first_attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") == "0"
    group = dist.new_group(timeout=timedelta(seconds=6)) if fault == "timeout" else None
    step(device)
    step(device, group)
    if fault == "healthy":
        Path(f"seen-{rank}").write_text(
            f"{sys.argv[1:]} {getattr(sys, 'customized', '')} {use_subprocesses()}"
        )
    if rank == 1 and fault in ("skip", "timeout"):
        wait_for_file("go")
    if rank == 1 and fault == "die" and is_first_attempt:
        os.kill(os.getpid(), signal.SIGKILL)
    step(device, group)
    if fault.startswith("mismatch") and is_first_attempt:
        disagree(rank, device)
        while fault == "mismatch":
            step(device)
    if fault == "skip":
        step(device)
        if rank == 1:
            wait_for_file("go-again")
        step(device)
    dist.destroy_process_group()


if __name__ == "__main__":
    rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    if sys.argv[1] == "healthy" and rank == 0:  # A world of its own, as for converting a checkpoint.
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        dist.destroy_process_group()
    # Each attempt has its own keys, since torchrun's store still holds those of the one before.
    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    store = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
    options = {"store": store} if sys.argv[1] in ("die", "mismatch") else {}
    work(sys.argv[1], rank, join(rank, world_size, **options))
