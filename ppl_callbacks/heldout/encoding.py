"""Tokenize the documents of each domain, and select the tokens that are scored under `max_tokens`."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace

import numpy as np
from numpy.typing import NDArray

from ppl_callbacks.data.chat_rows import Chat
from ppl_callbacks.data.corpus import Corpus
from ppl_callbacks.data.documents import Document, TokenIds, compute_fingerprint, iter_fingerprint_inputs, merge_chunks
from ppl_callbacks.heldout import selection
from ppl_callbacks.heldout.dataset import (
    Counts,
    DatasetSection,
    DocumentNames,
    Indices,
    Windows,
    compute_prefix_sums,
    create_unscorable_choice_error,
    plan_windows,
)
from ppl_callbacks.tokenization.base import Tokenizer, compute_special_mask, get_special_ids
from ppl_callbacks.tokenization.byte_counts import TokenArrays
from ppl_callbacks.tokenization.encoder import Encoder

_MAX_OUT_OF_VOCABULARY_IDS = 16


@dataclass(frozen=True)
class EncodedDomain:
    """The tokens of one domain, before the domains are concatenated."""

    name: str
    tokens: TokenArrays
    document_offsets: Indices
    document_names: DocumentNames
    has_prompt: NDArray[np.bool_]
    mask_descriptions: set[str]
    token_types: set[int]
    questions: dict[int, Document]  # keyed by document index
    text_fingerprint: str
    source_ratio: float  # the size of the source divided by the size of the tokenized text
    source_counts: Counts | None = None  # set by `sample_domains` if the domain is sampled

    def compute_counts(self, is_text: NDArray[np.bool_]) -> Counts:
        """Return the size of the scored text. `is_text` is True for scored tokens that are not special."""
        tokens = self.tokens
        return Counts(
            tokens=int(np.count_nonzero(tokens.scored)),
            bytes=int(tokens.num_bytes.sum(where=is_text)),
            characters=int(tokens.num_characters.sum(where=is_text)),
            words=int(tokens.num_words.sum(where=is_text)),
            unknown_bytes=int(tokens.num_unknown_bytes.sum(where=tokens.scored)),
            questions=len(self.questions),
        )


def encode_domains(
    corpora: Mapping[str, Corpus], encoder: Encoder, prefix_id: int | None, max_tokens: int | None
) -> Iterator[EncodedDomain]:
    """Yield each domain in full or, under `max_tokens`, a reservoir of its documents for `sample_domains`."""
    buffers = (
        selection.read_all_chunks(corpora, encoder.tokenizer)
        if max_tokens is None
        else selection.sample_chunks(corpora, get_special_ids(encoder.tokenizer), max_tokens)
    )
    nonempty_corpora = {key.corpus_name for key in buffers}
    for name, corpus in corpora.items():
        if name not in nonempty_corpora:
            raise _create_empty_domain_error(name or repr(corpus))
    scored_count = 0
    for key, name in selection.assign_domain_names(buffers).items():
        domain = _encode_domain(name, buffers[key], encoder, prefix_id, enforce_limit=max_tokens is None)
        if domain is None:
            raise _create_empty_domain_error(name or repr(corpora[key.corpus_name]))
        scored_count += int(np.count_nonzero(domain.tokens.scored))
        if max_tokens is None and scored_count > selection.MAX_TOKENS:
            raise selection.create_size_limit_error()
        yield domain


def encode_wrong_choices(
    domains: list[EncodedDomain], start_offset: int, encoder: Encoder, prefix_id: int | None
) -> dict[int, DatasetSection]:
    """Return the wrong choices of each domain that has any, keyed by domain index and placed from `start_offset`."""
    sections, offset = {}, start_offset
    for index, domain in enumerate(domains):
        questions = domain.questions.values()
        documents = [
            replace(question, content=choice) for question in questions for choice in question.incorrect_choices
        ]
        if not documents:
            continue
        tokenized = _tokenize_documents(documents, encoder, prefix_id, enforce_limit=True)
        if tokenized is None:
            raise create_unscorable_choice_error(documents[0])
        sections[index] = DatasetSection(*tokenized, offset)
        offset += len(sections[index].tokens.ids)
        if offset - start_offset > selection.MAX_TOKENS:
            raise selection.create_size_limit_error()
    return sections


def _encode_domain(
    name: str,
    buffer: selection.ChunkBuffer | selection.Reservoir,
    encoder: Encoder,
    prefix_id: int | None,
    *,
    enforce_limit: bool,
) -> EncodedDomain | None:
    """Drain and tokenize `buffer`. Return None if it has no scored tokens."""
    documents = list(merge_chunks(buffer.drain_chunks()))
    tokenized = _tokenize_documents(documents, encoder, prefix_id, enforce_limit=enforce_limit)
    if tokenized is None:
        return None
    tokens, document_offsets = tokenized
    questions = {index: document for index, document in enumerate(documents) if document.incorrect_choices}
    scored_questions = _filter_scored_questions(questions, tokens.scored, document_offsets)
    for index, question in questions.items():
        if index not in scored_questions or (prefix_id is None and question.prompt_length == 0):
            raise create_unscorable_choice_error(question)
    if not tokens.scored.any():
        return None
    mask_descriptions = [_describe_mask(document) for document in documents]
    return EncodedDomain(
        name=name,
        tokens=tokens,
        document_offsets=document_offsets,
        document_names=DocumentNames.from_documents(documents),
        has_prompt=np.array([description is not None for description in mask_descriptions]),
        mask_descriptions=set(filter(None, mask_descriptions)),
        token_types={document.token_type for document in documents if document.token_type is not None},
        questions=questions,
        text_fingerprint=compute_fingerprint(iter_fingerprint_inputs(documents)),
        source_ratio=buffer.source_ratio,
    )


def _tokenize_documents(
    documents: list[Document], encoder: Encoder, prefix_id: int | None, *, enforce_limit: bool
) -> tuple[TokenArrays, Indices] | None:
    """Return the tokens, with `prefix_id` before each text, and the document offsets; or None if there are no tokens.

    With `enforce_limit`, raise as soon as the token count exceeds `selection.MAX_TOKENS`.
    """
    lengths = np.zeros(len(documents), np.int64)
    token_chunks, token_count = [], 0
    for batch in encoder.encode_documents(documents):
        lengths[batch.document_indices] += batch.lengths
        token_chunks.append(batch.tokens)
        token_count += len(batch.tokens.ids)
        if enforce_limit and token_count > selection.MAX_TOKENS:
            raise selection.create_size_limit_error()
    if not token_chunks:
        return None
    tokens = TokenArrays.concat_chunks(token_chunks)
    token_chunks.clear()
    _validate_token_ids(tokens, encoder.tokenizer)

    if prefix_id is not None:
        starts = np.cumsum(lengths) - lengths
        # Chats and rows of ids already contain the special tokens that the model expects.
        needs_prefix = np.array([isinstance(document.content, str) for document in documents]) & (lengths > 0)
        needs_prefix[needs_prefix] = tokens.ids[starts[needs_prefix]] != prefix_id  # never duplicate the prefix
        tokens = tokens.insert_token(prefix_id, starts[needs_prefix])
        lengths += needs_prefix
    document_offsets = compute_prefix_sums(lengths)
    tokens.scored[document_offsets[:-1][lengths > 0]] = False
    return tokens, document_offsets


def _validate_token_ids(tokens: TokenArrays, tokenizer: Tokenizer | None) -> None:
    """Raise if so many ids are out of vocabulary that they must come from another tokenizer.

    A model may add a few ids of its own, which count as special tokens.
    """
    if tokenizer is None:
        return
    extra_ids = np.unique(tokens.ids[tokens.ids >= tokenizer.vocab_size])
    if len(extra_ids) > _MAX_OUT_OF_VOCABULARY_IDS:
        raise ValueError(
            f"Cannot count bytes: the data has {len(extra_ids):,} distinct token ids, up to {extra_ids[-1]}, outside "
            f"the tokenizer's vocabulary of {tokenizer.vocab_size:,}. Pass the tokenizer that produced these ids."
        )


def _describe_mask(document: Document) -> str | None:
    """Return a description of the tokens in `document` that are context only, or None if there are none."""
    content = document.content
    if isinstance(content, Chat):
        return "all but the assistant's turns"
    if isinstance(content, TokenIds):
        return None if content.scored is None else "what labels or masks leave out"
    return None if document.prompt_length is None else "prompts"


def _filter_scored_questions(
    questions: Mapping[int, Document], scored: NDArray[np.bool_], document_offsets: Indices
) -> dict[int, Document]:
    """Return the `questions` that have a scored token."""
    return {
        index: question
        for index, question in questions.items()
        if scored[document_offsets[index] : document_offsets[index + 1]].any()
    }


def _create_empty_domain_error(name: str) -> ValueError:
    return ValueError(
        f"Nothing to score in {name}: it contains no text, or only prompts, masked labels, "
        "conversations without an assistant turn, or single tokens with no prefix."
    )


def sample_domains(
    domains: list[EncodedDomain], max_tokens: int, window: int, stride: int, tokenizer: Tokenizer | None
) -> Iterator[EncodedDomain]:
    """Yield each domain reduced to its quota of `max_tokens`, with `source_counts` set. Mutates `tokens.scored`."""
    scored_counts = [int(np.count_nonzero(domain.tokens.scored)) for domain in domains]
    source_sizes = [count * domain.source_ratio for count, domain in zip(scored_counts, domains, strict=True)]
    quotas = _allocate_quotas(max_tokens, source_sizes, scored_counts)
    for domain, quota, scored_count in zip(domains, quotas, scored_counts, strict=True):
        scored, document_offsets = domain.tokens.scored, domain.document_offsets
        if quota < scored_count or domain.source_ratio > 1:
            domain = replace(domain, source_counts=_estimate_source_counts(domain, tokenizer))
        if quota < scored_count:
            windows = plan_windows(document_offsets, window, stride)
            if domain.questions:
                _sample_targets_with_questions(windows, scored, quota, document_offsets, list(domain.questions))
            else:
                _sample_targets(windows, scored, quota)
            domain = replace(
                domain,
                questions=_filter_scored_questions(domain.questions, scored, document_offsets),
                text_fingerprint=compute_fingerprint([domain.text_fingerprint, scored]),
            )
        yield domain


def _estimate_source_counts(domain: EncodedDomain, tokenizer: Tokenizer | None) -> Counts:
    """Return the counts of the full domain, extrapolated from its reservoir."""
    counts = domain.compute_counts(domain.tokens.scored & ~compute_special_mask(domain.tokens.ids, tokenizer))
    return Counts(**{unit: round(count * domain.source_ratio) for unit, count in asdict(counts).items()})


def _allocate_quotas(max_tokens: int, source_sizes: Sequence[float], limits: Sequence[int]) -> list[int]:
    """Return each domain's token quota, up to its limit: a minimum for each, and the rest in proportion to size."""
    domain_count = len(source_sizes)
    if max_tokens < domain_count:
        raise ValueError(f"max_tokens={max_tokens} must be at least the number of domains, {domain_count}.")
    quotas = [min(limit, max(1, max_tokens // (10 * domain_count))) for limit in limits]
    while (remaining := min(max_tokens, sum(limits)) - sum(quotas)) > 0:
        unfilled_indices = [index for index, limit in enumerate(limits) if quotas[index] < limit]
        total_size, round_budget = sum(source_sizes[index] for index in unfilled_indices), remaining
        for index in unfilled_indices:
            proportional_count = max(1, int(round_budget * source_sizes[index] / total_size))
            increment = min(limits[index] - quotas[index], remaining, proportional_count)
            quotas[index] += increment
            remaining -= increment
    return quotas


def _sample_targets(windows: Windows, scored: NDArray[np.bool_], quota: int) -> None:
    """Clear `scored` for all but `quota` targets, keeping whole windows in a seeded random order."""
    prefix_sums = compute_prefix_sums(scored)
    shuffled = windows[np.argsort(np.random.RandomState(0).random_sample(len(windows)))]
    cumulative_counts = np.cumsum(prefix_sums[shuffled.end] - prefix_sums[shuffled.first_target])
    last_index = int(np.searchsorted(cumulative_counts, quota))
    dropped = shuffled[last_index + 1 :]
    for first_target, end in zip(dropped.first_target.tolist(), dropped.end.tolist(), strict=True):
        scored[first_target:end] = False
    targets = shuffled[last_index : last_index + 1].get_target_positions()
    targets = targets[scored[targets]]
    excess_count = cumulative_counts[last_index] - quota
    scored[targets[len(targets) - excess_count :]] = False


def _sample_targets_with_questions(
    windows: Windows, scored: NDArray[np.bool_], quota: int, document_offsets: Indices, question_indices: list[int]
) -> None:
    """Like `_sample_targets`, but sample each question as one unit, so that none is partially scored."""
    document_indices = np.searchsorted(document_offsets, windows.start, side="right") - 1
    is_question = np.isin(document_indices, question_indices)
    ends = np.where(is_question, document_offsets[document_indices + 1], windows.end)
    sampling_units = replace(windows, end=ends)[~(is_question & windows.is_continuation)]
    original_scored = scored.copy()
    _sample_targets(sampling_units, scored, quota)
    for index in question_indices:
        span = slice(document_offsets[index], document_offsets[index + 1])
        if 0 < (sampled_count := np.count_nonzero(scored[span])) < np.count_nonzero(original_scored[span]):
            # Drop a truncated question, unless it is the domain's entire sample.
            scored[span] = original_scored[span] if sampled_count == quota else False
