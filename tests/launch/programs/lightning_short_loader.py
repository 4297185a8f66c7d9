"""ranks 2, culprits any. Under Lightning, one rank's loader has fewer batches."""

import lightning
import torch
from torch.utils.data import DataLoader


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def training_step(self, batch):
        return self.layer(batch).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

    def train_dataloader(self):
        return DataLoader(torch.ones(6 - 2 * self.global_rank, 4))


quiet = dict.fromkeys(
    ("logger", "enable_checkpointing", "enable_progress_bar", "use_distributed_sampler"), False
)
trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, **quiet)
trainer.fit(Model())  # FAULT
