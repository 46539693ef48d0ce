"""Standard errors, fingerprints and files of a `Result`."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from ppl_callbacks import Evaluator, Result, compare, evaluate
from ppl_callbacks.results.statistics import compute_t_quantile
from tests.support import tiny


def compute_document_bpb(evaluator, model):
    """Return the bits per byte of each document. Every document must be 30 bytes long."""
    return np.array([scores.nats.sum() / 30 / math.log(2) for scores in evaluator.token_scores(model)])


@pytest.mark.parametrize("degrees_of_freedom", [1, 2.5, 4, 9, 99, 101, 1e5, math.inf])
def test_t_quantiles_match_scipy(degrees_of_freedom):
    for probability in (0.05, 0.6, 0.95, 0.975, 0.995):
        expected = stats.t.ppf(probability, degrees_of_freedom)
        assert compute_t_quantile(probability, degrees_of_freedom) == pytest.approx(expected, rel=1e-4)


def test_intervals_match_t_test_for_equal_length_documents(model, tokenizer):
    evaluator = Evaluator([text[:30] for text in tiny.generate_texts(9, words=(20, 20))], tokenizer, window=32)
    models = (model, tiny.create_gpt2(seed=1))
    before_bpb, after_bpb = (compute_document_bpb(evaluator, model) for model in models)
    before, after = map(evaluator, models)
    assert before.bpb_stderr == pytest.approx(stats.sem(before_bpb)) and before.stderr_unit == "document"
    assert before.bpb_interval() == pytest.approx(stats.ttest_1samp(before_bpb, 0).confidence_interval(), rel=1e-5)
    change = compare(before, after)
    assert change.interval == pytest.approx(stats.ttest_rel(after_bpb, before_bpb).confidence_interval(), rel=1e-4)
    deltas = after_bpb - before_bpb
    assert (change.worsened[0].name, change.improved[0].index) == (f"row {deltas.argmax() + 1}", deltas.argmin())
    assert change.delta_ppl == after.ppl - before.ppl


def test_single_long_document_uses_block_stderr_and_compares_across_tokenizers(model, tokenizer, texts):
    data = {"book": [" ".join(tiny.generate_texts(60, rare_rate=0.1))], "notes": texts}
    before = evaluate(model, data, tokenizer)
    after = evaluate(model, data, tiny.get_sentencepiece_processor(), stride=7)
    assert [domain.stderr_unit for domain in before.domains.values()] == ["block", "document"]
    assert "these documents only" in repr(before)
    assert np.abs(before.domains["book"].blocks.num_bytes[:-1] - 1024).max() < 16
    change = compare(before, after)
    assert change.delta_bpb == after.bpb - before.bpb and change.stderr > 0 and change.delta_ppl is None
    assert change.differences == {"stride": (32, 7), "bos": ("document", "window")}
    assert change.domains["notes"].delta_bpb == after.domains["notes"].bpb - before.domains["notes"].bpb
    assert compare(before, before).interval == (0, 0)
    with pytest.raises(ValueError, match="different text"):
        compare(before, evaluate(model, data | {"notes": texts[1:]}, tokenizer))


def test_fingerprint_changes_with_each_input_of_perplexity(tokenizer, texts):
    defaults = {"data": texts, "tokenizer": tokenizer, "window": 16, "stride": 8}
    prompted_rows = [{"prompt": text[:3], "completion": text[3:]} for text in texts]
    overrides = [{}, {"data": texts[1:]}, {"data": prompted_rows}, {"tokenizer": tiny.get_tiktoken_encoding()}]
    overrides += [{"window": 17}, {"stride": 7}, {"bos": "window"}, {"bos": "none"}, {"max_tokens": 99}]
    fingerprints = [Evaluator(**defaults | override).fingerprint for override in overrides]
    assert len(set(fingerprints)) == len(overrides)
    assert Evaluator(**defaults, batch_tokens=5).fingerprint == fingerprints[0]


def test_load_round_trips_saved_result_and_rejects_other_formats(model, tokenizer, texts):
    result = evaluate(model, {"a": texts, "b": ["ba"]}, tokenizer)
    result.save("new/result.json")
    loaded = Result.load("new/result.json")
    assert loaded == result and loaded.domains["a"].bpb_stderr == result.domains["a"].bpb_stderr
    assert {type(value) for value in (result.bpb, result.nats, result.tokens, result.bpb_stderr)} == {int, float}
    serialized = json.loads(Path("new/result.json").read_text(), parse_constant=pytest.fail)
    for content, message in [({**serialized, "version": 3}, "upgrade"), ([], "not a ppl_callbacks result")]:
        Path("bad.json").write_text(json.dumps(content))
        with pytest.raises(ValueError, match=message):
            Result.load("bad.json")


def test_pooled_stderr_weights_domains_by_bytes(model, tokenizer):
    data = {
        name: [text[:30] for text in tiny.generate_texts(count, count, (20, 20))]
        for name, count in (("a", 18), ("b", 6))
    }
    evaluator, models = Evaluator(data, tokenizer, window=32), (model, tiny.create_gpt2(seed=1))
    before_bpb, after_bpb = (compute_document_bpb(evaluator, model) for model in models)
    before, after = map(evaluator, models)
    for stderr, values in ((before.bpb_stderr, before_bpb), (compare(before, after).stderr, after_bpb - before_bpb)):
        assert stderr == pytest.approx(math.hypot(0.75 * stats.sem(values[:18]), 0.25 * stats.sem(values[18:])))


@pytest.mark.parametrize(
    ("corrupt_data", "cause"),
    [
        (lambda data: data.pop("tokens"), "it lacks 'tokens'"),
        (lambda data: data.update(bytes="many"), "its 'bytes' is 'many'"),
        (lambda data: data.update(domains=[]), "list"),
        (lambda data: data["blocks"]["text_nats"].pop(), "differ in length"),
        (lambda data: data["blocks"].update(sources=[]), "'document_sources' has an index out of range"),
    ],
)
def test_load_rejects_corrupt_file(corrupt_data, cause, model, tokenizer, texts):
    data = evaluate(model, texts, tokenizer).to_dict()
    corrupt_data(data)
    Path("bad.json").write_text(json.dumps(data))
    with pytest.raises(ValueError, match=f"bad.json cannot be read as a result: .*{cause}"):
        Result.load("bad.json")
