"""A Lightning Trainer as a `TrainerAdapter`, with its checkpoint I/O and its consumers of our keys."""

import math
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch

from ppl_callbacks.config import MonitorConfig
from ppl_callbacks.lightning import internals
from ppl_callbacks.lightning.internals import (
    AsyncCheckpointIO,
    EarlyStopping,
    ModelCheckpoint,
    Trainer,
    WandbLogger,
    WeightAveraging,
    is_lightning_instance,
)
from ppl_callbacks.logging import log_and_suppress_errors
from ppl_callbacks.models.eval_context import use_optimizer_eval_weights
from ppl_callbacks.models.metadata import collect_model_metadata, get_key_prefix
from ppl_callbacks.models.parallelism import Submodule
from ppl_callbacks.monitoring.adapter import CheckpointIO, TrainerAdapter, reset_plateau_scheduler
from ppl_callbacks.monitoring.callback import ConsumableKeys
from ppl_callbacks.monitoring.early_stopping import StopperState
from ppl_callbacks.monitoring.migrations import find_version_1_lightning_best
from ppl_callbacks.monitoring.monitor import Monitor
from ppl_callbacks.patching import patch_attribute
from ppl_callbacks.reporting.records import Evaluation, Logs, is_lower_better


def _find_callbacks[T](trainer: Trainer, kind: type[T]) -> list[T]:
    return [callback for callback in trainer.callbacks if is_lightning_instance(callback, kind)]  # type: ignore[attr-defined]


def find_active_checkpoints(trainer: Trainer) -> list[ModelCheckpoint]:
    """Return the checkpoint callbacks that save anything."""
    checkpoints = _find_callbacks(trainer, ModelCheckpoint)
    return [] if trainer.fast_dev_run else [c for c in checkpoints if c.save_top_k]  # type: ignore[attr-defined]


class LightningCheckpointIO(CheckpointIO):
    """Writes `best-<name>-step=<n>.ckpt`, in the directory and the form of the first `ModelCheckpoint`."""

    holds_record = False

    def __init__(self, trainer: Trainer, config: MonitorConfig, model: Submodule, user_best_paths: list[str]) -> None:
        first_checkpoint, *other_checkpoints = find_active_checkpoints(trainer)
        self.directory, self._weights_only = str(first_checkpoint.dirpath), first_checkpoint.save_weights_only
        self.resumed_from = None if trainer.ckpt_path is None else str(trainer.ckpt_path)
        self.other_directories = [str(checkpoint.dirpath) for checkpoint in other_checkpoints]
        self.other_directories += [os.path.dirname(p) or "." for p in (self.resumed_from, *user_best_paths) if p]
        self.metadata = collect_model_metadata(model.model, config.tokenizer, get_key_prefix(model.owner, model.model))
        self._trainer, self._name, self._user_best_paths = trainer, config.name, user_best_paths

    def format_name(self, step: int, version_suffix: str) -> str:
        return f"best-{self._name}-step={step}{version_suffix}.ckpt"

    def write_weights(self, path: str) -> None:
        strategy, io = self._trainer.strategy, self._trainer.strategy.checkpoint_io
        with ExitStack() as stack:
            # A rank whose write fails would never reach the closing barrier. The ranks sync right after this anyway.
            stack.enter_context(patch_attribute(strategy, "barrier", lambda *args, **kwargs: None))
            if is_lightning_instance(io, AsyncCheckpointIO) and io.checkpoint_io is not None:
                # The file must be complete on return.
                stack.enter_context(patch_attribute(io, "save_checkpoint", io.checkpoint_io.save_checkpoint))
            self._trainer.save_checkpoint(path, weights_only=self._weights_only)

    def find_version_1_best(
        self, step: int, directories: list[str], stored_path: str | None
    ) -> Iterable[tuple[str, bool]]:
        return find_version_1_lightning_best(self._name, directories, self._user_best_paths, stored_path)


class ValidationAdapter(TrainerAdapter):
    """For `trainer.validate()`, which logs and returns the metrics by itself."""

    step_metric = "trainer/global_step"

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer

    def get_wandb_run(self) -> Any:
        loggers = (logger for logger in self._trainer.loggers if is_lightning_instance(logger, WandbLogger))
        return next((logger.experiment for logger in loggers), None)

    def use_eval_weights(self) -> AbstractContextManager[Any]:
        return use_optimizer_eval_weights(self._trainer.optimizers)

    @contextmanager
    def use_validation_context(self) -> Iterator[None]:
        trainer, module = self._trainer, self._trainer.lightning_module
        with ExitStack() as stack:
            for averaging in _find_callbacks(trainer, WeightAveraging):  # it saves its average by itself
                averaging.on_validation_epoch_start(trainer, module)
                stack.callback(averaging.on_validation_epoch_end, trainer, module)
            stack.enter_context(trainer.precision_plugin.forward_context())
            yield


