"""Every rank reads the whole data set.

The loader has no DistributedSampler, so four ranks compute the same gradient four times.

Fix: pass `sampler=DistributedSampler(data)`, and call its `set_epoch` before each epoch.
"""

torch.manual_seed(0)
loader = torch.utils.data.DataLoader(torch.randn(64, 16), batch_size=8)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(16, 4, device=device))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

for batch in loader:
    optimizer.zero_grad()
    model(batch.to(device)).square().mean().backward()
    optimizer.step()
