"""Measure speed and memory, as ratios to peers in the same run.

python -m benchmarks.speed [--text wiki.test.raw] [--only long short ...] [--scale 0.5]

With a CUDA device it runs there and needs no network. Without --text it uses Python's own documentation.
"""

import argparse
import importlib.util
import logging
import socket
import statistics
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
import torchmetrics
import transformers

from benchmarks import peers, workloads
from benchmarks.interfaces import create_eval_workloads, create_inherited_eval_workloads, measure_idle_microseconds
from benchmarks.nanochat import NanochatModel
from benchmarks.timing import measure_peak_mib, time_workloads
from ppl_callbacks import Evaluator, Perplexity, evaluate
from ppl_callbacks.loss import online_softmax

WINDOW, STRIDE = 1024, 512
NO_ONEDNN = "evaluate without oneDNN"
OWN_WORKLOADS = ("evaluate", NO_ONEDNN, "Monitor", "Lightning", "HF Trainer")


@dataclass(frozen=True)
class BenchmarkConfig:
    """The command-line options, the text and the device."""

    text: str
    device: str
    repeats: int
    offline: bool
    scale: float

    @property
    def model_names(self) -> list[str]:
        """The models to time. Single-model cases use the first."""
        if self.offline:
            return list(workloads.RANDOM_MODEL_CONFIGS)[: 2 if self.device == "cuda" else 1]
        return ["pythia-70m", "gpt2", "SmolLM2-135M"]

    def scale_count(self, base_count: int) -> int:
        """Return the number of tokens or rows to use, given `base_count` for a CPU at `--scale 1`."""
        return max(2, round(base_count * self.scale * (64 if self.device == "cuda" else 1)))

    def load_model_and_tokenizer(self, name: str, dtype: torch.dtype | None = None) -> tuple[Any, Any]:
        """Return the model and its tokenizer. `dtype` defaults to bf16 on a GPU and float32 on a CPU."""
        dtype = dtype or (torch.bfloat16 if self.device == "cuda" else torch.float32)
        return workloads.load_model(name, self.device, dtype), workloads.load_tokenizer(name)


def print_speedups(title: str, seconds: dict[str, float]) -> None:
    """Print the time of each of our workloads, and its ratio to each peer's."""
    print(title)
    for own_name in (name for name in seconds if name in OWN_WORKLOADS):
        ratios = [
            f"{seconds[own_name] / peer_seconds:.2f}x the floor's time"
            if name == "floor"
            else f"{peer_seconds / seconds[own_name]:.2f}x {name}"
            for name, peer_seconds in seconds.items()
            if name not in OWN_WORKLOADS
        ]
        print(f"  {own_name} {seconds[own_name]:.3f} s: {', '.join(ratios)}", flush=True)


def run_without_onednn(workload: peers.Workload) -> float | None:
    """Run `workload` with a plain `mm` in the head. torch's oneDNN flag would also change the backbone's GELU."""
    with mock.patch.object(online_softmax, "_multiply_with_onednn", lambda hidden, weight: torch.mm(hidden, weight.T)):
        return workload()


def _time_long_document(
    config: BenchmarkConfig, name: str, dtype: torch.dtype | None, token_count: int, all_interfaces: bool, repeats: int
) -> dict[str, float]:
    model, tokenizer = config.load_model_and_tokenizer(name, dtype)
    text = workloads.create_long_document(config.text, tokenizer, token_count)
    options = {"window": WINDOW, "stride": STRIDE}
    candidates = create_eval_workloads(model, [text], tokenizer, all_interfaces=all_interfaces, **options)
    if not all_interfaces and config.device == "cpu" and model.dtype == torch.float32:
        candidates[NO_ONEDNN] = partial(run_without_onednn, candidates["evaluate"])
    candidates["floor"] = peers.create_floor_workload(model, Evaluator([text], tokenizer, **options))
    candidates["the guide's loop"] = peers.create_guide_loop(model, tokenizer, text, WINDOW, STRIDE)
    # The guide has no prefix token, and in bf16 it rounds the logits, which adds over a nat for pythia.
    seconds = time_workloads(candidates, repeats, {"the guide's loop": 0.02 if model.dtype == torch.float32 else 0.5})
    print_speedups(f"Long document, {name}, {model.dtype}, {token_count} tokens", seconds)
    return seconds


def _time_long_documents(config: BenchmarkConfig, dtype: torch.dtype) -> None:
    timings = [
        _time_long_document(config, name, dtype, config.scale_count(8192), False, config.repeats)
        for name in config.model_names
    ]
    for own_name in (name for name in timings[0] if name in OWN_WORKLOADS):
        mean = statistics.geometric_mean(seconds["the guide's loop"] / seconds[own_name] for seconds in timings)
        print(f"  geometric mean, {own_name}: {mean:.2f}x the guide's loop")


def benchmark_long(config: BenchmarkConfig) -> None:
    """Time one long document in float32."""
    _time_long_documents(config, torch.float32)


