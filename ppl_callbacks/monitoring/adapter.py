"""The interface between a `Monitor` and a training loop. An adapter translates calls, and decides nothing."""

import math
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

from ppl_callbacks.monitoring.early_stopping import StopperState
from ppl_callbacks.reporting.records import Evaluation, Logs
from ppl_callbacks.reporting.reporter import get_active_wandb_run


class CheckpointIO(Protocol):
    """Where a trainer keeps its checkpoints, and how it writes one. Only `write_weights` is called on every rank."""

    directory: str
    other_directories: list[str]  # where an earlier part of the run may have left its best
    resumed_from: str | None
    metadata: dict[str, Any]  # how to build the model again
    holds_record: bool  # a checkpoint is a directory with its record inside; otherwise the record is beside it

    def format_name(self, step: int, version_suffix: str) -> str:
        """Return the name of the best checkpoint. `version_suffix` is empty unless another run has taken the name."""

    def write_weights(self, path: str) -> None:
        """Save the model's weights at `path`."""

    def find_version_1_best(
        self, step: int, directories: list[str], stored_path: str | None
    ) -> Iterable[tuple[str, bool]]:
        """Return the candidates from `migrations` for this trainer."""

    def copy_if_rotated(self, source: str, target: str) -> bool:
        """Copy the weights of the user's checkpoint `source` if the trainer may delete it, and return whether so."""
        return False


class TrainerAdapter(Protocol):
    """What a training loop does for a `Monitor`. An adapter overrides what its trainer has."""

    step_metric: str | None = None  # the W&B key that the trainer plots against
    run_name: str = ""
    checkpoint_io: CheckpointIO | None = None  # None if no best checkpoint is saved
    observes_batches: bool = False  # whether every training batch reaches `Monitor.observe`
    has_own_batches: bool = True  # False on a rank whose training batches another rank loads too

    def use_eval_weights(self) -> AbstractContextManager[Any]:
        """Return a context in which the model holds the weights that are scored and saved."""
        return nullcontext()

    def use_validation_context(self) -> AbstractContextManager[Any]:
        """Return a context in which the model runs as it does for the trainer's validation."""
        return nullcontext()

    def get_stopper_states(self) -> list[StopperState]:
        """Return the states of the user's stoppers that read our keys. `run_consumers` shows them no estimate."""
        return []

    def run_consumers(self, evaluation: Evaluation) -> bool:
        """Run the user's stoppers, schedulers and checkpoint callbacks that read our keys.

        Returns:
            Whether one of them saves these weights as its best. It then calls `Monitor.register_user_checkpoint`.
        """
        return False

    def reset_consumers(self) -> None:
        """Clear the scores that those callbacks hold, which belong to another held-out set."""
        return

    def log_metrics(self, logs: Logs) -> None:
        """Send `logs` to the trainer's loggers."""
        return

    def request_stop(self) -> None:
        """Ask the trainer to end the run."""
        return

    def get_wandb_run(self) -> Any:
        """Return the W&B run that the metrics go to, or None."""
        return get_active_wandb_run()


class PlainLoopAdapter(TrainerAdapter):
    """A hand-written loop logs, saves and stops by itself."""


def reset_plateau_scheduler(scheduler: Any) -> None:
    """Clear a plateau scheduler's best score and count, and keep its learning rate."""
    if hasattr(scheduler, "num_bad_epochs"):  # Lightning lets any scheduler read a key
        scheduler.best = math.inf if scheduler.mode == "min" else -math.inf
        scheduler.num_bad_epochs = 0
