"""One rank leaves out a replay of a CUDA graph.

The all_reduce was captured once, and runs at each replay. Rank 1 has no requests in the last step and skips
it, so the others wait. The finding points at the line that captured it. This needs NCCL.

Fix: replay on every rank, with an empty batch if need be. An abort resets the graph, so capture it again.
"""

assert device.type == "cuda", "this program needs a GPU"
values = torch.zeros(64, device=device)
dist.all_reduce(values)

graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    dist.all_reduce(values)

for step in range(3):
    requests = 0 if (rank, step) == (1, 2) else 8
    if requests:
        graph.replay()
    torch.cuda.synchronize()
