"""Operations are captured in a CUDA graph.

nbflight sees the all_reduce when it is captured, and cannot see the replays. It says so, and does not take
the captured operation for one that hangs. This needs NCCL.

To debug a hang inside a graph, run the same step without capturing it.
"""

assert device.type == "cuda", "this program needs a GPU"
values = torch.zeros(64, device=device)
dist.all_reduce(values)
torch.cuda.synchronize()

graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    dist.all_reduce(values)
for _ in range(3):
    graph.replay()
dist.all_reduce(values)

torch.cuda.synchronize()
del graph  # NCCL cannot end a communicator while a graph refers to it.
