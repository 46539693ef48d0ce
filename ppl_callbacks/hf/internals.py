"""Every use of the Trainer's private API, with the reason that no public API suffices."""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

from transformers import PrinterCallback, ProgressCallback, Trainer, TrainerState

from ppl_callbacks.patching import patch_attribute, require_attributes

_REQUIRED_PARAMETERS = {
    "_save_checkpoint": (),
    "_determine_best_metric": (),
    "_get_output_dir": (),
    "_evaluate": ("skip_scheduler",),
    "save_model": ("_internal_call",),
    "evaluate": ("eval_dataset",),
    "train": ("resume_from_checkpoint", "trial"),
}


def validate_private_api() -> None:
    """Raise if this version of transformers lacks a method or parameter that this module uses or patches."""
    require_attributes(Trainer, *_REQUIRED_PARAMETERS)
    for method, required_names in _REQUIRED_PARAMETERS.items():
        parameters = inspect.signature(getattr(Trainer, method)).parameters
        has_var_keyword = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        require_attributes(
            Trainer, *(f"{method}({name}=)" for name in required_names if not (has_var_keyword or name in parameters))
        )


def _find_frame_locals(state: TrainerState, name: str) -> list[Any]:
    """Return each local variable `name` in the running methods of the Trainer with `state`, innermost first."""
    values, frame = [], inspect.currentframe()
    while frame is not None:
        owner = frame.f_locals.get("self")
        if isinstance(owner, Trainer) and getattr(owner, "state", None) is state and name in frame.f_locals:
            values.append(frame.f_locals[name])
        frame = frame.f_back
    return values


def _get_frame_local(state: TrainerState, name: str) -> Any:
    values = _find_frame_locals(state, name)
    if not values:
        raise RuntimeError(
            f"PerplexityCallback must be called by a transformers Trainer, but no Trainer frame defines {name!r}."
        )
    return values[0]


def find_calling_trainer(state: TrainerState) -> Trainer:
    """Return the Trainer with `state`. Hooks do not receive it, and only its `log` reaches W&B and `log_history`."""
    trainer: Trainer = _get_frame_local(state, "self")
    return trainer


def is_training(trainer: Trainer) -> bool:
    """Whether `trainer.train` is on the call stack. `is_in_train` stays true after a crash."""
    return bool(_find_frame_locals(trainer.state, "resume_from_checkpoint"))


def is_evaluating_default_dataset(trainer: Trainer) -> bool:
    """Whether the current evaluation is of the Trainer's `eval_dataset`, or of its last entry if it is a dict."""
    default_dataset, dataset = trainer.eval_dataset, _get_frame_local(trainer.state, "eval_dataset")
    if not isinstance(default_dataset, dict):
        return dataset is default_dataset
    last_name = list(default_dataset)[-1]
    return dataset == last_name if isinstance(dataset, str) else dataset is default_dataset[last_name]


def get_run_directories(trainer: Trainer) -> tuple[str, str | None]:
    """Return the output directory of this run or trial, and the checkpoint it resumed from. No hook receives them."""
    resumed_from = _get_frame_local(trainer.state, "resume_from_checkpoint")
    return str(trainer._get_output_dir(_get_frame_local(trainer.state, "trial"))), str(
        resumed_from
    ) if resumed_from else None


def log_metrics(trainer: Trainer, logs: dict[str, float]) -> None:
    """Log `logs` as a separate row, without affecting the Trainer's own rows."""
    if hasattr(trainer, "_total_train_tokens"):  # TRL's own count, which it logs under this name
        logs = {**logs, "num_tokens": trainer._total_train_tokens}
    # Trainer.log clears should_log, which would erase this step's loss; and in training mode
    # SFTTrainer.log would drain its pending training metrics into our row.
    # PrinterCallback and ProgressCallback would print the whole dict, in addition to our summary line.
    handler = trainer.callback_handler
    loggers = [
        callback for callback in handler.callbacks if not isinstance(callback, PrinterCallback | ProgressCallback)
    ]
    with (
        patch_attribute(trainer.control, "should_log", False),
        patch_attribute(trainer.model, "training", False),
        patch_attribute(handler, "callbacks", loggers),
    ):
        trainer.log(logs)


def save_weights(trainer: Trainer, path: str) -> None:
    """Save the full weights at `path`, from the main process only. The public `save_model` also pushes to the Hub."""
    with ExitStack() as stack:
        stack.enter_context(patch_attribute(trainer.args, "save_on_each_node", False))
        if trainer.is_fsdp_enabled:  # with any other type, it writes nothing
            stack.enter_context(
                patch_attribute(trainer.accelerator.state.fsdp_plugin, "state_dict_type", "FULL_STATE_DICT")
            )
        if trainer.is_deepspeed_enabled:  # without this, ZeRO 3 writes shards and optimizer state
            stack.enter_context(
                patch_attribute(trainer.model_wrapped, "zero_gather_16bit_weights_on_model_save", lambda: True)
            )
        trainer.save_model(path, _internal_call=True)


def patch_best_metric(trainer: Trainer, is_best: Callable[[], bool]) -> AbstractContextManager[None]:
    """Let `is_best` select the best model. The Trainer expects its metric at its own evaluation steps, not at ours."""
    return patch_attribute(trainer, "_determine_best_metric", lambda *args, **kwargs: is_best())


def patch_scheduler_step(trainer: Trainer, has_score: Callable[[], bool]) -> AbstractContextManager[None]:
    """Skip the scheduler step unless `has_score()`. A plateau scheduler raises if its key is missing."""
    evaluate = trainer._evaluate

    def evaluate_wrapper(*args: Any, skip_scheduler: bool = False) -> Any:
        return evaluate(*args, skip_scheduler=skip_scheduler or not has_score())  # type: ignore[misc]

    return patch_attribute(trainer, "_evaluate", evaluate_wrapper)


def patch_save_checkpoint(
    trainer: Trainer, create_context: Callable[[], AbstractContextManager[Any]]
) -> AbstractContextManager[None]:
    """Run each checkpoint save inside `create_context()`.

    `on_save` runs after the checkpoint is written and pushed, and any later callback may request a save.
    """
    save = trainer._save_checkpoint

    def save_wrapper(*args: Any, **kwargs: Any) -> Any:
        with create_context():
            return save(*args, **kwargs)

    return patch_attribute(trainer, "_save_checkpoint", save_wrapper)


def patch_training_step(trainer: Trainer, observe_batch: Callable[[Any], None]) -> AbstractContextManager[None]:
    """Pass each training batch to `observe_batch`. No hook receives the batch."""
    training_step = trainer.training_step

    def training_step_wrapper(model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        observe_batch(inputs)
        return training_step(model, inputs, *args, **kwargs)

    return patch_attribute(trainer, "training_step", training_step_wrapper)
