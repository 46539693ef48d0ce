"""Lightning's hooks, translated into calls to a `Monitor`."""

import json
import multiprocessing
import os
import secrets
import tempfile
from pathlib import Path
from typing import Any

from ppl_callbacks.config import LightningConfig, accept_config_keywords
from ppl_callbacks.lightning import internals
from ppl_callbacks.lightning.adapter import (
    LightningAdapter,
    LightningCheckpointIO,
    ValidationAdapter,
    find_active_checkpoints,
)
from ppl_callbacks.lightning.defaults import find_model, get_total_steps, get_trainer_defaults, get_validation_interval
from ppl_callbacks.lightning.internals import Callback, Checkpoint, LightningModule, Trainer, is_lightning_instance
from ppl_callbacks.logging import log_and_suppress_errors
from ppl_callbacks.models.parallelism import Submodule
from ppl_callbacks.monitoring.callback import MonitorCallback
from ppl_callbacks.monitoring.monitor import Monitor
from ppl_callbacks.monitoring.schedule import EvalInterval, StepInfo
from ppl_callbacks.monitoring.state import MonitorState, MonitorStatus, Progress


class SpawnStateTransfer:
    """Passes a callback's state to the parent process. `ddp_spawn` itself returns only weights and metrics."""

    def __init__(self) -> None:
        self._parent_pid = os.getpid()
        self._path = Path(tempfile.gettempdir(), f"ppl_callbacks-{secrets.token_hex(16)}.json")

    @property
    def is_child(self) -> bool:
        """Whether this process is a child of the one that built the callback."""
        parent = multiprocessing.parent_process()
        return parent is not None and parent.pid == self._parent_pid

    def send_state(self, state_dict: dict[str, Any]) -> None:
        """In the child, write `state_dict` to the file that the parent reads."""
        descriptor, temporary_path = tempfile.mkstemp(dir=self._path.parent)  # readable by this user alone
        with os.fdopen(descriptor, "w") as file:
            json.dump(state_dict, file)
        os.replace(temporary_path, self._path)

    def receive_state(self) -> dict[str, Any] | None:
        """In the parent, return the state that a child has sent, once; otherwise None."""
        if os.getpid() != self._parent_pid or not self._path.exists():
            return None
        state_dict: dict[str, Any] = json.loads(self._path.read_text())
        self._path.unlink()
        return state_dict

    def __del__(self) -> None:
        if os.getpid() == self._parent_pid:
            self._path.unlink(missing_ok=True)


