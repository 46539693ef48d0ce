"""Tables, notes and an HTML page that compare several runs, or the checkpoints of one run."""

import math
from collections.abc import Mapping
from statistics import fmean

from ppl_callbacks.reporting import html, tables
from ppl_callbacks.reporting.tables import Cell, Table
from ppl_callbacks.results.comparison import compare, deduplicate_results
from ppl_callbacks.results.ranking import Leaderboard, RankedEntry, RunGroup, get_sort_key
from ppl_callbacks.results.result import Result

_FEW_DOCUMENTS_NOTE = "With so few documents, the errors hold for these documents only."


def find_best_step(results: Mapping[int, Result]) -> int | None:
    """Return the first step with the lowest score, or None if no loss is finite."""
    finite_steps = [step for step, result in results.items() if math.isfinite(result.loss)]
    return min(finite_steps, key=lambda step: get_sort_key(results[step]), default=None)


def build_checkpoint_table(results: Mapping[int, Result]) -> Table:
    """Return one run's checkpoints in order of step, each with a paired comparison against the best."""
    best_step, first_result = find_best_step(results), next(iter(results.values()))
    rows: list[list[Cell]] = []
    for step, result in results.items():
        comparison = compare(result if best_step is None else results[best_step], result, top=0)
        domain_scores = [result.domains[name].bpb for name in first_result.domains]
        choice_scores = [result.choice_accuracy] if result.questions else []
        scores = [result.bpb, result.bpb_stderr, *domain_scores, result.ppl, result.loss, *choice_scores]
        rows.append([step, *scores, comparison.delta_bpb, comparison.stderr, "best" if step == best_step else ""])
    domain_columns = [f"{name} bpb" for name in first_result.domains]
    choice_columns = ["choice accuracy"] if first_result.questions else []
    columns = ["step", "bpb", "stderr", *domain_columns, "ppl", "loss", *choice_columns, "behind", "behind stderr", ""]
    return Table("Checkpoints", columns, rows)


def build_checkpoint_notes(result: Result) -> list[str]:
    """Return the caveats about the held-out set that accompany the checkpoint table."""
    return tables.build_missing_bpb_notes(result) + ([_FEW_DOCUMENTS_NOTE] if result.stderr_unit == "block" else [])


def format_verdict(entry: RankedEntry, ranking: list[RankedEntry]) -> str:
    """Return the outcome of the significance test of `entry` against the best entry of `ranking`."""
    if not math.isfinite(entry.result.loss):
        return "not finite"
    if entry is ranking[0]:
        return "best"
    if math.isnan(entry.comparison.stderr):
        return "no error bar"
    return "worse" if entry.comparison.significant else "too close to call"


def build_ranking_table(leaderboard: Leaderboard) -> Table:
    """Return the ranking at the last common step, with each run's best score at any common step."""
    ranking, steps = leaderboard.ranking, leaderboard.steps
    rows = []
    for rank, entry in enumerate(ranking, 1):
        row = {"rank": rank, **_build_ranking_row(entry, ranking, leaderboard.confidence)}
        if len(steps) > 1:
            best_step, best_result = leaderboard.find_best_result(entry.name)
            row |= {"lowest": best_result.bpb, "at step": best_step}
        elif not steps and any(other.result.step is not None for other in ranking):
            row["step"] = "" if entry.result.step is None else entry.result.step
        rows.append(row)
    if len(steps) > 1:
        return _build_table(f"Ranked at step {steps[-1]:,}, the last of {len(steps)} in common", rows)
    return _build_table(f"Ranked at step {steps[0]:,}, the only one in common" if steps else "Ranked", rows)