class LightningAdapter(ValidationAdapter):
    """For `trainer.fit()`. Stoppers, checkpoints and plateau schedulers that read our keys run once per evaluation.

    Attributes:
        logger_step: The x value to log at, which the callback keeps current.
    """

    observes_batches = True

    def __init__(self, trainer: Trainer, monitor: Monitor, keys: ConsumableKeys, cleanup: ExitStack) -> None:
        def reads_our_key(consumer: object, key: str | None) -> bool:
            setting = f"{type(consumer).__name__}(monitor={key!r})"
            if key is None or not keys.includes_key(key, setting):
                return False
            mode = "min" if is_lower_better(key) else "max"
            if getattr(consumer, "mode", mode) != mode:
                raise ValueError(f"{setting} would favor the worst model. Set mode={mode!r}.")
            return True

        super().__init__(trainer)
        self._monitor, self._watched_key, self.logger_step = monitor, keys.watched_key, 0
        if (logger := trainer.logger) is not None and not is_lightning_instance(logger, WandbLogger):
            self.run_name = f"{logger.name}/{logger.version}"  # a W&B run has a name of its own
        self._stoppers = [c for c in _find_callbacks(trainer, EarlyStopping) if reads_our_key(c, c.monitor)]
        self._checkpoints = [c for c in _find_callbacks(trainer, ModelCheckpoint) if reads_our_key(c, c.monitor)]
        plateau_configs = [config for config in trainer.lr_scheduler_configs if config.reduce_on_plateau]
        self._scheduler_configs = [c for c in plateau_configs if reads_our_key(c.scheduler, c.monitor)]
        internals.validate_private_api(trainer, self._stoppers, self._checkpoints)
        for stopper in self._stoppers:
            cleanup.enter_context(internals.disable_stopper(stopper))
        for checkpoint in self._checkpoints:
            cleanup.enter_context(internals.disable_top_k_saving(checkpoint))
            # Until its key exists, it does not even write last.ckpt.
            trainer.callback_metrics.setdefault(str(checkpoint.monitor), torch.tensor(math.nan))
        for config in self._scheduler_configs:
            cleanup.enter_context(patch_attribute(config, "frequency", sys.maxsize))  # so Lightning never steps it

    @property
    def user_best_paths(self) -> list[str]:
        """The `best_model_path` of each checkpoint callback that reads the watched key."""
        return [c.best_model_path for c in self._checkpoints if c.monitor == self._watched_key and c.best_model_path]

    def set_callback_metrics(self, logs: Logs) -> None:
        """Put `logs` where Lightning's callbacks and progress bar read them."""
        tensors = {key: torch.tensor(value, dtype=torch.float32) for key, value in logs.items()}
        self._trainer.callback_metrics.update(tensors)
        if self._watched_key in logs:
            self._trainer.progress_bar_metrics[self._watched_key] = logs[self._watched_key]

    def get_stopper_states(self) -> list[StopperState]:
        states = []
        for stopper in self._stoppers:
            bounds = stopper.stopping_threshold, stopper.divergence_threshold
            lower_bound, upper_bound = bounds if stopper.mode == "min" else bounds[::-1]
            states.append(
                StopperState(stopper.monitor, abs(stopper.min_delta), stopper.wait_count, lower_bound, upper_bound)
            )
        return states

    def run_consumers(self, evaluation: Evaluation) -> bool:
        trainer, saves_best = self._trainer, False
        self.set_callback_metrics(evaluation.logs)
        if evaluation.is_baseline:
            return False
        for config in self._scheduler_configs:
            trainer.lightning_module.lr_scheduler_step(config.scheduler, evaluation.logs[str(config.monitor)])
        for stopper in self._stoppers if evaluation.is_exact else ():
            internals.run_stopper(stopper, trainer)
        for checkpoint in () if trainer.fast_dev_run else self._checkpoints:  # type: ignore[attr-defined]
            if path := internals.run_checkpoint(checkpoint, trainer):
                is_user_best = checkpoint.monitor == self._watched_key and path == checkpoint.best_model_path
                self._monitor.register_user_checkpoint(path, is_user_best=is_user_best)
                saves_best |= is_user_best
            internals.save_last_checkpoint(checkpoint, trainer)
        return saves_best

    def reset_consumers(self) -> None:
        internals.reset_scores(self._stoppers, self._checkpoints)
        for config in self._scheduler_configs:
            reset_plateau_scheduler(config.scheduler)

    def log_metrics(self, logs: Logs) -> None:
        self.set_callback_metrics(logs)
        # Not LightningModule.log, which would wait for log_every_n_steps and then repeat stale values.
        for logger in self._trainer.loggers:
            with log_and_suppress_errors(f"Logging to {type(logger).__name__}"):
                logger.log_metrics(dict(logs), step=self.logger_step)
                logger.save()

    def request_stop(self) -> None:
        self._trainer.should_stop = True
