"""`ppl-callbacks compare`: rank result files, result directories, and globs of either."""

import glob
import json
import os
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import asdict
from itertools import combinations
from pathlib import Path
from typing import Any

from ppl_callbacks.config import validate_local_path
from ppl_callbacks.logging import escape_control_characters
from ppl_callbacks.reporting import leaderboard, tables
from ppl_callbacks.reporting.html import write_page
from ppl_callbacks.reporting.tables import describe_settings, format_table
from ppl_callbacks.results.comparison import Comparison, compare, validate_seed_group
from ppl_callbacks.results.outputs import list_step_files, validate_replaceable
from ppl_callbacks.results.ranking import Leaderboard, RankedEntry, RunGroup
from ppl_callbacks.results.result import Result
from ppl_callbacks.results.statistics import encode_json_float


def run_command(options: Namespace) -> None:
    """Rank the run groups. For exactly two, also report the full comparison from the first to the second."""
    validate_local_path("--report", options.report)
    if options.report:
        validate_replaceable("--report", options.report, "report")
    board = Leaderboard(_load_run_groups([options.first, *options.others]), options.confidence)
    notes, comparison = leaderboard.build_leaderboard_notes(board), None
    if len(board.groups) == 2:
        before, after = (group.get_results(board.last_step) for group in board.groups)
        comparison = compare(before, after, confidence=options.confidence)
    if options.report:
        write_page(options.report, leaderboard.render_leaderboard_page(board))
    if options.json:
        output = {} if comparison is None else _serialize_comparison(comparison)
        steps = [{"step": step, "ranking": _serialize_ranking(ranking)} for step, ranking in board.by_step.items()]
        output |= {"ranking": _serialize_ranking(board.ranking), "steps": steps, "notes": notes}
        print(json.dumps(output, indent=2))
        return
    print(format_table(leaderboard.build_ranking_table(board)), *map(escape_control_characters, notes), sep="\n")
    if comparison is not None:
        _print_comparison(comparison, " to ".join(group.name for group in board.groups))


def _load_run_groups(arguments: Sequence[str]) -> list[RunGroup]:
    """Return one group per argument. A repeated argument gets a numeric suffix, so that names are unique."""
    paths = {argument: _expand_argument(argument) for argument in arguments}
    _validate_disjoint_runs(paths)
    groups = []
    for index, argument in enumerate(arguments):
        repeat_count = arguments[:index].count(argument)
        name = f"{argument} ({repeat_count + 1})" if repeat_count else argument
        groups.append(_load_run_group(name, paths[argument]))
    return groups


def _expand_argument(argument: str) -> list[Path]:
    matches = [argument] if os.path.exists(argument) else glob.glob(os.path.expanduser(argument), recursive=True)
    if not matches:
        raise FileNotFoundError(f"No file or directory at {argument!r}.")
    # Deduplicate by real path, so that a symlink such as `latest` does not count as another seed.
    return list({Path(match).resolve(): Path(match) for match in sorted(matches)}.values())


def _validate_disjoint_runs(paths: dict[str, list[Path]]) -> None:
    """Raise if two groups share a run: the error over seeds assumes independence. A single run may be repeated."""
    for (first, first_paths), (second, second_paths) in combinations(paths.items(), 2):
        real_paths = {path.resolve() for path in second_paths}
        shared_paths = [path for path in first_paths if path.resolve() in real_paths]
        if shared_paths and max(len(first_paths), len(second_paths)) > 1:
            raise ValueError(
                f"{first} and {second} both match {shared_paths[0]}. A run can be a seed of only one argument."
            )


def _load_run_group(name: str, paths: list[Path]) -> RunGroup:
    directories = [path for path in paths if path.is_dir()]
    if not directories:
        _validate_one_step_per_run(name, paths)
        return RunGroup(name, fixed=_load_seed_results(name, paths))
    if len(directories) < len(paths):
        raise ValueError(f"{name} matches both files and directories. End it with / to match only the directories.")
    runs = [_find_step_files(directory) for directory in directories]
    steps = [step for step in runs[0] if all(step in run for run in runs)]
    if not steps:
        raise ValueError(f"The seeds in {name} have no step in common. Pass one result file per seed instead.")
    return RunGroup(name, by_step={step: _load_seed_results(name, [run[step] for run in runs]) for step in steps})


def _find_step_files(directory: Path) -> dict[int, Path]:
    """Return the result file of each step, or raise if `directory` has none."""
    if files := list_step_files(directory):
        return files
    if subdirectory := next((path for path in sorted(directory.iterdir()) if list_step_files(path)), None):
        advice = f"Pass a run inside it, such as {subdirectory}, or a quoted glob of one configuration's seeds."
    else:
        advice = "Pass a callback's results_dir, or the --output directory of `eval` on a run."
    raise ValueError(f"{directory} contains no step-<n>.json. {advice}")


def _validate_one_step_per_run(name: str, paths: list[Path]) -> None:
    for directory in {path.parent for path in paths}:
        if len(set(paths) & set(list_step_files(directory).values())) > 1:
            raise ValueError(
                f"{name} matches several steps of one run, which are not seeds. Pass the directory {directory}."
            )


def _load_seed_results(name: str, files: list[Path]) -> list[Result]:
    """Return the results in `files`. If they are not comparable, the error names one file per fingerprint."""
    results = [Result.load(file) for file in files]
    try:
        validate_seed_group(results)
    except ValueError as error:
        pairs = zip(files, results, strict=True)
        descriptions = {result.fingerprint: f"{file} has {describe_settings(result)}" for file, result in pairs}
        raise ValueError(f"{name}: {error} {'; '.join(descriptions.values())}.") from error
    return results


def _print_comparison(comparison: Comparison, group_names: str) -> None:
    print("\n" + format_table(tables.build_change_table(comparison, f"Change in bits per byte from {group_names}")))
    for title, documents in (("Worsened most", comparison.worsened), ("Improved most", comparison.improved)):
        if documents:
            print("\n" + format_table(tables.build_document_table(title, documents, {})))


def _serialize_ranking(ranking: list[RankedEntry]) -> list[dict[str, Any]]:
    return [
        {
            "name": entry.name,
            "seeds": entry.comparison.runs[1],
            "bpb": encode_json_float(entry.result.bpb),
            "spread": encode_json_float(entry.comparison.spread[1]),
            "behind": encode_json_float(entry.comparison.delta_bpb),
            "interval": None
            if entry is ranking[0]
            else [encode_json_float(bound) for bound in entry.comparison.interval],
            "verdict": leaderboard.format_verdict(entry, ranking),
            "differences": entry.comparison.differences,
        }
        for entry in ranking
    ]


def _serialize_comparison(comparison: Comparison) -> dict[str, Any]:
    return {
        "delta_bpb": encode_json_float(comparison.delta_bpb),
        "stderr": encode_json_float(comparison.stderr),
        "stderr_unit": comparison.stderr_unit,
        "interval": [encode_json_float(bound) for bound in comparison.interval],
        "significant": comparison.significant,
        "runs": comparison.runs,
        "delta_ppl": comparison.delta_ppl and encode_json_float(comparison.delta_ppl),
        "differences": comparison.differences,
        "domains": {name: _serialize_comparison(domain) for name, domain in comparison.domains.items()},
        "worsened": [asdict(document) for document in comparison.worsened],
        "improved": [asdict(document) for document in comparison.improved],
    }
