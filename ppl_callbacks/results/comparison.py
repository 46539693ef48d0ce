"""The paired change between two results on the same text, or between two groups of runs that differ only in seed."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ppl_callbacks.results.result import Result
from ppl_callbacks.results.statistics import (
    Blocks,
    ClusterUnit,
    Uncertainty,
    compute_clustered_uncertainty,
    compute_influences,
    compute_satterthwaite_dof,
    validate_confidence,
)

_CORRECT_COUNT_FIELDS = ("correct_tokens", "correct_completions", "correct_choices", "correct_choices_norm")


@dataclass(frozen=True)
class DocumentChange:
    """One document's bits per byte, before and after."""

    domain: str
    index: int
    name: str
    num_bytes: int
    before_bpb: float
    after_bpb: float

    @property
    def delta_bpb(self) -> float:
        """`after_bpb - before_bpb`."""
        return self.after_bpb - self.before_bpb


@dataclass(frozen=True, repr=False)
class Comparison:
    """The paired change between two results. Every change is after minus before, so an improvement is negative.

    Attributes:
        before: The first result, or the mean of the first group.
        after: The second result, or the mean of the second group.
        uncertainty: The standard error of `delta_bpb`, with its degrees of freedom and cluster unit.
        confidence: The confidence level of `interval`.
        domains: A `Comparison` for each named domain.
        worsened: The documents whose total bits increased most, largest increase first.
        improved: The documents whose total bits decreased most, largest decrease first.
        runs: The number of results in each group, without exact duplicates. With one each, the comparison applies
            only to those two checkpoints.
        spread: The standard deviation of bits per byte over each group's runs; NaN for a single run.
    """

    before: Result
    after: Result
    uncertainty: Uncertainty
    confidence: float
    domains: dict[str, "Comparison"]
    worsened: list[DocumentChange]
    improved: list[DocumentChange]
    runs: tuple[int, int] = (1, 1)
    spread: tuple[float, float] = (math.nan, math.nan)

    @property
    def delta_bpb(self) -> float:
        """The change in bits per byte."""
        return self.after.bpb - self.before.bpb

    @property
    def stderr(self) -> float:
        """The standard error of `delta_bpb`, paired by document. It includes any variance between seeds."""
        return self.uncertainty.stderr

    @property
    def stderr_unit(self) -> ClusterUnit:
        """'document' if the standard error generalizes to similar documents; 'block' if it applies to these only."""
        return self.uncertainty.unit

    @property
    def interval(self) -> tuple[float, float]:
        """The confidence interval of `delta_bpb`, at `confidence`."""
        return self.uncertainty.compute_interval(self.delta_bpb, self.confidence)

    @property
    def significant(self) -> bool:
        """Whether `interval` excludes zero."""
        low, high = self.interval
        return low > 0 or high < 0

    @property
    def delta_ppl(self) -> float | None:
        """The change in perplexity, or None if the fingerprints differ, which makes perplexities incomparable."""
        return self.after.ppl - self.before.ppl if self.before.fingerprint == self.after.fingerprint else None

    @property
    def differences(self) -> dict[str, tuple[Any, Any]]:
        """The settings that differ, as (before, after) pairs. This includes precision if both results record it."""
        before, after = self.before.settings_dict, self.after.settings_dict
        if self.before.precision and self.after.precision:
            before["precision"], after["precision"] = self.before.precision, self.after.precision
        return {key: (before.get(key), after.get(key)) for key in before | after if before.get(key) != after.get(key)}

    def __repr__(self) -> str:
        low, high = self.interval
        scope = ", these documents only" if self.stderr_unit == "block" else ""
        runs = "these two checkpoints alone" if self.runs == (1, 1) else f"runs={self.runs}"
        differences = f", differences={self.differences}" if self.differences else ""
        return (
            f"Comparison(delta_bpb={self.delta_bpb:+.4f}, stderr={self.stderr:.4f}, "
            f"{self.confidence * 100:g}% interval=({low:+.4f}, {high:+.4f}), {runs}{scope}{differences})"
        )


@dataclass(frozen=True)
class _SeedVariance:
    """The variance of a group's runs around their mean bits per byte."""

    run_count: int = 1
    variance: float = math.nan  # of one run's score
    document_variance: float = math.nan  # the part of `variance` that a larger held-out set would average out


def compare(
    before: Result | Iterable[Result], after: Result | Iterable[Result], *, confidence: float = 0.95, top: int = 10
) -> Comparison:
    """Return the change in bits per byte from `before` to `after`, overall and by domain.

    Args:
        before: One result, or the results of several runs that differ only in seed.
        after: The same. If either has several seeds, the standard error includes the variance between runs as well
            as that between documents.
        confidence: The confidence level of the interval.
        top: The maximum number of documents in each of `worsened` and `improved`.
    """
    before_runs, after_runs = _normalize_runs(before), _normalize_runs(after)
    if before_runs[0].text_fingerprint != after_runs[0].text_fingerprint:
        raise ValueError(
            f"These results are for different text ({before_runs[0].bytes:,} and {after_runs[0].bytes:,} bytes), so "
            "their difference does not measure the models. Score the same data under the same domain names. "
            "The rows that a callback takes from its trainer differ from their source file: "
            "score both runs with `ppl-callbacks eval`, or pass that file as the callback's data. "
            "A max_tokens sample also depends on the tokenizer, window and stride."
        )
    validate_confidence(confidence)
    before_runs = [_fill_source_counts(run, after_runs[0]) for run in before_runs]
    after_runs = [_fill_source_counts(run, before_runs[0]) for run in after_runs]
    change = _compare_pair(average_results(before_runs), average_results(after_runs), confidence, top)
    return _add_seed_variance(
        change, _compare_to_mean(change.before, before_runs), _compare_to_mean(change.after, after_runs)
    )


