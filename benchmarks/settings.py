"""Measure how the tokenizer, stride, prefix token and precision affect the scores.

python -m benchmarks.settings wiki.test.raw
"""

import sys
import textwrap
from pathlib import Path
from typing import Any

import torch

from benchmarks import workloads
from ppl_callbacks import evaluate

SLICE_CHARACTERS = 8000


def main() -> None:
    prose = Path(sys.argv[1]).read_text(encoding="utf-8")[:SLICE_CHARACTERS]
    code = Path(textwrap.__file__).read_text(encoding="utf-8")[:SLICE_CHARACTERS]
    for name in ("gpt2", "pythia-70m", "SmolLM2-135M"):
        result = evaluate(
            workloads.load_model(name), {"prose": [prose], "code": [code]}, workloads.load_tokenizer(name), window=1024
        )
        for domain, domain_result in result.domains.items():
            scores = f"ppl {domain_result.ppl:.2f}, bpb {domain_result.bpb:.4f}"
            print(f"{name}, {domain}: {domain_result.tokens} tokens, {scores}", flush=True)

    model, tokenizer = workloads.load_model("pythia-70m"), workloads.load_tokenizer("pythia-70m")
    for options in ({}, {"stride": 256}, {"stride": 32}, {"window": 1024}, {"bos": "window"}, {"bos": "none"}):
        result = evaluate(model, [prose], tokenizer, **{"window": 256} | options)
        print(f"pythia-70m, window 256, {options}: ppl {result.ppl:.2f}, bpb {result.bpb:.4f}", flush=True)
    with torch.autocast("cpu", torch.bfloat16):
        result = evaluate(model, [prose], tokenizer, window=256)
    print(f"pythia-70m, window 256, bf16 autocast: ppl {result.ppl:.2f}, bpb {result.bpb:.4f}")
    measure_logit_rounding(model, tokenizer, prose)


@torch.no_grad()
def measure_logit_rounding(model: Any, tokenizer: Any, prose: str) -> None:
    """Print the change in loss caused only by rounding the logits to bf16."""
    ids = torch.tensor(tokenizer(prose).input_ids[:513])
    logits = model(ids[None, :-1]).logits[0]
    exact, rounded = (torch.nn.functional.cross_entropy(x.float(), ids[1:]) for x in (logits, logits.bfloat16()))
    print(f"pythia-70m, 512 tokens: {exact:.2f} nats per token, or {rounded:.2f} with the logits rounded to bf16")


if __name__ == "__main__":
    main()
