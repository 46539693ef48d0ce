"""No output overwrites an input, another output, or a file that the library did not write."""

import json
import os
from pathlib import Path

import pytest

from ppl_callbacks import Monitor, Result, evaluate
from ppl_callbacks.cli import main
from tests.support import tiny
from tests.support.training import create_ppl_callback, fit_with_framework

INPUT_PATH_ALIASES = [
    "valid.json",
    "./model/../valid.json",
    "{cwd}/valid.json",
    "symlink.json",
    "hardlink.json",
    "here/valid.json",
]


@pytest.fixture(autouse=True)
def assert_files_unchanged(model, tokenizer, texts):
    model.save_pretrained("model")
    tokenizer.save_pretrained("model")
    Path("valid.json").write_text(json.dumps(texts))
    os.symlink("valid.json", "symlink.json")
    os.link("valid.json", "hardlink.json")
    os.symlink(".", "here")
    for name in ("a.json", "b.json"):
        evaluate(model, texts, tokenizer).save(name)
    expected = {path: path.read_bytes() for path in [*Path().glob("*.json"), *Path("model").iterdir()]}
    yield
    assert {path: path.read_bytes() for path in expected} == expected


def create_monitor(data="valid.json", **options):
    return Monitor(data, tiny.get_tokenizer(), window=16, every_n_steps=1, **options)


@pytest.mark.parametrize("path_alias", INPUT_PATH_ALIASES)
def test_output_equal_to_input_is_rejected(path_alias, capsys):
    path = path_alias.format(cwd=Path.cwd())
    for flag in ("--output", "--report"):
        assert main(["eval", "model", "valid.json", flag, path]) == 1
        assert "would overwrite the input" in capsys.readouterr().err
    with pytest.raises(ValueError, match="would overwrite the input"):
        create_monitor(report=path)


@pytest.mark.parametrize(
    "command",
    [
        "compare a.json b.json --report b.json",
        "compare a.json b.json --report here/a.json",
        "eval model valid.json --output model/config.json",
        "eval model valid.json --report model/tokenizer.json",
    ],
)
def test_command_rejects_output_over_other_file(command, capsys):
    assert main(command.split()) == 1
    captured = capsys.readouterr()
    assert "would overwrite a file that is not a" in captured.err and not captured.out


def test_python_writers_reject_file_of_other_kind(model, texts):
    monitor = create_monitor(texts)
    monitor.step(model, 0)
    for write_file in (monitor.result.save, monitor.write_report, lambda path: create_monitor(texts, report=path)):
        with pytest.raises(FileExistsError, match=r"valid\.json"):
            write_file("valid.json")


def test_earlier_output_or_empty_file_is_replaced():
    Path("result.out").touch()
    for window in ("8", "16"):
        assert (
            main(["eval", "model", "valid.json", "--window", window, "--output", "result.out", "--report", "a.html"])
            == 0
        )
    assert Result.load("result.out").settings.window == 16
    with pytest.raises(ValueError, match="would overwrite the input"):
        create_monitor("a.html", report="a.html")


@pytest.mark.parametrize("report", ["new", "here/new", "new/inner.html"])
def test_command_rejects_report_equal_to_output(report, capsys):
    assert main(["eval", "model", "valid.json", "--output", "new", "--report", report]) == 1
    assert "would both write" in capsys.readouterr().err and not Path("new").exists()


@pytest.mark.parametrize("report", ["results", "results/step-3.json"])
def test_report_inside_results_is_rejected(report):
    with pytest.raises(ValueError, match="would both write"):
        create_monitor(report=report, results_dir="results")


@pytest.mark.parametrize("framework", ["lightning", "hf"])
def test_two_callbacks_with_one_report_are_rejected(framework):
    callbacks = [
        create_ppl_callback(framework, name="first", report="a.html"),
        create_ppl_callback(framework, name="second", report="here/a.html"),
    ]
    with pytest.raises(ValueError, match="report of 'first' and report of 'second' would both write"):
        fit_with_framework(framework, callbacks, 2)
    assert not Path("a.html").exists()


def test_two_monitors_with_one_report_are_rejected():
    first = create_monitor(name="first", report="a.html")
    with pytest.raises(ValueError, match="would both write"):
        create_monitor(name="second", report="a.html")
    first.finish()
    create_monitor(name="second", report="a.html").finish()
