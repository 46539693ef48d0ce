"""Encode texts, chats and rows of ids to token batches, in bounded memory."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import batched, groupby, islice
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ppl_callbacks.data.chat_rows import Chat
from ppl_callbacks.data.documents import DOCUMENT_CHUNK_CHARACTERS, Document, TokenIds
from ppl_callbacks.tokenization.base import EncodedText, Tokenizer
from ppl_callbacks.tokenization.byte_counts import (
    ByteTable,
    TextSegment,
    TokenBatch,
    build_batch_from_ids,
    build_batch_from_segments,
    downcast_integers,
)
from ppl_callbacks.tokenization.chat_template import Span, render_chat

CHUNK_CHARACTERS = 1 << 15

_OVERLAP_CHARACTERS = 1 << 9
_CHUNKS_PER_BATCH = 8
_MAX_BATCH_DOCUMENTS = 4096


class Encoder:
    """Encodes documents with an optional tokenizer. Its `ByteTable` is built only for documents that are ids."""

    def __init__(self, tokenizer: Tokenizer | None) -> None:
        self.tokenizer = tokenizer

    @cached_property
    def _byte_table(self) -> ByteTable | None:
        return None if self.tokenizer is None else ByteTable(self.tokenizer)

    def encode_documents(self, documents: Iterable[Document]) -> Iterator[TokenBatch]:
        """Yield the tokens of `documents`, in order."""
        first_index = 0
        for batch in iter_document_batches(documents):
            for is_pretokenized, group in groupby(
                enumerate(batch, first_index), lambda entry: isinstance(entry[1].content, TokenIds)
            ):
                documents_by_index = dict(group)
                if is_pretokenized:
                    yield build_batch_from_ids(documents_by_index, self._byte_table)
                elif self.tokenizer is None:
                    location = documents_by_index[min(documents_by_index)].location
                    raise ValueError(f"{location}: text requires a tokenizer, got None.")
                else:
                    yield from _encode_text_documents(documents_by_index, self.tokenizer)
            first_index += len(batch)


def iter_document_batches(
    documents: Iterable[Document], batch_characters: int = DOCUMENT_CHUNK_CHARACTERS
) -> Iterator[list[Document]]:
    """Yield lists of consecutive `documents`. Each list ends once it holds about `batch_characters` characters."""
    batch: list[Document] = []
    character_count = 0
    for document in documents:
        batch.append(document)
        character_count += document.size
        if character_count >= batch_characters or len(batch) == _MAX_BATCH_DOCUMENTS:
            yield batch
            batch, character_count = [], 0
    if batch:
        yield batch


def _encode_text_documents(documents: dict[int, Document], tokenizer: Tokenizer) -> Iterator[TokenBatch]:
    """Yield the tokens of text and chat `documents`, keyed by index."""
    for segments in _iter_segment_batches(documents, tokenizer):
        nonempty_segments = [segment for segment in segments if len(segment.ids)]
        batch = build_batch_from_segments(nonempty_segments, tokenizer) if nonempty_segments else None
        dropped_bytes = _count_leading_dropped_bytes(segments, tokenizer)
        if dropped_bytes.any():
            location = documents[segments[dropped_bytes.argmax()].document_index].location
            batch = _reassign_dropped_bytes(batch, segments, dropped_bytes, location)
        if batch is not None:
            yield batch


def _iter_segment_batches(documents: dict[int, Document], tokenizer: Tokenizer) -> Iterator[list[TextSegment]]:
    """Yield consecutive short texts as one batch, and a long text one segment at a time."""
    pending: list[tuple[int, str, list[Span]]] = []

    def flush_pending() -> list[TextSegment]:
        encodings = tokenizer.encode_with_offsets([text for _, text, _ in pending]) if pending else []
        segments = [TextSegment(*entry, *encoding) for entry, encoding in zip(pending, encodings, strict=True)]
        pending.clear()
        return segments

    for index, document in documents.items():
        text, scored_spans = _render_document(document, tokenizer)
        if len(text) <= 2 * CHUNK_CHARACTERS:
            pending.append((index, text, scored_spans))
            continue
        yield flush_pending()
        for start, stop, encoding in _encode_long_text(text, tokenizer):
            segment_spans = [
                (max(span_start, start) - start, min(span_stop, stop) - start)
                for span_start, span_stop in scored_spans
                if span_start < stop and span_stop > start
            ]
            starts_mid_word = start > 0 and not text[start - 1].isspace()
            yield [TextSegment(index, text[start:stop], segment_spans, *encoding, starts_mid_word)]
    yield flush_pending()


def _render_document(document: Document, tokenizer: Tokenizer) -> tuple[str, list[Span]]:
    """Return the text of `document` and its scored spans."""
    if not isinstance(document.content, Chat):
        text = str(document.content)
        return text, [(document.prompt_length or 0, len(text))]
    try:
        return render_chat(document.content, tokenizer.hf_tokenizer)
    except Exception as error:  # a template can raise any exception type
        raise ValueError(f"{document.location}: {error}.") from error


class _EncodedChunk(NamedTuple):
    boundary: int  # the character offset at which the next chunk starts, excluding the overlap
    ids: NDArray[np.int64]
    end_offsets: NDArray[np.int64]

    def slice_tokens(self, start: int, stop: int) -> tuple[list[int], list[int]]:
        """Return the ids and end offsets of the tokens with `start < end_offset <= stop`."""
        selected = slice(*np.searchsorted(self.end_offsets, [start, stop], side="right"))
        return self.ids[selected].tolist(), self.end_offsets[selected].tolist()


def _encode_long_text(text: str, tokenizer: Tokenizer) -> Iterator[tuple[int, int, EncodedText]]:
    """Yield the start, stop and tokens of consecutive segments of `text`. Token offsets are relative to the start.

    Encoding overlapping chunks gives the same ids as a single call, in a fraction of the memory.
    """

    def encode_chunks(spans: Sequence[Span]) -> Iterator[_EncodedChunk]:
        starts = [max(0, start - _OVERLAP_CHARACTERS) for start, _ in spans]
        texts = [text[start : stop + _OVERLAP_CHARACTERS] for start, (_, stop) in zip(starts, spans, strict=True)]
        for start, (_, stop), (ids, ends) in zip(starts, spans, tokenizer.encode_with_offsets(texts), strict=True):
            yield _EncodedChunk(stop, np.array(ids, np.int64), np.maximum.accumulate(np.array(ends, np.int64)) + start)

    chunk_spans = [(start, start + CHUNK_CHARACTERS) for start in range(0, len(text), CHUNK_CHARACTERS)]
    chunks = (chunk for batch in batched(chunk_spans, _CHUNKS_PER_BATCH) for chunk in encode_chunks(batch))
    chunk = next(chunks)
    chunk_start = 0  # the boundary before `chunk`
    segment_start = 0  # the end offset of the last token before that boundary
    while True:
        next_chunk = next(chunks, None)
        if next_chunk is not None:
            overlap = (chunk.boundary - _OVERLAP_CHARACTERS // 2, chunk.boundary + _OVERLAP_CHARACTERS // 2)
            overlap_tokens = chunk.slice_tokens(*overlap)
            # The next segment must have tokens.
            count_after_boundary = sum(end > chunk.boundary for end in overlap_tokens[1])
            if count_after_boundary < 2 or overlap_tokens != next_chunk.slice_tokens(*overlap):
                # The boundary splits a long sequence, such as digits. Doubling the chunk keeps the total time linear.
                merged_chunks = [next_chunk, *islice(chunks, (chunk.boundary - chunk_start) // CHUNK_CHARACTERS - 1)]
                (chunk,) = encode_chunks([(chunk_start, merged_chunks[-1].boundary)])
                continue
        lower_bound = chunk_start or -1  # includes a dummy prefix, which ends at offset 0
        ids, end_offsets = chunk.slice_tokens(lower_bound, len(text) + 1 if next_chunk is None else chunk.boundary)
        segment_stop = len(text) if next_chunk is None else end_offsets[-1]
        yield segment_start, segment_stop, (ids, [end - segment_start for end in end_offsets])
        if next_chunk is None:
            return
        chunk_start, segment_start, chunk = chunk.boundary, segment_stop, next_chunk


def _count_leading_dropped_bytes(segments: list[TextSegment], tokenizer: Tokenizer) -> NDArray[np.int64]:
    """Return each segment's dropped bytes that map to no token, or to its first token, which may be unscored."""
    prefixes = []
    for segment in segments:
        prefix = segment.text[: segment.end_offsets[0]] if len(segment.end_offsets) > 1 else segment.text
        prefixes.append(prefix if any(start < len(prefix) for start, _ in segment.scored_spans) else "")
    dropped = set(tokenizer.find_dropped_characters("".join(prefixes)))
    if not dropped:
        return np.zeros(len(segments), np.int64)
    return np.array(
        [sum(len(character.encode()) for character in prefix if character in dropped) for prefix in prefixes]
    )


def _reassign_dropped_bytes(
    batch: TokenBatch | None, segments: list[TextSegment], dropped_bytes: NDArray[np.int64], location: str
) -> TokenBatch:
    """Move each segment's `dropped_bytes` to a nearby token that is always scored, so they count as unknown text."""
    lengths = np.array([len(segment.ids) for segment in segments])
    starts = np.cumsum(lengths) - lengths
    scored_indices = np.setdiff1d([] if batch is None else np.flatnonzero(batch.tokens.scored), starts)
    if batch is None or not len(scored_indices):
        raise ValueError(
            f"{location}: the text has characters that are not in the tokenizer's vocabulary, "
            "and too few tokens remain to score."
        )
    unknown_bytes = batch.tokens.num_unknown_bytes.astype(np.int64)
    unknown_bytes[starts[lengths > 0]] -= dropped_bytes[lengths > 0]
    np.add.at(unknown_bytes, scored_indices.take(np.searchsorted(scored_indices, starts), mode="clip"), dropped_bytes)
    return batch._replace(tokens=replace(batch.tokens, num_unknown_bytes=downcast_integers(unknown_bytes)))
