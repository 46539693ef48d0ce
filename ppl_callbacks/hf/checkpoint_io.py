"""Checkpoint I/O for the HF Trainer: the best weights, and the monitor's state in each checkpoint.

`save_pretrained` is patched where it would omit or misname weights, so that a reloaded model scores the same.
"""

import json
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import Trainer

from ppl_callbacks.config import MonitorConfig
from ppl_callbacks.fileio import wrap_parse_errors, write_text_atomic
from ppl_callbacks.hf import internals
from ppl_callbacks.models.metadata import collect_model_metadata, get_key_prefix, strip_wrapper_names
from ppl_callbacks.models.parallelism import is_instance, unwrap_model
from ppl_callbacks.monitoring.adapter import CheckpointIO
from ppl_callbacks.monitoring.migrations import find_version_1_trainer_best, pop_version_1_trainer_state
from ppl_callbacks.patching import patch_attribute

type _StateDict = dict[str, Tensor]

_NON_WEIGHT_PATTERNS = (
    "optimizer*",
    "scheduler.pt",
    "scaler.pt",
    "rng_state*",
    "trainer_state.json",
    "ppl_callbacks-*",
    "global_step*",
    "best-*.json",
)


@contextmanager
def _patch_save_pretrained(model: Any) -> Iterator[None]:
    """Make `model.save_pretrained` write every weight that loading needs, under the standard keys."""
    with ExitStack() as stack:
        if is_instance(model, "PeftModel"):
            may_be_resized = _may_be_resized(model.get_base_model().config)
            save = partial(_save_adapter, model, model.save_pretrained, may_be_resized)
            stack.enter_context(patch_attribute(model, "save_pretrained", save))
            for weight in _get_frozen_embedding_shards(model) if may_be_resized else []:
                stack.callback(weight.requires_grad_, False)
                weight.requires_grad_(True)
        elif is_instance(model, "PreTrainedModel"):
            stack.enter_context(
                patch_attribute(model, "save_pretrained", partial(_save_model, model, model.save_pretrained))
            )
        yield


def patch_save_model(trainer: Trainer) -> AbstractContextManager[None]:
    """Patch `save_pretrained` in a PEFT model's best checkpoint. A full model's is unchanged, so that it resumes."""
    model: Any = trainer.model
    model, save_model = unwrap_model(model), trainer.save_model
    if not is_instance(model, "PeftModel"):
        return nullcontext()
    return patch_attribute(trainer, "save_model", _patch_save_pretrained(model)(save_model))


def _get_embedding_layers(model: Any) -> list[nn.Module]:
    return [layer for layer in (model.get_input_embeddings(), model.get_output_embeddings()) if layer is not None]


def _get_frozen_embedding_shards(model: Any) -> list[nn.Parameter]:
    """Return the frozen ZeRO 3 embedding weights. For an adapter, ZeRO 3 gathers only trainable weights."""
    weights = dict.fromkeys(weight for layer in _get_embedding_layers(model) for weight in layer.parameters())
    return [weight for weight in weights if hasattr(weight, "ds_id") and not weight.requires_grad]


def _save_model(
    model: Any, save: Callable[..., None], save_directory: str, *, state_dict: _StateDict | None = None, **kwargs: Any
) -> None:
    """Save without the wrapper names that the Trainer leaves in the keys of a compiled model or layer."""
    weights = model.state_dict() if state_dict is None else state_dict
    if any(key != strip_wrapper_names(key) for key in weights):
        state_dict = {strip_wrapper_names(key): weight for key, weight in weights.items()}
    save(save_directory, state_dict=state_dict, **kwargs)


def _save_adapter(
    model: Any,
    save: Callable[..., None],
    may_be_resized: bool,
    save_directory: str,
    *,
    state_dict: _StateDict | None = None,
    **kwargs: Any,
) -> None:
    """Save the adapter, and the embeddings if they `may_be_resized`, since new rows are initialized randomly.

    PEFT omits them when it cannot reach the Hub, and omits the head when only the input layer has an adapter.
    """
    if state_dict is not None:  # PEFT finds no adapter under a compiled model's keys
        state_dict = {key.removeprefix("_orig_mod."): weight for key, weight in state_dict.items()}
    save(save_directory, state_dict=state_dict, **kwargs)
    if kwargs.get("is_main_process", True) and may_be_resized:
        embeddings = _get_embedding_weights(model, model.state_dict() if state_dict is None else state_dict)
        for path in Path(save_directory).rglob("adapter_model.safetensors"):
            _add_missing_weights(embeddings, path)


