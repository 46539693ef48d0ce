import copy

import numpy as np
import pytest
import torch

from ppl_callbacks import Evaluator, Monitor
from tests.support import tiny
from tests.support.ranks import run_on_ranks

DATA = {"a": tiny.generate_texts(400, seed=1), "b": tiny.generate_texts(100, seed=2, rare_rate=0.1)}
OPTIONS = {"window": 8, "stride": 8}
TOLERANCE = 0.004


def generate_checkpoints(count):
    model = tiny.create_gpt2(n_layer=1)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4)
    for ids in tiny.create_training_rows(8 * count).split(8):
        yield copy.deepcopy(model)
        model(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def create_monitor(**options):
    return Monitor(DATA, tiny.get_tokenizer(), every_n_steps=1, **OPTIONS | {"tolerance": TOLERANCE} | options)


def record_curve(monitor, models, start=0):
    logs = [monitor.step(model, step) for step, model in enumerate(models, start)]
    return [(row["eval/heldout_bpb"], row["eval/heldout_scored_share"]) for row in logs]


@pytest.mark.parametrize("watch", ["bpb", "macro_bpb", "b_bpb", "loss"])
def test_estimates_are_within_tolerance_of_full_passes(watch):
    monitor, exact_monitor = (
        create_monitor(watch=watch),
        Monitor(DATA, tiny.get_tokenizer(), every_n_steps=1, **OPTIONS),
    )
    errors, fractions, batch_sizes = [], [], []
    for step, model in enumerate(generate_checkpoints(16)):
        expected = exact_monitor.step(model, step)[f"eval/heldout_{watch}"]
        model.transformer.wte.register_forward_pre_hook(lambda _, args: batch_sizes.append(len(args[0])))
        logs = monitor.step(model, step, last=step == 15)
        errors.append(abs(logs[f"eval/heldout_{watch}"] - expected))
        fractions.append(logs["eval/heldout_scored_share"])
        assert (logs["eval/heldout_bpb_sampling_error"] > 0) == (fractions[-1] < 1)
    assert fractions[0] == fractions[-1] == 1 and max(errors[0], errors[-1]) < 1e-6
    assert np.mean(np.array(errors) <= TOLERANCE) >= 0.9
    assert np.mean(fractions) < 0.5
    assert sum(batch_sizes) == pytest.approx(sum(fractions) * len(monitor.evaluator.heldout.windows), rel=0.05)


def test_reference_is_renewed_when_samples_total_one_pass(model):
    monitor = Monitor(DATA["a"][:250], tiny.get_tokenizer(), every_n_steps=1, tolerance=TOLERANCE, **OPTIONS)
    fractions = [fraction for _, fraction in record_curve(monitor, [model] * 19)]
    renewal_index = fractions.index(1, 1)
    assert 1 - fractions[1] <= sum(fractions[1:renewal_index]) < 1 and fractions[renewal_index + 1] != fractions[1]


def test_large_change_triggers_full_pass(model):
    other_model = tiny.create_gpt2(seed=1)
    assert record_curve(create_monitor(), [model, other_model])[1] == (
        pytest.approx(Evaluator(DATA, tiny.get_tokenizer(), **OPTIONS)(other_model).bpb),
        1,
    )


def test_early_stop_uses_only_full_passes():
    monitor = create_monitor(patience=2)
    fractions = [fraction for _, fraction in record_curve(monitor, list(generate_checkpoints(4))[::-1])]
    assert monitor.should_stop and monitor.best_step == 1 and fractions == [1, 1, 1, 1]


def test_reference_is_restored_on_resume():
    models, first, second = list(generate_checkpoints(6)), create_monitor(), create_monitor()
    record_curve(first, models[:3])
    second.load_state_dict(first.state_dict())
    resumed = record_curve(second, models[3:], 3)
    assert resumed == record_curve(first, models[3:], 3) and resumed[0][1] < 1


def _record_sampled_curve():
    return record_curve(create_monitor(), generate_checkpoints(5))


def test_ranks_sample_identically():
    first, second = run_on_ranks(2, _record_sampled_curve)
    assert first == second and np.array(first) == pytest.approx(np.array(_record_sampled_curve()), rel=1e-6)
