"""The loop of one evaluation: probes the model or reuses cached probe results, then scores windows across ranks."""

import gc
import math
import weakref
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ppl_callbacks.config import TokenLoss
from ppl_callbacks.distributed import DistributedContext
from ppl_callbacks.heldout.dataset import HeldOutDataset, Indices, Windows
from ppl_callbacks.logging import create_progress_bar, warn_rank_zero
from ppl_callbacks.models import internals
from ppl_callbacks.models.compilation import BlockCompiler
from ppl_callbacks.models.eval_context import release_cached_memory
from ppl_callbacks.models.language_model import LanguageModel, preserve_rope_state, validate_input_limits
from ppl_callbacks.models.layout_probe import probe_layout
from ppl_callbacks.models.parallelism import ParallelLayout
from ppl_callbacks.models.probes import ProbeResult, create_probe_ids, probe_model
from ppl_callbacks.models.strategies import TiledHeadStrategy, TokenLossStrategy, is_out_of_memory, pad_to_multiple
from ppl_callbacks.models.tree_attention import (
    get_max_tree_length,
    get_tree_unsupported_reason,
    has_flash_attention,
    use_tree_attention,
    verify_tree_attention,
)
from ppl_callbacks.results.result import Result
from ppl_callbacks.scoring.batching import (
    BatchShape,
    PrefixIndex,
    Trees,
    collate_trees,
    collate_windows,
    get_default_batch_tokens,
    pack_batches,
    select_partition,
    sort_by_length,
)
from ppl_callbacks.scoring.scores import Scores, summarize_scores

_BATCHES_PER_COPY = 64  # limits the scores that are buffered on the device
_DEFAULT_TREE_TOKENS = 4096  # the default CPU batch is too small for a long system prompt and its chats


class _PrefixSharing(NamedTuple):
    """Equal on every rank, so that all ranks build the same trees."""

    prefix_index: PrefixIndex
    max_tree_length: int


class _PlannedBatch(NamedTuple):
    rows: Windows | Trees
    shape: BatchShape  # equal on all ranks of a sharded model, whose collectives may exchange activations
    is_dummy: bool  # run only because the other ranks' collectives need this rank


class _BatchScores(NamedTuple):
    positions: Indices
    nats: Tensor
    hits: Tensor