def validate_seed_group(runs: Sequence[Result]) -> None:
    """Raise unless `runs` are results with one fingerprint, so that their variance measures only the seed."""
    if not runs:
        raise ValueError("before and after each need at least one result, got none.")
    if invalid := [run for run in runs if not isinstance(run, Result)]:
        raise TypeError(f"Expected a Result or a list of them, got {invalid[0]!r:.60}. Read a file with Result.load.")
    if len({run.fingerprint for run in runs}) > 1:
        raise ValueError(
            "The seeds of one run must have the same fingerprint, "
            "but these differ in text, tokenizer, window, stride or prefix."
        )


def deduplicate_results(runs: Iterable[Result]) -> list[Result]:
    """Return one result per distinct score. Duplicates have zero variance, which makes any difference significant."""
    return list({(run.nats, run.text_nats): run for run in runs}.values())


def average_results(runs: Sequence[Result]) -> Result:
    """Return a result whose sums are the means over `runs`, with counts of correct predictions rounded."""
    first_run = runs[0]
    if len(runs) == 1:
        return first_run
    correct_counts: dict[str, Any] = {
        name: _compute_mean_count([getattr(run, name) for run in runs]) for name in _CORRECT_COUNT_FIELDS
    }
    block_nats = [run.blocks.text_nats for run in runs if run.blocks]
    blocks = first_run.blocks if len(block_nats) == len(runs) else None
    steps = {run.step for run in runs}
    return replace(
        first_run,
        nats=_compute_mean([run.nats for run in runs]),
        text_nats=_compute_mean([run.text_nats for run in runs]),
        domains={name: average_results([run.domains[name] for run in runs]) for name in first_run.domains},
        context_sums={
            length: (_compute_mean([run.context_sums[length][0] for run in runs]), num_bytes)
            for length, (_, num_bytes) in first_run.context_sums.items()
        },
        blocks=blocks and replace(blocks, text_nats=np.mean(block_nats, axis=0)),
        step=steps.pop() if len(steps) == 1 else None,
        model=_join_unique_names(run.model for run in runs),
        precision=_join_unique_names(run.precision for run in runs),
        checkpoint_stamp=None,
        **correct_counts,
    )


def _compute_mean(values: Sequence[float]) -> float:
    return sum(values) / len(values)


def _compute_mean_count(counts: Sequence[Any]) -> int | None:
    return None if None in counts else round(_compute_mean(counts))


def _join_unique_names(names: Iterable[str | None]) -> str | None:
    return " and ".join(sorted(set(filter(None, names)))) or None


def _normalize_runs(group: Result | Iterable[Result]) -> list[Result]:
    runs: list[Any] = list(group) if isinstance(group, Iterable) and not isinstance(group, str) else [group]
    validate_seed_group(runs)
    return deduplicate_results(runs)


def _fill_source_counts(result: Result, reference: Result) -> Result:
    """Copy the full sizes of sampled domains from `reference` if `result` lacks them, as a version 1 file does."""
    if result.is_sample or not (reference.is_sample and reference.domains):
        return result
    domains = {name: replace(domain, source=reference.domains[name].source) for name, domain in result.domains.items()}
    return replace(result, domains=domains)


def _compare_pair(before: Result, after: Result, confidence: float, top: int) -> Comparison:
    domains = {
        name: _compare_domain(name, before.leaves[name], leaf, confidence, top) for name, leaf in after.leaves.items()
    }
    if "" in domains:
        return domains[""]
    uncertainties = [domain.uncertainty for domain in domains.values()]
    uncertainty = after.pool_uncertainties(uncertainties, [domain.delta_bpb for domain in domains.values()])
    changes = [change for domain in domains.values() for change in domain.worsened + domain.improved]
    return Comparison(before, after, uncertainty, confidence, domains, *_split_top_changes(changes, top))


def _compare_domain(domain: str, before: Result, after: Result, confidence: float, top: int) -> Comparison:
    if before.blocks is None or after.blocks is None or before.bpb_problem or after.bpb_problem:
        return Comparison(before, after, Uncertainty(), confidence, {}, [], [])
    changes = _find_largest_changes(domain, before.blocks, after.blocks, top) if top else []
    uncertainty = _compute_paired_uncertainty(before.blocks, after.blocks)
    return Comparison(before, after, uncertainty, confidence, {}, *_split_top_changes(changes, top))


