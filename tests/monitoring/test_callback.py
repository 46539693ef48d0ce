"""Callback behavior that is common to Lightning and the Hugging Face Trainer."""

import os
from pathlib import Path

import pytest
import torch
import wandb
from lightning.pytorch.loggers import CSVLogger, WandbLogger
from schedulefree import AdamWScheduleFree

from ppl_callbacks.models import compilation
from tests.support import tiny, training
from tests.support.ranks import run_on_ranks
from tests.support.training import (
    LogitScaleSchedule,
    compute_heldout_bpb,
    configure_checkpointing,
    create_ppl_callback,
    fit_with_framework,
    load_saved_model,
)
from tests.support.wandb_file import OfflineRun

pytestmark = pytest.mark.parametrize("framework", ["lightning", "hf"])


def get_accumulation_settings(framework, batch_count):
    return {"gradient_accumulation_steps" if framework == "hf" else "accumulate_grad_batches": batch_count}


def test_interval_counts_optimizer_steps_under_accumulation(framework):
    run = fit_with_framework(framework, [create_ppl_callback(framework)], 6, **get_accumulation_settings(framework, 4))
    assert run.evaluated_steps == [0, 2, 4, 6]
    assert [run.curve[0][1], run.curve[-1][1]] == pytest.approx(
        [compute_heldout_bpb(tiny.create_gpt2()), compute_heldout_bpb(run.model)]
    )


def test_last_step_is_evaluated_regardless_of_logging_interval(framework):
    settings = (
        {"num_train_epochs": 1, "logging_steps": 5} if framework == "hf" else {"max_epochs": 1, "log_every_n_steps": 5}
    )
    run = fit_with_framework(
        framework, [create_ppl_callback(framework, every_n_steps=3, on_start=False)], -1, **settings
    )
    assert run.evaluated_steps == [3, 6, 8] and len(run.losses) == 1


@pytest.mark.parametrize("callback_first", [True, False])
def test_best_weights_are_saved_in_any_callback_order(framework, callback_first, capsys):
    callback, schedule = create_ppl_callback(framework, every_n_steps=1), LogitScaleSchedule(3, 1, 2)
    run = fit_with_framework(
        framework,
        [callback, schedule] if callback_first and framework == "lightning" else [schedule, callback],
        3,
        lr=0,
    )
    assert compute_heldout_bpb(load_saved_model(callback.best_model_path)) == pytest.approx(run.curve[2][1])
    assert run.curve[2][1] == min(bpb for _, bpb in run.curve[1:])
    assert f"checkpoint: {callback.best_model_path}" in capsys.readouterr().out
    assert len(list(Path().glob("**/best-*.ckpt"))) == (framework == "lightning")


def test_nothing_is_saved_when_checkpointing_is_off(framework):
    callback = create_ppl_callback(framework)
    fit_with_framework(
        framework, [callback], 4, **({"save_strategy": "no"} if framework == "hf" else {"enable_checkpointing": False})
    )
    assert callback.best_model_path is None
    assert not [path for path in Path().glob("**/*") if path.suffix in (".ckpt", ".safetensors")]


def test_wait_count_is_restored_on_resume(framework, capsys):
    checkpoint_callbacks, settings, get_path = configure_checkpointing(framework, 1)
    schedule = LogitScaleSchedule(3, 1, 2)
    fit_with_framework(
        framework,
        [schedule, create_ppl_callback(framework, every_n_steps=1, patience=3), *checkpoint_callbacks],
        4,
        lr=0,
        **settings,
    )
    callback = create_ppl_callback(framework, every_n_steps=1, patience=3)
    run = fit_with_framework(
        framework, [schedule, callback, *checkpoint_callbacks], 20, lr=0, resume=get_path(4), **settings
    )
    assert (run.steps, callback.monitor.best_step) == (5, 2)
    assert [point.step for point in callback.monitor.curve] == [0, 1, 2, 3, 4, 5]
    assert "Stopping at step 5: heldout bpb has not improved" in capsys.readouterr().out
    assert compute_heldout_bpb(load_saved_model(callback.best_model_path)) == pytest.approx(callback.monitor.best_value)


