"""Measure the time and memory to prepare 1M and 10M tokens. Reads memory from /proc, so it needs Linux.

python -m benchmarks.scale
"""

import json
import multiprocessing
import re
import tempfile
import time
from pathlib import Path

import torch

from benchmarks import workloads
from ppl_callbacks import Evaluator
from ppl_callbacks.scoring.batching import collate_windows, pack_batches, sort_by_length
from ppl_callbacks.scoring.scores import summarize_scores


def _read_status_megabytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6


def _count_array_bytes(value: object) -> int:
    if isinstance(value, list):
        return sum(map(_count_array_bytes, value))
    if hasattr(value, "__dataclass_fields__"):
        return sum(map(_count_array_bytes, vars(value).values()))
    return getattr(value, "nbytes", 0)


def measure_preparation(path: Path) -> None:
    """Print the time and memory to tokenize, batch and summarize the file at `path`."""
    tokenizer = workloads.load_tokenizer("gpt2")
    Path("/proc/self/clear_refs").write_text("5")  # resets VmHWM
    baseline_megabytes, start_time = _read_status_megabytes("VmRSS"), time.perf_counter()
    evaluator = Evaluator(path, tokenizer, window=1024)
    prepared_time, peak_megabytes = time.perf_counter(), _read_status_megabytes("VmHWM") - baseline_megabytes
    # The forward passes are linear in the token count, so time only the rest of an evaluation.
    heldout = evaluator.heldout
    for batch in pack_batches(sort_by_length(heldout.windows), 16_384):
        collate_windows(heldout, batch, torch.device("cpu"))
    result = summarize_scores(heldout, heldout.scored.astype("float32"), heldout.scored)
    print(
        f"{result.tokens:,} tokens in {len(evaluator.heldout.domains[0].names):,} documents: "
        f"prepared in {prepared_time - start_time:.1f} s with a peak of {peak_megabytes:.0f} MB, "
        f"batched and summed in {time.perf_counter() - prepared_time:.1f} s, "
        f"{_count_array_bytes(evaluator.heldout) / result.tokens:.1f} bytes stored per token",
        flush=True,
    )


def main() -> None:
    corpus = " ".join(workloads.load_python_docs().split())
    tokenizer = workloads.load_tokenizer("gpt2")
    characters_per_token = len(corpus) / len(tokenizer(corpus).input_ids)
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        for token_count in (1_000_000, 10_000_000):
            row_length = int(token_count * characters_per_token) // 100_000
            text = (corpus * (1 + row_length * 100_000 // len(corpus)))[: row_length * 100_000]
            (directory / "one.txt").write_text(text, encoding="utf-8")
            rows = (json.dumps({"text": text[start : start + row_length]}) for start in range(0, len(text), row_length))
            (directory / "many.jsonl").write_text("\n".join(rows), encoding="utf-8")
            for file in ("one.txt", "many.jsonl"):
                process = multiprocessing.get_context("spawn").Process(
                    target=measure_preparation, args=(directory / file,)
                )
                process.start()
                process.join()


if __name__ == "__main__":
    main()
