"""What it costs to issue one small all_reduce, bare and under each way of recording it.

    python benchmarks/enqueue.py [--backend nccl|gloo] [--rounds 3]

One rank, since ranks that share a GPU measure its time slices. Each way runs in a process of its own,
and the ways take turns. The time includes the watchdog's work, which competes for the same GIL.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time

WAYS = {
    "bare": "no recorder",
    "pytorch": "PyTorch's recorder",
    "pytorch-timed": "PyTorch's recorder, with timing",
    "nbflight": "nbflight, with stack and timing",
    "nbflight-untimed": "nbflight, NBFLIGHT_TIMING=0",
    "nbflight-default": "nbflight, with PyTorch's recorder left on",
    "dispatcher": "nbflight through the dispatcher, as calls from C++ go",
    "hooks": "empty pre and post hooks (torch 2.14), recording nothing",
}
CALLS, BLOCKS = 5000, 9


def measure(way, backend):
    import torch
    import torch.distributed as dist

    import nbflight

    if way == "dispatcher":
        from nbflight.rank.pytorch import tap

        tap.install(short_cuts=False)
    if way.startswith(("nbflight", "dispatcher")):
        nbflight.record()
    device = torch.device("cuda:0" if backend == "nccl" else "cpu")
    bound = device if backend == "nccl" else None
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1, device_id=bound)
    if way == "hooks":
        if not hasattr(dist.group.WORLD, "register_pre_hook"):
            return float("nan")
        dist.group.WORLD.register_pre_hook(1, lambda _: None)
        dist.group.WORLD.register_post_hook(1, lambda _: None)
    tensor, blocks = torch.ones(64, device=device), []
    for _ in range(BLOCKS):
        began = time.perf_counter()
        for _ in range(CALLS):
            dist.all_reduce(tensor)
        blocks.append((time.perf_counter() - began) / CALLS * 1e6)
        tensor.sum().item()
    dist.destroy_process_group()
    return statistics.median(blocks)


def run(way, backend, folder):
    variables = {"TORCH_FR_BUFFER_SIZE": "2000" if way.startswith("pytorch") or "default" in way else "0"}
    variables["NBFLIGHT_BUFFER_SIZE"], variables["NBFLIGHT_DIR"] = "8192", folder
    variables["NBFLIGHT_TIMING"] = "0" if way == "nbflight-untimed" else "1"
    variables["TORCH_NCCL_ENABLE_TIMING"] = "1" if way == "pytorch-timed" else "0"
    command = [sys.executable, __file__, "--backend", backend, "--way", way]
    done = subprocess.run(command, env=os.environ | variables, stdout=subprocess.PIPE, text=True, check=True)
    return float(done.stdout.split()[-1])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="nccl", choices=["nccl", "gloo"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--way", choices=WAYS, help="measure only this, in this process")
    options = parser.parse_args()
    if options.way:
        print(measure(options.way, options.backend))
        return
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        rounds = [{way: run(way, options.backend, folder) for way in WAYS} for _ in range(options.rounds)]
    times = {way: statistics.median(each[way] for each in rounds) for way in WAYS}
    for way, label in WAYS.items():
        print(f"{times[way]:7.1f} µs {times[way] / times['bare']:5.2f}x  {label}")


if __name__ == "__main__":
    main()
