"""Byte, character and word counts, from text and from token ids."""

import math
import pickle

import numpy as np
import pytest
import tokenizers
import transformers

from ppl_callbacks import Evaluator, Monitor, evaluate
from ppl_callbacks.tokenization import byte_counts, encoder
from tests.support import tiny


def create_hub_loader(name):
    return lambda: transformers.AutoTokenizer.from_pretrained(name)


LOSSLESS_TOKENIZERS = {
    "byte-level": tiny.get_tokenizer,
    "bare": lambda: tiny.get_tokenizer(adds_bos=True).backend_tokenizer,
    "sentencepiece": tiny.get_sentencepiece_processor,
    "markerless": tiny.create_markerless_tokenizer,
    "tiktoken": tiny.get_tiktoken_encoding,
    "byt5": transformers.ByT5Tokenizer,
    "gpt2": create_hub_loader("distilbert/distilgpt2"),
}


def build_heldout(data, tokenizer, **options):
    return Evaluator(data, tokenizer, **{"window": 16} | options).heldout


def count_scored_units(data, tokenizer, **options):
    counts = build_heldout(data, tokenizer, **options).domains[0].counts
    return counts.bytes, counts.characters, counts.words


def count_source_units(texts):
    byte_count = sum(len(text.encode()) for text in texts)
    return byte_count, sum(map(len, texts)), sum(len(text.split()) for text in texts)


@pytest.mark.parametrize("name", LOSSLESS_TOKENIZERS)
def test_counts_from_text_and_from_ids_match_source(name):
    tokenizer, texts = (
        LOSSLESS_TOKENIZERS[name](),
        [*tiny.generate_texts(30, rare_rate=0.4), "a 🐕", "a b c", " a", "a ", "\n"],
    )
    heldout = build_heldout(texts, tokenizer)
    assert count_scored_units(texts, tokenizer) == count_source_units(texts)
    rows = np.split(heldout.ids, heldout.domains[0].document_offsets[1:-1])
    assert count_scored_units([{"input_ids": row} for row in rows], tokenizer)[:2] == count_source_units(texts)[:2]


def test_word_counts_from_ids_match_source(tokenizer, texts):
    assert count_scored_units([[0, *tokenizer(text).input_ids] for text in texts], tokenizer) == count_source_units(
        texts
    )


@pytest.mark.parametrize(
    ("create_tokenizer", "text", "num_bytes"),
    [
        (LOSSLESS_TOKENIZERS["gpt2"], "a 🐕", 6),
        (LOSSLESS_TOKENIZERS["gpt2"], "a 🐕 b", 8),
        (tiny.create_markerless_tokenizer, "a b c", 5),
        (lambda: tiny.get_tokenizer(nfkc=True), "ﬁ", 3),
        (lambda: create_hub_loader("google-bert/bert-base-uncased")().backend_tokenizer, "  Café,  olé ", 15),
        (create_hub_loader("google-t5/t5-small"), "ﬁne   day\n", 12),
    ],
)
def test_byte_count_matches_source_where_decoding_or_offsets_differ(create_tokenizer, text, num_bytes):
    assert count_scored_units([text], create_tokenizer())[0] == num_bytes


@pytest.mark.parametrize("name", ["byte-level", "sentencepiece", "tiktoken", "gpt2"])
def test_chunked_encoding_matches_single_call(name):
    chunk_size = encoder.CHUNK_CHARACTERS
    filler_text = " ".join(tiny.generate_texts(1500, rare_rate=0.1))
    text = (
        filler_text[: chunk_size - 2001]
        + "7" * 4000
        + filler_text[: chunk_size - 3000]
        + " " * 3001
        + filler_text
        + "ba" * chunk_size
    )
    heldout = build_heldout([text], LOSSLESS_TOKENIZERS[name]())
    assert heldout.ids[1:].tolist() == list(heldout.tokenizer.encode_texts([text])[0])
    assert count_scored_units([text], LOSSLESS_TOKENIZERS[name]()) == count_source_units([text])


def test_counts_from_ids_are_independent_of_chunk_boundaries(monkeypatch):
    monkeypatch.setattr(byte_counts, "_CHUNK_TOKENS", 5)
    tokenizer, text = tiny.create_markerless_tokenizer(), "a b c ab é abc a bb"
    assert count_scored_units([[1, *tokenizer.encode(text).ids]], tokenizer)[:2] == count_source_units([text])[:2]


def test_prompt_ending_inside_long_text_is_not_counted(tokenizer):
    text = " ".join(tiny.generate_texts(700))
    prompt_length = text.index(" ", encoder.CHUNK_CHARACTERS + 1000)
    assert len(text) > 2 * encoder.CHUNK_CHARACTERS
    assert count_scored_units(
        [{"prompt": text[:prompt_length], "completion": text[prompt_length:]}], tokenizer
    ) == count_source_units([text[prompt_length:]])


def test_literal_unk_is_not_counted_as_unknown():
    counts = build_heldout(["a<unk>b"], tiny.create_markerless_tokenizer()).domains[0].counts
    assert (counts.bytes, counts.unknown_bytes) == (2, 0)


def test_literal_special_tokens_are_not_counted_as_text(model, tokenizer):
    evaluator = Evaluator([f"ba{tiny.EOS}be<|im_end|>"], tokenizer, window=16)
    result, (scores,) = evaluator(model), evaluator.token_scores(model)
    assert (result.bytes, result.characters, result.words) == (4, 4, 2)
    assert result.nats - result.text_nats == pytest.approx(scores.nats[np.isin(scores.ids, [0, 3])].sum())
    assert result.nats > result.text_nats


def test_truncation_padding_and_dropout_are_ignored_and_preserved(texts):
    backend = pickle.loads(pickle.dumps(tiny.get_tokenizer().backend_tokenizer))
    expected_ids = build_heldout(texts, backend).ids
    backend.enable_truncation(4)
    backend.enable_padding(length=200)
    backend.model.dropout = 0.5
    assert np.array_equal(build_heldout(texts, backend).ids, expected_ids)
    assert backend.truncation["max_length"] == 4


def test_unknown_text_gives_nan_bpb_and_monitor_raises(model):
    processor, texts = tiny.get_sentencepiece_processor(byte_fallback=False), ["ba be 日本語"]
    with pytest.warns(UserWarning, match="unknown tokens cover 60.0%"):
        result = evaluate(model, texts, processor)
    assert math.isnan(result.bpb) and math.isfinite(result.ppl) and result.unknown_bytes == 9
    with pytest.raises(ValueError, match="unknown tokens"):
        Monitor(texts, processor, window=8, every_n_steps=1)
    assert Monitor(texts, processor, window=8, every_n_steps=1, watch="loss").step(model, 1)["eval/heldout_loss"] > 0


def test_dropped_characters_count_as_unknown(model):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0, "b": 1, " ": 2}, []))
    with pytest.warns(UserWarning, match="unknown tokens"):
        result = evaluate(model, ["ab 日a b"], backend)
    assert (result.bytes, result.unknown_bytes) == (5, 3) and math.isnan(result.bpb)


def test_bos_is_not_duplicated():
    tokenizer = tiny.get_tokenizer(adds_bos=True)
    assert build_heldout(["<s>ba be"], tokenizer).ids.tolist() == tokenizer("ba be").input_ids
