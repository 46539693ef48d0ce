"""Extraction of rows from a `DataLoader` or a batch: each row once, in order, and unsharded on every rank."""

import copy
import os
from collections.abc import Iterator, Mapping
from types import CodeType, GeneratorType
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    IterableDataset,
    Subset,
    SubsetRandomSampler,
    default_collate,
    default_convert,
)

from ppl_callbacks.data.token_rows import CUMULATIVE_LENGTH_COLUMNS, BatchRow, to_numpy

_RANK_IDENTIFIERS = {"get_rank", "RANK", "LOCAL_RANK", "global_rank", "process_index"}
_WORLD_SIZE_IDENTIFIERS = {"get_world_size", "WORLD_SIZE", "world_size", "num_processes"}
_MAX_WRAPPER_DEPTH = 3


def is_loader(source: Any) -> bool:
    """Whether `source` is a `DataLoader` or has its interface."""
    return hasattr(source, "collate_fn") and hasattr(source, "dataset")


def validate_causal_collator(loader: Any) -> None:
    """Raise if the collator of `loader` masks tokens for a masked language model."""
    collator = getattr(loader.collate_fn, "data_collator", loader.collate_fn)  # the HF Trainer wraps the collator
    if getattr(collator, "mlm", False):
        raise ValueError(
            f"{type(collator).__name__} masks tokens for a masked language model, which has no perplexity. "
            "For a causal model, create it with mlm=False."
        )


def get_batch_sampler(loader: Any) -> Any:
    """Return the batch sampler, or None without batching. One passed as `sampler` indexes the dataset by batch."""
    return loader.sampler if isinstance(loader.sampler, BatchSampler) else loader.batch_sampler


def get_row_sampler(loader: Any) -> Any:
    """Return the sampler or index list that selects individual rows, unwrapping any batch sampler."""
    batch_sampler = get_batch_sampler(loader)
    if isinstance(batch_sampler, list | tuple):
        return [index for batch in batch_sampler for index in batch]
    return getattr(batch_sampler, "sampler", loader.sampler)


def get_sampler_indices(sampler: Any) -> list[int] | None:
    """Return the explicit row indices of `sampler`, or None. The rows that it omits are often training rows."""
    indices = sampler.indices if isinstance(sampler, SubsetRandomSampler) else sampler
    is_sequence = isinstance(indices, list | tuple | range | np.ndarray | torch.Tensor)
    return [int(index) for index in indices] if is_sequence else None


def read_loader_rows(loader: Any, column: str | None) -> Iterator[Any]:
    """Yield each row once, in dataset order, through the loader's `collate_fn`.

    A sampler with explicit indices selects the rows. Other samplers, `drop_last` and workers are ignored.
    """
    dataset, indices = unshard_dataset(loader.dataset), get_sampler_indices(get_row_sampler(loader))
    if indices is not None:
        dataset = Subset(dataset, sorted(set(indices)))
    # The default collators are skipped: they only stack rows, and they transpose lists of ids.
    has_custom_collator = loader.collate_fn not in (default_collate, default_convert)
    batch_size, sampler = None, None
    if has_custom_collator and loader.batch_sampler is not None:
        batch_size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", None) or 1
    elif loader.batch_sampler is None and isinstance(loader.sampler, BatchSampler):  # the dataset is indexed by batch
        sampler = BatchSampler(range(len(dataset)), loader.sampler.batch_size, drop_last=False)
    batches = DataLoader(
        dataset,
        batch_size,
        sampler=sampler,
        collate_fn=loader.collate_fn if has_custom_collator else lambda item: item,
        generator=torch.Generator(),  # leaves the training run's global RNG state unchanged
    )
    for batch in batches:
        yield from split_batch(batch, column, has_custom_collator or sampler is not None)


def split_batch(item: Any, column: str | None, is_collated: bool) -> Iterator[Any]:
    """Yield the rows of `item`. Unless `is_collated`, it is a batch only if it contains several rows of token ids."""
    batch = item if isinstance(item, Mapping) else convert_pair_to_record(item, 2)
    if batch is None and getattr(item, "ndim", 0) == 2:
        batch = {"input_ids": item}
    id_columns = [column] if column else ["input_ids", "tokens"]
    id_column = next((name for name in id_columns if batch and _get_ndim(batch.get(name)) == 2), None)
    # An uncollated record with ids of shape `[1, T]` is a tokenizer's output for one text, not a batch.
    if batch is not None and id_column is not None and (is_collated or batch is not item or len(batch[id_column]) > 1):
        yield from _split_token_batch(batch, id_column)
    elif not is_collated:
        yield item
    elif isinstance(item, Mapping):
        yield from _split_record_batch(item, id_columns)
    elif isinstance(item, list) and _get_ndim(item) != 1:
        yield from item
    else:
        yield item


def convert_pair_to_record(item: Any, ndim: int) -> Mapping[str, Any] | None:
    """Return an `(x, y)` pair or a `TensorDataset`'s `(x,)` as a record, or None unless each has `ndim` dimensions."""
    if not isinstance(item, list | tuple) or len(item) not in (1, 2) or any(_get_ndim(part) != ndim for part in item):
        return None
    return dict(zip(("input_ids", "targets"), item, strict=False))


def _get_ndim(value: Any) -> int:
    """Return the number of dimensions of an array or of nested lists of integers, and 0 for any other value."""
    if isinstance(value, list | tuple) and value:
        inner_ndim = _get_ndim(value[0])
        return inner_ndim + 1 if inner_ndim or isinstance(value[0], int | np.integer) else 0
    return int(getattr(value, "ndim", 0))


