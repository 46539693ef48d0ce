"""Scoring and validation of prompt-completion and tokenized rows."""

import pytest

from ppl_callbacks import Corpus, Evaluator, evaluate
from tests.support.reference import compute_reference_nats

CHAT = [{"role": "user", "content": "ba"}, {"role": "assistant", "content": "be"}]


def decode_scored_tokens(model, data, tokenizer):
    return [tokenizer.decode(scores.ids) for scores in Evaluator(data, tokenizer, window=32).token_scores(model)]


def test_completion_scores_match_reference_loop(model, tokenizer, texts):
    rows = [{"q": prompt, "a": " " + completion} for prompt, completion in zip(texts[:4], texts[4:], strict=False)]
    result = evaluate(model, Corpus(rows, prompt_column="q", completion_column="a"), tokenizer, window=16, stride=5)
    expected = [
        compute_reference_nats(model, [0, *tokenizer(row["q"] + row["a"]).input_ids], 16, 5)[
            len(tokenizer(row["q"]).input_ids) :
        ]
        for row in rows
    ]
    assert result.nats == pytest.approx(sum(map(sum, expected)), rel=1e-5)
    assert (result.tokens, result.bytes) == (sum(map(len, expected)), sum(len(row["a"]) for row in rows))


def test_token_spanning_prompt_boundary_is_scored(model, tokenizer):
    assert len(tokenizer(" b").input_ids) == 1
    rows = [{"prompt": "! ", "completion": "b"}, {"prompt": "🐕", "completion": "日"}]
    assert decode_scored_tokens(model, rows, tokenizer) == [" b", "日"]


def test_tokenized_row_scores_match_reference_loop(model, tokenizer):
    ids = [5, 6, 7, 8, 9]
    rows = [
        {"input_ids": ids, "labels": [-100, -100, 7, -100, 9]},
        {"input_ids": [0, 0, *ids, 0], "attention_mask": [0, 0, 1, 1, 1, 1, 1, 0]},
        {"input_ids": ids, "completion_mask": [0, 0, 0, 1, 1]},
        {"input_ids": ids + ids, "seq_lengths": [5, 5]},
    ]
    nats = compute_reference_nats(model, ids, 16, 8)
    actual = [scores.nats.tolist() for scores in Evaluator(rows, tokenizer, window=16).token_scores(model)]
    assert actual == [pytest.approx(part, rel=1e-5) for part in (nats[1::2], nats, nats[2:], nats, nats)]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"input_ids": [5, 6, 7], "labels": [6, 7, 8]}, "without a shift"),
        ({"input_ids": [5, 6, 7], "labels": [5, 6]}, "2 entries"),
        ({"input_ids": [5, -100]}, "negative"),
        ({"input_ids": [5, 6], "labels": [-100, -100]}, "Nothing to score"),
        ({"messages": CHAT}, "row 1: .*chat template"),
        ({"messages": [{"speaker": "gpt", "value": "ba"}]}, "'role'"),
        ({"prompt": "ba", "completion": CHAT}, "both be text"),
    ],
)
def test_invalid_rows_are_rejected(row, message, tokenizer):
    with pytest.raises(ValueError, match=message):
        Evaluator([row], tokenizer, window=16)
