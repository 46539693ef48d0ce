"""The online softmax over tiles of logits, and the LM head matmul that produces them, in plain torch.

This is the reference for the Triton kernels, and the fallback where they cannot run.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

_ONEDNN_ROW_MULTIPLE = 32


def get_accumulation_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype in which logits of `dtype` are reduced."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def cast_head_input(hidden: Tensor, weight: Tensor) -> Tensor:
    """Return `hidden` on `weight`'s device, in the matmul dtype: 16 bits only where tensor cores can use them."""
    if not weight.is_cuda:
        return hidden.to(weight.device, get_accumulation_dtype(weight.dtype))
    dtype = torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else weight.dtype
    return hidden.to(weight.device, dtype)


def compute_fp32_logits(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Return `hidden @ weight.T + bias`, never rounded to 16 bits. `hidden` is `[N, D]`, from `cast_head_input`."""
    with torch.autocast(hidden.device.type, enabled=False):
        weight = weight.to(hidden.dtype)
        if hidden.element_size() == 2:
            logits = _multiply_with_fp32_output(hidden, weight)
        elif _should_use_onednn(hidden):
            logits = _multiply_with_onednn(hidden, weight)
        else:
            logits = torch.mm(hidden, weight.T)
    return logits if bias is None else logits.add_(bias)


def _multiply_with_fp32_output(hidden: Tensor, weight: Tensor) -> Tensor:
    try:
        return torch.mm(hidden, weight.T, out_dtype=torch.float32)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError:
        # Unsupported for bf16 before Ampere, for fp16 under allow_fp16_accumulation, and in some ROCm builds.
        # The failure is not cached, since the flag can change. Any other error is raised again here.
        return torch.mm(hidden.float(), weight.float().T)


def _should_use_onednn(hidden: Tensor) -> bool:
    is_enabled = bool(torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled)
    return is_enabled and hidden.is_cpu and hidden.dtype == torch.float32 and len(hidden) > 2 * _ONEDNN_ROW_MULTIPLE


def _multiply_with_onednn(hidden: Tensor, weight: Tensor) -> Tensor:
    """Multiply as a 1 x 1 convolution, which runs in oneDNN. `mm` runs in MKL, at half the speed on AMD's AVX-512."""
    # oneDNN caches a kernel per shape, so pad the rows to limit the number of shapes.
    padding = -len(hidden) % _ONEDNN_ROW_MULTIPLE
    padded = torch.nn.functional.pad(hidden, (0, 0, 0, padding)) if padding else hidden
    image = padded[None, None].permute(0, 3, 1, 2)  # [1, D, 1, N], channels last
    # The stride skips nothing in an image of height 1. Without it, a single thread falls back to MKL.
    logits = torch.conv2d(image, weight[:, :, None, None], stride=(2, 1))  # [1, V, 1, N]
    return logits[0, :, 0].T[: len(hidden)]


@dataclass(frozen=True)
class LogitTransform:
    """The transform after the head: `scale * logits`, or with a soft cap, `cap * tanh(scale * logits / cap)`."""

    scale: float = 1.0
    cap: float | None = None

    def apply_(self, logits: Tensor) -> Tensor:
        """Transform `logits` in place."""
        if self.cap is not None:
            return logits.mul_(self.scale / self.cap).tanh_().mul_(self.cap)
        return logits if self.scale == 1 else logits.mul_(self.scale)


IDENTITY_TRANSFORM = LogitTransform()


class Tile(NamedTuple):
    """Logits `[..., C]` for the token ids from `vocab_start` on, with a `bias` and a `transform` not yet applied."""

    logits: Tensor
    vocab_start: int = 0
    bias: Tensor | None = None
    transform: LogitTransform = IDENTITY_TRANSFORM


class LinearTile(NamedTuple):
    """A `Tile` whose logits are `hidden @ weight.T`, from `[N, D]` and `[C, D]` of one dtype, and not yet computed."""

    hidden: Tensor
    weight: Tensor
    vocab_start: int = 0
    bias: Tensor | None = None
    transform: LogitTransform = IDENTITY_TRANSFORM

    def compute_tile(self) -> Tile:
        """Materialize the logits, in float32 or wider."""
        return Tile(compute_fp32_logits(self.hidden, self.weight, None), self.vocab_start, self.bias, self.transform)


class OnlineSoftmaxState(NamedTuple):
    """The running reduction of each position over the tiles so far. All four fields are contiguous and `[N]`.

    The target logit is kept separately, so the maximum that stabilizes the exponentials is the largest non-target
    logit, and top-1 accuracy needs no argmax.
    """

    targets: Tensor
    target_logit: Tensor
    running_max: Tensor  # of the non-target logits
    sum_exp: Tensor  # of exp(logit - running_max), over the non-target logits

    @classmethod
    def from_targets(cls, targets: Tensor, like: Tensor) -> Self:
        """Return the initial state, for logits with the device and dtype of `like`."""
        dtype = get_accumulation_dtype(like.dtype)
        target_logit = like.new_zeros(targets.numel(), dtype=dtype)
        # Finite, so that a masked logit minus the maximum is -inf and not NaN.
        running_max = torch.full_like(target_logit, torch.finfo(dtype).min)
        targets = targets.to(like.device, torch.int64).flatten().contiguous()
        return cls(targets, target_logit, running_max, torch.zeros_like(target_logit))

    def slice_rows(self, rows: slice) -> "OnlineSoftmaxState":
        """Return a view of the positions in `rows`."""
        return OnlineSoftmaxState(*(field[rows] for field in self))

    def compute_scores(self) -> tuple[Tensor, Tensor]:
        """Return nats and top-1 hits. Neither a tie nor NaN counts as a hit."""
        log_odds_against = (self.running_max - self.target_logit) + self.sum_exp.log()
        # A manual softplus, since logaddexp overflows above 88 on MPS.
        nats = log_odds_against.clamp(min=0) + log_odds_against.abs().neg_().exp_().log1p_()
        nats.masked_fill_(self.target_logit == math.inf, math.nan)  # an overflow is not a perfect prediction
        return nats, (self.target_logit > self.running_max) & ~nats.isnan()


def accumulate_in_torch(state: OnlineSoftmaxState, tile: Tile) -> None:
    """Accumulate a tile `[N, C]` into `state`. May overwrite `tile.logits`."""
    logits = tile.logits.to(get_accumulation_dtype(tile.logits.dtype))
    if tile.bias is not None:
        logits.add_(tile.bias)
    tile.transform.apply_(logits)
    target_offsets = state.targets[:, None] - tile.vocab_start
    columns = target_offsets.clamp(0, logits.shape[1] - 1)
    is_in_tile = columns == target_offsets
    gathered = logits.gather(1, columns)
    state.target_logit.add_(gathered.masked_fill(~is_in_tile, 0)[:, 0])
    logits.scatter_(1, columns, gathered.masked_fill_(is_in_tile, -math.inf))
    new_max = torch.maximum(state.running_max, logits.amax(1))
    tile_sum = _compute_exp_inplace(logits.sub_(new_max[:, None])).sum(1)
    state.sum_exp.mul_((state.running_max - new_max).exp_()).add_(tile_sum)
    state.running_max.copy_(new_max)


def _compute_exp_inplace(values: Tensor) -> Tensor:
    """On a CPU, `exp2` is up to four times as fast as `exp`. On a GPU, it would only add a pass."""
    return values.mul_(1 / math.log(2)).exp2_() if values.is_cpu else values.exp_()
