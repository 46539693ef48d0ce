"""Load a model, its tokenizer and its step from a source.

A source is a Hub name, a directory that transformers or PEFT saved, or a Lightning checkpoint. A Lightning checkpoint
has no config, so its model is rebuilt from the checkpoint record beside it.
"""

import json
import pickle
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ppl_callbacks.cli import peft_loading, pretrained
from ppl_callbacks.fileio import wrap_parse_errors
from ppl_callbacks.models.metadata import ModelMetadata, compute_tokenizer_fingerprint, strip_wrapper_names
from ppl_callbacks.patching import import_optional
from ppl_callbacks.tokenization.backends import adapt_tokenizer
from ppl_callbacks.tokenization.base import Tokenizer


def load_model(source: str, *, dtype: str, device: torch.device, revision: str | None) -> nn.Module:
    """Return the model in evaluation mode. No weight is randomly initialized, and no code from `source` runs."""
    _validate_source(source, revision)
    import_optional("transformers", "hf").logging.disable_progress_bar()
    metadata = pretrained.read_model_metadata(source)
    if _is_lightning_checkpoint(source):
        model = _load_lightning_model(source, metadata, dtype)
    elif metadata.own_class:
        raise pretrained.create_custom_class_error(source, metadata.own_class)
    elif adapter := peft_loading.find_adapter(source, revision, metadata):
        model = peft_loading.load_peft_model(adapter, dtype, device)
    else:
        model = pretrained.load_model(source, revision, dtype)
    return model.to(device).eval()


def load_tokenizer(source: str, *, revision: str | None) -> Tokenizer:
    """Return the tokenizer saved with the model, else the one in its checkpoint record, else its base model's."""
    _validate_source(source, revision)
    try:
        return adapt_tokenizer(_find_tokenizer(source, revision))
    except ImportError:
        raise
    except Exception as error:  # transformers raises many types
        cause = str(error).rstrip(".")
        raise ValueError(f"Cannot load a tokenizer for {source}; pass --tokenizer ({cause}).") from error


def read_checkpoint_step(source: str) -> int | None:
    """Return the optimizer step at which the weights were saved, or None if no file records it."""
    if (state_path := Path(source, "trainer_state.json")).is_file():
        with wrap_parse_errors(f"{state_path} cannot be read"):
            return int(json.loads(state_path.read_bytes())["global_step"])
    step = pretrained.read_recorded_step(source)
    if step is None and Path(source).is_file():
        step = _read_lightning_checkpoint(source).get("global_step")
    return step if isinstance(step, int) else None


def _validate_source(source: str, revision: str | None) -> None:
    pretrained.validate_path_exists(source)
    if not Path(source).exists():
        pretrained.validate_hub_model(source, revision)
    elif revision is not None:
        raise ValueError(f"--revision {revision} requires a model on the Hub, but {source} is a local path. Omit it.")


def _find_tokenizer(source: str, revision: str | None) -> Any:
    """Return a transformers tokenizer, a tokenizer file's path, or "bytes"."""
    if not Path(source).is_file() and pretrained.has_tokenizer(source, revision):
        return pretrained.load_tokenizer(source, revision)
    metadata = pretrained.read_model_metadata(source)
    if name := metadata.tokenizer:
        if name == "bytes" or Path(name).is_file():
            return name
        tokenizer = pretrained.load_tokenizer(name, None)
        if metadata.tokenizer_fingerprint not in (None, compute_tokenizer_fingerprint(tokenizer)):
            raise ValueError(f"the run's tokenizer had other tokens or another chat template than {name}")
        return tokenizer
    # A fingerprint without a name belongs to a tokenizer built in memory, which may differ from the base model's.
    can_use_base = not _is_lightning_checkpoint(source) and not metadata.tokenizer_fingerprint
    if can_use_base and (adapter := peft_loading.find_adapter(source, revision, metadata)):
        return peft_loading.load_base_tokenizer(adapter)
    raise ValueError("none was saved with the model")


def _is_lightning_checkpoint(source: str) -> bool:
    """Whether `source` is a file, or the `.ckpt` directory of a sharded checkpoint."""
    return Path(source).is_file() or Path(source).suffix == ".ckpt"


