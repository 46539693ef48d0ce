"""The HF Trainer as a `TrainerAdapter`, with its defaults and its consumers of `metric_for_best_model`."""

import copy
import math
import os
from collections.abc import Callable, Mapping, Sized
from contextlib import AbstractContextManager, ExitStack
from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau
from transformers import EarlyStoppingCallback, Trainer, TrainerState
from transformers.integrations.integration_utils import WandbCallback
from transformers.optimization import GreedyLR
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, default_compute_objective

from ppl_callbacks.heldout.selection import sanitize_domain_names
from ppl_callbacks.hf import internals
from ppl_callbacks.models.eval_context import use_optimizer_eval_weights
from ppl_callbacks.monitoring.adapter import TrainerAdapter, reset_plateau_scheduler
from ppl_callbacks.monitoring.callback import ConsumableKeys, TrainerDefaults
from ppl_callbacks.monitoring.early_stopping import StopperState
from ppl_callbacks.monitoring.schedule import EvalInterval
from ppl_callbacks.patching import patch_attribute
from ppl_callbacks.reporting.records import Evaluation, Logs, is_lower_better
from ppl_callbacks.reporting.reporter import get_active_wandb_run

_PLATEAU_SCHEDULERS = (ReduceLROnPlateau, GreedyLR)


def to_trainer_key(key: str) -> str:
    """Return our `key` as the Trainer spells it. Its W&B callback turns `eval_` back into `eval/`."""
    return key.replace("eval/", "eval_", 1)


def get_checkpoint_path(directory: str, step: int) -> str:
    """Return where the Trainer saves `step`."""
    return os.path.join(directory, f"{PREFIX_CHECKPOINT_DIR}-{step}")


def get_trainer_defaults(trainer: Trainer) -> TrainerDefaults:
    """Return what the callback can inherit. TRL's trainers have a `max_length`; the base class does not."""
    tokenizer = trainer.processing_class or getattr(trainer.data_collator, "tokenizer", None)
    return TrainerDefaults(lambda: _get_eval_loaders(trainer), tokenizer, getattr(trainer.args, "max_length", None))


def _get_eval_loaders(trainer: Trainer) -> Any:
    datasets = trainer.eval_dataset
    if datasets is None or (isinstance(datasets, Sized) and not len(datasets)):
        return None
    for dataset in datasets.values() if isinstance(datasets, Mapping) else [datasets]:
        _validate_no_preferences(trainer, dataset)
    # The Trainer's own loader, with its collator and without its unused columns, but not split among the ranks.
    with (
        patch_attribute(trainer.accelerator, "prepare", lambda loader: loader),
        patch_attribute(trainer.args, "dataloader_persistent_workers", False),  # or it would cache that loader
    ):
        if not isinstance(datasets, Mapping):
            return trainer.get_eval_dataloader()
        domain_names = sanitize_domain_names(list(datasets))
        return {domain_names[name]: trainer.get_eval_dataloader(name) for name in datasets}


def _validate_no_preferences(trainer: Trainer, dataset: Any) -> None:
    """Raise for DPO's pairs and KTO's labeled completions, whose batches hold answers that training makes unlikely."""
    # A stream of `datasets` may not know its columns, but starts over each time that it is read.
    is_stream = hasattr(dataset, "column_names") and dataset.column_names is None
    names = set(next(iter(dataset), ()) if is_stream else getattr(dataset, "column_names", ()))
    is_labeled = "label" in names and not names.isdisjoint({"completion", "completion_ids"})
    if "input_ids" not in names and (is_labeled or any(name.startswith("rejected") for name in names)):
        raise ValueError(
            f"{type(trainer).__name__}'s validation batches hold rejected answers, whose bits per byte rise when "
            "training works. Give PerplexityCallback data=, such as the chosen answers as prompt and completion."
        )


def get_eval_interval(trainer: Trainer) -> EvalInterval | None:
    """Return when the Trainer evaluates, or None if it never does and `eval_steps` is unset."""
    if trainer.args.eval_strategy == "epoch":
        return EvalInterval(epoch_count=1)
    return EvalInterval(step_count=int(trainer.state.eval_steps)) if trainer.args.eval_steps else None


def find_consumed_key(trainer: Trainer, keys: ConsumableKeys) -> str | None:
    """Return the key of ours that `metric_for_best_model` names, or None."""
    if not (metric := trainer.args.metric_for_best_model):
        return None
    key = "eval/" + metric.removeprefix("eval_").removeprefix("eval/")
    return key if keys.includes_key(key, f"metric_for_best_model={metric!r}") else None


