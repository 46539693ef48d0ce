"""One stage of `benchmarks.gpu`: compile, wait for standard input to close, then time. No time includes tokenizing."""

import copy
import json
import sys
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import torch
import transformers

from benchmarks import peers, workloads
from benchmarks.gpu import Measurement
from benchmarks.timing import measure_peak_mib, time_workloads
from ppl_callbacks import Evaluator
from ppl_callbacks.loss import cross_entropy
from ppl_callbacks.loss.online_softmax import LogitTransform

LOSS_TOLERANCE = 1e-3  # the peers round their logits to bf16, and the guide's windows start one token apart from ours
COMPILED_LOOP_TARGETS = {"gpt2-shape": 1.1, "llama-1b-shape": 1.0, "gemma-270m-shape": 1.2}
MEMORY_TARGETS = {"gemma-270m-shape": 0.2}


@dataclass(frozen=True)
class BenchmarkSize:
    """The workload sizes for one value of `--size`."""

    window: int
    window_count: int
    row_count: int  # of documents, chats and questions
    repeats: int
    peer_batch_sizes: tuple[int, ...]
    head_shapes: tuple[tuple[int, int, int], ...]  # tokens, hidden size, vocabulary
    compile: bool  # without it the peer is traced, but no C++ is built


SIZES = {
    "full": BenchmarkSize(
        1024, 128, 1500, 4, (16, 32), ((16_384, 768, 50_304), (16_384, 2048, 128_256), (8192, 4096, 131_072)), True
    ),
    "small": BenchmarkSize(64, 32, 8, 1, (16,), ((64, 32, 1024),), False),
}


