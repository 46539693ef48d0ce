"""Multiple-choice questions and preference pairs."""

import json
import math
import random
from dataclasses import replace
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM

from ppl_callbacks import Corpus, Evaluator, Monitor, Result, evaluate
from ppl_callbacks.reporting.tables import build_domain_table
from tests.support import tiny
from tests.support.questions import generate_questions, score_questions
from tests.support.ranks import run_on_ranks
from tests.tokenization.test_chats import TEMPLATES, copy_with_template

ROWS = generate_questions(40)


def create_completion_row(row, index=None):
    return {"prompt": row["prompt"], "completion": row["choices"][row["answer"] if index is None else index]}


def compute_hits(rows, costs):
    """Return whether each row's answer has the lowest cost. `costs` covers every choice of every row."""
    costs = iter(costs)
    costs_by_row = [[next(costs) for _ in row["choices"]] for row in rows]
    return [row_costs.pop(row["answer"]) < min(row_costs) for row, row_costs in zip(rows, costs_by_row, strict=True)]


def get_choice_counts(result):
    return result.questions, result.correct_choices, result.correct_choices_norm


def compute_expected_counts(model, rows, tokenizer, **options):
    completion_rows = [create_completion_row(row, index) for row in rows for index in range(len(row["choices"]))]
    scores = Evaluator(completion_rows, tokenizer, **{"window": 64} | options).token_scores(model)
    totals = [score.nats.sum() for score in scores]
    nats_per_byte = [score.nats.sum() / score.num_bytes.sum() for score in scores]
    return len(rows), sum(compute_hits(rows, totals)), sum(compute_hits(rows, nats_per_byte))


@pytest.mark.parametrize("space_in_prompt", [False, True])
def test_choice_accuracy_matches_lm_eval(model, tokenizer, space_in_prompt):
    rows = ROWS
    if space_in_prompt:  # the space merges into the first token of some choices, and is a separate token for others
        rows = []
        for row in ROWS:
            first, *others = (choice[1:] for choice in row["choices"])
            rows.append(row | {"prompt": row["prompt"] + " ", "choices": ["!" + first, *others]})
    pairs = [(row["prompt"], choice) for row in rows for choice in row["choices"]]
    harness = HFLM(model.eval(), tokenizer=tokenizer, max_length=64, batch_size=8)
    scores = harness.loglikelihood([Instance("loglikelihood", {}, pair, 0) for pair in pairs], disable_tqdm=True)
    nats = np.array([-score for score, _ in scores])
    sizes = [len(choice.encode()) + space_in_prompt for _, choice in pairs]
    result = evaluate(model, rows, tokenizer, bos="none")
    for name, expected in (
        ("choice_accuracy", compute_hits(rows, nats)),
        ("choice_accuracy_norm", compute_hits(rows, nats / sizes)),
    ):
        assert 0 < getattr(result, name) == pytest.approx(np.mean(expected))
        assert getattr(result, f"{name}_stderr") == pytest.approx(np.std(expected, ddof=1) / math.sqrt(len(rows)))
    completions = evaluate(model, [create_completion_row(row) for row in rows], tokenizer, bos="none")
    assert (result.nats, result.tokens) == (pytest.approx(completions.nats), completions.tokens)


@pytest.mark.parametrize("options", [{"window": 64}, {"window": 6, "bos": "window"}])
def test_mixed_set_matches_equivalent_completion_rows(model, tokenizer, texts, options):
    def create_domains(rows):
        return {"mixed": [*texts[:3], *rows[:25], *texts[3:6]], "prose": texts[6:], "quiz": rows[25:]}

    mixed, completions = (
        Evaluator(create_domains(rows), tokenizer, **options).score(model)
        for rows in (ROWS, [*map(create_completion_row, ROWS)])
    )
    for name in ("nats", "bpb", "bpb_stderr", "tokens", "bytes", "words", "accuracy", "completions", "bpb_by_context"):
        assert getattr(mixed.result, name) == pytest.approx(getattr(completions.result, name), rel=1e-4)
    for document, expected in zip(mixed.split_by_document(), completions.split_by_document(), strict=True):
        assert document.nats == pytest.approx(expected.nats, abs=1e-4)
    assert mixed.heldout.num_input_tokens == completions.heldout.num_input_tokens
    assert mixed.result.text_fingerprint == completions.result.text_fingerprint
    assert mixed.result.fingerprint != completions.result.fingerprint
    assert get_choice_counts(mixed.result) == compute_expected_counts(model, ROWS, tokenizer, **options)
    assert get_choice_counts(mixed.result.domains["quiz"]) == compute_expected_counts(
        model, ROWS[25:], tokenizer, **options
    )
    assert math.isnan(mixed.result.domains["prose"].choice_accuracy)
    assert "questions" not in completions.result.to_dict() and completions.result.to_dict()["version"] == 2


