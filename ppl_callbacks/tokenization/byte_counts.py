"""Count the bytes, characters and words that each token covers.

For text, the counts come from token offsets. For documents that are already ids, they come from the vocabulary.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from itertools import chain
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ppl_callbacks.data.documents import Document
from ppl_callbacks.tokenization.base import SPACE_MARKER, Tokenizer
from ppl_callbacks.tokenization.chat_template import Span

type TextUnit = Literal["bytes", "characters"]

TEXT_START = -1  # sentinel for the previous id of a text's first token

_CHUNK_TOKENS = 1 << 18  # ids that are converted to int64 at a time
_CONTEXT_TOKENS = 2  # a token's counts depend on up to this many tokens on each side
_IS_WHITESPACE = np.array([chr(code_point).isspace() for code_point in range(0x3002)])  # none is above U+3000


@dataclass(frozen=True)
class TokenArrays:
    """Parallel arrays with one entry per token, each in the smallest dtype that holds its values."""

    ids: NDArray[Any]
    scored: NDArray[np.bool_]
    num_bytes: NDArray[Any]  # excludes unknown text, as does `num_characters`
    num_characters: NDArray[Any]
    num_words: NDArray[Any]
    num_unknown_bytes: NDArray[Any]

    @classmethod
    def concat_chunks(cls, chunks: Sequence["TokenArrays"]) -> "TokenArrays":
        """Return the concatenation of `chunks`."""
        return cls(*(np.concatenate([getattr(chunk, field.name) for chunk in chunks]) for field in fields(cls)))

    def insert_token(self, token_id: int, indices: NDArray[Any]) -> "TokenArrays":
        """Return a copy with `token_id` inserted before each of `indices`, unscored and with zero counts."""
        ids = self.ids.astype(np.promote_types(self.ids.dtype, np.min_scalar_type(token_id)), copy=False)
        other_arrays = {name: np.insert(array, indices, 0) for name, array in vars(self).items() if name != "ids"}
        return TokenArrays(np.insert(ids, indices, token_id), **other_arrays)


class TokenBatch(NamedTuple):
    """The tokens of several documents, or of one segment of a long document."""

    document_indices: list[int]  # the index of each document
    lengths: list[int]  # the number of tokens from each document
    tokens: TokenArrays


class TextSegment(NamedTuple):
    """The text of a document, or a substring of a long one, with its tokens."""

    document_index: int
    text: str
    scored_spans: list[Span]
    ids: Sequence[int]
    end_offsets: Sequence[int]  # the character offset at which each token ends
    starts_mid_word: bool = False  # continues the last word of the previous segment


def downcast_integers(values: NDArray[Any]) -> NDArray[Any]:
    """Return non-negative `values` in the smallest unsigned dtype that holds them."""
    return values.astype(np.min_scalar_type(int(values.max(initial=0))))


class ByteTable:
    """Per-id counts from the vocabulary, corrected for adjacent tokens. Ids beyond the vocabulary count as zero."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        tokens = [*tokenizer.token_bytes, b""]
        is_special = torch.from_numpy(tokenizer.special_mask)
        self._vocab_size, self._unknown_id = tokenizer.vocab_size, tokenizer.unknown_id
        self.text_token_id = int(is_special.byte().argmin())  # an arbitrary id that represents text
        self._has_dummy_prefix = _round_trip_text(tokenizer, "a") == b" a"
        self._marker_byte_ids = _find_marker_byte_ids(tokenizer)
        self._tables = {
            "is_special": is_special,
            "bytes": torch.tensor([len(token) for token in tokens]) * ~is_special,
            "characters": torch.tensor([_count_characters(token) for token in tokens]) * ~is_special,
            "words": torch.tensor([len(token.split()) for token in tokens]) * ~is_special,
            "starts_with_space": torch.tensor([token[:1] == b" " for token in tokens]) & ~is_special,
            "starts_in_word": torch.tensor([bool(token[:1].strip()) for token in tokens]) & ~is_special,
            "ends_in_word": torch.tensor([bool(token[-1:].strip()) for token in tokens]) & ~is_special,
        }
        if self._has_dummy_prefix:
            self._tables["precedes_dummy_prefix"] = _build_dummy_prefix_table(tokenizer)

    def is_text(self, ids: Tensor) -> Tensor:
        """Return whether each id represents text. Special and unknown tokens do not."""
        return ~self._lookup_values("is_special", ids)

    def is_unknown(self, ids: Tensor) -> Tensor:
        """Return whether each id is the unknown token."""
        return torch.zeros_like(ids, dtype=torch.bool) if self._unknown_id is None else ids == self._unknown_id

    def count_units(self, unit: TextUnit, ids: Tensor, previous_ids: Tensor) -> Tensor:
        """Return the length in `unit` of each token in `ids` `[..., T]`, given the id before each."""
        counts = self._lookup_values(unit, ids)
        starts_with_space = self._lookup_values("starts_with_space", ids)
        if len(self._marker_byte_ids) == 3 and ids.shape[-1] >= 3:
            # A vocabulary without the space marker encodes a space as the marker's three bytes.
            first_id, second_id, third_id = self._marker_byte_ids
            is_marker = (ids[..., :-2] == first_id) & (ids[..., 1:-1] == second_id) & (ids[..., 2:] == third_id)
            counts[..., 1:-1].masked_fill_(is_marker, 0)
            counts[..., 2:].masked_fill_(is_marker, 0)
            starts_with_space[..., :-2] |= is_marker
        if self._has_dummy_prefix:
            counts -= (starts_with_space & self._lookup_values("precedes_dummy_prefix", previous_ids)).long()
        return counts

    def count_words(self, ids: Tensor, previous_ids: Tensor) -> Tensor:
        """Return the number of words that start in each token, given the id before it."""
        continues_word = self._lookup_values("starts_in_word", ids) & self._lookup_values("ends_in_word", previous_ids)
        return self._lookup_values("words", ids) - continues_word.long()

    def _lookup_values(self, table_name: str, ids: Tensor) -> Tensor:
        if self._tables[table_name].device != ids.device:
            self._tables[table_name] = self._tables[table_name].to(ids.device)
        return self._tables[table_name][ids.clamp(TEXT_START, self._vocab_size)]


