"""Size limits, and sampling with `max_tokens`."""

import itertools

import numpy as np
import pytest

from ppl_callbacks import Corpus, Evaluator
from ppl_callbacks.heldout import selection
from ppl_callbacks.tokenization.base import get_special_ids
from tests.support import tiny


def test_sample_is_deterministic_uniform_and_covers_every_domain(model, tokenizer):
    data = {"big": tiny.generate_texts(3000), "small": tiny.generate_texts(3, seed=2)}
    first, second = (Evaluator(data, tokenizer, window=16, max_tokens=1000) for _ in range(2))
    result = first(model)
    assert result.tokens == 1000 and result.domains["small"].tokens >= 50
    assert result.fingerprint == second.fingerprint
    blocks = result.domains["big"].blocks
    assert np.histogram(blocks.names.rows[blocks.documents], 4, (0, 3000))[0].min() > 5


def test_sample_ending_inside_document_counts_only_scored_bytes(model, tokenizer):
    text = " ".join(tiny.generate_texts(5))
    sampled = Evaluator([text], tokenizer, window=16, max_tokens=21)
    result, (scores,) = sampled(model), sampled.token_scores(model)
    assert (result.tokens, result.bytes) == (21, len(tokenizer.decode(scores.ids)))
    (full_scores,) = Evaluator([text], tokenizer, window=16).token_scores(model)
    assert scores.nats == pytest.approx(full_scores.nats[sampled.heldout.scored[1:]], rel=1e-5)


def test_max_tokens_above_set_size_keeps_fingerprint(tokenizer):
    data = [" ".join(tiny.generate_texts(6000)), "ba"]
    sampled, full = (Evaluator(data, tokenizer, window=16, max_tokens=max_tokens) for max_tokens in (10**7, None))
    assert sampled.fingerprint == full.fingerprint


def test_max_tokens_bounds_infinite_stream(model, tokenizer, texts):
    assert Evaluator(itertools.cycle(texts), tokenizer, window=16, max_tokens=300)(model).tokens == 300


def test_oversized_set_raises_unless_sampled(tokenizer, texts):
    with open("huge.bin", "wb") as sparse_file:
        sparse_file.truncate(2 * (selection.MAX_TOKENS + 10**6))
    for data in (Corpus("huge.bin", dtype="uint16"), itertools.repeat("ba " * 10_000)):
        with pytest.raises(ValueError, match="max_tokens="):
            Evaluator(data, tokenizer, window=16)
    sampled = Evaluator(Corpus("huge.bin", dtype="uint16"), tokenizer, window=16, max_tokens=500)
    assert sampled.heldout.scored.sum() == 500


def test_oversized_text_raises_before_fully_read(monkeypatch, tokenizer):
    monkeypatch.setattr(selection, "MAX_TOKENS", 2_000_000)
    rows = iter([" ".join(tiny.generate_texts(200))] * 3000)
    with pytest.raises(ValueError, match="exceeds the limit"):
        Evaluator(rows, tokenizer, window=16)
    assert len(list(rows)) > 2000


@pytest.mark.parametrize("data_kind", ["long", "short", "mixed", "prompted"])
def test_token_count_estimate_is_lower_bound(data_kind, monkeypatch, tokenizer):
    monkeypatch.setattr(selection, "_MEAN_SEGMENT_GAP", 1)
    long_texts = [" ".join(tiny.generate_texts(100, seed, rare_rate=0.1)) for seed in range(60)]
    data = {
        "long": long_texts,
        "short": tiny.generate_texts(3000, words=(1, 9)),
        "mixed": ["日本語" * 9000, *long_texts, *["a"] * 300],
        "prompted": [{"prompt": "🐕" * 500, "completion": text} for text in long_texts],
    }[data_kind]
    heldout = Evaluator(data, tokenizer, window=16, bos="none").heldout
    estimator = selection.TokenCountEstimator(heldout.tokenizer)
    for chunk in Corpus(data).read_chunks(get_special_ids(heldout.tokenizer)):
        estimator.add_chunk(chunk)
    assert 0.4 * heldout.source_tokens < estimator.lower_bound <= heldout.source_tokens == heldout.scored.sum()


def test_out_of_vocabulary_ids_and_url_list_raise():
    with pytest.raises(ValueError, match="tokenizer that produced these ids"):
        Evaluator(tiny.create_training_rows(), "bytes", window=16)
    with pytest.raises(ValueError, match=r"'memory://bucket/a\.jsonl' is a file"):
        Evaluator(["memory://bucket/a.jsonl"], "bytes", window=16)
