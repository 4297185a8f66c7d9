"""The small job under ``mp.spawn``, where each rank calls ``record()`` before or after it joins."""

import sys

import torch.multiprocessing as mp
from job import join, work

import nbflight


def main(rank, port, when, fault="skip"):
    if when == "before":
        nbflight.record()
    device = join(rank, 2, init_method=f"tcp://127.0.0.1:{port}")
    if when == "after":
        nbflight.record()
    work(fault, rank, device)


if __name__ == "__main__":
    mp.spawn(main, sys.argv[1:], nprocs=2)
