"""Time shared prefixes and multiple choice against our scoring without prefix sharing, and against lm-eval.

python -m benchmarks.prefixes piqa_valid.jsonl [--only chats piqa five-shot short-choices reproduce]
"""

import argparse
import json
import logging
import random
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks import peers, workloads
from benchmarks.interfaces import create_eval_workloads
from benchmarks.speed import print_speedups
from benchmarks.timing import time_workloads
from ppl_callbacks import Evaluator, evaluate
from ppl_callbacks.scoring.batching import PrefixIndex

OPTIONS = {"window": 1024, "bos": "none"}


def create_unshared_scorer(model: Any, rows: list[Any], tokenizer: Any) -> peers.Workload:
    """Return a workload that scores `rows` with prefix sharing disabled."""
    with mock.patch.object(PrefixIndex, "from_dataset", return_value=None):
        evaluator = Evaluator(rows, tokenizer, **OPTIONS)
    return lambda: evaluator(model).loss


def benchmark_chats(_: list[Any], repeats: int) -> None:
    """Time 40 chats that share a long system prompt."""
    name, corpus = "SmolLM2-135M", workloads.load_python_docs()
    model, tokenizer = workloads.load_model(name), workloads.load_tokenizer(name)
    tokenizer.chat_template = (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    system, words = workloads.create_long_document(corpus, tokenizer, 450), corpus.split()[2000:]
    turns = ((" ".join(words[i : i + 12]), " ".join(words[i + 12 : i + 32])) for i in range(0, 40 * 32, 32))
    roles = ("system", "user", "assistant")
    rows = [
        [{"role": role, "content": text} for role, text in zip(roles, (system, *turn), strict=True)] for turn in turns
    ]
    candidates = create_eval_workloads(model, rows, tokenizer, **OPTIONS)
    candidates["the plain path"] = create_unshared_scorer(model, rows, tokenizer)
    print_speedups(f"{len(rows)} chats with a 450-token system prompt, {name}", time_workloads(candidates, repeats))


def _create_lm_eval_scorer(
    model: Any, tokenizer: Any, rows: list[Any], batch_size: int, token_count: int
) -> peers.Workload:
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    harness_model = HFLM(model, tokenizer=tokenizer, max_length=1024, batch_size=batch_size)
    requests = [Instance("loglikelihood", {}, (row["prompt"], choice), 0) for row in rows for choice in row["choices"]]
    answer_mask = [index == row["answer"] for row in rows for index in range(len(row["choices"]))]

    def compute_loss() -> float:
        scores = harness_model.loglikelihood(requests, disable_tqdm=True)
        return -sum(value for (value, _), is_answer in zip(scores, answer_mask, strict=True) if is_answer) / token_count

    return compute_loss


def _benchmark_choices(title: str, rows: list[Any], batch_sizes: tuple[int, ...], repeats: int) -> None:
    model, tokenizer = workloads.load_model("pythia-70m"), workloads.load_tokenizer("pythia-70m")
    token_count = Evaluator(rows, tokenizer, **OPTIONS).heldout.domains[0].counts.tokens
    candidates = create_eval_workloads(model, rows, tokenizer, **OPTIONS)
    candidates |= {
        f"lm-eval at {size}": _create_lm_eval_scorer(model, tokenizer, rows, size, token_count) for size in batch_sizes
    }
    print_speedups(f"{title}, {len(rows)} questions, pythia-70m", time_workloads(candidates, repeats))


def benchmark_piqa(rows: list[Any], repeats: int) -> None:
    """Time 200 zero-shot PIQA questions."""
    _benchmark_choices("PIQA", rows[:200], (8, 32), repeats)


def benchmark_five_shot(rows: list[Any], repeats: int) -> None:
    """Time 100 PIQA questions that share five examples."""
    examples = "".join(f"{row['prompt']}{row['choices'][row['answer']]}\n\n" for row in rows[-5:])
    _benchmark_choices(
        "PIQA with five shots", [row | {"prompt": examples + row["prompt"]} for row in rows[:100]], (8, 32), repeats
    )


def benchmark_short_choices(_: list[Any], repeats: int) -> None:
    """Time prompts of 40 words from Python's documentation, each with four two-word choices."""
    words, rng, rows = workloads.load_python_docs().split(), random.Random(0), []
    for start in rng.sample(range(len(words) - 42), 60):
        choice_starts = [start + 40, *rng.sample(range(len(words) - 2), 3)]
        choices = [" " + " ".join(words[offset : offset + 2]) for offset in choice_starts]
        rows.append({"prompt": " ".join(words[start : start + 40]), "choices": choices, "answer": 0})
    _benchmark_choices("Four short choices", rows, (8, 32), repeats)


def reproduce_piqa(rows: list[Any], _: int) -> None:
    """Print gpt2's PIQA scores. In float32, lm-eval 0.4.13 gives 62.73%, 62.62% per byte, and 1.1173 bits per byte."""
    result = evaluate(workloads.load_model("gpt2"), rows, workloads.load_tokenizer("gpt2"), **OPTIONS)
    print(
        f"gpt2 on PIQA: {result.choice_accuracy:.2%}, {result.choice_accuracy_norm:.2%} per byte, {result.bpb:.4f} bpb"
    )


CASES = {
    "chats": benchmark_chats,
    "piqa": benchmark_piqa,
    "five-shot": benchmark_five_shot,
    "short-choices": benchmark_short_choices,
    "reproduce": reproduce_piqa,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("piqa", type=Path)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--repeats", type=int, default=1)
    options = parser.parse_args()
    logging.getLogger("ppl_callbacks").setLevel(logging.WARNING)
    rows = [json.loads(line) for line in options.piqa.read_text(encoding="utf-8").splitlines()]
    for name in options.only:
        CASES[name](rows, options.repeats)


if __name__ == "__main__":
    main()