def _may_be_resized(config: Any) -> bool:
    if not config.name_or_path:
        return False  # it was created from a config, with its current vocabulary size
    try:
        original_config = type(config).from_pretrained(config.name_or_path, local_files_only=True)
    except (OSError, ValueError):
        return True
    return bool(original_config.get_text_config().vocab_size != config.get_text_config().vocab_size)


def _get_embedding_weights(model: Any, state_dict: _StateDict) -> _StateDict:
    """Return the base model's input and output embedding weights. Adapter keys contain the adapter's name."""
    prefixes = tuple(get_key_prefix(model, layer) for layer in _get_embedding_layers(model))
    weights = {strip_wrapper_names(key): weight for key, weight in state_dict.items()}
    return {
        key: weight
        for key, weight in weights.items()
        if key.startswith(prefixes) and model.peft_config.keys().isdisjoint(key.split("."))
    }


def _add_missing_weights(weights: _StateDict, path: Path) -> None:
    saved = load_file(path)
    # Copies, since safetensors rejects tensors that share memory, as tied ones do.
    missing = {key: weight.to("cpu", copy=True).contiguous() for key, weight in weights.items() if key not in saved}
    if missing:
        temporary_path = path.with_suffix(".partial")  # `saved` may still be mapped from the file
        save_file(saved | missing, temporary_path, metadata={"format": "pt"})
        temporary_path.replace(path)


def _get_state_path(checkpoint: str, name: str) -> Path:
    # Not in trainer_state.json, where the Trainer warns of any entry that is not named after a callback's class.
    return Path(checkpoint, f"ppl_callbacks-{name}.json")


def write_state(checkpoint: str, name: str, state: dict[str, Any]) -> None:
    """Write the `state` of the monitor `name` to the directory `checkpoint`."""
    write_text_atomic(_get_state_path(checkpoint, name), json.dumps(state))


def read_state(trainer: Trainer, checkpoint: str | None, name: str) -> dict[str, Any] | None:
    """Return the state of the monitor `name` in the resumed `checkpoint`, or None if there is none."""
    callback_states: Any = trainer.state.stateful_callbacks
    version_1_state = pop_version_1_trainer_state(callback_states, name)
    if checkpoint is None or not (path := _get_state_path(checkpoint, name)).exists():
        return version_1_state
    with wrap_parse_errors(f"{path} cannot be read (remove it to resume without the held-out curve)"):
        return dict(json.loads(path.read_bytes()))


class HuggingFaceCheckpointIO(CheckpointIO):
    """Writes `best-<name>` in the run's directory: weights and tokenizer, ready for `from_pretrained`."""

    holds_record = True

    def __init__(
        self,
        trainer: Trainer,
        config: MonitorConfig,
        directory: str,
        other_directories: list[str],
        resumed_from: str | None,
        is_best_retained: bool,
    ) -> None:
        """`is_best_retained` is whether the Trainer's best model, which rotation keeps, follows the watched key."""
        model: Any = trainer.model  # its type allows None, which a Trainer in training never has
        self._trainer, self._model, self._config, self._is_best_retained = (
            trainer,
            unwrap_model(model),
            config,
            is_best_retained,
        )
        self.directory, self.other_directories, self.resumed_from = directory, other_directories, resumed_from
        self.metadata = collect_model_metadata(self._model, config.tokenizer)

    def format_name(self, step: int, version_suffix: str) -> str:
        # The Trainer pushes all of its directory to the Hub, except checkpoints and names that start with "_".
        return f"{'_' if self._trainer.args.push_to_hub else ''}best-{self._config.name}{version_suffix}"

    def write_weights(self, path: str) -> None:
        with _patch_save_pretrained(self._model):
            internals.save_weights(self._trainer, path)
        must_save_tokenizer = self._trainer.processing_class is None and hasattr(
            self._config.tokenizer, "save_pretrained"
        )
        if must_save_tokenizer and self._trainer.is_world_process_zero():
            self._config.tokenizer.save_pretrained(path)

    def find_version_1_best(
        self, step: int, directories: list[str], stored_path: str | None
    ) -> Iterable[tuple[str, bool]]:
        return find_version_1_trainer_best(self._config.name, step, directories, self.resumed_from, stored_path)

    def copy_if_rotated(self, source: str, target: str) -> bool:
        if not self._is_best_retained:
            shutil.copytree(source, target, ignore=shutil.ignore_patterns(*_NON_WEIGHT_PATTERNS))
        return not self._is_best_retained