class BatchRunner:
    """Plans one rank's batches and runs a probed model on them, with smaller batches after an out-of-memory error.

    Attributes:
        batch_tokens: The token budget of a batch.
        is_budget_reduced: Whether an out-of-memory error has reduced `batch_tokens`.
    """

    def __init__(
        self,
        heldout: HeldOutDataset,
        model: LanguageModel,
        layout: ParallelLayout,
        probe_result: ProbeResult,
        batch_tokens: int,
        sharing: _PrefixSharing | None,
    ) -> None:
        self._heldout, self._model, self._layout = heldout, model, layout
        self._strategy, self._equal_lengths = probe_result.strategy, probe_result.depends_on_padding
        self._sharing = sharing
        self.batch_tokens, self.is_budget_reduced = batch_tokens, False

    def score_windows(
        self, window_indices: Indices, ranks: DistributedContext
    ) -> Iterator[tuple[Indices, NDArray[Any], NDArray[Any]]]:
        """Yield positions, nats and hits for this rank's partition of `window_indices`, in chunks."""
        batches = self._plan_batches(window_indices, self._layout.dp_rank, self._layout.dp_world_size)
        if self.is_budget_reduced:
            batches = self._repack_batches(batches)
        with create_progress_bar(sum(int(batch.rows.target_counts.sum()) for batch in batches), ranks) as progress:
            while batches:
                chunk, results = batches[:_BATCHES_PER_COPY], []
                for batch in chunk:
                    if (scores := self._try_score_batch(batch)) is None:
                        break
                    results.append(scores)
                    progress.update(int(batch.rows.target_counts.sum()))
                if results:
                    positions, nats, hits = zip(*results, strict=True)
                    yield (
                        np.concatenate(positions),
                        torch.cat(nats).float().cpu().numpy(),
                        torch.cat(hits).cpu().numpy(),
                    )
                batches = batches[len(results) :]
                if len(results) < len(chunk):
                    self._reduce_budget(batches[0].rows)
                    batches = self._repack_batches(batches)

    def _plan_batches(
        self, window_indices: Indices, dp_rank: int, dp_world_size: int, max_tree_length: int | None = None
    ) -> list[_PlannedBatch]:
        """Return the batches of `dp_rank`."""
        batches = []
        if self._sharing is not None:
            prefix_index, max_length = self._sharing
            max_length = min(max_length, max_tree_length or max_length)
            trees, window_indices = prefix_index.build_trees(window_indices, max_length, self._model.hidden_size)
            batches = self._pack_rows(trees, dp_rank, dp_world_size)
        return batches + self._pack_rows(self._heldout.windows[window_indices], dp_rank, dp_world_size)

    def _pack_rows[Rows: (Windows, Trees)](self, rows: Rows, dp_rank: int, dp_world_size: int) -> list[_PlannedBatch]:
        rows = sort_by_length(rows)
        if not self._layout.is_sharded:  # ranks are independent, and their budgets may differ
            rows, dp_rank, dp_world_size = select_partition(rows, dp_rank, dp_world_size), 0, 1
        batch_tokens, batches = min(self._strategy.max_batch_tokens, self.batch_tokens), []
        for global_batch in pack_batches(rows, batch_tokens, dp_world_size, equal_lengths=self._equal_lengths):
            shape = (math.ceil(len(global_batch) / dp_world_size), int(global_batch.lengths[0]))
            is_dummy = dp_rank >= len(global_batch)
            local_rows = global_batch[:1] if is_dummy else global_batch[dp_rank::dp_world_size]
            batches.append(_PlannedBatch(local_rows, shape, is_dummy))
        return batches

    def _repack_batches(self, batches: Sequence[_PlannedBatch]) -> list[_PlannedBatch]:
        """Split `batches` to fit the reduced `batch_tokens`."""
        repacked = []
        for rows, _, _ in batches:
            if isinstance(rows, Windows):
                repacked += self._pack_rows(rows, 0, 1)
            else:
                repacked += self._plan_batches(rows.window_indices[rows.member_indices], 0, 1, self.batch_tokens)
        return repacked

    def _score_batch(self, rows: Windows | Trees, shape: BatchShape) -> _BatchScores:
        model = self._model
        if isinstance(rows, Trees):
            batch, structure, inverse_indices = collate_trees(self._heldout, rows, model.device, shape)
            with use_tree_attention(model, structure):
                nats, hits = self._strategy(model, batch)
            inverse_indices = inverse_indices.to(nats.device)
            return _BatchScores(batch.positions, nats[inverse_indices], hits[inverse_indices])
        batch = collate_windows(self._heldout, rows, model.device, shape)
        max_length = 0 if self._equal_lengths else self._heldout.settings.window
        batch = replace(batch, ids=pad_to_multiple(batch.ids, model.token_multiple, max_length))
        with preserve_rope_state(model):  # otherwise a long batch would change the scores of later batches
            return _BatchScores(batch.positions, *self._strategy(model, batch))

    def _try_score_batch(self, batch: _PlannedBatch) -> _BatchScores | None:
        """Return None if a smaller batch may fit. The caller retries, since here the traceback holds activations."""
        rows = batch.rows
        try:
            positions, nats, hits = self._score_batch(rows, batch.shape)
            selection = slice(0 if batch.is_dummy else None)
            return _BatchScores(positions[selection], nats[selection], hits[selection])
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            if isinstance(rows, Windows) and len(rows) == 1:
                advice = "Reduce window."
            elif self._layout.is_sharded:
                advice = "A sharded model cannot retry: reduce batch_tokens."
            else:
                return None
            raise torch.OutOfMemoryError(
                f"Held-out evaluation ran out of memory on {len(rows)} x {rows.lengths[0]} tokens "
                f"(batch_tokens={self.batch_tokens}). {advice}"
            ) from error

    def _reduce_budget(self, failed_rows: Windows | Trees) -> None:
        """Set `batch_tokens` to half of `failed_rows`, or to half the length of a single tree."""
        length = int(failed_rows.lengths[0])
        self.batch_tokens = len(failed_rows) // 2 * length if len(failed_rows) > 1 else max(1, length // 2)
        self.is_budget_reduced = True
        warn_rank_zero(f"Held-out evaluation ran out of memory; retrying with batch_tokens={self.batch_tokens}.")
        gc.collect()
        release_cached_memory(self._model.device.type)


@dataclass(frozen=True)
class ProbeCacheEntry:
    """The results of all probes. It holds no reference to the model."""

    layout: ParallelLayout
    probe_result: ProbeResult
    sharing_unsupported_reason: str | None


