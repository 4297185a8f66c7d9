"""ranks 4, culprits any. Ten files are dealt out to four ranks."""

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank = dist.get_rank()
files = [f"part-{number}" for number in range(10)][rank::4]


def batches():
    for _name in files:  # FAULT
        yield from torch.randn(3, 2, 4)


model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
for batch in batches():  # FAULT
    model(batch).sum().backward()
dist.barrier()
dist.destroy_process_group()
