"""ranks 3, culprits 1. One rank runs the step again after an error late in it."""

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank = dist.get_rank()
failures = [4] if rank == 1 else []


def step(number):
    gradients = torch.ones(16)
    dist.all_reduce(gradients)
    if number in failures:  # FAULT
        failures.remove(number)
        raise torch.OutOfMemoryError("out of memory in the optimizer")


for number in range(8):
    for _ in range(3):
        try:
            step(number)
            break
        except torch.OutOfMemoryError:  # FAULT
            print("retrying")
dist.barrier()
dist.destroy_process_group()
