"""Cross-entropy and top-1 hits, computed in tiles so that memory does not grow with the number of tokens.

A Triton kernel is used for a device and dtype only after it has matched the torch reduction there.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ppl_callbacks.logging import warn_rank_zero
from ppl_callbacks.loss.online_softmax import (
    IDENTITY_TRANSFORM,
    LinearTile,
    LogitTransform,
    OnlineSoftmaxState,
    Tile,
    accumulate_in_torch,
    cast_head_input,
    get_accumulation_dtype,
)

MIN_ROUNDED_NLL = -0.25  # the lowest value that rounding explains in a loss computed in 16 bits
_KERNEL_DEVICE_TYPES = ("cuda",)  # includes ROCm
_VERIFICATION_VOCAB_SIZE = 4099  # odd, and more than two blocks of either kernel
_is_kernel_valid: dict[tuple[type, torch.device, torch.dtype], bool] = {}  # no entry until the first use


def get_tile_elements(device: torch.device) -> int:
    """Return the number of logits in a tile: what fits a CPU's cache, or enough to amortize GPU kernel launches."""
    return 1 << 20 if device.type == "cpu" else 1 << 25


def get_rows_per_tile(device: torch.device, column_count: int) -> int:
    """Return how many rows of `column_count` logits fit in a tile."""
    return max(1, get_tile_elements(device) // column_count)


def should_fuse_linear(hidden: Tensor) -> bool:
    """Whether the fused kernel is faster than cuBLAS and a separate reduction, as it is on Hopper in 16 bits."""
    if hidden.device.type != "cuda" or hidden.element_size() != 2 or torch.version.hip:
        return False
    return torch.cuda.get_device_capability(hidden.device)[0] == 9


@torch.no_grad()
def compute_nll(logits: Tensor, targets: Tensor) -> Tensor:
    """Return the nats `[B, T]` of `targets` `[B, T]` under `logits` `[B, T, V]` of any strides and float dtype."""
    state = OnlineSoftmaxState.from_targets(targets, logits)
    if logits.numel() and _try_kernel(state, Tile(logits)):
        return state.compute_scores()[0].view(targets.shape)
    return _compute_nll_in_torch(logits, targets)


def _compute_nll_in_torch(logits: Tensor, targets: Tensor) -> Tensor:
    """Use `log_softmax`, which takes the fewest passes when `logits` is read-only and no hits are needed."""
    batch_size, length, vocab_size = logits.shape
    dtype = get_accumulation_dtype(logits.dtype)
    rows_per_tile = get_rows_per_tile(logits.device, vocab_size)
    chunk_length = max(1, min(length, rows_per_tile))
    sequences_per_chunk = rows_per_tile // chunk_length
    buffer = logits.new_empty(min(sequences_per_chunk, batch_size) * chunk_length * vocab_size, dtype=dtype)
    log_probs = logits.new_empty((batch_size, length, 1), dtype=dtype)
    for first_sequence in range(0, batch_size, sequences_per_chunk):
        for start in range(0, length, chunk_length):
            index = (slice(first_sequence, first_sequence + sequences_per_chunk), slice(start, start + chunk_length))
            chunk = logits[index]
            tile = buffer[: chunk.numel()].view(chunk.shape)
            if chunk.dtype != dtype or not chunk.is_contiguous():
                chunk = tile.copy_(chunk)
            log_probs[index] = torch.log_softmax(chunk, -1, out=tile).gather(-1, targets[index][..., None])
    return log_probs.squeeze(-1).neg_()


def compute_chunked_nll(
    get_logits: Callable[[slice], Tensor],
    targets: Tensor,
    max_rows: int,
    transform: LogitTransform = IDENTITY_TRANSFORM,
) -> tuple[Tensor, Tensor]:
    """Return nats and top-1 hits `[N]`, from logits `[n, V]` of at most `max_rows` targets. May overwrite those."""

    def score_chunk(chunk: slice) -> tuple[Tensor, Tensor]:
        logits = get_logits(chunk)
        state = OnlineSoftmaxState.from_targets(targets[chunk], logits)
        _accumulate_tile(state, Tile(logits, transform=transform))
        return state.compute_scores()

    nats, hits = zip(*map(score_chunk, _split_evenly(len(targets), max_rows)), strict=True)
    return torch.cat(nats), torch.cat(hits)


def compute_linear_nll(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, transform: LogitTransform
) -> tuple[Tensor, Tensor]:
    """Return nats and top-1 hits `[N]` for a linear head, on `weight`'s device. `hidden` is `[N, D]`."""
    hidden = cast_head_input(hidden, weight)
    tile_elements, vocab_size = get_tile_elements(hidden.device), len(weight)
    is_fused = should_fuse_linear(hidden) and not _is_kernel_disabled(LinearTile, hidden)
    if is_fused:  # only a cast of the weight takes memory
        row_count = len(hidden)
        column_count = vocab_size if weight.dtype == hidden.dtype else 2 * tile_elements // weight.shape[1]
    else:
        row_count = min(len(hidden), max(math.isqrt(tile_elements), tile_elements // vocab_size))
        # A power of two aligns every tile but the last for tensor cores, and limits the number of shapes.
        column_count = max(64, tile_elements // max(256, 1 << (row_count - 1).bit_length()))
    state = OnlineSoftmaxState.from_targets(targets, hidden)
    chunks = [(hidden[rows], state.slice_rows(rows)) for rows in _split_evenly(len(hidden), row_count)]
    for vocab_start in range(0, vocab_size, column_count):  # outermost, so that each slice of `weight` is cast once
        weight_slice = weight[vocab_start : vocab_start + column_count].to(hidden.dtype)
        bias_slice = None if bias is None else bias[vocab_start : vocab_start + column_count]
        for hidden_chunk, state_chunk in chunks:
            tile = LinearTile(hidden_chunk, weight_slice, vocab_start, bias_slice, transform)
            if not is_fused:
                _accumulate_tile(state_chunk, tile.compute_tile())
            elif not _try_kernel(state_chunk, tile):
                return compute_linear_nll(hidden, weight, bias, targets, transform)  # the kernel is now disabled
    return state.compute_scores()


def _split_evenly(count: int, max_size: int) -> list[slice]:
    size = math.ceil(count / math.ceil(count / max_size))
    return [slice(start, start + size) for start in range(0, count, size)]


def _accumulate_tile(state: OnlineSoftmaxState, tile: Tile) -> None:
    if not _try_kernel(state, tile):
        accumulate_in_torch(state, tile)


def _is_kernel_disabled(tile_type: type, tensor: Tensor) -> bool:
    """Whether the kernel for `tile_type` cannot read `tensor`, or has failed for its device and dtype."""
    # A subclass, such as DTensor, may have no storage of its own.
    is_readable = tensor.device.type in _KERNEL_DEVICE_TYPES and type(tensor) is Tensor
    return not is_readable or not _is_kernel_valid.get((tile_type, tensor.device, tensor.dtype), True)


def _try_kernel(state: OnlineSoftmaxState, tile: Tile | LinearTile) -> bool:
    """Accumulate `tile` into `state` with a Triton kernel, or return False and modify neither."""
    tile_type, tensor = type(tile), tile[0]
    if _is_kernel_disabled(tile_type, tensor):
        return False
    key = (tile_type, tensor.device, tensor.dtype)
    try:
        if key not in _is_kernel_valid:
            _verify_kernel(*key)
            _is_kernel_valid[key] = True
        _launch_kernel(state, tile)  # can still fail, when other strides trigger a recompilation
    except torch.OutOfMemoryError:
        raise  # not a kernel failure, and the caller may retry with a smaller batch
    except Exception as error:
        if all(_is_kernel_valid.values()):
            cause = " ".join(f"{type(error).__name__}: {error}".split())[:300]
            warn_rank_zero(
                f"The Triton kernel failed on {tensor.device}, so scoring falls back to torch, which is slower. {cause}"
            )
        _is_kernel_valid[key] = False
    return _is_kernel_valid[key]


def _launch_kernel(state: OnlineSoftmaxState, tile: Tile | LinearTile) -> None:
    from ppl_callbacks.loss import triton_kernels

    if isinstance(tile, Tile):
        triton_kernels.accumulate_tile(state, tile)
    else:
        triton_kernels.accumulate_linear_tile(state, tile)


def _verify_kernel(tile_type: type, device: torch.device, dtype: torch.dtype) -> None:
    """Raise unless the kernel matches the torch reduction on edge cases."""
    logits, targets = _create_edge_case_logits()
    logits = logits.to(device, dtype)
    base_tile: Tile | LinearTile = Tile(logits)
    if tile_type is LinearTile:  # an identity matrix selects one row of logits per target; its last row is NaN
        hidden = torch.eye(len(logits), dtype=dtype, device=device)
        hidden[-1] *= math.nan
        base_tile = LinearTile(hidden, logits.nan_to_num(0, 0, -100).T)
    bias = logits[0].to(get_accumulation_dtype(dtype), copy=True)
    for tile in (base_tile, base_tile._replace(bias=bias, transform=LogitTransform(scale=0.5, cap=30.0))):
        actual, expected = (OnlineSoftmaxState.from_targets(targets, logits) for _ in range(2))
        _launch_kernel(actual, tile)
        torch_tile = tile._replace(logits=logits.clone()) if isinstance(tile, Tile) else tile.compute_tile()
        accumulate_in_torch(expected, torch_tile)
        (nats, hits), (expected_nats, expected_hits) = actual.compute_scores(), expected.compute_scores()
        if not torch.allclose(nats, expected_nats, 1e-5, 1e-5, equal_nan=True) or not hits.equal(expected_hits):
            raise ArithmeticError(f"Kernel verification expected nats {expected_nats.tolist()}, got {nats.tolist()}.")


def _create_edge_case_logits() -> tuple[Tensor, Tensor]:
    """Return logits and targets for a miss, a hit, a tie, masked non-targets, a masked target and NaN. Uses no RNG."""
    logits = torch.arange(6 * _VERIFICATION_VOCAB_SIZE, dtype=torch.float32, device="cpu").sin_().mul_(8).view(6, -1)
    logits[0, 0] = logits[0, -1] = 0  # this row is also the bias, which must not break the tie
    logits[1, -1] = 40
    logits[2, 0] = logits[2, -1] = 40
    logits[3, :-9] = -math.inf
    logits[4, -1] = -math.inf
    logits[5, 7] = math.nan
    return logits, torch.full((6,), _VERIFICATION_VOCAB_SIZE - 1, device="cpu")
