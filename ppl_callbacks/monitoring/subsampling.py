"""`tolerance=`: estimates the dataset's score from a sample of windows, as a change from the last full pass.

Loss varies widely between windows but little between checkpoints, so the paired difference needs far fewer tokens
than the absolute value would.
"""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ppl_callbacks.fileio import read_field
from ppl_callbacks.heldout.dataset import HeldOutDataset, Indices
from ppl_callbacks.reporting.records import compute_watch_weights, get_source_counts
from ppl_callbacks.results import serialization
from ppl_callbacks.results.result import Result
from ppl_callbacks.results.statistics import FloatArray, Uncertainty, combine_uncertainties
from ppl_callbacks.scoring.eval_loop import EvalLoop

_INITIAL_WINDOW_COUNT = 128  # with fewer, sampling stops too early on heavy-tailed changes
_MIN_WINDOWS_PER_DOMAIN = 32
_MAX_SAMPLE_FRACTION = 0.5  # above this, a full pass is more efficient, since it also renews the reference
_MAX_FULL_PASS_INTERVAL = 20  # in evaluations; a sample can miss a change that affects few windows
_UPPER_QUANTILE = 0.975
_MISS_PROBABILITY = 0.05
_NATS, _TEXT_NATS, _CORRECT = range(3)


@dataclass(frozen=True, eq=False)
class FullPassReference:
    """The last full pass, which samples are compared with."""

    window_sums: FloatArray | None = None  # [3, windows]; None if there is no such pass, or it was not finite
    pass_count: int = 0  # full passes so far; seeds the permutation of the windows
    sampled_fraction: float = 0.0  # tokens sampled since the full pass, as a fraction of one pass
    estimate_count: int = 0  # evaluations since the full pass

    def to_dict(self) -> dict[str, Any]:
        """Return plain data for a checkpoint."""
        sums = None if self.window_sums is None else serialization.pack_array(self.window_sums, "<f8")
        return {
            "window_sums": sums,
            "references": self.pass_count,
            "spent": self.sampled_fraction,
            "estimates": self.estimate_count,
        }

    @classmethod
    def from_dict(cls, state_dict: dict[str, Any]) -> "FullPassReference":
        """Invert `to_dict`."""
        packed = state_dict["window_sums"]
        sums = None if packed is None else serialization.unpack_array(packed, "<f8").reshape(3, -1)
        return cls(
            sums, read_field(state_dict, "references", int), float(state_dict["spent"]), int(state_dict["estimates"])
        )


@dataclass(frozen=True)
class Measurement:
    """The scores of the whole dataset, exact or estimated."""

    result: Result
    reference: FullPassReference  # for the next measurement
    scored_fraction: float = 1.0  # of all tokens
    bpb_margin: float = 0.0  # 95% half-width, from the variance within the sample
    watched_margin: float = 0.0
    domain_margins: dict[str, float] = field(default_factory=dict)
    bpb_miss_bound: float = 0.0  # bounds a change in so few windows that the sample contains none

    @property
    def is_exact(self) -> bool:
        """Whether it is a full pass."""
        return not self.reference.estimate_count


def compute_missable_fraction(sample_size: int, window_count: int) -> float:
    """Return the largest fraction of the windows that a sample misses entirely with `_MISS_PROBABILITY` or more."""
    if sample_size == window_count:
        return 0.0
    missable_count = math.log(_MISS_PROBABILITY) / math.log1p(-sample_size / window_count)
    return min(missable_count, window_count - sample_size) / window_count


