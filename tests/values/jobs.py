"""Small training jobs with random features, for four ranks. Each is healthy unless it is given a fault."""

import contextlib
import random
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, post_localSGD_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

WIDTH = 8
_meshes = {}


@dataclass(frozen=True)
class Fault:
    kind: str = ""
    rank: int = -1
    step: int = 0  # From 1.

    def hits(self, kind, step):
        return (self.kind, self.rank, self.step) == (kind, dist.get_rank(), step)


class Net(nn.Module):
    def __init__(self, norm=False, dropout=False):
        super().__init__()
        self.up = nn.Linear(WIDTH, 16)
        self.middle = nn.Sequential(*[nn.BatchNorm1d(16)] * norm, nn.GELU(), *[nn.Dropout(0.1)] * dropout)
        self.down = nn.Linear(16, WIDTH)

    def forward(self, x, mask=None):
        y = self.down(self.middle(self.up(x)))
        return y if mask is None else y * (y + mask).softmax(-1)


class Sum(torch.autograd.Function):
    """The all_reduce of hand-written tensor parallelism."""

    @staticmethod
    def forward(_, x):
        dist.all_reduce(x := x.clone())
        return x

    @staticmethod
    def backward(_, gradient):
        return gradient


class Exchange(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        dist.all_to_all_single(out := torch.empty_like(x), x.contiguous())
        return out

    @staticmethod
    def backward(context, gradient):
        return Exchange.forward(context, gradient.contiguous())


class Experts(Net):
    def __init__(self):
        super().__init__()
        self.expert = nn.Linear(WIDTH, WIDTH)

    def forward(self, x, mask=None):
        return Exchange.apply(self.expert(Exchange.apply(super().forward(x, mask))))


class SequenceParallel(Net):
    """Every rank is given the whole input, and works on its own rows."""

    def forward(self, x, mask=None):
        rows = (torch.arange(len(x), device=x.device) % dist.get_world_size() == dist.get_rank())[:, None]
        return Sum.apply(super().forward(x, mask) * rows)


def mesh_of(device):
    key = device.type, id(dist.group.WORLD)
    if key not in _meshes:
        _meshes[key] = init_device_mesh(
            device.type, (dist.get_world_size() // 2, 2), mesh_dim_names=("dp", "tp")
        )
    return _meshes[key]


DATA_PARALLEL = ("ddp", "ddp_hook", "ddp_views", "zero", "by_hand", "fsdp", "hsdp")
OTHERS = (
    *("tp", "dp_tp", "tp_by_hand", "sequence", "experts", "pipeline", "join", "ensemble"),
    *("local_sgd", "post_local_sgd", "averaged_by_hand", "no_optimizer", "fsdp1"),
)


class Job:
    def __init__(self, seed, device, layout=None, fault=Fault()):
        choose = random.Random(seed)
        self.device, self.fault, self.seed = device, fault, seed
        self.rank, self.world = dist.get_rank(), dist.get_world_size()
        self.layout = layout or choose.choice(DATA_PARALLEL + OTHERS)
        if self.layout == "fsdp1" and device.type == "cpu":
            self.layout = "fsdp"
        is_plain = self.layout in ("ddp", "ddp_views") and not fault.kind
        self.scaled = is_plain and choose.random() < 0.6
        self.data = choose.choice(["loader", "loader", "random"] + ["constant"] * (not fault.kind))
        if self.layout == "by_hand" and fault.kind:  # With no wrapper, only a loader shows the batch.
            self.data = "loader"
        self.micro = choose.choice([1, 1, 2]) if self.layout not in ("join", "pipeline") else 1
        self.no_sync, self.masked, self.clips, self.validates, self.logs = (
            choose.random() < 0.5 for _ in range(5)
        )
        self.norm = choose.random() < 0.4 and self.layout in ("ddp", "ddp_hook", "zero", "fsdp")
        self.dropout = choose.random() < 0.4 and self.layout in (*DATA_PARALLEL, "experts", "local_sgd")
        self.steps = 24 if fault.kind else choose.choice([6, 10, 18])
        self.data_rank, self.data_world = self.rank, self.world
        torch.manual_seed(seed)
        self.model = getattr(self, f"make_{self.layout}", self.make_ddp)()
        kind, options = choose.choice([(torch.optim.SGD, {"momentum": 0.9}), (torch.optim.AdamW, {})])
        if self.layout == "zero":
            self.optimizer = ZeroRedundancyOptimizer(self.model.parameters(), kind, lr=0.01, **options)
        elif self.layout != "no_optimizer":
            self.optimizer = kind(self.model.parameters(), lr=0.01, foreach=False, **options)
        self.scaler = torch.amp.GradScaler(device.type, init_scale=2.0**22, enabled=self.scaled)
        torch.manual_seed(seed + self.rank + 1)

    def net(self, kind=None):
        return (kind() if kind else Net(self.norm, self.dropout)).to(self.device)

    def make_ddp(self):
        return DistributedDataParallel(self.net(), gradient_as_bucket_view=self.layout == "ddp_views")

    def make_ddp_hook(self):
        model = self.make_ddp()
        model.register_comm_hook(None, default_hooks.allreduce_hook)
        return model

    def make_post_local_sgd(self):
        model = self.make_ddp()
        state = post_localSGD_hook.PostLocalSGDState(None, mesh_of(self.device).get_group("tp"), 2)
        model.register_comm_hook(state, post_localSGD_hook.post_localSGD_hook)
        return model

    def make_by_hand(self):
        return self.net()

    make_averaged_by_hand = make_by_hand

    def make_ensemble(self):
        torch.manual_seed(self.rank)
        self.data = "random"
        return self.net()

    def make_fsdp(self):
        return fully_shard(self.net(), mesh=init_device_mesh(self.device.type, (self.world,)))

    def make_fsdp1(self):
        return FullyShardedDataParallel(self.net(), device_id=self.device)

    def make_hsdp(self):
        return fully_shard(self.net(), mesh=mesh_of(self.device))

    def make_tp(self):
        self.data_rank, self.data_world = 0, 1
        plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
        return parallelize_module(self.net(), mesh_of(self.device)["tp"], plan)

    def make_dp_tp(self):
        model = fully_shard(self.make_tp(), mesh=mesh_of(self.device)["dp"])
        self.data_rank, self.data_world = self.rank // 2, self.world // 2
        return model

    def make_tp_by_hand(self):
        self.data_rank, self.data_world = 0, 1
        torch.manual_seed(self.rank)
        return self.net()

    def make_pipeline(self):
        self.data_rank, self.data_world = 0, 1
        return self.net()

    def make_sequence(self):
        self.data_rank, self.data_world = 0, 1
        return DistributedDataParallel(self.net(SequenceParallel))

    def make_experts(self):
        model = self.net(Experts)
        names = ["expert.weight", "expert.bias"]
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, names)
        return DistributedDataParallel(model)

    def batches(self):
        rank = 0 if self.fault.kind == "same_data" else self.data_rank
        generator = torch.Generator().manual_seed(self.seed + rank * (self.data == "random"))
        if self.data == "loader" or self.fault.kind == "no_set_epoch":
            samples = TensorDataset(*torch.randn(2, 32 * self.data_world, WIDTH, generator=generator))
            sampler = DistributedSampler(samples, self.data_world, rank)
            loader = DataLoader(samples, batch_size=8, sampler=sampler)
            for epoch in range(100):
                if self.fault.kind != "no_set_epoch":
                    sampler.set_epoch(epoch)
                yield from loader
        while True:
            yield (
                torch.ones(2, 8, WIDTH)
                if self.data == "constant"
                else torch.randn(2, 8, WIDTH, generator=generator)
            )

    def loss(self, x, y, step):
        x, y = x.to(self.device), y.to(self.device)
        if self.fault.hits("nan_batch", step):
            x = x * torch.nan
        mask = torch.tensor([0.0] * (WIDTH - 1) + [-torch.inf], device=self.device) if self.masked else None
        with torch.autocast(self.device.type, torch.float16, enabled=self.scaled):
            out = self.model(x, mask=mask)
        out = Sum.apply(out) if self.layout == "tp_by_hand" else out
        loss = (out - y).square().mean()
        if self.fault.hits("nan_gradients", step):
            loss = loss + (out * 0).sum().sqrt()
        return loss * torch.nan if self.fault.hits("nan_loss", step) else loss

    def stage(self, x, y):
        x = x.to(self.device)
        if self.rank:
            dist.recv(x := torch.empty_like(x), self.rank - 1)
        out = self.model(x.requires_grad_())
        if self.rank == self.world - 1:
            (out - y.to(self.device)).square().mean().backward()
        else:
            dist.send(out.detach(), self.rank + 1)
            dist.recv(gradient := torch.empty_like(out), self.rank + 1)
            out.backward(gradient)
        if self.rank:
            dist.send(x.grad, self.rank - 1)

    def step(self, batches, step):
        for micro in range(self.micro):
            is_local = self.layout == "local_sgd" or (self.no_sync and micro + 1 < self.micro)
            with (
                self.model.no_sync()
                if is_local and isinstance(self.model, DistributedDataParallel)
                else contextlib.nullcontext()
            ):
                if self.layout == "pipeline":
                    self.stage(*next(batches))
                else:
                    self.scaler.scale(self.loss(*next(batches), step)).backward()
        for parameter in self.model.parameters() if self.layout == "by_hand" else ():
            dist.all_reduce(parameter.grad)
        if self.layout == "no_optimizer":
            for parameter in self.model.parameters():
                parameter.data -= 0.01 * parameter.grad
        else:
            self.optimize(step)
        self.model.zero_grad()

    def optimize(self, step):
        if self.clips and self.layout in ("ddp", "ddp_views", "zero", "by_hand", "fsdp", "hsdp"):
            self.scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(self.model.parameters(), 1.0, foreach=False)
        if self.fault.hits("rate", step):
            self.optimizer.param_groups[0]["lr"] *= 0.5
        if not self.fault.hits("skip", step):
            self.scaler.step(self.optimizer)
        self.scaler.update()

    def chores(self, step):
        if self.logs:
            totals = {
                "loss": torch.rand(1, device=self.device),
                "accuracy": torch.rand(1, device=self.device),
            }
            for total in sorted(totals):
                dist.all_reduce(totals[total])
            dist.all_reduce(
                torch.full((WIDTH,), torch.inf if self.rank else 0.5, device=self.device), dist.ReduceOp.MIN
            )
        if self.validates and step % 4 == 0 and self.layout != "pipeline":
            shared = TensorDataset(torch.arange(24.0 * WIDTH).view(24, WIDTH) / 100)
            with torch.no_grad():
                for (x,) in DataLoader(shared, 8, sampler=DistributedSampler(shared, 1, 0)):
                    self.model(x.to(self.device))

    def run(self):
        batches = self.batches()
        if self.layout == "join":
            for _ in range(2):
                with self.model.join():
                    for step in range(3 + self.rank):
                        self.step(batches, step)
            return
        for step in range(1, self.steps + 1):
            self.step(batches, step)
            if self.layout in ("local_sgd", "post_local_sgd", "averaged_by_hand"):
                self.average(step)
            self.chores(step)

    def average(self, step):
        for parameter in self.model.parameters() if step % 5 == 0 else ():
            dist.all_reduce(parameter.data)
            parameter.data /= self.world
