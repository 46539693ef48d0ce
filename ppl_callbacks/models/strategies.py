"""The three strategies that score a batch, and the selection of the fastest one that is valid for a model.

`TiledHeadStrategy` is the fast path: it runs the model's body, and then its LM head in tiles. `FullLogitsStrategy` and
`TokenLossStrategy` leave the head to the model.
"""

import math
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from typing import ClassVar, Protocol

import torch
from torch import Tensor

from ppl_callbacks.config import TokenLoss
from ppl_callbacks.distributed import DistributedContext
from ppl_callbacks.heldout.dataset import Indices
from ppl_callbacks.logging import logger
from ppl_callbacks.loss.cross_entropy import MIN_ROUNDED_NLL, compute_chunked_nll, compute_linear_nll, get_rows_per_tile
from ppl_callbacks.loss.online_softmax import LogitTransform
from ppl_callbacks.models.language_model import LanguageModel
from ppl_callbacks.models.lm_head import (
    Fp32LogitsMode,
    HeadReplacer,
    LinearProjection,
    Projection,
    ReplaceHeadMatmul,
    create_probe_logits,
    fit_transform,
    replace_head_module,
)
from ppl_callbacks.models.parallelism import ParallelLayout, gather_logits

_MAX_LOGITS_PER_BATCH = 1 << 28
_MIN_HEAD_ROWS = 128  # with fewer rows per chunk, reading the head's weights dominates


@dataclass(frozen=True)
class Batch:
    """A batch of windows on the device."""

    ids: Tensor  # [B, T]
    target_triplets: Tensor  # [3, N]: the row and column of each input whose next token is scored, and that token's id
    positions: Indices  # of the targets in the held-out set


