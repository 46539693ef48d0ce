"""A uniform interface to the user's model: its components, calling convention, input limits and RoPE state."""

import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from ppl_callbacks.config import Forward
from ppl_callbacks.models import internals
from ppl_callbacks.models.parallelism import (
    Submodule,
    get_fsdp_param_dtype,
    is_fsdp1,
    is_instance,
    requires_root_call,
    unwrap_for_forward,
    unwrap_model,
)
from ppl_callbacks.patching import patch_attribute

_POSITION_EMBEDDING_PATTERN = re.compile(r"(^|[._])(wpe|pos|positions?|positional)([._]|$)")
_NON_LIMITING_EMBEDDING_PATTERN = re.compile(r"rel|bias|bucket|vis|image|patch|audio|encoder")
_DYNAMIC_ROPE_PATTERN = re.compile("dynamic|longrope")
_LIMIT_SETTINGS = ("n_positions", "block_size", "max_seq_len", "max_target_positions")
_CONTEXT_SETTINGS = ("max_position_embeddings", *_LIMIT_SETTINGS, "sequence_len", "context_length", "n_ctx")
_MAX_POSITION_OFFSET = 2  # OPT reserves this many rows of its position embedding
_DEFAULT_HIDDEN_SIZE = 1024


def get_output_head(model: Any) -> nn.Module | None:
    """Return the LM head that a transformers model declares, if any."""
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    return unwrap_model(head) if isinstance(head, nn.Module) else None