def test_resume_with_changed_data_drops_best(framework, capsys):
    checkpoint_callbacks, settings, get_path = configure_checkpointing(framework, 2)
    schedule = LogitScaleSchedule(1, 1, 3)
    fit_with_framework(
        framework, [schedule, first := create_ppl_callback(framework), *checkpoint_callbacks], 2, lr=0, **settings
    )
    callback = create_ppl_callback(framework, training.HELDOUT[:3], patience=2)
    run = fit_with_framework(
        framework, [schedule, callback, *checkpoint_callbacks], 6, lr=0, resume=get_path(2), **settings
    )
    assert "fingerprint of heldout has changed" in capsys.readouterr().err
    assert (run.steps, callback.monitor.best_step) == (6, 4)
    assert load_saved_model(callback.best_model_path).transformer.ln_f.weight[0] == 3
    assert load_saved_model(first.best_model_path).transformer.ln_f.weight[0] == 1


def test_resume_with_changed_data_resets_plateau_scheduler(framework):
    class PlateauModule(training.TinyLightningModule):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": "eval/heldout_bpb"}}

    def train_and_get_lr(data, steps, resume):
        checkpoint_callbacks, settings, get_path = configure_checkpointing(framework, 2)
        if framework == "hf":
            settings |= {"lr_scheduler_type": "reduce_lr_on_plateau", "metric_for_best_model": "heldout_bpb"}
            settings |= {"lr_scheduler_kwargs": {"factor": 0.5, "patience": 0}, "lr": 1e-6}
            settings |= {"eval_strategy": "steps", "eval_steps": 2, "eval_dataset": []}
        else:
            settings["module"] = PlateauModule(lr=1e-6)
        callbacks = [
            LogitScaleSchedule(1, 1, 9, 9, 8, 8, 9),
            create_ppl_callback(framework, data),
            *checkpoint_callbacks,
        ]
        trainer = fit_with_framework(
            framework, callbacks, steps, resume=resume and get_path(resume), **settings
        ).trainer
        return (trainer.optimizer if framework == "hf" else trainer.optimizers[0]).param_groups[0]["lr"]

    train_and_get_lr(training.HELDOUT, 2, None)
    assert train_and_get_lr(training.HELDOUT[:3], 8, 2) == pytest.approx(0.5e-6)  # only step 8 fails to improve


def _train_with_optional_crash(framework, should_crash, resume):
    checkpoint_callbacks, settings, get_path = configure_checkpointing(framework, 2)
    model, callback = tiny.create_gpt2(), create_ppl_callback(framework, patience=2, check_leaks=True, confidence=0.9)

    def exit_process(module, args):
        if should_crash and not module.training and len(callback.monitor.curve) == 3 and args[0].shape[1] > 8:
            os._exit(9)

    model.transformer.wte.register_forward_pre_hook(exit_process)
    schedule = LogitScaleSchedule(4, 4, 3, 3, 1, 1, 2)
    run = fit_with_framework(
        framework,
        [schedule, callback, *checkpoint_callbacks],
        30,
        model=model,
        lr=0,
        resume=resume and get_path(resume),
        **settings,
    )
    return run.steps, callback.monitor.curve


def test_run_killed_during_evaluation_resumes_to_same_result(framework):
    with pytest.raises(AssertionError, match=r"exit codes \[9\]"):
        run_on_ranks(1, _train_with_optional_crash, framework, True, None, init=False)
    resumed = _train_with_optional_crash(framework, False, 4)
    assert resumed == _train_with_optional_crash(framework, False, None) and resumed[0] == 10