class ProbeCache:
    """The probe results of one model, for as long as its modules, precision and device stay the same.

    Zero-initialized weights can hide a dependence on later tokens, so the entry expires at evaluations 2, 4, 8 and so
    on. `EvalLoop` verifies the two results that affect a score, the logit transform and branch isolation, every time.
    """

    def __init__(self) -> None:
        self.entry: ProbeCacheEntry | None = None
        self._key: list[object] = []
        self._evaluation_count = 0
        self.is_transform_trainable = False

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()  # weak references cannot be pickled

    def start_evaluation(self, model: LanguageModel, rank_count: int) -> bool:
        """Count an evaluation of `model`, and return whether `entry` can be reused for it."""
        settings = [model.precision, model.device, internals.get_attention_implementation(model.config), rank_count]
        key = [*settings, *map(weakref.ref, model.root.modules())]
        if key != self._key:
            self.entry, self._key, self._evaluation_count, self.is_transform_trainable = None, key, 0, False
        self._evaluation_count += 1
        if self.entry is None or self.is_transform_trainable or self._evaluation_count.bit_count() == 1:
            return False
        strategy = self.entry.probe_result.strategy
        # Without dummy logits, `is_stale` has no output to compare.
        return not isinstance(strategy, TiledHeadStrategy) or strategy.dummy_logits is not None


def drop_accuracy_counts(result: Result) -> Result:
    """Return `result` without its accuracy counts, which are unknown after a pass without logits."""
    domains = {name: drop_accuracy_counts(domain) for name, domain in result.domains.items()}
    return replace(result, correct_tokens=None, correct_completions=None, domains=domains)


@dataclass(frozen=True)
class ScoringSetup:
    """Display strings that describe how a model is scored."""

    model: str
    precision: str
    device: str
    description: str


