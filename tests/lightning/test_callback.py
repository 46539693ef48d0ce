import json
from pathlib import Path

import fsspec
import lightning.pytorch as pl
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint, WeightAveraging
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.data import DataLoader

from tests.support import tiny, training
from tests.support.plain import CustomHeadModel
from tests.support.training import (
    LogitScaleSchedule,
    TinyLightningModule,
    compute_heldout_bpb,
    fit_lightning,
    load_saved_model,
    set_logit_scale,
)

KEY = "eval/heldout_bpb"


def create_lightning_callback(**options):
    return training.create_ppl_callback("lightning", **options)


def test_pytorch_lightning_namespace_is_supported():
    class LegacyModule(pytorch_lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.lm = tiny.create_gpt2()

        def training_step(self, batch):
            return self.lm(batch, labels=batch).loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0)

    callback, stopper = create_lightning_callback(), pytorch_lightning.callbacks.EarlyStopping(KEY, patience=1)
    trainer = training.create_lightning_trainer([stopper, callback], pytorch_lightning, max_steps=20)
    trainer.fit(LegacyModule(), DataLoader(tiny.create_training_rows()))
    assert trainer.global_step == 4 and compute_heldout_bpb(
        load_saved_model(callback.best_model_path)
    ) == pytest.approx(compute_heldout_bpb(tiny.create_gpt2()))


def test_tensorboard_logs_each_point_once_at_loss_step():
    tensorboard_logger = TensorBoardLogger(".")
    fit_lightning([create_lightning_callback()], 5, logger=[CSVLogger(".", name="csv"), tensorboard_logger])
    events = EventAccumulator(tensorboard_logger.log_dir).Reload()
    assert [event.step for event in events.Scalars(KEY)] == [0, 1, 3, 4]
    assert [event.step for event in events.Scalars("loss")] == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("interval_settings", [{}, {"every_n_train_steps": 3}])
@pytest.mark.parametrize("row_count", [6, 64])
def test_builtin_callbacks_count_evaluations_and_save_scored_weights(interval_settings, row_count):
    callback, checkpoint_callback = (
        create_lightning_callback(),
        ModelCheckpoint("out", monitor=KEY, save_top_k=2, save_last=True, **interval_settings),
    )
    callbacks = [
        EarlyStopping(KEY, patience=2),
        checkpoint_callback,
        callback,
        LogitScaleSchedule(9, 4, 9, 2, 9, 3, 9, 5),
    ]
    run = fit_lightning(callbacks, 30, lr=0, rows=tiny.create_training_rows(row_count))
    assert run.steps == 8 and callback.best_model_path == checkpoint_callback.best_model_path
    scores = sorted(score.item() for score in checkpoint_callback.best_k_models.values())
    assert scores == pytest.approx(
        [compute_heldout_bpb(set_logit_scale(tiny.create_gpt2(), scale)) for scale in (2, 3)]
    )
    for path, score in checkpoint_callback.best_k_models.items():
        assert compute_heldout_bpb(load_saved_model(path)) == pytest.approx(score.item())
    assert len(list(Path("out").glob("*.ckpt"))) == 3
    assert [path.stem for path in Path("out").glob("*.json")] == [Path(checkpoint_callback.best_model_path).name]


def test_builtin_stopper_resumes():
    def create_callbacks():
        checkpoint_callback = ModelCheckpoint("out", "{step}", every_n_train_steps=2, save_top_k=-1)
        return [
            LogitScaleSchedule(1, 1, 2),
            EarlyStopping(KEY, patience=3),
            create_lightning_callback(),
            checkpoint_callback,
        ]

    fit_lightning(create_callbacks(), 6, lr=0)
    assert fit_lightning(create_callbacks(), 30, lr=0, resume="out/step=6.ckpt").steps == 8


@pytest.mark.parametrize(
    ("consumer", "message"),
    [(EarlyStopping(KEY, mode="max"), "Set mode='min'"), (ModelCheckpoint(monitor="eval_heldout_bpb"), KEY)],
)
def test_invalid_settings_raise_before_first_step(consumer, message):
    module = TinyLightningModule()
    with pytest.raises(ValueError, match=message):
        fit_lightning([create_lightning_callback(), consumer], 4, module=module)
    assert module.global_step == 0


