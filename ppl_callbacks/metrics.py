"""Perplexity, bits per byte and bits per character as torchmetrics metrics, with exact integer state."""

import math
import warnings
from typing import Any, ClassVar, Self

import torch
from torch import Tensor
from torchmetrics import Metric

from ppl_callbacks.loss.cross_entropy import MIN_ROUNDED_NLL, compute_nll
from ppl_callbacks.loss.online_softmax import get_accumulation_dtype
from ppl_callbacks.results.statistics import compute_bits_per_unit, compute_perplexity, diagnose_unknown_text
from ppl_callbacks.tokenization.backends import adapt_tokenizer
from ppl_callbacks.tokenization.byte_counts import TEXT_START, ByteTable, TextUnit

# Nats are summed in fixed point, as an integer part plus multiples of 2**-24. Integer sums are independent of order,
# are unaffected by `module.half()`, and need no float64, which MPS lacks.
_FIXED_POINT_SCALE = 1 << 24
_MAX_NATS = 2.0**40
# Keyed by the state that counts the invalid values.
_ERROR_TEMPLATES = {
    "bad_targets": "Expected targets from 0 to {max_id} or ignore_index={ignore_index}, got {actual}.",
    "negative_losses": "Losses in preds must not be negative, got {actual}. Negate log-probabilities first.",
    "bad_counts": "num_bytes and num_characters must be non-negative integers, got {actual}.",
}
_UNKNOWN_MAX_ID = "the vocabulary's last id"