class EvalLoop:
    """Probes a model, and accumulates its scores over one evaluation.

    Attributes:
        nats: One entry per token of the held-out set, zero until it is scored. Equal on every rank.
        hits: Like `nats`, whether each token had the highest logit.
        shares_prefixes: Whether windows with a common prefix are merged into one row.
    """

    def __init__(
        self,
        heldout: HeldOutDataset,
        prefix_index: PrefixIndex | None,
        model: LanguageModel,
        ranks: DistributedContext,
        batch_tokens: int | None,
        token_loss: TokenLoss | None,
        cache: ProbeCache,
        compiler: BlockCompiler,
    ) -> None:
        self._heldout, self._prefix_index, self._model, self._ranks = heldout, prefix_index, model, ranks
        self._batch_tokens, self._token_loss, self._cache, self._compiler = batch_tokens, token_loss, cache, compiler
        self.nats = np.zeros(len(heldout.ids), np.float32)
        self.hits = np.zeros(len(heldout.ids), np.uint8)
        self._is_scored = np.zeros(len(heldout.windows), bool)
        self._uses_cache = not ranks.reduce_any(not cache.start_evaluation(model, ranks.size))
        self._prepare_runner(cache.entry if self._uses_cache else None)

    @property
    def setup(self) -> ScoringSetup:
        """The description of how the model is scored."""
        model, suffix = self._model, "; compiled blocks" if self._compiler.enabled else ""
        return ScoringSetup(model.display_name, model.precision, model.device.type, self._description + suffix)

    def score_windows(self, indices: Indices | slice = slice(None)) -> None:
        """Score the windows at `indices` that are not scored yet. Every rank must pass the same `indices`."""
        is_requested = np.zeros_like(self._is_scored)
        is_requested[indices] = True
        while len(window_indices := np.flatnonzero(is_requested & ~self._is_scored)):
            with self._guard_forward_passes(), self._compiler.compile_blocks(self._model):
                for positions, nats, hits in self.runner.score_windows(window_indices, self._ranks):
                    self.nats[positions], self.hits[positions] = nats, hits
            if self._compiler.disable_on_failure(self._ranks) | self._replace_stale_strategy():
                is_requested |= self._is_scored
                self._is_scored[:] = self.nats[:] = self.hits[:] = False
                continue
            self._is_scored[window_indices] = True
            if self._ranks.size > 1:
                self._all_reduce_scores(self._heldout.windows[window_indices].get_target_positions())

    def finish(self) -> Scores:
        """Score the remaining windows, and return all scores with their `Result`."""
        self.score_windows()
        result = summarize_scores(self._heldout, self.nats, self.hits)
        if isinstance(self.probe_result.strategy, TokenLossStrategy):
            result = drop_accuracy_counts(result)
        result = replace(result, model=self._model.display_name, precision=self._model.precision)
        return Scores(self._heldout, self.nats, self.hits, result)

    def _prepare_runner(self, cached: ProbeCacheEntry | None) -> None:
        heldout, model, ranks = self._heldout, self._model, self._ranks
        self.layout, self.probe_result = (cached.layout, cached.probe_result) if cached else self._run_probes()
        strategy = self.probe_result.strategy
        # All ranks of a sharded model must plan the same batches.
        batch_tokens = ranks.all_gather(self._batch_tokens)[0] if self.layout.is_sharded else self._batch_tokens
        budget = batch_tokens or get_default_batch_tokens(model, self.layout.is_sharded)
        sharing, reason, self._description = None, None, strategy.description
        if (prefix_index := self._prefix_index) is not None:
            reason = (cached and cached.sharing_unsupported_reason) or self._probe_prefix_sharing(prefix_index)
            if reason:
                self._description += f"; no shared prefixes, since {reason}"
            else:
                tree_tokens = min(strategy.max_batch_tokens, batch_tokens or max(budget, _DEFAULT_TREE_TOKENS))
                sharing = _PrefixSharing(prefix_index, min(ranks.all_gather(get_max_tree_length(model, tree_tokens))))
                self._description += "; shared prefixes fed once" + ", through SDPA" * has_flash_attention(model.config)
        self._cache.entry = ProbeCacheEntry(self.layout, self.probe_result, reason)
        self.shares_prefixes = sharing is not None
        self.runner = BatchRunner(heldout, model, self.layout, self.probe_result, budget, sharing)

    def _run_probes(self) -> tuple[ParallelLayout, ProbeResult]:
        heldout, model, max_token_id = self._heldout, self._model, int(self._heldout.ids.max())
        validate_input_limits(model, heldout.settings.window, max_token_id)
        if self._ranks.reduce_any(self._cache.entry is None):  # a layout does not depend on the weights
            row, *_, other_row = create_probe_ids(heldout).to(model.device)
            self.layout = probe_layout(model, row, other_row, self._ranks, self._token_loss)
        else:
            assert self._cache.entry is not None
            self.layout = self._cache.entry.layout
        with self._guard_forward_passes():
            probe_result = probe_model(model, heldout, self.layout, self._ranks, self._token_loss)
        if max_token_id >= (vocab_size := probe_result.strategy.vocab_size):
            raise ValueError(
                f"Token id {max_token_id} in the held-out data is out of range for the {vocab_size} logits "
                f"that {model.class_name} returns. Use the model's own tokenizer, or resize its embeddings."
            )
        return self.layout, probe_result

    def _probe_prefix_sharing(self, prefix_index: PrefixIndex) -> str | None:
        """Return why prefix sharing is not valid on some rank, or None if it is valid on all."""
        model, ranks, strategy = self._model, self._ranks, self.probe_result.strategy
        reasons = ranks.all_gather(get_tree_unsupported_reason(model, self.layout, self.probe_result))
        if reason := next(filter(None, reasons), None):
            return reason
        ids = collate_windows(self._heldout, prefix_index.longest_window, model.device).ids[0]
        with self._guard_forward_passes():
            is_valid = verify_tree_attention(model, self.layout, strategy, ids, ranks, isolation_only=self._uses_cache)
        return None if is_valid else "the model failed the tree attention check"

    def _guard_forward_passes(self) -> AbstractContextManager[None]:
        return self._ranks.guard_collectives() if self.layout.is_sharded else nullcontext()

    def _replace_stale_strategy(self) -> bool:
        """Probe again if the batches showed that the cached logit transform is stale, and return whether they did."""
        strategy = self.probe_result.strategy
        if not self._uses_cache or not self._ranks.reduce_any(
            isinstance(strategy, TiledHeadStrategy) and strategy.is_stale()
        ):
            return False
        self._uses_cache, self._cache.is_transform_trainable = False, True
        self._prepare_runner(None)
        return True

    def _all_reduce_scores(self, positions: Indices) -> None:
        """Each position is zero on all ranks but one, so the sum is exact in any order."""
        for scores in (self.nats, self.hits):
            values = scores[positions] if self.layout.is_group_leader else np.zeros(len(positions), scores.dtype)
            self._ranks.reduce_sum(values, self._model.device)
            scores[positions] = values
