"""Two ranks both receive before they send.

Each waits for a message that the other sends only afterwards.

Fix: let one of them send first, or hand both operations to `batch_isend_irecv`.
"""

mine, theirs = torch.ones(16, device=device), torch.empty(16, device=device)
if rank in (0, 1):
    dist.recv(theirs, src=1 - rank)
    dist.send(mine, dst=1 - rank)
