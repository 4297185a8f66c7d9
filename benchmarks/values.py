"""What the value checks add to a recorded GPT-2 step on one GPU.

    python -m benchmarks.values [--wrap ddp fsdp] [--mode eager compiled] [--batch 32] [--pairs 15]

One process switches the checks on and off in turns of 16 steps, which is their whole cycle. The job is
that of ``benchmarks.gpt``. Its world of one rank has no replicas, so the checks are told that it has.
"""

import argparse
import itertools
import multiprocessing
import statistics
from concurrent.futures import ProcessPoolExecutor

from benchmarks.gpt import Trainer, pinned
from benchmarks.turns import median_of

STEPS = 16


def run(wrap, mode, batch, pairs, gpu_lock, ready):
    import torch
    import torch.distributed as dist

    from nbflight.protocol.checks import CHECKS
    from nbflight.rank import autostart
    from nbflight.rank.pytorch.tap import kernels
    from nbflight.rank.pytorch.values import steps

    steps._is_compared = lambda each, _: each.kind == "ddp"
    autostart.record()
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    kernels.world.switch_checks(CHECKS)
    trainer = Trainer(wrap, mode, batch)

    def milliseconds(checks):
        kernels.world.switch_checks(checks)
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        trainer.step()
        start.record()
        for _ in range(STEPS):
            trainer.step()
        end.record()
        end.synchronize()
        assert kernels.world.checks.training.checks == checks, "the checks have switched themselves off"
        return start.elapsed_time(end) / STEPS

    trainer.step()
    torch.cuda.empty_cache()
    ready.wait()
    with gpu_lock:
        milliseconds(CHECKS)
        with pinned():
            turns = [
                {it: milliseconds(it) for it in ((), CHECKS)[:: 1 - 2 * (at % 2)]} for at in range(pairs)
            ]
        torch.cuda.empty_cache()
    dist.destroy_process_group()
    ratios = [turn[CHECKS] / turn[()] for turn in turns]
    return (
        f"{wrap:4} {mode:8} batch {batch}: {statistics.median(turn[()] for turn in turns):6.1f} ms, "
        f"{median_of(ratios)} with the checks"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--wrap", nargs="+", default=["ddp", "fsdp"], choices=["ddp", "fsdp"])
    parser.add_argument("--mode", nargs="+", default=["eager", "compiled"], choices=["eager", "compiled"])
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--pairs", type=int, default=15)
    options = parser.parse_args()
    cases, context = list(itertools.product(options.wrap, options.mode)), multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(len(cases), context) as pool:
        shared = manager.Lock(), manager.Barrier(len(cases), timeout=600)
        for result in [pool.submit(run, *case, options.batch, options.pairs, *shared) for case in cases]:
            print(result.result(), flush=True)


if __name__ == "__main__":
    main()