def test_tied_choices_count_as_incorrect(model, tokenizer):
    repeated = [row | {"choices": [row["choices"][0]] * 2, "answer": 0} for row in ROWS]
    assert get_choice_counts(evaluate(model, repeated, tokenizer, batch_tokens=20)) == (40, 0, 0)
    torch.nn.init.zeros_(model.lm_head.weight)
    assert get_choice_counts(evaluate(model, [{"prompt": "a", "chosen": "b", "rejected": "c"}], "bytes")) == (1, 0, 0)


@pytest.mark.parametrize("row_format", ["text", "messages", "implicit prompt"])
def test_preference_pairs_are_scored_as_two_choices(model, tokenizer, row_format):
    rows = [row | {"choices": row["choices"][:2], "answer": 0} for row in ROWS]
    if row_format != "text":
        tokenizer = copy_with_template(tokenizer, TEMPLATES["unmarked"])
        for row in rows:
            row["prompt"] = [{"role": "user", "content": row["prompt"]}]
            row["choices"] = [[{"role": "assistant", "content": choice}] for choice in row["choices"]]
    pairs = [{"prompt": row["prompt"], "chosen": row["choices"][0], "rejected": row["choices"][1]} for row in rows]
    if row_format == "implicit prompt":
        pairs = [{name: pair["prompt"] + pair[name] for name in ("chosen", "rejected")} for pair in pairs]
    result = evaluate(model, pairs, tokenizer)
    assert get_choice_counts(result) == compute_expected_counts(model, rows, tokenizer)
    assert result.nats == pytest.approx(evaluate(model, [*map(create_completion_row, rows)], tokenizer).nats)


@pytest.mark.parametrize("create_table", [pd.DataFrame, lambda rows: datasets.Dataset.from_pandas(pd.DataFrame(rows))])
def test_table_with_mixed_rows_is_split_by_domain_column(model, tokenizer, create_table):
    rows = [{"text": "ba be bi", "set": "prose"}, *(row | {"set": "quiz"} for row in ROWS)]
    result = evaluate(model, Corpus(create_table(rows), domain_column="set"), tokenizer)
    assert (
        get_choice_counts(result)
        == get_choice_counts(result.domains["quiz"])
        == compute_expected_counts(model, ROWS, tokenizer)
    )


def test_text_completion_or_ids_column_overrides_choices(model, tokenizer):
    for other in ({"text": "ba be"}, {"completion": " bi"}, {"input_ids": [5, 6, 7]}):
        assert evaluate(model, [ROWS[0] | other], tokenizer) == evaluate(
            model, [{"prompt": ROWS[0]["prompt"]} | other], tokenizer
        )


@pytest.mark.parametrize("seed", range(4))
def test_sample_keeps_complete_questions_and_weights_domains(model, tokenizer, seed):
    data, budget = (
        {"large": generate_questions(120, seed), "small": generate_questions(6, 9)},
        random.Random(seed).randint(20, 150),
    )
    scores = Evaluator(data, tokenizer, window=4, max_tokens=budget).score(model)
    documents = Evaluator(data, tokenizer, window=4).token_scores(model)
    full_lengths = {(document.domain, document.name): len(document.ids) for document in documents}
    sampled, result = [document for document in scores.split_by_document() if len(document.ids)], scores.result
    assert (
        all(len(document.ids) == full_lengths[document.domain, document.name] for document in sampled)
        and result.is_sample
    )
    for name, domain_result in result.domains.items():
        rows = [data[name][int(document.name.split()[1]) - 1] for document in sampled if document.domain == name]
        assert get_choice_counts(domain_result) == compute_expected_counts(model, rows, tokenizer, window=4)
        assert domain_result.source.questions == pytest.approx(len(data[name]), rel=0.2)
    accuracies = [domain.choice_accuracy for domain in result.domains.values()]
    sizes = [domain.source.questions for domain in result.domains.values()]
    assert result.choice_accuracy == pytest.approx(np.average(accuracies, weights=sizes))
    result.save("result.json")
    assert Result.load("result.json") == result