def benchmark_bf16(config: BenchmarkConfig) -> None:
    """Time one long document in bf16, if the device supports it."""
    if config.device == "cpu" and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        print("bf16 is skipped: this CPU has no instructions for it, and would take minutes per window.")
    else:
        _time_long_documents(config, torch.bfloat16)


def benchmark_interfaces(config: BenchmarkConfig) -> None:
    """Time a short and a long document through every interface."""
    _time_long_document(config, config.model_names[0], None, 300, True, 3 * config.repeats)
    _time_long_document(config, config.model_names[0], None, config.scale_count(10_240), True, config.repeats)


def _time_rows(config: BenchmarkConfig, title: str, rows: list[Any], **options: Any) -> None:
    model, tokenizer = config.load_model_and_tokenizer(config.model_names[0])
    options |= {"window": WINDOW, "stride": WINDOW}
    evaluator = Evaluator(rows, tokenizer, **options)
    token_count = int(evaluator.heldout.scored.sum())
    candidates = create_eval_workloads(model, rows, tokenizer, **options)
    candidates["floor"] = peers.create_floor_workload(model, evaluator)
    candidates["Trainer.evaluate at 8"] = peers.create_trainer_scorer(model, evaluator, 8)
    batch_sizes = (1, 8, 32) if config.device == "cpu" else (8, 32, 128)
    for batch_size in batch_sizes if importlib.util.find_spec("lm_eval") else ():
        candidates[f"lm-eval at {batch_size}"] = peers.create_lm_eval_scorer(
            model, tokenizer, rows, WINDOW, batch_size, token_count
        )
    tolerances = {name: 1e-2 for name in candidates if model.dtype != torch.float32}
    seconds = time_workloads(candidates, config.repeats, tolerances | {"Trainer.evaluate at 8": 0.05})
    padded_token_count = sum(batch.ids.numel() for batch in peers.build_batches(model, evaluator))
    padding_fraction = 1 - evaluator.heldout.windows.lengths.sum() / padded_token_count
    sizes = f"{len(rows)} rows, {token_count} scored tokens, {padding_fraction:.1%} padding"
    print_speedups(f"{title}, {config.model_names[0]}, {sizes}", seconds)


def benchmark_short(config: BenchmarkConfig) -> None:
    """Time short documents of uneven length."""
    _time_rows(config, "Short uneven documents", workloads.extract_paragraphs(config.text, config.scale_count(64)))