def test_plateau_scheduler_steps_once_per_evaluation():
    class PlateauModule(TinyLightningModule):
        def configure_optimizers(self):
            optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1)
            scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
            return {
                "optimizer": optimizer,
                "lr_scheduler": {"scheduler": scheduler, "monitor": KEY, "interval": "step"},
            }

    run = fit_lightning([LogitScaleSchedule(2, 2, 1), create_lightning_callback()], 8, module=PlateauModule())
    assert run.trainer.optimizers[0].param_groups[0]["lr"] == 0.25


def test_training_with_two_optimizers_is_unaffected():
    class ManualOptimizationModule(TinyLightningModule):
        automatic_optimization = False

        def training_step(self, batch):
            self.manual_backward(self.lm(batch, labels=batch).loss)
            for optimizer in self.optimizers():
                optimizer.step()
                optimizer.zero_grad()

        def configure_optimizers(self):
            parameters = list(self.parameters())
            return [torch.optim.SGD(group, lr=0.1) for group in (parameters[:5], parameters[5:])]

    callback = create_lightning_callback(every_n_steps=3)
    monitored, unmonitored = (
        fit_lightning(c, 12, module=ManualOptimizationModule(tiny.create_gpt2(dropout=0.2))) for c in ([callback], [])
    )
    assert [point.step for point in callback.monitor.curve] == [0, 4, 6, 10, 12]
    assert all(map(torch.equal, monitored.model.parameters(), unmonitored.model.parameters()))


def test_averaged_weights_are_scored_and_saved():
    callback = create_lightning_callback()
    monitored, unmonitored = (
        fit_lightning([callback, WeightAveraging(use_buffers=False)], 6),
        fit_lightning([WeightAveraging(use_buffers=False)], 6),
    )
    assert monitored.curve[-1][1] == pytest.approx(compute_heldout_bpb(unmonitored.model))
    assert compute_heldout_bpb(load_saved_model(callback.best_model_path)) == pytest.approx(callback.monitor.best_value)
    assert all(map(torch.equal, monitored.model.parameters(), unmonitored.model.parameters()))


def test_externally_stopped_run_is_evaluated_at_last_step():
    class StopAtStep3(pl.Callback):
        def on_train_batch_end(self, trainer, *args):
            trainer.should_stop = trainer.global_step == 3

    assert fit_lightning([create_lightning_callback(), StopAtStep3()], 20).evaluated_steps == [0, 2, 3]


def test_model_is_inferred_or_selected_by_path():
    class DistillationModule(TinyLightningModule):
        def __init__(self):
            super().__init__()
            self.parts = torch.nn.ModuleDict({"teacher": tiny.create_gpt2(seed=1)})

    class NoForwardModule(TinyLightningModule):
        def training_step(self, batch):
            return self.lm(batch).mean()

    class ForwardModule(NoForwardModule):
        def forward(self, ids):
            return self.lm(ids) * 2

    with pytest.raises(ValueError, match=r"2 language models \['lm', 'parts.teacher'\].*model="):
        fit_lightning([create_lightning_callback()], 1, module=DistillationModule())
    for module, options, expected in [
        (DistillationModule(), {"model": "parts.teacher"}, tiny.create_gpt2(seed=1)),
        (NoForwardModule(CustomHeadModel()), {}, CustomHeadModel()),
        (ForwardModule(CustomHeadModel()), {}, CustomHeadModel(lambda m, h: m.lm_head(h) * 2)),
    ]:
        assert fit_lightning([create_lightning_callback(**options)], 1, module=module).curve[0][1] == pytest.approx(
            compute_heldout_bpb(expected)
        )


def test_batches_without_ids_raise_at_first_step():
    with pytest.raises(ValueError, match=r"cannot find the token ids.*'text'"):
        fit_lightning([create_lightning_callback(check_leaks=True)], 4, rows=[{"text": "ba"}] * 4)


def test_callback_is_reusable_for_second_run():
    callback = create_lightning_callback()
    first, second = fit_lightning([callback], 4), fit_lightning([callback], 4)
    assert first.curve == second.curve and second.evaluated_steps == [0, 2, 4]


class CliModule(TinyLightningModule):
    def __init__(self):
        super().__init__()

    def train_dataloader(self):
        return DataLoader(tiny.create_training_rows())


