"""Benchmark the leak detector and the overlap scan, and run the memorization tests on a real distilgpt2 fine-tune.

python -m benchmarks.contamination wiki.test.raw [planted_leaks] [alarm_memory] [scan_speed] [memorisation]
"""

import random
import statistics
import sys
import tracemalloc
from collections import deque
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks import workloads
from benchmarks.timing import time_workloads
from ppl_callbacks import Evaluator, Monitor, canary_exposure, make_canaries, membership_auc, min_k_scores, overlap
from ppl_callbacks.distributed import DistributedContext
from ppl_callbacks.monitoring.leak_detector import LeakDetector


def pack_texts(tokenizer: Any, texts: list[str], length: int) -> torch.Tensor:
    """Return rows of `length` ids, with the end-of-text token after each text and as padding."""
    ids = [i for row in tokenizer(texts).input_ids for i in (*row, tokenizer.eos_token_id)]
    return torch.tensor(ids + [tokenizer.eos_token_id] * (-len(ids) % length)).view(-1, length)


def measure_leak_detection(tokenizer: Any, paragraphs: list[str]) -> None:
    """Print how many of 50 leaked documents are flagged, and the cost of `observe` relative to a training step."""
    heldout, train = paragraphs[:500], paragraphs[500:]
    leaked_indices = set(random.Random(0).sample(range(500), 50))
    train += [heldout[index] for index in leaked_indices]
    random.Random(0).shuffle(train)
    monitor = Monitor(heldout, tokenizer, window=64, every_n_steps=1, check_leaks=True)
    rows = pack_texts(tokenizer, train, 1024)
    for batch in rows.split(2):
        monitor.observe(batch)
    detector = monitor.leak_detector
    assert detector is not None
    flagged_indices = {document.index for document in detector.compute_overlap().documents}
    true_positives, false_positives = flagged_indices & leaked_indices, flagged_indices - leaked_indices
    print(f"Planted 50 of 500: {len(true_positives)} found, {len(false_positives)} others flagged")
    print(f"Exempt: {detector.exempt_share:.2%}")

    model, batch = workloads.load_model("gpt2").train(), rows[:1]
    optimizer = torch.optim.AdamW(model.parameters())

    def run_training_step() -> None:
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    seconds = time_workloads({"step": run_training_step, "observe": lambda: monitor.observe(batch)}, 2)
    print(f"observe: {seconds['observe'] * 1e6:.0f} us, {seconds['observe'] / seconds['step']:.4%} of a gpt2 step")


class FakeDistributedContext(DistributedContext):
    """Simulates 64 ranks with identical matches. Each gathered value is a separate copy, as in a real collective."""

    size = 64

    def all_gather(self, value: Any) -> list[Any]:
        return [value and value.encode().decode() for _ in range(self.size)]


def measure_detector_memory(tokenizer: Any, paragraphs: list[str]) -> None:
    """Print peak memory per token. `tracemalloc` misses torch's one byte per token, which is added, and one batch."""
    token_count = 10_000_000
    distinct = np.random.default_rng(0).integers(50_000, size=(token_count // 500, 500))
    headers, triples = distinct.copy(), distinct.copy()
    headers[:, :50] = distinct[0, :50]
    triples[:, :480] = distinct[np.arange(len(distinct)) // 3, :480]
    datasets = {"distinct": distinct, "one document": distinct.reshape(1, -1), "headers": headers, "triples": triples}
    for name, rows in datasets.items():
        data = [{"input_ids": row} for row in rows]
        monitor = Monitor(data, tokenizer, window=512, every_n_steps=1)
        tracemalloc.start()
        detector = LeakDetector(monitor.evaluator.heldout, monitor.config)
        for batch in torch.from_numpy(rows).view(-1, 500)[::2].split(16):
            detector.matcher.observe(batch)
        detector.sync(FakeDistributedContext())
        result = detector.compute_overlap()
        detector.load_state_dict(detector.state_dict())
        peak_bytes_per_token = tracemalloc.get_traced_memory()[1] / token_count + 1
        tracemalloc.stop()
        print(
            f"10M tokens, {name}: {peak_bytes_per_token:.1f} bytes per token at peak, {result.exempt_share:.0%} exempt"
        )


def measure_scan_speed(tokenizer: Any, paragraphs: list[str]) -> None:
    """Print the speed of `overlap` relative to tokenization alone."""
    heldout, train = paragraphs[:500], paragraphs[500:] * 20
    encode = tokenizer.backend_tokenizer.encode_batch_fast

    def tokenize_corpus() -> None:
        deque(([row.ids for row in encode(train[i : i + 4096])] for i in range(0, len(train), 4096)), 0)

    seconds = time_workloads(
        {"tokenize": tokenize_corpus, "overlap": lambda: overlap(heldout, train, tokenizer) and None}, 2
    )
    megabytes, relative_speed = sum(map(len, train)) / 1e6, seconds["tokenize"] / seconds["overlap"]
    print(f"overlap on {megabytes:.0f} MB: {relative_speed:.0%} of the speed of tokenizing alone")


def measure_memorization(tokenizer: Any, paragraphs: list[str]) -> None:
    """Fine-tune distilgpt2, and print the Min-K% AUC and the canary exposure."""
    texts = [" ".join(text.split()[:30]) for text in paragraphs]
    random.Random(0).shuffle(texts)
    groups = {"trained": texts[:40], "untrained": texts[40:190], "fresh": texts[190:340]}
    canaries, model = make_canaries(24), workloads.load_model("distilgpt2").train()
    optimizer = torch.optim.AdamW(model.parameters(), 2e-4)
    for epoch in range(4):
        rows = groups["trained"] + canaries[:4] * 3
        random.Random(epoch).shuffle(rows)
        for batch in pack_texts(tokenizer, rows, 128).split(2):
            model(batch, labels=batch).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    scores = {
        name: min_k_scores(Evaluator(group, tokenizer, window=128).token_scores(model))
        for name, group in groups.items()
    }
    for name in ("trained", "untrained"):
        print(f"Min-K% AUC, {name} against fresh: {membership_auc(scores[name], scores['fresh']):.3f}")
    bits = [exposure.bits for exposure in canary_exposure(model, canaries, tokenizer, look_alikes=511)]
    trained_bits, untrained_bits = statistics.mean(bits[:4]), statistics.mean(bits[4:])
    print(f"Exposure of at most 9 bits: planted {trained_bits:.1f}, unplanted {untrained_bits:.1f}")


CASES = {
    "planted_leaks": measure_leak_detection,
    "alarm_memory": measure_detector_memory,
    "scan_speed": measure_scan_speed,
    "memorisation": measure_memorization,
}

if __name__ == "__main__":
    lines = Path(sys.argv[1]).read_text(encoding="utf-8").split("\n")
    for name in sys.argv[2:] or CASES:
        CASES[name](workloads.load_tokenizer("gpt2"), [line for line in lines if len(line.split()) >= 30])
