"""Send a monitor's evaluations to the console, `results_dir`, W&B and the HTML report."""

import math
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ppl_callbacks.config import MonitorConfig
from ppl_callbacks.logging import log_and_suppress_errors, log_rank_zero
from ppl_callbacks.reporting import tables
from ppl_callbacks.reporting.html import render_heat_maps, write_report
from ppl_callbacks.reporting.records import EvalOverview, Evaluation, Logs, get_panel_keys, get_watched_value
from ppl_callbacks.results.comparison import compare
from ppl_callbacks.results.outputs import archive_files, get_step_path, list_step_files
from ppl_callbacks.results.result import Result


def get_active_wandb_run() -> Any:
    """Return the W&B run that this process has started, or None."""
    return getattr(sys.modules.get("wandb"), "run", None)


class WandbReporter:
    """Sends everything except the logged scalars to W&B. It never starts a run, and its errors never stop training."""

    def __init__(self, get_run: Callable[[], Any], step_metric: str | None) -> None:
        self._get_run, self._step_metric = get_run, step_metric
        self._hidden_keys: set[tuple[str, str]] = set()  # run id and key
        self._configured_run_id: str | None = None

    @property
    def run(self) -> Any:
        """The W&B run, or None. It is looked up on each use, since a trainer may start it later."""
        return self._get_run()

    def update_config(self, name: str, settings: dict[str, Any]) -> None:
        """Add `settings` to the run's config under `name`, once per run."""
        with log_and_suppress_errors("Describing the metrics to W&B"):
            if (run := self.run) is None or run.id == self._configured_run_id:
                return
            self._configured_run_id = run.id
            run.config.update({name: settings}, allow_val_change=True)

    def hide_metrics(self, keys: set[str]) -> None:
        """Define `keys` as hidden, so that they are logged without a panel."""
        with log_and_suppress_errors("Describing the metrics to W&B"):
            if (run := self.run) is None:
                return
            for key in sorted(keys):
                if (run.id, key) not in self._hidden_keys:
                    self._hidden_keys.add((run.id, key))
                    # `define_metric` drops the trainer's x axis unless `step_metric` is passed again.
                    run.define_metric(key, step_metric=self._step_metric, hidden=True)

    def log_report(self, name: str, report: tables.Report) -> None:
        """Log the tables and heat maps of `report`."""
        with log_and_suppress_errors("Sending tables to W&B"):
            if (run := self.run) is None:
                return
            wandb = sys.modules["wandb"]

            def convert_table(table: tables.Table) -> Any:
                return wandb.Table(columns=table.columns, data=table.rows)

            context = tables.build_context_table(report.result)
            panels = {
                "domains": convert_table(tables.build_domain_table(report.result, report.change)),
                "context": wandb.plot.line(convert_table(context), *context.columns[:2], title=context.title),
            }
            if report.change:
                panels["worsened"] = convert_table(tables.build_worsened_table(report))
            if report.heat_maps:
                panels["surprise"] = wandb.Html(render_heat_maps(report.heat_maps))
            # `commit=False` leaves W&B's step counter unchanged, so a caller's own `step=` is still accepted.
            run.log({f"eval_views/{name}_{key}": panel for key, panel in panels.items()}, commit=False)

    def send_alert(self, title: str, text: str) -> None:
        """Send an alert, truncated to W&B's length limits."""
        with log_and_suppress_errors("Sending a W&B alert"):
            if (run := self.run) is not None:
                run.alert(title=title[:63], text=text[:4000], level="WARN")


