"""Measure how much of the held-out set occurs in training data, by domain, document and block."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import chain, groupby
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from tqdm.auto import tqdm

from ppl_callbacks.config import validate_count
from ppl_callbacks.contamination.ngram_index import NgramMatcher
from ppl_callbacks.data.corpus import create_domain_corpora
from ppl_callbacks.data.documents import Document, TokenIds
from ppl_callbacks.heldout.builder import build_heldout_dataset
from ppl_callbacks.heldout.dataset import HeldOutDataset, Indices, compute_prefix_sums, concat_ranges
from ppl_callbacks.tokenization.base import get_special_ids
from ppl_callbacks.tokenization.encoder import Encoder, iter_document_batches

_MIN_LEAKED_FRACTION = 0.5  # of a segment's eligible tokens
_SEGMENT_BLOCKS = 4  # a document with at least twice this many blocks is checked per segment
_SEPARATOR_ID = -1  # between documents and in place of masked tokens; in no held-out n-gram
_WINDOW = 1024  # required by `build_heldout_dataset`; overlap does not depend on it
_MATCH_CHUNK_TOKENS = 1 << 14  # small enough that the hashes stay in the CPU cache
_BATCH_CHARACTERS = 1 << 21  # several chunks of a long file, to keep all tokenizer threads busy


@dataclass(frozen=True)
class OverlappingDocument:
    """A held-out document that occurs in the training data. `index` counts from 0 within its domain."""

    domain: str
    index: int
    name: str
    share: float
    """The covered fraction of its scored tokens."""


@dataclass(frozen=True)
class Overlap:
    """How much of the held-out set occurs in the training data."""

    share: float
    """The fraction of scored held-out tokens that are inside a matched n-gram."""
    domains: dict[str, float]
    documents: list[OverlappingDocument]
    """The documents that are at least half covered, overall or in one segment, by descending `share`."""
    clean_blocks: dict[str, NDArray[np.bool_]] = field(repr=False, compare=False)
    exempt_share: float
    """The fraction of scored held-out tokens that never count: templates, filler and text too short to match."""


def compute_overlap(heldout: HeldOutDataset, matcher: NgramMatcher) -> Overlap:
    """Summarize the matches that `matcher` has recorded so far."""
    token_masks = matcher.find_covered_tokens(), matcher.eligible_tokens, heldout.scored
    shares, clean_blocks, documents = {}, {}, []
    for domain in heldout.domains:
        covered_totals, eligible_totals, scored_totals = (
            compute_prefix_sums(mask[domain.positions]) for mask in token_masks
        )
        shares[domain.name] = int(covered_totals[-1]) / domain.counts.tokens

        is_segment_start = _find_segment_starts(domain.block_documents)
        edges = np.append(domain.block_starts[is_segment_start], domain.document_offsets[-1])
        thresholds = np.maximum(1, _MIN_LEAKED_FRACTION * np.diff(eligible_totals[edges]))
        is_leaked = np.diff(covered_totals[edges]) >= thresholds
        clean_blocks[domain.name] = is_clean = ~is_leaked[np.cumsum(is_segment_start) - 1]

        covered_counts, scored_counts = (
            np.diff(covered_totals[domain.document_offsets]),
            np.diff(scored_totals[domain.document_offsets]),
        )
        for index in np.unique(domain.block_documents[~is_clean]).tolist():
            share = float(covered_counts[index] / scored_counts[index])
            documents.append(OverlappingDocument(domain.name, index, domain.names[index], share))
    documents.sort(key=lambda document: -document.share)
    pooled_share = sum(
        shares[domain.name] * ((domain.source or domain.counts).tokens / heldout.source_tokens)
        for domain in heldout.domains
    )
    domains = {name: share for name, share in shares.items() if name}
    return Overlap(pooled_share, domains, documents, clean_blocks, matcher.exempt_share)


def _find_segment_starts(block_documents: Indices) -> NDArray[np.bool_]:
    """Return the mask of the blocks that start a segment. A document's last segment includes the remaining blocks."""
    block_counts = np.bincount(block_documents)
    last_segments = np.maximum(block_counts // _SEGMENT_BLOCKS - 1, 0)[block_documents]
    segments, offsets = np.divmod(concat_ranges(block_counts), _SEGMENT_BLOCKS)
    return np.asarray((offsets == 0) & (segments <= last_segments))


def overlap(heldout: Any, train: Any, tokenizer: Any = None, *, ngram: int = 13) -> Overlap:
    """Stream `train`, and return its overlap with `heldout`. Both accept every form that `data` does."""
    validate_count("ngram", ngram, 2)
    if isinstance(train, Mapping):
        train = dict(train)  # the 'train' split of a DatasetDict would be rejected
    corpora = create_domain_corpora(train).values()
    for corpus in corpora:
        corpus.list_files()  # an invalid path fails now, not after scanning the earlier corpora
    dataset = build_heldout_dataset(heldout, tokenizer, _WINDOW, _WINDOW, "auto", None)
    matcher, encoder = NgramMatcher(dataset, ngram), Encoder(dataset.tokenizer)
    chunks = chain.from_iterable(corpus.read_chunks(get_special_ids(dataset.tokenizer)) for corpus in corpora)
    tail_ids = np.zeros(0, np.int64)  # the last `ngram - 1` ids, so that an n-gram can span two batches

    def match_ngrams(ids: NDArray[np.int64]) -> None:
        for start in range(0, len(ids), _MATCH_CHUNK_TOKENS):
            matcher.observe(torch.from_numpy(ids[start : start + _MATCH_CHUNK_TOKENS + ngram - 1]))

    # One batch is matched while the next is tokenized.
    with tqdm(desc="training data", unit="tok", unit_scale=True, delay=2) as progress, ThreadPoolExecutor(1) as worker:
        future = worker.submit(match_ngrams, tail_ids)
        for batch_ids in _encode_training_data(chunks, encoder):
            ids = np.concatenate([tail_ids, batch_ids])
            future.result()
            future, tail_ids = worker.submit(match_ngrams, ids), ids[1 - ngram :]
            progress.update(len(batch_ids))
        future.result()
    if not len(tail_ids):
        raise ValueError("The training data (train) contains no text, so nothing was compared.")
    return compute_overlap(dataset, matcher)


def _is_plain_text(document: Document) -> bool:
    return isinstance(document.content, str) and not document.prompt_length


def _encode_training_data(chunks: Iterable[Document], encoder: Encoder) -> Iterator[NDArray[np.int64]]:
    """Yield batches of the ids that would be trained on, with `_SEPARATOR_ID` before each document."""
    for batch in iter_document_batches(chunks, _BATCH_CHARACTERS):
        for is_plain_text, group in groupby(batch, _is_plain_text):
            documents = list(group)
            if is_plain_text and encoder.tokenizer is not None:  # skips the offsets, which are slow
                rows = encoder.tokenizer.encode_texts([str(document.content) for document in documents])
                yield _concat_ids(documents, rows)
            else:
                yield from _encode_with_masks(documents, encoder)


def _concat_ids(chunks: list[Document], rows: Sequence[Sequence[int]]) -> NDArray[np.int64]:
    """Concatenate the ids of `chunks`, with a separator before each one that starts a document."""
    parts: list[Sequence[int]] = []
    for chunk, ids in zip(chunks, rows, strict=True):
        parts += [ids] if chunk.chunk_index else [[_SEPARATOR_ID], ids]
    return np.concatenate(parts, dtype=np.int64, casting="unsafe")  # an empty list has a float dtype


def _encode_with_masks(documents: list[Document], encoder: Encoder) -> Iterator[NDArray[np.int64]]:
    """Yield the ids of `documents`, with `_SEPARATOR_ID` in place of each token that is not trained on."""
    contents: list[Any] = [document.content for document in documents]
    if all(isinstance(content, TokenIds) and content.scored is None for content in contents):  # skips the byte counts
        yield _concat_ids(documents, [content.ids for content in contents])
        return
    previous_document_index = None
    for run in encoder.encode_documents(documents):
        ids = np.where(run.tokens.scored, run.tokens.ids.astype(np.int64), _SEPARATOR_ID)
        starts = np.cumsum([0, *run.lengths[:-1]])
        continues_document = run.document_indices[0] == previous_document_index
        yield np.insert(ids, starts[1:] if continues_document else starts, _SEPARATOR_ID)
        previous_document_index = run.document_indices[-1]
