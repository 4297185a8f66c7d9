"""One rank is always the last to arrive.

Rank 2 loads its data more slowly, and every step waits for it. The job is healthy; the finding says what
the wait costs.

Fix: even out the work, or look at that rank's disk, CPU and GPU.
"""

import time

gradients = torch.ones(1024, device=device)
for _ in range(25):
    time.sleep(0.15 if rank == 2 else 0.01)
    dist.all_reduce(gradients)
    gradients[0].item()
