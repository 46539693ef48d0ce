"""All uses of private torch and transformers APIs, each with the reason that no public API is sufficient.

Every evaluation makes the same calls, so a removed API fails the first evaluation, before training starts.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ppl_callbacks.patching import patch_attribute, require_attributes

_FLEX_ATTENTION_MODULE = "torch.nn.attention.flex_attention"

type FlexOperator = Callable[..., tuple[Tensor, ...]]


def get_original_module(wrapper: nn.Module) -> nn.Module:
    """Return the module that `torch.compile` wrapped, for which it has no public accessor."""
    return wrapper.get_submodule("_orig_mod")


def is_compiler_imported() -> bool:
    """Whether any code can have been compiled. Querying torch would import the compiler, which takes seconds."""
    return "torch._dynamo" in sys.modules or _FLEX_ATTENTION_MODULE in sys.modules


def is_compiled(module: nn.Module) -> bool:
    """Whether `torch.compile` was applied to `module` or its `forward`. No public attribute records that."""
    forward = vars(module).get("forward", type(module).forward)
    return module._compiled_call_impl is not None or hasattr(forward, "_torchdynamo_orig_callable")


def has_forward_hooks(module: nn.Module) -> bool:
    """Whether `module` has forward hooks or pre-hooks. torch has no public accessor for hooks."""
    return bool(module._forward_hooks or module._forward_pre_hooks)


def override_recompile_limit(limit: int) -> AbstractContextManager[Any]:
    """Set Dynamo's recompile limit. `torch.compile` has no `recompile_limit` argument in torch 2.11."""
    override: AbstractContextManager[Any] = torch._dynamo.config.patch(recompile_limit=limit)
    return override


@contextmanager
def wrap_flex_operator(decorator: Callable[[FlexOperator], FlexOperator]) -> Iterator[None]:
    """Patch the operator that every `flex_attention` call dispatches to, since no public hook intercepts them."""
    flex = import_module(_FLEX_ATTENTION_MODULE)
    require_attributes(flex, "flex_attention_hop")
    with (
        patch_attribute(flex, "flex_attention_hop", decorator(flex.flex_attention_hop)),
        patch_attribute(flex, "_WARNINGS_SHOWN", {"flex_attention_performance"}),  # silences advice to compile
    ):
        yield


def copy_autocast(autocast: torch.autocast) -> torch.autocast:
    """Return a copy of `autocast`, whose settings have no public accessor until it is entered."""
    return torch.autocast(autocast.device, autocast.fast_dtype, enabled=autocast._enabled)


def get_attribute_dicts(module: nn.Module) -> list[dict[str, Any]]:
    """Return the dicts behind `module`'s attributes. `setattr` runs hooks, and cannot restore buffer registration."""
    return [vars(module), module._parameters, module._buffers]


def get_transpose_base(view: Tensor) -> Tensor | None:
    """Return the matrix that `view` is the transpose of, if any. A view's base has no public accessor."""
    base = view._base
    return base if base is not None and view.ndim == 2 and view.stride() == base.stride()[::-1] else None


class PreWriteHookMode(TorchDispatchMode):
    """Calls `hook` with each tensor that is about to be written. Only an operator's private schema identifies them."""

    def __init__(self, hook: Callable[[Tensor], None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._hook = hook

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None) -> Any:
        arguments, kwargs = func._schema.arguments, kwargs or {}
        for index, argument in enumerate(arguments):
            value = args[index] if index < len(args) else kwargs.get(argument.name)
            if argument.alias_info is not None and argument.alias_info.is_write and isinstance(value, Tensor):
                self._hook(value)
        return func(*args, **kwargs)


class CollectiveRecorder(TorchDispatchMode):
    """Records collectives, whichever library issues them. Only the dispatcher sees them all.

    Attributes:
        calls: The operator name and tensor shapes of each collective so far.
    """

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.calls: list[tuple[str, list[torch.Size]]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None) -> Any:
        if "c10d" in func.namespace:
            self.calls.append((func.name(), [leaf.shape for leaf in tree_leaves(args) if isinstance(leaf, Tensor)]))
        return func(*args, **kwargs or {})


def reshard_fsdp1(wrapper: Any) -> None:
    """Free the weights that `wrapper` has left gathered. Only FSDP2 has a public method for that."""
    require_attributes(wrapper, "_is_root", "_handle")
    handle = wrapper._handle
    has_run = wrapper._is_root is not None
    if has_run and handle is not None and handle.uses_sharded_strategy and not handle.needs_unshard():
        handle.reshard(free_unsharded_flat_param=True)


def _get_fsdp2_state(module: Any) -> Any:
    require_attributes(module, "_get_fsdp_state")
    return module._get_fsdp_state()


def get_fsdp2_ranks(module: nn.Module) -> set[int]:
    """Return the ranks that `module` is sharded or replicated over. A parameter's mesh does not mark FSDP's axes."""
    state = _get_fsdp2_state(module)
    # torch 2.11, which `make gpu` supports, has a single group.
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    return {rank for group in groups if group for rank in group.mesh_info.mesh.mesh.flatten().tolist()}


def get_fsdp2_param_dtype(module: nn.Module) -> torch.dtype | None:
    """Return `param_dtype` of the mixed-precision policy, which `fully_shard` accepts but does not expose."""
    state = _get_fsdp2_state(module)
    require_attributes(state, "_mp_policy")
    dtype: torch.dtype | None = state._mp_policy.param_dtype
    return dtype


def get_device_mesh(module: nn.Module) -> Any:
    """Return the mesh that transformers distributed `module` over, or None. Pipeline stages have no DTensors."""
    return vars(module).get("_device_mesh")


def get_attention_implementation(config: object) -> str:
    """Return a name such as "sdpa". transformers has a public setter, but no getter."""
    return str(getattr(config, "_attn_implementation", None))


def override_attention_implementation(config: object, name: str) -> AbstractContextManager[None]:
    """Switch to `name` temporarily. `set_attn_implementation` reloads the kernel, so switching back could fail."""
    require_attributes(config, "_attn_implementation_internal")
    return patch_attribute(config, "_attn_implementation_internal", name)


def supports_sdpa(model: nn.Module) -> bool:
    """Whether `model` declares SDPA support. The only public check is to switch to it."""
    return bool(getattr(model, "_supports_sdpa", False))
