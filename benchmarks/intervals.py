"""Simulate the coverage of the 95% confidence intervals.

python -m benchmarks.intervals
"""

import math
from typing import Any

import numpy as np

from ppl_callbacks import Result, compare
from ppl_callbacks.heldout.dataset import DocumentNames, concat_ranges
from ppl_callbacks.results.statistics import Blocks

TRUE_BPB, TRUE_CHANGE = 1.0, -0.01
# The document count, the median size in bytes, and the standard deviation of the log size.
SCENARIOS = {
    "300 short documents": (300, 400, 0.8),
    "10 long documents": (10, 50_000, 0.3),
    "10 long documents of very uneven length": (10, 50_000, 0.8),
}
# A key of SCENARIOS, and the standard deviation of bits per byte over each group's seeds.
SEED_SCENARIOS = {
    "Seeds dominate": ("300 short documents", 0.012, 0.012),
    "Seeds and documents alike": ("300 short documents", 0.002, 0.002),
    "Seeds differ only on single documents": ("300 short documents", 0.0, 0.0),
    "One side three times as unsteady": ("300 short documents", 0.004, 0.012),
    "Ten long documents": ("10 long documents", 0.012, 0.012),
}


def _create_result(documents: Any, ordinals: Any, num_bytes: Any, bpb: Any) -> Result:
    rows = np.arange(documents[-1] + 1)
    nats = bpb * num_bytes * math.log(2)
    blocks = Blocks(DocumentNames([""], rows * 0, rows + 1), documents, ordinals, num_bytes, nats)
    total_nats, total_bytes = float(nats.sum()), int(num_bytes.sum())
    return Result(
        nats=total_nats,
        text_nats=total_nats,
        tokens=total_bytes,
        bytes=total_bytes,
        characters=total_bytes,
        words=total_bytes,
        blocks=blocks,
    )


def _sample_dataset(scenario: str, rng: Any) -> tuple[tuple[Any, Any, Any], Any]:
    """Return a random held-out set's block layout, and a model's bits per byte in each block."""
    document_count, median_bytes, log_size_std = SCENARIOS[scenario]
    sizes = np.ceil(rng.lognormal(math.log(median_bytes), log_size_std, document_count)).astype(int)
    block_counts = -(-sizes // 1024)
    documents, ordinals = np.repeat(np.arange(document_count), block_counts), concat_ranges(block_counts)
    num_bytes = np.minimum(1024, sizes[documents] - 1024 * ordinals)
    noise = rng.standard_t(5, len(documents)) / np.sqrt(num_bytes)
    return (documents, ordinals, num_bytes), TRUE_BPB * rng.gamma(50, 1 / 50, document_count)[documents] + 2 * noise


def _perturb_bpb(layout: tuple[Any, Any, Any], bpb: Any, mean: float, std: float, rng: Any) -> Any:
    """Return `bpb` plus a normal shift per document and a smaller noise term per block."""
    documents, _, num_bytes = layout
    noise = rng.standard_t(5, len(documents)) / np.sqrt(num_bytes)
    return bpb + rng.normal(mean, std, documents[-1] + 1)[documents] + 0.2 * noise


def simulate_coverage(scenario: str, trials: int) -> tuple[float, float]:
    """Return the coverage of a result's interval and of a paired change's. Documents vary in bpb and in change."""
    rng, covered_counts = np.random.default_rng(0), np.zeros(2)
    for _ in range(trials):
        layout, bpb = _sample_dataset(scenario, rng)
        before, after = (
            _create_result(*layout, bpb),
            _create_result(*layout, _perturb_bpb(layout, bpb, TRUE_CHANGE, 0.02, rng)),
        )
        (low, high), (change_low, change_high) = before.bpb_interval(), compare(before, after, top=0).interval
        covered_counts += [low <= TRUE_BPB <= high, change_low <= TRUE_CHANGE <= change_high]
    return covered_counts[0] / trials, covered_counts[1] / trials


def simulate_seed_coverage(scenario: str, seeds: tuple[int, int], trials: int) -> tuple[float, float]:
    """Return the coverage for the change between two groups: from all seeds, and from one checkpoint of each."""
    dataset_scenario, *seed_stds = SEED_SCENARIOS[scenario]
    rng, covered_counts = np.random.default_rng(0), np.zeros(2)
    for _ in range(trials):
        layout, bpb = _sample_dataset(dataset_scenario, rng)
        group_bpbs = (bpb, _perturb_bpb(layout, bpb, TRUE_CHANGE, 0.02, rng))
        before, after = (
            [
                _create_result(*layout, _perturb_bpb(layout, group_bpb, rng.normal(0, seed_std), 0.01, rng))
                for _ in range(seed_count)
            ]
            for group_bpb, seed_std, seed_count in zip(group_bpbs, seed_stds, seeds, strict=True)
        )
        intervals = [compare(before, after, top=0).interval, compare(before[0], after[0], top=0).interval]
        covered_counts += [low <= TRUE_CHANGE <= high for low, high in intervals]
    return covered_counts[0] / trials, covered_counts[1] / trials


def main() -> None:
    """Print both tables of docs/numbers.md and docs/comparing.md."""
    for name in SCENARIOS:
        print("{}: level {:.1%}, paired change {:.1%}".format(name, *simulate_coverage(name, 10_000)))
    for name in SEED_SCENARIOS:
        coverages = {count: simulate_seed_coverage(name, (count, count), 10_000) for count in (2, 3, 5)}
        by_count = ", ".join(f"{count} seeds {covered:.1%}" for count, (covered, _) in coverages.items())
        print(f"{name}: {by_count}; one checkpoint per side {coverages[2][1]:.1%}", flush=True)
    print(f"One seed against three: {simulate_seed_coverage('Seeds dominate', (1, 3), 10_000)[0]:.1%}")


if __name__ == "__main__":
    main()
