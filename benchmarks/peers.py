"""Baseline implementations to time against. A workload returns the mean nats per token, or None if it has no loss."""

import contextlib
import io
import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers
from accelerate.state import AcceleratorState

from benchmarks.timing import time_workloads
from ppl_callbacks import Evaluator
from ppl_callbacks.heldout.dataset import HeldOutDataset
from ppl_callbacks.loss.cross_entropy import get_rows_per_tile
from ppl_callbacks.loss.online_softmax import cast_head_input, compute_fp32_logits
from ppl_callbacks.models.language_model import LanguageModel
from ppl_callbacks.scoring.batching import collate_windows, get_default_batch_tokens, pack_batches, sort_by_length

Workload = Callable[[], float | None]


@torch.no_grad()
def compute_guide_loss(model: Any, ids: torch.Tensor, window: int, stride: int) -> float:
    """Return the loss as the transformers perplexity guide does: one window per call, with the overlap masked."""
    nats, token_count, previous_stop = 0.0, 0, 0
    for start in range(0, max(1, ids.shape[1] - window + stride), stride):
        inputs = ids[:, start : start + window].to(model.device)
        labels = inputs.clone()
        labels[:, : previous_stop - start] = -100
        target_count = inputs.shape[1] - max(1, previous_stop - start)
        nats += model(inputs, labels=labels).loss * target_count
        token_count, previous_stop = token_count + target_count, start + inputs.shape[1]
    return float(nats) / token_count


def create_guide_loop(model: Any, tokenizer: Any, text: str, window: int, stride: int) -> Workload:
    """Return a workload that tokenizes `text` and calls `compute_guide_loss`."""
    return lambda: compute_guide_loss(model, tokenizer(text, return_tensors="pt").input_ids, window, stride)


def create_lm_eval_scorer(
    model: Any, tokenizer: Any, rows: list[Any], window: int, batch_size: int, token_count: int
) -> Workload:
    """Return a workload that scores texts or prompt-completion rows with lm-eval."""
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    harness_model = HFLM(model, tokenizer=tokenizer, max_length=window, batch_size=batch_size)
    if isinstance(rows[0], str):
        rolling_requests = [Instance("loglikelihood_rolling", {}, (row,), 0) for row in rows]

        def compute_rolling_loss() -> float:
            with contextlib.redirect_stderr(io.StringIO()):  # it prints progress bars despite `disable_tqdm`
                return -sum(harness_model.loglikelihood_rolling(rolling_requests, disable_tqdm=True)) / token_count

        return compute_rolling_loss
    requests = [Instance("loglikelihood", {}, (row["prompt"], row["completion"]), 0) for row in rows]
    return lambda: -sum(value for value, _ in harness_model.loglikelihood(requests, disable_tqdm=True)) / token_count


def create_training_arguments(model: Any, **settings: Any) -> Any:
    """Reset accelerate's global state, and return `TrainingArguments` that neither log nor save."""
    AcceleratorState._reset_state(True)
    quiet_settings = {"report_to": "none", "disable_tqdm": True, "save_strategy": "no"}
    return transformers.TrainingArguments(
        tempfile.mkdtemp(), use_cpu=model.device.type == "cpu", **quiet_settings, **settings
    )


def create_trainer_scorer(model: Any, evaluator: Evaluator, batch_size: int) -> Workload:
    """Return a `Trainer.evaluate` workload on pre-tokenized rows. Its loss is a mean of batch means."""
    heldout = evaluator.heldout
    (domain,) = heldout.domains
    rows = []
    for index in range(len(domain.names)):
        span = heldout.get_document_span(domain, index)
        ids = torch.from_numpy(heldout.ids[span].astype("int64"))
        rows.append({"input_ids": ids, "labels": ids.masked_fill(~torch.from_numpy(heldout.scored[span]), -100)})

    def collate_rows(batch: list[dict[str, torch.Tensor]]) -> dict[str, torch.Tensor]:
        pad = torch.nn.utils.rnn.pad_sequence
        return {
            key: pad([row[key] for row in batch], True, pad_value)
            for key, pad_value in (("input_ids", 0), ("labels", -100))
        }

    settings = create_training_arguments(model, per_device_eval_batch_size=batch_size, prediction_loss_only=True)
    trainer = transformers.Trainer(model, settings, data_collator=collate_rows)
    trainer.remove_callback(transformers.PrinterCallback)
    return lambda: trainer.evaluate(rows)["eval_loss"]


