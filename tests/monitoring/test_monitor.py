import io
import json
import math
import time

import numpy as np
import pytest
import torch
from scipy import stats

from ppl_callbacks import Evaluator, Monitor, compare, evaluate
from tests.support import tiny
from tests.support.training import HELDOUT, compute_heldout_bpb, set_logit_scale


def create_monitor(data=HELDOUT, **options):
    return Monitor(data, tiny.get_tokenizer(), **{"window": 16, "every_n_steps": 1} | options)


def run_until_stop(monitor, scales, start=0):
    """Take one step per logit scale in `scales`. Return the step at which `monitor` stops, or None."""
    model = tiny.create_gpt2()
    for step, scale in enumerate(scales, start):
        monitor.step(set_logit_scale(model, scale), step)
        if monitor.should_stop:
            return step
    return None


def test_step_evaluates_once_per_interval_crossing(model):
    monitor = create_monitor(every_n_steps=3)
    steps = [0, 0, 1, 2, 3, 3, 4, 7, 8, 9, 10]
    assert [step for step in steps if monitor.step(model, step)] == [0, 3, 7, 9]
    assert monitor.step(model, 10, last=True) and not monitor.step(model, 10, last=True)


def test_idle_step_uses_neither_model_nor_torch(model):
    monitor = create_monitor(every_n_steps=100, patience=1)
    monitor.step(model, 0)
    with torch.profiler.profile() as profile:
        assert monitor.step(None, 1) is None and not monitor.should_stop
    assert not profile.events()


def test_baseline_is_never_best(capsys):
    monitor = create_monitor(patience=2)
    assert run_until_stop(monitor, [1, 3, 2, 4, 4]) == 4 and monitor.best_step == 2
    assert "Nothing beat the baseline" in capsys.readouterr().out


def test_small_improvements_accumulate_toward_min_delta():
    values = [compute_heldout_bpb(set_logit_scale(tiny.create_gpt2(), scale)) for scale in (3, 2.9, 2.7)]
    min_delta = values[0] - (values[1] + values[2]) / 2
    monitor = create_monitor(patience=2, min_delta=min_delta)
    assert run_until_stop(monitor, [9, 3, 2.9, 2.7, 2.69, 2.68]) == 5 and monitor.best_step == 5


def test_wait_count_starts_at_min_steps():
    assert run_until_stop(create_monitor(patience=2, min_steps=5), [1] + [2] * 9) == 6


def test_non_finite_score_counts_toward_patience(capsys):
    monitor = create_monitor(patience=2)
    assert run_until_stop(monitor, [3, 2, math.nan, math.nan]) == 3 and monitor.best_step == 1
    assert capsys.readouterr().out.count("is nan at step") == 1
    assert run_until_stop(create_monitor(patience=2), [math.nan] * 3) == 2


def test_only_significant_improvement_resets_patience():
    models = sorted((tiny.create_gpt2(seed) for seed in range(8)), key=compute_heldout_bpb, reverse=True)
    similar_models = models[3:6]
    first, _, last = (evaluate(m, HELDOUT, tiny.get_tokenizer(), window=16) for m in similar_models)
    assert compare(first, last, confidence=0.9).interval[1] > 0
    for confidence, should_stop in ((0.95, True), (None, False)):
        monitor = create_monitor(patience=2, confidence=confidence)
        for step, model in enumerate(similar_models, 1):
            monitor.step(model, step)
        assert monitor.should_stop == should_stop and monitor.best_step == 3
    assert run_until_stop(create_monitor(patience=1, confidence=0.95), [3.03, 3.02, 3.01, 3]) is None


def _create_biased_model(text, bias):
    """Return a unigram model that adds `bias` to the logits of the tokens of `text`."""
    model = torch.nn.Sequential(torch.nn.Embedding(384, 1), torch.nn.Linear(1, 384)).requires_grad_(False)
    model[1].weight.zero_()
    model[1].bias.zero_()[tiny.get_tokenizer()(text).input_ids] = bias
    return model


