"""The reasons to stop: `patience` and `max_regression`, and when a subsampled estimate may stand in for a full pass.

Stoppers see full passes only, so a stop rests on consecutive exact scores against an exact reference.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from ppl_callbacks.config import MonitorConfig
from ppl_callbacks.reporting.records import Logs, compute_watched_uncertainty, get_watched_value, is_lower_better
from ppl_callbacks.results.comparison import compare
from ppl_callbacks.results.result import Result


@dataclass(frozen=True)
class ReferenceScore:
    """The full pass that last reset `wait_count`. Improvements are measured from it, so small ones add up."""

    step: int
    value: float
    result: Result | None  # kept only for `confidence`


@dataclass(frozen=True)
class EarlyStoppingState:
    """The number of consecutive evaluations without an improvement on `reference`."""

    wait_count: int = 0
    reference: ReferenceScore | None = None

    def add_result(self, config: MonitorConfig, step: int, result: Result) -> "EarlyStoppingState":
        """Return the state after one more full pass."""
        value = get_watched_value(config.watch, result)
        score = ReferenceScore(step, value, None if config.confidence is None else result)
        if math.isfinite(value) and (
            self.reference is None or _compute_improvement(config, self.reference, score) > config.min_delta
        ):
            return EarlyStoppingState(0, score)
        return replace(self, wait_count=self.wait_count + int(step >= config.min_steps))

    def get_stop_reason(self, config: MonitorConfig) -> str | None:
        """Return why `patience` stops the run, or None if it does not."""
        if config.patience is None or self.wait_count < config.patience:
            return None
        if self.reference is None:
            return f"{config.name} {config.watch} was not finite in {self.wait_count} evaluations"
        delta_clause = f" by more than {config.min_delta:g}" if config.min_delta else ""
        confidence_clause = f" with {config.confidence * 100:g}% confidence" if config.confidence else ""
        return (
            f"{config.name} {config.watch} has not improved{delta_clause}{confidence_clause} on "
            f"{self.reference.value:.4f} (step {self.reference.step}) in {self.wait_count} evaluations "
            f"(patience={config.patience})"
        )


def _compute_improvement(config: MonitorConfig, reference: ReferenceScore, score: ReferenceScore) -> float:
    """With `confidence`, return the improvement's one-sided lower bound."""
    improvement = reference.value - score.value
    if config.confidence is None or reference.result is None or score.result is None:
        return improvement
    change = compare(reference.result, score.result, top=0)
    errors = {name: domain.uncertainty for name, domain in (change.domains or {"": change}).items()}
    uncertainty = compute_watched_uncertainty(config.watch, score.result, errors)
    return improvement - uncertainty.compute_margin(config.confidence)


def may_have_regressed(config: MonitorConfig, baseline: Result, estimate: Result, margins: Mapping[str, float]) -> bool:
    """Whether a domain's estimate exceeds `max_regression`, or is within its sampling margin of that."""
    return not all(
        estimate.leaves[domain].bpb + margins[domain] - baseline.leaves[domain].bpb <= limit
        for domain, limit in config.get_regression_limits(list(estimate.leaves)).items()
    )


def get_regression_reason(config: MonitorConfig, baseline: Result, result: Result) -> str | None:
    """Return why `max_regression` stops the run, or None if it does not."""
    for domain, limit in config.get_regression_limits(list(result.leaves)).items():
        bpb, name = result.leaves[domain].bpb, domain or config.name
        if not math.isfinite(bpb):
            return f"{name} is {bpb} bits per byte (max_regression={limit:g})"
        if (change := bpb - baseline.leaves[domain].bpb) > limit:
            return f"{name} is {change:.4f} bits per byte worse than at the start (max_regression={limit:g})"
    return None


@dataclass(frozen=True)
class StopperState:
    """The state of a rule that can end the run: our own `patience`, or a trainer's early stopping callback."""

    key: str
    min_delta: float
    wait_count: int
    lower_bound: float | None = None  # it stops at once below this
    upper_bound: float | None = None

    def accepts_estimate(self, estimate: Logs, previous: Logs) -> bool:
        """Whether `estimate` continues an unbroken series of improvements, and so cannot lead to a stop."""
        value = estimate.get(self.key, math.nan)
        is_above = self.lower_bound is None or value > self.lower_bound
        is_below = self.upper_bound is None or value < self.upper_bound
        improvement = _get_sign(self.key) * (previous.get(self.key, math.nan) - value)
        return not self.wait_count and improvement > self.min_delta and is_above and is_below


def _get_sign(key: str) -> int:
    return 1 if is_lower_better(key) else -1


def update_best_scores(best_scores: Logs, logs: Logs, keys: Iterable[str]) -> Logs:
    """Return `best_scores`, with each of `keys` replaced where `logs` improves on it."""
    return best_scores | {
        key: logs[key]
        for key in keys
        if math.isfinite(logs.get(key, math.nan))
        and (key not in best_scores or _get_sign(key) * (best_scores[key] - logs[key]) > 0)
    }
