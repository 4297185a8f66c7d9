"""A GPT-2-sized training step on one GPU, with and without the recorder.

    python -m benchmarks.training [--wrap ddp fsdp] [--mode eager compiled] [--batch 8] [--rounds 2]

Two processes train the same model, each as a world of one rank, since ranks that share a GPU measure its time
slices. FSDP2 skips its collectives in such a world, so its group is told that it has two ranks and each
collective is made on one half: the recorder sees as many calls as in a real job.

With a small batch the step is bound by the CPU, whose speed drifts. So the two take short turns on one core.
Two processes also differ by more than the recorder costs, so they swap roles, and each pair of turns is
set against one with the roles swapped. The result comes with its 95% confidence interval.
"""

import argparse
import contextlib
import itertools
import math
import os
import statistics
import subprocess
import sys
import threading
from pathlib import Path

from benchmarks.turns import serving

LAYERS, WIDTH, HEADS, VOCABULARY, LENGTH = 12, 768, 12, 50304, 1024
STEPS = 3  # Of a turn.
SETTLING_TURNS, TURNS = 6, 18  # After each swap. A recording's first steps also list the program's tensors.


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

    def step(self):
        torch = self.torch
        with torch.autocast("cuda", torch.bfloat16):
            logits = self.model(self.tokens[:, :-1]).flatten(0, 1)
            loss = torch.nn.functional.cross_entropy(logits, self.tokens[:, 1:].flatten())
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.detach()

    def first_losses(self):
        """In deterministic mode, so that they can be compared exactly."""
        self.torch.use_deterministic_algorithms(True)
        losses = [self.step().item() for _ in range(3)]
        self.torch.use_deterministic_algorithms(False)
        return losses

    def seconds(self):
        """Of a step, from the GPU's clock. The first is left out: it warms caches and fills the queue."""
        events = [self.torch.cuda.Event(enable_timing=True) for _ in range(STEPS + 1)]
        with pinned():
            for event in events:
                self.step()
                event.record()
            event.synchronize()
        return events[0].elapsed_time(event) / 1000 / STEPS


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


def median_of(ratios):
    """With its 95% confidence interval, which assumes nothing about their distribution."""
    ratios = sorted(ratios)
    outside = max(math.floor((len(ratios) - 1.96 * math.sqrt(len(ratios))) / 2) - 1, 0)
    return f"{statistics.median(ratios):.4f}x ({ratios[outside]:.4f} to {ratios[-1 - outside]:.4f})"


def serve(pipe, is_recorded, wrap, mode, batch):
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    import torch.distributed as dist
    from torch._dynamo.utils import counters

    from nbflight.rank import autostart
    from nbflight.rank.pytorch.tap import kernels

    if is_recorded:
        autostart.record()
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    trainer = Trainer(wrap, mode, batch)
    losses, breaks = trainer.first_losses(), sum(counters["graph_break"].values())
    issued = dist.group.WORLD._get_sequence_number_for_group()
    trainer.step()
    collectives = dist.group.WORLD._get_sequence_number_for_group() - issued
    while request := pipe.recv():
        if request == "swap":
            autostart.disarm() if is_recorded else autostart.record()
            is_recorded = not is_recorded
        assert is_recorded == bool(kernels.world and kernels.world.session.recorder.on)
        pipe.send(
            trainer.seconds() if request == "time" else (losses, breaks, collectives, kernels.description)
        )
    dist.destroy_process_group()


def measure(wrap, mode, batch, rounds):
    ratios, bare = [], []
    with serving(serve, [(is_recorded, wrap, mode, batch) for is_recorded in (True, False)]) as ask:
        (losses, breaks, collectives, tap), (bare_losses, bare_breaks, *_) = ask("describe")
        for _ in range(rounds):
            halves = []
            for order in (1, -1):
                halves.append([ask("time")[::order] for _ in range(SETTLING_TURNS + TURNS)][SETTLING_TURNS:])
                ask("swap")
            for first, second in zip(*halves, strict=True):
                ratios.append(math.sqrt(first[0] / first[1] * second[0] / second[1]))
                bare += first[1], second[1]
    return (
        f"{wrap:4} {mode:8} {statistics.median(bare) * 1000:6.1f} ms bare, {median_of(ratios)} recorded "
        f"(tap: {tap}); {collectives} collectives a step; graph breaks {bare_breaks} and {breaks}; "
        f"same losses: {losses == bare_losses}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--wrap", nargs="+", default=["ddp", "fsdp"], choices=["ddp", "fsdp"])
    parser.add_argument("--mode", nargs="+", default=["eager", "compiled"], choices=["eager", "compiled"])
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()
    subprocess.run([sys.executable, "-m", "nbflight", "build"], check=True, stdout=subprocess.DEVNULL)
    for wrap, mode in itertools.product(options.wrap, options.mode):
        print(measure(wrap, mode, options.batch, options.rounds), flush=True)


if __name__ == "__main__":
    main()