class LanguageModel:
    """Wraps a causal language model from any library.

    Attributes:
        root: The outermost wrapper, as the trainer holds it.
        module: The unwrapped model, for inspection and not for calling.
        forward: The user's `forward` option, if any.
        config: The config of its text model, if it has one.
    """

    def __init__(self, model: nn.Module | Submodule, forward: Forward | None) -> None:
        self._submodule: Submodule | None = None  # set if only a call to the root gathers the weights
        if isinstance(model, Submodule):
            self.root, self._callable = model.root, unwrap_for_forward(model.model)
            self._submodule = model if requires_root_call(model.root) else None
        elif isinstance(model, nn.Module):
            self.root, self._callable = model, unwrap_for_forward(model)
        else:
            raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}.")
        self.module = unwrap_model(self._callable)
        self.forward = forward
        config: Any = getattr(self.module, "config", None)
        self.is_transformers = hasattr(config, "get_text_config") and hasattr(self.module, "get_input_embeddings")
        if getattr(config, "is_encoder_decoder", False) and forward is None:
            raise ValueError(f"model must be a causal language model, got the encoder-decoder model {self.class_name}.")
        self.config: object = config.get_text_config() if self.is_transformers else config

    @property
    def class_name(self) -> str:
        """The name of the model's class, for messages."""
        return type(self.module).__name__

    @property
    def display_name(self) -> str:
        """The model's Hub name or directory, or else `class_name`."""
        return str(getattr(getattr(self.module, "config", None), "name_or_path", None) or self.class_name)

    @property
    def precision(self) -> str:
        """The compute precision in the current context, such as "bfloat16 autocast"."""
        if torch.is_autocast_enabled(self.device.type):
            return f"{torch.get_autocast_dtype(self.device.type)} autocast".removeprefix("torch.")
        return str(self.dtype).removeprefix("torch.")

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the embeddings during a forward pass."""
        if (param_dtype := get_fsdp_param_dtype(self.root)) is not None:
            return param_dtype
        weights = (self._token_embedding or self.module).parameters()
        return next((weight.dtype for weight in weights), torch.get_default_dtype())

    @cached_property
    def device(self) -> torch.device:
        """The device for input ids."""
        # FSDP may offload its shards to the CPU and compute on another device.
        wrapper: Any = next(filter(is_fsdp1, self.root.modules()), None)
        if wrapper is not None:
            return torch.device(wrapper.compute_device)
        parameter: Any = next((self._token_embedding or self.module).parameters(), None)
        if is_instance(parameter, "DTensor"):
            return torch.device(parameter.device_mesh.device_type)
        return torch.device("cpu") if parameter is None or parameter.is_meta else torch.device(parameter.device)

    @cached_property
    def _embeddings(self) -> dict[str, nn.Embedding]:
        return {name: module for name, module in self.module.named_modules() if isinstance(module, nn.Embedding)}

    @property
    def position_embeddings(self) -> dict[str, nn.Embedding]:
        """The embeddings whose names suggest that they encode positions."""
        return {name: layer for name, layer in self._embeddings.items() if _POSITION_EMBEDDING_PATTERN.search(name)}

    @cached_property
    def _token_embedding(self) -> nn.Embedding | None:
        if self.is_transformers:
            declared = self.module.get_input_embeddings()  # type: ignore[operator]
            layers = declared.modules() if isinstance(declared, nn.Module) else []
            return next((layer for layer in layers if isinstance(layer, nn.Embedding)), None)
        candidates = [layer for name, layer in self._embeddings.items() if not _POSITION_EMBEDDING_PATTERN.search(name)]
        return max(candidates, key=lambda layer: layer.num_embeddings, default=None)

    @property
    def hidden_size(self) -> int:
        """The token embedding dimension or a default, as an estimate of the activation size."""
        return _DEFAULT_HIDDEN_SIZE if self._token_embedding is None else self._token_embedding.embedding_dim

    @property
    def vocab_size(self) -> int | None:
        """The row count of the token embedding, if the model has one."""
        return None if self._token_embedding is None else self._token_embedding.num_embeddings

    @cached_property
    def output_layers(self) -> list[nn.Module]:
        """The layers whose weights may produce the logits."""
        return [*self._embeddings.values(), *(self.head.modules() if self.head else ())]

    @cached_property
    def head(self) -> nn.Module | None:
        """The module that appears to produce the logits. A probe verifies it before use."""
        out_features = self.vocab_size or -1
        layers = [module for module in self.module.modules() if vars(module).get("out_features") == out_features]
        # An adapter wraps layers with the same `out_features`, so take the outermost.
        candidate = next((layer for layer in layers if layers[-1] in layer.modules()), None)
        return get_output_head(self.module) or candidate

    @cached_property
    def virtual_token_count(self) -> int:
        """The number of positions that prompt tuning prepends to the input."""
        adapter = getattr(self.module, "active_peft_config", None)
        return int(getattr(adapter, "num_virtual_tokens", None) or 0)

    @cached_property
    def layer_configs(self) -> list[object]:
        """The distinct config objects that the model's layers hold."""
        configs = (vars(module).get("config") for module in self.module.modules())
        return list({id(config): config for config in configs if config is not None}.values())

    @cached_property
    def dynamic_rope_layers(self) -> list[nn.Module]:
        """The rotary embeddings that rescale with the padded input length."""
        layers = self.module.modules()
        return [layer for layer in layers if _DYNAMIC_ROPE_PATTERN.search(str(vars(layer).get("rope_type")))]

    @cached_property
    def drops_tokens(self) -> bool:
        """Whether the model declares experts that drop tokens above their capacity, as DeepSpeed's do."""
        return any(vars(module).get("drop_tokens") is True for module in self.module.modules())

    @cached_property
    def token_multiple(self) -> int:
        """The required divisor of the token count of a forward pass, for Transformer Engine's FP8."""
        classes = {base for cls in set(map(type, self.module.modules())) for base in cls.__mro__}
        return 8 if any(cls.__module__.startswith("transformer_engine.") for cls in classes) else 1

    @cached_property
    def _forward_kwargs(self) -> dict[str, Any]:
        parameters = inspect.signature(type(self.module).forward).parameters.values()
        accepts_use_cache = any(p.name == "use_cache" or p.kind is p.VAR_KEYWORD for p in parameters)
        return {"use_cache": False} if accepts_use_cache else {}

    @property
    def accepts_attention_mask(self) -> bool:
        """Whether the model is called with transformers' arguments, and no tokens are added to its input."""
        is_input_unchanged = not self.virtual_token_count and self.token_multiple == 1
        return self.is_transformers and self.forward is None and is_input_unchanged

    @property
    def accepts_token_type_ids(self) -> bool:
        """Whether the model is called with transformers' arguments, and has a `token_type_ids` parameter."""
        if not self.is_transformers or self.forward is not None:
            return False
        classes = {type(module) for module in self.module.modules()}
        return any("token_type_ids" in inspect.signature(cls.forward).parameters for cls in classes)

    def get_setting(self, name: str) -> Any:
        """Return attribute `name` of the config, or of the model if it has no config. None if it is missing."""
        return getattr(self.config or self.module, name, None)

    def get_size_setting(self, name: str) -> int | None:
        """Return setting `name` if it is a positive integer, or else None."""
        value = self.get_setting(name)
        return value if isinstance(value, int) and value > 0 else None

    def use_forward_kwargs(self, **kwargs: Any) -> AbstractContextManager[None]:
        """Pass `kwargs` to every forward pass inside this context."""
        return patch_attribute(self, "_forward_kwargs", self._forward_kwargs | kwargs)

    def _call_model(self, model: nn.Module, ids: Tensor) -> Any:
        return model(input_ids=ids, **self._forward_kwargs) if self.is_transformers else model(ids)

    def run_forward(self, function: Callable[..., Any], *tensors: Tensor) -> Any:
        """Return `function(model, *tensors)`, called inside any wrapper that gathers the model's weights."""
        if self._submodule is None:
            return function(self._callable, *tensors)
        if self._submodule.model is self._submodule.owner:
            return function(unwrap_for_forward(self.root), *tensors)
        with patch_attribute(self._submodule.owner, "forward", partial(function, self._callable)):
            return unwrap_for_forward(self.root)(*tensors)

    def compute_logits(self, ids: Tensor) -> Tensor:
        """Run a forward pass and return the logits from its output, without validating their shape."""
        output = self.run_forward(self.forward or self._call_model, ids)
        if isinstance(output, Mapping):
            output = output.get("logits")
        elif hasattr(output, "logits"):
            output = output.logits
        elif isinstance(output, tuple | list):
            output = output[0]
        if not isinstance(output, Tensor) or not output.ndim:
            raise TypeError(
                f"{self.class_name} returned no logits. Pass a model with an LM head, or "
                "forward=lambda model, ids: ... to map ids [B, T] to logits [B, T, V], "
                "or token_loss= if the model returns only a loss."
            )
        return output


