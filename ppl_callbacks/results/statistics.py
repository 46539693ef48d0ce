"""Ratios of sums and their standard errors, clustered because the tokens of a document are not independent."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from ppl_callbacks.fileio import read_field
from ppl_callbacks.heldout.dataset import DocumentNames, Indices

type FloatArray = NDArray[np.float64]
type ClusterUnit = Literal["document", "block"]

MIN_DOCUMENTS = 5  # for a variance estimate by document
_TARGET_BLOCK_CLUSTERS = 64
_MAX_UNKNOWN_FRACTION = 0.01


def safe_divide(total: float, count: float) -> float:
    """Return `total / count`, or NaN if `count` is 0."""
    return total / count if count else math.nan


def compute_perplexity(nats: float, count: float) -> float:
    """Return `exp(nats / count)`, or infinity if that overflows, as it does for a diverged model."""
    try:
        return math.exp(safe_divide(nats, count))
    except OverflowError:
        return math.inf


def compute_bits_per_unit(text_nats: float, count: float) -> float:
    """Return bits per unit for `text_nats` over `count` bytes or characters."""
    return safe_divide(text_nats, count) / math.log(2)


def diagnose_unknown_text(unknown_count: float, known_count: float) -> str | None:
    """Return why bits per unit are invalid if unknown tokens cover too much text, which adds nothing to the loss."""
    fraction = safe_divide(unknown_count, unknown_count + known_count)
    if fraction > _MAX_UNKNOWN_FRACTION:
        return f"unknown tokens cover {fraction:.1%} of the text (the limit is {_MAX_UNKNOWN_FRACTION:.0%})"
    return None


def diagnose_missing_bpb(unknown_bytes: float, num_bytes: float) -> str | None:
    """Return why bits per byte is undefined for these byte counts, or None if it is defined."""
    empty_reason = None if num_bytes else "no scored token represents text, or no tokenizer was given"
    return diagnose_unknown_text(unknown_bytes, num_bytes) or empty_reason


def encode_json_float(value: float) -> float | str:
    """Return `value`, or a string that `float` parses if it is NaN or infinite, which JSON cannot represent."""
    return value if math.isfinite(value) else str(value)


def validate_confidence(confidence: float) -> None:
    """Raise unless `confidence` is strictly between 0 and 1. This rejects a percentage such as 95."""
    if not 0 < confidence < 1:
        raise ValueError(f"confidence must lie between 0 and 1, such as 0.95; got {confidence!r}.")


def compute_t_quantile(probability: float, degrees_of_freedom: float) -> float:
    """Return a quantile of Student's t distribution.

    The density is integrated over `atan(t / sqrt(degrees_of_freedom))`, where it is a power of the cosine.
    """
    if not degrees_of_freedom >= 1:
        return math.nan
    dof = min(degrees_of_freedom, 1e6)
    angles = np.linspace(0, math.atan(1e6 if dof < 100 else 10 / math.sqrt(dof)), 8193)
    density = np.cos(angles) ** (dof - 1)
    cumulative = np.concatenate([[0], np.cumsum(density[1:] + density[:-1])])
    angle = np.interp(abs(2 * probability - 1), cumulative / cumulative[-1], angles)
    return math.copysign(math.sqrt(dof) * math.tan(angle), probability - 0.5)


@dataclass(frozen=True)
class Uncertainty:
    """A standard error, its degrees of freedom, and the unit that was treated as independent."""

    stderr: float = math.nan
    degrees_of_freedom: float = math.nan
    unit: ClusterUnit = "document"

    def compute_margin(self, probability: float) -> float:
        """Return the distance from an estimate to its one-sided confidence bound at `probability`."""
        return self.stderr and self.stderr * compute_t_quantile(probability, self.degrees_of_freedom)

    def compute_interval(self, estimate: float, confidence: float) -> tuple[float, float]:
        """Return the two-sided confidence interval around `estimate`."""
        validate_confidence(confidence)
        margin = self.compute_margin((1 + confidence) / 2)
        return estimate - margin, estimate + margin


def compute_satterthwaite_dof(terms: Sequence[tuple[float, float]]) -> float:
    """Return the degrees of freedom of a sum of variances, from each term's variance and degrees of freedom."""
    denominator = sum(variance**2 / dof for variance, dof in terms if variance)
    return max(1, sum(variance for variance, _ in terms) ** 2 / denominator) if denominator else math.inf


def combine_uncertainties(uncertainties: Sequence[Uncertainty], weights: Sequence[float]) -> Uncertainty:
    """Return the uncertainty of a weighted sum of independent estimates."""
    terms = [
        ((weight * uncertainty.stderr) ** 2, uncertainty.degrees_of_freedom)
        for uncertainty, weight in zip(uncertainties, weights, strict=True)
        if weight
    ]
    total_variance = sum(variance for variance, _ in terms) if terms else math.nan
    unit: ClusterUnit = "block" if any(uncertainty.unit == "block" for uncertainty in uncertainties) else "document"
    return Uncertainty(math.sqrt(total_variance), compute_satterthwaite_dof(terms), unit)


def widen_uncertainty(uncertainty: Uncertainty, deviation: float) -> Uncertainty:
    """Return a conservative uncertainty for a stratum whose sample is too small to estimate its own variance.

    The standard error is at least `deviation`, the stratum's distance from the pooled value.
    """
    return Uncertainty(float(np.fmax(uncertainty.stderr, abs(deviation))), 1)


