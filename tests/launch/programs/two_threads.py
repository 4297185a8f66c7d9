"""ranks 2, culprits any. A metrics thread reduces on the group that the main thread uses."""

import threading

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank = dist.get_rank()
may_report = threading.Event()


def report():
    may_report.wait()
    dist.all_reduce(torch.ones(2))


reporter = threading.Thread(target=report, daemon=True)
dist.barrier()
for step in range(3):
    if step == 0:
        reporter.start()  # FAULT
    if step == rank:
        may_report.set()
        reporter.join()
    dist.all_reduce(torch.ones(8))
