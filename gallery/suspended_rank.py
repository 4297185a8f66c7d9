"""One rank is suspended.

Rank 1 is stopped, as by Ctrl-Z, a debugger or a scheduler. It can say nothing, so nbflight reads its state
from outside.

Fix: let it go on with `kill -CONT` and its process id, from a terminal.
"""

import os
import signal

if rank == 1:
    print(f"kill -CONT {os.getpid()}", flush=True)
    os.kill(os.getpid(), signal.SIGSTOP)
dist.barrier()
