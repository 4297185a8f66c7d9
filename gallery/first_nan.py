"""One rank's batch has nothing to learn from.

All labels of one batch are masked, so its loss is 0/0. The gradient all_reduce then gives the NaN to every
rank, and every log shows it at once. Look at the Gradients tab.

Fix: divide by `mask.sum().clamp(min=1)`, or drop such samples.
"""

torch.manual_seed(0)
samples, masks = torch.randn(96, 16), torch.ones(96)
masks[[41, 45]] = 0
data = torch.utils.data.TensorDataset(samples, masks)
loader = torch.utils.data.DataLoader(
    data, 2, sampler=torch.utils.data.DistributedSampler(data, shuffle=False)
)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(16, 1, device=device))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

for batch, mask in loader:
    optimizer.zero_grad()
    errors = model(batch.to(device)).square().flatten() * mask.to(device)
    (errors.sum() / mask.sum()).backward()
    optimizer.step()
