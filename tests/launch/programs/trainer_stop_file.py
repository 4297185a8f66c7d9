"""ranks 2, culprits 1. A Trainer callback stops on the one rank that sees a file."""

import torch
from transformers import Trainer, TrainerCallback, TrainingArguments


class Model(torch.nn.Linear):
    def forward(self, x):
        return {"loss": super().forward(x).sum()}


class StopOnRequest(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if args.process_index == 1 and state.global_step == 3:  # FAULT
            control.should_training_stop = True


arguments = TrainingArguments(".", max_steps=9, use_cpu=True, ddp_backend="gloo", save_strategy="no")
rows = [{"x": torch.ones(4)}] * 256
Trainer(Model(4, 1), arguments, train_dataset=rows, callbacks=[StopOnRequest()]).train()
torch.distributed.barrier()