def clear_best_metric(state: TrainerState) -> None:
    """Reset the Trainer's record of its best model."""
    state.best_metric = state.best_global_step = state.best_model_checkpoint = None


class _FilteredObjective:
    """The default objective of a search, which sums every metric, without the keys that start with `prefixes`."""

    def __init__(self) -> None:
        self.prefixes: set[str] = set()

    def __call__(self, metrics: dict[str, float]) -> float:
        prefixes = tuple(self.prefixes)
        return default_compute_objective({key: value for key, value in metrics.items() if not key.startswith(prefixes)})


def has_custom_objective(trainer: Trainer) -> bool:
    """Whether a hyperparameter search is running whose objective may read our keys."""
    objective = getattr(trainer, "compute_objective", None)
    return trainer.state.is_hyper_param_search and not isinstance(objective, _FilteredObjective)


def exclude_from_default_objective(trainer: Trainer, name: str) -> None:
    """Hide the keys of callback `name` from the default objective for the rest of a search."""
    if getattr(trainer, "compute_objective", None) is default_compute_objective:
        trainer.compute_objective = _FilteredObjective()
    if isinstance(objective := getattr(trainer, "compute_objective", None), _FilteredObjective):
        objective.prefixes.add(f"eval_{name}_")


class HuggingFaceAdapter(TrainerAdapter):
    """Logs, stops and scores through a Trainer.

    Attributes:
        consumed_key: The key of ours that `metric_for_best_model` names. The Trainer's best model, early stopping
            callbacks and plateau scheduler then run once per evaluation of ours.
        consumes_watched_key: Whether that is the key that `watch` names.
    """

    step_metric = "train/global_step"

    def __init__(self, trainer: Trainer, *, is_training: bool) -> None:
        self.trainer, self.observes_batches = trainer, is_training
        self.run_name = trainer.args.run_name or os.path.basename(os.path.normpath(str(trainer.args.output_dir)))
        if getattr(trainer.accelerator.parallelism_config, "cp_size", 1) > 1:  # its ranks load the same batches
            self.has_own_batches = trainer.accelerator.torch_device_mesh.get_local_rank("cp") == 0
        self.consumed_key: str | None = None
        self.consumes_watched_key = False
        self._stoppers: list[EarlyStoppingCallback] = []
        self._scored_step: int | None = None

    def attach_consumers(self, key: str, interval: EvalInterval, directories: list[str], cleanup: ExitStack) -> None:
        """Take over the consumers of `key`. `directories` are those of this run and of the run that it resumed."""
        trainer, args, state, self.consumed_key = self.trainer, self.trainer.args, self.trainer.state, key
        if args.load_best_model_at_end and args.save_strategy == "no":
            raise ValueError("load_best_model_at_end has nothing to load. Set save_strategy to 'best' or 'steps'.")
        args.greater_is_better = not is_lower_better(key)  # it defaults to True for any name but a loss
        self._stoppers = [c for c in trainer.callback_handler.callbacks if isinstance(c, EarlyStoppingCallback)]
        for stopper in self._stoppers:
            # They require an eval_strategy, and would count the Trainer's evaluations rather than ours.
            for hook in ("on_train_begin", "on_evaluate"):
                cleanup.enter_context(patch_attribute(stopper, hook, _disable_hook(getattr(stopper, hook), state)))
        cleanup.enter_context(internals.patch_best_metric(trainer, lambda: self.is_trainer_best))
        cleanup.enter_context(internals.patch_scheduler_step(trainer, lambda: self._scored_step == state.global_step))
        if state.best_global_step and args.save_strategy != "no":
            paths = (get_checkpoint_path(directory, state.best_global_step) for directory in directories)
            state.best_model_checkpoint = next(filter(os.path.isdir, [*paths, state.best_model_checkpoint or ""]), None)
            if state.best_model_checkpoint is None:  # or nothing is saved until a value that no file holds is beaten
                clear_best_metric(state)
        if isinstance(trainer.lr_scheduler, _PLATEAU_SCHEDULERS):
            _validate_plateau_scheduler(trainer.lr_scheduler, key, interval, get_eval_interval(trainer))

    @property
    def is_trainer_best(self) -> bool:
        """Whether the Trainer's best model follows our key and is the current step."""
        return self.consumed_key is not None and self.trainer.state.best_global_step == self.trainer.state.global_step

    def use_eval_weights(self) -> AbstractContextManager[Any]:
        optimizer = getattr(self.trainer.optimizer, "optimizer", self.trainer.optimizer)  # inside accelerate's wrapper
        return use_optimizer_eval_weights([] if optimizer is None else [optimizer])

    def use_validation_context(self) -> AbstractContextManager[Any]:
        # Not the accelerator's autocast, which training may lack. Where it has it, the loop finds it on the model.
        autocast: AbstractContextManager[Any] = self.trainer.autocast_smart_context_manager()
        return autocast

    def get_stopper_states(self) -> list[StopperState]:
        return [
            StopperState(str(self.consumed_key), c.early_stopping_threshold or 0, c.early_stopping_patience_counter)
            for c in self._stoppers
        ]

    def run_consumers(self, evaluation: Evaluation) -> bool:
        if (key := self.consumed_key) is None or evaluation.is_baseline:
            return False
        value, args, state = evaluation.logs[key], self.trainer.args, self.trainer.state
        self._scored_step = state.global_step
        if evaluation.is_exact:
            self._run_stoppers(evaluation, key)  # before the best changes, as in the Trainer
        best = state.best_metric
        if not math.isfinite(value) or (
            best is not None and (value >= best if is_lower_better(key) else value <= best)
        ):
            return False
        state.best_metric, state.best_global_step = value, state.global_step
        if args.save_strategy == "no":
            return False
        self.trainer.control.should_save = True
        return self.consumes_watched_key

    def _run_stoppers(self, evaluation: Evaluation, key: str) -> None:
        args, state, value = self.trainer.args, self.trainer.state, evaluation.logs[key]
        if evaluation.previous_exact_bests is not None and state.best_metric is not None:
            state = copy.copy(state)  # the Trainer's own best may be a low estimate
            state.best_metric = evaluation.previous_exact_bests.get(key)
        metrics = {to_trainer_key(key): value, f"eval_{args.metric_for_best_model}": value}
        for stopper in self._stoppers:
            type(stopper).on_evaluate(stopper, args, state, self.trainer.control, metrics=metrics)

    def reset_consumers(self) -> None:
        if self.consumed_key is not None:
            clear_best_metric(self.trainer.state)
            if isinstance(self.trainer.lr_scheduler, _PLATEAU_SCHEDULERS):
                reset_plateau_scheduler(self.trainer.lr_scheduler)
        for stopper in self._stoppers:
            stopper.early_stopping_patience_counter = 0

    def log_metrics(self, logs: Logs) -> None:
        internals.log_metrics(self.trainer, {to_trainer_key(key): value for key, value in logs.items()})

    def request_stop(self) -> None:
        self.trainer.control.should_training_stop = True

    def get_wandb_run(self) -> Any:
        uses_wandb = any(isinstance(callback, WandbCallback) for callback in self.trainer.callback_handler.callbacks)
        return get_active_wandb_run() if uses_wandb else None


def _validate_plateau_scheduler(
    scheduler: Any, key: str, interval: EvalInterval, trainer_interval: EvalInterval | None
) -> None:
    """Raise if `scheduler` would not get a fresh value of `key`, or would read it in the wrong direction."""
    step_count, trainer_step_count = interval.step_count, trainer_interval and trainer_interval.step_count
    is_multiple = step_count and trainer_step_count and trainer_step_count % step_count == 0
    if trainer_interval != interval and not is_multiple:
        advice = f"set eval_steps={step_count}, or " if step_count else ""
        raise ValueError(
            f"A plateau scheduler steps at the Trainer's own evaluations: {advice}leave out the callback's "
            "every_n_steps and every_n_epochs."
        )
    mode = "min" if is_lower_better(key) else "max"
    if scheduler.mode != mode:
        raise ValueError(
            f"The plateau scheduler needs lr_scheduler_kwargs={{'mode': {mode!r}}}, got {scheduler.mode!r}."
        )


def _disable_hook(hook: Callable[..., Any], disabled_state: TrainerState) -> Callable[..., Any]:
    """Disable `hook` for one run only, since a run that crashes never restores it."""
    return lambda args, state, *rest, **kwargs: None if state is disabled_state else hook(args, state, *rest, **kwargs)
