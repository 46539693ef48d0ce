"""Partitions windows among ranks, packs them into batches by token budget, and collates them on the device.

Windows with a common prefix are merged into a tree, so that each distinct token is computed once. A tree is one row of
a batch. Its windows are sorted, and each adds only the tokens that it does not share with the previous one. The
attention mask then restricts every token to the earlier tokens of its own window.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ppl_callbacks.heldout.dataset import HeldOutDataset, Indices, Windows, concat_ranges
from ppl_callbacks.models.language_model import LanguageModel
from ppl_callbacks.models.strategies import Batch
from ppl_callbacks.models.tree_attention import TreeStructure

_MIN_SHARED_FRACTION = 0.1  # of the tokens; below this, the mask costs more than prefix sharing saves
_COMPARISON_CHUNK_WINDOWS = 1 << 14
_COMPARISON_CHUNK_TOKENS = 32
_MAX_PADDING_FRACTION = 0.04  # of a batch's tokens
_NEGLIGIBLE_PADDING_FRACTION = 1 / 64  # of `batch_tokens`; this much padding costs less than another forward pass
_CPU_ACTIVATION_ELEMENTS = 1 << 19

type BatchShape = tuple[int, int]


@dataclass(frozen=True)
class Trees:
    """Tree `i` consists of `windows[starts[i]:stops[i]]`. Trees are partitioned and packed like `Windows`."""

    windows: Windows
    window_indices: Indices  # of `windows` in the held-out set
    shared_lengths: Indices  # the number of tokens that each window shares with the previous one in its tree
    starts: Indices
    stops: Indices
    lengths: Indices  # the number of input tokens of each tree
    target_counts: Indices  # the number of predicted positions of each tree

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, index: Any) -> "Trees":
        return replace(
            self,
            starts=self.starts[index],
            stops=self.stops[index],
            lengths=self.lengths[index],
            target_counts=self.target_counts[index],
        )

    @property
    def member_indices(self) -> Indices:
        """The indices into `windows` of the members of these trees."""
        sizes = self.stops - self.starts
        return np.repeat(self.starts, sizes) + concat_ranges(sizes)

    def flatten_tree(self, tree_index: int) -> tuple[Indices, Indices, Indices, Indices]:
        """Return each column's position in the held-out set, depth and subtree end, and each target's input column."""
        length = int(self.lengths[tree_index])
        positions, depths = np.empty((2, length), np.int64)
        subtree_ends = np.full(length, length)
        path = np.empty(0, np.int64)  # the columns of the previous window, from its first token to its last
        target_columns, column_count = [], 0
        for index in range(self.starts[tree_index], self.stops[tree_index]):
            start, first_target = int(self.windows.start[index]), int(self.windows.first_target[index])
            end = int(self.windows.end[index])
            shared_length = int(self.shared_lengths[index])
            subtree_ends[path[shared_length:]] = column_count
            new_depths = np.arange(shared_length, end - 1 - start)
            new_columns = column_count + new_depths - shared_length
            positions[new_columns], depths[new_columns] = start + new_depths, new_depths
            path = np.concatenate([path[:shared_length], new_columns])
            column_count += len(new_columns)
            target_columns.append(path[first_target - 1 - start :])
        return positions, depths, subtree_ends, np.concatenate(target_columns)


@dataclass(frozen=True)
class PrefixIndex:
    """The first window of each document in sorted order, with its longest common prefix (LCP) array."""

    windows: Windows  # all windows of the held-out set
    order: Indices
    prefix_lengths: Indices  # the number of tokens that each window in `order` shares with the previous one

    @classmethod
    def from_dataset(cls, heldout: HeldOutDataset) -> "PrefixIndex | None":
        """Return the index, or None if too few tokens are shared."""
        windows = heldout.windows
        first_windows = np.flatnonzero(~windows.is_continuation)
        bounds = zip(windows.start[first_windows].tolist(), windows.end[first_windows].tolist(), strict=True)
        sort_keys = [heldout.ids[start : end - 1].tobytes() for start, end in bounds]
        order = first_windows[np.array(sorted(range(len(sort_keys)), key=sort_keys.__getitem__), np.int64)]
        del sort_keys
        prefix_lengths = np.zeros(len(order), np.int64)
        for start in range(1, len(order), _COMPARISON_CHUNK_WINDOWS):
            chunk = order[start - 1 : start + _COMPARISON_CHUNK_WINDOWS]
            prefix_lengths[start : start + _COMPARISON_CHUNK_WINDOWS] = _compute_common_prefix_lengths(
                heldout.ids, windows[chunk[:-1]], windows[chunk[1:]]
            )
        if prefix_lengths.sum() < _MIN_SHARED_FRACTION * windows.lengths.sum():
            return None
        return cls(windows, order, prefix_lengths)

    @property
    def longest_window(self) -> Windows:
        """The longest window that shares a prefix with another."""
        shares_with_previous = self.prefix_lengths > 0
        candidates = self.windows[self.order[shares_with_previous | np.roll(shares_with_previous, -1)]]
        return candidates[[int(candidates.lengths.argmax())]]

    def build_trees(self, window_indices: Indices, max_length: int, hidden_size: int) -> tuple[Trees, Indices]:
        """Return trees of at most `max_length` tokens, and those of `window_indices` that are cheaper as plain rows."""
        selected = np.flatnonzero(np.isin(self.order, window_indices))
        sorted_indices, shared_lengths = self.order[selected], np.zeros(len(selected), np.int64)
        if len(selected) > 1:  # the LCP of two windows is the minimum over the adjacent pairs between them
            shared_lengths[1:] = np.minimum.reduceat(self.prefix_lengths[: selected[-1] + 1], selected[:-1] + 1)
        windows = self.windows[sorted_indices]
        tree_starts, tree_lengths = [], [0]  # the 0 is a sentinel for the first window
        for index, (length, shared) in enumerate(zip(windows.lengths.tolist(), shared_lengths.tolist(), strict=True)):
            new_length = tree_lengths[-1] + length - shared
            if shared and new_length <= min(max_length, max(_get_optimal_tree_length(shared, hidden_size), 2 * length)):
                tree_lengths[-1] = new_length
            else:
                shared_lengths[index] = 0
                tree_starts.append(index)
                tree_lengths.append(length)
        starts = np.array(tree_starts, np.int64)
        stops = np.array([*tree_starts, len(selected)][1:], np.int64)
        unshared_lengths, target_counts = (
            _sum_ranges(sizes, starts, stops) for sizes in (windows.lengths, windows.target_counts)
        )
        lengths = np.array(tree_lengths[1:], np.int64)
        trees = Trees(windows, sorted_indices, shared_lengths, starts, stops, lengths, target_counts)
        trees = trees[lengths <= (1 - _MIN_SHARED_FRACTION) * unshared_lengths]
        return trees, np.setdiff1d(window_indices, sorted_indices[trees.member_indices])


def _sum_ranges(values: Indices, starts: Indices, stops: Indices) -> Indices:
    totals = np.concatenate([[0], np.cumsum(values, dtype=np.int64)])
    return np.asarray(totals[stops] - totals[starts])


def _get_optimal_tree_length(prefix_length: int, hidden_size: int) -> float:
    """Balance recomputing the prefix in a new tree against attention over all the branches of a longer one.

    Attention costs about as much as the rest of a layer at `4 * hidden_size` tokens. This length minimizes the sum.
    """
    return prefix_length + math.sqrt(prefix_length * (prefix_length + 4 * hidden_size))


def _compute_common_prefix_lengths(ids: NDArray[Any], left: Windows, right: Windows) -> Indices:
    """Return the LCP length of each pair of windows. Most pairs differ early, and are dropped after one chunk."""
    limits = np.minimum(left.lengths, right.lengths)
    prefix_lengths, pending = np.zeros(len(limits), np.int64), np.arange(len(limits))
    while len(pending):
        offsets = prefix_lengths[pending, None] + np.arange(_COMPARISON_CHUNK_TOKENS)
        left_ids, right_ids = (ids.take(side.start[pending, None] + offsets, mode="clip") for side in (left, right))
        match_lengths = np.logical_and.accumulate((left_ids == right_ids) & (offsets < limits[pending, None]), 1).sum(1)
        prefix_lengths[pending] += match_lengths
        pending = pending[match_lengths == offsets.shape[1]]
    return prefix_lengths


def get_default_batch_tokens(model: LanguageModel, sharded: bool) -> int:
    """Return a budget that keeps activations in a CPU's cache. It is lower for a sharded model, which cannot retry."""
    if model.device.type != "cpu":
        return 4096 if sharded else 16384
    return 1024 if sharded else min(8192, max(1024, _CPU_ACTIVATION_ELEMENTS // model.hidden_size))


def sort_by_length[Rows: (Windows, Trees)](rows: Rows) -> Rows:
    """Return `rows` in order of decreasing length."""
    return rows[np.lexsort((-rows.target_counts, -rows.lengths))]


def select_partition[Rows: (Windows, Trees)](rows: Rows, dp_rank: int, dp_world_size: int) -> Rows:
    """Return the sorted `rows` that belong to `dp_rank`. They are assigned in zigzag order, to balance the load."""
    phase = np.arange(len(rows)) % (2 * dp_world_size)
    return rows[np.flatnonzero(np.minimum(phase, 2 * dp_world_size - 1 - phase) == dp_rank)]


def pack_batches[Rows: (Windows, Trees)](
    rows: Rows, batch_tokens: int, dp_world_size: int = 1, *, equal_lengths: bool = False
) -> list[Rows]:
    """Split sorted `rows` into global batches with `batch_tokens`, or one longer row, per data-parallel rank."""
    lengths = rows.lengths.astype(np.int64)
    batches, start = [], 0
    while start < len(lengths):
        candidates = lengths[start : start + dp_world_size * max(1, batch_tokens // lengths[start])]
        padding = np.cumsum(candidates[0] - candidates)
        negligible = _NEGLIGIBLE_PADDING_FRACTION * batch_tokens * dp_world_size
        max_padding = 0 if equal_lengths else np.maximum(_MAX_PADDING_FRACTION * np.cumsum(candidates), negligible)
        row_count = int(np.flatnonzero(padding <= max_padding)[-1]) + 1
        row_count += 0 if equal_lengths else -row_count % dp_world_size
        batches.append(rows[start : start + row_count])
        start += row_count
    return batches


def collate_windows(
    heldout: HeldOutDataset, windows: Windows, device: torch.device, shape: BatchShape | None = None
) -> Batch:
    """Return `windows` as a batch, padded to `shape`. All indexing is on the host, to avoid device synchronization."""
    row_count, length = shape or (len(windows), windows.lengths.max())
    padded = windows[np.arange(row_count) % len(windows)]
    # Right padding repeats the last input token. A causal model never attends to it.
    input_positions = np.minimum(padded.start[:, None] + np.arange(length), padded.end[:, None] - 2)
    ids = heldout.ids[input_positions].astype(np.int64)
    if heldout.window_prefix_id is not None and ids.shape[1] > 1:
        ids[padded.is_continuation & (ids[:, 1] != heldout.window_prefix_id), 0] = heldout.window_prefix_id
    positions, rows = windows.get_target_positions(), np.repeat(np.arange(len(windows)), windows.target_counts)
    triplets, positions = _select_targets(heldout, positions, rows, positions - 1 - windows.start[rows])
    return Batch(_copy_to_device(ids, device), _copy_to_device(triplets, device), positions)


def collate_trees(
    heldout: HeldOutDataset, trees: Trees, device: torch.device, shape: BatchShape
) -> tuple[Batch, TreeStructure, Tensor]:
    """Return a batch with deduplicated targets, its structure, and the index of each position's target in the batch.

    Each padding token has id 0 and depth 0, and is a tree of its own.
    """
    ids, depths = np.zeros(shape, np.int64), np.zeros(shape, np.int64)
    subtree_ends = np.indices(shape)[1] + 1
    columns = []
    for row, length in enumerate(trees.lengths.tolist()):
        input_positions, depths[row, :length], subtree_ends[row, :length], target_columns = trees.flatten_tree(row)
        ids[row, :length] = heldout.ids[input_positions]
        columns.append(target_columns)
    positions = trees.windows[trees.member_indices].get_target_positions()
    rows = np.repeat(np.arange(len(trees)), trees.target_counts)
    structure = TreeStructure(_copy_to_device(depths, device), _copy_to_device(subtree_ends, device))
    triplets, positions = _select_targets(heldout, positions, rows, np.concatenate(columns))
    keys = np.ravel_multi_index(tuple(triplets), (*shape, int(triplets[2].max()) + 1))
    _, unique_indices, inverse_indices = np.unique(keys, return_index=True, return_inverse=True)
    batch = Batch(_copy_to_device(ids, device), _copy_to_device(triplets[:, unique_indices], device), positions)
    return batch, structure, _copy_to_device(inverse_indices, device)


def _select_targets(
    heldout: HeldOutDataset, positions: Indices, rows: Indices, columns: Indices
) -> tuple[Indices, Indices]:
    """Return the (row, column, token id) triplets `[3, N]` and the positions of the targets whose nats are needed."""
    mask = heldout.computed[positions]
    triplets = np.stack([rows[mask], columns[mask], heldout.ids[positions[mask]].astype(np.int64)])
    return triplets, positions[mask]


def _copy_to_device(array: NDArray[Any], device: torch.device) -> Tensor:
    tensor = torch.from_numpy(array)
    if device.type == "cuda":
        tensor = tensor.pin_memory()
    # A blocking copy waits for all queued work. On MPS, a non-blocking copy would read the array after it is freed.
    return tensor.to(device, non_blocking=device.type != "mps")
