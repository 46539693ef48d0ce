"""`ppl-callbacks eval`: score one saved model, or each checkpoint of a run, on data that is tokenized once."""

import gc
import json
import os
import re
import sys
from argparse import Namespace
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

from ppl_callbacks.cli import loading, sources
from ppl_callbacks.cli.parser import format_error
from ppl_callbacks.cli.pretrained import build_fingerprint_mismatch_notes
from ppl_callbacks.config import validate_local_path
from ppl_callbacks.data.corpus import list_local_files
from ppl_callbacks.data.documents import compute_fingerprint
from ppl_callbacks.distributed import DistributedContext
from ppl_callbacks.fileio import create_writable_directory, validate_writable_file
from ppl_callbacks.logging import escape_control_characters
from ppl_callbacks.reporting import leaderboard, tables
from ppl_callbacks.reporting.html import write_report
from ppl_callbacks.reporting.records import create_curve_point
from ppl_callbacks.reporting.tables import format_table
from ppl_callbacks.results.comparison import compare
from ppl_callbacks.results.outputs import OutputPaths, archive_files, get_step_path, list_step_files, validate_outputs
from ppl_callbacks.results.result import Result
from ppl_callbacks.scoring.evaluator import Evaluator, get_default_window
from ppl_callbacks.scoring.scores import Scores
from ppl_callbacks.tokenization.backends import adapt_tokenizer


def run_command(options: Namespace) -> None:
    """Score a model or a run, on all ranks that torchrun has started."""
    device = torch.device(options.device or _get_default_device())
    is_distributed = int(os.environ.get("WORLD_SIZE", 1)) > 1
    if is_distributed and device.type == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.accelerator.set_device_index(device)
    if is_distributed:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        ranks = DistributedContext.from_default_group()
        with ranks.propagate_rank_errors():
            validate_local_path("--output", options.output)
            validate_local_path("--report", options.report)
            checkpoints = {} if _requests_single_result(options) else _find_checkpoints(options.model)
            _validate_output_paths(options, is_run=bool(checkpoints))
        if checkpoints:
            _score_run(checkpoints, options, device, ranks)
        else:
            _score_model(options, device, ranks)
    finally:
        if is_distributed:
            dist.destroy_process_group()


def _get_default_device() -> str:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return "cpu" if accelerator is None else accelerator.type


def _requests_single_result(options: Namespace) -> bool:
    """Whether `--output` is a file, which selects the model that `Trainer.save_model()` left beside the checkpoints."""
    if not (options.output or "").endswith(".json"):
        return False
    has_final_model = any(Path(options.model, name).exists() for name in ("config.json", "adapter_config.json"))
    if _find_checkpoints(options.model) and not has_final_model:
        raise ValueError(
            f"{options.model} is a run, with one result per checkpoint, so --output must be a directory, "
            f"got {options.output}."
        )
    return True


def _find_checkpoints(run_directory: str) -> dict[int, Path]:
    """Return the `checkpoint-<n>` directories in step order. A model directory or a Hub name has none."""
    directories = (path for path in Path(run_directory).resolve().glob("checkpoint-*") if path.is_dir())
    matches = ((re.fullmatch(r"checkpoint-(\d+)", path.name), path) for path in directories)
    return dict(sorted((int(match[1]), path) for match, path in matches if match))


def _validate_output_paths(options: Namespace, is_run: bool) -> None:
    outputs: OutputPaths = {
        "--output": (options.output, "directory" if is_run else "result"),
        "--report": (options.report, "report"),
    }
    validate_outputs(outputs, list_local_files(sources.build_heldout_data(options.data, options)))
    for path in filter(None, (options.report, None if is_run else options.output)):
        validate_writable_file(path)


