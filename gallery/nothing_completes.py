"""All ranks agree, and nothing completes.

Every rank calls the same all_reduce, and the layer below does not move, as when a switch fails. Here it is
jammed on purpose for about ten seconds. Nothing sets one rank apart, so nobody is blamed.

Fix: look below the program, at the network, the GPUs and the backend's log (`NCCL_DEBUG=INFO`).
"""

import time

values = torch.ones(64, device=device)
dist.all_reduce(values)

if device.type == "cuda":
    torch.cuda._sleep(20_000_000_000)
else:
    # Gloo runs callbacks on its two worker threads. The barrier lets rank 0 add them while there is time.
    side = dist.new_group()
    if rank != 0:
        dist.barrier(side)
    for _ in range(2):
        future = dist.all_reduce(torch.ones(1), async_op=True).get_future()
        if rank == 0:
            future.add_done_callback(lambda _: time.sleep(10))
    if rank == 0:
        dist.barrier(side)

dist.all_reduce(values, op=dist.ReduceOp.MAX)
