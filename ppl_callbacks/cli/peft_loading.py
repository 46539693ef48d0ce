"""Load a saved PEFT adapter onto its base model."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ppl_callbacks.cli import pretrained
from ppl_callbacks.models.metadata import ModelMetadata, get_key_prefix, sample_embedding_weights, strip_wrapper_names
from ppl_callbacks.patching import import_optional

_CONFIG_FILE = "adapter_config.json"
# PEFT's name for the weight of a layer that is unchanged, adapted, copied, or has trainable tokens.
_WEIGHT_NAMES = ("weight", "base_layer.weight", "original_module.weight", "token_adapter.base_layer.weight")


@dataclass(frozen=True)
class SavedAdapter:
    """The locations and config of an adapter and its base model."""

    source: str
    revision: str | None
    config: Any
    base_source: str
    metadata: ModelMetadata
    tokenizer_source: str  # for a named adapter, the parent directory of `source`


def find_adapter(source: str, revision: str | None, metadata: ModelMetadata) -> SavedAdapter | None:
    """Return the adapter in a directory or on the Hub, or None if `source` is a full model."""
    if pretrained.has_weights(Path(source)) or (location := _locate_adapter(source, revision, metadata)) is None:
        return None
    config = import_optional("peft", "peft").PeftConfig.from_pretrained(location, revision=revision)
    base_source = config.base_model_name_or_path
    if base_source == metadata.base_name and metadata.base_path and Path(metadata.base_path).is_dir():
        base_source = metadata.base_path  # the name may be relative to the run's working directory
    if not base_source:
        raise ValueError(
            f"{source} is an adapter that names no base model. Save the base model, and set "
            f"base_model_name_or_path in {_CONFIG_FILE} to its path."
        )
    return SavedAdapter(location, revision, config, base_source, metadata, source)


def load_peft_model(adapter: SavedAdapter, dtype: str, device: torch.device) -> nn.Module:
    """Return the base model, resized to its vocabulary size in training, with `adapter` loaded."""
    peft, base_model = import_optional("peft", "peft"), _load_base_model(adapter, dtype)
    weights = _load_adapter_weights(adapter)
    base_vocab_size = base_model.get_input_embeddings().num_embeddings
    vocab_size = _get_saved_vocab_size(base_model, weights) or adapter.metadata.vocabulary
    if vocab_size is None:
        _validate_no_added_tokens(adapter, base_vocab_size)
    elif vocab_size != base_vocab_size:
        _resize_embeddings(base_model, base_vocab_size, vocab_size)
    adapter.config.base_model_name_or_path, adapter.config.inference_mode = base_model.name_or_path, True
    try:
        model = peft.get_peft_model(base_model, adapter.config)
        load_result = peft.set_peft_model_state_dict(model, weights)
    except (KeyError, IndexError, RuntimeError, ValueError) as error:
        raise ValueError(f"{adapter.source} does not match its base model, {adapter.base_source}: {error}") from error
    _validate_adapter_keys(adapter, model, weights, load_result)
    model = model.to(device).eval()
    if vocab_size is not None and vocab_size > base_vocab_size:
        added_ids = torch.arange(base_vocab_size, vocab_size, device=device)
        if _has_nan_embeddings(model, added_ids):
            raise _create_missing_embeddings_error(adapter)
    return model  # type: ignore[no-any-return]


def load_base_tokenizer(adapter: SavedAdapter) -> Any:
    """Return the base model's tokenizer. Raise if the adapter was trained with another vocabulary size."""
    auto_model = import_optional("transformers", "hf").AutoModelForCausalLM
    with torch.device("meta"):
        config = pretrained.load_config(adapter.base_source, adapter.config.revision)
        base_model = auto_model.from_config(config, trust_remote_code=False)
    vocab_size = _get_saved_vocab_size(base_model, _load_adapter_weights(adapter)) or adapter.metadata.vocabulary
    if vocab_size not in (None, base_model.get_input_embeddings().num_embeddings):
        raise ValueError(
            f"its embeddings were resized to {vocab_size} rows, so it did not use the tokenizer of "
            f"{adapter.base_source}"
        )
    return pretrained.load_tokenizer(adapter.base_source, adapter.config.revision)


def _locate_adapter(source: str, revision: str | None, metadata: ModelMetadata) -> str | None:
    """Return the adapter's source. PEFT saves "default" in `source` itself, and any other in a subdirectory."""
    if len(metadata.active_adapters) > 1:
        raise ValueError(
            f"{source} was scored with several active adapters, {metadata.active_adapters}, but the command loads one. "
            "Load them with PEFT, and call ppl_callbacks.evaluate."
        )
    if metadata.active_adapters not in ([], ["default"]):
        return str(Path(source, metadata.active_adapters[0]))
    if pretrained.has_file(source, revision, _CONFIG_FILE):
        return source
    subdirectories = sorted(str(file.parent) for file in Path(source).glob(f"*/{_CONFIG_FILE}"))
    if len(subdirectories) > 1:
        raise ValueError(f"{source} contains several adapters. Pass one of {subdirectories}.")
    return subdirectories[0] if subdirectories else None


