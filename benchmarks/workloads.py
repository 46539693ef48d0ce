"""The models and text that the benchmarks run on."""

import random
import sysconfig
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

PRETRAINED_MODELS = {
    "gpt2": "openai-community/gpt2",
    "distilgpt2": "distilbert/distilgpt2",
    "pythia-70m": "EleutherAI/pythia-70m",
    "SmolLM2-135M": "HuggingFaceTB/SmolLM2-135M",
}
# Random weights and a tokenizer trained at run time, for machines without network access.
RANDOM_MODEL_CONFIGS = {
    "gpt2-shape": transformers.GPT2Config,
    "llama-1b-shape": lambda: transformers.LlamaConfig(
        vocab_size=128_256,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=16,
        num_attention_heads=32,
        num_key_value_heads=8,
        max_position_embeddings=8192,
        tie_word_embeddings=True,
    ),
    "gemma-270m-shape": lambda: transformers.Gemma3TextConfig(
        vocab_size=262_144,
        hidden_size=640,
        intermediate_size=2048,
        num_hidden_layers=18,
        num_attention_heads=4,
        num_key_value_heads=1,
        sliding_window=512,
    ),
    "tiny-shape": lambda: transformers.GPT2Config(vocab_size=1024, n_embd=32, n_layer=1, n_head=2),
}
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def load_python_docs() -> str:
    """Return the Python language reference that ships with `pydoc`."""
    return "\n\n".join(topics.values())


def load_python_modules() -> list[str]:
    """Return the source of the standard library's top-level modules and packages, without their tests."""
    root = Path(sysconfig.get_path("stdlib"))
    paths = sorted([*root.glob("*.py"), *root.glob("*/*.py")])
    excluded_directories = {"test", "site-packages", "encodings", "pydoc_data"}
    return [
        path.read_text(encoding="utf-8")
        for path in paths
        if path.parent.name not in excluded_directories and path.stat().st_size
    ]


def train_tokenizer(texts: list[str], vocab_size: int) -> Any:
    """Return a byte-level BPE tokenizer trained on `texts`."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet, eos_token = pre_tokenizers.ByteLevel.alphabet(), "<|endoftext|>"
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size, special_tokens=[eos_token], initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(texts, trainer)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=eos_token)


@cache
def load_tokenizer(name: str) -> Any:
    """Return the tokenizer of a model in `PRETRAINED_MODELS` or `RANDOM_MODEL_CONFIGS`."""
    if name in RANDOM_MODEL_CONFIGS:
        return train_tokenizer([load_python_docs()], min(8192, RANDOM_MODEL_CONFIGS[name]().vocab_size))
    return transformers.AutoTokenizer.from_pretrained(PRETRAINED_MODELS[name])


def load_model(name: str, device: str = "cpu", dtype: torch.dtype = torch.float32) -> Any:
    """Return a model in `PRETRAINED_MODELS` or `RANDOM_MODEL_CONFIGS`, in evaluation mode."""
    torch.manual_seed(0)
    if name in RANDOM_MODEL_CONFIGS:
        with torch.device(device):
            return transformers.AutoModelForCausalLM.from_config(RANDOM_MODEL_CONFIGS[name](), dtype=dtype).eval()
    return transformers.AutoModelForCausalLM.from_pretrained(PRETRAINED_MODELS[name], dtype=dtype).to(device)


def create_long_document(text: str, tokenizer: Any, token_count: int) -> str:
    """Return a prefix of `text`, repeated if necessary, that has `token_count` tokens."""
    text = (text * (1 + 8 * token_count // len(text)))[: 8 * token_count]
    return text[: tokenizer(text, return_offsets_mapping=True).offset_mapping[token_count - 1][1]]


def extract_paragraphs(text: str, count: int) -> list[str]:
    """Return `count` lines other than WikiText's headings or, for wrapped text, blocks between blank lines."""
    parts = text.split("\n\n" if "\n\n" in text else "\n")
    paragraphs = [part for part in parts if part.strip() and not part.startswith(" = ") and len(part) < 3000]
    return (paragraphs * (1 + count // len(paragraphs)))[:count]


def create_completions(text: str, count: int) -> list[dict[str, str]]:
    """Return rows of 20 to 200 words, of which the first three quarters are the prompt."""
    words, rng, rows = text.split(), random.Random(0), []
    for start in rng.sample(range(len(words) - 200), count):
        length = rng.randint(20, 200)
        prompt, completion = words[start : start + length * 3 // 4], words[start + length * 3 // 4 : start + length]
        rows.append({"prompt": " ".join(prompt), "completion": " " + " ".join(completion)})
    return rows


def create_five_shot_questions(text: str, count: int) -> list[dict[str, Any]]:
    """Return questions with PIQA's mean lengths, 7 words and two choices of 19, after five shared examples."""
    words, rng = text.split(), random.Random(0)

    def sample_words(mean_length: int) -> str:
        start = rng.randrange(len(words) - 2 * mean_length)
        return " " + " ".join(words[start : start + rng.randint(1, 2 * mean_length - 1)])

    examples = "".join(f"Question:{sample_words(7)}\nAnswer:{sample_words(19)}\n\n" for _ in range(5))
    prompts = [f"{examples}Question:{sample_words(7)}\nAnswer:" for _ in range(count)]
    return [{"prompt": prompt, "choices": [sample_words(19), sample_words(19)], "answer": 0} for prompt in prompts]
