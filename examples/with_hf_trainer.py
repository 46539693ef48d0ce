"""Monitor held-out bits per byte in the Hugging Face Trainer.

python examples/with_hf_trainer.py
torchrun --nproc-per-node 2 examples/with_hf_trainer.py
"""

import torch
from python_text import load_passages, pack_texts, parse_arguments
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

from ppl_callbacks.hf import PerplexityCallback

options = parse_arguments()
model, tokenizer = AutoModelForCausalLM.from_pretrained(options.model), AutoTokenizer.from_pretrained(options.model)
train_texts, heldout = load_passages(8)

Trainer(
    model,
    TrainingArguments(
        "runs/hf",
        max_steps=options.steps,
        per_device_train_batch_size=2,
        logging_steps=5,
        report_to="none",
        use_cpu=not torch.cuda.is_available(),
    ),
    train_dataset=[{"input_ids": row, "labels": row} for row in pack_texts(train_texts, tokenizer, 64)],
    callbacks=[PerplexityCallback(heldout, tokenizer, every_n_steps=5, window=64, patience=3)],
).train()

if torch.distributed.is_initialized():
    torch.distributed.destroy_process_group()