@pytest.mark.parametrize("case", ["plain", "accumulation", "checkpointing", "mixed", "true 16-bit", "schedule-free"])
def test_training_is_bit_identical(framework, case):
    def train_model(callbacks):
        model, settings = tiny.create_gpt2(dropout=0.2), {}
        if case == "accumulation":
            settings = get_accumulation_settings(framework, 3)
        elif case == "checkpointing":
            model.activation_checkpointing_enable()
        elif case == "mixed":
            settings = {"bf16": True} if framework == "hf" else {"precision": "bf16-mixed"}
        elif case == "true 16-bit":
            model, settings = model.bfloat16(), {} if framework == "hf" else {"precision": "bf16-true"}
        elif case == "schedule-free" and framework == "hf":
            settings = {"optim": "schedule_free_adamw"}
        elif case == "schedule-free":
            settings = {"module": training.TinyLightningModule(model, optimizer=AdamWScheduleFree)}
        settings |= {"logging_steps": 3} if framework == "hf" else {}
        return fit_with_framework(framework, callbacks, 11, model=model, **settings)

    callback = create_ppl_callback(framework, check_leaks=True)
    unmonitored, monitored = train_model([]), train_model([callback])
    assert monitored.losses == unmonitored.losses and len(monitored.curve) == 7
    assert all(map(torch.equal, monitored.model.parameters(), unmonitored.model.parameters()))
    best_model = load_saved_model(callback.best_model_path)
    with torch.autocast("cpu", enabled=case == "mixed"):
        rescored = compute_heldout_bpb(best_model.bfloat16() if case == "true 16-bit" else best_model)
    assert rescored == pytest.approx(callback.monitor.best_value, rel=1e-6)
    if case == "schedule-free":
        assert monitored.curve[-1][1] != pytest.approx(compute_heldout_bpb(monitored.model), rel=1e-4)


def test_compiled_training_is_not_recompiled(framework):
    def count_training_graphs(callbacks):
        torch.compiler.reset()
        torch._dynamo.utils.counters.clear()
        if framework == "hf":
            run = fit_with_framework(framework, callbacks, 3, torch_compile=True, torch_compile_backend="eager")
        else:
            run = fit_with_framework(framework, callbacks, 3, model=torch.compile(tiny.create_gpt2(), backend="eager"))
        evaluation_graphs = torch._dynamo.eval_frame._debug_get_cache_entry_list(compilation._call_forward)
        assert bool(evaluation_graphs) == bool(callbacks)
        return torch._dynamo.utils.counters["stats"]["unique_graphs"] - len(evaluation_graphs), run.losses

    try:
        monitored = count_training_graphs([create_ppl_callback(framework, every_n_steps=1)])
        assert monitored == count_training_graphs([]) and monitored[0] > 0
    finally:
        for name in [name for name in os.environ if name.startswith("ACCELERATE_DYNAMO")]:
            del os.environ[name]


def test_two_callbacks_save_separate_bests(framework):
    first, second = create_ppl_callback(framework), create_ppl_callback(framework, name="other", every_n_steps=3)
    fit_with_framework(framework, [LogitScaleSchedule(3, 3, 1, 2, 3), first, second], 6, lr=0)
    assert (first.monitor.best_step, second.monitor.best_step) == (4, 3)
    for callback in (first, second):
        assert compute_heldout_bpb(load_saved_model(callback.best_model_path)) == pytest.approx(
            callback.monitor.best_value
        )
    with pytest.raises((ValueError, RuntimeError), match=r"its own name=|more than one stateful"):
        fit_with_framework(framework, [create_ppl_callback(framework), create_ppl_callback(framework)], 1)


def test_logger_or_report_failure_does_not_stop_training(framework, capsys):
    def raise_on_heldout_keys(logs):
        if any("heldout" in key for key in logs):
            raise OSError("disk full")

    class FailingLogger(CSVLogger):
        def log_metrics(self, metrics, step=None):
            raise_on_heldout_keys(metrics)

    class FailingLogCallback(LogitScaleSchedule):
        def on_log(self, *args, logs, **kwargs):
            raise_on_heldout_keys(logs)

    Path("file").touch()
    settings = {} if framework == "hf" else {"logger": FailingLogger(".")}
    assert (
        fit_with_framework(
            framework, [FailingLogCallback(1), create_ppl_callback(framework, report="file/page.html")], 4, **settings
        ).steps
        == 4
    )
    errors = capsys.readouterr().err
    assert "disk full" in errors and "report failed" in errors