class PerplexityCallback(MonitorCallback[LightningConfig], Callback):
    """Logs held-out perplexity and bits per byte in a Lightning Trainer, keeps the best weights and stops early.

    Its data, window and interval default to those of validation, and its tokenizer to the module's `tokenizer`.

    Attributes:
        config: Every option, frozen. Each also reads as an attribute.
    """

    @accept_config_keywords(LightningConfig)
    def __init__(self, config: LightningConfig) -> None:
        super().__init__(config)
        self._training: tuple[Monitor, LightningAdapter, Submodule] | None = None
        self._loaded_state: dict[str, Any] | None = None
        self._transfer = SpawnStateTransfer()

    @property
    def monitor(self) -> MonitorStatus:
        """The run's `best_value`, `best_step`, `curve`, `result`, `stop_reason` and more."""
        if (state_dict := self._transfer.receive_state()) is not None:
            self._final_state, self._final_best_path = state_dict, state_dict["best_model_path"]
            self._status.progress = Progress(evaluation=MonitorState.from_dict(state_dict).to_evaluation(self.config))
        return self._status

    @property
    def state_key(self) -> str:
        """Its entry among the callbacks of a checkpoint."""
        return f"ppl_callbacks:{self.config.name}"

    def state_dict(self) -> dict[str, Any]:
        """Return the curve, best score, early stopping state and leak findings, as plain data."""
        return self._training[0].state_dict() if self._training else self._loaded_state or self._final_state or {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Keep a checkpoint's state until training starts: `validate` and `test` have no use for it."""
        self._loaded_state = state_dict

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        """Add the other ranks' token counts and leak findings. Unlike `state_dict`, this is called on every rank."""
        if self._training and "callbacks" in checkpoint:
            self._training[0].sync()
            checkpoint["callbacks"][self.state_key] = self.state_dict()

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Move after the callbacks that change weights, such as an average, and before those that save them."""

        def get_sort_key(callback: object) -> tuple[bool, bool]:
            return is_lightning_instance(callback, Checkpoint), isinstance(callback, MonitorCallback)

        trainer.callbacks = sorted(trainer.callbacks, key=get_sort_key)  # type: ignore[attr-defined]

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Read the data, validate the configuration, load any saved state and evaluate the baseline."""
        step, total_steps = trainer.global_step, get_total_steps(trainer)
        # Without a checkpoint, a second `fit` continues where the first ended.
        state_dict = self._loaded_state if trainer.ckpt_path else self._final_state
        model = find_model(trainer, pl_module, self.config.model)
        monitor, keys = self._prepare_training(trainer.callbacks, get_trainer_defaults(trainer), model)  # type: ignore[attr-defined]
        interval = EvalInterval.from_config(self.config, total_steps, get_validation_interval(trainer))
        monitor.schedule.set_interval(interval, total_steps, trainer.max_epochs)
        adapter = LightningAdapter(trainer, monitor, keys, self._cleanup)
        if self.config.save_best and find_active_checkpoints(trainer):
            adapter.checkpoint_io = LightningCheckpointIO(trainer, monitor.config, model, adapter.user_best_paths)
        monitor.start_training(adapter, step, state_dict if step else None)
        self._training, self._loaded_state = (monitor, adapter, model), None
        self._cleanup.callback(setattr, self, "_training", None)
        if monitor.evaluation is not None:
            adapter.set_callback_metrics(monitor.evaluation.logs)
        # The baseline, or the point that a run resumes at, belongs beside the previous batch's loss.
        adapter.logger_step = max(0, internals.get_logger_step(trainer) - 1)
        monitor.evaluate_if_due(model, StepInfo(step))

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        """Count the batch, and pass it to the leak detector."""
        if self._training:
            self._training[0].observe(batch)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        """Evaluate if it is time."""
        step = trainer.global_step  # constant while gradients accumulate
        if self._training and step != self._training[0].schedule.latest_step:
            monitor, adapter, model = self._training
            adapter.logger_step = internals.get_logger_step(trainer)
            is_last_epoch = trainer.current_epoch + 1 == trainer.max_epochs
            is_last = 0 <= trainer.max_steps <= step or (is_last_epoch and trainer.is_last_batch)
            ended_epoch = trainer.current_epoch + 1 if trainer.is_last_batch else None
            monitor.evaluate_if_due(model, StepInfo(step, is_last, ended_epoch))

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Evaluate a run that something else ended, and report the outcome."""
        if self._training:
            monitor, _, model = self._training
            monitor.evaluate_if_due(model, StepInfo(trainer.global_step, is_last=True))
            self._finish_training(monitor)
            if self._transfer.is_child and trainer.local_rank == 0:
                with log_and_suppress_errors("Passing the results to the parent process"):
                    self._transfer.send_state(monitor.state_dict() | {"best_model_path": self.best_model_path})

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Add our keys to what `trainer.validate()` logs and returns."""
        if trainer.state.fn == "validate":
            model = find_model(trainer, pl_module, self.config.model)
            logs = self._score_model(get_trainer_defaults(trainer), ValidationAdapter(trainer), model)
            pl_module.log_dict(logs, sync_dist=True)  # they are equal on every rank, which Lightning cannot know

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Undo every patch."""
        self._cleanup.close()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        """Undo every patch."""
        self._cleanup.close()