def _count_characters(data: bytes) -> int:
    """Return the number of UTF-8 characters that start in `data`."""
    return sum(byte & 0xC0 != 0x80 for byte in data)


def _round_trip_text(tokenizer: Tokenizer, text: str) -> bytes:
    """Encode `text` and return the bytes of its tokens, including any dummy prefix."""
    return tokenizer.decode_bytes(tokenizer.encode_texts([text])[0]).replace(SPACE_MARKER.encode(), b" ")


def _find_marker_byte_ids(tokenizer: Tokenizer) -> list[int]:
    """Return the ids of the space marker's three bytes, omitting any that the vocabulary lacks."""
    if not tokenizer.uses_space_marker:
        return []
    marker_bytes = [bytes([byte]) for byte in SPACE_MARKER.encode()]
    id_by_token = {token: token_id for token_id, token in enumerate(tokenizer.token_bytes)}
    return [id_by_token[token] for token in marker_bytes if token in id_by_token]


def _build_dummy_prefix_table(tokenizer: Tokenizer) -> Tensor:
    """Return whether a dummy prefix follows each id: BOS and EOS, and for some tokenizers any special token."""
    table = torch.zeros(tokenizer.vocab_size + 1, dtype=torch.bool)
    boundary_ids = [i for i in (tokenizer.bos_id, tokenizer.eos_id) if i is not None and i < tokenizer.vocab_size]
    table[[*boundary_ids, TEXT_START]] = True
    for token_id in set(tokenizer.special_ids) - {tokenizer.unknown_id}:
        token = tokenizer.token_bytes[token_id]
        table[token_id] |= _round_trip_text(tokenizer, token.decode(errors="replace") + "a").endswith(token + b" a")
    return table


def build_batch_from_ids(documents: dict[int, Document], table: ByteTable | None) -> TokenBatch:
    """Return the tokens of pretokenized `documents`, keyed by index. If `table` is None, every count is zero."""
    rows: list[Any] = [document.content for document in documents.values()]
    lengths = [len(row.ids) for row in rows]
    row_starts = np.cumsum([0, *lengths[:-1]])
    ids = np.concatenate([row.ids for row in rows])
    if ids.min() < 0:
        document = list(documents.values())[np.searchsorted(row_starts, ids.argmin(), side="right") - 1]
        raise ValueError(
            f"{document.location}: token ids must not be negative, got {ids.min()}. Use -100 only in 'labels'."
        )
    scored = np.concatenate([np.ones(len(row.ids), bool) if row.scored is None else row.scored for row in rows])
    is_row_start = np.zeros(len(ids), bool)
    is_row_start[row_starts] = True

    chunks = []
    for start in range(0, len(ids), _CHUNK_TOKENS):
        chunk = slice(start, start + _CHUNK_TOKENS)
        left_context = min(start, _CONTEXT_TOKENS)
        with_context = slice(start - left_context, chunk.stop + _CONTEXT_TOKENS)
        columns = _count_from_ids(
            torch.from_numpy(ids[with_context].astype(np.int64)), torch.from_numpy(is_row_start[with_context]), table
        )
        counts = (downcast_integers(column.numpy()[left_context : left_context + _CHUNK_TOKENS]) for column in columns)
        chunks.append(TokenArrays(downcast_integers(ids[chunk]), scored[chunk], *counts))
    return TokenBatch(list(documents), lengths, TokenArrays.concat_chunks(chunks))


