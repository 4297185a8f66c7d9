"""A GPT-2-sized training step on one GPU, with and without the recorder.

    python -m benchmarks.training [--wrap ddp fsdp] [--mode eager compiled] [--batch 64] [--pairs 60]

One process switches the recorder on and off between turns, since two processes differ by more than it
costs. Another, never recorded, gives the losses and graph breaks to compare with. Each is a world of one
rank, since ranks that share a GPU measure its time slices. FSDP2 skips its collectives in such a world, so
its group is told that it has two ranks and each collective is made on one half: the recorder sees as many
calls as in a real job.

With a small batch the step is bound by the CPU, whose speed drifts. So the turns are short and many, the
training threads are pinned to cores, and the result comes with its 95% confidence interval.
"""

import argparse
import contextlib
import itertools
import math
import multiprocessing
import os
import statistics
import subprocess
import sys
import threading
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

LAYERS, WIDTH, HEADS, VOCABULARY, LENGTH = 12, 768, 12, 50304, 1024
WARMING_STEPS, STEPS = 2, 4
SMALL_BATCH = 8  # All processes fit on the GPU at once, and so can compile at once.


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
        """Of a step, from the GPU's clock. The first steps read each call's source, and fill the queue."""
        start, end = (self.torch.cuda.Event(enable_timing=True) for _ in range(2))
        with pinned():
            for _ in range(WARMING_STEPS):
                self.step()
            start.record()
            for _ in range(STEPS):
                self.step()
            end.record()
            end.synchronize()
        return start.elapsed_time(end) / 1000 / STEPS


@contextlib.contextmanager
def pinned():
    """The main thread and autograd's, which take turns, share one core."""
    cores = os.sched_getaffinity(0)
    tasks = Path("/proc/self/task").iterdir()
    threads = [int(it.name) for it in tasks if (it / "comm").read_text().startswith("pt_autograd")]
    threads.append(threading.get_native_id())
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


def run(recorded, wrap, mode, batch, pairs, gpu_lock, ready):
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    import torch
    import torch.distributed as dist
    from torch._dynamo.utils import counters

    from nbflight.rank import autostart
    from nbflight.rank.pytorch.tap import kernels

    if recorded:
        autostart.record()
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    trainer, turns = Trainer(wrap, mode, batch), []
    with gpu_lock if batch > SMALL_BATCH else contextlib.nullcontext():
        result = {"losses": trainer.first_losses(), "breaks": sum(counters["graph_break"].values())}
        trainer.step()
        torch.cuda.empty_cache()
    ready.wait()
    with gpu_lock:
        issued = dist.group.WORLD._get_sequence_number_for_group()
        trainer.step()
        result["collectives"] = dist.group.WORLD._get_sequence_number_for_group() - issued
        for _ in range(pairs if recorded else 0):
            with_recorder = trainer.seconds()
            assert kernels.world.session.recorder.on
            autostart.disarm()
            turns.append((trainer.seconds(), with_recorder))
            autostart.record()
        del trainer
        torch.cuda.empty_cache()
    dist.destroy_process_group()
    return result | {"turns": turns, "tap": kernels.description}


def report(wrap, mode, bare, recorded):
    ratios = [with_recorder / without for without, with_recorder in recorded["turns"]]
    step_ms = statistics.median(without for without, _ in recorded["turns"]) * 1000
    print(
        f"{wrap:4} {mode:8} {step_ms:6.1f} ms bare, {median_of(ratios)} recorded "
        f"(tap: {recorded['tap']}); {recorded['collectives']} collectives a step; graph breaks "
        f"{bare['breaks']} and {recorded['breaks']}; same losses: {bare['losses'] == recorded['losses']}",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--wrap", nargs="+", default=["ddp", "fsdp"], choices=["ddp", "fsdp"])
    parser.add_argument("--mode", nargs="+", default=["eager", "compiled"], choices=["eager", "compiled"])
    parser.add_argument("--batch", type=int, default=64)
    parser.add_argument("--pairs", type=int, default=60)
    options = parser.parse_args()
    subprocess.run([sys.executable, "-m", "nbflight", "build"], check=True, stdout=subprocess.DEVNULL)
    cases, context = list(itertools.product(options.wrap, options.mode)), multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(2 * len(cases), context) as pool:
        shared = manager.Lock(), manager.Barrier(2 * len(cases), timeout=600)
        runs = {
            case: [
                pool.submit(run, recorded, *case, options.batch, options.pairs, *shared)
                for recorded in (False, True)
            ]
            for case in cases
        }
        for case, pair in runs.items():
            report(*case, *(each.result() for each in pair))


if __name__ == "__main__":
    main()
