"""Interleaved timing and peak tensor memory."""

import math
import time
from collections.abc import Callable
from itertools import accumulate
from typing import Any

import torch


def _synchronize_device() -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()


def time_workloads(
    workloads: dict[str, Callable[[], Any]], repeats: int, tolerances: dict[str, float] | None = None
) -> dict[str, float]:
    """Run the workloads in alternation, and return each one's minimum time in seconds.

    Exit unless each returns None or the first one's value, within its entry in `tolerances` (relative, default 1e-4).
    """
    seconds, values = dict.fromkeys(workloads, math.inf), {}
    for _ in range(repeats):
        for name, workload in workloads.items():
            _synchronize_device()
            start_time = time.perf_counter()
            values[name] = workload()
            _synchronize_device()
            seconds[name] = min(seconds[name], time.perf_counter() - start_time)
    expected = next(iter(values.values()))
    for name, value in values.items():
        if value is not None and not math.isclose(value, expected, rel_tol=(tolerances or {}).get(name, 1e-4)):
            raise SystemExit(
                f"Workload {name!r} returned {value}, expected {expected}, so the timings are not comparable."
            )
    return seconds


def measure_peak_mib(workload: Callable[[], Any], device: str) -> float:
    """Return the peak tensor memory of `workload` in MiB, excluding what was allocated before."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        baseline_bytes = torch.cuda.memory_allocated()
        workload()
        return (torch.cuda.max_memory_allocated() - baseline_bytes) / 2**20
    with torch.profiler.profile(profile_memory=True) as profile:
        workload()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))) / 2**20
