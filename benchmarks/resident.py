"""Measure resident memory while scoring. Unlike tensor memory, it includes allocator fragmentation. Linux only.

python -m benchmarks.resident
"""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from ppl_callbacks import Evaluator

VOCAB_SIZE, WINDOW = 151_936, 8192


def _read_status_mib(field: str) -> float:
    fields = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(fields[field].split()[0]) / 1024


def _measure_growth_mib(run_count: int) -> float:
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=VOCAB_SIZE, max_position_embeddings=WINDOW, **sizes))
    ids = torch.randint(VOCAB_SIZE, (WINDOW,)).tolist()
    Evaluator([ids[:128]], window=WINDOW)(model)  # warm-up: loads the scoring code
    evaluator = Evaluator([ids], window=WINDOW)
    Path("/proc/self/clear_refs").write_text("5")  # resets VmHWM
    baseline_mib = _read_status_mib("VmRSS")
    for _ in range(run_count):
        evaluator(model)
    return _read_status_mib("VmHWM") - baseline_mib


def main(run_count: int = 8) -> None:
    """Print the peak growth of resident memory over `run_count` evaluations of one window, in a new process."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        growth = pool.submit(_measure_growth_mib, run_count).result()
    print(f"Resident memory, vocabulary {VOCAB_SIZE:,}, window {WINDOW:,}, {run_count} runs: +{growth:.0f} MiB at peak")


if __name__ == "__main__":
    main()
