"""Read transformers' format and the checkpoint record that a callback saves with its best weights.

Where transformers would initialize a missing weight or create an empty tokenizer, these functions raise.
"""

import json
import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from ppl_callbacks.fileio import wrap_parse_errors
from ppl_callbacks.models.metadata import ModelMetadata, strip_wrapper_names
from ppl_callbacks.patching import import_optional

_TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt")
_WEIGHT_FILE_PATTERNS = ("model*.safetensors", "pytorch_model.bin", "pytorch_model-*.bin")
_MODEL_MARKER_FILES = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "adapter_config.json")
_MAX_SEARCH_DEPTH = 4  # reaches lightning_logs/version_0/checkpoints/best-heldout-step=8.ckpt


def validate_path_exists(source: str) -> None:
    """Raise if `source` can only be a path and does not exist, so that it is not looked up on the Hub."""
    is_path = source.startswith(("/", ".", "~")) or source.endswith(".ckpt") or source.count("/") > 1
    if is_path and not Path(source).exists():
        raise FileNotFoundError(f"There is no checkpoint at {Path(source).absolute()}.")


def validate_hub_model(name: str, revision: str | None) -> None:
    """Raise if the Hub lookup fails. The error also gives the local path, since `out/best` may be a mistyped one."""
    try:
        import_optional("transformers.utils", "hf").cached_file(name, "config.json", revision=revision)
    except (OSError, ValueError) as error:
        if not has_file(name, revision, "adapter_config.json"):
            raise FileNotFoundError(
                f"There is no checkpoint at {Path(name).absolute()}, and the Hub lookup of {name} failed: {error}"
            ) from error


def has_file(source: str, revision: str | None, filename: str) -> bool:
    """Whether a directory or a Hub repository contains `filename`."""
    try:
        return import_optional("transformers.utils", "hf").cached_file(source, filename, revision=revision) is not None
    except (OSError, ValueError):  # ValueError: `source` is not a valid repository name
        return False


def has_weights(directory: Path) -> bool:
    """Whether `directory` contains the weights of a full model."""
    return any(any(directory.glob(pattern)) for pattern in _WEIGHT_FILE_PATTERNS)


def has_tokenizer(source: str, revision: str | None) -> bool:
    """Whether `source` has tokenizer files. Without them, transformers may build an empty tokenizer from the config."""
    return any(has_file(source, revision, filename) for filename in _TOKENIZER_FILES)


def is_saved_model(path: Path) -> bool:
    """Whether `path` is a model directory, an adapter directory or a Lightning checkpoint."""
    return path.suffix == ".ckpt" or any(os.path.isfile(path / filename) for filename in _MODEL_MARKER_FILES)


def load_tokenizer(source: str, revision: str | None) -> Any:
    """Return the transformers tokenizer in a directory or on the Hub."""
    if not has_tokenizer(source, revision):
        raise ValueError(f"found no tokenizer files in {source}")
    auto_tokenizer = import_optional("transformers", "hf").AutoTokenizer
    return auto_tokenizer.from_pretrained(source, revision=revision, trust_remote_code=False)


def load_config(source: str, revision: str | None) -> Any:
    """Return the config of a model in a directory or on the Hub."""
    auto_config = import_optional("transformers", "hf").AutoConfig
    return auto_config.from_pretrained(source, revision=revision, trust_remote_code=False)


def load_model(source: str, revision: str | None, dtype: str) -> nn.Module:
    """Return the full model in a directory or on the Hub."""
    path = Path(source)
    if path.is_dir():
        _validate_model_directory(path)
    transformers = import_optional("transformers", "hf")
    from_pretrained = partial(transformers.AutoModelForCausalLM.from_pretrained, source)
    if _has_compiled_keys(path):
        config = load_config(source, None)
        model_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
        from_pretrained = partial(model_class.from_pretrained, None, config=config, state_dict=_load_state_dict(path))
    loaded: tuple[nn.Module, dict[str, Any]] = from_pretrained(
        revision=revision,
        dtype=dtype,
        trust_remote_code=False,
        weights_only=True,
        ignore_mismatched_sizes=True,  # reported below: transformers' error suggests initializing them randomly
        output_loading_info=True,
    )
    model, loading_info = loaded
    mismatched = [key if isinstance(key, str) else key[0] for key in loading_info["mismatched_keys"]]
    validate_weight_keys(source, missing=loading_info["missing_keys"], mismatched=mismatched)
    return model


def validate_weight_keys(
    source: str, *, missing: Collection[str], mismatched: Collection[str] = (), unexpected: Collection[str] = ()
) -> None:
    """Raise if any key is listed, since the loaded model would differ from the saved one."""
    for problem, keys in (("are missing", missing), ("have another shape", mismatched), ("are unexpected", unexpected)):
        if keys:
            raise ValueError(
                f"{source} does not match the model that its config describes: weights such as {min(keys)} {problem} "
                f"({len(keys)} in total). Save it again, or build it in Python and call ppl_callbacks.evaluate."
            )