def _split_record_batch(batch: Mapping[str, Any], id_columns: list[str]) -> list[Mapping[str, Any]]:
    """Split a collated dict of equal-length lists, such as texts, into rows. Any other dict is a single row."""
    lengths = {len(value) for value in batch.values() if isinstance(value, list | tuple)}
    if len(lengths) != 1 or any(_get_ndim(batch.get(name)) for name in id_columns):
        return [batch]
    (batch_size,) = lengths
    return [_select_row(batch, index, batch_size) for index in range(batch_size)]


def _split_token_batch(batch: Mapping[str, Any], id_column: str) -> Iterator[BatchRow]:
    batch_size = len(batch[id_column])
    columns = dict(batch)
    for column in CUMULATIVE_LENGTH_COLUMNS:
        if _get_ndim(columns.get(column)) == 1:  # offsets into the flattened batch
            ends = to_numpy(columns.pop(column))
            offsets = np.cumsum([0, *map(len, batch[id_column])])
            columns[column] = [(ends - offsets[i]).clip(0, offsets[i + 1] - offsets[i]) for i in range(batch_size)]
    for index in range(batch_size):
        yield BatchRow(_select_row(columns, index, batch_size))


def _select_row(batch: Mapping[str, Any], index: int, batch_size: int) -> dict[str, Any]:
    row = {}
    for name, value in batch.items():
        if isinstance(value, Mapping):
            row[name] = _select_row(value, index, batch_size)
        elif (isinstance(value, list | tuple) or _get_ndim(value)) and len(value) == batch_size:
            row[name] = value[index]
        elif _get_ndim(value) == 2 and len(value) == 1:  # one row of position ids, broadcast over the batch
            row[name] = value[0]
        else:
            row[name] = value
    return row


def unshard_dataset(dataset: Any) -> Any:
    """Return a dataset that yields all rows of `dataset` on every rank. Raise if its sharding cannot be removed.

    Ranks that evaluate together also compare fingerprints. This check covers a rank that evaluates alone.
    """
    if _is_library_instance(dataset, "accelerate", "IterableDatasetShard"):
        return unshard_dataset(dataset.dataset)
    if _is_library_instance(dataset, "litdata", "StreamingDataset"):
        dataset = _unshard_litdata_dataset(dataset)
    if any(_is_sharded_by_rank(stream) for stream in _iter_wrapped_streams(dataset, _MAX_WRAPPER_DEPTH)):
        raise ValueError(
            f"This {type(dataset).__name__} is sharded by rank, but every rank needs all rows. Pass the dataset "
            "before it is split by rank or node, or a mixture's components as a dict: evaluation windows are "
            "distributed across ranks automatically."
        )
    return dataset


def _unshard_litdata_dataset(dataset: Any) -> Any:
    """Return a copy of a litdata `StreamingDataset` that is configured for a single process."""
    unsharded = copy.copy(dataset)
    unsharded.distributed_env = type(dataset.distributed_env)(world_size=1, global_rank=0, num_nodes=1)
    unsharded.shuffle = unsharded.drop_last = False
    unsharded.cache = unsharded.shuffler = None
    unsharded.num_workers = unsharded.batch_size = 1
    unsharded.reset_state_dict()
    return unsharded


def _get_package_name(cls: type) -> str:
    return cls.__module__.partition(".")[0]


def _is_library_instance(value: Any, package: str, class_name: str) -> bool:
    return any(_get_package_name(cls) == package and cls.__name__ == class_name for cls in type(value).__mro__)


def _iter_wrapped_streams(dataset: Any, max_depth: int) -> Iterator[Any]:
    """Yield `dataset` if it is a stream, and recursively the streams that it wraps."""
    if max_depth and (
        isinstance(dataset, IterableDataset | GeneratorType) or _get_package_name(type(dataset)) == "datasets"
    ):
        yield dataset
        for value in getattr(dataset, "__dict__", {}).values():
            for child in value[:64] if isinstance(value, list | tuple) else [value]:
                yield from _iter_wrapped_streams(child, max_depth - 1)


def _is_sharded_by_rank(stream: Any) -> bool:
    if isinstance(stream, GeneratorType):
        return _has_sharding_code([stream.gi_code])
    # datasets and litdata store the world size in a separate configuration object.
    configs = [value for value in vars(stream).values() if _get_package_name(type(value)) in ("datasets", "litdata")]
    world_sizes = [size for owner in (stream, *configs) if isinstance(size := getattr(owner, "world_size", None), int)]
    if world_sizes:
        return max(world_sizes) > 1
    classes = [cls for cls in type(stream).__mro__ if _get_package_name(cls) not in ("datasets", "litdata", "torch")]
    return _has_sharding_code(
        [method.__code__ for cls in classes for method in vars(cls).values() if hasattr(method, "__code__")]
    )


def _has_sharding_code(code_objects: list[CodeType]) -> bool:
    """Whether the run has several processes and `code_objects` reference both the rank and the world size."""
    names = {name for code in code_objects for name in (*code.co_names, *code.co_consts) if isinstance(name, str)}
    return _get_world_size() > 1 and bool(names & _RANK_IDENTIFIERS and names & _WORLD_SIZE_IDENTIFIERS)


def _get_world_size() -> int:
    if dist.is_available() and dist.is_initialized():
        return int(dist.get_world_size())
    return int(os.environ.get("WORLD_SIZE") or 1)