class _ResultWriter:
    """Maintains one file per full pass of one run. Results of another run are archived, never overwritten."""

    def __init__(self, directory: str | Path) -> None:
        self._directory = directory
        self._verified_steps: set[int] = set()  # their files belong to this run, and need not be read again

    def write_result(self, evaluation: Evaluation) -> None:
        """Archive the files that are not on the curve of `evaluation`, and save its result."""
        # A resumed run keeps the files up to its checkpoint. Later files describe weights that it has discarded.
        verified_steps = self._verified_steps & {point.step for point in evaluation.curve[:-1]}
        stale_files = [
            file
            for step, file in list_step_files(self._directory).items()
            if step not in verified_steps and not _is_on_curve(file, step, evaluation)
        ]
        if stale_files:
            archive = archive_files(stale_files)
            log_rank_zero(f"Results from another run, or from after the checkpoint resumed, are now in {archive}.")
        evaluation.result.save(get_step_path(self._directory, evaluation.step))
        self._verified_steps = set(list_step_files(self._directory))


class Reporter:
    """Reports a run, on rank 0 only. Its errors never stop training."""

    def __init__(self, config: MonitorConfig, wandb_reporter: WandbReporter, run_name: str) -> None:
        self._config, self._wandb, self.run_name = config, wandb_reporter, run_name
        self._result_writer = None if config.results_dir is None else _ResultWriter(config.results_dir)
        self._has_logged_overview = False
        self._outcome_step: int | None = None

    def report_overview(self, overview: EvalOverview | None, logs: Logs, domains: list[str]) -> None:
        """Print `overview` once, and hide the secondary keys in W&B. Call this before `logs` are logged."""
        if overview is not None and not self._has_logged_overview:
            self._has_logged_overview = True
            for line in _format_overview(self._config.name, overview):
                log_rank_zero(line)
        self._wandb.hide_metrics(set(logs) - get_panel_keys(self._config.name, domains))

    def save_result(self, evaluation: Evaluation) -> None:
        """Save the result of `evaluation` in `results_dir`, if it is a full pass."""
        if self._result_writer is not None and evaluation.is_exact:
            with log_and_suppress_errors("Saving the held-out result"):
                self._result_writer.write_result(evaluation)

    def report_evaluation(self, evaluation: Evaluation, is_last: bool) -> None:
        """Print the progress line, send the alerts, and periodically publish the report."""
        name, result = self._config.name, evaluation.result
        log_rank_zero(_format_progress(evaluation))
        self._wandb.update_config(name, {**result.settings_dict, "fingerprint": result.fingerprint})
        for alert in evaluation.alerts:
            log_rank_zero(alert.message)
            self._wandb.send_alert(f"{name}: {alert.title}", alert.message)
        is_final = is_last or evaluation.stop_reason is not None
        if len(evaluation.curve).bit_count() == 1 and not is_final:  # only at powers of two, which bounds the cost
            self._publish_report(evaluation)

    def report_outcome(self, evaluation: Evaluation) -> None:
        """Print the outcome of the run and publish the final report, at most once per step."""
        if self._outcome_step != evaluation.step:
            self._outcome_step = evaluation.step
            log_rank_zero(_format_outcome(evaluation))
            self._publish_report(evaluation)

    def _publish_report(self, evaluation: Evaluation) -> None:
        with log_and_suppress_errors("The held-out report"):
            if self._config.report is not None or self._wandb.run is not None:
                report = build_run_report(evaluation, self.run_name or getattr(self._wandb.run, "name", None) or "")
                self._wandb.log_report(self._config.name, report)
                if self._config.report is not None:
                    write_report(report, self._config.report)


def build_run_report(evaluation: Evaluation, run_name: str) -> tables.Report:
    """Return the report of the run up to `evaluation`, for W&B or the HTML page."""
    change = compare(evaluation.first_result, evaluation.result) if len(evaluation.curve) > 1 else None
    token_scores = evaluation.token_scores
    return tables.Report(
        title=evaluation.result.model or evaluation.name,
        subtitle=f"{f'Run {run_name}, ' if run_name else ''}held-out set {evaluation.name!r}, step {evaluation.step:,}",
        result=evaluation.result,
        change=change,
        curve=evaluation.curve,
        best_step=None if evaluation.best is None else evaluation.best.step,
        notes=[_format_outcome(evaluation), *evaluation.notes] if change else evaluation.notes,
        heat_maps=tables.build_heat_maps(token_scores) if token_scores else [],
        snippets=tables.extract_snippets(token_scores.heldout, change.worsened) if token_scores and change else {},
    )


