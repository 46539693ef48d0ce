"""Example data: documentation and code that ship with Python, so that no data set is downloaded."""

import argparse
import inspect
import random
import textwrap
from pydoc_data.topics import topics
from typing import Any

import torch


def load_passages(count: int) -> tuple[list[str], dict[str, list[str]]]:
    """Return the training texts, and `count` other texts for each held-out domain."""
    sources = {"prose": "\n\n".join(topics.values()), "code": inspect.getsource(argparse) + inspect.getsource(textwrap)}
    train, heldout = [], {}
    for name, source in sources.items():
        # Deduplicate: the documentation has repeated passages, which would leak held-out text into training.
        passages = sorted({textwrap.dedent(passage) for passage in source.split("\n\n") if 200 < len(passage) < 420})
        random.Random(0).shuffle(passages)
        heldout[name] = passages[:count]
        train += passages[count : 2 * count]
    return train, heldout


def pack_texts(texts: list[str], tokenizer: Any, length: int) -> torch.Tensor:
    """Return rows of `length` ids, with the end-of-text token before each text."""
    ids = [i for row in tokenizer(texts).input_ids for i in (tokenizer.eos_token_id, *row)]
    return torch.tensor(ids[: len(ids) // length * length]).view(-1, length)


def parse_arguments(steps: int = 30) -> argparse.Namespace:
    """Parse `--model` and `--steps`, whose default is `steps`."""
    parser = argparse.ArgumentParser()
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=steps)
    return parser.parse_args()
