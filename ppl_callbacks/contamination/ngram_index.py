"""Index the held-out set's token n-grams, and record which of them occur in training data.

A leak detector's saved state is a bitmap over the sorted hash table, so changing the hash function or the n-grams that
enter the table changes the state's format.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ppl_callbacks.data.token_rows import IGNORE_INDEX
from ppl_callbacks.heldout.dataset import HeldOutDataset, Indices, compute_prefix_sums

type BoolArray = NDArray[np.bool_]

_CHUNK_TOKENS = 1 << 14  # bounds the size of wide temporary arrays
_ID_KEYS = ("input_ids", "tokens", "ids")
_MIN_TEMPLATE_DOCUMENTS = 3  # a passage in this many distinct documents may be a template
_MAX_TEMPLATE_FRACTION = 0.5  # of a document's text, for all of its shared passages together


def _hash_ngrams(ids: Tensor, multipliers: Tensor) -> Tensor:
    """Map ids `[..., T]` to hashes `[..., T - n + 1]`, where n is the number of multipliers."""
    return (ids.unfold(-1, len(multipliers), 1) * multipliers).sum(-1)


def _mask_first_occurrences(sorted_values: NDArray[Any]) -> BoolArray:
    is_first = np.ones(len(sorted_values), bool)
    is_first[1:] = sorted_values[1:] != sorted_values[:-1]
    return is_first


def _iterate_chunks(mask: BoolArray) -> Iterator[tuple[slice, slice]]:
    """Yield each chunk of `mask` that has a true entry, and the matching slice of an array indexed by `mask`."""
    offset = 0
    for start in range(0, len(mask), _CHUNK_TOKENS):
        span = slice(start, start + _CHUNK_TOKENS)
        if count := int(np.count_nonzero(mask[span])):
            yield span, slice(offset, offset + count)
            offset += count


class NgramIndex:
    """A sorted table of the hashes of all held-out n-grams, and the positions of each.

    A token mask has one entry per held-out token. So does an n-gram mask, which marks each n-gram at its first token.
    A table mask has one entry per hash in `table`.
    """

    def __init__(self, heldout: HeldOutDataset, n: int) -> None:
        self.n = n
        self.multipliers = torch.from_numpy(np.random.RandomState(0).randint(1 << 62, size=n, dtype=np.int64) * 2 + 1)
        self.document_starts = np.concatenate(
            [domain.document_offsets[:-1] + domain.positions.start for domain in heldout.domains]
        )
        # No n-gram spans two documents, since a document's first token is never scored.
        self.ngram_mask = self._find_contained_ngrams(heldout.is_text)

        hashes = np.empty(np.count_nonzero(self.ngram_mask), np.int64)
        for token_span, ngram_span in _iterate_chunks(self.ngram_mask):
            ids = torch.from_numpy(heldout.ids[token_span.start : token_span.stop + n - 1].astype(np.int64))
            chunk_hashes = _hash_ngrams(ids, self.multipliers).numpy()
            hashes[ngram_span] = chunk_hashes[self.ngram_mask[token_span][: len(chunk_hashes)]]

        # Equivalent to np.unique with return_inverse, in half the memory.
        order = np.argsort(hashes).astype(np.int32)
        hashes.sort()
        is_first = _mask_first_occurrences(hashes)
        self.table = hashes[is_first]
        del hashes
        self._table_indices = np.empty_like(order)  # one per true entry of `ngram_mask`
        self._table_indices[order] = compute_prefix_sums(is_first)[1:]
        self._table_indices -= 1

    def _iterate_ngrams(self) -> Iterator[tuple[slice, Indices, Indices]]:
        """Yield, per chunk, its slice of all n-grams and each n-gram's table index and document index."""
        for token_span, ngram_span in _iterate_chunks(self.ngram_mask):
            positions = np.flatnonzero(self.ngram_mask[token_span]) + token_span.start
            document_indices = np.searchsorted(self.document_starts, positions, side="right") - 1
            yield ngram_span, self._table_indices[ngram_span], document_indices

    def _find_contained_ngrams(self, token_mask: BoolArray) -> BoolArray:
        """Return the mask of the n-grams whose tokens are all in `token_mask`."""
        totals = compute_prefix_sums(np.pad(token_mask, (0, self.n - 1)))
        return np.asarray(totals[self.n :] - totals[: -self.n] == self.n)

    def to_token_mask(self, ngram_mask: BoolArray) -> BoolArray:
        """Return the mask of the tokens that are in any n-gram of `ngram_mask`."""
        totals = compute_prefix_sums(np.pad(ngram_mask, (self.n - 1, 0)))
        return np.asarray(totals[self.n :] > totals[: -self.n])

    def to_ngram_mask(self, table_mask: BoolArray) -> BoolArray:
        """Return the mask of the n-grams whose hashes are in `table_mask`."""
        ngram_mask = np.zeros_like(self.ngram_mask)
        ngram_mask[self.ngram_mask] = table_mask[self._table_indices]
        return ngram_mask

    def to_table_mask(self, ngram_mask: BoolArray) -> BoolArray:
        """Return the table mask of the hashes of the n-grams in `ngram_mask`."""
        table_mask = np.zeros(len(self.table), bool)
        table_mask[self._table_indices[ngram_mask[self.ngram_mask]]] = True
        return table_mask

    def find_disjoint_ngrams(self, ngram_mask: BoolArray) -> BoolArray:
        """Return the mask of the n-grams that overlap no n-gram of `ngram_mask`."""
        return self.ngram_mask & self._find_contained_ngrams(~self.to_token_mask(ngram_mask))

    def count_by_document(self, mask: BoolArray) -> Indices:
        """Return each document's number of true entries in a token mask or an n-gram mask."""
        totals: Indices = compute_prefix_sums(mask)[np.concatenate([self.document_starts, [len(mask)]])]
        return totals[1:] - totals[:-1]

    def expand_document_mask(self, document_mask: BoolArray) -> BoolArray:
        """Return the token mask of the documents in `document_mask`."""
        return np.repeat(document_mask, np.diff(self.document_starts, append=len(self.ngram_mask)))

    def group_duplicate_documents(self, power: int) -> Indices:
        """Return each document's group id. Documents with an equal sum of `hash ** power` share one."""
        sums = np.zeros(len(self.document_starts), np.int64)
        for _, table_indices, document_indices in self._iterate_ngrams():
            np.add.at(sums, document_indices, self.table[table_indices] ** power)
        return np.unique(sums, return_inverse=True)[1]

    def count_groups_by_hash(self, group_ids: Indices, document_mask: BoolArray | None = None) -> Indices:
        """Return, for each hash, the number of groups that contain it. Only documents in `document_mask` count."""
        pair_keys, sentinel_index = np.empty(len(self._table_indices), np.int64), len(self.table)
        for ngram_span, table_indices, document_indices in self._iterate_ngrams():
            if document_mask is not None:
                table_indices = np.where(document_mask[document_indices], table_indices, sentinel_index)
            pair_keys[ngram_span] = table_indices.astype(np.int64) * len(group_ids) + group_ids[document_indices]
        pair_keys.sort()
        is_first = _mask_first_occurrences(pair_keys)
        counts = np.zeros(sentinel_index + 1, np.int32)
        for span, _ in _iterate_chunks(is_first):
            np.add.at(counts, pair_keys[span][is_first[span]] // len(group_ids), np.int32(1))
        return counts[:sentinel_index]


def find_filler_ngrams(heldout: HeldOutDataset, index: NgramIndex) -> BoolArray:
    """Return the mask of the n-grams in which most tokens repeat the previous one, as in padding and separators."""
    n, ids = index.n, heldout.ids
    repeat_totals = compute_prefix_sums(np.pad(ids[1:] == ids[:-1], (0, n - 1)))
    return index.ngram_mask & (repeat_totals[n - 1 :] - repeat_totals[: len(ids)] > n // 2)


def _find_template_ngrams(heldout: HeldOutDataset, index: NgramIndex) -> BoolArray:
    """Return the mask of the n-grams that occur in several documents that each consist mostly of unique text.

    Near-duplicates, and questions on one passage, are mostly shared text, so they define no template. A license header
    that long files establish as a template is also one in a short file.
    """
    group_ids = index.group_duplicate_documents(power=2)  # a plain sum of these linear hashes ignores word order
    is_shared = index.to_ngram_mask(index.count_groups_by_hash(group_ids) >= _MIN_TEMPLATE_DOCUMENTS)
    if not is_shared.any():
        return is_shared
    shared_token_counts = index.count_by_document(index.to_token_mask(is_shared))
    is_mostly_unique = shared_token_counts < _MAX_TEMPLATE_FRACTION * index.count_by_document(heldout.is_text)
    return index.to_ngram_mask(index.count_groups_by_hash(group_ids, is_mostly_unique) >= _MIN_TEMPLATE_DOCUMENTS)


def _find_eligible_ngrams(heldout: HeldOutDataset, index: NgramIndex) -> BoolArray:
    """Return the mask of the n-grams whose match counts as a leak.

    None overlaps an exempt n-gram, since the end of a template plus one word would match by chance.
    """
    is_template = _find_template_ngrams(heldout, index)
    is_filler = find_filler_ngrams(heldout, index)
    is_content = index.find_disjoint_ngrams(is_filler | is_template)
    # A document with no other n-gram is matched by its template text.
    is_template_only = index.expand_document_mask(index.count_by_document(is_content) == 0)
    return is_content | (is_template_only & index.find_disjoint_ngrams(is_filler))


class NgramMatcher:
    """Records every matched n-gram, exempt or not, so that saved state does not depend on the exemption rules."""

    def __init__(self, heldout: HeldOutDataset, n: int) -> None:
        self.n, self.index = n, NgramIndex(heldout, n)
        self._eligible_ngrams = _find_eligible_ngrams(heldout, self.index)
        if not self._eligible_ngrams.any():
            raise ValueError(
                f"No held-out document has {n} consecutive scored text tokens other than filler, so no overlap can "
                "be detected. Use shorter n-grams: lower leak_ngram=, or ngram= for overlap."
            )
        self.eligible_tokens = self.index.to_token_mask(self._eligible_ngrams)
        exempt_count = np.count_nonzero(heldout.is_text) - np.count_nonzero(self.eligible_tokens)
        self.exempt_share = int(exempt_count) / sum(domain.counts.tokens for domain in heldout.domains)
        self._table, self._multipliers = torch.from_numpy(self.index.table), self.index.multipliers
        self._seen = torch.zeros(len(self._table) + 1, dtype=torch.uint8)  # unmatched n-grams write to the last entry

    @torch.no_grad()
    def observe(self, ids: Tensor, ignore_mask: Tensor | None = None) -> None:
        """Record the n-grams in `ids` `[..., T]` with no position in `ignore_mask`, without a device sync."""
        if ids.shape[-1] < self.n:
            return
        if self._table.device != ids.device:
            self._table, self._seen, self._multipliers = (
                tensor.to(ids.device) for tensor in (self._table, self._seen, self._multipliers)
            )
        hashes = _hash_ngrams(ids.long(), self._multipliers)
        table_indices = torch.searchsorted(self._table, hashes).clamp_(max=len(self._table) - 1)
        is_unmatched = self._table[table_indices] != hashes
        if ignore_mask is not None:
            is_unmatched |= ignore_mask.to(ids.device).unfold(-1, self.n, 1).any(-1)
        self._seen.index_fill_(0, table_indices.masked_fill_(is_unmatched, len(self._table)).flatten(), 1)

    @property
    def seen(self) -> BoolArray:
        """A copy of the table mask of the matched hashes."""
        return np.asarray(self._seen[:-1].cpu().numpy() > 0)

    @seen.setter
    def seen(self, table_mask: BoolArray) -> None:
        self._seen[:-1] = torch.from_numpy(table_mask)

    def find_covered_tokens(self) -> BoolArray:
        """Return the mask of the held-out tokens that are in a matched, eligible n-gram."""
        return self.index.to_token_mask(self.index.to_ngram_mask(self.seen) & self._eligible_ngrams)


def extract_batch_ids(batch: Any, labels: Any = None) -> tuple[Tensor, Tensor | None]:
    """Return a training batch's token ids, and the mask of those that the labels exclude from the loss, if known."""
    ids = batch
    if isinstance(batch, Mapping):
        ids = next((batch[key] for key in _ID_KEYS if key in batch), None)
        labels = batch.get("labels", labels)
    elif isinstance(batch, list | tuple) and batch:
        if isinstance(batch[0], Mapping):
            return extract_batch_ids(batch[0], labels)
        # The labels are last in (ids, labels) and (ids, mask, labels). `ndim` skips the index in (index, ids).
        tensors = [tensor for item in batch if (tensor := _to_id_tensor(item)) is not None and tensor.ndim > 1]
        ids = tensors[0] if tensors else None
        if tensors and labels is None:
            labels = tensors[-1]
    elif hasattr(batch, "input_ids"):
        ids, labels = batch.input_ids, getattr(batch, "labels", labels)
    ids, labels = _to_id_tensor(ids), _to_id_tensor(labels)
    if ids is None:
        actual = f"a dict with the keys {list(batch)}" if isinstance(batch, Mapping) else f"a {type(batch).__name__}"
        raise ValueError(
            f"check_leaks=True cannot find the token ids in the training batch, {actual}. Expected an integer "
            f"tensor, a tuple with one of shape [B, T], or a dict with one under any of {_ID_KEYS}."
        )
    if labels is None or labels.shape != ids.shape:
        return ids, None
    return ids, labels == IGNORE_INDEX


def _to_id_tensor(value: Any) -> Tensor | None:
    """Return `value` as a tensor if it is an integer array with at least one dimension, or else None."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "iu":
        value = torch.from_numpy(value.astype(np.int64))
    if isinstance(value, Tensor) and value.ndim and not value.is_floating_point() and value.dtype != torch.bool:
        return value
    return None
