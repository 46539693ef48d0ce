"""`Evaluator`, which tokenizes a held-out set once and scores any number of models on it, and `evaluate`."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from ppl_callbacks.config import (
    Bos,
    Compile,
    ConfigAttributes,
    EvaluatorConfig,
    Forward,
    TokenLoss,
    accept_config_keywords,
)
from ppl_callbacks.data.documents import combine_fingerprints
from ppl_callbacks.distributed import DistributedContext
from ppl_callbacks.heldout.builder import build_heldout_dataset
from ppl_callbacks.logging import warn_rank_zero
from ppl_callbacks.models.compilation import BlockCompiler, should_compile
from ppl_callbacks.models.eval_context import preserve_rng_state, use_eval_context
from ppl_callbacks.models.language_model import LanguageModel, get_context_length
from ppl_callbacks.models.parallelism import Submodule
from ppl_callbacks.results.result import Result
from ppl_callbacks.scoring.batching import PrefixIndex
from ppl_callbacks.scoring.eval_loop import EvalLoop, ProbeCache
from ppl_callbacks.scoring.scores import Scores, TokenScores

_MAX_DEFAULT_WINDOW = 2048


class Evaluator(ConfigAttributes[EvaluatorConfig]):
    """Scores models on one held-out set, which it reads and tokenizes once. Call it with a model for a `Result`.

    Attributes:
        config: The frozen options. Each is also readable as an attribute.
        heldout: The held-out set, tokenized and split into windows.
        fingerprint: The fingerprint of every `Result` that this evaluator returns.
        compiler: Whether blocks are compiled (`enabled`), and the time spent compiling (`seconds`).
    """

    @accept_config_keywords(EvaluatorConfig)
    def __init__(self, config: EvaluatorConfig) -> None:
        self.config = config
        if config.data is None or config.window is None:
            raise TypeError("data and window are required. Only a callback can infer them from a trainer.")
        window, stride = int(config.window), int(config.stride or max(1, config.window // 2))
        with DistributedContext(config.process_group).propagate_rank_errors(), preserve_rng_state([]):
            self.heldout = build_heldout_dataset(
                config.data, config.tokenizer, window, stride, config.bos, config.max_tokens
            )
        self.fingerprint = combine_fingerprints({domain.name: domain.fingerprint for domain in self.heldout.domains})
        self._prefix_index = PrefixIndex.from_dataset(self.heldout)
        self._batch_tokens = config.batch_tokens  # reduced after an out-of-memory error
        self._probe_cache = ProbeCache()
        self.compiler = BlockCompiler(None if config.compile == "auto" else bool(config.compile))
        self._logged_warnings: set[str] = set()

    def __call__(self, model: nn.Module) -> Result:
        """Return the metrics of `model` on the entire held-out set."""
        result = self.score(model).result
        for name, domain_result in result.leaves.items():
            if domain_result.bpb_problem and self.heldout.tokenizer is not None:
                suffix = f" for {name}" if name else ""
                warnings.warn(f"Bits per byte is NaN{suffix}: {domain_result.bpb_problem}.", stacklevel=2)
        return result

    def score(self, model: nn.Module) -> Scores:
        """Return each token's nats, and the aggregated `Result`."""
        with self.open_loop(model) as loop:
            return loop.finish()

    def token_scores(self, model: nn.Module) -> list[TokenScores]:
        """Return one entry per document, ordered by domain and then by document. Blank rows are not documents."""
        return self.score(model).split_by_document()

    @contextmanager
    def open_loop(
        self,
        model: nn.Module | Submodule,
        ranks: DistributedContext | None = None,
        *,
        strict: bool = True,
        evaluation_count: int = 1,
    ) -> Iterator[EvalLoop]:
        """Probe `model` and yield an `EvalLoop` for it. The model's state is restored on exit.

        With `strict=False`, as during training, a non-causal model causes a warning instead of an error.
        `evaluation_count` is the number of evaluations planned, from which `compile="auto"` is resolved.
        """
        ranks = ranks or DistributedContext(self.config.process_group)
        with ranks.propagate_rank_errors():
            self._validate_data_across_ranks(ranks)
            language_model = LanguageModel(model, self.config.forward)
            if self.compiler.enabled is None:
                planned_tokens = evaluation_count * int(self.heldout.windows.lengths.sum()) // ranks.size
                self.compiler.enabled = ranks.reduce_any(should_compile(language_model, planned_tokens))
            with use_eval_context(language_model):
                loop = EvalLoop(
                    self.heldout,
                    self._prefix_index,
                    language_model,
                    ranks,
                    self._batch_tokens,
                    self.config.token_loss,
                    self._probe_cache,
                    self.compiler,
                )
                probe_result = loop.probe_result
                if strict and probe_result.error_message:
                    raise ValueError(probe_result.error_message)
                for message in filter(None, (probe_result.error_message, probe_result.warning_message)):
                    if message not in self._logged_warnings:
                        self._logged_warnings.add(message)
                        warn_rank_zero(message, ranks)
                yield loop
        if loop.runner.is_budget_reduced:
            self._batch_tokens = loop.runner.batch_tokens

    def _validate_data_across_ranks(self, ranks: DistributedContext) -> None:
        domain_names = [domain.name for domain in self.heldout.domains]
        signatures = ranks.all_gather((self.fingerprint, domain_names))
        if mismatched_ranks := [rank for rank, signature in enumerate(signatures) if signature != signatures[0]]:
            raise ValueError(
                f"Ranks 0 and {mismatched_ranks[0]} have different held-out data or settings. Pass the entire "
                "set to every rank, in the same order: the windows are partitioned automatically."
            )


def get_default_window(model: nn.Module, forward: Forward | None = None) -> int:
    """Return the model's context length, up to 2048."""
    language_model = LanguageModel(model, forward)
    length = get_context_length(language_model)
    if length is None:
        raise ValueError(
            f"Cannot infer window: {language_model.class_name} declares no context length. Set window to the sequence "
            "length used in training: a longer window would score positions that the model was not trained on."
        )
    return min(length, _MAX_DEFAULT_WINDOW)


def evaluate(
    model: nn.Module,
    data: Any,
    tokenizer: Any = None,
    *,
    window: int | None = None,
    stride: int | None = None,
    bos: Bos = "auto",
    batch_tokens: int | None = None,
    max_tokens: int | None = None,
    forward: Forward | None = None,
    token_loss: TokenLoss | None = None,
    compile: Compile = "auto",
    process_group: Any = None,
) -> Result:
    """Score `model` once, as `Evaluator` does. `window` defaults to the model's context length, up to 2048."""
    return Evaluator(
        data,
        tokenizer,
        window=get_default_window(model, forward) if window is None else window,
        stride=stride,
        bos=bos,
        batch_tokens=batch_tokens,
        max_tokens=max_tokens,
        forward=forward,
        token_loss=token_loss,
        compile=compile,
        process_group=process_group,
    )(model)