def compute_accuracy_stderr(correct_counts: Sequence[int], counts: Sequence[int], weights: Sequence[float]) -> float:
    """Return the standard error of a weighted mean of the strata's accuracies.

    A stratum with fewer than `MIN_DOCUMENTS` items uses the variance of all strata together.
    """
    total_count = sum(counts)
    if total_count < 2:
        return math.nan
    pooled_accuracy, variance = sum(correct_counts) / total_count, 0.0
    for correct_count, count, weight in zip(correct_counts, counts, weights, strict=True):
        if count:
            is_large = count >= MIN_DOCUMENTS
            accuracy, sample_size = (correct_count / count, count) if is_large else (pooled_accuracy, total_count)
            variance += weight**2 * accuracy * (1 - accuracy) * sample_size / (sample_size - 1) / count
    return math.sqrt(variance)


def compute_influences(nats: FloatArray, num_bytes: NDArray[Any]) -> FloatArray:
    """Return each block's first-order contribution to the error of bits per byte."""
    total_bytes = float(num_bytes.sum()) or math.nan
    with np.errstate(invalid="ignore"):
        return np.asarray((nats - nats.sum() / total_bytes * num_bytes) / (total_bytes * math.log(2)))


def compute_clustered_uncertainty(
    influences: FloatArray, num_bytes: NDArray[Any], documents: NDArray[Any]
) -> Uncertainty:
    """Return the cluster-robust uncertainty from arrays with one entry per block, in order.

    A cluster is a document or, with fewer than `MIN_DOCUMENTS` documents, a range of consecutive blocks.
    """
    unit: ClusterUnit = "document"
    clusters = documents
    if np.count_nonzero(np.bincount(documents, num_bytes)) < MIN_DOCUMENTS:
        # Adjacent blocks share a topic, so a few long ranges are closer to independent than many short ones.
        unit, clusters = "block", np.arange(len(documents)) // max(1, len(documents) // _TARGET_BLOCK_CLUSTERS)
    cluster_bytes = np.bincount(clusters, num_bytes)
    is_nonempty = cluster_bytes > 0
    if np.count_nonzero(is_nonempty) < 2:
        return Uncertainty(unit=unit)
    leverages = cluster_bytes[is_nonempty] / cluster_bytes.sum()
    # Bell and McCaffrey's correction: a large cluster shifts the ratio toward its own, which shrinks its residual.
    variance = float((np.bincount(clusters, influences)[is_nonempty] ** 2 / (1 - leverages)).sum())
    effective_cluster_count = 1 / float((leverages**2).sum())
    return Uncertainty(math.sqrt(variance), max(1, effective_cluster_count - 1), unit)


@dataclass(frozen=True, eq=False)
class Blocks:
    """The sums behind standard errors and comparisons: one entry per kilobyte of a document with a scored token."""

    names: DocumentNames
    documents: Indices  # the index of each block's document
    ordinals: Indices  # the index of each block within its document
    num_bytes: Indices
    text_nats: FloatArray

    def __post_init__(self) -> None:
        columns = (self.documents, self.ordinals, self.num_bytes, self.text_nats)
        if {column.shape for column in columns} != {(len(self.documents),)}:
            raise ValueError("the block columns 'documents', 'ordinals', 'bytes' and 'text_nats' differ in length")
        if len(self.names.source_indices) != len(self.names):
            raise ValueError("the document columns 'document_sources' and 'document_rows' differ in length")
        references = ((self.documents, len(self.names)), (self.names.source_indices, len(self.names.sources)))
        if any(indices.min(initial=0) < 0 or indices.max(initial=-1) >= count for indices, count in references):
            raise ValueError("the column 'documents' or 'document_sources' has an index out of range")

    @cached_property
    def uncertainty(self) -> Uncertainty:
        """The uncertainty of the blocks' bits per byte."""
        influences = compute_influences(self.text_nats, self.num_bytes)
        return compute_clustered_uncertainty(influences, self.num_bytes, self.documents)

    def sum_by_document(self) -> tuple[FloatArray, FloatArray]:
        """Return each document's text nats and byte count."""
        nats, num_bytes = (
            np.bincount(self.documents, column, len(self.names)).astype(np.float64)
            for column in (self.text_nats, self.num_bytes)
        )
        return nats, num_bytes

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON data that a result file stores."""
        return {
            "sources": self.names.sources,
            "document_sources": self.names.source_indices.tolist(),
            "document_rows": self.names.rows.tolist(),
            "documents": self.documents.tolist(),
            "ordinals": self.ordinals.tolist(),
            "bytes": self.num_bytes.tolist(),
            "text_nats": [encode_json_float(nats) for nats in self.text_nats.tolist()],
        }

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> "Blocks":
        """Invert `to_dict`."""
        source_indices, rows, documents, ordinals, num_bytes = (
            np.array(data[key], np.int32)
            for key in ("document_sources", "document_rows", "documents", "ordinals", "bytes")
        )
        text_nats = np.array([float(nats) for nats in data["text_nats"]])
        names = DocumentNames(read_field(data, "sources", list), source_indices, rows)
        return cls(names, documents, ordinals, num_bytes, text_nats)