def get_position_limit(model: LanguageModel) -> int | None:
    """Return the maximum input length if positions come from a fixed-size table, or else None."""
    configured_limit = model.get_size_setting("max_position_embeddings")
    limits = _get_embedding_limits(model, configured_limit)
    # These settings have a known meaning only in transformers. Elsewhere they are a hint, and reject no input.
    if model.is_transformers:
        names = ("n_positions",) if configured_limit else _LIMIT_SETTINGS
        limits += filter(None, map(model.get_size_setting, names))
    return min(limits) - model.virtual_token_count if limits else None


def _get_embedding_limits(model: LanguageModel, configured_limit: int | None) -> list[int]:
    limits = []
    for name, embedding in model.position_embeddings.items():
        row_count = embedding.num_embeddings - (0 if embedding.padding_idx is None else embedding.padding_idx + 1)
        if model.is_transformers:
            is_limit = abs(row_count - (configured_limit or 0)) <= _MAX_POSITION_OFFSET
        else:  # absolute positions are added to the tokens; a narrower embedding encodes relative distances
            is_limit = embedding.embedding_dim == model.hidden_size
        if row_count and is_limit and not _NON_LIMITING_EMBEDDING_PATTERN.search(name):
            limits.append(min(row_count, configured_limit or row_count))
    return limits


def get_context_length(model: LanguageModel) -> int | None:
    """Return the context length that the model declares, if any."""
    return get_position_limit(model) or next(filter(None, map(model.get_size_setting, _CONTEXT_SETTINGS)), None)


def validate_input_limits(model: LanguageModel, window: int, max_token_id: int) -> None:
    """Raise if `window` or `max_token_id` is out of range, which would cause an opaque device-side assert."""
    limit = get_position_limit(model)
    if limit is not None and window > limit:
        raise ValueError(
            f"window={window} exceeds {model.class_name}'s context limit of {limit} positions. "
            f"Use window={limit} or less."
        )
    if model.vocab_size is not None and max_token_id >= model.vocab_size:
        raise ValueError(
            f"Token id {max_token_id} in the held-out data is out of range for {model.class_name}'s embedding table of "
            f"{model.vocab_size} rows. Use the model's own tokenizer, or resize its embeddings."
        )


def is_rope_rescaled(model: LanguageModel, length: int) -> bool:
    """Whether an input of `length` tokens makes the model's rotary embeddings rescale."""
    if not model.dynamic_rope_layers:
        return False
    rope_config = model.get_setting("rope_parameters") or model.get_setting("rope_scaling") or {}
    limits = (
        rope_config.get("original_max_position_embeddings"),
        model.get_size_setting("original_max_position_embeddings"),
        model.get_size_setting("max_position_embeddings"),
    )
    return length > min(filter(None, limits), default=0)


@contextmanager
def preserve_rope_state(model: LanguageModel) -> Iterator[None]:
    """Restore dynamic rotary embeddings on exit, since they cache the scale of earlier inputs."""
    layers = model.dynamic_rope_layers
    namespaces = [namespace for layer in layers for namespace in internals.get_attribute_dicts(layer)]
    snapshots = [dict(namespace) for namespace in namespaces]
    try:
        yield
    finally:
        for namespace, snapshot in zip(namespaces, snapshots, strict=True):
            namespace.clear()
            namespace.update(snapshot)
