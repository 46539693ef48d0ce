"""Small real tokenizers, models and texts, generated at test time."""

import io
import random
from functools import cache

import torch
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import GPT2Config, GPT2LMHeadModel, LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

VOCAB_SIZE = 384
EOS = "<|endoftext|>"
_SYLLABLES = [c + v for c in "bdfgklmnprst" for v in "aeiou"]
_WORDS = ["".join(random.Random(i).choices(_SYLLABLES, k=1 + i % 3)) for i in range(200)]
_RARE_STRINGS = ["🐕", "é", "日本語", "ﬁ", "\n", "\t", "  ", "ß", "\u00a0", "e\u0301", "👩‍👩‍👧", "12345", "."]


def generate_texts(count, seed=0, words=(5, 40), rare_rate=0.0):
    rng = random.Random(seed)
    return [
        " ".join(rng.choice(_RARE_STRINGS if rng.random() < rare_rate else _WORDS) for _ in range(rng.randint(*words)))
        for _ in range(count)
    ]


@cache
def get_tokenizer(adds_bos=False, nfkc=False, size=VOCAB_SIZE):
    """Byte-level BPE. `<|im_start|>` and `<|im_end|>` are flagged special but have no named role."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    if nfkc:
        backend.normalizer = normalizers.NFKC()
    special_tokens = [EOS, "<s>", "<|im_start|>", "<|im_end|>"]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=size, special_tokens=special_tokens, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(generate_texts(200), trainer)
    if adds_bos:
        backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    roles = {"bos_token": "<s>"} if adds_bos else {}
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=EOS, pad_token=EOS, **roles)


@cache
def get_sentencepiece_processor(byte_fallback=True):
    import sentencepiece  # here, so that `make gpu` runs without it

    model_buffer = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(generate_texts(200)),
        model_writer=model_buffer,
        model_type="bpe",
        vocab_size=VOCAB_SIZE if byte_fallback else 128,
        byte_fallback=byte_fallback,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    return sentencepiece.SentencePieceProcessor(model_proto=model_buffer.getvalue())


def create_markerless_tokenizer():
    """SentencePiece style, but the space marker is missing from the vocabulary and falls back to bytes."""
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"abc"]
    backend = Tokenizer(models.BPE({t: i for i, t in enumerate(tokens)}, [], unk_token="<unk>", byte_fallback=True))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.add_special_tokens(tokens[:3])
    return backend


@cache
def get_tiktoken_encoding():
    import tiktoken  # here, so that `make gpu` runs without it

    pieces = [bytes([byte]) for byte in range(256)] + [syllable.encode() for syllable in _SYLLABLES]
    ranks = {piece: rank for rank, piece in enumerate(pieces)}
    return tiktoken.Encoding("tiny", pat_str=r" ?\w+|\s|\S", mergeable_ranks=ranks, special_tokens={EOS: 330})


def create_gpt2(seed=0, dropout=0.0, **settings):
    torch.manual_seed(seed)
    sizes = {"vocab_size": VOCAB_SIZE, "n_positions": 64, "n_embd": 32, "n_layer": 2, "n_head": 2}
    dropouts = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], dropout)
    defaults = {"initializer_range": 0.2, "bos_token_id": 0, "eos_token_id": 0}
    return GPT2LMHeadModel(GPT2Config(**sizes | dropouts | defaults | settings))


def create_llama(seed=0, **settings):
    torch.manual_seed(seed)
    sizes = {"vocab_size": VOCAB_SIZE, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    defaults = {"num_attention_heads": 4, "max_position_embeddings": 64, "initializer_range": 0.2}
    return LlamaForCausalLM(LlamaConfig(**sizes | defaults | settings))


def create_training_rows(count=16, length=16, seed=5):
    ids = get_tokenizer()(" ".join(generate_texts(count * length // 8, seed))).input_ids
    return torch.tensor(ids[: count * length]).view(count, length)