def _load_base_model(adapter: SavedAdapter, dtype: str) -> Any:
    try:
        pretrained.validate_path_exists(adapter.base_source)
        base_model: Any = pretrained.load_model(adapter.base_source, adapter.config.revision, dtype)
    except OSError as error:
        raise ValueError(
            f"{adapter.source} is an adapter for {adapter.base_source}, which cannot be loaded. If it has moved, "
            f"correct base_model_name_or_path in {_CONFIG_FILE}. {error}"
        ) from error
    expected, actual = adapter.metadata.base_sample, sample_embedding_weights(base_model.get_input_embeddings().weight)
    # Either sample may have been rounded to 16 bits.
    if (
        expected
        and actual
        and (len(expected) != len(actual) or not np.allclose(expected, actual, rtol=5e-3, atol=1e-6))
    ):
        raise ValueError(
            f"{adapter.base_source} has other weights than {adapter.source} was trained on. "
            f"Set revision or base_model_name_or_path in {_CONFIG_FILE} to the base model used in training."
        )
    return base_model


def _load_adapter_weights(adapter: SavedAdapter) -> dict[str, Tensor]:
    weights = import_optional("peft", "peft").load_peft_weights(adapter.source, device="cpu", revision=adapter.revision)
    return {strip_wrapper_names(key): weight for key, weight in weights.items()}


def _get_saved_vocab_size(base_model: Any, weights: dict[str, Tensor]) -> int | None:
    """Return the row count of the embeddings in `weights`, if any. Unlike the tokenizer's size, it includes padding."""
    layers = (base_model.get_input_embeddings(), base_model.get_output_embeddings())
    suffixes = tuple(f".{get_key_prefix(base_model, layer)}{name}" for layer in layers for name in _WEIGHT_NAMES)
    return next((len(weight) for key, weight in weights.items() if key.endswith(suffixes)), None)


@torch.no_grad()
def _resize_embeddings(model: Any, old_size: int, new_size: int) -> None:
    """Resize, and fill the new rows with NaN so that `_has_nan_embeddings` detects any that the adapter omits."""
    model.resize_token_embeddings(new_size, mean_resizing=False)
    for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
        for weight in layer.parameters():
            weight[old_size:] = torch.nan


@torch.no_grad()
def _has_nan_embeddings(model: Any, added_ids: Tensor) -> bool:
    """Check the layers' outputs rather than their weights, since PEFT keeps unused copies of the layers."""
    embeddings = model.get_input_embeddings()(added_ids[None])
    return bool(embeddings.isnan().any() or model(input_ids=added_ids[None, :1]).logits.isnan().any())


def _validate_no_added_tokens(adapter: SavedAdapter, base_vocab_size: int) -> None:
    """Raise if the tokenizer has grown. Without saved embeddings or a record, nothing else reveals a resize."""
    if not pretrained.has_tokenizer(adapter.tokenizer_source, adapter.revision):
        return
    token_count = len(pretrained.load_tokenizer(adapter.tokenizer_source, adapter.revision))
    if token_count <= base_vocab_size:
        return
    # Some models are released with more tokens than embedding rows.
    base = adapter.base_source, adapter.config.revision
    if not pretrained.has_tokenizer(*base) or token_count > len(pretrained.load_tokenizer(*base)):
        raise _create_missing_embeddings_error(adapter)


def _validate_adapter_keys(adapter: SavedAdapter, model: Any, weights: dict[str, Tensor], load_result: Any) -> None:
    expected = import_optional("peft", "peft").get_peft_model_state_dict(model, save_embedding_layers=False)
    # `load_result` also lists the base model's weights as missing, and its keys include the adapter's name.
    unloaded_keys = {key.replace(".default", "") for key in load_result.missing_keys}
    missing = [key for key in expected if key not in weights and key in unloaded_keys]
    unexpected = [key for key in load_result.unexpected_keys if ".default" in key]
    pretrained.validate_weight_keys(adapter.source, missing=missing, unexpected=unexpected)


def _create_missing_embeddings_error(adapter: SavedAdapter) -> ValueError:
    return ValueError(
        f"{adapter.source} adds tokens to {adapter.base_source}, but not all of their embeddings were saved with it. "
        "Save the resized base model, and load it from there before you add the adapter and train."
    )
