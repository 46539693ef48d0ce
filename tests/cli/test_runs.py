"""`ppl-callbacks eval` on a directory of checkpoints."""

import json
import shutil
from pathlib import Path

import pytest

from ppl_callbacks import Result, evaluate
from ppl_callbacks.cli import loading, main
from ppl_callbacks.scoring import evaluator
from tests.support import tiny
from tests.support.page import ReportParser
from tests.support.ranks import run_python
from tests.support.training import (
    HELDOUT,
    WINDOW,
    LogitScaleSchedule,
    create_hf_trainer,
    create_ppl_callback,
    set_logit_scale,
)

COMMAND = ["eval", "out", "valid.jsonl", "--window", str(WINDOW), "--output", "results"]


@pytest.fixture(autouse=True)
def expected_curve(tokenizer, capsys):
    """Train with checkpoints at steps 4, 8 and 12, of which 8 is the best. Return the callback's bpb by step."""
    Path("valid.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in HELDOUT))
    callback = create_ppl_callback("hf", every_n_steps=4, on_start=False, results_dir="live")
    trainer = create_hf_trainer([LogitScaleSchedule(*[2] * 4, *[1] * 4, 3), callback], 12, lr=0, save_steps=4)
    trainer.processing_class = tokenizer
    trainer.train()
    capsys.readouterr()
    return {point.step: point.bpb for point in callback.monitor.curve}


@pytest.fixture
def recorded_calls(monkeypatch):
    """Wrap two functions, and return the first argument of each call by function name."""
    first_arguments = {"build_heldout_dataset": [], "load_model": []}

    def record_calls(module, name):
        original = getattr(module, name)
        monkeypatch.setattr(
            module, name, lambda *args, **kwargs: first_arguments[name].append(args[0]) or original(*args, **kwargs)
        )

    record_calls(evaluator, "build_heldout_dataset")
    record_calls(loading, "load_model")
    return first_arguments


def load_saved_curve():
    return {result.step: result.bpb for result in map(Result.load, Path("results").glob("*.json"))}


def parse_table_rows(output):
    return [line.split() for line in output.splitlines() if line.split()[0].isdigit()]


def test_eval_reproduces_callback_curve(expected_curve, recorded_calls, capsys):
    assert main([*COMMAND, "--report", "page.html"]) == 0
    table = parse_table_rows(capsys.readouterr().out)
    assert [row[:2] for row in table] == [[str(step), f"{expected_curve[step]:.4f}"] for step in (4, 8, 12)]
    assert [row[0] for row in table if row[-1] == "best"] == ["8"]
    assert load_saved_curve() == pytest.approx(expected_curve) and len(recorded_calls["build_heldout_dataset"]) == 1
    (line,) = ReportParser("page.html").lines
    assert [x for x, _ in line] == sorted(x for x, _ in line) and max(line, key=lambda point: point[1]) == line[1]
    assert main(["compare", "live", "results", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["delta_bpb"] == pytest.approx(0, abs=1e-6)


def test_second_eval_scores_only_new_or_changed_checkpoints(expected_curve, recorded_calls, tokenizer, capsys):
    shutil.move("out/checkpoint-12", "later")
    assert main(COMMAND) == 0
    shutil.move("later", "out/checkpoint-12")
    shutil.rmtree("out/checkpoint-4")  # as save_total_limit does
    Path("out/checkpoint-8/optimizer.pt").unlink()
    Path("out").rename("moved")
    recorded_calls["load_model"].clear()
    capsys.readouterr()
    command = ["eval", "moved", *COMMAND[2:], "--json"]
    assert main(command) == 0
    assert [Path(source).name for source in recorded_calls["load_model"]] == ["checkpoint-12"]
    output = json.loads(capsys.readouterr().out)
    assert {result["step"]: result["bpb"] for result in output["results"]} == pytest.approx(expected_curve)
    assert output["best_step"] == 8

    retrained = set_logit_scale(tiny.create_gpt2(), 0.5)
    retrained.save_pretrained("moved/checkpoint-12")
    assert main(command) == 0
    assert load_saved_curve()[12] == pytest.approx(evaluate(retrained, HELDOUT, tokenizer, window=WINDOW).bpb)
    assert Result.load("results/earlier-1/step-12.json").bpb == pytest.approx(expected_curve[12])


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ([*COMMAND, "--stride", "3"], "other settings"),
        ([*COMMAND, "--dtype", "bfloat16"], "precision float32"),
        (["eval", "other", *COMMAND[2:]], "did not write for"),
        ([*COMMAND[:-1], "live"], "did not write for"),
        ([*COMMAND[:-1], "one.json"], "must be a directory"),
    ],
)
def test_results_of_other_run_or_settings_are_rejected_and_kept(arguments, expected_message, expected_curve, capsys):
    tiny.create_gpt2(1).save_pretrained("other/checkpoint-4")
    assert main(COMMAND) == 0 and main(arguments) == 1
    assert expected_message in capsys.readouterr().err and load_saved_curve() == pytest.approx(expected_curve)


def test_truncated_checkpoint_is_reported_and_others_are_scored(expected_curve, capsys):
    Path("out/checkpoint-2").mkdir()
    weights = Path("out/checkpoint-8/model.safetensors")
    weights.write_bytes(weights.read_bytes()[:-99])
    assert main(["eval", "out", "valid.jsonl", "--output", "results"]) == 1
    output = capsys.readouterr()
    assert [row[0] for row in parse_table_rows(output.out)] == ["4", "12"] and sorted(load_saved_curve()) == [4, 12]
    assert "2 of 4 checkpoints failed to load: checkpoint-2, checkpoint-8" in output.err
    Path("out/checkpoint-4/model.safetensors").write_bytes(b"")  # its saved result is now stale
    assert main(["eval", "out", "valid.jsonl", "--output", "results"]) == 1
    assert [row[0] for row in parse_table_rows(capsys.readouterr().out)] == ["12"]


def test_domain_columns_are_stable_when_argument_order_changes(capsys):
    Path("b.txt").write_text(tiny.generate_texts(1, seed=9)[0])
    shutil.move("out/checkpoint-12", "later")
    assert main(["eval", "out", "a=valid.jsonl", "b=b.txt", "--output", "results"]) == 0
    shutil.move("later", "out/checkpoint-12")
    assert main(["eval", "out", "b=b.txt", "a=valid.jsonl", "--output", "results"]) == 0
    domains = Result.load("results/step-12.json").domains
    assert parse_table_rows(capsys.readouterr().out)[-1][3:5] == [f"{domains[name].bpb:.4f}" for name in "ab"]


def test_json_output_selects_final_model_in_run_directory(model, tokenizer):
    model.save_pretrained("out")
    tokenizer.save_pretrained("out")
    assert main(["eval", "out", "valid.jsonl", "--output", "final.json"]) == 0
    assert Result.load("final.json") == evaluate(model, HELDOUT, tokenizer)
    assert main(["eval", "out/checkpoint-8", "valid.jsonl", "--output", "one.json"]) == 0
    result = Result.load("one.json")
    assert (result.step, result.model, result.precision) == (8, "out/checkpoint-8", "float32")


def test_report_contains_heldout_text_only_with_log_text():
    for flags in ([], ["--log-text"]):  # on the second call, every checkpoint already has a result
        assert main([*COMMAND, "--report", "page.html", *flags]) == 0
        assert (HELDOUT[0][:20] in ReportParser("page.html").text) == bool(flags)


def test_best_checkpoint_prints_note_when_run_settings_differ(expected_curve, capsys):
    command = ["eval", "out/best-heldout", "valid.jsonl"]
    assert main([*command, "--window", str(WINDOW)]) == 0
    assert "is not comparable" not in capsys.readouterr().out
    assert main(command) == 0
    assert f"The run's bpb of {expected_curve[8]:.4f} for these weights is not comparable" in capsys.readouterr().out


def test_compare_rejects_tokenized_rows_against_source_file_with_advice(model, tokenizer, capsys):
    rows = [{"input_ids": ids} for ids in tokenizer(HELDOUT).input_ids]
    result = evaluate(model, rows, tokenizer)
    result.save("rows.json")
    assert main(["compare", "rows.json", "live"]) == 1
    error = capsys.readouterr().err
    assert f"{result.bytes:,}" in error and "score both runs with `ppl-callbacks eval`" in error


def test_eval_under_torchrun_reproduces_callback_curve(expected_curve):
    assert run_python("-m", "ppl_callbacks", *COMMAND, ranks=2).count("best") == 1
    assert load_saved_curve() == pytest.approx(expected_curve, rel=1e-6)
