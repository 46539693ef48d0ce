"""`tolerance=` stops no run that exact scoring would continue, and reports the error that a sample can miss."""

import json
import math
from functools import cache

import numpy as np
import pytest
import torch
import transformers
from lightning.pytorch.callbacks import EarlyStopping

from ppl_callbacks import Evaluator, Monitor
from ppl_callbacks.monitoring.subsampling import compute_missable_fraction
from tests.support import tiny, training

DATA = tiny.generate_texts(500, seed=1, words=(2, 6))
OPTIONS = {"window": 4, "stride": 4, "every_n_steps": 1, "tolerance": 0.005}
KEY = "eval/heldout_bpb"
SLOW_IMPROVEMENTS = [-0.0001 * step for step in range(13)]
V_SHAPED_CHANGES = [0.002 * abs(step - 5) for step in range(16)]  # with patience=3, exact scoring stops at step 8


@cache
def count_tokens():
    return np.bincount(np.concatenate(tiny.get_tokenizer()(DATA).input_ids), minlength=tiny.VOCAB_SIZE)


def compute_unigram_logits(change, seed):
    """Return logits whose BPB differs from a fixed value by exactly `change`, with much larger noise per window."""
    counts, num_bytes = count_tokens(), len("".join(DATA).encode())
    target = counts.sum() * (math.log2(tiny.VOCAB_SIZE) - 0.5) / num_bytes + change
    noise, low, high = np.random.default_rng(seed).normal(0, 0.02, len(counts)), 0.0, 1.0
    for _ in range(40):
        strength = (low + high) / 2
        logits = strength * np.log(counts + 0.01) + noise
        bpb = counts @ (np.logaddexp.reduce(logits) - logits) / math.log(2) / num_bytes
        low, high = (strength, high) if bpb > target else (low, strength)
    return torch.tensor(logits)


def create_unigram_model(change, seed):
    model = torch.nn.Sequential(torch.nn.Embedding(tiny.VOCAB_SIZE, 1), torch.nn.Linear(1, tiny.VOCAB_SIZE))
    model.requires_grad_(False)[1].weight.zero_()
    model[1].bias.copy_(compute_unigram_logits(change, seed))
    return model


def create_monitor(**options):
    return Monitor(DATA, tiny.get_tokenizer(), **OPTIONS | options)


def run_until_stop(monitor, changes, seed=0, start=0):
    """Take one step per BPB change in `changes`, until `monitor` stops. Return each step's scored fraction."""
    fractions = []
    for step, change in enumerate(changes, start):
        fractions.append(monitor.step(create_unigram_model(change, (seed, step)), step)["eval/heldout_scored_share"])
        if monitor.should_stop:
            break
    return fractions


def test_unigram_models_have_requested_bpb_changes():
    evaluator = Evaluator(DATA, tiny.get_tokenizer(), window=4, stride=4)
    values = [evaluator(create_unigram_model(change, step)).bpb for step, change in enumerate(SLOW_IMPROVEMENTS[:4])]
    assert np.diff(values) == pytest.approx([-0.0001] * 3, abs=1e-6)


def count_false_stops(seeds, **options):
    monitor, stop_count, fractions = create_monitor(patience=3, **options), 0, []
    for seed in seeds:
        monitor.reset()
        fractions += run_until_stop(monitor, SLOW_IMPROVEMENTS, seed)
        stop_count += monitor.should_stop
    assert min(fractions) < 1
    return stop_count


@pytest.mark.parametrize("min_delta", [0, 0.00025])
def test_slow_improvements_never_stop_run(min_delta):
    assert count_false_stops(range(8), min_delta=min_delta) == 0


@pytest.mark.parametrize("options", [{}, {"min_delta": 0.003}, {"confidence": 0.9}])
def test_worsening_run_stops_at_most_one_evaluation_late(options):
    exact = create_monitor(patience=3, **options | {"tolerance": None})
    for step, change in enumerate(V_SHAPED_CHANGES):
        exact.step(create_unigram_model(change, (0, step)), step)
        if exact.should_stop:
            break
    fractions = run_until_stop(sampled := create_monitor(patience=3, **options), V_SHAPED_CHANGES)
    assert sampled.should_stop and len(fractions) - len(exact.curve) in (0, 1) and fractions[-3:] == [1, 1, 1]


def test_max_regression_stops_at_same_step_as_exact_scoring():
    monitor = create_monitor(max_regression=0.01005)
    fractions = run_until_stop(monitor, [0, 0, 0.0098, 0.0099, 0.01, 0.0101, 0.0102])
    assert monitor.should_stop and len(fractions) == 6 and fractions[1] < 1


