"""`Result`: the sums of one evaluation, the metrics derived from them, and their JSON format."""

import json
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from ppl_callbacks.data.documents import combine_fingerprints
from ppl_callbacks.fileio import read_field, wrap_parse_errors, write_text_atomic
from ppl_callbacks.heldout.dataset import Counts, ScoringSettings
from ppl_callbacks.results.outputs import validate_replaceable
from ppl_callbacks.results.statistics import (
    MIN_DOCUMENTS,
    Blocks,
    ClusterUnit,
    Uncertainty,
    combine_uncertainties,
    compute_accuracy_stderr,
    compute_bits_per_unit,
    compute_perplexity,
    diagnose_missing_bpb,
    encode_json_float,
    safe_divide,
    widen_uncertainty,
)

CHOICE_SCORES = ("choice_accuracy", "choice_accuracy_norm")
CHOICE_METRICS = tuple(name for score in CHOICE_SCORES for name in (score, f"{score}_stderr"))

_FORMAT_NAME = "ppl_callbacks.result"
_FORMAT_VERSION = 2
_NATS_FIELDS = ("nats", "text_nats")
_COUNT_FIELDS = ("tokens", "bytes", "characters", "words", "unknown_bytes", "completions")
_ACCURACY_FIELDS = ("correct_tokens", "correct_completions")
_CHOICE_FIELDS = ("questions", "correct_choices", "correct_choices_norm")
_SUM_FIELDS = _NATS_FIELDS + _COUNT_FIELDS + _ACCURACY_FIELDS + _CHOICE_FIELDS
_METADATA_TYPES = {"step": int, "model": str, "precision": str, "checkpoint_stamp": str}
_METRICS = ("loss", "ppl", "bpb", "bpc", "word_ppl", "accuracy", "completion_accuracy", "bpb_stderr", "macro_bpb")


