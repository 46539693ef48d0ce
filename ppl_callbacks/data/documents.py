"""The held-out document type, with its chunking and fingerprinting."""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ppl_callbacks.data.chat_rows import Chat

SURROGATE_PATTERN = re.compile("[\ud800-\udfff]")
CHARACTERS_PER_TOKEN = 4  # only for size estimates before tokenization; never part of a result
DOCUMENT_CHUNK_CHARACTERS = 1 << 18


@dataclass(frozen=True, slots=True)
class SpecialIds:
    """The tokenizer's BOS, EOS and pad token ids. Each is None if the tokenizer does not define it."""

    bos: int | None = None
    eos: int | None = None
    pad: int | None = None


@dataclass(frozen=True, slots=True)
class TokenIds:
    """Token ids and the mask of those that are scored. If `scored` is None, all but the first are scored."""

    ids: NDArray[Any]
    scored: NDArray[np.bool_] | None = None


@dataclass(frozen=True, slots=True)
class Document:
    """A sequence to score, or one chunk of a long sequence, with its source location."""

    content: str | Chat | TokenIds
    source: str
    row: int = 0  # 1-based line or row number; 0 for an entire file
    prompt_length: int | None = None  # number of leading characters that are only context
    chunk_index: int = 0  # chunk index within a long document
    domain: str = ""  # unsanitized value of `domain_column`
    incorrect_choices: tuple[str | Chat, ...] = ()  # for a question: `content` with each incorrect choice substituted
    token_type: int | None = None  # maximum of `token_type_ids`, if they may be intended as a model input

    @property
    def location(self) -> str:
        """The source location, as shown in errors and reports."""
        return format_location(self.source, self.row)

    @property
    def size(self) -> int:
        """The approximate length in characters."""
        if isinstance(self.content, str):
            return len(self.content)
        if isinstance(self.content, TokenIds):
            return len(self.content.ids) * CHARACTERS_PER_TOKEN
        return self.content.size

    @property
    def scored_size(self) -> int:
        """The part of `size` that is scored."""
        if isinstance(self.content, Chat):
            return self.content.scored_size
        if isinstance(self.content, TokenIds) and self.content.scored is not None:
            return int(self.content.scored.sum()) * CHARACTERS_PER_TOKEN
        return self.size - (self.prompt_length or 0)


def format_location(source: str, row: int) -> str:
    """Return `valid.jsonl:7` for a row of a file, `row 7` for in-memory data, or `source` for an entire file."""
    if not source:
        return f"row {row}"
    return f"{source}:{row}" if row else source


def split_into_chunks(document: Document) -> Iterator[Document]:
    """Yield a long, fully scored `document` in chunks for sampling and streaming, and any other unchanged."""
    content = document.content
    is_long = document.size > DOCUMENT_CHUNK_CHARACTERS
    if not is_long or isinstance(content, Chat) or document.incorrect_choices or document.scored_size < document.size:
        yield document
    elif isinstance(content, str):
        for index, start in enumerate(range(0, len(content), DOCUMENT_CHUNK_CHARACTERS)):
            yield replace(document, content=content[start : start + DOCUMENT_CHUNK_CHARACTERS], chunk_index=index)
    else:
        chunk_tokens = DOCUMENT_CHUNK_CHARACTERS // CHARACTERS_PER_TOKEN
        for index, start in enumerate(range(0, len(content.ids), chunk_tokens)):
            yield replace(document, content=TokenIds(content.ids[start : start + chunk_tokens]), chunk_index=index)


def merge_chunks(chunks: Iterable[Document]) -> Iterator[Document]:
    """Invert `split_into_chunks`: concatenate each sequence of consecutive chunks of one document."""
    pending: list[Document] = []
    for chunk in chunks:
        if pending and not _is_next_chunk(pending[-1], chunk):
            yield _concatenate_chunks(pending)
            pending = []
        pending.append(chunk)
    if pending:
        yield _concatenate_chunks(pending)


def _is_next_chunk(previous: Document, chunk: Document) -> bool:
    return (
        previous.row == chunk.row and previous.source == chunk.source and chunk.chunk_index == previous.chunk_index + 1
    )


def _concatenate_chunks(chunks: list[Document]) -> Document:
    if len(chunks) == 1:
        return chunks[0]
    parts: list[Any] = [chunk.content for chunk in chunks]
    content = "".join(parts) if isinstance(parts[0], str) else TokenIds(np.concatenate([part.ids for part in parts]))
    return replace(chunks[0], content=content)


def compute_fingerprint(parts: Iterable[Any]) -> str:
    """Return a short hash of arrays, strings and JSON values, used to check that two results are comparable."""
    digest = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray | str):
            digest.update(b"%d:" % len(part))
            for start in range(0, len(part), DOCUMENT_CHUNK_CHARACTERS):
                chunk = part[start : start + DOCUMENT_CHUNK_CHARACTERS]
                digest.update(chunk.encode() if isinstance(chunk, str) else chunk.astype("<i4").tobytes())
        else:
            digest.update(json.dumps(part, sort_keys=True, default=str).encode() + b";")
    return digest.hexdigest()[:16]


def combine_fingerprints(by_domain: dict[str, str]) -> str:
    """Return a dataset's fingerprint from those of its domains. A single unnamed domain's is returned unchanged."""
    return by_domain.get("") or compute_fingerprint([by_domain])


def iter_fingerprint_inputs(documents: Iterable[Document]) -> Iterator[Any]:
    """Yield the values that identify the scored text, independently of file format and tokenizer."""
    for document in documents:
        content = document.content
        if isinstance(content, Chat):
            yield content.fingerprint_inputs
        elif isinstance(content, TokenIds):
            yield from (content.ids, "" if content.scored is None else content.scored)
        else:
            yield from (content, str(document.prompt_length or ""))
