import inspect
import math
import random

import numpy as np
import pytest
import torch
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM

from ppl_callbacks import Evaluator, evaluate
from ppl_callbacks.heldout.dataset import plan_windows
from ppl_callbacks.loss import cross_entropy
from tests.support import tiny
from tests.support.reference import compute_full_row_nats, compute_reference_nats, compute_reference_total


@pytest.mark.parametrize("window", [1, 2, 7, 16])
def test_windows_score_each_target_once_for_any_length_and_stride(window):
    edges = np.cumsum(np.arange(41))
    for stride in range(1, window + 1):
        windows = plan_windows(edges, window, stride)
        assert windows.get_target_positions().tolist() == sorted(set(range(edges[-1])) - set(edges))
        assert (windows.lengths[windows.is_continuation] == window).all() and (
            windows.first_target > windows.start
        ).all()


@pytest.mark.parametrize("seed", range(24))
def test_evaluator_matches_reference_loop(seed, model, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr(cross_entropy, "get_tile_elements", lambda device: rng.choice([1 << 8, 1 << 14, 1 << 20]))
    window, bos = rng.randint(2, 24), ["document", "window", "none"][seed % 3]
    stride, tokenizer = rng.randint(1, window), tiny.get_tokenizer()
    texts = tiny.generate_texts(rng.randint(1, 4), seed, words=(2, 12), rare_rate=0.3)
    evaluator = Evaluator(
        texts, tokenizer, window=window, stride=stride, bos=bos, batch_tokens=rng.choice([1, 40, 999])
    )
    documents = [[0] * (bos != "none") + tokenizer(text).input_ids for text in texts]
    expected = [compute_reference_nats(model, ids, window, stride, 0 if bos == "window" else None) for ids in documents]
    for scores, nats in zip(evaluator.token_scores(model), expected, strict=True):
        assert scores.nats == pytest.approx(nats, rel=1e-5)
    result, total = evaluator(model), sum(map(sum, expected))
    assert result.ppl == pytest.approx(math.exp(total / sum(map(len, expected))), rel=1e-5)
    if bos != "none":
        assert result.bpb == pytest.approx(total / len("".join(texts).encode()) / math.log(2), rel=1e-5)
        assert result.bpc == pytest.approx(total / len("".join(texts)) / math.log(2), rel=1e-5)


def test_token_scores_match_lm_eval(model, tokenizer, texts):
    harness = HFLM(model.eval(), tokenizer=tokenizer, max_length=16, batch_size=1)
    requests = [Instance("loglikelihood_rolling", {}, (text,), 0) for text in texts]
    expected = [-value for value in harness.loglikelihood_rolling(requests, disable_tqdm=True)]
    scores = Evaluator(texts, tokenizer, window=16, stride=16).token_scores(model)
    assert [document.nats.sum() for document in scores] == pytest.approx(expected, rel=1e-5)


def test_every_window_starts_with_bos_when_tokenizer_adds_bos(model, texts):
    tokenizer, inputs = tiny.get_tokenizer(adds_bos=True), []
    model.transformer.wte.register_forward_pre_hook(lambda _, args: inputs.append(args[0]))
    result = evaluate(model, texts, tokenizer, window=8, stride=8)
    assert all((ids[:, 0] == 1).all() and (ids[:, 1:] != 1).all() for ids in inputs[1:])
    assert result.tokens == sum(len(tokenizer(text).input_ids) - 1 for text in texts)


def test_window_never_starts_with_duplicate_bos(model):
    inputs = []
    model.transformer.wte.register_forward_pre_hook(lambda _, args: inputs.extend(args[0].tolist()))
    evaluate(model, [[1, 5, 6, 7, 8, 1, 9, 10, 11, 12, 13]], tiny.get_tokenizer(adds_bos=True), window=4, stride=2)
    assert inputs[-4:] == [[1, 5, 6, 7], [1, 7, 8, 1], [8, 1, 9, 10], [1, 10, 11, 12]]


def test_left_padding_tokenizer_does_not_affect_score(model, tokenizer, monkeypatch):
    monkeypatch.setattr(tokenizer, "padding_side", "left")
    texts = ["!" * 3, "?" * 9]
    assert evaluate(model, texts, tokenizer).nats == pytest.approx(
        compute_reference_total(model, tokenizer, texts, 64), rel=1e-5
    )


def test_domains_are_pooled_and_macro_averaged(model, tokenizer, texts):
    data = {"a": texts, "b": ["日本語 🐕"]}
    result = evaluate(model, data, tokenizer)
    expected_bpb = {name: evaluate(model, rows, tokenizer).bpb for name, rows in data.items()}
    assert {name: domain.bpb for name, domain in result.domains.items()} == pytest.approx(expected_bpb)
    assert result.bpb == pytest.approx(evaluate(model, texts + data["b"], tokenizer).bpb)
    assert result.macro_bpb == pytest.approx((expected_bpb["a"] + expected_bpb["b"]) / 2)


def test_accuracy_uses_argmax_and_counts_ties_as_incorrect(model, tokenizer):
    greedy_ids = [5]
    for _ in range(8):
        greedy_ids.append(model(torch.tensor([greedy_ids])).logits[0, -1].argmax().item())
    rows = [
        {"input_ids": ids, "labels": [-100] * 5 + ids[5:]}
        for ids in (greedy_ids, [*greedy_ids[:-1], greedy_ids[-1] ^ 1])
    ]
    result = evaluate(model, rows, tokenizer)
    assert (result.accuracy, result.completion_accuracy) == (7 / 8, 0.5)
    torch.nn.init.zeros_(model.lm_head.weight)
    uniform = evaluate(model, rows, tokenizer)
    assert uniform.accuracy == 0 and uniform.ppl == pytest.approx(tiny.VOCAB_SIZE)


def test_bpb_by_context_uses_power_of_two_buckets(model, tokenizer):
    evaluator = Evaluator(["!" * 7], tokenizer, window=16)
    bits = evaluator.token_scores(model)[0].nats / math.log(2)
    expected = {1: bits[0], 2: bits[1], 4: bits[2:4].mean(), 8: bits[4:].mean()}
    assert evaluator(model).bpb_by_context == pytest.approx(expected)


def test_perplexity_overflows_to_infinity_for_large_loss(model, tokenizer, texts):
    model.transformer.ln_f.weight.data *= 1000
    result = evaluate(model, texts, tokenizer)
    assert 1000 < result.loss < math.inf and result.ppl == math.inf and "inf" in repr(result)


def test_head_receives_only_scored_positions_and_kv_cache_is_disabled(tokenizer):
    model, rows = tiny.create_gpt2(), [[first, *range(5, 45)] for first in range(8)]
    with torch.profiler.profile(record_shapes=True) as profile:
        result = evaluate(model, [{"input_ids": row, "labels": [-100] * 38 + row[38:]} for row in rows], tokenizer)
    matmul_shapes = [
        event.input_shapes[0]
        for event in profile.events()
        if event.name == "aten::mm" and event.input_shapes[1][1] == 384
    ]
    assert matmul_shapes == [[result.tokens, 32]]
    caches = []
    model.transformer.register_forward_hook(lambda module, args, output: caches.append(output.past_key_values))
    assert evaluate(model, rows, tokenizer).nats == pytest.approx(
        compute_full_row_nats(tiny.create_gpt2(), rows), rel=1e-5
    )
    assert caches == [None, None]


def test_evaluate_accepts_all_evaluator_options():
    _, *parameters = inspect.signature(evaluate).parameters.values()
    options = list(inspect.signature(Evaluator).parameters.values())
    assert [parameter.name for parameter in parameters] == [option.name for option in options]
    assert [parameter.default for parameter in parameters[1:]] == [option.default for option in options[1:]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"window": 0}, "window must"),
        ({"stride": 17}, "skip tokens"),
        ({"bos": "yes"}, "one of"),
        ({"max_tokens": 1.5}, "max_tokens must be an integer"),
    ],
)
def test_invalid_options_are_rejected(options, message, tokenizer, texts):
    with pytest.raises(ValueError, match=message):
        Evaluator(texts, tokenizer, **{"window": 16} | options)