def benchmark_completions(config: BenchmarkConfig) -> None:
    """Time rows whose first three quarters are a prompt."""
    word_lists = [text.split() for text in workloads.extract_paragraphs(config.text, config.scale_count(48))]
    splits = [(words, len(words) * 3 // 4) for words in word_lists if len(words) >= 4]
    rows = [
        {"prompt": " ".join(words[:prompt_length]), "completion": " " + " ".join(words[prompt_length:])}
        for words, prompt_length in splits
    ]
    _time_rows(config, "Prompts and completions", rows, bos="none")


def benchmark_inherited(config: BenchmarkConfig) -> None:
    """Time one pass over a Trainer's `eval_dataset`: by the callback without `data`, and by the Trainer."""
    model, tokenizer = config.load_model_and_tokenizer(config.model_names[0])
    texts = workloads.extract_paragraphs(config.text, config.scale_count(64))
    seconds = time_workloads(
        create_inherited_eval_workloads(model, tokenizer, texts), config.repeats, {"Trainer.evaluate at 8": 0.05}
    )
    print_speedups(f"Inherited validation, {config.model_names[0]}, {len(texts)} rows", seconds)


def benchmark_memory(config: BenchmarkConfig) -> None:
    """Print our peak tensor memory above the backbone's, with a large vocabulary."""
    sizes = {"hidden_size": 256, "intermediate_size": 768, "num_attention_heads": 4, "num_key_value_heads": 4}
    model_config = transformers.Qwen2Config(vocab_size=151_936, num_hidden_layers=2, **sizes)
    model, ids = transformers.Qwen2ForCausalLM(model_config).to(config.device), torch.randint(151_936, (1, 8193))
    with torch.no_grad():
        backbone_mib = measure_peak_mib(
            lambda: model.model(ids[:, :-1].to(config.device), use_cache=False), config.device
        )
    extra_mib = measure_peak_mib(lambda: Evaluator(ids, window=8192)(model), config.device) - backbone_mib
    print(f"Vocabulary 151,936, window 8,192: {extra_mib:.0f} MiB above the backbone's peak of {backbone_mib:.0f} MiB")


def benchmark_metric(config: BenchmarkConfig) -> None:
    """Time `Perplexity.update` against torchmetrics'."""
    target = torch.randint(50_257, (4, 1024), device=config.device)

    def update_metric(metric_class: Any, logits: torch.Tensor) -> float:
        metric = metric_class().to(config.device)
        metric.update(logits, target)
        return float(metric.compute().log())

    for dtype in (torch.float32, torch.bfloat16):
        logits = torch.randn(4, 1024, 50_257, device=config.device).to(dtype)
        ours, baseline = (
            partial(update_metric, metric_class, logits) for metric_class in (Perplexity, torchmetrics.text.Perplexity)
        )
        seconds = time_workloads({"ours": ours, "torchmetrics": baseline}, 4 * config.repeats, {"torchmetrics": 1e-2})
        speedup, extra_mib = seconds["torchmetrics"] / seconds["ours"], measure_peak_mib(ours, config.device)
        print(f"Metric update, {dtype}: {speedup:.2f}x torchmetrics, {extra_mib:.0f} MiB extra", flush=True)


def _run_rank(rank: int, config: BenchmarkConfig, port: int) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
    model, tokenizer = config.load_model_and_tokenizer(config.model_names[0])
    data = [workloads.create_long_document(config.text, tokenizer, config.scale_count(6656))]
    local_evaluator, distributed_evaluator = (
        Evaluator(data, tokenizer, window=WINDOW, process_group=group) for group in (None, dist.group.WORLD)
    )

    def score_on_one_rank() -> float | None:
        loss = local_evaluator(model).loss if rank == 0 else None
        dist.barrier()
        return loss

    seconds = time_workloads(
        {"two": lambda: distributed_evaluator(model).loss, "one": score_on_one_rank}, config.repeats
    )
    if rank == 0:
        print(f"Two ranks, one thread each: {seconds['one'] / seconds['two']:.2f}x one rank", flush=True)
    dist.destroy_process_group()


def benchmark_ranks(config: BenchmarkConfig) -> None:
    """Time two CPU ranks against one."""
    if config.device == "cpu":
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        torch.multiprocessing.spawn(_run_rank, (config, port), 2)


def benchmark_idle(config: BenchmarkConfig) -> None:
    """Time a step without an evaluation."""
    timings = measure_idle_microseconds(*config.load_model_and_tokenizer(config.model_names[0]))
    print("A step with no evaluation:", ", ".join(f"{name} {value:.1f} us" for name, value in timings.items()))


def benchmark_compiled(config: BenchmarkConfig) -> None:
    """Time a compiled model against cross-entropy on its logits."""
    model, tokenizer = config.load_model_and_tokenizer(config.model_names[0])
    data = [workloads.create_long_document(config.text, tokenizer, config.scale_count(4608))]
    model = torch.compile(model)
    candidates = create_eval_workloads(model, data, tokenizer, all_interfaces=False, window=WINDOW)
    candidates["the compiled forward and cross-entropy"] = peers.create_compiled_scorer(
        model, Evaluator(data, tokenizer, window=WINDOW)
    )
    tolerances = dict.fromkeys(candidates, 1e-4 if model.dtype == torch.float32 else 1e-2)
    print_speedups(f"Compiled {config.model_names[0]}", time_workloads(candidates, 1 + config.repeats, tolerances))


def benchmark_nanochat(config: BenchmarkConfig) -> None:
    """Time a compiled pre-training model of a custom class against its compiled validation loop."""
    torch.manual_seed(0)
    model = NanochatModel().to(config.device).eval()
    ids = torch.randint(model.wte.num_embeddings, (8 * config.scale_count(4) * 512 + 1,))
    candidates = create_eval_workloads(torch.compile(model), ids, None, all_interfaces=False, window=512, stride=512)
    for batch_size in (2, 8):
        candidates[f"its compiled loop at batch {batch_size}"] = peers.create_compiled_validation_loop(
            model, ids, 512, batch_size, "inductor"
        )
    candidates["ours with compile=False"] = lambda: evaluate(model, ids, window=512, stride=512, compile=False).loss
    print_speedups("Compiled nanochat-style model", time_workloads(candidates, 1 + config.repeats))


CASES = {
    "long": benchmark_long,
    "bf16": benchmark_bf16,
    "interfaces": benchmark_interfaces,
    "short": benchmark_short,
    "completions": benchmark_completions,
    "inherited": benchmark_inherited,
    "memory": benchmark_memory,
    "metric": benchmark_metric,
    "ranks": benchmark_ranks,
    "idle": benchmark_idle,
    "compiled": benchmark_compiled,
    "nanochat": benchmark_nanochat,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--text", type=Path)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--scale", type=float, default=1, help="multiplies the tokens and rows of each case")
    parser.add_argument("--offline", action="store_true", help="random weights on the CPU too")
    options = parser.parse_args()
    logging.getLogger("ppl_callbacks").setLevel(logging.WARNING)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    text = options.text.read_text(encoding="utf-8") if options.text else workloads.load_python_docs()
    hardware = torch.cuda.get_device_name() if device == "cuda" else f"{torch.get_num_threads()} CPU threads"
    print(f"{hardware}, torch {torch.__version__}, transformers {transformers.__version__}")
    for name in options.only:
        CASES[name](BenchmarkConfig(text, device, options.repeats, options.offline or device == "cuda", options.scale))


if __name__ == "__main__":
    main()
