"""One rank waits for data, and the wait spreads from group to group.

Rank 3's loader never delivers its fourth batch. Rank 2 waits for it in their pair, and ranks 0 and 1 wait
for both in the world group. Only rank 3 is at fault. The batch could still come, so this is a suspicion.

Fix: look at the line where rank 3 stands. Give the loader a timeout, so that it fails instead of hanging.
"""

import queue

pair, _ = dist.new_subgroups(2, group_desc="tp")
loader = queue.Queue()
for _ in range(3 if rank == 3 else 4):
    loader.put(torch.ones(1024, device=device))

for _ in range(4):
    batch = loader.get()
    dist.all_reduce(batch, group=pair)
    dist.all_reduce(batch)
