"""Compare our gpt2 (124M, float32) scores with published ones.

python -m benchmarks.reproduce wiki.test.raw lambada_test.jsonl [--only guide lm-eval lambada]
"""

import argparse
import json
import math
import re
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from ppl_callbacks import evaluate

MODEL = "openai-community/gpt2"


def print_comparison(title: str, published: float, actual: float, tolerance: float) -> None:
    """Print both values, and whether they differ by at most `tolerance`."""
    verdict = "ok" if abs(actual - published) <= tolerance else "MISSED"
    print(f"{title}: published {published}, ours {actual:.4f}, allowed {tolerance:.2f}: {verdict}", flush=True)


def reproduce_guide(model: Any, wikitext: str) -> None:
    """Reproduce the WikiText perplexity of the transformers guide."""
    rows = [line if line.strip() else "" for line in wikitext.splitlines(keepends=True)]
    result = evaluate(model, ["\n\n".join(rows)], MODEL, window=1024, stride=1024)
    print_comparison("WikiText perplexity, rows joined as in the transformers guide", 29.94, result.ppl, 0.005 * 29.94)
    print(f"  {result}")


def reproduce_lm_eval(model: Any, wikitext: str) -> None:
    """Reproduce lm-eval, which scores each page detokenized but divides by the original's regex word count."""
    from lm_eval.tasks.wikitext.preprocess_wikitext import wikitext_detokenizer

    lines = wikitext.split("\n")
    heading_indices = [i for i, line in enumerate(lines) if re.fullmatch(r" = [^=].* = ", line)]
    pages = [
        "\n".join(lines[start:stop]) for start, stop in zip(heading_indices, [*heading_indices[1:], None], strict=True)
    ]
    result = evaluate(model, [wikitext_detokenizer({"page": page}) for page in pages], MODEL, window=1024, stride=1024)
    word_count = sum(len(re.split(r"\s+", page)) for page in pages)
    print_comparison(
        f"WikiText word perplexity, lm-eval's {len(pages)} pages", 37.37, math.exp(result.nats / word_count), 0.02
    )
    print(f"  {result.nats:.2f} nats over {word_count} words")


def reproduce_lambada(model: Any, jsonl: str) -> None:
    """Reproduce LAMBADA's word perplexity and accuracy."""
    passages = [json.loads(line)["text"] for line in jsonl.split("\n") if line]
    pairs = [
        {"prompt": passage[: passage.rindex(" ")], "completion": passage[passage.rindex(" ") :]} for passage in passages
    ]
    result = evaluate(model, pairs, MODEL, window=1024, bos="none")
    # Each completion counts as one word, though a few contain a line break.
    print_comparison("LAMBADA word perplexity", 40.06, math.exp(result.nats / result.completions), 0.05)
    print_comparison("LAMBADA accuracy (%)", 32.56, 100 * result.completion_accuracy, 0.1)
    print(f"  {result.words} words in {result.completions} completions; word_ppl {result.word_ppl:.4f}")


CASES = {"guide": reproduce_guide, "lm-eval": reproduce_lm_eval, "lambada": reproduce_lambada}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("wikitext", type=Path)
    parser.add_argument("lambada", type=Path)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    options = parser.parse_args()
    # The same activation as gpt2's own, in one kernel.
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32", activation_function="gelu_pytorch_tanh")
    model.to("cuda" if torch.cuda.is_available() else "cpu")
    for name in options.only:
        CASES[name](model, (options.lambada if name == "lambada" else options.wikitext).read_text(encoding="utf-8"))


if __name__ == "__main__":
    main()
