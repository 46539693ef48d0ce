"""Lightning's classes from either namespace, and every use of its private API, with the reason that it is needed."""

import math
from contextlib import AbstractContextManager
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, TypeGuard

import torch

from ppl_callbacks.patching import import_optional, patch_attribute, require_attributes

_NAMESPACE_NAMES = [name for name in ("lightning.pytorch", "pytorch_lightning") if find_spec(name.split(".")[0])]
_NAMESPACES = [import_module(name) for name in _NAMESPACE_NAMES] or [import_optional("lightning", "lightning")]

if TYPE_CHECKING:
    from lightning.pytorch import Callback, LightningModule, Trainer
    from lightning.pytorch.callbacks import Checkpoint, EarlyStopping, ModelCheckpoint, WeightAveraging
    from lightning.pytorch.loggers import WandbLogger
    from lightning.pytorch.plugins.io import AsyncCheckpointIO
    from lightning.pytorch.utilities import move_data_to_device
else:
    _primary = _NAMESPACES[0]
    Callback = type("Callback", tuple(namespace.Callback for namespace in _NAMESPACES), {})  # valid in both
    LightningModule, Trainer = _primary.LightningModule, _primary.Trainer
    Checkpoint, ModelCheckpoint = _primary.callbacks.Checkpoint, _primary.callbacks.ModelCheckpoint
    EarlyStopping, WeightAveraging = _primary.callbacks.EarlyStopping, _primary.callbacks.WeightAveraging
    WandbLogger, AsyncCheckpointIO = _primary.loggers.WandbLogger, _primary.plugins.AsyncCheckpointIO
    move_data_to_device = _primary.utilities.move_data_to_device

__all__ = [
    "AsyncCheckpointIO",
    "Callback",
    "Checkpoint",
    "EarlyStopping",
    "LightningModule",
    "ModelCheckpoint",
    "Trainer",
    "WandbLogger",
    "WeightAveraging",
    "is_lightning_instance",
    "move_data_to_device",
]


def is_lightning_instance[T](value: object, class_type: type[T]) -> TypeGuard[T]:
    """Whether `value` is an instance of Lightning's `class_type`, or of its equivalent in the other namespace."""
    submodule = class_type.__module__.removeprefix(_NAMESPACE_NAMES[0])
    return isinstance(
        value, tuple(getattr(import_module(name + submodule), class_type.__name__) for name in _NAMESPACE_NAMES)
    )


def get_logger_step(trainer: Trainer) -> int:
    """Return the step at which loggers record the current batch's loss. It is not `global_step`."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def validate_private_api(trainer: Trainer, stoppers: list[EarlyStopping], checkpoints: list[ModelCheckpoint]) -> None:
    """Raise if this version of Lightning lacks a private attribute that this module uses or patches."""
    require_attributes(trainer.fit_loop.epoch_loop, "_batches_that_stepped")
    for stopper in stoppers:
        require_attributes(stopper, "_should_skip_check", "_run_early_stopping_check", "best_score", "wait_count")
    for checkpoint in checkpoints:
        require_attributes(checkpoint, "_save_topk_checkpoint", "_save_last_checkpoint", "_monitor_candidates")
        require_attributes(
            checkpoint, "_last_global_step_saved", "_last_checkpoint_saved", "best_k_models", "kth_value"
        )


def get_validation_loaders(trainer: Trainer) -> Any:
    """Return the validation loaders, or None.

    `trainer.val_dataloaders` is empty unless Lightning's own loop will run, and holds `fit`'s loaders in `validate`.
    """
    loop = trainer.fit_loop.epoch_loop.val_loop if trainer.state.fn == "fit" else trainer.validate_loop
    require_attributes(loop, "_combined_loader", "_data_source")
    if loop._combined_loader is not None:
        return loop._combined_loader.iterables
    loaders = loop._data_source.dataloader() if loop._data_source.is_defined() else None
    return getattr(loaders, "iterables", loaders)  # of a CombinedLoader


def unwrap_sampler(sampler: Any) -> Any:
    """Return the user's sampler. On several ranks, Lightning wraps it to shard its indices."""
    if not any(base.__name__ == "DistributedSamplerWrapper" for base in type(sampler).__mro__):  # in either namespace
        return sampler
    require_attributes(sampler.dataset, "_sampler")
    return sampler.dataset._sampler


def run_batch_hooks(trainer: Trainer, batch: Any, loader_index: int) -> Any:
    """Apply the batch transfer hooks. No public API selects between the module's hook and the data module's."""
    module = trainer.lightning_module
    require_attributes(module, "_on_before_batch_transfer")
    batch = module._on_before_batch_transfer(batch, dataloader_idx=loader_index)
    return trainer.strategy.batch_to_device(batch, dataloader_idx=loader_index)  # runs the other two hooks


def disable_stopper(stopper: EarlyStopping) -> AbstractContextManager[None]:
    """Disable the stopper's own checks, which run at epoch ends: on stale values, on missing ones, or never."""
    return patch_attribute(stopper, "_should_skip_check", lambda trainer: True)


def run_stopper(stopper: EarlyStopping, trainer: Trainer) -> None:
    """Run the early stopping check now. The public hooks run it only on the stopper's own schedule."""
    stopper._run_early_stopping_check(trainer)


def disable_top_k_saving(checkpoint: ModelCheckpoint) -> AbstractContextManager[None]:
    """Disable top-k saves, which would label later weights with our last score. `save_last` keeps its interval."""

    def skip_save(trainer: Trainer, candidates: Any) -> None:
        if checkpoint.save_last is True:  # it writes last.ckpt only at a step that is marked as saved
            checkpoint._last_global_step_saved = trainer.global_step

    return patch_attribute(checkpoint, "_save_topk_checkpoint", skip_save)


def run_checkpoint(checkpoint: ModelCheckpoint, trainer: Trainer) -> str | None:
    """Save the current weights if they rank in the top k, and return their path; otherwise return None."""
    candidates, previous_step = checkpoint._monitor_candidates(trainer), checkpoint._last_global_step_saved
    checkpoint._last_global_step_saved = -1
    type(checkpoint)._save_topk_checkpoint(checkpoint, trainer, candidates)
    path = checkpoint._last_checkpoint_saved if checkpoint._last_global_step_saved != -1 else None
    checkpoint._last_global_step_saved = max(previous_step, checkpoint._last_global_step_saved)
    return path


def save_last_checkpoint(checkpoint: ModelCheckpoint, trainer: Trainer) -> None:
    """Write `last.ckpt`, as the callback's own hooks do after a top-k save."""
    checkpoint._save_last_checkpoint(trainer, checkpoint._monitor_candidates(trainer))


def reset_scores(stoppers: list[EarlyStopping], checkpoints: list[ModelCheckpoint]) -> None:
    """Clear scores that belong to another held-out dataset. Neither callback class has a public reset."""
    worst_scores = {"min": torch.tensor(math.inf), "max": torch.tensor(-math.inf)}
    for stopper in stoppers:
        stopper.best_score, stopper.wait_count = worst_scores[stopper.mode], 0
    for checkpoint in checkpoints:
        checkpoint.best_k_models, checkpoint.kth_value, checkpoint.best_model_score = (
            {},
            worst_scores[checkpoint.mode],
            None,
        )
        checkpoint.best_model_path = checkpoint.kth_best_model_path = ""
