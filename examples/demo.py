"""Fine-tune distilgpt2 on a small data set until it overfits, stop early and keep the best weights."""

import os
import tempfile
from pathlib import Path

import torch
import transformers
import wandb
from python_text import load_passages, pack_texts, parse_arguments
from requests.utils import get_netrc_auth

from ppl_callbacks.hf import PerplexityCallback

options = parse_arguments(steps=200)
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
transformers.set_seed(0)
model = transformers.AutoModelForCausalLM.from_pretrained(options.model)
tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
train_texts, heldout = load_passages(16)


def build_rows(texts: list[str]) -> list[dict[str, torch.Tensor]]:
    """Return the packed `texts` as rows for the Trainer."""
    return [{"input_ids": row, "labels": row} for row in pack_texts(texts, tokenizer, 64)]


Path("runs").mkdir(exist_ok=True)
output_directory = Path(os.path.relpath(tempfile.mkdtemp(prefix="demo-", dir="runs")))
os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
is_logged_in = "WANDB_API_KEY" in os.environ or get_netrc_auth("https://api.wandb.ai") is not None
os.environ.setdefault("WANDB_MODE", "online" if is_logged_in else "offline")
run = wandb.init(project="ppl-callbacks-demo", dir=output_directory, settings=wandb.Settings(silent=True))

# The data, tokenizer, window and evaluation interval all come from the Trainer.
callback = PerplexityCallback(patience=3, check_leaks=True, log_text=True, report=output_directory / "report.html")
trainer = transformers.Trainer(
    model,
    transformers.TrainingArguments(
        str(output_directory),
        max_steps=options.steps,
        per_device_train_batch_size=4,
        learning_rate=1e-4,
        eval_steps=8,
        logging_steps=8,
        disable_tqdm=True,
        report_to="wandb",
        use_cpu=not torch.cuda.is_available(),
    ),
    train_dataset=build_rows(train_texts),
    eval_dataset={name: build_rows(texts) for name, texts in heldout.items()},
    data_collator=transformers.default_data_collator,
    processing_class=tokenizer,
    callbacks=[callback],
)
trainer.remove_callback(transformers.PrinterCallback)  # the training loss is in the chart below
trainer.train()
wandb_location = f"offline, in {output_directory / 'wandb'}" if run.offline else run.url
wandb.finish()

monitor = callback.monitor
losses = {row["step"]: f"{row['loss']:.3f}" for row in trainer.state.log_history if "loss" in row}
min_bpb, max_bpb = (aggregate(point.bpb for point in monitor.curve) for aggregate in (min, max))
print("\nstep  training loss  held-out bits per byte")
for point in monitor.curve:
    bar = "#" * (1 + round(40 * (point.bpb - min_bpb) / (max_bpb - min_bpb)))
    marker = " <- best" if point.step == monitor.best_step else ""
    print(f"{point.step:4}  {losses.get(point.step, ''):>13}  {point.bpb:.4f} {bar}{marker}")
print(f"\nReport: {callback.report}\nW&B: {wandb_location}")
