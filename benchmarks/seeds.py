"""Measure the false positive rate of `compare` on real runs that differ only in seed.

python -m benchmarks.seeds OUTPUT_DIRECTORY

It also saves the results of three learning rates in OUTPUT_DIRECTORY/results, as input for `ppl-callbacks compare`.
"""

import argparse
import logging
import sysconfig
from itertools import combinations
from pathlib import Path

import torch
from transformers import GPT2Config, GPT2LMHeadModel

from ppl_callbacks import Monitor, Result, compare

STEP_COUNT, WINDOW, BATCH_SIZE, SEED_COUNT = 400, 32, 16, 10


def load_standard_library() -> tuple[torch.Tensor, list[str]]:
    """Return the training bytes, and held-out passages from every sixth module."""
    files = sorted(Path(sysconfig.get_paths()["stdlib"]).glob("*.py"))
    texts = [file.read_text(encoding="utf-8", errors="ignore") for file in files]
    heldout = [text[start : start + 500] for text in texts[::6] for start in range(0, min(len(text), 4000), 500)]
    return torch.tensor(list("".join(text for index, text in enumerate(texts) if index % 6).encode())), heldout


def train_model(ids: torch.Tensor, heldout: list[str], lr: float, seed: int, results_dir: Path | None) -> Result:
    """Train a one-layer byte-level model from scratch, and return its final result."""
    torch.manual_seed(seed)
    sizes = {"vocab_size": 256, "n_positions": WINDOW, "n_embd": 48, "n_layer": 1, "n_head": 2}
    zeroed_settings = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop", "bos_token_id", "eos_token_id"], 0)
    model = GPT2LMHeadModel(GPT2Config(**sizes, **zeroed_settings))
    optimizer = torch.optim.AdamW(model.parameters(), lr)
    monitor = Monitor(heldout, "bytes", window=WINDOW, stride=WINDOW, every_n_steps=100, results_dir=results_dir)
    monitor.step(model, 0)
    for step in range(1, STEP_COUNT + 1):
        rows = ids[torch.randint(len(ids) - WINDOW, (BATCH_SIZE, 1)) + torch.arange(WINDOW)]
        model(rows, labels=rows).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        monitor.step(model, step, last=step == STEP_COUNT)
    return monitor.result


def compare_seed_groups(results: list[Result], group_size: int) -> list[bool]:
    """Return, for every pair of disjoint groups of `group_size` runs, whether their difference is significant."""
    groups = combinations(range(len(results)), group_size)
    pairs = [pair for pair in combinations(groups, 2) if not set(pair[0]) & set(pair[1])]
    return [compare(*([results[i] for i in group] for group in pair), top=0).significant for pair in pairs]


def main() -> None:
    """Train, and print the false positive count for each group size."""
    parser = argparse.ArgumentParser()
    parser.add_argument("output_directory", type=Path)
    results_directory = parser.parse_args().output_directory / "results"
    logging.getLogger("ppl_callbacks").setLevel(logging.WARNING)
    data = load_standard_library()
    for lr in ("3e-4", "1e-3", "3e-3"):
        results = [train_model(*data, float(lr), seed, results_directory / f"lr{lr}-seed{seed}") for seed in range(3)]
    results += [train_model(*data, 3e-3, seed, None) for seed in range(3, SEED_COUNT)]
    for group_size in (1, 2, 3, 5):
        false_positives = compare_seed_groups(results, group_size)
        print(f"{group_size} per side: {sum(false_positives)} of {len(false_positives)} comparisons are significant")


if __name__ == "__main__":
    main()
