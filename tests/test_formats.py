"""Files written by released versions. They are never regenerated: later releases must still read them."""

import json
import math
import os
import tarfile
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from ppl_callbacks import Monitor, Result, compare, evaluate, hf, lightning
from tests.support import tiny, training

FORMATS_DIRECTORY = Path(__file__).parent / "formats"
DATA = {"a": ["a" * n + " b c" * 3 for n in range(1, 201)], "b": [{"prompt": "c", "completion": " 🐕 b"}] * 2}
RUN_DATA = ["a b c " * n for n in range(1, 9)]


def create_biased_model(bias):
    """Return a unigram model that adds `bias` to the logit of "a"."""
    model = torch.nn.Sequential(torch.nn.Embedding(262, 1), torch.nn.Linear(1, 262)).requires_grad_(False)
    model[1].weight.zero_()
    model[1].bias.zero_()[259] = bias
    return model


def create_monitor():
    options = {"patience": 2, "confidence": 0.9, "tolerance": 0.5, "check_leaks": True, "leak_ngram": 2}
    return Monitor(
        DATA | {"c": ["wxyz"] * 2}, tiny.create_markerless_tokenizer(), window=32, every_n_steps=1, **options
    )


def test_result_version_1_loads():
    stored, fresh = Result.load(FORMATS_DIRECTORY / "result-v1.json"), create_monitor()
    fresh.step(create_biased_model(0), 0)
    assert stored.ppl == pytest.approx(262) and stored.fingerprint == fresh.result.fingerprint
    assert stored.domains["b"].bpb == pytest.approx(11 * math.log2(262) / 7)
    assert compare(stored, fresh.result).interval == pytest.approx((0, 0), abs=1e-5)


def test_result_version_1_loads_optional_step_model_and_precision():
    stored, older = (
        Result.load(FORMATS_DIRECTORY / "result-v1-of-a-run.json"),
        Result.load(FORMATS_DIRECTORY / "result-v1.json"),
    )
    assert (stored.step, stored.model, stored.precision) == (7, "Sequential", "float32")
    assert (older.step, older.model, older.precision) == (None, None, None)
    fresh = evaluate(create_biased_model(3), DATA, tiny.create_markerless_tokenizer(), window=32)
    assert compare(stored, fresh).interval == pytest.approx((0, 0), abs=1e-5)


def test_state_version_1_resumes():
    """Saved at step 2, with the best at step 1, a `wait_count` of 1, and domain c trained on."""
    resumed = create_monitor()
    resumed.load_state_dict(json.loads((FORMATS_DIRECTORY / "state-v1.json").read_text()))
    assert (resumed.best_step, resumed.should_stop, len(resumed.curve)) == (1, False, 3)
    logs = resumed.step(create_biased_model(1), 3)
    assert resumed.should_stop and logs["eval/heldout_c_leaked"] > 0


def resume_stored_run(directory, version=1, **settings):
    """Resume a moved 12-step run that was interrupted at step 6, with its best at step 4. Later steps score worse."""
    with tarfile.open(FORMATS_DIRECTORY / f"runs-v{version}.tar.gz") as archive:
        archive.extractall("moved", filter="data")
    if settings.pop("overwritten", False):
        os.utime(f"moved/{directory}/best-heldout/model.safetensors")
    model, schedule = tiny.create_gpt2(n_embd=4, n_layer=1, n_positions=16), training.LogitScaleSchedule(5)
    integration = lightning if directory.startswith("lightning") else hf
    options = {
        "window": 16,
        "every_n_steps": 2,
        "check_leaks": version > 1,
        "results_dir": f"moved/{directory}-results",
    }
    callback = integration.PerplexityCallback(RUN_DATA, tiny.create_markerless_tokenizer(), **options)
    if integration is hf:
        settings |= {"output_dir": f"moved/{directory}", "save_steps": 6, "save_total_limit": 1}
        training.fit_hf([schedule, callback], 12, model=model, lr=0, resume=True, **settings)
        model = training.load_saved_model(callback.best_model_path)
    else:
        module, checkpoint_callback = (
            training.TinyLightningModule(model, 0, torch.optim.SGD),
            ModelCheckpoint(f"moved/{directory}"),
        )
        training.fit_lightning(
            [schedule, callback, checkpoint_callback], 12, module=module, resume=f"moved/{directory}/step=6.ckpt"
        )
        module.load_state_dict(torch.load(callback.best_model_path, weights_only=True)["state_dict"])
    best_result = evaluate(model, RUN_DATA, tiny.create_markerless_tokenizer(), window=16)
    assert best_result.bpb == pytest.approx(callback.monitor.best_value, rel=1e-6)
    assert [point.step for point in callback.monitor.curve] == list(range(0, 13, 2))
    return callback


