"""Select the documents to tokenize, and group them into named domains.

Without `max_tokens`, every document is selected, up to the size limits. With it, each domain keeps a seeded reservoir
sample.
"""

import heapq
import math
import random
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ppl_callbacks.data.corpus import Corpus, get_reserved_domain_names
from ppl_callbacks.data.documents import CHARACTERS_PER_TOKEN, Document, SpecialIds, TokenIds
from ppl_callbacks.tokenization.base import Tokenizer, get_special_ids

MAX_TOKENS = 100_000_000
MAX_DOCUMENTS = 1_000_000
_MAX_CHARACTERS = 400_000_000
_MAX_DOMAINS = 1000
_MAX_DOMAIN_VALUE_LENGTH = 200
_INVALID_NAME_CHARACTER = r"[^\w.-]|^[.-]"

_SEGMENT_CHARACTERS = 512
_CONTEXT_CHARACTERS = 64
_MEAN_SEGMENT_GAP = 128  # segments skipped between two that are sampled
_SEGMENTS_PER_BATCH = 128
_Z_SCORE = 6
_UNSAMPLED_SEGMENTS = 20  # n samples all miss a fraction 20 / n of the text with probability e**-20

_OVERSAMPLING_FACTOR = 4  # a reservoir's size relative to the sample, to allow for any tokenizer's compression ratio
_MIN_RESERVOIR_CHUNKS = 32
_REBALANCE_THRESHOLD_CHARACTERS = 100_000_000  # above this total, the domains share one reservoir's capacity
_STREAM_READ_FACTOR = 20  # how much of a stream is read, relative to the sample


class DomainKey(NamedTuple):
    """Identifies a domain before it is named."""

    corpus_name: str  # the key in the user's dict, or ''
    column_value: str  # the value of `domain_column`, or ''


def create_size_limit_error() -> ValueError:
    """Return the error for a set that exceeds any of the size limits."""
    return ValueError(
        f"The held-out set exceeds the limit of {MAX_TOKENS:,} tokens, {_MAX_CHARACTERS:,} characters or "
        f"{MAX_DOCUMENTS:,} documents. Score a sample of it with max_tokens=, such as max_tokens=2_000_000."
    )


class TokenCountEstimator:
    """Estimates a lower bound on the number of scored tokens, by tokenizing random segments of the text.

    This rejects an oversized set long before it could be fully tokenized. The bound ignores chats and is conservative,
    so the exact count decides for a set near the limit.
    """

    def __init__(self, tokenizer: Tokenizer | None) -> None:
        self._tokenizer = tokenizer
        self._rng = random.Random(0)
        self._segment_count = self._next_sample_index = 0
        self._pending_samples: list[tuple[str, str]] = []  # the preceding context, and the segment
        self._sample_token_counts: list[int] = []
        self._exact_tokens = self._estimated_tokens = 0

    @property
    def lower_bound(self) -> int:
        """The bound for the chunks added so far."""
        return self._exact_tokens + self._estimated_tokens

    def add_chunk(self, chunk: Document) -> None:
        """Update the bound with the next `chunk`."""
        content = chunk.content
        if isinstance(content, TokenIds):
            self._exact_tokens += len(content.ids[1:]) if content.scored is None else int(content.scored[1:].sum())
        elif isinstance(content, str) and self._tokenizer is not None:
            self._exact_tokens -= 1  # the first token may be unscored
            starts = range(chunk.prompt_length or 0, len(content), _SEGMENT_CHARACTERS)
            while self._next_sample_index < self._segment_count + len(starts):
                start = starts[self._next_sample_index - self._segment_count]
                context = content[max(0, start - _CONTEXT_CHARACTERS) : start]
                self._pending_samples.append((context, content[start : start + _SEGMENT_CHARACTERS]))
                self._next_sample_index += 1 + int(self._rng.expovariate(1 / _MEAN_SEGMENT_GAP))
            self._segment_count += len(starts)
            if len(self._pending_samples) >= _SEGMENTS_PER_BATCH:
                self._update_estimate(self._tokenizer)

    def _update_estimate(self, tokenizer: Tokenizer) -> None:
        # Splitting a text adds tokens at the boundary. Subtracting the context's own count cancels them.
        full_rows = tokenizer.encode_texts([context + segment for context, segment in self._pending_samples])
        context_rows = tokenizer.encode_texts([context for context, _ in self._pending_samples])
        self._sample_token_counts += [
            len(full_ids) - len(context_ids) for full_ids, context_ids in zip(full_rows, context_rows, strict=True)
        ]
        self._pending_samples.clear()
        counts = np.array(self._sample_token_counts)
        margin = _Z_SCORE * counts.std() / math.sqrt(len(counts))
        mean_lower_bound = counts.mean() * (1 - _UNSAMPLED_SEGMENTS / len(counts)) - margin
        self._estimated_tokens = int(self._segment_count * mean_lower_bound)