def _find_largest_changes(domain: str, before: Blocks, after: Blocks, top: int) -> list[DocumentChange]:
    """Return the `top` documents at each end of the order by change in total bits."""
    (before_nats, before_bytes), (after_nats, after_bytes) = before.sum_by_document(), after.sum_by_document()
    common_indices = np.flatnonzero((before_bytes > 0) & (after_bytes > 0))
    before_bpb = before_nats[common_indices] / before_bytes[common_indices] / math.log(2)
    after_bpb = after_nats[common_indices] / after_bytes[common_indices] / math.log(2)
    with np.errstate(invalid="ignore"):
        order = np.argsort((after_bpb - before_bpb) * after_bytes[common_indices]).tolist()
    changes = []
    for position in sorted({*order[:top], *order[::-1][:top]}):
        index = int(common_indices[position])
        scores = (float(before_bpb[position]), float(after_bpb[position]))
        changes.append(DocumentChange(domain, index, after.names[index], int(after_bytes[index]), *scores))
    return changes


def _split_top_changes(changes: list[DocumentChange], top: int) -> tuple[list[DocumentChange], list[DocumentChange]]:
    """Return the `top` most worsened and the `top` most improved documents."""
    # Sorted by total bits: by bits per byte, the shortest documents would fill both lists.
    ranked = sorted(changes, key=lambda change: change.delta_bpb * change.num_bytes)
    worsened = [change for change in ranked[::-1] if change.delta_bpb > 0]
    return worsened[:top], [change for change in ranked if change.delta_bpb < 0][:top]


def _compute_paired_uncertainty(before: Blocks, after: Blocks) -> Uncertainty:
    # Blocks are joined by key, since a block with scored tokens under one tokenizer may have none under another.
    keys = np.concatenate([(blocks.documents.astype(np.int64) << 32) + blocks.ordinals for blocks in (before, after)])
    unique_keys, key_indices = np.unique(keys, return_inverse=True)
    signed_influences = [
        sign * compute_influences(blocks.text_nats, blocks.num_bytes) for sign, blocks in ((-1, before), (1, after))
    ]
    influences = np.bincount(key_indices, np.concatenate(signed_influences)).astype(np.float64)
    num_bytes = np.bincount(key_indices, np.concatenate([before.num_bytes, after.num_bytes]))
    return compute_clustered_uncertainty(influences, num_bytes, unique_keys >> 32)


def _compare_to_mean(mean: Result, runs: Sequence[Result]) -> list[Comparison]:
    """Return each run's paired deviation from `mean`, or an empty list for a single run."""
    return [_compare_pair(mean, run, confidence=0.95, top=0) for run in runs] if len(runs) > 1 else []


def _add_seed_variance(change: Comparison, *group_deviations: Sequence[Comparison]) -> Comparison:
    """Return `change`, between two group means, with each group's seed variance added to its standard errors."""
    before, after = map(_estimate_seed_variance, group_deviations)
    domains = {
        name: _add_seed_variance(domain, *([run.domains[name] for run in group] for group in group_deviations))
        for name, domain in change.domains.items()
    }
    return replace(
        change,
        uncertainty=_compute_total_uncertainty(change.uncertainty, before, after),
        domains=domains,
        runs=(before.run_count, after.run_count),
        spread=(math.sqrt(before.variance), math.sqrt(after.variance)),
    )


def _estimate_seed_variance(deviations: Sequence[Comparison]) -> _SeedVariance:
    if len(deviations) < 2:
        return _SeedVariance()
    variance = sum(run.delta_bpb * run.delta_bpb for run in deviations) / (len(deviations) - 1)
    document_variance = sum(run.stderr * run.stderr for run in deviations) / (len(deviations) - 1)
    return _SeedVariance(len(deviations), variance, document_variance)


def _compute_total_uncertainty(paired: Uncertainty, before: _SeedVariance, after: _SeedVariance) -> Uncertainty:
    """Return the uncertainty of the change between two group means. `paired` covers only the sample of documents."""
    groups = [group for group in (before, after) if group.run_count > 1]
    if not groups:
        return paired
    # A single run gives no variance estimate, so it is assumed to have the variance of the other group.
    single_run_count = 2 - len(groups)
    weighted_groups = [(1 / group.run_count + single_run_count, group) for group in groups]
    terms = [(weight * group.variance, float(group.run_count - 1)) for weight, group in weighted_groups]
    # The run-by-document interaction is part of both variances, so it is subtracted once.
    interaction_variance = sum(weight * group.document_variance for weight, group in weighted_groups)
    terms.append((float(np.maximum(paired.stderr**2 - interaction_variance, 0)), paired.degrees_of_freedom))
    # For the degrees of freedom, each variance is inflated as if its estimate were at about its lower quartile. Two
    # seeds are often close by chance. The unadjusted formula then takes the documents' degrees of freedom exactly when
    # the seed variance is underestimated, and the coverage of 95% intervals falls as low as 87%.
    inflated_terms = [(variance * (1 + 8 / dof**2), dof) for variance, dof in terms if variance]
    stderr = math.sqrt(sum(variance for variance, _ in terms))
    return Uncertainty(stderr, compute_satterthwaite_dof(inflated_terms), paired.unit)