class Subsampler:
    """Samples windows by domain, and estimates the whole dataset's scores from them."""

    def __init__(self, heldout: HeldOutDataset, watch: str, tolerance: float) -> None:
        self._heldout, self._watch, self._tolerance = heldout, watch, tolerance
        self._token_counts, self._byte_counts = (
            heldout.windows.sum_per_window(sizes) for sizes in (heldout.scored, heldout.num_bytes)
        )
        counts = get_source_counts(heldout)
        self._watch_weights, self._bpb_weights = (
            list(compute_watch_weights(metric, counts).values()) for metric in (watch, "bpb")
        )
        self._window_counts = np.array([domain.windows.stop - domain.windows.start for domain in heldout.domains])

    def _compute_window_sums(self, loop: EvalLoop) -> FloatArray:
        text_nats = np.where(self._heldout.is_text, loop.nats, 0)
        return np.stack([self._heldout.windows.sum_per_window(column) for column in (loop.nats, text_nats, loop.hits)])

    def create_reference(self, previous: FullPassReference, loop: EvalLoop) -> FullPassReference:
        """Return the finished `loop` as the reference. A new seed keeps one sampling error from resembling a trend."""
        if self._heldout.has_questions:  # choice accuracy cannot be estimated from windows
            return FullPassReference(pass_count=previous.pass_count + 1)
        sums = self._compute_window_sums(loop)
        return FullPassReference(sums if np.isfinite(sums).all() else None, previous.pass_count + 1)

    def estimate_result(self, loop: EvalLoop, reference: FullPassReference, full_result: Result) -> Measurement | None:
        """Grow a sample until the change from `full_result` is within tolerance. Return None to require a full pass."""
        if reference.window_sums is None or reference.estimate_count + 1 >= _MAX_FULL_PASS_INTERVAL:
            return None
        permute = np.random.RandomState(reference.pass_count).permutation
        permutations = [
            domain.windows.start + permute(window_count)
            for domain, window_count in zip(self._heldout.domains, self._window_counts, strict=True)
        ]
        weights = np.array(self._watch_weights)
        target_sizes = np.maximum(_MIN_WINDOWS_PER_DOMAIN, _INITIAL_WINDOW_COUNT * weights)
        while True:
            samples = [
                permutation[: math.ceil(size)] for permutation, size in zip(permutations, target_sizes, strict=True)
            ]
            window_indices = np.concatenate(samples)
            scored_fraction = float(self._token_counts[window_indices].sum() / self._token_counts.sum())
            if scored_fraction > _MAX_SAMPLE_FRACTION or reference.sampled_fraction + scored_fraction >= 1:
                return None
            loop.score_windows(window_indices)
            changes = self._compute_window_sums(loop) - reference.window_sums
            if not np.isfinite(changes).all():
                return None
            bpb_errors = self._compute_uncertainties(changes[_TEXT_NATS] / math.log(2), self._byte_counts, samples)
            errors = (
                self._compute_uncertainties(changes[_NATS], self._token_counts, samples)
                if self._watch == "loss"
                else bpb_errors
            )
            margin = combine_uncertainties(errors, self._watch_weights).compute_margin(_UPPER_QUANTILE)
            variance_ratio = (margin / self._tolerance) ** 2
            if variance_ratio <= 1:
                domain_errors = zip(self._heldout.domains, bpb_errors, strict=True)
                return Measurement(
                    self._extrapolate_result(full_result, changes, samples),
                    replace(
                        reference,
                        sampled_fraction=reference.sampled_fraction + scored_fraction,
                        estimate_count=reference.estimate_count + 1,
                    ),
                    scored_fraction,
                    bpb_margin=combine_uncertainties(bpb_errors, self._bpb_weights).compute_margin(_UPPER_QUANTILE),
                    watched_margin=margin,
                    domain_margins={
                        domain.name: error.compute_margin(_UPPER_QUANTILE) for domain, error in domain_errors
                    },
                    bpb_miss_bound=self._compute_miss_bound(full_result, samples),
                )
            sample_sizes = np.array([len(sample) for sample in samples])
            window_fraction = sample_sizes[weights > 0].sum() / self._window_counts[weights > 0].sum()
            # The finite population correction makes this less than `variance_ratio`.
            growth_factor = variance_ratio / (1 - window_fraction + window_fraction * variance_ratio)
            if not growth_factor * scored_fraction <= _MAX_SAMPLE_FRACTION:
                return None
            increments = np.maximum(sample_sizes * (min(growth_factor, 3) - 1), _INITIAL_WINDOW_COUNT / 2 * weights)
            target_sizes = sample_sizes + increments * (weights > 0)

    def _compute_miss_bound(self, full_result: Result, samples: list[Indices]) -> float:
        """Return the change in BPB if the loss doubles, or drops to 0, on windows that `samples` may have missed.

        The miss probabilities of several domains multiply, so in the worst case all those windows are in one domain.
        """
        strata = zip(self._heldout.domains, self._bpb_weights, samples, self._window_counts, strict=True)
        shifts = [
            weight * compute_missable_fraction(len(sample), int(window_count)) * full_result.leaves[domain.name].bpb
            for domain, weight, sample, window_count in strata
            if weight
        ]
        return max(shifts, default=math.nan)

    def _compute_uncertainties(
        self, changes: FloatArray, unit_counts: FloatArray, samples: list[Indices]
    ) -> list[Uncertainty]:
        """Return the uncertainty of each domain's ratio estimate of change per unit, sampled without replacement."""
        errors = []
        for sample, window_count in zip(samples, self._window_counts, strict=True):
            sample_size, unit_count = len(sample), unit_counts[sample].sum()
            if sample_size == window_count or not unit_count:
                errors.append(Uncertainty(0.0 if sample_size == window_count else math.nan, math.inf))
                continue
            residuals = changes[sample] - changes[sample].sum() / unit_count * unit_counts[sample]
            variance = (1 - sample_size / window_count) * sample_size * residuals.var(ddof=1)
            errors.append(Uncertainty(math.sqrt(variance) / unit_count, sample_size - 1))
        return errors

    def _extrapolate_result(self, full_result: Result, changes: FloatArray, samples: list[Indices]) -> Result:
        """Return `full_result` with each domain shifted by its sample's change per token or per byte."""
        domains = {}
        for domain, sample in zip(self._heldout.domains, samples, strict=True):
            previous, deltas = full_result.leaves[domain.name], changes[:, sample].sum(1).tolist()
            per_token, per_byte = (
                1 / max(1, float(sizes[sample].sum())) for sizes in (self._token_counts, self._byte_counts)
            )
            delta_per_byte, blocks = deltas[_TEXT_NATS] * per_byte, previous.blocks
            domains[domain.name] = replace(
                previous,
                nats=previous.nats + deltas[_NATS] * per_token * previous.tokens,
                text_nats=previous.text_nats + delta_per_byte * previous.bytes,
                correct_tokens=(previous.correct_tokens or 0) + round(deltas[_CORRECT] * per_token * previous.tokens),
                correct_completions=0,
                completions=0,
                context_sums={},
                blocks=blocks and replace(blocks, text_nats=blocks.text_nats + delta_per_byte * blocks.num_bytes),
            )
        return Result.from_domains(domains)
