"""`compare` on groups of runs that differ only in seed."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import stats

from ppl_callbacks import Evaluator, Result, compare, evaluate
from tests.support import tiny
from tests.support.training import set_logit_scale

EQUAL_LENGTH_DOCUMENTS = [text[:30] for text in tiny.generate_texts(9, words=(20, 20))]


def add_bpb_offset(result, bpb_offset):
    """Return `result` with `bpb_offset` added to every document, so that all variance is between seeds."""
    nats_per_byte, blocks = bpb_offset * math.log(2), result.blocks
    blocks = replace(blocks, text_nats=blocks.text_nats + nats_per_byte * blocks.num_bytes)
    return replace(result, text_nats=result.text_nats + nats_per_byte * result.bytes, blocks=blocks)


def test_interval_matches_welch_when_only_seeds_vary(model, tokenizer, texts):
    result, offsets = evaluate(model, texts, tokenizer), ([0.0, 0.03, 0.01], [0.05, 0.02, 0.09])
    change = compare(*([add_bpb_offset(result, offset) for offset in group] for group in offsets))
    expected = stats.ttest_ind(offsets[1], offsets[0], equal_var=False)
    assert change.interval == pytest.approx(expected.confidence_interval(), rel=1e-4)
    assert change.runs == (3, 3) and change.spread == pytest.approx(np.std(offsets, axis=1, ddof=1))
    assert "runs=(3, 3)" in repr(change) and "alone" not in repr(change)


def test_single_run_uses_variance_of_other_group(model, tokenizer, texts):
    result, offsets = evaluate(model, texts, tokenizer), [0.0, 0.03, 0.01, 0.02]
    runs, single_run = [add_bpb_offset(result, offset) for offset in offsets], add_bpb_offset(result, 0.05)
    expected = stats.ttest_ind([0.05], offsets).confidence_interval()
    assert compare(runs, single_run).interval == pytest.approx(expected, rel=1e-4)
    assert compare([single_run], iter(runs)).interval == pytest.approx((-expected.high, -expected.low), rel=1e-4)


def test_stderr_matches_two_way_anova(tokenizer):
    evaluator = Evaluator(EQUAL_LENGTH_DOCUMENTS, tokenizer, window=32)
    groups = [
        [set_logit_scale(tiny.create_gpt2(seed), base_scale + index / 10) for index in range(3)]
        for seed, base_scale in ((0, 1), (1, 2))
    ]
    nats = [[[scores.nats.sum() for scores in evaluator.token_scores(model)] for model in group] for group in groups]
    bpb = np.array(nats) / (30 * math.log(2))  # [group, run, document]
    run_variance = bpb.mean(2).var(1, ddof=1).sum() / 3
    document_variance = np.diff(bpb.mean(1), axis=0).var(ddof=1) / 9
    residuals = bpb - bpb.mean(1, keepdims=True) - bpb.mean(2, keepdims=True) + bpb.mean((1, 2), keepdims=True)
    interaction_variance = (residuals**2).sum() / (2 * 8) / (3 * 9)
    change = compare(*([evaluator(model) for model in group] for group in groups))
    assert change.delta_bpb == pytest.approx(np.diff(bpb.mean((1, 2)))[0])
    assert change.stderr == pytest.approx(math.sqrt(run_variance + document_variance - interaction_variance), rel=1e-5)


def test_seed_variance_is_estimated_per_domain(tokenizer, texts):
    data, models = {"a": texts, "b": EQUAL_LENGTH_DOCUMENTS}, [tiny.create_gpt2(seed) for seed in range(5)]
    runs, domain_runs = ([evaluate(model, source, tokenizer) for model in models] for source in (data, data["b"]))
    change = compare(runs[:2], runs[2:])
    assert change.domains["b"].interval == pytest.approx(compare(domain_runs[:2], domain_runs[2:]).interval, rel=1e-4)
    assert change.after.bpb_by_context[8] == pytest.approx(np.mean([run.bpb_by_context[8] for run in runs[2:]]))
    assert change.spread[1] == pytest.approx(np.std([run.bpb for run in runs[2:]], ddof=1))


def test_repr_states_scope_of_single_result_comparison(tokenizer, texts):
    before, after = (evaluate(tiny.create_gpt2(seed), texts, tokenizer) for seed in (0, 1))
    assert "these two checkpoints alone" in repr(compare(before, after))
    assert compare([before], [after]).interval == compare(before, after).interval


def test_duplicate_seeds_count_once(tokenizer, texts):
    first, duplicate, other = (evaluate(tiny.create_gpt2(seed), texts, tokenizer) for seed in (0, 0, 1))
    assert repr(compare([first, duplicate], [other, other])) == repr(compare(first, other))
    assert compare([first, duplicate, other], first).interval == compare([first, other], first).interval


def test_change_with_diverged_seed_is_not_significant(tokenizer, texts):
    runs = [
        evaluate(set_logit_scale(tiny.create_gpt2(), logit_scale), texts, tokenizer)
        for logit_scale in (1, 1.1, 9, math.nan)
    ]
    change = compare(runs[:2], runs[2:])
    assert math.isnan(change.delta_bpb) and not change.significant


def test_invalid_seed_groups_are_rejected(model, tokenizer, texts):
    result = evaluate(model, texts, tokenizer)
    with pytest.raises(ValueError, match="must have the same fingerprint"):
        compare([result, evaluate(model, texts, tokenizer, stride=7)], result)
    with pytest.raises(ValueError, match="at least one"):
        compare([], result)
    for paths in ("a.json", ["a.json"]):
        with pytest.raises(TypeError, match=r"'a.json'. Read a file with Result.load"):
            compare(result, paths)


def test_differences_include_precision(model, tokenizer, texts):
    fp32 = evaluate(model, texts, tokenizer)
    with torch.autocast("cpu", torch.bfloat16):
        evaluate(model, texts, tokenizer).save("mixed.json")
    mixed = Result.load("mixed.json")
    assert compare(fp32, mixed).differences == {"precision": ("float32", "bfloat16 autocast")}
    assert compare([fp32, mixed], fp32).differences == {"precision": ("bfloat16 autocast and float32", "float32")}
    assert compare(replace(fp32, precision=None), mixed).differences == {}
