"""What the recorder costs a rank that does nothing, and its memory over a million operations.

    python -m benchmarks.rank_footprint

One real Gloo rank. Its shapes keep changing, so the recorder cannot rest on what it has seen before.
"""

import time

import psutil
import torch
import torch.distributed as dist

import nbflight

IDLE_S, BLOCKS, OPERATIONS, SHAPES = 20, 5, 200_000, 50_000


def idle_share():
    began = time.process_time()
    time.sleep(IDLE_S)
    return (time.process_time() - began) / IDLE_S


def main():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    bare = idle_share()
    nbflight.record()
    print(f"idle: {bare:.2%} of a core bare, {idle_share():.2%} recorded", flush=True)
    for block in range(1, BLOCKS + 1):
        for count in range(OPERATIONS):
            dist.all_reduce(torch.empty(0, 1 + count % SHAPES))
        megabytes = psutil.Process().memory_info().rss / 1e6
        print(f"after {block * OPERATIONS:9,} operations: {megabytes:.0f} MB", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
