"""What it costs to issue one small collective, bare and under each way of recording it.

    python -m benchmarks.enqueue [--backend nccl|gloo] [--turns 15]

One rank, since ranks that share a GPU measure its time slices. Each way has a process of its own, and
they take turns. A turn spans several rounds of the watchdog, whose work competes for the same GIL.
The main threads all use one core, since cores differ in speed. On Gloo the other threads do too, so that
their work counts.
"""

import argparse
import os
import statistics
import subprocess
import sys
import time

from benchmarks.turns import serving

# Each way's settings. PyTorch's own recorder is off unless they say otherwise.
WAYS = {
    "No recorder": None,
    "PyTorch's recorder": {"TORCH_FR_BUFFER_SIZE": "2000"},
    "PyTorch's recorder, timed": {"TORCH_FR_BUFFER_SIZE": "2000", "TORCH_NCCL_ENABLE_TIMING": "1"},
    "nbflight, untimed": {"NBFLIGHT_TIMING": "0"},
    "nbflight, timed": {"NBFLIGHT_TIMING": "1"},
    "nbflight's Python tap, timed": {"NBFLIGHT_TIMING": "1", "NBFLIGHT_COMPILED": "0"},
}
CALLS = ("all_reduce", "broadcast", "async", "async and wait", "functional and wait")
SECONDS = 0.25
DEPTH = 25  # Frames around the call, as in a model.


def calls(torch, tensor):
    dist = torch.distributed
    functional = torch.ops._c10d_functional
    name = dist.group.WORLD.group_name
    return (
        lambda: dist.all_reduce(tensor),
        lambda: dist.broadcast(tensor, 0),
        lambda: dist.all_reduce(tensor, async_op=True),
        lambda: dist.all_reduce(tensor, async_op=True).wait(),
        # What compiled code calls. Like DDP's reducer, it reaches the dispatcher from C++.
        lambda: functional.wait_tensor.default(functional.all_reduce_.default(tensor, "sum", name)),
    )


def serve(pipe, settings, backend):
    os.environ.update({"TORCH_FR_BUFFER_SIZE": "0", "NBFLIGHT_BUFFER_SIZE": "16384"} | (settings or {}))
    import torch
    import torch.distributed as dist

    import nbflight
    from nbflight.rank.pytorch.tap import kernels

    if "NBFLIGHT_TIMING" in os.environ:
        nbflight.record()
    device = torch.device("cuda:0" if backend == "nccl" else "cpu")
    bound = device if backend == "nccl" else None
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1, device_id=bound)
    tensor = torch.ones(64, device=device)
    dist.all_reduce(tensor)  # Threads that start later would inherit the core.
    for thread in [int(each.name) for each in os.scandir("/proc/self/task")] if backend == "gloo" else [0]:
        os.sched_setaffinity(thread, {max(os.sched_getaffinity(0))})
    # Asynchronous calls make PyTorch time all later ones on their group, so they come last.
    each = calls(torch, tensor)
    while (index := pipe.recv()) is not None:
        result = microseconds(each[index], DEPTH)
        torch.cuda.synchronize() if backend == "nccl" else dist.barrier()
        pipe.send(result)
    if "NBFLIGHT_TIMING" in os.environ:
        assert kernels.world.session.recorder.on
        assert bool(kernels.world.compiled) == ("NBFLIGHT_COMPILED" not in os.environ), kernels.description
    dist.destroy_process_group()


def microseconds(call, depth):
    if depth:
        return microseconds(call, depth - 1)
    began, count = time.perf_counter(), 0
    while (seconds := time.perf_counter() - began) < SECONDS:
        for _ in range(100):
            call()
        count += 100
    return seconds / count * 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="nccl", choices=["nccl", "gloo"])
    parser.add_argument("--turns", type=int, default=15)
    options = parser.parse_args()
    subprocess.run([sys.executable, "-m", "nbflight", "build"], check=True, stdout=subprocess.DEVNULL)
    with serving(serve, [(settings, options.backend) for settings in WAYS.values()]) as ask:
        for index, call in enumerate(CALLS):
            turns = [ask(index) for _ in range(options.turns + 1)][1:]
            print(call)
            for at, way in enumerate(WAYS):
                ratio = statistics.median(turn[at] / turn[0] for turn in turns)
                median = statistics.median(turn[at] for turn in turns)
                print(f"{median:8.1f} µs {ratio:5.2f}x  {way}", flush=True)


if __name__ == "__main__":
    main()
