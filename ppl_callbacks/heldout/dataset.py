"""The tokenized held-out set: flat arrays with one entry per token, window, block or multiple-choice question."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ppl_callbacks.data.documents import Document, format_location
from ppl_callbacks.tokenization.base import Tokenizer
from ppl_callbacks.tokenization.byte_counts import TokenArrays

type Indices = NDArray[np.integer[Any]]

_BLOCK_BYTES = 1024


def concat_ranges(counts: Indices) -> Indices:
    """Return the concatenation of `range(count)` for each of `counts`."""
    offsets: Indices = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
    return offsets


def compute_prefix_sums(values: NDArray[Any]) -> Indices:
    """Return an int32 array whose entry `i` is the sum of `values[:i]`."""
    prefix_sums = np.zeros(len(values) + 1, np.int32)
    prefix_sums[1:] = values
    return np.cumsum(prefix_sums, out=prefix_sums)


@dataclass(frozen=True)
class Windows:
    """Window `i` has input positions `start[i]:end[i] - 1` and target positions `first_target[i]:end[i]`."""

    start: Indices
    first_target: Indices
    end: Indices
    is_continuation: NDArray[np.bool_]  # False for the first window of each document

    def __len__(self) -> int:
        return len(self.start)

    def __getitem__(self, index: Any) -> "Windows":
        return Windows(*(getattr(self, field.name)[index] for field in fields(self)))

    @property
    def lengths(self) -> Indices:
        """The number of input tokens in each window."""
        return self.end - 1 - self.start

    @property
    def target_counts(self) -> Indices:
        """The number of targets in each window, including those that a mask leaves unscored."""
        return self.end - self.first_target

    def get_target_positions(self) -> Indices:
        """Return the position of every target, in window order."""
        return np.repeat(self.first_target, self.target_counts) + concat_ranges(self.target_counts)

    def sum_per_window(self, token_values: NDArray[Any]) -> NDArray[np.float64]:
        """Return each window's sum of `token_values`, which must be zero where unscored. Invalid on a subset."""
        return np.add.reduceat(token_values, self.first_target, dtype=np.float64)

    def trim_unscored(self, scored: NDArray[np.bool_]) -> "Windows":
        """Return the windows that have a scored target, without their leading and trailing unscored targets."""
        prefix_sums = compute_prefix_sums(scored)
        nonempty = self[prefix_sums[self.end] > prefix_sums[self.first_target]]
        first_target = np.searchsorted(prefix_sums, prefix_sums[nonempty.first_target], side="right") - 1
        end = np.searchsorted(prefix_sums, prefix_sums[nonempty.end])
        return Windows(nonempty.start, first_target.astype(np.int32), end.astype(np.int32), nonempty.is_continuation)


