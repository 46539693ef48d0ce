"""Model and tokenizer metadata, which is stored in the best checkpoint's record for `ppl-callbacks eval`."""

import json
import os
import re
from dataclasses import asdict, dataclass, field
from typing import Any

from torch import Tensor, nn

from ppl_callbacks.data.documents import compute_fingerprint
from ppl_callbacks.logging import log_and_suppress_errors
from ppl_callbacks.models.parallelism import is_instance, unwrap_model

_SAMPLED_TOKEN_ID = 300
_WRAPPER_NAME_PATTERN = re.compile(r"\b(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")


@dataclass(frozen=True)
class ModelMetadata:
    """The data needed to rebuild a model and its tokenizer from saved weights. Unknown fields are empty."""

    own_class: str | None = None  # the model's class, if it is not one of transformers'
    config: dict[str, Any] | None = None  # the transformers config
    prefix: str = ""  # of the model's keys in a Lightning checkpoint
    vocabulary: int | None = None  # the vocabulary size
    base_name: str | None = None  # the source of the base model, which an adapter needs
    base_path: str | None = None  # the same, as an absolute path if it is one
    base_sample: list[float] | None = None  # a few frozen weights of the base model, whose revision is not recorded
    adapters: dict[str, dict[str, Any]] = field(default_factory=dict)  # PEFT's configs, by name
    active_adapters: list[str] = field(default_factory=list)
    tokenizer: str | None = None  # a Hub name, a path or "bytes"
    tokenizer_fingerprint: str | None = None  # detects changes to the tokenizer after it was loaded


def collect_model_metadata(model: nn.Module, tokenizer: Any, prefix: str = "") -> dict[str, Any]:
    """Return a `ModelMetadata` as a JSON-compatible dict. On failure return `{}`, so the weights are still saved."""
    with log_and_suppress_errors("Collecting model metadata for `ppl-callbacks eval`"):
        fields = _get_model_fields(unwrap_model(model)) | _get_tokenizer_fields(tokenizer)
        metadata = ModelMetadata(prefix=prefix, **fields)
        return dict(json.loads(json.dumps(asdict(metadata), default=_encode_json_value)))
    return {}


def strip_wrapper_names(key: str) -> str:
    """Return a state dict key without the segments that compilation, FSDP or activation checkpointing insert."""
    return _WRAPPER_NAME_PATTERN.sub("", key)


def get_key_prefix(owner: nn.Module, module: nn.Module) -> str:
    """Return the prefix of `module`'s keys in the state dict of `owner`, without wrapper names."""
    name = next((name for name, member in owner.named_modules() if member is module), "")
    return strip_wrapper_names(f"{name}.") if name else ""


def compute_tokenizer_fingerprint(tokenizer: Any) -> str:
    """Hash the properties of a transformers tokenizer that training scripts change and that affect a score."""
    return compute_fingerprint(
        [len(tokenizer), tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.chat_template]
    )


def sample_embedding_weights(embeddings: Tensor) -> list[float] | None:
    """Return the start of an ordinary token's row. The first and last rows are often reserved and reinitialized."""
    return embeddings[_SAMPLED_TOKEN_ID, :16].tolist() if len(embeddings) > _SAMPLED_TOKEN_ID else None


def _sample_frozen_weights(model: Any) -> list[float] | None:
    embeddings = (layer for layer in model.get_input_embeddings().modules() if isinstance(layer, nn.Embedding))
    weight = next((embedding.weight for embedding in embeddings), None)
    # Sharded or quantized weights have another class, or are flattened.
    if type(weight) is not nn.Parameter or weight.ndim != 2 or weight.is_meta or weight.requires_grad:
        return None
    return sample_embedding_weights(weight)


def _get_model_fields(model: Any) -> dict[str, Any]:
    adapters = {}
    if is_instance(model, "PeftModel"):
        configs = {name: config.to_dict() for name, config in model.peft_config.items()}
        adapters = {"adapters": configs, "active_adapters": list(model.active_adapters)}
        model = unwrap_model(model.get_base_model())
    # FSDP2 replaces the model's class with a subclass.
    model_class = next(cls for cls in type(model).__mro__ if not cls.__module__.startswith("torch.distributed."))
    if not model_class.__module__.startswith("transformers."):
        return {"own_class": model_class.__name__}
    return adapters | {
        "config": model.config.to_dict(),
        "vocabulary": model.config.get_text_config().vocab_size,
        "base_name": model.name_or_path,
        "base_path": _resolve_name_or_path(model.name_or_path),
        "base_sample": _sample_frozen_weights(model),
    }


def _get_tokenizer_fields(tokenizer: Any) -> dict[str, Any]:
    if isinstance(tokenizer, str | os.PathLike):
        return {"tokenizer": _resolve_name_or_path(os.fspath(tokenizer))}
    if is_instance(tokenizer, "PreTrainedTokenizerBase"):
        name = _resolve_name_or_path(str(tokenizer.name_or_path))
        return {"tokenizer": name, "tokenizer_fingerprint": compute_tokenizer_fingerprint(tokenizer)}
    return {}


def _resolve_name_or_path(name: str) -> str | None:
    """Return an existing path as an absolute path, and a Hub name unchanged."""
    path = os.path.expanduser(name)
    return os.path.abspath(path) if os.path.exists(path) else name or None


def _encode_json_value(value: object) -> object:
    return sorted(value) if isinstance(value, set) else str(value)
