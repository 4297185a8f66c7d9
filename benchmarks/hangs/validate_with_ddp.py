"""ranks 2, culprits any. Rank 0 validates through the DDP wrapper, which broadcasts buffers."""

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank = dist.get_rank()
layers = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))
model = torch.nn.parallel.DistributedDataParallel(layers)


def is_main():
    return rank == 0


def validate():
    with torch.no_grad():
        return model(torch.randn(3, 4)).mean()


for epoch in range(3):
    for _ in range(4):
        model(torch.randn(3, 4)).sum().backward()
    if is_main():  # FAULT
        print(epoch, validate())
    dist.barrier()
dist.destroy_process_group()
