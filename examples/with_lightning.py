"""Monitor held-out bits per byte in Lightning.

python examples/with_lightning.py
torchrun --nproc-per-node 2 examples/with_lightning.py
"""

import os

import lightning
import torch
from python_text import load_passages, pack_texts, parse_arguments
from transformers import AutoModelForCausalLM, AutoTokenizer

from ppl_callbacks.lightning import PerplexityCallback


class LanguageModel(lightning.LightningModule):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.lm = AutoModelForCausalLM.from_pretrained(name).train()

    def training_step(self, ids: torch.Tensor) -> torch.Tensor:
        loss = self.lm(ids, labels=ids).loss
        self.log("loss", loss)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=5e-5)


options = parse_arguments()
tokenizer = AutoTokenizer.from_pretrained(options.model)
train_texts, heldout = load_passages(8)

lightning.Trainer(
    default_root_dir="runs/lightning",
    max_steps=options.steps,
    devices=int(os.environ.get("LOCAL_WORLD_SIZE", 1)),
    log_every_n_steps=5,
    callbacks=[PerplexityCallback(heldout, tokenizer, every_n_steps=5, window=64, patience=3)],
).fit(
    LanguageModel(options.model),
    torch.utils.data.DataLoader(pack_texts(train_texts, tokenizer, 64), batch_size=2, shuffle=True),
)

if torch.distributed.is_initialized():
    torch.distributed.destroy_process_group()