class _NatsMetric(Metric):
    """Base class that accumulates nats and a count, and divides them only in `compute`."""

    is_differentiable = False
    higher_is_better = False
    full_state_update = False

    whole_nats: Tensor
    fractional_nats: Tensor
    infinite: Tensor  # the number of losses above `_MAX_NATS`
    undefined: Tensor  # the number of NaN losses
    count: Tensor  # tokens, bytes or characters

    def __init__(
        self, ignore_index: int | None = -100, shift: bool = False, *, from_nats: bool = False, **kwargs: Any
    ) -> None:
        # A cached result skips the sync on ranks that had no update, and the other ranks then hang.
        super().__init__(**{"compute_with_cache": False, **kwargs})
        if ignore_index is not None and not isinstance(ignore_index, int):
            raise ValueError(f"ignore_index must be an int or None, got {ignore_index!r}.")
        self.ignore_index, self.shift, self.from_nats = ignore_index, shift, from_nats
        for name in ("whole_nats", "fractional_nats", "infinite", "undefined", "count", *_ERROR_TEMPLATES):
            self._register_counter(name)

    def set_dtype(self, dst_type: str | torch.dtype) -> Self:
        """Ignore `dst_type`, since the state consists of exact integers."""
        return self

    def _register_counter(self, name: str) -> None:
        self.add_state(name, torch.zeros((), dtype=torch.int64), dist_reduce_fx="sum")

    def _increment_counter(self, name: str, values: Tensor) -> None:
        # Out of place: `reset` under `inference_mode` creates tensors that reject in-place updates.
        setattr(self, name, getattr(self, name) + values.sum())

    def _compute_token_nats(self, preds: Tensor, target: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the nats, the targets and the mask of non-ignored targets, each `[B, T]` after any shift."""
        self._validate_shapes(preds, target)
        if not preds.is_floating_point() or target.is_floating_point() or target.dtype == torch.bool:
            raise TypeError(f"Expected float preds and integer targets, got {preds.dtype} and {target.dtype}.")
        if self.shift:
            target = target[:, 1:]
            preds = preds[:, : target.shape[1]]
        target = target.long()
        mask = torch.ones_like(target, dtype=torch.bool) if self.ignore_index is None else target != self.ignore_index
        ids = target * mask
        nats = self._convert_losses(preds, ids, mask) if self.from_nats else self._compute_cross_entropy(preds, ids)
        return nats, target, mask

    def _compute_cross_entropy(self, logits: Tensor, ids: Tensor) -> Tensor:
        max_id = logits.shape[2] - 1
        clamped_ids = ids.clamp(0, max_id)  # an out-of-range index would invalidate the CUDA context
        self._validate_values("bad_targets", ids, ids != clamped_ids, max_id)
        return compute_nll(logits, clamped_ids)

    def _convert_losses(self, losses: Tensor, ids: Tensor, mask: Tensor) -> Tensor:
        nats = losses.detach().to(get_accumulation_dtype(losses.dtype))
        self._validate_values("bad_targets", ids, ids < 0)
        self._validate_values("negative_losses", nats, (nats < MIN_ROUNDED_NLL) & mask)
        return nats

    def _validate_shapes(self, preds: Tensor, target: Tensor) -> None:
        shapes = f"{list(preds.shape)} and {list(target.shape)}"
        if not self.from_nats:
            if preds.ndim != 3 or preds.shape[:2] != target.shape:
                hint = " For per-token losses, set from_nats=True." if preds.shape == target.shape else ""
                raise ValueError(
                    f"Expected logits [batch, length, vocabulary] and targets [batch, length], got {shapes}.{hint}"
                )
        elif target.ndim != 2 or preds.shape not in (target.shape, target[:, int(self.shift) :].shape):
            raise ValueError(
                f"Expected losses and targets, both [batch, length], got {shapes}. Compute the loss with "
                "reduction='none', in the shape of its targets; with shift=True it may be one position shorter."
            )

    def _validate_values(
        self, counter_name: str, values: Tensor, is_invalid: Tensor, max_id: int | str = _UNKNOWN_MAX_ID
    ) -> None:
        """Raise if any of `is_invalid` is set. On an accelerator that would force a sync, so defer to `compute`."""
        if not is_invalid.is_cpu:
            self._increment_counter(counter_name, is_invalid)
        elif is_invalid.any():
            template, actual = _ERROR_TEMPLATES[counter_name], values[is_invalid][0].item()
            raise ValueError(template.format(max_id=max_id, ignore_index=self.ignore_index, actual=actual))

    def _raise_deferred_errors(self) -> None:
        for counter_name, template in _ERROR_TEMPLATES.items():
            if invalid_count := int(getattr(self, counter_name)):
                actual = f"{invalid_count} invalid value(s) since the last reset"
                raise ValueError(template.format(max_id=_UNKNOWN_MAX_ID, ignore_index=self.ignore_index, actual=actual))

    def _accumulate_nats(self, nats: Tensor, mask: Tensor, count: int | Tensor) -> None:
        nats = nats.masked_fill(~mask, 0)
        self._increment_counter("undefined", nats.isnan())
        self._increment_counter("infinite", nats > _MAX_NATS)
        nats = nats.nan_to_num(0).clamp_(0, _MAX_NATS)
        self._increment_counter("whole_nats", nats.long())
        self._increment_counter("fractional_nats", (nats.frac() * _FIXED_POINT_SCALE).round_().long())
        self.count = self.count + count

    def _get_total_nats(self) -> float:
        if self.undefined or self.infinite:
            return math.nan if self.undefined else math.inf
        return int(self.whole_nats) + int(self.fractional_nats) / _FIXED_POINT_SCALE

    def _to_tensor(self, value: float) -> Tensor:
        dtype = torch.float32 if self.count.device.type == "mps" else torch.float64
        return torch.tensor(value, dtype=dtype, device=self.count.device)


class Perplexity(_NatsMetric):
    """`exp(nats / tokens)` over every update and rank. A drop-in replacement for the torchmetrics class.

    Args:
        ignore_index: Targets with this value are not scored.
        shift: Accept labels that are aligned with the inputs, as in transformers, and shift them here.
        from_nats: `preds` is the per-token loss `[B, T]` instead of the logits.

    >>> import torch
    >>> round(Perplexity()(torch.zeros(1, 3, 8), torch.tensor([[1, 2, -100]])).item(), 4)
    8.0
    """

    def update(self, preds: Tensor, target: Tensor) -> None:
        """Add logits `[B, T, V]`, or nats, and targets `[B, T]`."""
        nats, _, mask = self._compute_token_nats(preds, target)
        self._accumulate_nats(nats, mask, mask.sum())

    def compute(self) -> Tensor:
        """Return the perplexity of all tokens added since the last `reset`, or NaN if there are none."""
        self._raise_deferred_errors()
        return self._to_tensor(compute_perplexity(self._get_total_nats(), int(self.count)))


class _BitsPerUnit(_NatsMetric):
    """Base class for bits per byte and bits per character."""

    _unit: ClassVar[TextUnit]

    def __init__(
        self,
        tokenizer: Any = None,
        ignore_index: int | None = -100,
        shift: bool = False,
        *,
        from_nats: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(ignore_index, shift, from_nats=from_nats, **kwargs)
        self._table = None if tokenizer is None else ByteTable(adapt_tokenizer(tokenizer))
        # MetricCollection merges metrics whose states have the same names and first values. Byte and character
        # counts are equal on an ASCII batch, so each subclass uses a different name for this counter.
        self._unknown_name = f"unknown_{self._unit}"
        self._register_counter(self._unknown_name)

    def _update_state(self, preds: Tensor, target: Tensor, unit_count: int | Tensor | None) -> None:
        if unit_count is not None:
            self._update_from_count(preds, target, torch.as_tensor(unit_count))
        elif self._table is not None:
            self._update_from_table(preds, target, self._table)
        else:
            raise ValueError(f"Give {type(self).__name__} a tokenizer, or pass num_{self._unit}= with each update.")

    def _update_from_count(self, preds: Tensor, target: Tensor, unit_count: Tensor) -> None:
        self._validate_values("bad_counts", unit_count, (unit_count < 0) | (unit_count != unit_count.long()))
        total_count = unit_count.long().sum()
        nats, _, mask = self._compute_token_nats(preds, target)
        # A CPU count is added as an int, since copying it to the device would force a sync.
        self._accumulate_nats(nats, mask, int(total_count) if total_count.is_cpu else total_count.to(nats.device))

    def _update_from_table(self, preds: Tensor, target: Tensor, table: ByteTable) -> None:
        nats, ids, mask = self._compute_token_nats(preds, target)
        # A token's length depends on its predecessor. An ignored label masks a prompt token, after which a leading
        # space counts as text. The start of a row is the start of a text.
        context_ids = target.long()
        if self.ignore_index is not None:
            context_ids = context_ids.masked_fill(context_ids == self.ignore_index, table.text_token_id)
        if not self.shift:
            context_ids = torch.nn.functional.pad(context_ids, (1, 0), value=TEXT_START)
        self._increment_counter(self._unknown_name, table.is_unknown(ids) & mask)
        mask &= table.is_text(ids)
        token_lengths = table.count_units(self._unit, ids, context_ids[:, :-1])
        self._accumulate_nats(nats, mask, (token_lengths * mask).sum())

    def compute(self) -> Tensor:
        """Return the bits per unit of all text added since the last `reset`, or NaN if there is none."""
        self._raise_deferred_errors()
        if problem := diagnose_unknown_text(int(getattr(self, self._unknown_name)), int(self.count)):
            warnings.warn(f"{type(self).__name__} is NaN: {problem}.", stacklevel=2)
            return self._to_tensor(math.nan)
        return self._to_tensor(compute_bits_per_unit(self._get_total_nats(), int(self.count)))


class BitsPerByte(_BitsPerUnit):
    """Bits per UTF-8 byte over every update and rank. Special tokens add neither bits nor bytes.

    Args:
        tokenizer: Provides each id's length. Without one, pass `num_bytes` to every update.
        ignore_index: Targets with this value are not scored.
        shift: Accept labels that are aligned with the inputs, as in transformers, and shift them here.
        from_nats: `preds` is the per-token loss `[B, T]` instead of the logits.

    >>> round(BitsPerByte()(torch.zeros(1, 2, 16), torch.tensor([[1, 2]]), num_bytes=4).item(), 4)
    2.0
    """

    _unit = "bytes"

    def update(self, preds: Tensor, target: Tensor, num_bytes: int | Tensor | None = None) -> None:
        """Add logits `[B, T, V]`, or nats, and targets `[B, T]`. With `num_bytes`, all non-ignored targets count."""
        self._update_state(preds, target, num_bytes)


class BitsPerCharacter(_BitsPerUnit):
    """Bits per Unicode code point over every update and rank. Special tokens add neither bits nor characters.

    Args:
        tokenizer: Provides each id's length. Without one, pass `num_characters` to every update.
        ignore_index: Targets with this value are not scored.
        shift: Accept labels that are aligned with the inputs, as in transformers, and shift them here.
        from_nats: `preds` is the per-token loss `[B, T]` instead of the logits.
    """

    _unit = "characters"

    def update(self, preds: Tensor, target: Tensor, num_characters: int | Tensor | None = None) -> None:
        """Add logits `[B, T, V]`, or nats, and targets `[B, T]`.

        With `num_characters`, all non-ignored targets count.
        """
        self._update_state(preds, target, num_characters)