class ChunkBuffer:
    """Stores every chunk of a domain."""

    source_ratio = 1.0

    def __init__(self) -> None:
        self._entries: list[Document | tuple[Document, bytes]] = []

    def add_chunk(self, chunk: Document) -> None:
        """Store the next `chunk`."""
        # Non-ASCII text is stored as UTF-8: one emoji makes a `str` use four bytes for every character.
        if isinstance(chunk.content, str) and not chunk.content.isascii():
            self._entries.append((replace(chunk, content=""), chunk.content.encode()))
        else:
            self._entries.append(chunk)

    def drain_chunks(self) -> Iterator[Document]:
        """Yield the chunks in source order, removing each from the buffer."""
        self._entries.reverse()
        while self._entries:
            entry = self._entries.pop()
            yield replace(entry[0], content=entry[1].decode()) if isinstance(entry, tuple) else entry


class _ReservoirEntry(NamedTuple):
    priority: float
    offset: int  # the number of characters before the chunk
    character_count: int
    chunk: Document


class Reservoir:
    """A uniform, seeded sample of a domain's chunks that holds about `capacity` characters."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._rng = random.Random(0)
        self._heap: list[_ReservoirEntry] = []
        self._stored_characters = self.total_characters = 0

    @property
    def source_ratio(self) -> float:
        """The size of the domain divided by the size of the sample."""
        return self.total_characters / self._stored_characters

    def add_chunk(self, chunk: Document, character_count: int) -> None:
        """Add the next `chunk`, which has `character_count` scored characters, and evict any excess."""
        heapq.heappush(self._heap, _ReservoirEntry(self._rng.random(), self.total_characters, character_count, chunk))
        self._stored_characters += character_count
        self.total_characters += character_count
        self.evict_chunks(self._capacity)

    def evict_chunks(self, capacity: float) -> None:
        """Evict the chunks of lowest priority while the remaining ones still fill `capacity`."""
        while (
            len(self._heap) > _MIN_RESERVOIR_CHUNKS
            and self._stored_characters - self._heap[0].character_count >= capacity
        ):
            self._stored_characters -= heapq.heappop(self._heap).character_count

    def drain_chunks(self) -> Iterator[Document]:
        """Return the chunks in source order, and empty the reservoir."""
        entries, self._heap = sorted(self._heap, key=lambda entry: entry.offset), []
        return (entry.chunk for entry in entries)


def read_all_chunks(corpora: Mapping[str, Corpus], tokenizer: Tokenizer | None) -> dict[DomainKey, ChunkBuffer]:
    """Return every chunk of each domain. Raise as soon as the set is known to exceed a size limit."""
    buffers: dict[DomainKey, ChunkBuffer] = defaultdict(ChunkBuffer)
    estimator = TokenCountEstimator(tokenizer)
    for name, corpus in corpora.items():
        if sum(file.size for file in corpus.list_files()) > 4 * _MAX_CHARACTERS:  # UTF-8 has up to 4 bytes a character
            raise create_size_limit_error()
        character_count = 0
        for chunk_count, (key, chunk) in enumerate(_iter_keyed_chunks(name, corpus, get_special_ids(tokenizer)), 1):
            buffers[key].add_chunk(chunk)
            estimator.add_chunk(chunk)
            character_count += chunk.size
            if character_count > _MAX_CHARACTERS or chunk_count > MAX_DOCUMENTS or estimator.lower_bound > MAX_TOKENS:
                raise create_size_limit_error()
    return buffers


def sample_chunks(
    corpora: Mapping[str, Corpus], special_ids: SpecialIds, max_tokens: int
) -> dict[DomainKey, Reservoir]:
    """Return a separate reservoir for each domain, so that rare domains are represented."""
    sample_characters = max_tokens * CHARACTERS_PER_TOKEN
    capacity = min(_OVERSAMPLING_FACTOR * sample_characters, _MAX_CHARACTERS)
    reservoirs: dict[DomainKey, Reservoir] = defaultdict(lambda: Reservoir(capacity))
    characters_since_rebalance = 0
    for name, corpus in corpora.items():
        is_stream, corpus_characters = corpus.is_stream, 0
        has_domains = len(corpora) > 1 or corpus.domain_column is not None
        for chunk_count, (key, chunk) in enumerate(_iter_keyed_chunks(name, corpus, special_ids), 1):
            character_count = max(1, chunk.scored_size)
            reservoirs[key].add_chunk(chunk, character_count)
            corpus_characters += character_count
            characters_since_rebalance += character_count
            if characters_since_rebalance > _REBALANCE_THRESHOLD_CHARACTERS:
                _rebalance_reservoirs(reservoirs.values(), capacity, slack_factor=2)  # the proportions are not final
                characters_since_rebalance = 0
            if is_stream and corpus_characters >= _STREAM_READ_FACTOR * sample_characters:
                # Domains are weighted by size, so with domains, read up to the limits in case the stream ends.
                exceeds_limit = corpus_characters > _MAX_CHARACTERS or chunk_count > MAX_DOCUMENTS
                if exceeds_limit or not has_domains:
                    break
    _rebalance_reservoirs(reservoirs.values(), capacity, slack_factor=1)
    return reservoirs


def _rebalance_reservoirs(reservoirs: Collection[Reservoir], capacity: int, slack_factor: int) -> None:
    """Above the threshold, shrink each reservoir to its proportional or equal part of `capacity`, whichever is more."""
    if sum(min(reservoir.total_characters, capacity) for reservoir in reservoirs) > _REBALANCE_THRESHOLD_CHARACTERS:
        total_characters = sum(reservoir.total_characters for reservoir in reservoirs)
        for reservoir in reservoirs:
            fraction = max(reservoir.total_characters / total_characters, 1 / len(reservoirs))
            reservoir.evict_chunks(slack_factor * capacity * fraction)


def _iter_keyed_chunks(
    corpus_name: str, corpus: Corpus, special_ids: SpecialIds
) -> Iterator[tuple[DomainKey, Document]]:
    """Yield each chunk of `corpus` with the key of its domain, in a single pass."""
    keys: dict[str, DomainKey] = {}
    for chunk in corpus.read_chunks(special_ids):
        if chunk.domain not in keys:
            if len(keys) >= _MAX_DOMAINS or len(chunk.domain) > _MAX_DOMAIN_VALUE_LENGTH:
                raise ValueError(
                    f"{chunk.location}: domain_column={corpus.domain_column!r} has the value {chunk.domain!r:.60}, "
                    f"which exceeds the limit of {_MAX_DOMAINS:,} domains or {_MAX_DOMAIN_VALUE_LENGTH} characters per "
                    "name. Choose a column with few distinct values."
                )
            keys[chunk.domain] = DomainKey(corpus_name, chunk.domain)
        yield keys[chunk.domain], chunk


def assign_domain_names(keys: Collection[DomainKey]) -> dict[DomainKey, str]:
    """Return a unique name for each of `keys` that is valid in logged keys.

    The result is ordered by corpus and then by name, so it does not depend on the order of the rows.
    """
    base_names = {key: _format_domain_name(key.corpus_name, key.column_value) for key in keys}
    name_counts = Counter(base_names.values())
    reserved_names = get_reserved_domain_names(name_counts)
    key_by_name: dict[str, DomainKey] = {}
    for key, name in base_names.items():
        if key.column_value and (name_counts[name] > 1 or name == key.corpus_name):  # such as C, C# and C++
            escaped_value = re.sub(_INVALID_NAME_CHARACTER, _escape_character, key.column_value)
            name = _format_domain_name(key.corpus_name, escaped_value)
        if name in reserved_names:
            name = f"{name}_domain"
        if key_by_name.setdefault(name, key) != key:
            raise ValueError(
                f"The domains {_format_domain_key(key_by_name[name])} and {_format_domain_key(key)} "
                f"would both be logged as {name!r}. Rename one."
            )
    corpus_indices = {name: index for index, name in enumerate(dict.fromkeys(key.corpus_name for key in keys))}
    sorted_names = sorted(key_by_name, key=lambda name: (corpus_indices[key_by_name[name].corpus_name], name))
    return {key_by_name[name]: name for name in sorted_names}


def sanitize_domain_names(names: Collection[str]) -> dict[str, str]:
    """Map the `names` of a trainer's validation sets to valid domain names."""
    domain_names = assign_domain_names([DomainKey("", name) for name in names])
    return {key.column_value: name for key, name in domain_names.items()}


def _format_domain_name(corpus_name: str, column_value: str) -> str:
    slug = "_".join(filter(None, re.split(r"[^\w.-]+", column_value))).lstrip(".-")
    return ".".join(filter(None, (corpus_name, slug)))


def _escape_character(match: re.Match[str]) -> str:
    """Return the Unicode name of the matched character, such as ' plus ' for '+'."""
    character = match.group()
    name = unicodedata.name(character, f"u{ord(character):04x}")
    return f" {name.lower().removesuffix(' sign')} "


def _format_domain_key(key: DomainKey) -> str:
    return " in ".join(repr(value) for value in (key.column_value, key.corpus_name) if value)
