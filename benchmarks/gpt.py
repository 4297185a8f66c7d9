"""A GPT-2-sized training step on one GPU, in a world of one rank.

FSDP2 skips its collectives in such a world, so its group is told that it has two ranks and each collective is
made on one half: the recorder sees as many calls as in a real job.
"""

import contextlib
import os
import threading
from pathlib import Path

LAYERS, WIDTH, HEADS, VOCABULARY, LENGTH = 12, 768, 12, 50304, 1024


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


class Trainer:
    def __init__(self, wrap, mode, batch):
        import torch

        self.torch = torch
        torch.manual_seed(0)
        model = build(torch)
        if mode == "compiled":
            for block in model[1 : LAYERS + 1]:
                block.compile()
        ddp = torch.nn.parallel.DistributedDataParallel
        self.model = shard(torch, model) if wrap == "fsdp" else ddp(model)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-4, fused=True)
        self.tokens = torch.randint(VOCABULARY, (batch, LENGTH + 1), device="cuda")

    def pause(self):
        """It is called after the forward pass, and after the step."""

    def step(self):
        torch = self.torch
        with torch.autocast("cuda", torch.bfloat16):
            logits = self.model(self.tokens[:, :-1]).flatten(0, 1)
            loss = torch.nn.functional.cross_entropy(logits, self.tokens[:, 1:].flatten())
        self.pause()
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.pause()
        return loss.detach()

    def first_losses(self):
        """In deterministic mode, so that they can be compared exactly."""
        self.torch.use_deterministic_algorithms(True)
        losses = [self.step().item() for _ in range(3)]
        self.torch.use_deterministic_algorithms(False)
        return losses


@contextlib.contextmanager
def pinned():
    """The main thread and autograd's, which take turns, share one core."""
    cores, threads = os.sched_getaffinity(0), [threading.get_native_id()]
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):  # It has ended.
            threads += [int(task.name)] * (task / "comm").read_text().startswith("pt_autograd")
    for thread in threads:
        os.sched_setaffinity(thread, {max(cores)})
    yield
    for thread in threads:
        os.sched_setaffinity(thread, cores)