class _ModelScorer:
    """Scores saved models, keeping one in memory at a time. Construct and call it on every rank."""

    def __init__(
        self, options: Namespace, model_sources: Sequence[str], device: torch.device, ranks: DistributedContext
    ) -> None:
        """The default window and tokenizer each come from the first of `model_sources` that provides one."""
        self._options, self._device, self._ranks = options, device, ranks
        self._model_cache: dict[str, nn.Module] = {}
        with ranks.propagate_rank_errors():
            data, window = sources.build_heldout_data(options.data, options), options.window
            if window is None:
                window = get_default_window(_load_first_available(model_sources, self._get_model))
            if options.tokenizer:
                tokenizer = adapt_tokenizer(options.tokenizer)
            else:
                tokenizer = _load_first_available(
                    model_sources, lambda source: loading.load_tokenizer(source, revision=options.revision)
                )
        self.evaluator = Evaluator(
            data,
            tokenizer,
            window=window,
            stride=options.stride,
            bos=options.bos,
            batch_tokens=options.batch_tokens,
            max_tokens=options.max_tokens,
            process_group=ranks.group,
        )

    def _get_model(self, source: str) -> nn.Module:
        if source not in self._model_cache:
            if self._model_cache:  # two models may not fit on the device
                self._model_cache.clear()
                gc.collect()
            self._model_cache[source] = loading.load_model(
                source, dtype=self._options.dtype, device=self._device, revision=self._options.revision
            )
        return self._model_cache[source]

    def load_model(self, source: str) -> None:
        """Load a model onto the device. A failure on any rank raises on all ranks."""
        with self._ranks.propagate_rank_errors():
            self._get_model(source)

    def score_model(self, source: str) -> Scores:
        """Return the scores of a full pass."""
        self.load_model(source)
        return self.evaluator.score(self._get_model(source))


def _load_first_available[T](model_sources: Sequence[str], load: Callable[[str], T]) -> T:
    """Return the first successful `load`. A checkpoint may be truncated, or the tokenizer only in the run directory."""
    errors = []
    for source in model_sources:
        try:
            return load(source)
        except Exception as error:  # transformers raises many types
            errors.append(error)
    raise errors[0]


def _score_model(options: Namespace, device: torch.device, ranks: DistributedContext) -> None:
    scores = _ModelScorer(options, [options.model], device, ranks).score_model(options.model)
    if ranks.rank != 0:
        return
    name = f"{options.model}@{options.revision}" if options.revision else options.model
    result = replace(scores.result, step=loading.read_checkpoint_step(options.model), model=name)
    notes = tables.build_missing_bpb_notes(result) + build_fingerprint_mismatch_notes(options.model, result.fingerprint)
    if options.json:
        print(json.dumps(result.to_dict(blocks=False), indent=2))
    else:
        print(format_table(tables.build_domain_table(result)), tables.describe_settings(result), *notes, sep="\n")
    if options.output:
        result.save(options.output)
    if options.report:
        heat_maps = tables.build_heat_maps(scores) if options.log_text else []
        write_report(tables.Report(name, result, notes=notes, heat_maps=heat_maps), options.report)


def _score_run(
    checkpoints: Mapping[int, Path], options: Namespace, device: torch.device, ranks: DistributedContext
) -> None:
    """Score each checkpoint that has no current result, saving after each. Load failures raise at the end."""
    stamps = {step: _compute_checkpoint_stamp(path) for step, path in checkpoints.items()}
    with ranks.propagate_rank_errors():
        results = _load_saved_results(options, stamps) if options.output and ranks.rank == 0 else {}
    pending_steps = [step for step in checkpoints if step not in results or _is_stale(results[step], stamps[step])]
    last_step = max(checkpoints)
    if options.report and options.log_text and last_step not in pending_steps:  # result files have no token scores
        pending_steps.append(last_step)
    pending_steps = ranks.all_gather(pending_steps)[0]
    model_sources = dict.fromkeys(str(checkpoints[step]) for step in [*pending_steps, *checkpoints])
    scorer = _ModelScorer(options, [*model_sources, options.model], device, ranks)
    with ranks.propagate_rank_errors():
        _validate_same_settings(results, scorer.evaluator.fingerprint, options)

    failed_names, heat_maps = [], []
    for step in pending_steps:
        path = checkpoints[step]
        try:
            scorer.load_model(str(path))
        except Exception as error:  # transformers raises many types
            _print_progress(f"{path.name} failed to load: {format_error(error)}", ranks)
            failed_names.append(path.name)
            continue
        scores = scorer.score_model(str(path))
        result = replace(scores.result, step=step, model=str(path), checkpoint_stamp=stamps[step])
        _print_progress(f"{path.name}: bpb {result.bpb:.4f}", ranks)
        with ranks.propagate_rank_errors():
            if options.output and ranks.rank == 0:
                result_path = get_step_path(options.output, step)
                if step in results and _is_stale(results[step], stamps[step]):
                    archive_files([result_path])
                result.save(result_path)
        results[step] = result
        heat_maps = tables.build_heat_maps(scores) if options.log_text else []

    results = {step: results[step] for step in sorted(results) if not _is_stale(results[step], stamps.get(step))}
    if results and ranks.rank == 0:
        _report_run(results, heat_maps, options)
    if failed_names:
        raise ValueError(
            f"{len(failed_names)} of {len(checkpoints)} checkpoints failed to load: {', '.join(failed_names)}."
        )


