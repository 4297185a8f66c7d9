"""ranks 2, culprits 1. A loader's worker waits for a shard that never comes."""

import time

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader


class Shards:
    def __init__(self, missing):
        self.missing = missing

    def __len__(self):
        return 8

    def __getitem__(self, index):
        if index == self.missing:
            time.sleep(600)  # FAULT
        return torch.ones(2)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    for batch in DataLoader(Shards(5 if dist.get_rank() else -1), num_workers=1):
        dist.all_reduce(batch)