def test_lightning_cli_instantiates_callback(monkeypatch):
    monkeypatch.setattr("sys.argv", ["train.py"])
    tiny.get_tokenizer().save_pretrained("tokenizer")
    Path("valid.json").write_text(json.dumps(training.HELDOUT))
    options = {"data": {"prose": "valid.json"}, "tokenizer": "tokenizer", "window": 16, "every_n_steps": 2}
    callback = {"class_path": "ppl_callbacks.lightning.PerplexityCallback", "init_args": options}
    cli = LightningCLI(CliModule, args=["fit", "--trainer.max_steps=2", f"--trainer.callbacks+={json.dumps(callback)}"])
    assert cli.trainer.callback_metrics["eval/heldout_prose_bpb"].item() == pytest.approx(
        compute_heldout_bpb(cli.model.lm)
    )


@pytest.mark.parametrize("interval_settings", [{}, {"every_n_train_steps": 3}])
def test_last_ckpt_keeps_interval_before_first_evaluation(interval_settings):
    checkpoint_callback = ModelCheckpoint("out", monitor=KEY, save_last=True, **interval_settings)
    callbacks = [
        create_lightning_callback(every_n_steps=50, on_start=False),
        checkpoint_callback,
        training.CrashInjector(7),
    ]
    with pytest.raises(training.InjectedCrash):
        fit_lightning(callbacks, 30, rows=tiny.create_training_rows(6))
    assert [path.name for path in Path("out").iterdir()] == ["last.ckpt"]
    assert torch.load("out/last.ckpt", weights_only=True)["global_step"] == 6


def test_best_used_for_resume_is_not_deleted():
    first, second = create_lightning_callback(), create_lightning_callback()
    fit_lightning([LogitScaleSchedule(2), first, ModelCheckpoint("out")], 2, lr=0)
    fit_lightning([LogitScaleSchedule(1), second, ModelCheckpoint("out")], 4, lr=0, resume=first.best_model_path)
    assert Path(first.best_model_path).exists() and second.monitor.best_step == 4


def test_stop_delayed_by_min_steps_is_reported_once(capsys):
    assert (
        fit_lightning(
            [LogitScaleSchedule(1, 2), create_lightning_callback(every_n_steps=1, patience=1)], 20, lr=0, min_steps=8
        ).steps
        == 8
    )
    stdout = capsys.readouterr().out
    assert stdout.count("Stopping") == stdout.count("Best heldout bpb") == 1


def test_user_class_with_builtin_callback_name_is_ignored():
    user_callbacks = [
        type(name, (pl.Callback,), {})() for name in ("EarlyStopping", "ModelCheckpoint", "WeightAveraging")
    ]
    assert fit_lightning([create_lightning_callback(), *user_callbacks], 2).steps == 2


def test_missing_private_api_raises_at_start(monkeypatch):
    monkeypatch.delattr(EarlyStopping, "_should_skip_check")
    with pytest.raises(RuntimeError, match=r"no EarlyStopping\._should_skip_check"):
        fit_lightning([create_lightning_callback(), EarlyStopping(KEY)], 2)


def test_async_checkpoint_io_saves_complete_best():
    callback = create_lightning_callback()
    fit_lightning([callback], 4, plugins=[pl.plugins.AsyncCheckpointIO()])
    assert compute_heldout_bpb(load_saved_model(callback.best_model_path)) == pytest.approx(
        callback.monitor.curve[-1].bpb
    )


def test_best_is_saved_at_url():
    callback = create_lightning_callback()
    fit_lightning([callback, ModelCheckpoint("memory://run/checkpoints")], 4)
    saved_paths = fsspec.filesystem("memory").ls("/run/checkpoints", detail=False)
    assert callback.best_model_path == "memory://run/checkpoints/best-heldout-step=4.ckpt"
    assert [Path(path).name for path in sorted(saved_paths) if "best" in path] == [
        "best-heldout-step=4.ckpt",
        "best-heldout-step=4.ckpt.json",
    ]


def test_second_fit_continues_first_run():
    callback, module = create_lightning_callback(), TinyLightningModule(lr=0)
    trainer = training.create_lightning_trainer([LogitScaleSchedule(1, 1, 2), callback], max_steps=2)
    for trainer.fit_loop.epoch_loop.max_steps in (2, 4):
        trainer.fit(module, DataLoader(tiny.create_training_rows()))
    assert ([point.step for point in callback.monitor.curve], callback.monitor.best_step) == ([0, 2, 4], 2)
    assert Path(callback.best_model_path).exists()