def _compute_checkpoint_stamp(checkpoint: Path) -> str:
    """Fingerprint the weight files' metadata, since reading them would take as long as scoring them.

    Optimizer state is excluded, since users delete it.
    """
    files = sorted(path for path in checkpoint.rglob("*model*") if path.is_file())
    return compute_fingerprint((path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files)


def _is_stale(result: Result, stamp: str | None) -> bool:
    """Whether the checkpoint has changed since `result`. A deleted one, whose `stamp` is None, has not."""
    return stamp not in (None, result.checkpoint_stamp)


def _load_saved_results(options: Namespace, stamps: Mapping[int, str]) -> dict[int, Result]:
    """Return the results in `--output`. Raise unless they belong to this run, which may have been moved since."""
    create_writable_directory(options.output)
    results = {step: Result.load(file) for step, file in list_step_files(options.output).items()}
    run_directory = Path(options.model).resolve()
    has_matching_stamp = any(result.checkpoint_stamp in stamps.values() for result in results.values())
    has_matching_path = any(Path(result.model or "").parent == run_directory for result in results.values())
    if results and not (has_matching_stamp or has_matching_path):
        raise ValueError(
            f"--output {options.output} contains results that `eval` did not write for {run_directory}. "
            "Pass another directory."
        )
    return results


def _validate_same_settings(results: Mapping[int, Result], expected_fingerprint: str, options: Namespace) -> None:
    for result in results.values():
        if (result.fingerprint, result.precision) != (expected_fingerprint, options.dtype):
            raise ValueError(
                f"--output {options.output} contains results on other data or with other settings "
                f"({tables.describe_settings(result)}). Pass another directory."
            )


def _print_progress(message: str, ranks: DistributedContext) -> None:
    """Print to standard error on rank 0. Standard output is reserved for the table or the JSON."""
    if ranks.rank == 0:
        print(escape_control_characters(message), file=sys.stderr)


def _report_run(results: Mapping[int, Result], heat_maps: list[tables.HeatMap], options: Namespace) -> None:
    first, last, best_step = results[min(results)], results[max(results)], leaderboard.find_best_step(results)
    table, notes = leaderboard.build_checkpoint_table(results), leaderboard.build_checkpoint_notes(last)
    if options.json:
        result_dicts = [result.to_dict(blocks=False) for result in results.values()]
        print(json.dumps({"best_step": best_step, "results": result_dicts}, indent=2))
    else:
        print(format_table(table), tables.describe_settings(last), *notes, sep="\n")
    if options.report:
        report = tables.Report(
            title=options.model,
            subtitle=f"{len(results):,} checkpoints. The domains and documents below are at step {max(results):,}.",
            result=last,
            change=compare(first, last) if len(results) > 1 else None,
            curve=[create_curve_point(step, result, first) for step, result in results.items()],
            best_step=best_step,
            notes=notes,
            tables=[table],
            heat_maps=heat_maps,
        )
        write_report(report, options.report)
