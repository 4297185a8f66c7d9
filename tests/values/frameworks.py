"""``frameworks.py trainer|lightning FAULT``: a short training run with one fault, or with "none"."""

import os
import sys
import tempfile

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

framework, fault = sys.argv[1:]
rank = int(os.environ["RANK"])
has_gpu = torch.cuda.is_available()
inputs = torch.randn(96, 8, generator=torch.Generator().manual_seed(0))
samples = [{"x": x, "labels": x[:1].clone()} for x in inputs]
if fault == "nonfinite":
    samples[41]["labels"][0] = torch.nan
if has_gpu:  # The ranks share one GPU.
    os.environ.update(
        NCCL_HOSTID=f"rank-{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1", LOCAL_RANK="0"
    )
    torch.cuda.set_device(0)
dist.init_process_group("nccl" if has_gpu else "gloo")


class Stream(IterableDataset):
    def __iter__(self):
        return iter(samples[:48])


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.1), nn.Linear(8, 1))

    def forward(self, x, labels):
        return {"loss": (self.layers(x) - labels).square().mean()}


def optimizer_of(model):
    return torch.optim.AdamW(model.parameters(), 0.02 if (fault, rank) == ("diverged", 1) else 0.01)


def with_trainer(folder):
    import transformers

    class Trainer(transformers.Trainer):
        def get_train_dataloader(self):
            return DataLoader(Stream(), 4) if fault == "same_data" else super().get_train_dataloader()

    model = Model()
    options = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "max_steps": 12}
    arguments = transformers.TrainingArguments(
        folder, use_cpu=not has_gpu, report_to=[], save_strategy="no", disable_tqdm=True, **options
    )
    Trainer(model, arguments, train_dataset=samples, optimizers=(optimizer_of(model), None)).train()


def with_lightning(folder):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Model()

        def training_step(self, batch):
            loss = self.model(**batch)["loss"]
            names = ["loss", "error"][:: -1 if (fault, rank) == ("crossed", 1) else 1]
            self.log(names[0], loss, sync_dist=True)
            self.log(names[1], loss, sync_dist=True)
            return loss

        def configure_optimizers(self):
            return optimizer_of(self)

    layout = (
        {"accelerator": "cuda", "devices": 1, "num_nodes": 2}
        if has_gpu
        else {"accelerator": "cpu", "devices": 2}
    )
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(strategy="ddp", max_epochs=2, default_root_dir=folder, **layout, **quiet)
    trainer.fit(Module(), DataLoader(Stream() if fault == "same_data" else samples, 4))


with tempfile.TemporaryDirectory() as folder:
    {"trainer": with_trainer, "lightning": with_lightning}[framework](folder)