def _is_on_curve(file: Path, step: int, evaluation: Evaluation) -> bool:
    """Return whether `file` contains the result of an earlier point on the curve of `evaluation`."""
    point = next((point for point in evaluation.curve[:-1] if point.step == step), None)
    if point is None:
        return False
    try:
        result = Result.load(file)
    except ValueError:
        return False
    if result.fingerprint != evaluation.result.fingerprint:
        return False
    # `point.bpb` is NaN without a tokenizer, and `point.watched` is NaN after `watch` has changed.
    pairs = [(point.bpb, result.bpb), (point.watched, get_watched_value(evaluation.watch, result))]
    return all(math.isnan(expected) or expected == actual for expected, actual in pairs)


def _format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _format_overview(name: str, overview: EvalOverview) -> list[str]:
    """Return the lines that describe the dataset and the scoring setup."""
    heldout, settings, setup = overview.heldout, overview.heldout.settings, overview.setup
    scored_tokens = sum(domain.counts.tokens for domain in heldout.domains)
    domains = f" in {_format_count(len(heldout.domains), 'domain')}" if len(heldout.domains) > 1 else ""
    sample = f", sampled from {heldout.source_tokens:,}" if heldout.source_tokens > scored_tokens else ""
    masked = ", ".join(heldout.mask_descriptions) or "nothing"
    lines = [
        f"{name}: {_format_count(heldout.num_documents, 'document')}{domains}; {scored_tokens:,} of "
        f"{_format_count(heldout.num_input_tokens, 'token')} scored{sample}; masked: {masked}",
        f"{name}: window {settings.window:,}, stride {settings.stride:,}; {setup.precision} on {setup.device}; "
        f"{setup.description}",
    ]
    if overview.leak_exempt_fraction:
        lines.append(f"{name}: the leak alarm leaves out {overview.leak_exempt_fraction:.1%} of the scored tokens")
    return lines


def _format_progress(evaluation: Evaluation) -> str:
    """Return a summary of `evaluation` in one line of about 100 characters."""
    point, best = evaluation.curve[-1], evaluation.best
    watched_text = f"{evaluation.watch} {point.watched:.4f}"
    if evaluation.is_baseline:
        watched_text += " (baseline)"
    elif evaluation.baseline_value is not None:
        watched_text += f" ({point.watched - evaluation.baseline_value:+.4f})"
    parts = [watched_text]
    if evaluation.watch != "bpb" and not evaluation.result.bpb_problem:
        parts.append(f"bpb {point.bpb:.4f}")
    if best is not None:
        parts.append("new best" if evaluation.is_best else f"best {best.value:.4f} at step {best.step:,}")
    if evaluation.patience_left is not None:
        parts.append(f"patience left {evaluation.patience_left}")
    parts.append(f"{evaluation.seconds:.1f} s")
    if evaluation.compile_seconds:
        parts.append(f"compiled in {evaluation.compile_seconds:.1f} s")
    return f"{evaluation.name} step {evaluation.step:,}: {', '.join(parts)}"


def _format_outcome(evaluation: Evaluation) -> str:
    """Return a sentence that compares the best score with the baseline."""
    metric_name, best, baseline = f"{evaluation.name} {evaluation.watch}", evaluation.best, evaluation.baseline_value
    if best is None:
        return f"No evaluation after the start gave a best {metric_name}."
    summary = f"Best {metric_name}: {best.value:.4f} at step {best.step}"
    if baseline is None:
        return f"{summary}."
    if baseline <= best.value:
        return f"{summary}. Nothing beat the baseline of {baseline:.4f}."
    return f"{summary}, from {baseline:.4f}."
