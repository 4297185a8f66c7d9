"""A training step on one GPU, with and without the recorder.

    python -m benchmarks.training [--wrap ddp fsdp] [--mode eager compiled] [--batch 8] [--rounds 4]

Two processes train the same model, each as a world of one rank, since ranks that share a GPU measure its time
slices. They take turns on one core. Where the step is bound by the CPU, whose speed changes from one step to
the next, they do so twice a step. Shorter turns would flatter the recorder: each one begins with cold caches,
which makes the bare step longer.

Two processes also differ by more than the recorder costs, so they swap roles, and each pair of spans is set
against one with the roles swapped. The result comes with its 95% confidence interval.
"""

import argparse
import gc
import itertools
import math
import os
import statistics
import subprocess
import sys
import time

from benchmarks.gpt import Trainer, pinned
from benchmarks.turns import Baton, median_of, serving

STEPS = 10  # Of a span, which is long enough for what the recorder does once a second.
SETTLING_SPANS, SPANS = 2, 4  # After each swap. A recording's first steps also list the program's tensors.


def span(trainer, baton):
    """The seconds of one step, and whether the GPU had next to nothing left to do once all were issued."""
    with pinned(), baton:
        for _ in range(STEPS):
            trainer.step()
        issued = time.perf_counter()
        trainer.torch.cuda.synchronize()
        behind_s = time.perf_counter() - issued
    step_s = baton.seconds / STEPS
    return step_s, behind_s < step_s / 4


def serve(pipe, is_recorded, baton, wrap, mode, batch):
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    import torch.distributed as dist
    from torch._dynamo.utils import counters

    from nbflight.rank import autostart
    from nbflight.rank.pytorch.tap import kernels

    if is_recorded:
        autostart.record()
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    trainer = Trainer(wrap, mode, batch)
    losses, breaks = trainer.first_losses(), sum(counters["graph_break"].values())
    issued = dist.group.WORLD._get_sequence_number_for_group()
    trainer.step()
    collectives = dist.group.WORLD._get_sequence_number_for_group() - issued
    # A full collection is as long as two steps, and falls in one span or another, recorded or not.
    gc.set_threshold(*gc.get_threshold()[:2], 1 << 30)
    while request := pipe.recv():
        assert is_recorded == bool(kernels.world and kernels.world.session.recorder.on)
        answer = None
        match request:
            case "describe":
                answer = losses, breaks, collectives, kernels.description
            case "bottleneck":
                _, answer = span(trainer, baton)
            case "interleave":
                trainer.pause = baton.pass_on
            case "time":
                answer, _ = span(trainer, baton)
            case "swap":
                autostart.disarm() if is_recorded else autostart.record()
                is_recorded = not is_recorded
        pipe.send(answer)
    dist.destroy_process_group()


def measure(wrap, mode, batch, rounds):
    ratios, bare = [], []
    roles = [(*each, wrap, mode, batch) for each in zip((True, False), Baton.pair(), strict=True)]
    with serving(serve, roles, at_once=True) as ask:
        (losses, breaks, collectives, tap), (bare_losses, bare_breaks, *_) = ask("describe")
        # Otherwise each would also wait for the other's work on the GPU.
        if by_cpu := all(ask("bottleneck")):
            ask("interleave")
        for _ in range(rounds):
            halves = []
            for order in (1, -1):
                halves.append([ask("time")[::order] for _ in range(SETTLING_SPANS + SPANS)][SETTLING_SPANS:])
                ask("swap")
            for first, second in zip(*halves, strict=True):
                ratios.append(math.sqrt(first[0] / first[1] * second[0] / second[1]))
                bare += first[1], second[1]
    return (
        f"{wrap:4} {mode:8} {statistics.median(bare) * 1000:6.1f} ms bare, bound by the "
        f"{'CPU' if by_cpu else 'GPU'}, {median_of(ratios)} recorded (tap: {tap}); {collectives} collectives "
        f"a step; graph breaks {bare_breaks} and {breaks}; same losses: {losses == bare_losses}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--wrap", nargs="+", default=["ddp", "fsdp"], choices=["ddp", "fsdp"])
    parser.add_argument("--mode", nargs="+", default=["eager", "compiled"], choices=["eager", "compiled"])
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=4)
    options = parser.parse_args()
    subprocess.run([sys.executable, "-m", "nbflight", "build"], check=True, stdout=subprocess.DEVNULL)
    for wrap, mode in itertools.product(options.wrap, options.mode):
        print(measure(wrap, mode, options.batch, options.rounds), flush=True)


if __name__ == "__main__":
    main()