def _load_lightning_model(source: str, metadata: ModelMetadata, dtype: str) -> nn.Module:
    """Return the model that the callback scored. With `WeightAveraging`, the state dict contains the average."""
    if metadata.config is None:
        if metadata.own_class:
            raise _create_python_only_error(source, f"contains {metadata.own_class}, which is not a transformers class")
        raise _create_python_only_error(source, f"has no record of its architecture in {Path(source).name}.json")
    if Path(source).is_dir():
        raise _create_sharded_checkpoint_error(Path(source))
    weights = {
        name.removeprefix(metadata.prefix): weight
        for key, weight in _read_lightning_checkpoint(source).get("state_dict", {}).items()
        if (name := strip_wrapper_names(key)).startswith(metadata.prefix)
    }
    model = _build_model(metadata, metadata.config, dtype)
    expected = model.state_dict()
    pretrained.validate_weight_keys(
        source,
        missing=expected.keys() - weights.keys(),
        mismatched=[key for key in expected.keys() & weights.keys() if expected[key].shape != weights[key].shape],
        unexpected=weights.keys() - expected.keys(),
    )
    # Without `assign`, a head that the user untied would be copied over the embeddings.
    model.load_state_dict({key: weight.to(expected[key].dtype) for key, weight in weights.items()}, assign=True)
    return model


def _build_model(metadata: ModelMetadata, config_dict: dict[str, Any], dtype: str) -> nn.Module:
    """Return a randomly initialized model with the recorded PEFT adapters."""
    transformers = import_optional("transformers", "hf")
    config = transformers.AutoConfig.for_model(**config_dict)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=getattr(torch, dtype), trust_remote_code=False)
    if metadata.adapters:
        peft = import_optional("peft", "peft")
        (first_name, first_config), *other_adapters = (
            (name, peft.get_peft_config(settings)) for name, settings in metadata.adapters.items()
        )
        first_config.base_model_name_or_path = model.name_or_path or None
        model = peft.get_peft_model(model, first_config, adapter_name=first_name)
        for name, adapter_config in other_adapters:
            model.add_adapter(name, adapter_config)
        if other_adapters:
            model.base_model.set_adapter(metadata.active_adapters)
    return model  # type: ignore[no-any-return]


class _PickleStub:
    """Replaces each pickled object that is not plain data, such as a hyperparameter, so that its code never runs."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


def _read_lightning_checkpoint(source: str) -> dict[str, Any]:
    """Return the checkpoint, memory-mapped so that the optimizer state is never read."""
    try:
        unsafe_names = torch.serialization.get_unsafe_globals_in_checkpoint(source)
        with torch.serialization.safe_globals([(_PickleStub, name) for name in unsafe_names]):
            return dict(torch.load(source, map_location="cpu", weights_only=True, mmap=True))
    except pickle.UnpicklingError as error:
        cause = "contains objects that cannot be unpickled without running their code"
        raise _create_python_only_error(source, cause) from error
    except (OSError, RuntimeError, TypeError, ValueError) as error:
        raise ValueError(f"{source} is not a complete Lightning checkpoint: {error}") from error


def _create_python_only_error(source: str, cause: str) -> ValueError:
    return ValueError(
        f"{source} {cause}, so score it in Python: module = YourModule.load_from_checkpoint({source!r}); "
        "ppl_callbacks.evaluate(module.your_model, data, tokenizer)"
    )


def _create_sharded_checkpoint_error(directory: Path) -> ValueError:
    merged_path = directory.with_name(f"merged-{directory.name}")
    if (directory / "zero_to_fp32.py").is_file():
        function = "lightning.pytorch.utilities.deepspeed.convert_zero_checkpoint_to_fp32_state_dict"
        command = f"{function}({str(directory)!r}, {str(merged_path)!r})"
    else:
        command = (
            f"python -m lightning.pytorch.utilities.consolidate_checkpoint {directory} --output_file {merged_path}"
        )
    return ValueError(
        f"{directory} is a sharded checkpoint. Merge it with `{command}`, copy {directory}.json to {merged_path}.json, "
        f"and pass {merged_path}."
    )