def _count_from_ids(ids: Tensor, is_row_start: Tensor, table: ByteTable | None) -> list[Tensor]:
    """Return the number of bytes, characters, words and unknown bytes of each token."""
    if table is None:
        return [torch.zeros_like(ids)] * 4
    previous_ids = ids.roll(1).masked_fill(is_row_start, TEXT_START)
    return [
        table.count_units("bytes", ids, previous_ids),
        table.count_units("characters", ids, previous_ids),
        table.count_words(ids, previous_ids),
        table.is_unknown(ids),  # an unknown token replaces at least one byte
    ]


def build_batch_from_segments(segments: list[TextSegment], tokenizer: Tokenizer) -> TokenBatch:
    """Return the tokens of `segments`, with counts from their offsets. Each segment must have at least one token."""
    text = "".join(segment.text for segment in segments)
    code_points = np.frombuffer(text.encode("utf-32-le"), np.uint32)
    lengths = [len(segment.ids) for segment in segments]
    segment_offsets = np.cumsum([0, *(len(segment.text) for segment in segments)])
    ids = np.fromiter(chain.from_iterable(segment.ids for segment in segments), np.int64)
    ends = np.fromiter(chain.from_iterable(segment.end_offsets for segment in segments), np.int64)

    # Offsets overlap where tokens split a character, and have gaps where spaces are dropped. Monotonic ends,
    # with the last at the end of the segment, assign every character to exactly one token.
    segment_starts = np.repeat(segment_offsets[:-1], lengths)
    ends += segment_starts
    ends[np.cumsum(lengths) - 1] = segment_offsets[1:]
    ends = np.maximum.accumulate(ends)
    starts = np.concatenate([[0], ends[:-1]])

    in_scored_span = np.zeros(len(code_points), bool)
    for offset, segment in zip(segment_offsets.tolist(), segments, strict=False):
        for start, stop in segment.scored_spans:
            in_scored_span[offset + start : offset + stop] = True
    # A token with an empty span continues the previous character, or is a dummy prefix.
    last_character = np.maximum(ends - 1, segment_starts)
    scored = _sum_ranges(in_scored_span, np.minimum(starts, last_character), last_character + 1) > 0

    is_unknown = ids == tokenizer.unknown_id
    if tokenizer.unknown_id is not None and is_unknown.any():
        # A literal "<unk>" in the source, as in WikiText, is not unknown text.
        unknown_token = tokenizer.token_bytes[tokenizer.unknown_id].decode().strip()
        is_unknown[is_unknown] = [
            text[start:end].strip() != unknown_token
            for start, end in zip(starts[is_unknown], ends[is_unknown], strict=True)
        ]

    # A word starts after whitespace or a special token.
    is_separator = _IS_WHITESPACE[np.minimum(code_points, len(_IS_WHITESPACE) - 1)]
    is_separator |= np.repeat(tokenizer.special_mask[ids] & ~is_unknown, ends - starts)
    follows_separator = np.roll(is_separator, 1)
    follows_separator[segment_offsets[:-1]] = [not segment.starts_mid_word for segment in segments]

    utf8_lengths = 1 + np.searchsorted([0x80, 0x800, 0x10000], code_points, side="right")
    is_unknown_character = np.repeat(is_unknown, ends - starts)
    is_unknown_character |= np.isin(code_points, list(map(ord, tokenizer.find_dropped_characters(text))))
    if tokenizer.has_single_byte_tokens:
        # Offsets assign a multibyte character to its first token, but each byte is scored or masked separately.
        num_bytes = np.ones(len(ids), np.uint8)
    else:
        num_bytes = _sum_ranges(utf8_lengths * ~is_unknown_character, starts, ends)
    tokens = TokenArrays(
        ids=downcast_integers(ids),
        scored=scored,
        num_bytes=num_bytes,
        num_characters=_sum_ranges(~is_unknown_character, starts, ends),
        num_words=_sum_ranges(follows_separator & ~is_separator, starts, ends),
        num_unknown_bytes=_sum_ranges(utf8_lengths * is_unknown_character, starts, ends),
    )
    return TokenBatch([segment.document_index for segment in segments], lengths, tokens)


def _sum_ranges(values: NDArray[Any], starts: NDArray[Any], ends: NDArray[Any]) -> NDArray[Any]:
    """Return the sum of `values[starts[i]:ends[i]]` for each `i`."""
    prefix_sums = np.concatenate([[0], np.cumsum(values)])
    return downcast_integers(prefix_sums[ends] - prefix_sums[starts])
