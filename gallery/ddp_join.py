"""DDP with Join, on loaders of different lengths.

A rank that has run out of batches stands in for its operations until all have, so nothing is amiss.
"""

model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(16, 4, device=device))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

with model.join():
    for batch in torch.ones(3 + rank, 8, 16, device=device):
        optimizer.zero_grad()
        model(batch).sum().backward()
        optimizer.step()
