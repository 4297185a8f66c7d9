"""What it costs to issue one small all_reduce, bare and under each way of recording it.

    python -m benchmarks.enqueue [--backend nccl|gloo] [--turns 15]

One rank, since ranks that share a GPU measure its time slices. Each way has a process of its own, and
they take turns. A turn spans several rounds of the watchdog, whose work competes for the same GIL.
"""

import argparse
import multiprocessing
import os
import statistics
import time

from nbflight.rank.cuda import driver

WAYS = {
    "bare": "no recorder",
    "pytorch": "PyTorch's recorder",
    "pytorch-timed": "PyTorch's recorder, with timing",
    "events": "two timed CUDA events from Python and their reading, recording nothing",
    "nbflight": "nbflight, with stack and timing",
    "nbflight-untimed": "nbflight, NBFLIGHT_TIMING=0",
    "nbflight-default": "nbflight, with PyTorch's recorder left on",
    "dispatcher": "nbflight through the dispatcher, as calls from C++ go",
    "hooks": "empty pre and post hooks (torch 2.14), recording nothing",
}
CALLS = 6000


def serve(pipe, way, backend):
    os.environ["TORCH_FR_BUFFER_SIZE"] = "2000" if way.startswith("pytorch") or "default" in way else "0"
    os.environ["TORCH_NCCL_ENABLE_TIMING"] = "1" if way == "pytorch-timed" else "0"
    os.environ["NBFLIGHT_BUFFER_SIZE"] = "8192"
    os.environ["NBFLIGHT_TIMING"] = "0" if way == "nbflight-untimed" else "1"
    import torch
    import torch.distributed as dist

    import nbflight
    from nbflight.rank.pytorch.tap import kernels

    if way.startswith(("nbflight", "dispatcher")):
        kernels.install(with_fast_path=way != "dispatcher")
        nbflight.record()
    device = torch.device("cuda:0" if backend == "nccl" else "cpu")
    bound = device if backend == "nccl" else None
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1, device_id=bound)
    has_hooks = hasattr(dist.group.WORLD, "register_pre_hook")
    if way == "hooks" and has_hooks:
        dist.group.WORLD.register_pre_hook(1, lambda _: None)
        dist.group.WORLD.register_post_hook(1, lambda _: None)
    tensor = torch.ones(64, device=device)
    can_run = {"hooks": has_hooks, "events": backend == "nccl"}.get(way, True)
    measure = time_between_events if way == "events" else time_calls
    while pipe.recv():
        pipe.send(measure(dist, tensor) if can_run else None)
    dist.destroy_process_group()


def time_calls(dist, tensor):
    began = time.perf_counter()
    for _ in range(CALLS):
        dist.all_reduce(tensor)
    seconds = time.perf_counter() - began
    tensor.sum().item()
    return seconds / CALLS * 1e6


def time_between_events(dist, tensor):
    """The least that timing costs: when each call began and how long it took on the GPU."""
    gpu, starts, ends = driver.gpu(0), [], []
    began = time.perf_counter()
    for _ in range(CALLS):
        starts.append(gpu.record(0, timed=True))
        dist.all_reduce(tensor)
        ends.append(gpu.record(0, timed=True))
    gpu.elapsed_ns(starts[:1] * CALLS, starts)
    gpu.elapsed_ns(starts, ends)
    seconds = time.perf_counter() - began
    tensor.sum().item()
    gpu.spare[True] += starts + ends
    return seconds / CALLS * 1e6


def take_turns(serve, arguments, count):
    """``serve(pipe, *each)`` answers each true message with a result. Returns them, turn by turn."""
    context, pipes, processes = multiprocessing.get_context("spawn"), [], []
    for each in arguments:
        ours, theirs = context.Pipe()
        processes.append(context.Process(target=serve, args=(theirs, *each)))
        processes[-1].start()
        theirs.close()
        pipes.append(ours)
        ours.send(True)  # They all warm up at once.
    for pipe in pipes:
        pipe.recv()
    turns = [[ask(pipe) for pipe in pipes] for _ in range(count)]
    for pipe, process in zip(pipes, processes, strict=True):
        pipe.send(False)
        process.join()
    return turns


def ask(pipe):
    pipe.send(True)
    return pipe.recv()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="nccl", choices=["nccl", "gloo"])
    parser.add_argument("--turns", type=int, default=15)
    options = parser.parse_args()
    turns = take_turns(serve, [(way, options.backend) for way in WAYS], options.turns)
    for index, label in enumerate(WAYS.values()):
        if turns[0][index] is not None:
            times = [turn[index] for turn in turns]
            ratio = statistics.median(turn[index] / turn[0] for turn in turns)
            print(f"{statistics.median(times):6.1f} µs (least {min(times):5.1f}) {ratio:5.2f}x  {label}")


if __name__ == "__main__":
    main()