class ModelCases:
    """The workloads of one model. Construction compiles everything that they need."""

    def __init__(self, name: str, size: BenchmarkSize, device: str) -> None:
        self.name, self.size, self.device = name, size, device
        self.model, tokenizer = workloads.load_model(name, device, torch.bfloat16), workloads.load_tokenizer(name)
        text, token_count, window = workloads.load_python_docs(), size.window * size.window_count, size.window
        document = workloads.create_long_document(text, tokenizer, 2 * token_count)
        self.ids = tokenizer(document, return_tensors="pt").input_ids[:, : token_count + 1]
        create_evaluator = partial(Evaluator, window=window, stride=window, compile=size.compile)
        create_from_text = partial(create_evaluator, tokenizer=tokenizer, window=1024, stride=1024)
        self.evaluators = {
            "stream": create_evaluator(self.ids),
            "eager": create_evaluator(self.ids, compile=False),
            "half stride": create_evaluator(self.ids, stride=window // 2),
            "packed rows": create_evaluator(self.ids[0, :token_count].view(-1, window)),
            "short documents": create_from_text(workloads.extract_paragraphs(text, size.row_count)),
            "chats with masked prompts": create_from_text(workloads.create_completions(text, size.row_count)),
            "questions": create_from_text(workloads.create_five_shot_questions(text, size.row_count)),
        }
        for evaluator in self.evaluators.values():
            evaluator(self.model)
        backend, causal_model = "inductor" if size.compile else "eager", copy.deepcopy(self.model)
        peers.skip_causal_mask(causal_model)
        self.compiled_loops = {
            batch_size: peers.create_compiled_validation_loop(causal_model, self.ids[0], window, batch_size, backend)
            for batch_size in size.peer_batch_sizes
        }
        for loop in self.compiled_loops.values():
            loop()

    def compute_loss(self, workload: str) -> float:
        """Return our loss on `workload`."""
        return self.evaluators[workload](self.model).loss

    def measure_speedup(self, workload: str, variants: dict[Any, peers.Workload], tolerance: float) -> float:
        """Return our speed on `workload` over that of a peer's fastest variant."""
        candidates = {"ours": partial(self.compute_loss, workload)} | variants
        seconds = time_workloads(candidates, self.size.repeats, dict.fromkeys(variants, tolerance))
        print(self.name, workload, {name: f"{1000 * value:.1f} ms" for name, value in seconds.items()}, file=sys.stderr)
        return min(seconds[name] for name in variants) / seconds["ours"]

    def measure_model(self) -> Iterator[Measurement]:
        """Yield this model's rows of the table."""
        name, model, size, create_measurement = self.name, self.model, self.size, partial(Measurement, self.name)
        speedup = self.measure_speedup("stream", self.compiled_loops, LOSS_TOLERANCE)
        yield create_measurement(
            "Speed over a compiled loop, `stride == window`", speedup, COMPILED_LOOP_TARGETS.get(name)
        )
        smallest_loop = self.compiled_loops[min(self.compiled_loops)]
        own_peak_mib = measure_peak_mib(partial(self.compute_loss, "stream"), self.device)
        memory_ratio = own_peak_mib / measure_peak_mib(smallest_loop, self.device)
        yield create_measurement("Peak memory over that loop's", memory_ratio, at_most=MEMORY_TARGETS.get(name))
        speedup = self.measure_speedup("stream", {"eager": partial(self.compute_loss, "eager")}, LOSS_TOLERANCE)
        yield create_measurement("Speed over `compile=False`", speedup)
        yield create_measurement("Compile time", self.evaluators["stream"].compiler.seconds, unit=" s")
        guide_loop = partial(peers.compute_guide_loss, model, self.ids, size.window, size.window // 2)
        speedup = self.measure_speedup("half stride", {"guide": guide_loop}, LOSS_TOLERANCE)
        yield create_measurement("Speed over the guide's loop, half stride", speedup, at_least=2)
        for workload, target in (("packed rows", None), ("short documents", 3), ("chats with masked prompts", 3)):
            trainer = peers.create_trainer_scorer(model, self.evaluators[workload], 8)
            speedup = self.measure_speedup(workload, {"Trainer": trainer}, 0.05)  # its loss is a mean of batch means
            yield create_measurement(f"Speed over `Trainer.evaluate` at batch 8, {workload}", speedup, target)
        heldout = self.evaluators["questions"].heldout
        variants = {batch_size: peers.create_padded_scorer(model, heldout, batch_size) for batch_size in (32, 64)}
        speedup = self.measure_speedup("questions", variants, LOSS_TOLERANCE)
        yield create_measurement("Speed over sorted, padded batches, five-shot questions", speedup, at_least=10)
        if size.compile and not all(
            evaluator.compiler.enabled for key, evaluator in self.evaluators.items() if key != "eager"
        ):
            raise SystemExit(f"Compilation failed for {name}, so some rows were measured in eager mode.")


def measure_head(size: BenchmarkSize, device: str) -> Iterator[Measurement]:
    """Yield the head's time over a bare matmul's, and its error against float64."""
    for token_count, hidden_size, vocab_size in size.head_shapes:
        hidden = torch.randn(token_count, hidden_size, device=device).bfloat16()
        weight = (torch.randn(vocab_size, hidden_size, device=device) * 2 / hidden_size**0.5).bfloat16()
        targets, logits = (
            torch.randint(vocab_size, (token_count,), device=device),
            hidden.new_empty(token_count, vocab_size),
        )
        compute_nll = partial(cross_entropy.compute_linear_nll, hidden, weight, None, targets, LogitTransform())
        candidates = {"ours": compute_nll, "matmul": partial(torch.mm, hidden, weight.T, out=logits)}
        seconds = time_workloads(
            {name: partial(_repeat_call, workload) for name, workload in candidates.items()}, 2 * size.repeats
        )
        subject = f"Head, {hidden_size:,} x {vocab_size:,}"
        yield Measurement(subject, "Time over a bare matmul's", seconds["ours"] / seconds["matmul"], at_most=1.15)
        expected = torch.nn.functional.cross_entropy(
            hidden[:512].double() @ weight.double().T, targets[:512], reduction="none"
        )
        error = float(((compute_nll()[0][:512] - expected) / expected).abs().max())
        yield Measurement(subject, "Largest relative error of a token's loss", error, at_most=1e-5, unit="")


def _repeat_call(workload: peers.Workload) -> None:
    """Queue several calls, as consecutive batches are, so that launch latency is not timed."""
    for _ in range(8):
        workload()


def main(name: str, size_name: str, records_path: str) -> None:
    device, size = "cuda" if torch.cuda.is_available() else "cpu", SIZES[size_name]
    if device == "cpu" and size_name != "small":
        raise SystemExit("This Python's torch sees no GPU. To check the command on a CPU: make gpu SIZE=small")
    measurements = measure_head(size, device) if name == "head" else ModelCases(name, size, device).measure_model()
    torch.cuda.empty_cache()
    hardware = torch.cuda.get_device_name() if device == "cuda" else "CPU, with no GPU"
    versions = f"torch {torch.__version__}, transformers {transformers.__version__}"
    setup = f"{hardware}; {versions}; random bf16 weights; {size.window_count} windows of {size.window} tokens."
    with open(records_path, "w", buffering=1) as file:
        sys.stdin.read()
        print(json.dumps(setup), file=file)
        for measurement in measurements:
            print(json.dumps(asdict(measurement)), file=file)


if __name__ == "__main__":
    main(*sys.argv[1:])
