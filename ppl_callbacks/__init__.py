"""Exact, fast held-out perplexity and bits per byte while you train a language model."""

# Names load on first use: importing torch and torchmetrics takes seconds.
__lazy_modules__ = [
    "ppl_callbacks.contamination.memorization",
    "ppl_callbacks.contamination.overlap",
    "ppl_callbacks.data.corpus",
    "ppl_callbacks.metrics",
    "ppl_callbacks.results.comparison",
    "ppl_callbacks.results.logprobs",
    "ppl_callbacks.results.result",
    "ppl_callbacks.scoring.evaluator",
    "ppl_callbacks.scoring.scores",
    "ppl_callbacks.monitoring.monitor",
]

from ppl_callbacks.contamination.memorization import canary_exposure, make_canaries, membership_auc, min_k_scores
from ppl_callbacks.contamination.overlap import overlap
from ppl_callbacks.data.corpus import Corpus
from ppl_callbacks.metrics import BitsPerByte, BitsPerCharacter, Perplexity
from ppl_callbacks.monitoring.monitor import Monitor
from ppl_callbacks.results.comparison import Comparison, compare
from ppl_callbacks.results.logprobs import from_logprobs
from ppl_callbacks.results.result import Result
from ppl_callbacks.scoring.evaluator import Evaluator, evaluate
from ppl_callbacks.scoring.scores import TokenScores

__all__ = [
    "BitsPerByte",
    "BitsPerCharacter",
    "Comparison",
    "Corpus",
    "Evaluator",
    "Monitor",
    "Perplexity",
    "Result",
    "TokenScores",
    "canary_exposure",
    "compare",
    "evaluate",
    "from_logprobs",
    "make_canaries",
    "membership_auc",
    "min_k_scores",
    "overlap",
]
