"""`ppl-callbacks compare` on result files, seeds and runs."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from ppl_callbacks import Evaluator, Result, compare, evaluate
from ppl_callbacks.cli import main
from tests.support import tiny
from tests.support.page import ReportParser
from tests.support.training import set_logit_scale

# Each run's model degradation by step. Its seeds add 0, 0.01 and 0.02.
DEGRADATION_BY_RUN = {
    "fast": {0: 3, 5: 1, 10: 2},
    "slow": {0: 3, 5: 2.5, 10: 1.5, 15: 1.2},
    "twin": {0: 3, 2: 2, 5: 2, 10: 1.505},
}


@pytest.fixture(autouse=True)
def result_directories(model, tokenizer, texts):
    evaluator = Evaluator({"a": texts, "b": tiny.generate_texts(9)}, tokenizer, window=16)
    for name, curve in DEGRADATION_BY_RUN.items():
        for seed in range(3):
            for step, degradation in curve.items():
                result = evaluator(set_logit_scale(model, degradation + seed / 100))
                replace(result, step=step).save(f"{name}-{seed}/step-{step}.json")


def load_seed_results(name, step):
    return [Result.load(f"{name}-{seed}/step-{step}.json") for seed in range(3)]


def run_compare(capsys, *arguments):
    assert main(["compare", *arguments]) == 0
    return capsys.readouterr().out


def test_seed_groups_are_ranked_at_common_steps(capsys):
    output = json.loads(run_compare(capsys, "fast-*", "slow-*", "twin-*", "--json"))
    verdicts = [(entry["name"], entry["seeds"], entry["verdict"]) for entry in output["ranking"]]
    assert verdicts == [("slow-*", 3, "best"), ("twin-*", 3, "too close to call"), ("fast-*", 3, "worse")]
    bonferroni_comparison = compare(
        load_seed_results("slow", 10), load_seed_results("fast", 10), confidence=1 - 0.05 / 3
    )
    assert output["ranking"][2]["interval"] == pytest.approx(bonferroni_comparison.interval)
    assert [(point["step"], point["ranking"][0]["name"]) for point in output["steps"][1:]] == [
        (5, "fast-*"),
        (10, "slow-*"),
    ]

    title, _, *lines = run_compare(capsys, "fast-*", "slow-*", "twin-*").splitlines()
    assert title == "Ranked at step 10, the last of 3 in common"
    assert [line.split()[:2] for line in lines[:3]] == [["1", "slow-*"], ["2", "twin-*"], ["3", "fast-*"]]
    assert lines[2].split()[-2:] == [f"{sum(r.bpb for r in load_seed_results('fast', 5)) / 3:.4f}", "5"]  # its minimum
    assert "slow-* goes on to step 15." in lines and not any("alone" in line for line in lines)


def test_interval_of_two_file_globs_matches_python_api(capsys):
    Path("slow-latest").symlink_to("slow-0")
    output = json.loads(run_compare(capsys, "fast-*/step-5.json", "slow-*/step-15.json", "--json"))
    assert output["runs"] == [3, 3] and output["interval"] == list(
        compare(load_seed_results("fast", 5), load_seed_results("slow", 15)).interval
    )


def test_single_seed_comparison_prints_scope_note(capsys):
    assert "these two checkpoints alone" in run_compare(capsys, "fast-0/step-5.json", "slow-0/step-5.json")
    assert "these checkpoints alone" in run_compare(capsys, "fast-0", "slow-0", "twin-0")
    assert "One seed only: fast-0." in run_compare(capsys, "fast-0", "slow-*")
    assert "too close to call" in run_compare(capsys, "fast-0", "fast-0")


def test_shell_expanded_globs_print_quoting_hint(capsys):
    assert "one glob in quotes" in run_compare(capsys, "fast-0", "fast-1", "slow-0", "slow-1")
    assert "one glob in quotes" not in run_compare(capsys, "fast-*", "slow-*", "twin-0")


def test_duplicate_seed_counts_once_and_shared_baseline_is_accepted(capsys):
    for seed in (1, 2):
        shutil.copy("fast-0/step-0.json", f"fast-{seed}")
    original = json.loads(run_compare(capsys, "fast-*", "slow-*", "--json"))
    shutil.copytree("fast-1", "fast-3")
    duplicated = json.loads(run_compare(capsys, "fast-*", "slow-*", "--json"))
    assert original["runs"] == duplicated["runs"] == [3, 3] and original["interval"] == duplicated["interval"]
    (note,) = set(duplicated["notes"]) - set(original["notes"])
    assert note.startswith("fast-* has runs with exactly the same score")


def test_error_names_seed_with_different_settings(model, tokenizer, texts, capsys):
    evaluate(model, texts, tokenizer, window=24).save("fast-1/step-5.json")
    assert main(["compare", "fast-*", "slow-*"]) == 1
    assert f"{Path('fast-1/step-5.json')} has window 24" in capsys.readouterr().err


def test_ranking_lists_precision_and_puts_diverged_run_last(model, tokenizer, texts, capsys):
    evaluate(model, texts, tokenizer).save("exact.json")
    evaluate(model.bfloat16(), texts, tokenizer).save("half.json")
    evaluate(set_logit_scale(model.float(), float("nan")), texts, tokenizer).save("nan.json")
    text = run_compare(capsys, "nan.json", "exact.json", "half.json")
    assert "precision differs" in text and "bfloat16" in text
    assert text.splitlines()[4].split()[:2] == ["3", "nan.json"] and text.splitlines()[4].endswith("not finite")


def test_report_overlays_curves_and_escapes_names(capsys):
    name = "<img src=x>\x1b[2J"
    Path("fast-0").rename(name)
    assert "\x1b" not in run_compare(capsys, name, "slow-*")
    run_compare(capsys, name, "slow-*", "twin-0/step-0.json", "--report", "page.html")
    page = ReportParser("page.html")
    assert [len(line) for line in page.lines] == [3, 4, 2] and "img" not in page.tags and name in page.text
    assert len({y for _, y in page.lines[2]}) == 1  # a fixed model is a horizontal line


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["fast-0/*.json", "slow-0"], "several steps of one run"),
        (["missing-*", "slow-0"], "No file or directory at 'missing-*'"),
        (["empty", "slow-0"], "contains no step-<n>.json"),
        ([".", "slow-0"], "Pass a run inside it, such as fast-0"),
        (["fast-*", "[ft]*-0/"], "both match fast-0"),
        (["./fast-1", "slow-*", "fast-*"], "both match fast-1"),
        (["late", "slow-0"], "no step in common: late has 99; slow-0 has 0, 5, 10, ..."),
        (["[ls]*", "fast-0"], "The seeds in [ls]* have no step in common"),
        (["e*", "slow-0"], "both files and directories"),
        (["else.json", "slow-0"], "different text"),
        (["fast-0", "slow-0", "twin-0", "--confidence", "95"], "confidence must lie"),
    ],
)
def test_invalid_arguments_print_cause(arguments, expected_message, model, tokenizer, texts, capsys):
    Path("empty").mkdir()
    load_seed_results("fast", 0)[0].save("late/step-99.json")
    evaluate(model, texts, tokenizer).save("else.json")
    assert main(["compare", *arguments]) == 1
    assert expected_message in capsys.readouterr().err
