"""The command's subcommands, flags and error messages."""

import json
from dataclasses import fields
from pathlib import Path

import pytest

from ppl_callbacks import Corpus, Result, compare, evaluate
from ppl_callbacks.cli import main
from tests.support import tiny
from tests.support.ranks import run_python

DATA = {"a": "a.jsonl", "b": "b.txt"}
DOMAIN_ARGUMENTS = [f"{name}={path}" for name, path in DATA.items()]


@pytest.fixture(autouse=True)
def input_files(tokenizer, texts):
    for seed in (0, 1):
        tiny.create_gpt2(seed).save_pretrained(f"model{seed}")
        tokenizer.save_pretrained(f"model{seed}")
    Path("a.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in texts))
    Path("b.txt").write_text("\n".join(tiny.generate_texts(30)))


def test_eval_and_compare_match_python_api(tokenizer, capsys):
    before, after = (evaluate(tiny.create_gpt2(seed), DATA, tokenizer) for seed in (0, 1))
    assert main(["eval", "model0", *DOMAIN_ARGUMENTS, "--output", "0.json", "--report", "page.html"]) == 0
    assert f"{before.bpb:.4f}" in capsys.readouterr().out and f"{before.bpb:.4f}" in Path("page.html").read_text()
    assert Result.load("0.json") == before
    assert main(["eval", "model1", *DOMAIN_ARGUMENTS, "--output", "1.json", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["domains"]["b"]["bpb"] == after.domains["b"].bpb
    assert main(["compare", "0.json", "1.json", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["interval"] == list(compare(before, after).interval)
    assert main(["compare", "0.json", "1.json"]) == 0
    assert f"{after.bpb - before.bpb:+.4f}" in capsys.readouterr().out


def test_eval_under_torchrun_matches_single_process(model, tokenizer):
    output = run_python("-m", "ppl_callbacks", "eval", "model0", *DOMAIN_ARGUMENTS, "--output", "result.json", ranks=2)
    assert output.count("(all)") == 1
    assert Result.load("result.json").bpb == pytest.approx(evaluate(model, DATA, tokenizer).bpb, rel=1e-6)


def test_overlap_lists_leaked_document(texts, capsys):
    Path("train.txt").write_text(texts[2])
    assert main(["overlap", "a.jsonl", "b.txt", "train.txt", "--tokenizer", "model0"]) == 0
    assert capsys.readouterr().out.splitlines()[-1].split() == ["a.jsonl:3", "1.0000"]


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["eval", "model0", "missing.txt"], "No file at 'missing.txt'"),
        (["eval", "model0", "b.txt", "a=a.jsonl"], "Name every domain"),
        (["eval", "model0", "b.txt", "--window", "99"], "context limit"),
        (["eval", "model0", "b.txt", "--output", "model1"], "Cannot write"),
        (["eval", "no_tokenizer", "b.txt"], "--tokenizer"),
        (["eval", "model0", "model1", "b.txt"], "model1 is a model, not data"),
        (["compare", "a.jsonl", "a.jsonl"], "cannot be read as a result"),
    ],
)
def test_error_is_printed_on_one_line(arguments, expected_message, capsys):
    tiny.create_gpt2().save_pretrained("no_tokenizer")
    capsys.readouterr()
    assert main(arguments) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert expected_message in line


@pytest.mark.parametrize(
    ("arguments", "expected_suffix"),
    [
        (["d.bin"], "On the command line, dtype= is --token-dtype."),
        (["c.jsonl"], "On the command line, column= is --column."),
        (["b.txt", "--window", "99"], "On the command line, window= is --window."),
        (["window/stride=3.txt"], "No file at 'window/stride=3.txt'."),
    ],
)
def test_error_maps_python_keyword_to_flag(arguments, expected_suffix, capsys):
    tiny.create_training_rows().numpy().astype("uint16").tofile("d.bin")
    Path("c.jsonl").write_text(json.dumps({"body": "words", "title": "more"}))
    assert main(["eval", "model0", *arguments]) == 1
    assert capsys.readouterr().err.strip().endswith(expected_suffix)


def test_corpus_flags_apply_only_to_compatible_sources(texts, tokenizer):
    Path("c.jsonl").write_text("\n".join(json.dumps({"body": text}) for text in texts))
    tiny.create_training_rows().numpy().astype("uint16").tofile("d.bin")
    flags = ["--column", "body", "--token-dtype", "uint16", "--output", "out.json"]
    assert main(["eval", "model0", "b=b.txt", "c=c.jsonl", "d=d.bin", *flags]) == 0
    data = {"b": "b.txt", "c": texts, "d": tiny.create_training_rows().flatten()}
    assert Result.load("out.json").bpb == pytest.approx(evaluate(tiny.create_gpt2(), data, tokenizer).bpb)
    assert main(["eval", "model0", "b.txt", "--column", "body"]) == 1
    assert main(["eval", "model0", "b=b.txt", "d=d.bin", "--column", "body", "--token-dtype", "uint16"]) == 1


def test_every_corpus_option_has_flag(capsys):
    with pytest.raises(SystemExit):
        main(["eval", "--help"])
    names = [field.name.replace("dtype", "token_dtype") for field in fields(Corpus)[1:]]
    help_text = capsys.readouterr().out
    assert [name for name in names if f"--{name.replace('_', '-')}" not in help_text] == []


def test_column_flags_and_split_at_eos_match_corpus_options(model, tokenizer, texts):
    rows = [{"q": text[:9], "a": text[9:], "meta": {"kind": f"k{i % 2}"}} for i, text in enumerate(texts)]
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    flags = ["--prompt-column", "q", "--completion-column", "a", "--domain-column", "meta.kind"]
    assert main(["eval", "model0", "rows.jsonl", *flags, "--output", "out.json"]) == 0
    corpus = Corpus(rows, prompt_column="q", completion_column="a", domain_column="meta.kind")
    assert Result.load("out.json") == evaluate(model, corpus, tokenizer)

    ids = [{"input_ids": [5, 6, 7, tokenizer.eos_token_id, 8, 9, 10]}]
    Path("ids.jsonl").write_text(json.dumps(ids[0]))
    assert main(["eval", "model0", "a=a.jsonl", "ids=ids.jsonl", "--split-at-eos", "--output", "out.json"]) == 0
    assert Result.load("out.json").domains["ids"].bpb == pytest.approx(
        evaluate(model, Corpus(ids, split_at_eos=True), tokenizer).bpb
    )
