"""Byte and character tokenizers."""

import math
import pickle

import numpy as np
import pytest
import torch

from ppl_callbacks import BitsPerByte, BitsPerCharacter, Evaluator, evaluate
from ppl_callbacks.tokenization.encoder import CHUNK_CHARACTERS
from tests.support import tiny
from tests.support.reference import compute_full_row_nats

TEXTS = ["日本 ba", "🐕 be", *tiny.generate_texts(6, words=(2, 5), rare_rate=0.3)]
VOCABULARY = {character: index for index, character in enumerate(sorted(set("".join(TEXTS))))}


def compute_counts(data, tokenizer):
    return Evaluator(data, tokenizer, window=16).heldout.domains[0].counts


@pytest.mark.parametrize("tokenizer", ["bytes", VOCABULARY], ids=["bytes", "dict"])
def test_bpb_and_bpc_match_model_loss_for_text_ids_and_metrics(model, tokenizer):
    is_byte_level = tokenizer == "bytes"
    rows = [list(text.encode()) if is_byte_level else [VOCABULARY[character] for character in text] for text in TEXTS]
    num_bytes = sum(len(text.encode()[1:] if is_byte_level else text[1:].encode()) for text in TEXTS)
    bits = compute_full_row_nats(model, rows) / math.log(2)
    expected = pytest.approx([bits / num_bytes, bits / sum(len(text) - 1 for text in TEXTS)], rel=1e-5)
    for data in (TEXTS, rows):
        result = pickle.loads(pickle.dumps(Evaluator(data, tokenizer, window=64)))(model)
        assert [result.bpb, result.bpc] == expected
    metrics = [metric_class(tokenizer, shift=True) for metric_class in (BitsPerByte, BitsPerCharacter)]
    for metric in metrics:
        for row in rows:
            metric.update(model(torch.tensor([row])).logits, torch.tensor([row]))
    assert [metric.compute().item() for metric in metrics] == expected


def test_byte_tokenizer_scores_invalid_utf8(model):
    result = evaluate(model, [np.arange(256, dtype=np.uint8)], "bytes", window=16)
    assert result.bytes == 255
    assert result.bpb == pytest.approx(result.loss / math.log(2))


def test_long_documents_have_exact_ids_and_counts():
    text = "aé 日" * CHUNK_CHARACTERS
    assert Evaluator([text], "bytes", window=16).heldout.ids.tolist() == list(text.encode())
    counts = compute_counts([text + "日" * 3 * CHUNK_CHARACTERS], {"a": 0, "é": 1, " ": 2})
    assert (counts.bytes, counts.unknown_bytes) == (4 * CHUNK_CHARACTERS - 1, 12 * CHUNK_CHARACTERS)


@pytest.mark.parametrize(
    "texts", [["a日本b"], ["ab日本"], ["日本ab"], ["ab", "日本"], ["日本", "ab"], ["日a本", "ab"], ["日", "ab", "本"]]
)
def test_missing_character_counts_as_unknown_at_any_position(model, texts):
    with pytest.warns(UserWarning, match="unknown tokens"):
        result = evaluate(model, texts, {"a": 0, "b": 1})
    assert (result.bytes, result.unknown_bytes) == (1, 6) and math.isnan(result.bpb)


def test_text_without_known_characters_raises():
    with pytest.raises(ValueError, match="characters that are not in the tokenizer's vocabulary"):
        compute_counts(["日本"], {"a": 0})


def test_special_tokens_and_unused_ids_count_no_bytes():
    vocabulary = {"<pad>": 0, "<bos>": 1, "<unk>": 2, "a": 4, "b": 5}
    heldout = Evaluator(["a日b"], vocabulary, window=8).heldout
    counts = heldout.domains[0].counts
    assert (heldout.ids.tolist(), heldout.tokenizer.pad_id) == ([1, 4, 2, 5], 0)
    assert (counts.bytes, counts.unknown_bytes) == (2, 3)
    assert BitsPerByte(vocabulary)(torch.zeros(1, 3, 8), torch.tensor([[4, 3, 7]])).item() == pytest.approx(3)


@pytest.mark.parametrize("vocabulary", [{0: "a"}, {"the": 0}, {"a": -1}, {"a": 0, "A": 0}, {}, {"stoi": {"a": 0}}])
def test_invalid_vocabulary_raises(vocabulary):
    with pytest.raises(ValueError, match="must map each character to a unique id"):
        BitsPerByte(vocabulary)