def build_batches(model: Any, evaluator: Evaluator) -> list[Any]:
    """Return the batches that `evaluator` would run at its default `batch_tokens`."""
    batches = pack_batches(
        sort_by_length(evaluator.heldout.windows), get_default_batch_tokens(LanguageModel(model, None), sharded=False)
    )
    return [collate_windows(evaluator.heldout, batch, model.device) for batch in batches]


def _select_fastest_matmul(weight: torch.Tensor) -> Callable[[torch.Tensor], None]:
    """Return the faster of a plain `mm` into one buffer, in the weight's dtype, and our tiled kernel."""
    logits = weight.new_zeros(1024 if weight.is_cpu else 4096, len(weight))

    def run_plain_matmul(hidden: torch.Tensor) -> None:
        for chunk in hidden.split(len(logits)):
            torch.mm(chunk, weight.T, out=logits[: len(chunk)])

    def run_tiled_matmul(hidden: torch.Tensor) -> None:
        for chunk in cast_head_input(hidden, weight).split(len(logits)):
            for tile in weight.split(get_rows_per_tile(weight.device, len(chunk))):
                compute_fp32_logits(chunk, tile, None)

    seconds = time_workloads(
        {matmul: partial(matmul, weight[: len(logits)]) for matmul in (run_plain_matmul, run_tiled_matmul)}, 3
    )
    return min(seconds, key=seconds.get)


def create_floor_workload(model: Any, evaluator: Evaluator) -> Workload:
    """Return the lower bound on time: the backbone on our batches, and the head's matmul on the scored positions."""
    batches = build_batches(model, evaluator)
    matmul = _select_fastest_matmul(model.get_output_embeddings().weight.detach())

    @torch.no_grad()
    def run_forward() -> None:
        for batch in batches:
            matmul(model.base_model(batch.ids, use_cache=False)[0][batch.target_triplets[0], batch.target_triplets[1]])

    return run_forward


def create_compiled_scorer(compiled_model: Any, evaluator: Evaluator) -> Workload:
    """Return a workload that applies cross-entropy to the compiled model's logits, on our batches."""
    batches = build_batches(compiled_model, evaluator)

    @torch.no_grad()
    def compute_loss() -> float:
        nats = torch.zeros((), device=compiled_model.device)
        for batch in batches:
            rows, columns, targets = batch.target_triplets
            logits = compiled_model(batch.ids, use_cache=False).logits[rows, columns]
            nats += torch.nn.functional.cross_entropy(logits.float(), targets, reduction="sum")
        return float(nats) / sum(batch.target_triplets.shape[1] for batch in batches)

    return compute_loss


def create_compiled_validation_loop(
    model: Any, ids: torch.Tensor, window: int, batch_size: int, backend: str
) -> Workload:
    """Return a pre-training validation loop: one batch shape, model and loss compiled together, one final sync."""
    ids = ids.to(next(model.parameters()).device)
    batches = list(zip(ids[:-1].view(-1, batch_size, window), ids[1:].view(-1, batch_size, window), strict=True))

    @torch.compile(backend=backend, dynamic=False)
    def compute_batch_loss(inputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        logits = model(inputs, use_cache=False).logits if hasattr(model, "config") else model(inputs)
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())

    @torch.no_grad()
    def compute_loss() -> float:
        return float(sum(compute_batch_loss(*batch) for batch in batches)) / len(batches)

    return compute_loss


def skip_causal_mask(model: Any) -> None:
    """Use SDPA's causal kernel, as pre-training code does. While compiling, transformers would materialize the mask."""

    def create_mask(**arguments: Any) -> torch.Tensor | None:
        return transformers.masking_utils.sdpa_mask(**arguments) if arguments.get("local_size") else None

    transformers.AttentionInterface.register("causal", transformers.AttentionInterface()["sdpa"])
    transformers.AttentionMaskInterface.register("causal", create_mask)
    model.set_attn_implementation("causal")


def create_padded_scorer(model: Any, heldout: HeldOutDataset, batch_size: int) -> Workload:
    """Score every choice as an evaluation harness does: rows sorted by length, padded, with full logits."""
    windows = sort_by_length(heldout.windows)
    starts = range(0, len(windows), batch_size)
    batches = [collate_windows(heldout, windows[start : start + batch_size], model.device) for start in starts]
    is_scored = torch.cat([torch.from_numpy(heldout.scored[batch.positions]) for batch in batches])

    @torch.no_grad()
    def compute_loss() -> float:
        nats = []
        for batch in batches:
            rows, columns, targets = batch.target_triplets
            logits = model(batch.ids, use_cache=False).logits[rows, columns]
            nats.append(torch.nn.functional.cross_entropy(logits.float(), targets, reduction="none"))
        return float(torch.cat(nats).cpu()[is_scored].mean())

    return compute_loss