def test_resume_at_any_step_gives_same_decisions():
    uninterrupted, resumed, fractions = create_monitor(patience=3), create_monitor(patience=3), []
    expected = run_until_stop(uninterrupted, V_SHAPED_CHANGES)
    for step, change in enumerate(V_SHAPED_CHANGES[: len(expected)]):
        fractions += run_until_stop(resumed, [change], start=step)
        resumed.load_state_dict(json.loads(json.dumps(resumed.state_dict())))
    assert fractions == expected and resumed.stop_reason == uninterrupted.stop_reason
    assert resumed.state_dict()["sampler"] == uninterrupted.state_dict()["sampler"]


class UnigramSchedule(training.LogitScaleSchedule):
    """Sets a GPT-2's weights to the unigram model of each step."""

    def __init__(self, changes, seed):
        self.changes, self.seed = changes, seed

    @torch.no_grad()
    def _update_model(self, model, step):
        model.transformer.ln_f.weight.zero_()
        model.transformer.ln_f.bias.copy_(torch.eye(4)[0])
        model.lm_head.weight[:, 0] = compute_unigram_logits(self.changes[step], (self.seed, step))


def count_steps_with_builtin_stopper(framework, changes, seed=0, tolerance=0.005, **stopper_options):
    model, schedule = tiny.create_gpt2(n_embd=4, n_layer=1, tie_word_embeddings=False), UnigramSchedule(changes, seed)
    schedule._update_model(model, 0)
    if framework == "hf":
        stopper = transformers.EarlyStoppingCallback(3)
        settings = {"metric_for_best_model": "heldout_bpb", "save_strategy": "no"}
    else:
        stopper, settings = EarlyStopping(KEY, patience=3, **stopper_options), {"enable_checkpointing": False}
    callback = training.create_ppl_callback(framework, DATA, **OPTIONS | {"tolerance": tolerance})
    return training.fit_with_framework(
        framework, [schedule, stopper, callback], len(changes) - 1, model=model, lr=0, **settings
    ).steps


@pytest.mark.parametrize("framework", ["hf", "lightning"])
def test_builtin_stopper_sees_only_exact_scores(framework):
    assert [count_steps_with_builtin_stopper(framework, SLOW_IMPROVEMENTS, seed) for seed in range(2)] == [12, 12]
    assert count_steps_with_builtin_stopper(framework, V_SHAPED_CHANGES) in (8, 9)


def test_lightning_stopping_threshold_triggers_full_pass():
    threshold = Evaluator(DATA, tiny.get_tokenizer(), window=4, stride=4)(create_unigram_model(-0.025, 0)).bpb
    changes = [-0.01 * step for step in range(7)]
    assert count_steps_with_builtin_stopper("lightning", changes, stopping_threshold=threshold) == 3


def test_full_pass_runs_at_least_every_20_evaluations():
    monitor, model = (
        Monitor(tiny.generate_texts(200), tiny.get_tokenizer(), **OPTIONS | {"window": 2, "stride": 2}),
        create_unigram_model(0, 0),
    )
    fractions = []
    for step in range(22):
        fractions.append(monitor.step(model, step)["eval/heldout_scored_share"])
        monitor.load_state_dict(monitor.state_dict())
    assert sum(fractions[1:21]) < 1.9 and [step for step, fraction in enumerate(fractions) if fraction == 1] == [0, 20]


@pytest.mark.parametrize(("sample_size", "window_count"), [(32, 100), (128, 8000), (400, 1000), (99, 100)])
def test_missable_fraction_bounds_miss_probability(sample_size, window_count):
    changed_count = math.floor(compute_missable_fraction(sample_size, window_count) * window_count) + 1
    assert math.comb(window_count - changed_count, sample_size) / math.comb(window_count, sample_size) <= 0.05


def test_sampling_error_covers_change_in_unsampled_windows():
    rng, large_error_count = np.random.default_rng(0), 0
    before, after = create_unigram_model(0, 0), create_unigram_model(0, 0)
    before[1].bias.zero_()[300] = -1
    after[1].bias.zero_()[300] = -5
    for _ in range(6):
        rows = rng.integers(4, 300, (1000, 4))
        rows[rng.choice(1000, 5, replace=False)] = 300
        monitor = Monitor(list(rows), tiny.get_tokenizer(), **OPTIONS)
        monitor.step(before, 0)
        logs = monitor.step(after, 1)
        error = abs(logs[KEY] - monitor.evaluator(after).bpb)
        assert error <= logs["eval/heldout_bpb_sampling_error"] + 1e-6
        large_error_count += error > 0.005
    assert large_error_count


def test_dataset_with_questions_is_never_subsampled():
    questions = [{"prompt": "ba", "choices": [" be", " bi"], "answer": 0}] * 3
    monitor = Monitor({"text": DATA, "quiz": questions}, tiny.get_tokenizer(), **OPTIONS)
    assert run_until_stop(monitor, [0, 0]) == [1, 1]
