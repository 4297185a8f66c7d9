"""One rank never reaches init_process_group.

Rank 1 waits for a data set that nobody prepares, and rank 0 waits for it to join. A notebook's ranks have
joined already, so this one is a script: `nbflight run --nproc-per-node 2 gallery/never_joins.py gloo`

Fix: join first, and prepare the data afterwards, between barriers.
"""

import os
import sys
import threading

import torch
import torch.distributed as dist

rank, backend = int(os.environ["RANK"]), sys.argv[1]
data_is_ready = threading.Event()
if rank == 1:
    data_is_ready.wait()

device = torch.device("cuda", rank % torch.cuda.device_count()) if backend == "nccl" else None
dist.init_process_group(backend, device_id=device)
dist.barrier()