def plan_windows(document_offsets: Indices, window: int, stride: int) -> Windows:
    """Return sliding windows that predict each target once. Document `i` spans `document_offsets[i : i + 2]`."""
    target_counts = np.maximum(np.diff(document_offsets).astype(np.int64) - 1, 0)
    continuation_counts = -(-np.maximum(target_counts - window, 0) // stride)  # ceiling division
    window_counts = (target_counts > 0) + continuation_counts
    ordinal, document_start = concat_ranges(window_counts), np.repeat(document_offsets[:-1], window_counts)
    last_target = np.minimum(window + ordinal * stride, np.repeat(target_counts, window_counts))
    first_target = np.where(ordinal > 0, window + (ordinal - 1) * stride, 0) + 1
    start = np.maximum(last_target - window, 0)
    start, first_target, end = (
        (document_start + offset).astype(np.int32) for offset in (start, first_target, last_target + 1)
    )
    return Windows(start, first_target, end, ordinal > 0)


def plan_blocks(tokens: TokenArrays, document_offsets: Indices) -> tuple[Indices, Indices, Indices]:
    """Return the first token, the document index and the ordinal in that document of each block with a scored token.

    Documents are split at multiples of 1 KiB of source text, so that every tokenizer gives the same blocks.
    """
    byte_offsets = compute_prefix_sums(tokens.num_bytes)
    if tokens.num_unknown_bytes.any():
        byte_offsets += compute_prefix_sums(tokens.num_unknown_bytes)
    document_bytes = np.diff(byte_offsets[document_offsets])
    block_counts = np.maximum(1, -(-document_bytes // _BLOCK_BYTES))
    document_indices = np.repeat(np.arange(len(block_counts)), block_counts)
    ordinals = concat_ranges(block_counts)
    document_starts = document_offsets[document_indices]
    start_bytes = (byte_offsets[document_starts] + ordinals * _BLOCK_BYTES).astype(byte_offsets.dtype)
    starts = np.where(ordinals > 0, np.searchsorted(byte_offsets, start_bytes), document_starts)
    del byte_offsets  # frees four bytes per token before the next prefix sum allocates as many
    is_scored = np.diff(compute_prefix_sums(tokens.scored)[np.append(starts, document_offsets[-1])]) > 0
    return (
        starts[is_scored].astype(np.int32),
        document_indices[is_scored].astype(np.int32),
        ordinals[is_scored].astype(np.int32),
    )


@dataclass(frozen=True, eq=False)
class DocumentNames:
    """A sequence of names such as `valid.jsonl:7`, stored in eight bytes per document."""

    sources: list[str]
    source_indices: Indices
    rows: Indices

    @classmethod
    def from_documents(cls, documents: Sequence[Document]) -> "DocumentNames":
        """Return the names of `documents`, in order."""
        index_by_source: dict[str, int] = {}
        source_indices = [index_by_source.setdefault(document.source, len(index_by_source)) for document in documents]
        rows = [document.row for document in documents]
        return cls(list(index_by_source), np.array(source_indices, np.int32), np.array(rows, np.int32))

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> str:
        return format_location(self.sources[self.source_indices[index]], int(self.rows[index]))


def format_document_name(domain: str, name: str) -> str:
    """Return `name`, prefixed with `domain` unless that is empty."""
    return f"{domain}: {name}" if domain else name


class DatasetSection(NamedTuple):
    """Consecutive tokenized documents, and their position in the held-out set."""

    tokens: TokenArrays
    document_offsets: Indices  # into `tokens`
    dataset_offset: int  # of the first token


@dataclass(frozen=True, eq=False)
class Questions:
    """The multiple-choice questions of one domain. Each question's choices are adjacent, with the correct one first."""

    positions: Indices  # of every choice's tokens, in the held-out set
    choice_starts: Indices  # into `positions`
    choice_bytes: Indices
    correct_indices: Indices  # the index of each question's first choice
    has_duplicate: NDArray[np.bool_]  # a wrong choice has the correct one's tokens: a tie, regardless of rounding

    @classmethod
    def from_sections(
        cls,
        documents: Mapping[int, Document],
        correct_section: DatasetSection,
        wrong_section: DatasetSection,
        is_special: NDArray[np.bool_],
    ) -> "Questions":
        """Select the tokens by which each question's choices are compared.

        `documents` maps indices in `correct_section` to questions. `wrong_section` holds their wrong choices in order.
        """
        choice_positions: list[Indices] = []
        choice_bytes, correct_indices, has_duplicate = [], [], []
        wrong_indices = itertools.count()
        for index, document in documents.items():
            locations = [
                (correct_section, index),
                *((wrong_section, next(wrong_indices)) for _ in document.incorrect_choices),
            ]
            choices = [
                (section, int(section.document_offsets[i]), int(section.document_offsets[i + 1]))
                for section, i in locations
            ]
            masks = [section.tokens.scored[start:stop] for section, start, stop in choices]
            if not all(mask.any() for mask in masks):
                raise create_unscorable_choice_error(document)
            correct_indices.append(len(choice_positions))
            # One choice's first token may include the end of the prompt. The others must then score that text too.
            first_scored = min(int(mask.argmax()) for mask in masks)
            for (section, start, stop), mask in zip(choices, masks, strict=True):
                indices = (
                    np.arange(start + first_scored, stop) if document.prompt_length else start + np.flatnonzero(mask)
                )
                choice_positions.append(section.dataset_offset + indices)
                text_indices = indices[~is_special[section.dataset_offset + indices]]
                known_bytes = int(section.tokens.num_bytes[text_indices].sum())
                choice_bytes.append(known_bytes + int(section.tokens.num_unknown_bytes[indices].sum()))
            correct_ids, *wrong_ids = (section.tokens.ids[start:stop] for section, start, stop in choices)
            has_duplicate.append(any(np.array_equal(correct_ids, ids) for ids in wrong_ids))
        return cls(
            np.concatenate(choice_positions),
            compute_prefix_sums(np.array([len(positions) for positions in choice_positions]))[:-1],
            np.maximum(choice_bytes, 1),
            np.array(correct_indices),
            np.array(has_duplicate),
        )

    def count_correct(self, nats: NDArray[Any]) -> tuple[int, int]:
        """Return the number of questions whose correct choice has strictly the fewest `nats`: in total and per byte."""
        losses = np.add.reduceat(nats[self.positions], self.choice_starts, dtype=np.float64)
        return self._count_correct_by_loss(losses), self._count_correct_by_loss(losses / self.choice_bytes)

    def _count_correct_by_loss(self, losses: NDArray[Any]) -> int:
        wrong_losses = losses.copy()
        wrong_losses[self.correct_indices] = np.inf
        is_lowest = losses[self.correct_indices] < np.minimum.reduceat(wrong_losses, self.correct_indices)
        return int(np.count_nonzero(is_lowest & ~self.has_duplicate))


def create_unscorable_choice_error(question: Document) -> ValueError:
    """Return the error for a `question` with a choice that cannot be scored from its first token."""
    return ValueError(
        f"{question.location}: cannot compare the choices: one has no tokens, or nothing before its first token. "
        "Add a prompt to the row, and use choices that the tokenizer can encode."
    )


@dataclass(frozen=True)
class Counts:
    """The size of the scored text, in each unit."""

    tokens: int
    bytes: int
    characters: int
    words: int
    unknown_bytes: int
    questions: int = 0


@dataclass(frozen=True)
class ScoringSettings:
    """The settings that split a set into windows. `vocabulary` is the tokenizer's vocabulary size."""

    window: int
    stride: int
    bos: str
    max_tokens: int | None
    vocabulary: int | None


@dataclass(frozen=True)
class Domain:
    """A named subset of the held-out set. A set without named domains has a single domain named ''."""

    name: str
    positions: slice
    windows: slice
    document_offsets: Indices  # document offsets, relative to the start of the domain, as is `block_starts`
    names: DocumentNames
    has_prompt: NDArray[np.bool_]  # whether each document has tokens that are context only
    # A block is the part of a document between two consecutive multiples of `_BLOCK_BYTES`.
    block_starts: Indices
    block_documents: Indices
    block_ordinals: Indices
    block_bytes: Indices
    questions: Questions | None
    counts: Counts
    source: Counts | None  # the estimated counts of the full domain, if this is a sample of it
    fingerprint: str
    text_fingerprint: str


@dataclass(frozen=True)
class HeldOutDataset:
    """The concatenated tokens of every domain, followed by those of the wrong choices, which belong to no document."""

    ids: NDArray[Any]
    scored: NDArray[np.bool_]
    computed: NDArray[np.bool_]  # scored, or needed to compare choices
    is_text: NDArray[np.bool_]  # scored, and not a special token
    num_bytes: NDArray[Any]  # zero unless `is_text`
    context_levels: NDArray[np.uint8]  # k where a target has more than 2**(k-1) and at most 2**k tokens of context
    windows: Windows
    window_prefix_id: int | None  # replaces the first input id of every window after a document's first
    domains: list[Domain]
    settings: ScoringSettings
    tokenizer: Tokenizer | None
    mask_descriptions: tuple[str, ...]  # a description of each kind of token that is context only
    token_type: int | None  # the maximum of the data's `token_type_ids`, which are not passed to the model for scoring

    @property
    def num_documents(self) -> int:
        """The number of documents with a scored token. Under `max_tokens`, each excerpt of a long one counts."""
        return sum(len(np.unique(domain.block_documents)) for domain in self.domains)

    @property
    def has_questions(self) -> bool:
        """Whether any domain has multiple-choice questions, which require a full pass."""
        return any(domain.questions for domain in self.domains)

    @property
    def source_tokens(self) -> int:
        """The number of scorable tokens in the full source. Under `max_tokens` it is an estimate."""
        return sum((domain.source or domain.counts).tokens for domain in self.domains)

    @property
    def num_input_tokens(self) -> int:
        """The number of tokens in the documents, including context. For a sample, only those in its windows."""
        if not any(domain.source for domain in self.domains):
            return int(self.domains[-1].positions.stop)
        windows = self.windows[: self.domains[-1].windows.stop]
        starts = np.maximum(windows.start, np.concatenate([[0], windows.end[:-1]]))  # counts each overlap once
        return int((windows.end - starts).sum())

    def get_document_span(self, domain: Domain, index: int) -> slice:
        """Return the slice of the per-token arrays that holds document `index` of `domain`."""
        start, stop = domain.document_offsets[index : index + 2] + domain.positions.start
        return slice(int(start), int(stop))
