"""Pooled metrics under `max_tokens` estimate those of the full dataset."""

import json
import math
import random

import numpy as np
import pytest
import torch

from ppl_callbacks import Evaluator, Monitor, Result, compare
from ppl_callbacks.reporting.records import compute_watched_uncertainty
from tests.support import tiny

OPTIONS = {"window": 32, "stride": 32}


def create_smoothed_unigram_model(seed, logit_scale=1.0):
    """Return a model with a low loss on the large domain, and a high loss on the rare characters of the small ones."""
    counts = np.bincount(
        tiny.get_tokenizer()(" ".join(tiny.generate_texts(30, seed))).input_ids, minlength=tiny.VOCAB_SIZE
    )
    model = torch.nn.Sequential(torch.nn.Embedding(tiny.VOCAB_SIZE, 1), torch.nn.Linear(1, tiny.VOCAB_SIZE))
    model.requires_grad_(False)[1].weight.zero_()
    model[1].bias.copy_(logit_scale * torch.tensor(counts + 0.01).log())
    return model


def create_imbalanced_domains(seed, small_domain_size=6):
    rng = random.Random(seed)
    small_domains = {
        f"tiny{i}": tiny.generate_texts(small_domain_size, rng.random(), (3, 6), rare_rate=0.9) for i in range(10)
    }
    return {"large": tiny.generate_texts(900, seed, (10, 20), rare_rate=0.02), **small_domains}


def test_pooled_intervals_cover_full_dataset_score(tokenizer):
    models = (create_smoothed_unigram_model(0, 0.5), create_smoothed_unigram_model(1))
    errors, unweighted_errors = [], []  # in half-widths of the interval
    for seed in range(20):
        data = create_imbalanced_domains(seed, small_domain_size=1 + seed % 6)
        full_evaluator, sample_evaluator = (
            Evaluator(data, tokenizer, **OPTIONS, max_tokens=max_tokens) for max_tokens in (None, 3000)
        )
        (full_before, full_after), (before, after) = map(full_evaluator, models), map(sample_evaluator, models)
        change = compare(before, after)
        low, high = after.bpb_interval()
        deviations = [after.bpb - full_after.bpb, change.delta_bpb - (full_after.bpb - full_before.bpb)]
        errors.append(np.divide(deviations, [(high - low) / 2, change.interval[1] - change.delta_bpb]))
        unweighted_errors.append((after.text_nats / after.bytes / math.log(2) - full_after.bpb) / (high - after.bpb))
        assert sample_evaluator.heldout.source_tokens == pytest.approx(full_after.tokens, rel=0.01)
    assert ((np.abs(errors) < 1).sum(0) >= 18).all()
    assert (np.abs(np.mean(errors, 0)) < 0.3).all() and (np.std(errors, 0) > 0.25).all()  # unbiased, and not too wide
    assert np.mean(unweighted_errors) > 2


def test_interval_covers_full_score_with_one_or_two_sampled_documents_per_domain(tokenizer):
    """The variance is high between documents and low within one, so a block-level estimate would understate it."""
    model, rng = create_smoothed_unigram_model(0), random.Random(0)
    documents = [(tiny.generate_texts(1, i, (6, 6), rare_rate=0.4)[0] + " ") * 40 for i in range(200)]
    covered_count = 0
    for _ in range(5):
        data = {f"d{i}": rng.sample(documents, 5) for i in range(8)}
        full, sampled = (
            Evaluator(data, tokenizer, window=2048, max_tokens=max_tokens)(model) for max_tokens in (None, 12_000)
        )
        low, high = sampled.bpb_interval()
        covered_count += low < full.bpb < high
        assert sampled.stderr_unit == "document"
        assert {domain.stderr_unit for domain in sampled.domains.values()} == {"block"}
    assert covered_count == 5