def _train_with_wandb(framework):
    rows = tiny.create_training_rows(8)
    data = {"fresh": training.HELDOUT, "seen": [tiny.get_tokenizer().decode(rows[0])]}
    callback = create_ppl_callback(
        framework, data, every_n_steps=4, patience=2, watch="fresh_bpb", check_leaks=True, leak_ngram=8
    )
    if framework == "hf":
        settings = {"report_to": ["wandb", "tensorboard"], "include_num_input_tokens_seen": True, "save_total_limit": 1}
    else:
        settings = {"logger": [CSVLogger("."), WandbLogger(offline=True)], "devices": 2, "strategy": "ddp"}
    run = fit_with_framework(framework, [callback], 200, rows=rows, model=tiny.create_gpt2(dropout=0.1), **settings)
    if wandb.run:
        wandb.log({"other code": 1})
        wandb.finish()
        wandb.teardown()
    return run.steps, callback.best_model_path


def test_two_ranks_log_complete_run_to_wandb(framework):
    (stop_step, best_path), second_outcome = run_on_ranks(2, _train_with_wandb, framework, init=False)
    assert second_outcome == (stop_step, best_path)
    run = OfflineRun()
    axis, loss, step_offset = (
        ("train/global_step", "train/loss", 0) if framework == "hf" else ("trainer/global_step", "loss", 1)
    )
    assert [x + step_offset for x, _ in run.get_series(loss, axis)] == list(range(1, stop_step + 1))
    baseline, *curve = run.get_series("eval/heldout_fresh_bpb", axis)
    assert [baseline[0], *(x + step_offset for x, _ in curve)] == list(range(0, stop_step + 1, 4))
    values = [bpb for _, bpb in curve]
    assert stop_step < 200 and values.index(min(values)) == len(values) - 3
    assert compute_heldout_bpb(load_saved_model(best_path)) == pytest.approx(min(values), rel=1e-6)

    assert not any(
        metric.summary.ListFields() for metric in run.get_records("metric")
    )  # a min or max would make it a dict
    hidden_keys = {
        metric.name for metric in run.get_records("metric") if metric.options.hidden and metric.step_metric == axis
    }
    visible_keys = {
        key.removeprefix("eval/heldout_")
        for row in run.rows
        for key in set(row) - hidden_keys
        if key.startswith("eval/")
    }
    assert visible_keys == {"bpb", "loss", "ppl", "accuracy", "leaked", "fresh_bpb", "seen_bpb"}
    assert run.get_series("eval/heldout_train_tokens", axis)[-1][1] == stop_step * 2 * 2 * 16
    assert run.get_series("eval/heldout_best", axis) == [(x, min(values[: i + 1])) for i, (x, _) in enumerate(curve)]
    assert run.get_series("eval/heldout_best_step", axis)[-1][1] == stop_step - 8
    assert {"window": 16, "stride": 8}.items() <= run.config["heldout"].items() and run.config["heldout"]["fingerprint"]
    assert [alert.title for alert in run.get_records("alert")] == [
        "heldout: leak into training",
        "heldout: training stopped",
    ]
    assert (
        run.get_series("eval/heldout_fresh_leaked", axis)[-1][1]
        == 0
        < run.get_series("eval/heldout_seen_leaked", axis)[-1][1]
    )
    assert any("other code" in row for row in run.rows)
    if framework == "hf":
        assert all("train/num_input_tokens_seen" in row for row in run.rows if "eval/heldout_bpb" in row)
        assert b"eval/heldout_bpb" in next(Path().glob("**/events.out*")).read_bytes()
