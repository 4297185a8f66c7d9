"""One rank's GPU never gets to the operation.

Every rank calls the all_reduce, but on rank 1 it is queued behind a kernel that spins for about ten seconds.
The Python stacks all look alike; only the GPU's own progress tells the ranks apart. This needs NCCL.

Fix: look at what rank 1 launched just before. `CUDA_LAUNCH_BLOCKING=1` makes its stack show the kernel.
"""

assert device.type == "cuda", "this program needs a GPU"
values = torch.ones(64, device=device)

for step in range(2):
    torch.cuda._sleep(20_000_000_000 if (rank, step) == (1, 1) else 1)
    dist.all_reduce(values)
