"""One rank is killed.

Rank 2 dies without a word, as when the system runs out of memory. What it recorded outlives it. On Gloo the
others then fail with a closed connection, which is the effect and not the cause.

Fix: find what killed it (`dmesg` names the out-of-memory killer's victims), and restart that rank.
"""

import os
import signal

for step in range(3):
    if (rank, step) == (2, 2):
        os.kill(os.getpid(), signal.SIGKILL)
    loss = torch.ones(1, device=device)
    dist.all_reduce(loss)
    loss.item()
