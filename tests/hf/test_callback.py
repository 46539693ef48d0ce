import copy
import logging.handlers
from pathlib import Path

import datasets
import peft
import pytest
import torch
import transformers
import trl
from transformers import EarlyStoppingCallback, TrainerCallback

from ppl_callbacks.hf import PerplexityCallback
from tests.support import tiny, training
from tests.support.training import (
    LogitScaleSchedule,
    compute_heldout_bpb,
    create_hf_trainer,
    fit_hf,
    get_hf_series,
    load_saved_model,
    set_logit_scale,
)

EVAL_ROWS = [{"input_ids": row, "labels": row} for row in tiny.create_training_rows(4, seed=9)]
LOGIT_SCALES = (9, 4, 9, 2, 9, 3, 9, 5)


def create_hf_callback(**options):
    return training.create_ppl_callback("hf", **options)


@pytest.mark.parametrize("stopper_first", [True, False])
@pytest.mark.parametrize(
    "settings",
    [
        {"save_strategy": "best"},
        {"save_strategy": "best", "eval_strategy": "epoch", "eval_dataset": EVAL_ROWS},
        {"eval_strategy": "steps", "eval_steps": 2, "save_steps": 6, "eval_dataset": []},
        {"eval_strategy": "steps", "eval_steps": 1, "save_steps": 3, "eval_dataset": {"a": EVAL_ROWS, "b": EVAL_ROWS}},
    ],
)
def test_builtin_stopper_and_best_model_follow_our_key(settings, stopper_first):
    callbacks = [LogitScaleSchedule(*LOGIT_SCALES), create_hf_callback()]
    callbacks.insert(0 if stopper_first else 2, EarlyStoppingCallback(2))
    best_settings = {"metric_for_best_model": "heldout_bpb", "load_best_model_at_end": True, "save_total_limit": 1}
    run = fit_hf(callbacks, 30, lr=0, **best_settings, **settings)
    assert run.evaluated_steps == [0, 2, 4, 6, 8] and run.steps == 8
    expected = compute_heldout_bpb(set_logit_scale(tiny.create_gpt2(), 2))
    assert [run.trainer.state.best_metric, compute_heldout_bpb(run.model)] == pytest.approx([expected, expected])
    assert [path.name for path in Path("out").iterdir()] == ["checkpoint-4"]


def test_builtin_stopper_resumes():
    def train_model(steps, **settings):
        builtin_settings = {
            "metric_for_best_model": "eval_heldout_bpb",
            "restore_callback_states_from_checkpoint": True,
        }
        return fit_hf(
            [LogitScaleSchedule(1, 1, 2), EarlyStoppingCallback(3), create_hf_callback()],
            steps,
            lr=0,
            save_steps=2,
            **builtin_settings,
            **settings,
        )

    train_model(8)
    assert train_model(30, resume="out/checkpoint-6").steps == 8


def test_user_best_metric_is_unaffected():
    callback = create_hf_callback()
    user_settings = {"eval_strategy": "steps", "eval_steps": 3, "save_steps": 3, "load_best_model_at_end": True}
    run = fit_hf(
        [LogitScaleSchedule(9, 4, 1, 2, 9), callback],
        9,
        lr=0,
        eval_dataset=EVAL_ROWS,
        save_total_limit=1,
        **user_settings,
    )
    assert run.trainer.state.best_model_checkpoint.endswith("checkpoint-3")
    assert compute_heldout_bpb(load_saved_model(callback.best_model_path)) == pytest.approx(callback.monitor.best_value)


def get_plateau_settings(**settings):
    scheduler = {"lr_scheduler_type": "reduce_lr_on_plateau", "lr_scheduler_kwargs": {"factor": 0.5, "patience": 0}}
    return scheduler | {"metric_for_best_model": "heldout_bpb", "eval_strategy": "steps", "eval_dataset": []} | settings


