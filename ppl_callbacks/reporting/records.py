"""The records of a run that adapters and reporters read, with the watched metric and the logged keys.

Adapters and reporters depend on these records only, and not on the monitor's state.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ppl_callbacks.config import MonitorConfig
from ppl_callbacks.contamination.overlap import Overlap
from ppl_callbacks.heldout.dataset import Counts, HeldOutDataset
from ppl_callbacks.results.comparison import compare
from ppl_callbacks.results.result import CHOICE_METRICS, CHOICE_SCORES, Result
from ppl_callbacks.results.statistics import Uncertainty, combine_uncertainties, diagnose_missing_bpb
from ppl_callbacks.scoring.eval_loop import ScoringSetup, drop_accuracy_counts
from ppl_callbacks.scoring.scores import Scores, summarize_scores

type Logs = dict[str, float]

_POOLED_SCORES = ("bpb", "ppl", "loss", "bpc", "word_ppl", "accuracy")
_DOMAIN_SCORES = ("bpb", "ppl", "loss")


@dataclass(frozen=True)
class CurvePoint:
    """One evaluation on the curve.

    Attributes:
        step: The number of optimizer steps taken before the evaluation.
        bpb: Bits per byte on the full dataset.
        low: The lower bound of the 95% confidence interval of `bpb`.
        high: The upper bound of that interval.
        watched: The value of the metric that `watch` selects.
        domains: Bits per byte on each named domain.
        change_margin: The half-width of the 95% interval of the change in `bpb` since the first point, paired by
            document.
    """

    step: int
    bpb: float
    low: float
    high: float
    watched: float
    domains: dict[str, float]
    change_margin: float


@dataclass(frozen=True)
class BestScore:
    """The lowest watched value so far, excluding the baseline."""

    step: int
    value: float


@dataclass(frozen=True)
class Alert:
    """A condition that is reported to the user immediately."""

    title: str
    message: str


@dataclass(frozen=True)
class EvalOverview:
    """The dataset that a run scores, and the scoring setup."""

    heldout: HeldOutDataset
    setup: ScoringSetup
    leak_exempt_fraction: float | None  # of the scored tokens, which leak detection ignores


@dataclass(frozen=True, eq=False)
class Evaluation:
    """One evaluation, with the history of the run up to it."""

    name: str
    watch: str
    step: int
    logs: Logs
    result: Result  # of the latest full pass, which is this evaluation unless it is an estimate
    first_result: Result
    curve: tuple[CurvePoint, ...]
    baseline_value: float | None
    best: BestScore | None
    is_baseline: bool
    stop_reason: str | None
    patience_left: int | None
    notes: tuple[str, ...]  # the message of every alert so far
    seconds: float = 0.0
    compile_seconds: float = 0.0
    alerts: tuple[Alert, ...] = ()  # raised by this evaluation
    overlap: Overlap | None = None
    token_scores: Scores | None = None  # the held-out tokens and their scores; only with `log_text`
    is_exact: bool = True  # False for a subsampled estimate
    previous_exact_bests: Logs | None = None  # with `tolerance`: each score's best in the earlier full passes

    @property
    def is_best(self) -> bool:
        """Whether this evaluation is the best so far."""
        return self.best is not None and self.best.step == self.step


def get_watched_value(watch: str, result: Result) -> float:
    """Return the metric that `watch` selects, which determines the best checkpoint and early stopping."""
    if watch in ("bpb", "macro_bpb", "loss"):
        return float(getattr(result, watch))
    return result.domains[watch.removesuffix("_bpb")].bpb


def create_curve_point(
    step: int, result: Result, first_result: Result, watch: str = "bpb", sampling_margin: float = 0.0
) -> CurvePoint:
    """Return the point of `result` on a curve that starts at `first_result`."""
    domains = {name: domain.bpb for name, domain in result.domains.items()}
    low, high = compare(first_result, result, top=0).interval
    margin = math.hypot((high - low) / 2, sampling_margin)
    return CurvePoint(step, result.bpb, *result.bpb_interval(), get_watched_value(watch, result), domains, margin)


def get_source_counts(heldout: HeldOutDataset) -> dict[str, Counts]:
    """Return each domain's full size, even if only a sample of it is scored."""
    return {domain.name: domain.source or domain.counts for domain in heldout.domains}


def compute_watch_weights(watch: str, source_counts: Mapping[str, Counts | Result]) -> dict[str, float]:
    """Return each domain's weight in the watched value, a weighted sum of the domains' bits per byte or losses.

    `source_counts` has the full size of each domain, not that of its sample.
    """
    if watch in ("bpb", "loss"):
        unit = "bytes" if watch == "bpb" else "tokens"
        total_size = max(1, sum(getattr(counts, unit) for counts in source_counts.values()))
        return {name: getattr(counts, unit) / total_size for name, counts in source_counts.items()}
    return {
        name: 1 / len(source_counts) if watch == "macro_bpb" else float(watch == f"{name}_bpb")
        for name in source_counts
    }


def compute_watched_uncertainty(
    watch: str, result: Result, bpb_uncertainties: Mapping[str, Uncertainty]
) -> Uncertainty:
    """Return the uncertainty of the watched value, from that of each domain's bits per byte."""
    leaves = result.leaves
    weights = compute_watch_weights(watch, {name: leaf.source or leaf for name, leaf in leaves.items()})
    if watch == "loss":
        weights = {name: weights[name] * math.log(2) * leaf.bytes / leaf.tokens for name, leaf in leaves.items()}
    return combine_uncertainties([bpb_uncertainties[name] for name in weights], list(weights.values()))


