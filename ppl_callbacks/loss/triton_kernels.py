"""Triton kernels for the online softmax (Milakov and Gimelshein 2018). Importing this module needs Triton.

`online_softmax_kernel` reduces materialized logits. `linear_softmax_kernel` fuses the LM head, and materializes none.
"""

# mypy: ignore-errors
# Triton interprets a kernel's annotations itself, and ships no type stubs.

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from ppl_callbacks.loss.online_softmax import LinearTile, OnlineSoftmaxState, Tile

BLOCK_SIZE = 2048
# Tuned on an H100 for hidden sizes from 640 to 4,096.
LINEAR_CONFIG = {"BLOCK_M": 128, "BLOCK_N": 128, "BLOCK_K": 64, "GROUP_M": 16, "num_warps": 4, "num_stages": 3}
_MAX_TILES_PER_PROGRAM = 16
_MIN_PROGRAM_COUNT = 2048  # several waves, so that the last one idles few multiprocessors
_LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _compute_tanh(x):
    """Triton's own tanh is in each vendor's library, which its interpreter cannot run."""
    decay = tl.exp(-2 * tl.abs(x))
    magnitude = (1 - decay) / (1 + decay)
    # Near zero `1 - decay` cancels and the soft cap would magnify the error, so use the Taylor series.
    square = x * x
    series = x * (1 + square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835)))))
    return tl.where(tl.abs(x) < 0.25, series, tl.where(x < 0, -magnitude, magnitude))


# No size is a constexpr. Triton compiles a few variants, by whether `column_count` and the strides allow vector loads.
@triton.jit(
    do_not_specialize=["length", "vocab_start"],
    do_not_specialize_on_alignment=["targets", "target_logits", "maxima", "sums"],
)
def online_softmax_kernel(
    logits,
    bias,
    targets,
    target_logits,
    maxima,
    sums,
    sequence_stride,
    row_stride,
    column_stride,
    length,
    column_count,
    vocab_start,
    scale,
    cap,
    BLOCK_SIZE: tl.constexpr,
):
    """Accumulate one row of `logits` `[B, length, column_count]` per program. A `cap` of 0 disables the soft cap."""
    row = tl.program_id(0).to(tl.int64)  # offsets can exceed 2**31
    logits += row // length * sequence_stride + row % length * row_stride
    target = tl.load(targets + row) - vocab_start
    running_max = tl.load(maxima + row)
    sum_exp = tl.load(sums + row)
    target_logit = tl.zeros([BLOCK_SIZE], running_max.dtype)
    for start in range(0, column_count, BLOCK_SIZE):
        columns = start + tl.arange(0, BLOCK_SIZE).to(tl.int64)
        is_in_bounds = columns < column_count
        values = tl.load(logits + columns * column_stride, mask=is_in_bounds, other=0.0).to(running_max.dtype)
        if bias is not None:
            values += tl.load(bias + columns, mask=is_in_bounds, other=0.0).to(running_max.dtype)
        values *= scale
        if cap > 0:
            values = cap * _compute_tanh(values)
        target_logit = tl.where(is_in_bounds & (columns == target), values, target_logit)
        other_logits = tl.where(is_in_bounds & (columns != target), values, float("-inf"))
        # The sum propagates a NaN even if the maximum does not.
        new_max = tl.maximum(running_max, tl.max(other_logits, 0))
        sum_exp = sum_exp * tl.exp(running_max - new_max) + tl.sum(tl.exp(other_logits - new_max), 0)
        running_max = new_max
    tl.store(target_logits + row, tl.load(target_logits + row) + tl.sum(target_logit, 0))
    tl.store(maxima + row, running_max)
    tl.store(sums + row, sum_exp)


def accumulate_tile(state: OnlineSoftmaxState, tile: Tile) -> None:
    """Accumulate a tile `[N, C]` or `[B, T, C]`, of any strides and float dtype, into `state`."""
    logits = tile.logits if tile.logits.ndim == 3 else tile.logits[:, None]
    bias = None if tile.bias is None else tile.bias.contiguous()
    _, length, column_count = logits.shape
    cap = float(tile.transform.cap or 0)
    scale = tile.transform.scale / (cap or 1)
    with torch.cuda.device_of(logits):  # Triton launches on the current device, not on that of its arguments
        online_softmax_kernel[(len(state.targets),)](
            logits,
            bias,
            *state,
            *logits.stride(),
            length,
            column_count,
            tile.vocab_start,
            scale,
            cap,
            BLOCK_SIZE,
            enable_fp_fusion=True,
        )