def test_plateau_scheduler_follows_our_key():
    run = fit_hf(
        [LogitScaleSchedule(2, 2, 1, 1, 3), create_hf_callback()], 8, lr=1e-6, **get_plateau_settings(eval_steps=2)
    )
    assert run.trainer.optimizer.param_groups[0]["lr"] == pytest.approx(0.25e-6)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (get_plateau_settings(eval_steps=3), "eval_steps=2"),
        ({"metric_for_best_model": "heldout_perplexity"}, "metric_for_best_model='heldout_perplexity'"),
        (
            {"metric_for_best_model": "heldout_bpb", "load_best_model_at_end": True, "save_strategy": "no"},
            "save_strategy",
        ),
    ],
)
def test_invalid_settings_raise_before_first_step(settings, message, model):
    with pytest.raises(ValueError, match=message):
        fit_hf([create_hf_callback()], 4, model=model, **settings)
    assert all(map(torch.equal, model.parameters(), tiny.create_gpt2().parameters()))


def test_externally_stopped_run_is_evaluated_at_last_step():
    class StopAtStep3(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            control.should_training_stop = state.global_step == 3

    assert fit_hf([create_hf_callback(), StopAtStep3()], 20).evaluated_steps == [0, 2, 3]


def test_trainer_patches_are_removed_after_training():
    trainer = create_hf_trainer([], 2, metric_for_best_model="heldout_bpb")
    trainer.add_callback(create_hf_callback(check_leaks=True))
    trainer.train()
    assert not {"training_step", "_save_checkpoint", "_determine_best_metric", "_evaluate"} & set(vars(trainer))
    assert "eval_heldout_bpb" not in trainer.evaluate(EVAL_ROWS)


def test_sft_training_with_peft_and_packing_is_unaffected():
    texts = tiny.generate_texts(24, seed=7, words=(10, 14))

    def train_model(callbacks):
        model = tiny.create_llama(attention_dropout=0.1)
        config = trl.SFTConfig(
            "out",
            max_steps=9,
            logging_steps=3,
            use_cpu=True,
            bf16=False,
            report_to="none",
            disable_tqdm=True,
            per_device_train_batch_size=2,
            learning_rate=1e-2,
            max_length=64,
            packing=True,
        )
        trainer = trl.SFTTrainer(
            model,
            config,
            train_dataset=datasets.Dataset.from_dict({"text": texts}),
            callbacks=callbacks,
            processing_class=copy.deepcopy(tiny.get_tokenizer()),
            peft_config=peft.LoraConfig(task_type="CAUSAL_LM"),
        )
        trainer.train()
        return trainer

    data = {"fresh": training.HELDOUT, "seen": texts[:2]}
    callback = PerplexityCallback(data, window=16, every_n_steps=2, check_leaks=True)
    monitored, unmonitored = train_model([callback]), train_model([])
    for key in ("loss", "mean_token_accuracy"):
        assert get_hf_series(monitored, key) == get_hf_series(unmonitored, key)
    assert set(get_hf_series(unmonitored, "num_tokens")) < set(get_hf_series(monitored, "num_tokens"))
    assert get_hf_series(monitored, "eval_heldout_fresh_bpb")[-1] == (
        9,
        pytest.approx(compute_heldout_bpb(unmonitored.model)),
    )
    assert {(d.domain, d.index) for d in callback.monitor.overlap.documents} == {("seen", 0), ("seen", 1)}


def test_stopper_is_reenabled_for_later_trainer():
    stopper, user_settings = (
        EarlyStoppingCallback(1),
        {"eval_strategy": "steps", "eval_steps": 1, "eval_dataset": EVAL_ROWS},
    )
    fit_hf([stopper, create_hf_callback()], 2, metric_for_best_model="heldout_bpb")
    with pytest.raises(training.InjectedCrash):
        fit_hf([stopper, create_hf_callback(), training.CrashInjector(1)], 2, metric_for_best_model="heldout_bpb")
    assert (
        fit_hf([LogitScaleSchedule(1, 2), stopper], 9, lr=0, metric_for_best_model="loss", **user_settings).steps == 2
    )


def test_restoring_callback_states_logs_no_warning():
    fit_hf([create_hf_callback()], 2)
    handler = logging.handlers.BufferingHandler(100)
    logger = logging.getLogger("transformers")
    logger.addHandler(handler)
    try:
        fit_hf([callback := create_hf_callback()], 4, resume=True, restore_callback_states_from_checkpoint=True)
    finally:
        logger.removeHandler(handler)
    assert len(callback.monitor.curve) == 3
    assert not [record for record in handler.buffer if "Ignoring" in record.getMessage()]


def run_search(callbacks, **settings):
    trainer = create_hf_trainer(callbacks, 4, eval_dataset=EVAL_ROWS, eval_strategy="steps", eval_steps=2)
    trainer.model_init, learning_rates = lambda trial: tiny.create_gpt2(), [1e-2, 1e-4]
    space = {"hp_space": lambda trial: {"learning_rate": learning_rates[trial.number]}}
    best_trial = trainer.hyperparameter_search(n_trials=2, backend="optuna", **space, **settings)
    return best_trial.run_id, best_trial.objective


def test_search_keeps_default_objective_and_best_of_each_trial():
    assert run_search([create_hf_callback()]) == run_search([])
    first, second = (compute_heldout_bpb(load_saved_model(f"out/run-{trial}/best-heldout")) for trial in (0, 1))
    assert run_search([create_hf_callback()], compute_objective=lambda metrics: metrics["eval_heldout_bpb"]) == (
        "0",
        pytest.approx(first),
    )
    assert first < second
    off_interval_result = run_search(
        [create_hf_callback(every_n_steps=3)], compute_objective=lambda metrics: metrics["eval_heldout_bpb"]
    )
    assert off_interval_result == ("0", pytest.approx(first))


def test_failed_evaluation_skips_plateau_scheduler(model):
    def raise_in_evaluation(module, args):
        if not module.training and len(callback.monitor.curve) == 2:
            raise RuntimeError

    model.transformer.wte.register_forward_pre_hook(raise_in_evaluation)
    run = fit_hf([callback := create_hf_callback()], 6, model=model, lr=1e-6, **get_plateau_settings(eval_steps=2))
    assert run.steps == 6 and run.trainer.optimizer.param_groups[0]["lr"] == 1e-6


def test_schedule_free_checkpoints_are_unaffected():
    for name, callbacks in {"monitored": [create_hf_callback()], "unmonitored": []}.items():
        fit_hf(callbacks, 4, optim="schedule_free_adamw", output_dir=name)
    assert all(
        map(
            torch.equal,
            load_saved_model("monitored/checkpoint-4").parameters(),
            load_saved_model("unmonitored/checkpoint-4").parameters(),
        )
    )


def test_best_directory_name_is_excluded_from_hub_push():
    trainer = create_hf_trainer([callback := create_hf_callback()], 2, hub_strategy="end")
    trainer.args.push_to_hub = True  # after the Trainer is built, so that it creates no repository
    trainer.train()
    assert callback.best_model_path == "out/_best-heldout"


def test_missing_private_api_raises_at_start(monkeypatch):
    monkeypatch.delattr(transformers.Trainer, "_determine_best_metric")
    with pytest.raises(RuntimeError, match=r"no Trainer\._determine_best_metric"):
        fit_hf([create_hf_callback()], 2)


def test_corrupt_state_file_error_names_file():
    fit_hf([create_hf_callback()], 2)
    Path("out/checkpoint-2/ppl_callbacks-heldout.json").write_text("{")
    with pytest.raises(ValueError, match=r"ppl_callbacks-heldout\.json cannot be read \(remove it"):
        fit_hf([create_hf_callback()], 4, resume=True)
