"""Monitor held-out bits per byte in a plain PyTorch training loop.

python examples/plain_loop.py
torchrun --nproc-per-node 2 examples/plain_loop.py
"""

import os

import torch
import torch.distributed as dist
from python_text import load_passages, pack_texts, parse_arguments
from transformers import AutoModelForCausalLM, AutoTokenizer

from ppl_callbacks import Monitor

options, rank = parse_arguments(), int(os.environ.get("RANK", 0))
device = torch.device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if torch.cuda.is_available() else "cpu")
model = train_model = AutoModelForCausalLM.from_pretrained(options.model).to(device).train()
if dist.is_torchelastic_launched():
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    train_model = torch.nn.parallel.DistributedDataParallel(model)
tokenizer = AutoTokenizer.from_pretrained(options.model)
train_texts, heldout = load_passages(8)
rows, optimizer = pack_texts(train_texts, tokenizer, 64).to(device), torch.optim.AdamW(model.parameters(), lr=5e-5)
torch.manual_seed(rank)

monitor = Monitor(heldout, tokenizer, every_n_steps=5, window=64, patience=3)
monitor.step(model, 0)  # the baseline
for step in range(1, options.steps + 1):
    ids = rows[torch.randint(len(rows), (2,))]
    train_model(ids, labels=ids).loss.backward()
    optimizer.step()
    optimizer.zero_grad()

    logs = monitor.step(model, step, last=step == options.steps)
    if logs and rank == 0:
        print(f"step {step}: {logs['eval/heldout_bpb']:.4f} bits per byte")
    if monitor.is_best and rank == 0:
        model.save_pretrained("runs/plain/best")
    if monitor.should_stop:
        break

if dist.is_initialized():
    dist.destroy_process_group()
