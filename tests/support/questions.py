"""Multiple-choice rows for the tiny models."""

import random

import torch.distributed as dist

from ppl_callbacks import evaluate
from tests.support import tiny


def generate_questions(count, seed=0):
    rng, rows = random.Random(seed), []
    for prompt in tiny.generate_texts(count, seed, words=(3, 8)):
        choices = [f" {text}" for text in tiny.generate_texts(rng.randint(2, 4), rng.random(), words=(1, 3))]
        rows.append({"prompt": prompt, "choices": choices, "answer": rng.randrange(len(choices))})
    return rows


def score_questions(rows):
    return evaluate(tiny.create_gpt2(), rows, tiny.get_tokenizer(), process_group=dist.group.WORLD)