@dataclass(frozen=True, repr=False)
class Result:
    """Sums over the scored tokens, and the metrics derived from them. An undefined metric is NaN.

    Under `max_tokens` the sums cover the sample, and pooled metrics weight each domain by its full size.

    Attributes:
        nats: The negative log-likelihood of all scored tokens, in nats.
        text_nats: The same for the tokens that represent text, which excludes special tokens.
        tokens: The number of scored tokens.
        bytes: The number of UTF-8 bytes in the text that they cover.
        characters: The number of Unicode code points in that text.
        words: The number of whitespace-separated words in that text.
        unknown_bytes: The bytes of text that the tokenizer mapped to unknown tokens; not included in `bytes`.
        completions: The number of documents that have a prompt.
        correct_tokens: Scored tokens whose logit was strictly the highest; None if logits were not available.
        correct_completions: Prompted documents in which every scored token was correct.
        fingerprint: Perplexities are comparable only if this is equal.
        text_fingerprint: Bits per byte are comparable if this is equal.
        settings: The window, stride, prefix, sample size and vocabulary size.
        domains: A `Result` for each named domain.
        context_sums: Text nats and bytes by context length, rounded up to a power of two.
        blocks: Sums by document and by kilobyte, used for standard errors and comparisons.
        source: The estimated size of the full domain, if only a sample of it was scored.
        questions: The number of documents that are the correct answer to a multiple-choice question.
        correct_choices: Questions whose correct answer was more probable than every other choice.
        correct_choices_norm: Questions whose correct answer had the highest log-probability per byte.
        step: The number of optimizer steps that the model had taken. This and the next three attributes are None if
            unknown, and `==` ignores them.
        model: The model's name on the Hub, its directory, or its class.
        precision: The model's compute precision, such as "float32" or "bfloat16 autocast".
        checkpoint_stamp: A fingerprint of the files that `ppl-callbacks eval` loaded, to identify them on a rerun.
    """

    nats: float
    text_nats: float
    tokens: int
    bytes: int
    characters: int
    words: int
    unknown_bytes: int = 0
    completions: int = 0
    correct_tokens: int | None = None
    correct_completions: int | None = None
    fingerprint: str = ""
    text_fingerprint: str = ""
    settings: ScoringSettings | None = None
    domains: dict[str, "Result"] = field(default_factory=dict)
    context_sums: dict[int, tuple[float, int]] = field(default_factory=dict)
    blocks: Blocks | None = field(default=None, compare=False)
    source: Counts | None = None
    questions: int = 0
    correct_choices: int = 0
    correct_choices_norm: int = 0
    step: int | None = field(default=None, compare=False)
    model: str | None = field(default=None, compare=False)
    precision: str | None = field(default=None, compare=False)
    checkpoint_stamp: str | None = field(default=None, compare=False)

    @classmethod
    def from_domains(cls, domains: Mapping[str, "Result"]) -> "Result":
        """Return the sum of `domains`. A single domain named '' is returned unchanged."""
        if "" in domains:
            return domains[""]
        results = list(domains.values())
        sums: dict[str, Any] = {name: sum(getattr(result, name) for result in results) for name in _SUM_FIELDS}
        context_sums = {}
        for length in sorted({length for result in results for length in result.context_sums}):
            nats, num_bytes = zip(*(result.context_sums.get(length, (0.0, 0)) for result in results), strict=True)
            context_sums[length] = (sum(nats), sum(num_bytes))
        return cls(
            **sums,
            fingerprint=combine_fingerprints({name: domain.fingerprint for name, domain in domains.items()}),
            text_fingerprint=combine_fingerprints({name: domain.text_fingerprint for name, domain in domains.items()}),
            settings=results[0].settings,
            domains=dict(domains),
            context_sums=context_sums,
        )

    @property
    def leaves(self) -> dict[str, "Result"]:
        """`domains`, or this result under the name '' if it has none."""
        return self.domains or {"": self}

    @property
    def settings_dict(self) -> dict[str, Any]:
        """`settings` as a new dict, which is empty if they are unknown."""
        return {} if self.settings is None else asdict(self.settings)

    @property
    def is_sample(self) -> bool:
        """Whether `max_tokens` left part of any domain unscored."""
        return any(leaf.source for leaf in self.leaves.values())

    def get_scale_factor(self, unit: str) -> float:
        """Return the ratio of one domain's full size to its sample's, in a `unit` such as "bytes" or "tokens"."""
        if self.source is None:
            return 1.0
        if not (getattr(self.source, unit, 0) and getattr(self, unit)):
            unit = "tokens"
        return float(getattr(self.source, unit) / getattr(self, unit))

    def weights(self, unit: str) -> dict[str, float]:
        """Return each domain's fraction of the full dataset, with `unit` "bytes" or "tokens"."""
        sizes = {name: leaf.get_scale_factor(unit) * getattr(leaf, unit) for name, leaf in self.leaves.items()}
        total_size = max(1, sum(sizes.values()))
        return {name: size / total_size for name, size in sizes.items()}

    def _compute_totals(self, field_name: str, unit: str) -> tuple[float, float]:
        """Return the totals of `field_name` and `unit`, with sampled domains scaled to their full size."""
        if not (self.domains and self.is_sample):
            return getattr(self, field_name), getattr(self, unit)
        total, count = (
            sum(domain.get_scale_factor(unit) * getattr(domain, name) for domain in self.domains.values())
            for name in (field_name, unit)
        )
        return total, count

    def _compute_text_totals(self, unit: str) -> tuple[float, float]:
        return (math.nan, 1) if self.bpb_problem else self._compute_totals("text_nats", unit)

    @property
    def loss(self) -> float:
        """The mean negative log-likelihood, in nats per token."""
        return safe_divide(*self._compute_totals("nats", "tokens"))

    @property
    def ppl(self) -> float:
        """Perplexity: `exp(loss)`. It is comparable only between models that share a tokenizer."""
        return compute_perplexity(*self._compute_totals("nats", "tokens"))

    @property
    def bpb_problem(self) -> str | None:
        """Why the metrics per byte, character and word are NaN, or None if they are defined."""
        return diagnose_missing_bpb(*self._compute_totals("unknown_bytes", "bytes"))

    @property
    def bpb(self) -> float:
        """Bits per UTF-8 byte of the text. It is comparable across tokenizers."""
        return compute_bits_per_unit(*self._compute_text_totals("bytes"))

    @property
    def bpc(self) -> float:
        """Bits per Unicode code point."""
        return compute_bits_per_unit(*self._compute_text_totals("characters"))

    @property
    def word_ppl(self) -> float:
        """Perplexity per whitespace-separated word."""
        return compute_perplexity(*self._compute_text_totals("words"))

    @property
    def macro_bpb(self) -> float:
        """The unweighted mean of the domains' bits per byte."""
        return sum(leaf.bpb for leaf in self.leaves.values()) / len(self.leaves)

    @property
    def accuracy(self) -> float:
        """The fraction of scored tokens whose logit was strictly the highest."""
        if self.correct_tokens is None:
            return math.nan
        return safe_divide(*self._compute_totals("correct_tokens", "tokens"))

    @property
    def completion_accuracy(self) -> float:
        """The fraction of prompted documents in which every scored token was the top prediction."""
        if self.correct_completions is None:
            return math.nan
        return safe_divide(*self._compute_totals("correct_completions", "completions"))

    @property
    def choice_accuracy(self) -> float:
        """The fraction of questions whose correct choice has the highest log-probability. A tie is incorrect."""
        return safe_divide(*self._compute_totals("correct_choices", "questions"))

    @property
    def choice_accuracy_norm(self) -> float:
        """The fraction of questions whose correct choice has the highest log-probability per byte."""
        return safe_divide(*self._compute_totals("correct_choices_norm", "questions"))

    @property
    def choice_accuracy_stderr(self) -> float:
        """The standard error of `choice_accuracy`."""
        return self._compute_choice_stderr("correct_choices")

    @property
    def choice_accuracy_norm_stderr(self) -> float:
        """The standard error of `choice_accuracy_norm`."""
        return self._compute_choice_stderr("correct_choices_norm")

    def _compute_choice_stderr(self, field_name: str) -> float:
        correct_counts, question_counts = (
            [getattr(leaf, name) for leaf in self.leaves.values()] for name in (field_name, "questions")
        )
        return compute_accuracy_stderr(correct_counts, question_counts, list(self.weights("questions").values()))

    @property
    def bpb_by_context(self) -> dict[int, float]:
        """Bits per byte by context length in tokens, rounded up to a power of two."""
        total_nats, total_bytes = (dict.fromkeys(self.context_sums, 0.0) for _ in range(2))
        for leaf in self.leaves.values():
            for length, (nats, num_bytes) in leaf.context_sums.items():
                total_nats[length] += leaf.get_scale_factor("bytes") * nats
                total_bytes[length] += leaf.get_scale_factor("bytes") * num_bytes
        return {length: compute_bits_per_unit(total_nats[length], total_bytes[length]) for length in total_nats}

    @property
    def uncertainty(self) -> Uncertainty:
        """The standard error of `bpb`, with its degrees of freedom and cluster unit."""
        if self.bpb_problem:
            return Uncertainty()
        leaves = self.leaves.values()
        uncertainties = [leaf.blocks.uncertainty if leaf.blocks else Uncertainty() for leaf in leaves]
        values = [compute_bits_per_unit(leaf.text_nats, leaf.bytes) for leaf in leaves]
        return self.pool_uncertainties(uncertainties, values)

    def pool_uncertainties(self, uncertainties: Sequence[Uncertainty], values: Sequence[float]) -> Uncertainty:
        """Return the uncertainty of a pooled per-byte metric, from its uncertainty and value in each of `leaves`."""
        weights = list(self.weights("bytes").values())
        if self.domains and self.is_sample:
            pooled_value = sum(weight * value for weight, value in zip(weights, values, strict=True) if weight)
            uncertainties = [
                widen_uncertainty(uncertainty, value - pooled_value)
                if _is_undersampled(domain, uncertainty)
                else uncertainty
                for domain, uncertainty, value in zip(self.domains.values(), uncertainties, values, strict=True)
            ]
        return combine_uncertainties(uncertainties, weights)

    @property
    def bpb_stderr(self) -> float:
        """The standard error of `bpb`, clustered by document."""
        return self.uncertainty.stderr

    @property
    def stderr_unit(self) -> ClusterUnit:
        """'document' if the standard error generalizes to similar documents; 'block' if it applies to these only."""
        return self.uncertainty.unit

    def bpb_interval(self, confidence: float = 0.95) -> tuple[float, float]:
        """Return the confidence interval for the bits per byte of similar text."""
        return self.uncertainty.compute_interval(self.bpb, confidence)

    def __repr__(self) -> str:
        scope = " (these documents only)" if self.stderr_unit == "block" else ""
        stderr = "" if math.isnan(self.bpb_stderr) else f", bpb_stderr={self.bpb_stderr:.4f}{scope}"
        problem = f" ({self.bpb_problem})" if self.bpb_problem else ""
        domains = ", ".join(f"{name}: {domain.bpb:.4f}" for name, domain in self.domains.items())
        choices = "".join(f", {name}={getattr(self, name):.4f}" for name in CHOICE_SCORES if self.questions)
        step = "" if self.step is None else f"step={self.step}, "
        return (
            f"Result({step}bpb={self.bpb:.4f}{problem}{stderr}, ppl={self.ppl:.5g}, loss={self.loss:.4f}{choices}, "
            f"tokens={self.tokens}, bytes={self.bytes}{f', domains={{{domains}}}' if domains else ''})"
        )

    def to_dict(self, *, blocks: bool = True) -> dict[str, Any]:
        """Return strict JSON data in the current format version. `from_dict` ignores the derived metrics in it."""
        return {
            "format": _FORMAT_NAME,
            "version": _FORMAT_VERSION,
            **{name: getattr(self, name) for name in _METADATA_TYPES if getattr(self, name) is not None},
            **{name: encode_json_float(getattr(self, name)) for name in _METRICS + _NATS_FIELDS},
            **{name: getattr(self, name) for name in _COUNT_FIELDS + _ACCURACY_FIELDS},
            **{name: encode_json_float(getattr(self, name)) for name in CHOICE_METRICS if self.questions},
            **{name: getattr(self, name) for name in _CHOICE_FIELDS if self.questions},
            "stderr_unit": self.stderr_unit,
            "fingerprint": self.fingerprint,
            "text_fingerprint": self.text_fingerprint,
            "settings": self.settings_dict,
            "domains": {name: domain.to_dict(blocks=blocks) for name, domain in self.domains.items()},
            "context_sums": [
                [length, encode_json_float(nats), size] for length, (nats, size) in self.context_sums.items()
            ],
            "blocks": self.blocks.to_dict() if blocks and self.blocks else None,
            **({"source": asdict(self.source)} if self.source else {}),
        }

    @classmethod
    def from_dict(cls, data: Any) -> "Result":
        """Invert `to_dict`, for the current format version or an earlier one."""
        if not isinstance(data, dict) or data.get("format") != _FORMAT_NAME:
            raise ValueError(f"it is not a ppl_callbacks result, whose 'format' is {_FORMAT_NAME!r}")
        if read_field(data, "version", int) > _FORMAT_VERSION:
            raise ValueError(
                f"its format version is {data['version']}, expected at most {_FORMAT_VERSION}; "
                "upgrade ppl-callbacks to read it"
            )
        return cls(
            nats=float(data["nats"]),
            text_nats=float(data["text_nats"]),
            **{name: read_field(data, name, int) for name in _COUNT_FIELDS},
            **{name: read_field(data, name, int | None) for name in _ACCURACY_FIELDS},
            **{name: read_field(data, name, str) for name in ("fingerprint", "text_fingerprint")},
            **{name: read_field(data, name, int) for name in _CHOICE_FIELDS if "questions" in data},
            **{
                name: read_field(data, name, field_type) for name, field_type in _METADATA_TYPES.items() if name in data
            },
            settings=ScoringSettings(**data["settings"]) if read_field(data, "settings", dict) else None,
            domains={name: cls.from_dict(domain) for name, domain in data["domains"].items()},
            context_sums={int(length): (float(nats), int(size)) for length, nats, size in data["context_sums"]},
            blocks=None if data["blocks"] is None else Blocks.from_dict(data["blocks"]),
            source=_parse_counts(data["source"]) if "source" in data else None,
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write JSON that `load` and `ppl-callbacks compare` read. It contains sums, and no held-out text."""
        validate_replaceable("path", path, "result")
        write_text_atomic(path, json.dumps(self.to_dict()))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Result":
        """Read a file that `save` wrote, in this release or an earlier one."""
        with wrap_parse_errors(f"{path} cannot be read as a result"):
            return cls.from_dict(json.loads(Path(path).read_bytes()))


def _parse_counts(data: Any) -> Counts:
    return Counts(**{unit.name: read_field(data, unit.name, int) for unit in fields(Counts)})


def _is_undersampled(domain: Result, uncertainty: Uncertainty) -> bool:
    """Return whether `domain` has no standard error, or one that applies only to its few sampled documents."""
    if domain.blocks is None or domain.bpb_problem:
        return False
    has_more_documents = domain.source is not None and len(domain.blocks.names) >= MIN_DOCUMENTS
    return math.isnan(uncertainty.stderr) or (uncertainty.unit == "block" and has_more_documents)