def build_leaderboard_notes(leaderboard: Leaderboard) -> list[str]:
    """Return the caveats that accompany the ranking."""
    best, *others = ranking = leaderboard.ranking
    single_seed_names = [entry.name for entry in ranking if entry.comparison.runs[1] == 1]
    notes = []
    if len(single_seed_names) == len(ranking):
        scope = "these two checkpoints" if len(ranking) == 2 else "these checkpoints"
        notes.append(f"With one result a side, this speaks of {scope} alone. Another seed may rank them otherwise.")
        if len(ranking) > 2:  # the shell may have expanded the globs
            notes.append("To pool the seeds of a recipe, name them with one glob in quotes.")
    elif single_seed_names:
        notes.append(
            f"One seed only: {', '.join(single_seed_names)}. Against several seeds it is taken to have their spread. "
            "Against another lone one, the verdict speaks of those two checkpoints alone."
        )
    if len(ranking) > 2:
        notes.append("The intervals are widened to hold for all pairs at once.")
    if any(entry.comparison.stderr_unit == "block" for entry in others):
        notes.append(_FEW_DOCUMENTS_NOTE)
    if any(entry.comparison.delta_ppl is None for entry in others):
        notes.append("Perplexities do not compare: the fingerprints differ.")
    for entry in others:
        for setting, (best_value, value) in entry.comparison.differences.items():
            notes.append(f"{setting} differs: {best_value} and {value} ({best.name} and {entry.name})")
    for group in leaderboard.groups:
        if len(deduplicate_results(results := group.get_results(leaderboard.last_step))) < len(results):
            notes.append(
                f"{group.name} has runs with exactly the same score, which count as one. Give each its own seed: "
                "in the HF Trainer, `seed` of TrainingArguments overrides an earlier set_seed."
            )
        if group.by_step and max(group.by_step) > leaderboard.steps[-1]:
            notes.append(f"{group.name} goes on to step {max(group.by_step):,}.")
    return notes


def render_leaderboard_page(leaderboard: Leaderboard) -> str:
    """Return a page with the ranking, the curves, each run's change by domain, and the ranking at each common step."""
    best, *others = leaderboard.ranking
    sections = [
        html.render_table(build_ranking_table(leaderboard)),
        *map(html.render_paragraph, build_leaderboard_notes(leaderboard)),
        _render_curves_section(leaderboard),
    ]
    if best.result.domains:
        sections += [
            html.render_table(tables.build_change_table(entry.comparison, f"From {best.name} to {entry.name}"))
            for entry in others
        ]
    if len(leaderboard.steps) > 1:
        rows = [
            {"step": step, **_build_ranking_row(entry, ranking, leaderboard.confidence)}
            for step, ranking in leaderboard.by_step.items()
            for entry in ranking
        ]
        sections.append(html.render_table(_build_table("At each common step", rows)))
    return html.render_page("Runs compared", sections)


def _build_ranking_row(entry: RankedEntry, ranking: list[RankedEntry], confidence: float) -> dict[str, Cell]:
    comparison, level = entry.comparison, f"{confidence * 100:g}%"
    row: dict[str, Cell] = {"run": entry.name, "seeds": comparison.runs[1], "bpb": entry.result.bpb}
    if _has_multiple_seeds(ranking):
        row["spread"] = comparison.spread[1]
    if all(other.comparison.delta_ppl is not None for other in ranking):
        row["ppl"] = entry.result.ppl
    low, high = comparison.interval
    delta_cells = {"behind": comparison.delta_bpb, f"{level} low": low, f"{level} high": high}
    row |= dict.fromkeys(delta_cells, "") if entry is ranking[0] else delta_cells
    return row | {"verdict": format_verdict(entry, ranking)}


def _build_table(title: str, rows: list[dict[str, Cell]]) -> Table:
    return Table(title, list(rows[0]), [list(row.values()) for row in rows])


def _has_multiple_seeds(ranking: list[RankedEntry]) -> bool:
    return any(entry.comparison.runs[1] > 1 for entry in ranking)


def _build_series(group: RunGroup, endpoint_steps: list[int]) -> html.Series:
    """Return the mean and range of the seeds by step. A fixed model is a horizontal line between `endpoint_steps`."""
    results_by_step = group.by_step or dict.fromkeys(endpoint_steps, group.fixed)
    bpb_by_step = {
        step: [result.bpb for result in deduplicate_results(results)] for step, results in results_by_step.items()
    }
    band = [(step, min(values), max(values)) for step, values in bpb_by_step.items()]
    return html.Series(group.name, [(step, fmean(values)) for step, values in bpb_by_step.items()], band)


def _render_curves_section(leaderboard: Leaderboard) -> str:
    steps = sorted(step for group in leaderboard.groups for step in group.by_step)
    if not steps:
        return ""
    series_list = [_build_series(group, [steps[0], steps[-1]]) for group in leaderboard.groups]
    chart = html.render_line_chart(series_list, "optimizer step")
    caption = html.render_paragraph("Lines are the means of the seeds, and bands their range.", muted=True)
    return chart and f"<h2>Bits per byte</h2>{chart}{caption if _has_multiple_seeds(leaderboard.ranking) else ''}"