def validate_watch(config: MonitorConfig, heldout: HeldOutDataset) -> None:
    """Raise if `watch`, `max_regression` or `confidence` needs a domain or a metric that `heldout` lacks."""
    domain_names = [domain.name for domain in heldout.domains]
    named_domains = [name for name in domain_names if name]
    choices = ["bpb", "loss", *(f"{name}_bpb" for name in (["macro", *named_domains] if named_domains else []))]
    if config.watch not in choices:
        raise ValueError(f"watch must be one of {choices}, got {config.watch!r}.")
    limits = config.get_regression_limits(domain_names)
    if unknown_names := set(limits) - set(domain_names):
        raise ValueError(f"max_regression has the key {unknown_names.pop()!r}, but the domains are {named_domains}.")

    weights = compute_watch_weights(config.watch, get_source_counts(heldout))
    for domain in heldout.domains:
        is_watched = bool(weights[domain.name]) or not any(weights.values())
        needs_bpb = is_watched and (config.watch != "loss" or config.confidence is not None)
        problem = diagnose_missing_bpb(domain.counts.unknown_bytes, domain.counts.bytes)
        display_name = domain.name or config.name
        if problem and (needs_bpb or domain.name in limits):
            raise ValueError(
                f"Bits per byte cannot be watched for {display_name}: {problem}. "
                "Use a tokenizer that covers the text, or watch='loss'."
            )
        if is_watched and config.confidence is not None and (domain.block_bytes > 0).sum() < 2:
            advice = " in this sample. Increase max_tokens" if domain.source else ""
            raise ValueError(f"confidence= needs an error bar, but {display_name} is one short document{advice}.")


def format_key(config: MonitorConfig, *parts: str) -> str:
    """Return a logged key such as `eval/heldout_code_bpb`. Empty `parts`, such as an unnamed domain, are omitted."""
    return "_".join([f"eval/{config.name}", *filter(None, parts)])


def get_score_keys(config: MonitorConfig, domains: Sequence[str]) -> list[str]:
    """Return the keys that every evaluation logs, which an early stopper, checkpoint or scheduler may monitor."""
    clean_keys = [format_key(config, "clean_bpb")] if config.check_leaks and config.tolerance is None else []
    choice_keys = [format_key(config, domain, score) for domain in ("", *domains) for score in CHOICE_SCORES]
    return [format_key(config, *parts) for parts in _list_domain_scores(domains)] + choice_keys + clean_keys


def get_panel_keys(name: str, domains: Sequence[str]) -> set[str]:
    """Return the keys that get their own W&B panel."""
    suffixes = ["bpb", "loss", "ppl", "accuracy", "leaked", *CHOICE_SCORES]
    suffixes += [f"{domain}_{score}" for domain in domains for score in ("bpb", *CHOICE_SCORES)]
    return {f"eval/{name}_{suffix}" for suffix in suffixes}


def is_lower_better(key: str) -> bool:
    """Return whether the score logged under `key` improves as it decreases."""
    return not key.endswith(("accuracy", "accuracy_norm"))


def build_result_logs(config: MonitorConfig, result: Result, first_result: Result | None) -> Logs:
    """Return the metrics of `result` by logged key, with the change since `first_result` if that is given."""
    results_by_domain = {"": result, **result.domains}
    logs = {
        format_key(config, name, score): getattr(results_by_domain[name], score)
        for name, score in _list_domain_scores(list(result.domains))
    }
    for name, domain in results_by_domain.items():
        logs[format_key(config, name, "bpb_stderr")] = domain.bpb_stderr
        if first_result is not None:
            logs[format_key(config, name, "bpb_change")] = domain.bpb - first_result.domains.get(name, first_result).bpb
        if domain.completions and domain.correct_completions is not None:
            logs[format_key(config, name, "completion_accuracy")] = domain.completion_accuracy
        if domain.questions:
            logs |= {format_key(config, name, metric): getattr(domain, metric) for metric in CHOICE_METRICS}
    return logs


def find_undefined_keys(config: MonitorConfig, heldout: HeldOutDataset) -> set[str]:
    """Return the keys that are NaN for any model, such as bits per byte without a tokenizer. They are not logged."""
    result = summarize_scores(heldout, heldout.scored, heldout.scored)  # as if every token had a loss of one nat
    result = result if config.token_loss is None else drop_accuracy_counts(result)
    undefined_keys = {key for key, value in build_result_logs(config, result, result).items() if math.isnan(value)}
    for name, domain in {"": result, **result.domains}.items():
        if not domain.questions:
            undefined_keys |= {format_key(config, name, score) for score in CHOICE_SCORES}
        if domain.bpb_problem:
            undefined_keys |= {format_key(config, name, "clean_bpb"), format_key(config, name, "bpb_sampling_error")}
    return undefined_keys


def _list_domain_scores(domains: Sequence[str]) -> list[tuple[str, str]]:
    """Return (domain, score) name pairs. Pooled scores have the domain ''."""
    pooled_pairs = [("", score) for score in (*_POOLED_SCORES, *(["macro_bpb"] if domains else []))]
    return pooled_pairs + [(domain, score) for domain in domains for score in _DOMAIN_SCORES]