def test_pooled_metrics_are_exact_for_uniform_domains(model, tokenizer):
    """Any sample of complete documents has the metrics of its domain, so only the weights can cause a mismatch."""
    rows = {"large": ("ba", " be bi bo"), "small": ("ba", " 🐕é")}
    rows = {name: {"prompt": prompt, "completion": completion} for name, (prompt, completion) in rows.items()}
    data = {"large": [rows["large"]] * 3000, "small": [rows["small"]] * 50}
    with torch.no_grad():  # makes the accuracy nonzero
        model.lm_head.weight[tokenizer(" be").input_ids[0]] *= 5
    expected = Evaluator(data, tokenizer, **OPTIONS)(model)
    tokens_per_document = {name: domain.tokens // len(data[name]) for name, domain in expected.domains.items()}
    for max_tokens in range(300, 400):
        evaluator = Evaluator(data, tokenizer, **OPTIONS, max_tokens=max_tokens)
        if all(domain.counts.tokens % tokens_per_document[domain.name] == 0 for domain in evaluator.heldout.domains):
            break
    actual = evaluator(model)
    for name in ("bpb", "loss", "ppl", "bpc", "word_ppl", "accuracy", "completion_accuracy", "bpb_by_context"):
        assert getattr(actual, name) == pytest.approx(getattr(expected, name), rel=1e-5), name
    assert (actual.tokens, evaluator.heldout.source_tokens) == (max_tokens, expected.tokens) and expected.accuracy > 0
    assert evaluator.heldout.num_documents == actual.completions


def test_weights_are_saved_and_compare_fills_them_for_version_1(tokenizer):
    data, model = create_imbalanced_domains(0), create_smoothed_unigram_model(0)
    full, sampled = (Evaluator(data, tokenizer, **OPTIONS, max_tokens=max_tokens)(model) for max_tokens in (None, 2000))
    assert full.to_dict()["version"] == 2 and '"source"' not in json.dumps(full.to_dict())
    sampled.save("sample.json")
    loaded = Result.load("sample.json")
    assert sampled.to_dict()["version"] == 2 and loaded == sampled and loaded.bpb == sampled.bpb

    v1_data = sampled.to_dict() | {"version": 1}
    for domain in v1_data["domains"].values():
        domain.pop("source", None)
        domain["version"] = 1
    v1_result = Result.from_dict(v1_data)
    assert v1_result.bpb > sampled.bpb + 0.1
    assert compare(v1_result, sampled).interval == compare(sampled, v1_result).interval == (0, 0)


@pytest.mark.parametrize("watch", ["bpb", "loss"])
def test_resumed_monitor_weights_estimates_by_domain_size(watch, tokenizer):
    data, options = create_imbalanced_domains(0), {"window": 2, "stride": 2, "max_tokens": 8000}
    original, resumed = (
        Monitor(data, tokenizer, **options, every_n_steps=1, watch=watch, tolerance=0.004) for _ in range(2)
    )
    original.step(create_smoothed_unigram_model(0), 0)
    resumed.load_state_dict(json.loads(json.dumps(original.state_dict())))
    assert resumed.result == original.result and resumed.result.bpb == original.result.bpb
    logs = resumed.step(create_smoothed_unigram_model(0, 0.98), 1)
    expected = Evaluator(data, tokenizer, **options)(create_smoothed_unigram_model(0, 0.98))
    assert logs["eval/heldout_scored_share"] < 1
    assert logs[f"eval/heldout_{watch}"] == pytest.approx(getattr(expected, watch), abs=0.004)
    uncertainties = {name: domain.uncertainty for name, domain in expected.domains.items()}
    assert compute_watched_uncertainty("bpb", expected, uncertainties).stderr == pytest.approx(expected.bpb_stderr)


def test_curve_resets_when_saved_state_has_different_weights(tokenizer, capsys):
    """The fingerprints come from the first release, which scored the same tokens but did not weight the domains."""
    data = {"a": ["ba be bi"] * 300, "b": ["🐕 é"] * 300}
    monitor = Monitor(data, tokenizer, **OPTIONS, max_tokens=100, every_n_steps=1)
    monitor.step(create_smoothed_unigram_model(0), 1)
    monitor.load_state_dict(monitor.state_dict() | {"fingerprint": "53a5cc643960647d"})
    assert monitor.best_value is None and not monitor.curve and "starts anew" in capsys.readouterr().err
    result = Evaluator(data, tokenizer, **OPTIONS, max_tokens=100)(create_smoothed_unigram_model(0))
    assert result.text_fingerprint == "7d2ccf895a81946e"
