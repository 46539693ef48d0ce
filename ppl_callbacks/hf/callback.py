"""The HF Trainer's hooks, translated into calls to a `Monitor`."""

import math
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from transformers import EarlyStoppingCallback, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ppl_callbacks.config import CallbackConfig, accept_config_keywords
from ppl_callbacks.hf import checkpoint_io, internals
from ppl_callbacks.hf.adapter import (
    HuggingFaceAdapter,
    clear_best_metric,
    exclude_from_default_objective,
    find_consumed_key,
    get_checkpoint_path,
    get_eval_interval,
    get_trainer_defaults,
    has_custom_objective,
    to_trainer_key,
)
from ppl_callbacks.logging import log_and_suppress_errors
from ppl_callbacks.monitoring.callback import MonitorCallback
from ppl_callbacks.monitoring.monitor import Monitor
from ppl_callbacks.monitoring.schedule import EvalInterval, StepInfo
from ppl_callbacks.reporting.records import Logs


class PerplexityCallback(MonitorCallback[CallbackConfig], TrainerCallback):
    """Logs held-out perplexity and bits per byte in a transformers Trainer, keeps the best weights and stops early.

    Its data, tokenizer, window and interval default to the Trainer's.

    Attributes:
        config: Every option, frozen. Each also reads as an attribute.
    """

    @accept_config_keywords(CallbackConfig)
    def __init__(self, config: CallbackConfig) -> None:
        super().__init__(config)
        self._training: tuple[Monitor, HuggingFaceAdapter] | None = None

    def on_init_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        """Let a Trainer that leaves validation to us run `EarlyStoppingCallback` and `evaluate()`."""
        trainer = internals.find_calling_trainer(state)
        if args.eval_strategy == "no":
            # Sorted last, it is disabled before it can assert that there is an eval_strategy.
            handler = trainer.callback_handler
            handler.callbacks = sorted(handler.callbacks, key=lambda c: isinstance(c, EarlyStoppingCallback))
        if trainer.eval_dataset is None and self.config.data is not None:
            trainer.eval_dataset = []

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        """Read the data, validate the configuration, load any saved state and evaluate the baseline."""
        internals.validate_private_api()
        trainer, name = internals.find_calling_trainer(state), self.config.name
        callbacks = trainer.callback_handler.callbacks
        monitor, keys = self._prepare_training(callbacks, get_trainer_defaults(trainer), trainer.model_wrapped)
        interval = EvalInterval.from_config(self.config, state.max_steps, get_eval_interval(trainer))
        monitor.schedule.set_interval(interval, state.max_steps, state.num_train_epochs)

        directory, resumed_from = internals.get_run_directories(trainer)
        other_directories = [os.path.dirname(os.path.normpath(resumed_from)) or "."] if resumed_from else []
        with monitor.ranks.propagate_rank_errors():
            state_dict = checkpoint_io.read_state(trainer, resumed_from, name)
        adapter = HuggingFaceAdapter(trainer, is_training=True)
        if (consumed_key := find_consumed_key(trainer, keys)) is not None:
            adapter.attach_consumers(consumed_key, interval, [directory, *other_directories], self._cleanup)
            adapter.consumes_watched_key = consumed_key == keys.watched_key
        elif state_dict and (state.best_global_step, state.best_metric) == (
            state_dict.get("best_step"),
            state_dict.get("best_value"),
        ):
            clear_best_metric(state)  # our best would cost the run its final checkpoint in the Trainer's rotation
        exclude_from_default_objective(trainer, name)
        if self.config.save_best and args.save_strategy != "no":
            adapter.checkpoint_io = checkpoint_io.HuggingFaceCheckpointIO(
                trainer, monitor.config, directory, other_directories, resumed_from, adapter.consumes_watched_key
            )

        monitor.start_training(adapter, state.global_step, state_dict)
        self._training = monitor, adapter
        self._cleanup.callback(setattr, self, "_training", None)
        self._cleanup.enter_context(
            internals.patch_save_checkpoint(trainer, lambda: self._add_to_checkpoint(monitor, adapter, directory))
        )
        self._cleanup.enter_context(internals.patch_training_step(trainer, monitor.observe))
        self._evaluate_if_due(is_last=False, ended_epoch=None)

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        """Evaluate if it is time."""
        epoch = float(state.epoch or 0)
        self._evaluate_if_due(control.should_training_stop, int(epoch) if epoch.is_integer() else None)

    def on_epoch_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        """Evaluate at the end of a stream, or of a run that something else stopped. A save can still follow."""
        self._evaluate_if_due(control.should_training_stop, math.ceil(state.epoch or 0) or None)

    def on_evaluate(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        """Add our keys to what `trainer.evaluate()` returns. In training, add only what a scheduler or search reads."""
        trainer = internals.find_calling_trainer(state)
        if not internals.is_evaluating_default_dataset(trainer):
            return
        if self._training and internals.is_training(trainer):
            logs = self._get_consumed_logs(*self._training)
        else:
            self._cleanup.close()  # of a run that crashed
            adapter = HuggingFaceAdapter(trainer, is_training=False)
            logs = self._score_model(get_trainer_defaults(trainer), adapter, trainer.model_wrapped)
        kwargs["metrics"].update({to_trainer_key(key): value for key, value in logs.items()})

    def _get_consumed_logs(self, monitor: Monitor, adapter: HuggingFaceAdapter) -> Logs:
        """Return the key that the Trainer reads, if this step has it; or every key, for a custom search objective."""
        evaluation, trainer = monitor.evaluation, adapter.trainer
        logs = evaluation.logs if evaluation and evaluation.step == trainer.state.global_step else {}
        if not has_custom_objective(trainer):
            return {key: value for key, value in logs.items() if key == adapter.consumed_key}
        if not logs:
            logs = dict.fromkeys(monitor.score_keys, math.nan)  # a missing key would end the whole search
            with log_and_suppress_errors("Scoring for the search", monitor.ranks):
                logs = monitor.score_model(trainer.model_wrapped)
        return logs

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        """Report the outcome, and undo every patch."""
        if self._training:
            self._finish_training(self._training[0])
        self._cleanup.close()

    def _evaluate_if_due(self, is_last: bool, ended_epoch: int | None) -> None:
        if self._training:
            monitor, trainer = self._training[0], self._training[1].trainer
            monitor.evaluate_if_due(trainer.model_wrapped, StepInfo(trainer.state.global_step, is_last, ended_epoch))

    @contextmanager
    def _add_to_checkpoint(self, monitor: Monitor, adapter: HuggingFaceAdapter, directory: str) -> Iterator[None]:
        """Write our files first, so that a checkpoint that is complete for the Trainer is complete for us."""
        trainer = adapter.trainer
        path = get_checkpoint_path(directory, trainer.state.global_step)
        monitor.sync()
        monitor.register_user_checkpoint(path, is_user_best=adapter.is_trainer_best and adapter.consumes_watched_key)
        with log_and_suppress_errors("Saving the held-out state"):
            if trainer.args.should_save:
                checkpoint_io.write_state(path, self.config.name, monitor.state_dict())
        with ExitStack() as stack:
            if adapter.is_trainer_best:  # it must hold the weights that were scored, and all of them
                stack.enter_context(adapter.use_eval_weights())
                stack.enter_context(checkpoint_io.patch_save_model(trainer))
            yield
