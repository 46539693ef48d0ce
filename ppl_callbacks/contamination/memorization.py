"""Memorization tests: canary exposure (Carlini et al. 2019) and Min-K% Prob membership inference (Shi et al. 2023)."""

import math
import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import nn

from ppl_callbacks.config import validate_count
from ppl_callbacks.scoring.evaluator import Evaluator
from ppl_callbacks.scoring.scores import TokenScores

_DEFAULT_TEMPLATE = "The vault code is {}."
_REFERENCE_SEED = 0x5EEDCA9A  # unlikely to be a caller's seed, whose other canaries would become references


@dataclass(frozen=True)
class Exposure:
    """The rank of one canary's likelihood among secrets that the model was not trained on."""

    canary: str
    rank: int
    """The rank among `candidates`: the canary and its look-alikes. 1 is the most likely."""
    candidates: int

    @property
    def bits(self) -> float:
        """The exposure: about 1.4 on average for an unseen canary, and at most `log2(candidates)`."""
        return math.log2(self.candidates / self.rank)


def make_canaries(count: int, *, seed: int = 0, template: str = _DEFAULT_TEMPLATE, digits: int = 9) -> list[str]:
    """Return `count` distinct strings, each `template` with `{}` replaced by a random number."""
    validate_count("count", count)
    validate_count("digits", digits)
    if template.count("{}") != 1:
        raise ValueError(f"template must contain exactly one '{{}}' for the secret, got {template!r}.")
    if count > 10**digits or digits > 18:
        raise ValueError(f"count must be at most 10**digits and digits at most 18, got {count=} and {digits=}.")
    secrets = random.Random(seed).sample(range(10**digits), count)
    return [template.replace("{}", f"{secret:0{digits}d}") for secret in secrets]


def canary_exposure(
    model: nn.Module,
    canaries: Sequence[str],
    tokenizer: Any,
    *,
    template: str = _DEFAULT_TEMPLATE,
    look_alikes: int = 1023,
    **options: Any,
) -> list[Exposure]:
    """Rank each canary among `look_alikes` unseen strings from the same template. `options` go to `Evaluator`."""
    validate_count("look_alikes", look_alikes)
    prefix, _, suffix = template.partition("{}")
    secrets = [canary.removeprefix(prefix).removesuffix(suffix) for canary in canaries]
    if not all(secret.isdigit() for secret in secrets) or len(set(map(len, secrets))) != 1:
        raise ValueError(f"canaries must come from one make_canaries call with the same template, got {template=}.")
    canary_set = set(canaries)
    samples = make_canaries(
        look_alikes + len(canary_set), seed=_REFERENCE_SEED, template=template, digits=len(secrets[0])
    )
    references = [text for text in samples if text not in canary_set]
    texts = [*canaries, *references[:look_alikes]]
    options.setdefault("window", len(texts[0].encode()) + 1)
    nats = [float(scores.nats.sum()) for scores in Evaluator(texts, tokenizer, **options).token_scores(model)]
    if not all(map(math.isfinite, nats)):
        raise ValueError("model returned a non-finite score, so the canaries cannot be ranked.")
    reference_nats = nats[len(canaries) :]
    return [
        Exposure(canary, 1 + sum(reference <= canary_nats for reference in reference_nats), look_alikes + 1)
        for canary, canary_nats in zip(canaries, nats, strict=False)
    ]


def min_k_scores(documents: Iterable[TokenScores], k: float = 0.2) -> list[float]:
    """Return each document's mean log-probability over the least likely fraction `k` of its tokens.

    A higher score suggests that the document was trained on. A document with no scored token gets NaN.
    """
    if not 0 < k <= 1:
        raise ValueError(f"k must be a fraction of the tokens in (0, 1], such as 0.2, got {k!r}.")
    scores = []
    for document in documents:
        token_count = max(1, int(k * len(document.nats)))
        largest_nats = np.sort(document.nats)[-token_count:]
        scores.append(-float(largest_nats.mean()) if len(largest_nats) else math.nan)
    return scores


def membership_auc(suspect: Sequence[float], fresh: Sequence[float]) -> float:
    """Return the probability that a `suspect` score exceeds a `fresh` one. 0.5 means that they are inseparable."""
    suspect_scores, fresh_scores = np.asarray(suspect, float), np.sort(np.asarray(fresh, float))
    for name, scores in (("suspect", suspect_scores), ("fresh", fresh_scores)):
        if not scores.size or np.isnan(scores).any():
            raise ValueError(
                f"{name} must have at least one score and no NaN, got {scores.size} with {np.isnan(scores).sum()} NaN."
            )
    lower_counts, upper_counts = (np.searchsorted(fresh_scores, suspect_scores, side) for side in ("left", "right"))
    return float((lower_counts + upper_counts).mean() / (2 * len(fresh_scores)))
