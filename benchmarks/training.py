"""A GPT-2-sized training step on one GPU, with and without the recorder.

    python -m benchmarks.training [--wrap ddp fsdp] [--mode eager compiled] [--batch 32]

Two processes, one of them recorded, each hold a model and take turns on the GPU, so that drift in its
clock meets both alike. Each is a world of one rank, since ranks that share a GPU measure its time
slices. FSDP2 skips its collectives in such a world, so its group is told that it has two ranks and
each collective is made on the first half: the recorder sees as many calls as in a real job.
"""

import argparse
import itertools
import os
import statistics
import time

from benchmarks.turns import take_turns

LAYERS, WIDTH, HEADS, VOCABULARY, LENGTH = 12, 768, 12, 50304, 1024
TURNS, STEPS = 10, 4


def build(torch):
    nn = torch.nn

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.attend = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
            self.mix = nn.Linear(WIDTH, WIDTH)
            wide = 4 * WIDTH
            self.mlp = nn.Sequential(
                nn.LayerNorm(WIDTH), nn.Linear(WIDTH, wide), nn.GELU(), nn.Linear(wide, WIDTH)
            )

        def forward(self, x):
            heads = self.attend(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
            attended = nn.functional.scaled_dot_product_attention(*heads.unbind(), is_causal=True)
            x = x + self.mix(attended.transpose(1, 2).flatten(2))
            return x + self.mlp(x)

    embed, head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY, bias=False)
    nn.init.normal_(embed.weight, std=0.02)
    head.weight = embed.weight
    return nn.Sequential(embed, *(Block() for _ in range(LAYERS)), nn.LayerNorm(WIDTH), head).cuda()


def shard(torch, model):
    """FSDP2 over a pretend world of two, whose collectives run on the real world of one."""
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import fully_shard
    from torch.testing._internal.distributed.fake_pg import FakeStore  # noqa: F401 - it registers the backend.

    dist = torch.distributed

    class Halves:
        def allocate(self, size, *, dtype, device):
            return torch.empty(size, dtype=dtype, device=device)

    class Gather(Halves):
        def __call__(self, output_tensor, input_tensor, group, async_op=False):
            return dist.all_gather_into_tensor(output_tensor.chunk(2)[1], input_tensor, async_op=async_op)

    class Scatter(Halves):
        def __call__(self, output_tensor, input_tensor, group, op, async_op=False):
            return dist.reduce_scatter_tensor(output_tensor, input_tensor.chunk(2)[0], async_op=async_op)

    c10d = dist.distributed_c10d
    pair, _ = c10d._new_process_group_helper(
        2, 0, [0, 1], "fake", dist.HashStore(), "pair", timeout=c10d.default_pg_timeout
    )
    c10d._world.pg_group_ranks[pair] = {0: 0, 1: 1}
    mesh = DeviceMesh.from_group(pair, "cuda")
    for part in (*model[1 : LAYERS + 1], model):
        fully_shard(part, mesh=mesh)
        part.set_custom_all_gather(Gather())
        part.set_custom_reduce_scatter(Scatter())
    return model


def serve(pipe, recorded, wrap, mode, batch):
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    import torch
    import torch.distributed as dist
    from torch._dynamo.utils import counters

    import nbflight

    if recorded:
        nbflight.record()
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(True)  # So that the losses can be compared exactly.
    torch.utils.deterministic.fill_uninitialized_memory = False
    model = build(torch)
    if mode == "compiled":
        for block in model[1 : LAYERS + 1]:
            block.compile()
    model = shard(torch, model) if wrap == "fsdp" else torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    tokens = torch.randint(VOCABULARY, (batch, LENGTH + 1), device="cuda")
    while pipe.recv():
        issued, began = dist.group.WORLD._get_sequence_number_for_group(), time.perf_counter()
        for _ in range(STEPS):
            with torch.autocast("cuda", torch.bfloat16):
                loss = torch.nn.functional.cross_entropy(
                    model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten()
                )
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        last, seconds = loss.item(), (time.perf_counter() - began) / STEPS
        issued = dist.group.WORLD._get_sequence_number_for_group() - issued
        pipe.send((seconds, last, issued // STEPS, sum(counters["graph_break"].values())))
    dist.destroy_process_group()


def compare(wrap, mode, batch):
    turns = take_turns(serve, [(recorded, wrap, mode, batch) for recorded in (False, True)], TURNS)
    ratio = statistics.median(recorded[0] / bare[0] for bare, recorded in turns)
    bare, recorded = turns[-1]
    print(
        f"{wrap:4} {mode:8} {statistics.median(turn[0][0] for turn in turns) * 1000:6.1f} ms bare, "
        f"{ratio:.4f}x recorded; {recorded[2]} collectives a step; graph breaks {bare[3]} and {recorded[3]}; "
        f"same losses: {all(one[1] == other[1] for one, other in turns)} (last {bare[1]:.3f})",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--wrap", nargs="+", default=["ddp", "fsdp"], choices=["ddp", "fsdp"])
    parser.add_argument("--mode", nargs="+", default=["eager", "compiled"], choices=["eager", "compiled"])
    parser.add_argument("--batch", type=int, default=32)
    options = parser.parse_args()
    for wrap, mode in itertools.product(options.wrap, options.mode):
        compare(wrap, mode, options.batch)