def test_max_regression_stops_run():
    data = {"general": ["!!!!"], "target": ["????????"]}
    monitor = create_monitor(data, watch="target_bpb", max_regression={"general": 0.2})
    for step in range(9):
        logs = monitor.step(_create_biased_model("?", step), step)
        assert logs["eval/heldout_general_bpb_change"] == pytest.approx(math.log2(1 + math.expm1(step) / 384), abs=1e-6)
        if monitor.should_stop:
            break
    assert step == 5 == monitor.best_step and "general is 0.4687 bits per byte worse" in monitor.stop_reason


@pytest.mark.parametrize(("watch", "best"), [("bpb", 2), ("loss", 2), ("macro_bpb", 1), ("a_bpb", 1)])
def test_watch_selects_best_step(watch, best):
    monitor = create_monitor({"a": ["!"], "b": ["?" * 9]}, watch=watch)
    logs = [monitor.step(_create_biased_model(text, bias), step) for step, text, bias in ((1, "!", 3), (2, "?", 2))]
    assert (monitor.best_step, monitor.best_value) == (best, logs[best - 1][f"eval/heldout_{watch}"])


def test_state_dict_is_plain_versioned_data():
    first = create_monitor(patience=3, confidence=0.9, tolerance=0.01, check_leaks=True)
    first.observe(tiny.create_training_rows())
    run_until_stop(first, [3, 1, 2, 2])
    buffer = io.BytesIO()
    torch.save(json.loads(json.dumps(first.state_dict())), buffer)
    second = create_monitor(patience=3, confidence=0.9, tolerance=0.01, check_leaks=True)
    second.load_state_dict(torch.load(io.BytesIO(buffer.getvalue()), weights_only=True))
    assert (
        second.state_dict() | {"clock": None} == first.state_dict() | {"clock": None}
        and second.step(tiny.create_gpt2(), 3) is None
    )
    second.observe(tiny.create_training_rows())
    assert run_until_stop(second, [2, 2], start=4) == 4
    with pytest.raises(ValueError, match="format version is 3"):
        second.load_state_dict(first.state_dict() | {"version": 3})


def test_costs_are_logged(model):
    monitor = create_monitor()
    logs = monitor.step(model, 0)
    assert logs["eval/heldout_seconds"] * logs["eval/heldout_tokens_per_second"] == pytest.approx(monitor.result.tokens)
    assert 0 < logs["eval/heldout_time_share"] <= 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"every_n_steps": 0}, "every_n_steps"),
        ({"every_n_steps": 0.1}, "length of the run is unknown"),
        ({"every_n_steps": [1, 2.5]}, "Each step in every_n_steps"),
        ({"watch": "code_bpb"}, r"one of \['bpb', 'loss'\]"),
        ({"confidence": 95}, "below 1"),
        ({"tolerance": 0}, "above 0"),
        ({"min_delta": -1}, "at least 0"),
        ({"max_regression": {"code": 0.1}}, "domains are"),
        ({"max_regression": 0.1, "on_start": False}, "on_start=True"),
        ({"data": ["ba"], "confidence": 0.9}, "needs an error bar"),
    ],
)
def test_invalid_options_raise(options, message):
    with pytest.raises(ValueError, match=message):
        create_monitor(**options)


def test_changing_watch_keeps_baseline_and_drops_best(capsys):
    first, second = create_monitor(max_regression=0.5), create_monitor(max_regression=0.5, watch="loss")
    run_until_stop(first, [1, 1])
    second.load_state_dict(first.state_dict())
    assert second.best_value is None and "watch= has changed" in capsys.readouterr().err
    assert run_until_stop(second, [5], start=2) == 2 and second.best_value == second.result.loss


def _score_documents(model, data):
    scores = Evaluator(data, tiny.get_tokenizer(), window=16).token_scores(model)
    return np.array([document.nats.sum() for document in scores]), np.array([len(document.nats) for document in scores])


