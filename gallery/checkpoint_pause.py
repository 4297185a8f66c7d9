"""One rank pauses to save a checkpoint.

After the stall time rank 0 is suspected, since a pause looks like a hang. When it goes on, the suspicion is
withdrawn.
"""

import time

dist.barrier()
if rank == 0:
    time.sleep(7)  # Stands for torch.save to a slow disk.
dist.barrier()
