"""Tokenizers passed as files, as library objects, or inside a framework's wrapper class."""

import copy
import io
import pickle
from pathlib import Path
from types import SimpleNamespace

import pytest
import sentencepiece
import tiktoken
import tokenizers
import torch
import transformers

from ppl_callbacks import Evaluator, evaluate
from ppl_callbacks.tokenization.backends import adapt_tokenizer
from tests.support import tiny

TEXTS = tiny.generate_texts(4, rare_rate=0.2)


def compute_fingerprint_and_counts(tokenizer):
    domain = pickle.loads(pickle.dumps(Evaluator(TEXTS, tokenizer, window=16))).heldout.domains[0]
    return domain.fingerprint, domain.counts


@pytest.mark.parametrize("path_type", [str, Path])
def test_tokenizer_file_scores_match_loaded_object(model, path_type):
    backend, processor = tiny.get_tokenizer(adds_bos=True).backend_tokenizer, tiny.get_sentencepiece_processor()
    backend.save("tokenizer.json")
    Path("spiece.model").write_bytes(processor.serialized_model_proto())
    for name, loaded in (("tokenizer.json", backend), ("spiece.model", processor)):
        assert compute_fingerprint_and_counts(path_type(name)) == compute_fingerprint_and_counts(loaded)
        assert evaluate(model, TEXTS, path_type(name)).bpb == evaluate(model, TEXTS, loaded).bpb


@pytest.mark.parametrize("name", ["tokenizer.json", "out/tokenizer.model", "./out", "a/b/c", Path("out")])
def test_missing_file_error_names_path(name):
    with pytest.raises(FileNotFoundError, match=str(Path(name).absolute())):
        adapt_tokenizer(name)


@pytest.mark.parametrize("name", ["vocab.json", "tokenizer.model"])
def test_invalid_file_error_names_path(name):
    Path(name).write_text('{"a": 0}')
    with pytest.raises(ValueError, match=f"{name} is not a valid"):
        adapt_tokenizer(name)


def test_framework_style_wrappers_match_inner_tokenizer():
    encoding, processor = tiny.get_tiktoken_encoding(), tiny.get_sentencepiece_processor()
    hf_tokenizer = tiny.get_tokenizer(adds_bos=True)
    backend = hf_tokenizer.backend_tokenizer
    nanochat = SimpleNamespace(enc=encoding, get_bos_token_id=lambda: 330, encode=encoding.encode_ordinary)
    litgpt = SimpleNamespace(
        processor=backend, bos_id=1, eos_id=0, encode=lambda text: torch.tensor(backend.encode(text).ids)
    )
    torchtune = SimpleNamespace(
        _spm_model=SimpleNamespace(spm_model=processor), pad_id=0, encode=lambda text: [1, *processor.encode(text), 2]
    )
    torchtitan = SimpleNamespace(tokenizer=backend, bos_id=1, eos_id=None, encode=hf_tokenizer.encode)
    for wrapper, reference in (
        (nanochat, encoding),
        (litgpt, hf_tokenizer),
        (torchtune, processor),
        (torchtitan, hf_tokenizer),
    ):
        assert compute_fingerprint_and_counts(adapt_tokenizer(wrapper)) == compute_fingerprint_and_counts(reference)


def test_library_wrappers_are_unwrapped():
    byte_level = tokenizers.ByteLevelBPETokenizer()
    byte_level.train_from_iterator(TEXTS, vocab_size=300, show_progress=False)
    backend = tokenizers.Tokenizer.from_str(byte_level.to_str())
    assert compute_fingerprint_and_counts(byte_level) == compute_fingerprint_and_counts(backend)
    processor = transformers.WhisperProcessor.__new__(transformers.WhisperProcessor)
    processor.tokenizer = tiny.get_tokenizer()
    assert adapt_tokenizer(processor).hf_tokenizer is tiny.get_tokenizer()


def test_wrapper_special_ids_override_unless_pad_id_is_text():
    backend = tiny.get_tokenizer().backend_tokenizer
    adapter = adapt_tokenizer(SimpleNamespace(inner=backend, bos_id=2, eos_token_id=3, pad_id=1, encode=backend.encode))
    assert (adapter.bos_id, adapter.eos_id, adapter.pad_id, adapter.adds_bos) == (2, 3, 1, False)
    assert adapt_tokenizer(SimpleNamespace(inner=backend, pad_id=50, encode=backend.encode)).pad_id is None


def test_wrapper_eos_id_beyond_vocabulary_counts_no_bytes():
    processor = tiny.get_sentencepiece_processor()
    wrapper = SimpleNamespace(inner=processor, eos_id=400, encode=lambda text: [*processor.encode(text), 400])
    assert Evaluator([[1, *wrapper.encode("ba be")]], wrapper, window=8).heldout.domains[0].counts.bytes == 5


def test_unverifiable_wrapper_error_names_alternative():
    inner = tiny.get_sentencepiece_processor()
    for encode in (lambda text: [i + 1 for i in inner.encode(text)], lambda text, bos: [], None):
        with pytest.raises(TypeError, match=r"pass tokenizer\.sp directly"):
            adapt_tokenizer(SimpleNamespace(sp=inner, encode=encode))
    with pytest.raises(TypeError, match="dict of character to id; got SimpleNamespace"):
        adapt_tokenizer(SimpleNamespace(id_to_piece=str, convert_ids_to_tokens=list))


def test_pad_id_is_detected_for_each_backend():
    model_buffer = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXTS), model_writer=model_buffer, model_type="char", pad_id=3, minloglevel=2
    )
    assert adapt_tokenizer(sentencepiece.SentencePieceProcessor(model_proto=model_buffer.getvalue())).pad_id == 3
    ranks = {bytes([byte]): byte for byte in range(256)}
    encoding = tiktoken.Encoding("t", pat_str=".", mergeable_ranks=ranks, special_tokens={"<pad>": 256})
    assert adapt_tokenizer(encoding).pad_id == 256
    backend = copy.deepcopy(tiny.get_tokenizer().backend_tokenizer)
    assert adapt_tokenizer(backend).pad_id is None
    backend.enable_padding(pad_id=3, pad_token="<|im_end|>")
    assert adapt_tokenizer(backend).pad_id == 3


def test_adapter_encoding_is_unchanged_after_pickling():
    splitting_tokenizer = copy.deepcopy(tiny.get_tokenizer())
    splitting_tokenizer.split_special_tokens = True
    other_tokenizers = [
        tiny.get_tokenizer(),
        tiny.get_sentencepiece_processor(),
        tiny.get_tiktoken_encoding(),
        transformers.ByT5Tokenizer(),
    ]
    for adapter in map(adapt_tokenizer, [splitting_tokenizer, *other_tokenizers, "bytes", {"b": 0}]):
        texts = [f"ba{tiny.EOS} é"]
        assert pickle.loads(pickle.dumps(adapter)).encode_with_offsets(texts) == adapter.encode_with_offsets(texts)