def test_token_loss_supports_choices(model, tokenizer):
    def compute_token_loss(model, ids, targets):
        return torch.nn.functional.cross_entropy(model(ids).logits.transpose(1, 2), targets, reduction="none")

    result = evaluate(model, ROWS, tokenizer, token_loss=compute_token_loss)
    assert get_choice_counts(result) == compute_expected_counts(model, ROWS, tokenizer)


def test_choice_metrics_appear_in_logs_state_files_and_report(model, tokenizer, texts):
    def create_monitor():
        return Monitor({"prose": texts, "quiz": ROWS}, tokenizer, every_n_steps=1, window=64, report="report.html")

    first, resumed = create_monitor(), create_monitor()
    logs, result = first.step(model, 1), first.result
    metric_names = [f"choice_accuracy{norm}{error}" for norm in ("", "_norm") for error in ("", "_stderr")]
    expected = {
        f"eval/heldout_{prefix}{name}": getattr(result, name) for prefix in ("", "quiz_") for name in metric_names
    }
    assert {key: value for key, value in logs.items() if "choice" in key} == pytest.approx(expected)
    resumed.load_state_dict(json.loads(json.dumps(first.state_dict())))
    result.save("result.json")
    assert resumed.result == Result.load("result.json") == result != replace(result, correct_choices=0)
    assert build_domain_table(result).rows[-1][-5:] == [40, *(getattr(result, name) for name in metric_names)]
    assert "choice accuracy" in Path("report.html").read_text()


def test_leak_check_ignores_rejected_answers(model, tokenizer):
    rows = [
        {"prompt": "ba", "chosen": f" {a}", "rejected": f" {b}"} for a, b in [tiny.generate_texts(2, words=(20, 20))]
    ]
    monitor = Monitor(rows, tokenizer, every_n_steps=1, window=64, check_leaks=True)
    for step, (name, leaked) in enumerate([("rejected", 0), ("chosen", 1)], 1):
        monitor.observe(torch.tensor([tokenizer(rows[0][name]).input_ids]))
        assert monitor.step(model, step)["eval/heldout_leaked"] == leaked


def test_choice_counts_match_across_ranks(tokenizer):
    expected = compute_expected_counts(tiny.create_gpt2(), ROWS, tokenizer)
    assert [get_choice_counts(result) for result in run_on_ranks(2, score_questions, ROWS)] == [expected] * 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"answer": 2}, "from 0 to 1, got 2"),
        ({"answer": -1}, "got -1"),
        ({"answer": "B"}, "Convert a letter"),
        ({"answer": "1"}, "got '1'"),
        ({"answer": True}, "got True"),
        ({"answer": None}, "no value for 'answer'"),
        ({"prompt": None}, "no value for 'prompt'"),
        ({"prompt": ""}, "nothing before its first"),
        ({"choices": [" a"]}, "two or more"),
        ({"choices": "ab"}, "two or more"),
        ({"choices": [" a", ""]}, "choice 1 is empty"),
        ({"choices": [" a", 4]}, "in choice 1, int"),
        ({"choices": None, "chosen": " a"}, "no value for 'rejected'"),
    ],
)
def test_invalid_choice_rows_are_rejected(tokenizer, change, message):
    valid_row = {"prompt": "ba be", "choices": [" a", " b"], "answer": 0}
    with pytest.raises(ValueError, match=f"row 2: .*{message}"):
        Evaluator([valid_row, valid_row | change], tokenizer, window=16, bos="none")