@pytest.mark.parametrize("directory", ["lightning", "hf", "hf-own-metric"])
def test_checkpoints_version_1_resume(directory):
    callback = resume_stored_run(directory)
    assert callback.monitor.best_step == 4
    assert compare(Result.load("moved/result.json"), callback.monitor.result).delta_bpb == pytest.approx(0, abs=1e-5)
    if directory == "hf":  # its best was the Trainer's `best_model_checkpoint`
        assert sorted(os.listdir("moved/hf")) == ["best-heldout", "checkpoint-12"]


@pytest.mark.parametrize("directory", ["lightning", "lightning-followed", "hf", "hf-followed"])
def test_checkpoints_version_2_resume(directory):
    """Written by c002788. In the "followed" runs, the best is a checkpoint of the user's that follows our key."""
    monitor = resume_stored_run(directory, version=2).monitor
    assert monitor.best_step == 4
    stored = [Result.load(f"moved/{directory}-results/step-{point.step}.json") for point in monitor.curve]
    assert [result.bpb for result in stored] == [point.bpb for point in monitor.curve]
    assert {result.fingerprint for result in stored} == {monitor.result.fingerprint}


def test_version_1_best_stays_trainer_best_when_metric_is_our_key():
    assert resume_stored_run("hf", metric_for_best_model="heldout_bpb").best_model_path == "moved/hf/checkpoint-4"


def test_version_1_best_overwritten_after_checkpoint_is_ignored():
    assert resume_stored_run("hf-own-metric", overwritten=True).monitor.best_step == 8


def create_question_monitor():
    questions = [{"prompt": "c" * n, "choices": [" a", " b"], "answer": n % 3 // 2} for n in range(1, 10)]
    options = {"patience": 2, "confidence": 0.9, "check_leaks": True, "leak_ngram": 2, "max_tokens": 2000}
    data = DATA | {"c": ["wxyz"] * 2, "q": questions}
    return Monitor(data, tiny.create_markerless_tokenizer(), window=32, every_n_steps=1, **options)


def test_result_version_2_loads():
    """A sample of uneven domains, one of them questions, scored by `create_biased_model(3)`."""
    stored, fresh = Result.load(FORMATS_DIRECTORY / "result-v2.json"), create_question_monitor()
    fresh.step(create_biased_model(3), 0)
    assert (stored.fingerprint, stored.choice_accuracy) == (fresh.result.fingerprint, pytest.approx(6 / 9))
    assert compare(stored, fresh.result).interval == pytest.approx((0, 0), abs=1e-5)


def test_state_version_2_resumes():
    """Saved at step 2, with the best at step 1, a `wait_count` of 1, and domain c's 8 tokens trained on."""
    resumed = create_question_monitor()
    resumed.load_state_dict(json.loads((FORMATS_DIRECTORY / "state-v2.json").read_text()))
    assert (resumed.best_step, resumed.should_stop, len(resumed.curve)) == (1, False, 3)
    resumed.observe(torch.zeros(1, 2, dtype=torch.int64))
    logs = resumed.step(create_biased_model(1), 3)
    assert resumed.should_stop and logs["eval/heldout_c_leaked"] > 0 and logs["eval/heldout_train_tokens"] == 10