def create_custom_class_error(source: str, class_name: str) -> ValueError:
    """Return the error for a directory whose model only the user's code can build."""
    weights_path = str(Path(source, "model.safetensors"))
    return ValueError(
        f"{source} contains {class_name}, which is not a transformers class, so score it in Python: "
        f"model = {class_name}(...); safetensors.torch.load_model(model, {weights_path!r}); "
        "ppl_callbacks.evaluate(model, data, tokenizer)"
    )


def _has_compiled_keys(directory: Path) -> bool:
    """Whether the keys contain `torch.compile`'s wrapper name, which the Trainer's checkpoints do not strip."""
    for file in directory.glob("model*.safetensors"):
        with import_optional("safetensors", "hf").safe_open(file, "pt") as weights:
            if any("_orig_mod." in key for key in weights.keys()):  # noqa: SIM118 (not a dict)
                return True
    return False


def _load_state_dict(directory: Path) -> dict[str, Tensor]:
    shards = map(import_optional("safetensors.torch", "hf").load_file, directory.glob("model*.safetensors"))
    return {strip_wrapper_names(key): weight for shard in shards for key, weight in shard.items()}


def _validate_model_directory(directory: Path) -> None:
    if not has_weights(directory):
        raise ValueError(_describe_missing_weights(directory))
    if not (config_path := directory / "config.json").is_file():
        raise create_custom_class_error(str(directory), "YourModel")
    with wrap_parse_errors(f"{config_path} cannot be read"):
        architectures = json.loads(config_path.read_bytes()).get("architectures") or []
        class_names = [name.removeprefix("FSDP") for name in architectures]
    if class_names and not hasattr(import_optional("transformers", "hf"), class_names[0]):
        raise create_custom_class_error(str(directory), class_names[0])


def _describe_missing_weights(directory: Path) -> str:
    if (shard_directory := directory / "pytorch_model_fsdp_0").is_dir():
        command = f"accelerate merge-weights {shard_directory} {directory}"
    elif (script := directory / "zero_to_fp32.py").is_file():
        command = f"python {script} {directory} {directory}"
    elif nested_model := _find_nested_model(directory):
        return (
            f"{directory} is neither a model nor a run with checkpoint-<n> directories. "
            f"Pass one model inside it, such as {nested_model}."
        )
    else:
        return f"{directory} contains no model weights. Pass a checkpoint directory, a .ckpt file or a Hub name."
    return (
        f"{directory} is a sharded checkpoint. Merge it with `{command}`, and add the model's config.json if it is "
        "missing."
    )


def _find_nested_model(directory: Path) -> Path | None:
    """Return a saved model at the smallest depth, preferring a callback's best checkpoint."""
    for depth in range(1, _MAX_SEARCH_DEPTH + 1):
        if models := sorted(filter(is_saved_model, directory.glob("/".join("*" * depth)))):
            return next((path for path in models if path.name.startswith("best-")), models[0])
    return None


def read_model_metadata(source: str) -> ModelMetadata:
    """Return the metadata in the checkpoint record, or empty metadata if there is none."""
    with _open_record(source) as record:
        values = record.get("recipe", {})
        return ModelMetadata(
            **{field.name: values[field.name] for field in fields(ModelMetadata) if field.name in values}
        )


def read_recorded_step(source: str) -> int | None:
    """Return the step in the checkpoint record, or None if there is no record."""
    with _open_record(source) as record:
        return int(record["step"]) if record else None


def build_fingerprint_mismatch_notes(source: str, fingerprint: str) -> list[str]:
    """Return a note if the recorded score was measured with other data or settings than `fingerprint`."""
    with _open_record(source) as record:
        if not record or record["fingerprint"] == fingerprint:
            return []
        return [
            f"The run's {record['watch']} of {record['value']:.4f} for these weights is not comparable with this "
            "result: the run used other data or settings, such as the trainer's own rows and window."
        ]


@contextmanager
def _open_record(source: str) -> Iterator[dict[str, Any]]:
    """Yield the checkpoint record, or {} if there is none. A parse error inside the block names the record's file.

    The record is beside a Lightning checkpoint, and inside a Trainer checkpoint directory.
    """
    inner_files = (file for file in sorted(Path(source).glob("best-*.json")) if not file.name.endswith(".ckpt.json"))
    candidates = (Path(f"{Path(source)}.json"), *inner_files)
    # The "owned" key distinguishes a record from a user's file with the same name.
    record_path = next((file for file in candidates if file.is_file() and b'"owned"' in file.read_bytes()), None)
    with wrap_parse_errors(f"{record_path} cannot be read"):
        yield {} if record_path is None else json.loads(record_path.read_bytes())
