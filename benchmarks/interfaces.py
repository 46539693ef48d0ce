"""Workloads that run one evaluation, or one step without an evaluation, through each public interface."""

import copy
import itertools
import logging
import time
import warnings
from collections.abc import Callable
from typing import Any

import lightning.pytorch as pl
import torch
import transformers

from benchmarks.peers import Workload, create_training_arguments
from ppl_callbacks import Monitor, evaluate, hf, lightning

logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
warnings.filterwarnings("ignore", module="lightning")
StepFunction = Callable[[], None]


class _WrapperModule(pl.LightningModule):
    def __init__(self, lm: Any) -> None:
        super().__init__()
        self.lm = lm

    def training_step(self, batch: Any) -> None:
        """Do nothing: the benchmark calls the callback's hooks directly."""

    def configure_optimizers(self) -> Any:
        return torch.optim.SGD(self.parameters(), lr=0)


class _SetupComplete(Exception):
    """Raised to exit `Trainer.train` once its setup is complete."""


def _set_up_monitor(model: Any, options: dict[str, Any]) -> tuple[StepFunction, Any]:
    monitor, steps = Monitor(**options), itertools.count(1)
    return lambda: monitor.step(model, next(steps)) and None, monitor


def _set_up_lightning(model: Any, options: dict[str, Any]) -> tuple[StepFunction, Any]:
    callback, module, device = lightning.PerplexityCallback(**options), _WrapperModule(model), model.device
    settings = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = pl.Trainer(accelerator=device.type, devices=1, max_epochs=1, enable_model_summary=False, **settings)
    trainer.fit(module, torch.utils.data.DataLoader([0]))
    model.to(device)
    trainer.fit_loop.max_epochs = -1
    callback.on_train_start(trainer, module)
    batch = torch.zeros((8, 1024), dtype=torch.int64, device=device)
    progress = trainer.fit_loop.epoch_loop.automatic_optimization.optim_progress.optimizer.step

    def run_step() -> None:
        callback.on_train_batch_start(trainer, module, batch, 0)
        progress.total.completed += 1
        callback.on_train_batch_end(trainer, module, None, None, 0)

    return run_step, callback.monitor


def _set_up_hf_trainer(model: Any, options: dict[str, Any], **trainer_options: Any) -> tuple[StepFunction, Any]:
    class InterruptCallback(transformers.TrainerCallback):
        def on_epoch_begin(self, *args: Any, **kwargs: Any) -> None:
            raise _SetupComplete

    callback = hf.PerplexityCallback(**options)
    trainer = transformers.Trainer(
        model,
        create_training_arguments(model),
        train_dataset=[{}],
        callbacks=[callback, InterruptCallback],
        **trainer_options,
    )
    trainer.remove_callback(transformers.PrinterCallback)
    try:
        trainer.train()
    except _SetupComplete:
        model.eval()
    hook_arguments = trainer.args, trainer.state, trainer.control

    def run_step() -> None:
        trainer.state.global_step += 1
        callback.on_step_end(*hook_arguments)

    return run_step, callback.monitor


_SETUP_FUNCTIONS = {"Monitor": _set_up_monitor, "Lightning": _set_up_lightning, "HF Trainer": _set_up_hf_trainer}


def create_eval_workloads(
    model: Any, data: Any, tokenizer: Any, *, all_interfaces: bool = True, **options: Any
) -> dict[str, Workload]:
    """Return a workload for `evaluate` and, with `all_interfaces`, for `Monitor` and both callbacks.

    `evaluate` tokenizes on every call. The others tokenize once, here.
    """
    workloads: dict[str, Workload] = {"evaluate": lambda: evaluate(model, data, tokenizer, **options).loss}
    for name, set_up in _SETUP_FUNCTIONS.items() if all_interfaces else ():
        settings = {"data": data, "tokenizer": tokenizer, "every_n_steps": 1, "on_start": False}
        run_step, monitor = set_up(model, settings | options)
        workloads[name] = lambda run_step=run_step, monitor=monitor: run_step() or monitor.result.loss
    return workloads


def create_inherited_eval_workloads(model: Any, tokenizer: Any, texts: list[str]) -> dict[str, Workload]:
    """Return workloads for the callback and `Trainer.evaluate`, whose mean of batch means differs slightly."""
    padding_tokenizer = copy.deepcopy(tokenizer)
    padding_tokenizer.pad_token = padding_tokenizer.pad_token or padding_tokenizer.eos_token
    trainer_options = {
        "eval_dataset": [{"input_ids": ids} for ids in tokenizer(texts).input_ids],
        "data_collator": transformers.DataCollatorForLanguageModeling(padding_tokenizer, mlm=False),
    }
    run_step, monitor = _set_up_hf_trainer(model, {"every_n_steps": 1, "on_start": False}, **trainer_options)
    settings = create_training_arguments(model, per_device_eval_batch_size=8, prediction_loss_only=True)
    baseline_trainer = transformers.Trainer(model, settings, **trainer_options)
    baseline_trainer.remove_callback(transformers.PrinterCallback)
    return {
        "HF Trainer": lambda: run_step() or monitor.result.loss,
        "Trainer.evaluate at 8": lambda: baseline_trainer.evaluate()["eval_loss"],
    }


def measure_idle_microseconds(model: Any, tokenizer: Any, step_count: int = 50_000) -> dict[str, float]:
    """Return each interface's mean time for a step without an evaluation."""
    timings = {}
    for name, set_up in _SETUP_FUNCTIONS.items():
        options = {"data": ["idle"], "tokenizer": tokenizer, "window": 16, "every_n_steps": 10**9, "patience": 3}
        run_step, _ = set_up(model, options)
        start_time = time.perf_counter()
        for _ in range(step_count):
            run_step()
        timings[name] = (time.perf_counter() - start_time) / step_count * 1e6
    return timings