def pad_to_multiple(ids: Tensor, multiple: int, max_length: int = 0) -> Tensor:
    """Pad `ids` until its size is divisible by `multiple`: with columns up to `max_length`, or else with rows."""
    row_count, length = ids.shape
    extra_columns = -length % (multiple // math.gcd(row_count, multiple))
    if not extra_columns:
        return ids
    if length + extra_columns <= max_length:
        return torch.cat([ids, ids[:, -1:].expand(-1, extra_columns)], 1)
    return torch.cat([ids, ids[-1:].expand(-row_count % (multiple // math.gcd(length, multiple)), -1)])


def is_out_of_memory(error: BaseException) -> bool:
    """Whether `error` is an allocation failure, so that a smaller batch might succeed."""
    phrases = ("out of memory", "can't allocate memory", "alloc_failed", "invalid buffer size")  # the last is MPS's
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(p in str(error).lower() for p in phrases)


def _use_fp32_logits(model: LanguageModel) -> Fp32LogitsMode:
    return Fp32LogitsMode(model.output_layers, model.vocab_size)


def _compute_full_logits(model: LanguageModel, ids: Tensor) -> Tensor:
    """Return the logits from the model's own code, not rounded to 16 bits and not validated."""
    with _use_fp32_logits(model):
        return model.compute_logits(ids)


def _has_all_positions(states: Tensor, ids: Tensor, offset: int) -> bool:
    """Whether `states` has one vector for each of `ids`, after `offset` virtual tokens."""
    return states.ndim == 3 and states.shape[:2] == (len(ids), offset + ids.shape[1])


def _find_offset(states: Tensor, ids: Tensor, model: LanguageModel) -> int | None:
    """Return the number of virtual tokens at the start of `states`, or None if its shape does not match `ids`."""
    return next((offset for offset in (0, model.virtual_token_count) if _has_all_positions(states, ids, offset)), None)


def _validate_logits(output: Tensor, ids: Tensor, offset: int, model: LanguageModel) -> Tensor:
    """Return `output` as logits `[B, T, V]`. Raise if it has another shape, or is not floating point."""
    if _has_all_positions(output, ids, offset) and torch.is_floating_point(output):
        return gather_logits(output[:, offset:] if offset else output, model.head)
    length = output.shape[1] - offset if output.ndim == 3 and len(output) == len(ids) else 0
    if 1 < length < ids.shape[1]:
        advice = (
            "It appears to truncate its input, as Unsloth does at max_seq_length. Increase that limit, or use "
            f"window={length} or less."
        )
    else:
        advice = (
            "If it returns only the last position unless given targets, pass "
            "forward=lambda model, ids: model(ids, ids)[0]."
        )
    raise ValueError(
        f"{model.class_name} must return logits [B, T, V] for every position of ids {list(ids.shape)}, "
        f"got {list(output.shape)}. {advice}"
    )


def _score_logits(logits: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
    """Return the nats and top-1 hits `[N]` of the targets of `batch`, from its `logits` `[B, T, V]`."""
    rows, columns, targets = batch.target_triplets.to(logits.device)
    max_rows = get_rows_per_tile(logits.device, logits.shape[-1])
    return compute_chunked_nll(lambda chunk: logits[rows[chunk], columns[chunk]], targets, max_rows)


class ScoringStrategy(Protocol):
    """Scores batches. A strategy holds no reference to the model, so it can be cached across evaluations."""

    @property
    def description(self) -> str:
        """The text for the run's startup message."""

    @property
    def vocab_size(self) -> int:
        """The exclusive upper bound of the token ids that can be scored."""

    @property
    def max_batch_tokens(self) -> int:
        """The maximum number of tokens in one batch."""

    def compute_states(self, model: LanguageModel, ids: Tensor) -> Tensor:
        """Return a vector for each of `ids` `[B, T]` that changes with the prediction there, for probes to compare."""

    def __call__(self, model: LanguageModel, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the nats and top-1 hits `[N]` of the targets of `batch`."""


@dataclass(frozen=True)
class FullLogitsStrategy:
    """Scores the logits that the model returns, however it computes them."""

    vocab_size: int
    offset: int  # the number of virtual tokens in the logits
    description: str

    @property
    def max_batch_tokens(self) -> int:
        """The number of tokens whose logits fit the memory budget."""
        return _MAX_LOGITS_PER_BATCH // self.vocab_size

    def compute_states(self, model: LanguageModel, ids: Tensor) -> Tensor:
        """Return the logits."""
        return _validate_logits(_compute_full_logits(model, ids), ids, self.offset, model)

    def __call__(self, model: LanguageModel, batch: Batch) -> tuple[Tensor, Tensor]:
        return _score_logits(self.compute_states(model, batch.ids), batch)


@dataclass(frozen=True)
class TokenLossStrategy:
    """Takes each position's nats from the user's `token_loss`. It has no logits, and so no top-1 hits."""

    token_loss: TokenLoss
    max_batch_tokens: int  # limited as for full logits, since `token_loss` may materialize them
    vocab_size: ClassVar[int] = sys.maxsize
    description: ClassVar[str] = "scored by token_loss"

    def compute_states(self, model: LanguageModel, ids: Tensor) -> Tensor:
        """Return the nats of one fixed target as `[nats, -nats]`, whose standard deviation is their magnitude."""
        nats = self._compute_nats(model, ids, ids[:, :1].expand_as(ids).contiguous())
        if (nats < MIN_ROUNDED_NLL).any():  # checked only in probes, since it synchronizes with the device
            raise ValueError(
                f"token_loss must return non-negative nats, got {float(nats.min()):.3g}. "
                "Negate log-probabilities first."
            )
        return torch.stack([nats, -nats], -1)

    def __call__(self, model: LanguageModel, batch: Batch) -> tuple[Tensor, Tensor]:
        rows, columns, scored_targets = batch.target_triplets
        # A valid id at every position, since models differ in their ignore_index.
        targets = batch.ids.roll(-1, 1).index_put_((rows, columns), scored_targets)
        nats = self._compute_nats(model, batch.ids, targets)
        nats = nats[rows.to(nats.device), columns.to(nats.device)]
        return nats, torch.zeros_like(nats, dtype=torch.bool)

    def _compute_nats(self, model: LanguageModel, ids: Tensor, targets: Tensor) -> Tensor:
        nats = model.run_forward(self.token_loss, ids, targets)
        if not isinstance(nats, Tensor) or nats.shape not in (ids.shape, (ids.numel(),)):
            actual = list(nats.shape) if isinstance(nats, Tensor) else type(nats).__name__
            raise ValueError(
                f"token_loss must return the nats of every target, with shape {list(ids.shape)}, got {actual}. "
                "Compute the loss with reduction='none'. The targets are already shifted."
            )
        return nats.reshape(ids.shape)


class _HeadReached(BaseException):
    """Ends a forward pass at the head. Not an `Exception`, which the model's own code might catch."""


@dataclass
class TiledHeadStrategy:
    """Runs the model with its head replaced, and computes logits in tiles, for the scored positions only."""

    replace_head: HeadReplacer
    vocab_size: int  # the number of the head's logits that the model keeps
    transform: LogitTransform  # which the model applies to them
    offset: int  # the number of virtual tokens in the head's input
    device: torch.device  # of the logits. A tied head can be on another device than the last layer.
    # [1, 1, V], with which the model finishes its forward pass. None if it would need logits for every position, as it
    # does to compute a loss: the pass then ends at the head.
    dummy_logits: Tensor | None = field(compare=False)
    # The model's output for `dummy_logits` in the probe, and in the latest forward pass.
    expected_output: Tensor = field(compare=False)
    latest_output: Tensor = field(compare=False)
    description: ClassVar[str] = "fast path (head in tiles)"
    max_batch_tokens: ClassVar[int] = sys.maxsize

    def is_stale(self) -> bool:
        """Whether the transform after the head has changed since the probe, as a learned logit scale does."""
        return not torch.equal(self.latest_output, self.expected_output)

    def compute_states(self, model: LanguageModel, ids: Tensor) -> Tensor:
        """Return the head's input."""

        def reject_logits(_: Tensor) -> Tensor:
            raise ValueError(
                f"{model.class_name} does not call its head for ids of shape {list(ids.shape)}. Increase window."
            )

        return self._run_model(model, ids, lambda hidden, _: hidden, reject_logits)

    def __call__(self, model: LanguageModel, batch: Batch) -> tuple[Tensor, Tensor]:
        def score_hidden(hidden: Tensor, projection: Projection) -> tuple[Tensor, Tensor]:
            rows, columns = batch.target_triplets[:2].to(hidden.device)
            targets = batch.target_triplets[2].to(self.device)
            return self._score_rows(model, hidden[rows, columns].to(self.device), targets, projection)

        def score_logits(logits: Tensor) -> tuple[Tensor, Tensor]:
            nats, hits = _score_logits(logits, batch)
            return nats.to(self.device), hits.to(self.device)

        return self._run_model(model, batch.ids, score_hidden, score_logits)

    def _run_model[T](
        self,
        model: LanguageModel,
        ids: Tensor,
        on_hidden: Callable[[Tensor, Projection], T],
        on_logits: Callable[[Tensor], T],
    ) -> T:
        """Return the result of `on_hidden` for the head's input `[B, T, D]` and its projection.

        Unlike in the probe, the model may skip its head for this batch, or pass it other positions. It then computes
        its own logits, and the result is that of `on_logits`.
        """
        shapes: list[list[int]] = []
        results: list[T] = []
        post_head_stack = ExitStack()

        def replacement_forward(hidden: Tensor, projection: Projection) -> Tensor:
            shapes.append(list(hidden.shape))
            if results:
                raise ValueError(
                    f"{model.class_name} called its head once when probed, but {len(shapes)} times for this batch, "
                    f"with input shapes {shapes}."
                )
            if len(shapes) > 1 or not _has_all_positions(hidden, ids, self.offset):
                with _use_fp32_logits(model):
                    return projection(hidden)
            results.append(on_hidden(hidden[:, self.offset :], projection))
            if self.dummy_logits is None:
                raise _HeadReached
            return _prevent_downcast(self.dummy_logits.clone(), post_head_stack)

        with suppress(_HeadReached), post_head_stack, self.replace_head(model, replacement_forward):
            output = model.compute_logits(ids)
            if results:
                self.latest_output = output
        return results[0] if results else on_logits(_validate_logits(output, ids, self.offset, model))

    def _score_rows(
        self, model: LanguageModel, hidden: Tensor, targets: Tensor, projection: Projection
    ) -> tuple[Tensor, Tensor]:
        if isinstance(projection, LinearProjection):
            bias = None if projection.bias is None else projection.bias[: self.vocab_size]
            return compute_linear_nll(hidden, projection.weight[: self.vocab_size], bias, targets, self.transform)

        fp32_mode = _use_fp32_logits(model)  # shared by all chunks, so that each weight is cast once

        def get_logits(chunk: slice) -> Tensor:
            with fp32_mode:
                return _project_rows(projection, hidden[chunk], model)[:, : self.vocab_size]

        max_rows = max(_MIN_HEAD_ROWS, get_rows_per_tile(hidden.device, self.vocab_size))
        return compute_chunked_nll(get_logits, targets, max_rows, self.transform)


def _prevent_downcast(logits: Tensor, stack: ExitStack) -> Tensor:
    """Skip casts of `logits` to 16 bits until `stack` closes. Rounded probe logits would fit no transform."""
    mode: Fp32LogitsMode = stack.enter_context(Fp32LogitsMode())
    return mode.track_logits(logits)


def _project_rows(projection: Projection, hidden: Tensor, model: LanguageModel) -> Tensor:
    """Return the logits `[N, V]` of `hidden` `[N, D]`, which is padded to a multiple of `model.token_multiple`."""
    padding = -len(hidden) % model.token_multiple
    padded = torch.nn.functional.pad(hidden, (0, 0, 0, padding)) if padding else hidden
    return projection(padded[None])[0, : len(hidden)]


def select_strategy(
    model: LanguageModel, ids: Tensor, layout: ParallelLayout, peers: DistributedContext, token_loss: TokenLoss | None
) -> tuple[ScoringStrategy, Tensor]:
    """Return the same strategy on all `peers`, and its states for `ids`."""
    reason = next(filter(None, peers.all_gather(_get_tiling_unsupported_reason(model, layout))), None)
    if token_loss is None and reason is None and (result := _find_tiled_strategy(model, ids, layout, peers)):
        return result
    strategy, states = probe_unoptimized_strategy(model, ids, token_loss)
    if isinstance(strategy, FullLogitsStrategy):
        reason = reason or "the logits are not a plain, scaled or capped output of one head"
        strategy = replace(strategy, description=f"{strategy.description}, since {reason}")
    return strategy, states


def probe_unoptimized_strategy(
    model: LanguageModel, ids: Tensor, token_loss: TokenLoss | None
) -> tuple[ScoringStrategy, Tensor]:
    """Return the strategy that leaves the head to the model, and its states for `ids`."""
    if token_loss is not None:
        strategy = TokenLossStrategy(token_loss, _MAX_LOGITS_PER_BATCH // (model.vocab_size or 1))
        return strategy, strategy.compute_states(model, ids)
    output = _compute_full_logits(model, ids)
    offset = _find_offset(output, ids, model) or 0
    logits = _validate_logits(output, ids, offset, model)
    return FullLogitsStrategy(logits.shape[-1], offset, "full logits"), logits


def _get_tiling_unsupported_reason(model: LanguageModel, layout: ParallelLayout) -> str | None:
    if layout.is_tensor_parallel:
        return "the model is tensor parallel"
    # The head's submodules would be gathered once per chunk, and ranks differ in their chunk count.
    if layout.is_sharded and model.head is not None and next(model.head.children(), None) is not None:
        return "the model is sharded and its head has an adapter"
    # A `forward` that raised on the dummy logits would leave the collectives incomplete.
    if layout.is_sharded and model.forward is not None:
        return "the model is sharded and forward= is set"
    return None


def _find_tiled_strategy(
    model: LanguageModel, ids: Tensor, layout: ParallelLayout, peers: DistributedContext
) -> tuple[TiledHeadStrategy, Tensor] | None:
    replacers: list[HeadReplacer] = [] if model.head is None else [replace_head_module]
    for replace_head in (*replacers, ReplaceHeadMatmul):
        # Ending a forward pass early would leave a sharded model's collectives incomplete.
        for stop_at_head in (False,) if layout.is_sharded else (False, True):
            result = _probe_head(model, replace_head, ids, stop_at_head=stop_at_head)
            signatures = peers.all_gather(None if result is None else (result[0].vocab_size, result[0].transform))
            if result and len(set(signatures)) == 1:
                return result
    return None


def _probe_head(
    model: LanguageModel, replace_head: HeadReplacer, ids: Tensor, *, stop_at_head: bool
) -> tuple[TiledHeadStrategy, Tensor] | None:
    """Return the strategy and its states for `ids`, if the model's logits are a `LogitTransform` of its head's.

    Probe logits replace the head's output: for one position, or with `stop_at_head`, for all positions.
    """
    calls: list[tuple[Tensor, Tensor]] = []
    post_head_stack = ExitStack()

    def inject_probe_logits(hidden: Tensor, projection: Projection) -> Tensor:
        # Not out_features, which tying or resizing the weight can leave stale.
        if isinstance(projection, LinearProjection):
            like_logits = projection.weight.T
        else:
            like_logits = _project_rows(projection, hidden[0, :1], model)
        logits = create_probe_logits(like_logits.shape[-1], like_logits.device)
        calls.append((hidden, logits))
        injected = logits.repeat(*hidden.shape[:-1], 1) if stop_at_head else logits.clone()
        return _prevent_downcast(injected, post_head_stack)

    try:
        with post_head_stack, replace_head(model, inject_probe_logits):
            output = model.compute_logits(ids)
    except Exception as error:  # an error in the model itself is raised again by the next, unpatched call
        if is_out_of_memory(error):
            raise
        logger.debug("%s failed with its head replaced.", model.class_name, exc_info=True)
        return None
    if len(calls) != 1:
        return None
    hidden, probe_logits = calls[0]
    if stop_at_head:
        if output.shape[:-1] != hidden.shape[:-1] or not (output == output[:1, :1]).all():
            return None
        output = output[:1, :1].clone()
    offset, transform = _find_offset(hidden, ids, model), fit_transform(probe_logits, output)
    if offset is None or transform is None:
        return None
    dummy_logits = None if stop_at_head else probe_logits
    strategy = TiledHeadStrategy(
        replace_head, output.shape[-1], transform, offset, probe_logits.device, dummy_logits, output, output
    )
    return strategy, hidden[:, offset:]
