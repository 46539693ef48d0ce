"""Domains from `domain_column`, and their names."""

import itertools
import json
import random
from pathlib import Path

import pytest

from ppl_callbacks import Corpus, Evaluator, Monitor, evaluate
from ppl_callbacks.heldout import selection
from tests.support import tiny

PILE_SUBSETS = {
    "ArXiv": tiny.generate_texts(600),
    "Pile-CC": tiny.generate_texts(200, 1, rare_rate=0.2),
    "Wikipedia (en)": tiny.generate_texts(1, 2),
}


def create_pile_data():
    """Return shuffled rows, and the same rows grouped by their expected domain name."""
    rows = [{"text": text, "meta": {"pile_set_name": name}} for name, texts in PILE_SUBSETS.items() for text in texts]
    random.Random(0).shuffle(rows)
    domain_names = dict(zip(PILE_SUBSETS, ["ArXiv", "Pile-CC", "Wikipedia_en"], strict=True))
    return rows, {
        name: [row for row in rows if row["meta"]["pile_set_name"] == subset] for subset, name in domain_names.items()
    }


def create_labeled_corpus(values):
    return Corpus([{"text": "ba be bi", "set": value} for value in values], domain_column="set")


def get_domain_names(data):
    return [domain.name for domain in Evaluator(data, tiny.get_tokenizer(), window=8).heldout.domains]


@pytest.mark.parametrize("max_tokens", [None, 600])
def test_domain_column_matches_manual_split(max_tokens, model, tokenizer):
    rows, rows_by_domain = create_pile_data()
    Path("val.jsonl").write_text("\n".join(map(json.dumps, rows)))
    expected = evaluate(model, rows_by_domain, tokenizer, max_tokens=max_tokens)
    for source in ("val.jsonl", iter(rows)):  # an iterator allows only one pass
        actual = evaluate(model, Corpus(source, domain_column="meta.pile_set_name"), tokenizer, max_tokens=max_tokens)
        assert actual == expected and actual.bpb == expected.bpb and list(actual.domains) == list(rows_by_domain)


def test_rebalanced_reservoirs_are_independent_of_row_order(monkeypatch, tokenizer):
    rows, rows_by_domain = create_pile_data()

    def create_evaluator(data):
        return Evaluator(data, tokenizer, window=16, max_tokens=1000)

    unconstrained = create_evaluator(rows_by_domain).heldout
    monkeypatch.setattr(selection, "_REBALANCE_THRESHOLD_CHARACTERS", 10_000)
    rebalanced = create_evaluator(Corpus(rows, domain_column="meta.pile_set_name"))
    assert rebalanced.fingerprint == create_evaluator(rows_by_domain).fingerprint
    assert rebalanced.heldout.scored.sum() == 1000 and len(rebalanced.heldout.ids) < 0.7 * len(unconstrained.ids)


def test_stream_sample_includes_late_rare_domain_and_terminates(monkeypatch, model, tokenizer):
    monkeypatch.setattr(selection, "MAX_DOCUMENTS", 3000)
    rows = [{"text": text, "set": "common"} for text in tiny.generate_texts(2000)] + [{"text": "ba be", "set": "rare"}]
    for source in (iter(rows), itertools.cycle(rows)):
        result = evaluate(model, Corpus(source, domain_column="set"), tokenizer, max_tokens=100)
        assert list(result.domains) == ["common", "rare"] and result.tokens == 100


def test_domain_names_are_sanitized_and_unique(model, tokenizer):
    expected_names = {
        "C": "C",
        "C#": "C_number",
        "C++": "C_plus_plus",
        "r/ask me": "r_ask_me",
        "?": "question_mark",
        7: "7",
    }
    expected_names |= {"macro": "macro_domain", "C clean": "C_clean_domain", ".net": "net", "日本語": "日本語"}
    assert (
        get_domain_names(create_labeled_corpus(expected_names))
        == get_domain_names(create_labeled_corpus(reversed(expected_names)))
        == sorted(expected_names.values())
    )
    data = {"web": create_labeled_corpus(["b", "a"]), "code": ["ba be"], "old": create_labeled_corpus(["a"])}
    assert get_domain_names(data) == ["web.a", "web.b", "code", "old.a"]
    logs = Monitor(data, tokenizer, window=8, every_n_steps=1, watch="web.a_bpb").step(model, 0)
    assert logs["eval/heldout_web.a_bpb"] == pytest.approx(evaluate(model, ["ba be bi"], tokenizer, window=8).bpb)
    with pytest.raises(ValueError, match=r"'a' in 'web' and 'web\.a' would both be logged"):
        get_domain_names({"web": create_labeled_corpus(["a"]), "web.a": ["ba"]})


def test_invalid_domain_column_raises():
    row_ids = itertools.count()
    with pytest.raises(ValueError, match=r"row 1001: domain_column='id'.*1,000 domains"):
        get_domain_names(Corpus(({"text": "ba", "id": next(row_ids)} for _ in itertools.count()), domain_column="id"))
    assert next(row_ids) == 1001
    Path("plain.txt").write_text("ba be")
    with pytest.raises(ValueError, match="domain_column"):
        get_domain_names(Corpus("plain.txt", domain_column="set"))
    with pytest.raises(ValueError, match="row 2: domain_column='set' finds no 'set'"):
        get_domain_names(create_labeled_corpus(["a", float("nan")]))  # a DataFrame's empty cell
    with pytest.raises(ValueError, match="Nothing to score in empty"):
        get_domain_names({"full": ["ba"], "empty": Corpus([{"text": "", "set": "a"}], domain_column="set")})