@pytest.mark.parametrize("watch", ["bpb", "loss"])
def test_confidence_bound_matches_paired_t_test(watch):
    """Documents of equal size, so that the paired t test is an independent reference."""
    data = [text[:30] for text in tiny.generate_texts(40, words=(20, 20))]
    before, after = (set_logit_scale(tiny.create_gpt2(), scale) for scale in (3, 2))
    (nats_before, tokens), (nats_after, _) = _score_documents(before, data), _score_documents(after, data)
    size = 30 * math.log(2) if watch == "bpb" else tokens.mean()
    bound = stats.ttest_1samp((nats_before - nats_after) / size, 0, alternative="greater").confidence_interval(0.95).low
    for min_delta, should_stop in ((bound * 0.999, False), (bound * 1.001, True)):
        monitor = create_monitor(data, watch=watch, patience=1, confidence=0.95, min_delta=min_delta)
        monitor.step(before, 1)
        monitor.step(after, 2)
        assert monitor.should_stop == should_stop


def test_failed_evaluation_changes_neither_best_nor_wait_count(model, capsys):
    monitor = create_monitor(patience=1)
    run_until_stop(monitor, [3, 2])
    before = monitor.state_dict()
    assert monitor.step("not a model", 2) is None and "failed, and training continues" in capsys.readouterr().err
    assert monitor.state_dict() | {"clock": None} == before | {"step": 2, "clock": None}
    assert not monitor.is_due(2, last=True)


def test_load_state_dict_rejects_any_corrupt_field():
    options = {"patience": 3, "confidence": 0.9, "tolerance": 0.01, "check_leaks": True}
    first, second = create_monitor(**options), create_monitor(**options)
    first.observe(tiny.create_training_rows())
    run_until_stop(first, [3, 1, 2])
    state = first.state_dict()
    corrupt_states = [
        {key: value for key, value in state.items() if key != name}
        for name in set(state) - {"logs", "notes", "model", "clock", "compiled"}
    ]
    corrupt_states += [
        state | {name: "abc"} for name in set(state) - {"fingerprint", "domains", "watch", "notes", "model"}
    ]
    corrupt_states += [state | {"first": state["first"] | {"sums": state["first"]["sums"][:-9]}}]
    corrupt_states += [state | {"leaks": state["leaks"] | {"seen": "eAHLAAAAaQBp"}}]
    for corrupt_state in corrupt_states:
        with pytest.raises(ValueError, match="saved state of the held-out monitor 'heldout' cannot be read"):
            second.load_state_dict(corrupt_state)


def test_state_dict_size_is_under_12_bytes_per_document():
    rng, model = np.random.default_rng(0), torch.nn.Sequential(torch.nn.Embedding(384, 4), torch.nn.Linear(4, 384))
    monitor = create_monitor([rng.integers(4, 384, rng.integers(2, 9)) for _ in range(20_000)])
    monitor.step(model, 0)
    monitor.step(model, 1)
    assert len(json.dumps(monitor.state_dict())) < 12 * 20_000


def test_max_time_share_uses_wall_time_across_resume(model, monkeypatch):
    now = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    model.transformer.wte.register_forward_pre_hook(
        lambda _, args: now.__setitem__(0, now[0] + (args[0].shape[1] == 16))
    )
    monitor, evaluated_steps = create_monitor(["!" * 16], max_time_share=0.2), []
    for step in range(21):  # each evaluation and each step takes one second
        evaluated_steps += [step] if monitor.step(model, step, last=step == 20) else []
        now[0] += 1
        if step == 9:
            state, monitor = monitor.state_dict(), create_monitor(["!" * 16], max_time_share=0.2)
            now[0] += 1000
            monitor.load_state_dict(state)
    assert evaluated_steps == [0, 8, 12, 16, 20]


def test_train_tokens_are_logged_after_observe(model):
    monitor, ids = create_monitor(), tiny.create_training_rows(2)
    assert "eval/heldout_train_tokens" not in monitor.step(model, 0)
    monitor.observe(ids)
    monitor.observe({"input_ids": ids, "attention_mask": torch.arange(16).expand(2, 16) < 5})
    assert monitor.step(model, 1)["eval/heldout_train_tokens"] == 32 + 10