@triton.jit(do_not_specialize=["row_count", "column_count", "tiles_per_program", "split_count"])
def linear_softmax_kernel(
    hidden,
    weight,
    bias,
    targets,
    partials,
    row_count,
    column_count,
    hidden_size,
    tiles_per_program,
    split_count,
    scale,
    cap,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    GROUP_M: tl.constexpr,
):
    """Reduce `hidden @ weight.T` over one split of the vocabulary, for `BLOCK_M` rows, in float32 registers.

    `hidden` and `weight` are tensor descriptors, which load zeros out of bounds. `bias`, `scale` and `cap` may be None.
    `partials` `[3, split_count, row_count]` receives the target logit, the maximum of the others, and their sum of
    exponentials relative to that maximum.
    """
    # Grouped order, so that concurrent programs share their operands in L2.
    group, index_in_group = tl.program_id(0) // (GROUP_M * split_count), tl.program_id(0) % (GROUP_M * split_count)
    group_size = tl.minimum(tl.cdiv(row_count, BLOCK_M) - group * GROUP_M, GROUP_M)
    first_row, split = (group * GROUP_M + index_in_group % group_size) * BLOCK_M, index_in_group // group_size
    rows = first_row + tl.arange(0, BLOCK_M)
    target = tl.load(targets + tl.minimum(rows, row_count - 1))
    min_target, max_target = tl.min(target, 0), tl.max(target, 0)
    target_logit = tl.zeros([BLOCK_M], tl.float32)
    running_max = tl.full([BLOCK_M], -1e30, tl.float32)
    sum_exp = tl.zeros([BLOCK_M], tl.float32)
    split_start = split * tiles_per_program * BLOCK_N
    for start in range(split_start, tl.minimum(split_start + tiles_per_program * BLOCK_N, column_count), BLOCK_N):
        logits = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
        for hidden_start in range(0, hidden_size, BLOCK_K):
            logits = tl.dot(hidden.load([first_row, hidden_start]), weight.load([start, hidden_start]).T, logits)
        offsets = tl.arange(0, BLOCK_N)
        if bias is not None:
            logits += tl.load(bias + start + offsets, mask=offsets < column_count - start).to(tl.float32)[None, :]
        if scale is not None:
            logits *= scale
        if cap is not None:
            logits = cap * _compute_tanh(logits)
        # The targets are sorted, so most tiles contain none and skip the masking.
        if ((min_target < start + BLOCK_N) & (max_target >= start)) | (start + BLOCK_N > column_count):
            is_out_of_bounds = offsets[None, :] >= column_count - start
            is_target = (offsets[None, :] == (target - start)[:, None]) & ~is_out_of_bounds
            target_logit += tl.sum(tl.where(is_target, logits, 0.0), 1)
            logits = tl.where(is_target | is_out_of_bounds, float("-inf"), logits)
        # The sum propagates a NaN even if the maximum does not.
        new_max = tl.maximum(running_max, tl.max(logits, 1))
        tile_sum = tl.sum(tl.exp2((logits - new_max[:, None]) * _LOG2_E), 1)
        sum_exp = sum_exp * tl.exp2((running_max - new_max) * _LOG2_E) + tile_sum
        running_max = new_max
    output, plane_size = partials + split.to(tl.int64) * row_count + rows, split_count.to(tl.int64) * row_count
    tl.store(output, target_logit, mask=rows < row_count)
    tl.store(output + plane_size, running_max, mask=rows < row_count)
    tl.store(output + 2 * plane_size, sum_exp, mask=rows < row_count)


def _create_descriptor(matrix: torch.Tensor, block_rows: int) -> TensorDescriptor:
    """Copy `matrix` first unless its rows are aligned to 16 bytes, as the tensor memory accelerator requires."""
    padding = -matrix.shape[1] % (16 // matrix.element_size())
    if padding or matrix.data_ptr() % 16 or not matrix.is_contiguous():
        matrix = torch.cat([matrix, matrix.new_zeros(len(matrix), padding)], 1).contiguous()
    return TensorDescriptor.from_tensor(matrix, [block_rows, LINEAR_CONFIG["BLOCK_K"]])


def accumulate_linear_tile(state: OnlineSoftmaxState, tile: LinearTile) -> None:
    """Accumulate the logits of `tile` into `state` without materializing them."""
    (row_count, hidden_size), column_count, transform = tile.hidden.shape, len(tile.weight), tile.transform
    row_tile_count = triton.cdiv(row_count, LINEAR_CONFIG["BLOCK_M"])
    column_tile_count = triton.cdiv(column_count, LINEAR_CONFIG["BLOCK_N"])
    tiles_per_program = max(1, min(_MAX_TILES_PER_PROGRAM, row_tile_count * column_tile_count // _MIN_PROGRAM_COUNT))
    split_count = triton.cdiv(column_tile_count, tiles_per_program)
    targets, order = (state.targets - tile.vocab_start).int().sort()
    partials = state.target_logit.new_empty((3, split_count, row_count))
    scale = transform.scale / (transform.cap or 1)
    with torch.cuda.device_of(partials):
        linear_softmax_kernel[(row_tile_count * split_count,)](
            _create_descriptor(tile.hidden[order], LINEAR_CONFIG["BLOCK_M"]),
            _create_descriptor(tile.weight, LINEAR_CONFIG["BLOCK_N"]),
            None if tile.bias is None else tile.bias.contiguous(),
            targets,
            partials,
            row_count,
            column_count,
            hidden_size,
            tiles_per_program,
            split_count,
            None if scale == 1 else scale,
            transform.cap,
            **LINEAR_CONFIG,
            enable_fp_fusion=True,
        )
    target_logits, maxima, sums = partials
    previous_max = state.running_max[order]
    new_max = torch.maximum(previous_max, maxima.amax(0))
    sum_exp = maxima.sub_(new_max).exp_().mul_(sums).sum(0)
    sum_exp.addcmul_(state.sum_exp[order], (previous_max - new_max).exp_())
    state.target_logit[order] += target_logits.sum(0)
    state.running_max[order], state.sum_exp[order] = new_max, sum_exp
