"""Build a `HeldOutDataset` from the user's data."""

from dataclasses import asdict
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ppl_callbacks.config import Bos
from ppl_callbacks.data.corpus import create_domain_corpora
from ppl_callbacks.data.documents import compute_fingerprint
from ppl_callbacks.heldout import selection
from ppl_callbacks.heldout.dataset import (
    DatasetSection,
    Domain,
    HeldOutDataset,
    Questions,
    ScoringSettings,
    Windows,
    plan_blocks,
    plan_windows,
)
from ppl_callbacks.heldout.encoding import EncodedDomain, encode_domains, encode_wrong_choices, sample_domains
from ppl_callbacks.tokenization.backends import adapt_tokenizer
from ppl_callbacks.tokenization.base import Tokenizer, compute_special_mask
from ppl_callbacks.tokenization.encoder import Encoder


def build_heldout_dataset(
    data: Any, tokenizer: Any, window: int, stride: int, bos: Bos, max_tokens: int | None
) -> HeldOutDataset:
    """Read, tokenize and sample `data`, and plan the windows that score it."""
    if max_tokens is not None and max_tokens > selection.MAX_TOKENS:
        raise selection.create_size_limit_error()
    corpora = create_domain_corpora(data)
    adapter = None if tokenizer is None else adapt_tokenizer(tokenizer)
    bos, prefix_id = _resolve_prefix(bos, adapter)
    if bos == "window" and window < 2:
        raise ValueError(f"window must be at least 2 with bos='window', which uses one position; got {window}.")
    effective_stride = min(stride, window - 1) if bos == "window" else stride

    encoder = Encoder(adapter)
    encoded_domains = list(encode_domains(corpora, encoder, prefix_id, max_tokens))
    if max_tokens is not None:
        encoded_domains = list(sample_domains(encoded_domains, max_tokens, window, effective_stride, adapter))

    # The domains are concatenated, followed by the wrong choices of all domains.
    domain_offsets = np.cumsum([0, *(len(encoded.tokens.ids) for encoded in encoded_domains)]).tolist()
    domain_sections = [
        DatasetSection(encoded.tokens, encoded.document_offsets, offset)
        for encoded, offset in zip(encoded_domains, domain_offsets, strict=False)
    ]
    wrong_sections = encode_wrong_choices(encoded_domains, domain_offsets[-1], encoder, prefix_id)
    sections = [*domain_sections, *wrong_sections.values()]
    ids = np.concatenate([section.tokens.ids for section in sections])
    scored = np.concatenate([section.tokens.scored for section in sections])
    scored[domain_offsets[-1] :] = False

    is_special = compute_special_mask(ids, adapter)
    computed = scored.copy() if wrong_sections else scored
    questions = {}
    for index, wrong_section in wrong_sections.items():
        questions[index] = Questions.from_sections(
            encoded_domains[index].questions, domain_sections[index], wrong_section, is_special
        )
        computed[questions[index].positions] = True
    is_text = scored & ~is_special
    del is_special

    document_offsets = np.concatenate(
        [*(section.document_offsets[:-1] + section.dataset_offset for section in sections), [len(ids)]]
    )
    windows = plan_windows(document_offsets, window, effective_stride).trim_unscored(computed)
    vocab_size = None if adapter is None else adapter.vocab_size
    fingerprint_settings = [window, effective_stride, bos, prefix_id, vocab_size]
    domains = []
    for index, encoded in enumerate(encoded_domains):
        positions = slice(domain_offsets[index], domain_offsets[index + 1])
        # The fingerprint covers everything that affects the domain's scores. Optional inputs come last.
        tokens, domain_is_text = encoded.tokens, is_text[positions]
        fingerprint_inputs = [encoded.text_fingerprint, fingerprint_settings, tokens.ids, tokens.scored, domain_is_text]
        if encoded.source_counts and len(encoded_domains) > 1:  # a sampled domain's weight affects every pooled score
            fingerprint_inputs.append(asdict(encoded.source_counts))
        if index in questions:
            fingerprint_inputs += [wrong_sections[index].tokens.ids, questions[index].correct_indices]
        fingerprint = compute_fingerprint(fingerprint_inputs)
        domains.append(_build_domain(encoded, positions, domain_is_text, windows, questions.get(index), fingerprint))
    return HeldOutDataset(
        ids=ids,
        scored=scored,
        computed=computed,
        is_text=is_text,
        num_bytes=np.concatenate([section.tokens.num_bytes for section in sections]) * is_text,
        context_levels=_compute_context_levels(windows, len(ids), window),
        windows=windows,
        window_prefix_id=prefix_id if bos == "window" else None,
        domains=domains,
        settings=ScoringSettings(window, stride, bos, max_tokens, vocab_size),
        tokenizer=adapter,
        mask_descriptions=tuple(
            sorted({description for encoded in encoded_domains for description in encoded.mask_descriptions})
        ),
        token_type=max((token_type for encoded in encoded_domains for token_type in encoded.token_types), default=None),
    )


def _resolve_prefix(bos: Bos, tokenizer: Tokenizer | None) -> tuple[Bos, int | None]:
    """Return the effective `bos` mode for `tokenizer`, and the id to prepend to each text."""
    if tokenizer is None or (tokenizer.bos_id is None and tokenizer.eos_id is None) or bos == "none":
        if bos not in ("auto", "none"):
            raise ValueError(f"bos={bos!r} requires a tokenizer with a BOS or EOS token. Use bos='none'.")
        return "none", None
    if bos == "auto":
        bos = "window" if tokenizer.adds_bos else "document"
    return bos, tokenizer.eos_id if tokenizer.bos_id is None else tokenizer.bos_id


def _compute_context_levels(windows: Windows, num_tokens: int, window: int) -> NDArray[np.uint8]:
    """Return `ceil(log2(context length))` at each target position, and zero elsewhere."""
    level_by_length = np.ceil(np.log2(np.arange(min(window, num_tokens) + 1).clip(1))).astype(np.uint8)
    levels = np.zeros(num_tokens, np.uint8)
    for window_indices in np.array_split(np.arange(len(windows)), 16):  # bounds the size of the temporary arrays
        chunk = windows[window_indices]
        targets = chunk.get_target_positions()
        levels[targets] = level_by_length[targets - np.repeat(chunk.start, chunk.target_counts)]
    return levels


def _build_domain(
    encoded: EncodedDomain,
    positions: slice,
    is_text: NDArray[np.bool_],
    windows: Windows,
    questions: Questions | None,
    fingerprint: str,
) -> Domain:
    block_starts, block_documents, block_ordinals = plan_blocks(encoded.tokens, encoded.document_offsets)
    return Domain(
        name=encoded.name,
        positions=positions,
        windows=slice(*np.searchsorted(windows.first_target, [positions.start, positions.stop]).tolist()),
        document_offsets=encoded.document_offsets,
        names=encoded.document_names,
        has_prompt=encoded.has_prompt,
        block_starts=block_starts,
        block_documents=block_documents,
        block_ordinals=block_ordinals,
        block_bytes=np.add.reduceat(encoded.tokens.num_bytes * is_text, block_starts, dtype=np.int32),
        questions=questions,
        counts=encoded.compute_counts(is_text),
        source=encoded.source_counts,
        fingerprint=fingerprint,
        text_fingerprint=encoded.text_fingerprint,
    )
