"""A Hugging Face Trainer on a tiny GPT-2 that is built from a config. It knows nothing of nbflight."""

import gc
import sys
from pathlib import Path

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

torch.manual_seed(0)
config = GPT2Config(
    vocab_size=32, n_positions=8, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
)
rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(32, (16, 8))]
arguments = TrainingArguments(
    "trained",
    per_device_train_batch_size=2,
    max_steps=4,
    use_cpu=True,
    ddp_backend="gloo",
    save_strategy="no",
    report_to=[],
)
trainer = Trainer(GPT2LMHeadModel(config), arguments, train_dataset=rows)
loss = trainer.train().training_loss
if trainer.is_world_process_zero():
    Path(sys.argv[1]).write_text(repr(loss))
del trainer  # DDP would keep Gloo's threads running, and one can crash a Python that is shutting down.
gc.collect()
torch.distributed.destroy_process_group()
