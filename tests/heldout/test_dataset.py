"""Windows, blocks and document boundaries of a held-out set."""

import numpy as np
import pytest

from ppl_callbacks import Evaluator, evaluate
from ppl_callbacks.data import documents
from tests.support.reference import compute_reference_nats


def test_window_bos_never_replaces_only_context_token(model, tokenizer, texts):
    result = evaluate(model, texts[:1], tokenizer, window=4, stride=4, bos="window")
    ids = [0, *tokenizer(texts[0]).input_ids]
    assert result.nats == pytest.approx(sum(compute_reference_nats(model, ids, 4, 3, 0)), rel=1e-5)


def test_blocks_start_at_each_kib_including_unknown_text():
    (domain,) = Evaluator(["a日" * 600], {"a": 0, "<unk>": 1}, window=16).heldout.domains
    assert domain.block_starts.tolist() == [0, 512, 1024]  # two tokens per four bytes


def test_long_row_keeps_mask_when_above_chunk_size(monkeypatch):
    monkeypatch.setattr(documents, "DOCUMENT_CHUNK_CHARACTERS", 40)
    ids = np.arange(3, 103)
    heldout = Evaluator([{"input_ids": ids, "loss_mask": ids >= 90}], None, window=16).heldout
    assert heldout.ids[heldout.scored].tolist() == list(range(90, 103))


def test_only_adjacent_chunks_are_merged(monkeypatch):
    monkeypatch.setattr(documents, "DOCUMENT_CHUNK_CHARACTERS", 40)
    heldout = Evaluator(np.arange(3000), None, window=16, max_tokens=100).heldout
    starts = heldout.domains[0].document_offsets[1:-1]
    assert len(starts) > 9 and starts.tolist() == (np.flatnonzero(np.diff(heldout.ids.astype(int)) != 1) + 1).tolist()


def test_max_tokens_below_answer_length_scores_whole_question():
    (domain,) = Evaluator(
        [{"prompt": "a", "chosen": "bcdef", "rejected": "g"}] * 3, "bytes", max_tokens=2, window=16
    ).heldout.domains
    assert (domain.counts.questions, domain.counts.tokens) == (1, 5)
