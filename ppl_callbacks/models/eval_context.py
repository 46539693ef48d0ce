"""Context managers that evaluate a model during training without side effects.

They set eval mode, training's autocast and eager execution, and restore module, optimizer and RNG state afterwards.
"""

import inspect
import math
import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ppl_callbacks.models import internals
from ppl_callbacks.models.language_model import LanguageModel, preserve_rope_state
from ppl_callbacks.models.parallelism import is_fsdp1, is_fsdp2, is_instance, iterate_wrappers
from ppl_callbacks.patching import patch_attribute

# Unfused FlexAttention allocates about 28 bytes per attention score.
_MAX_CPU_ATTENTION_SCORES = 1 << 19
_MAX_ACCELERATOR_ATTENTION_SCORES = 1 << 24
_PADDING_WARNING_METHOD = "warn_if_padding_and_no_attention_mask"
_MISSING = object()


@contextmanager
def use_eval_context(model: LanguageModel) -> Iterator[None]:
    """Put `model` in eval mode and in training's precision, and restore its state on exit."""
    accelerators = [] if model.device.type == "cpu" else [model.device]
    with ExitStack() as stack:
        stack.enter_context(preserve_rng_state(accelerators))
        # Not inference_mode: a tensor that the model caches would break the next backward pass.
        stack.enter_context(torch.no_grad())
        # Inside the caller's autocast, casts cached earlier are stale, and those cached here have no gradient.
        torch.clear_autocast_cache()
        stack.callback(torch.clear_autocast_cache)
        stack.enter_context(_use_training_autocast(model.root, model.device))
        stack.enter_context(_force_eager())
        # Weights that FSDP leaves gathered hide any update to their shards, before the evaluation or after it.
        _reshard_weights(model.root)
        stack.enter_context(use_eval_mode(model.root))
        stack.callback(_reshard_weights, model.root)
        stack.enter_context(preserve_rope_state(model))
        # Padding follows the scored tokens, so the attention mask that transformers warns about would change nothing.
        for module in model.module.modules():
            if hasattr(type(module), _PADDING_WARNING_METHOD):
                stack.enter_context(patch_attribute(module, _PADDING_WARNING_METHOD, lambda *_, **__: None))
        yield


def _reshard_weights(root: nn.Module) -> None:
    for module in root.modules():
        if is_fsdp2(module):
            module.reshard()  # type: ignore[operator]
        elif is_fsdp1(module):
            internals.reshard_fsdp1(module)


def release_cached_memory(device_type: str) -> None:
    """Release the allocator's unused blocks. A long-lived tensor allocated in one would pin the whole block."""
    if empty_cache := getattr(getattr(torch, device_type, None), "empty_cache", None):
        empty_cache()


@contextmanager
def preserve_rng_state(accelerators: list[torch.device]) -> Iterator[None]:
    """Restore the RNG state of Python, numpy, the CPU and `accelerators` on exit."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(accelerators, device_type=accelerators[0].type if accelerators else "cpu"):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextmanager
def use_optimizer_eval_weights(optimizers: Iterable[Any]) -> Iterator[None]:
    """Switch schedule-free optimizers to their evaluation weights, which are the ones to score and save."""
    with ExitStack() as stack:
        for optimizer in optimizers:
            groups = optimizer.param_groups
            if getattr(optimizer, "train_mode", False) or any(group.get("train_mode") for group in groups):
                # Their eval() and train() are not exact inverses, so the weights are restored from a copy.
                for group in groups:
                    for weight in group["params"]:
                        _restore_tensor_on_exit(stack, weight.detach())
                optimizer.eval()
                stack.callback(optimizer.train)
        yield


@contextmanager
def use_eval_mode(root: nn.Module) -> Iterator[None]:
    """Call `root.eval()`, and undo it bit for bit on exit.

    An overridden `train()` may do more than set flags, and need not be the exact inverse of `eval()`: merging and
    unmerging an adapter rounds the weights. So the mutations of both calls are recorded and reverted.
    """
    modules = list(root.modules())
    with ExitStack() as undo_stack:
        undo_stack.callback(_set_training_flags, {module: module.training for module in modules})
        if all(type(module).train is nn.Module.train and type(module).eval is nn.Module.eval for module in modules):
            root.eval()
            yield
            return
        was_training = root.training
        with _record_mutations(modules, undo_stack):
            root.eval()
        try:
            yield
        finally:
            with _record_mutations(modules, undo_stack):
                root.train(was_training)  # for state outside the modules, which cannot be recorded


def _set_training_flags(flags: dict[nn.Module, bool]) -> None:
    for module, training in flags.items():
        if module.training != training:
            module.training = training


@contextmanager
def _record_mutations(modules: list[nn.Module], undo_stack: ExitStack) -> Iterator[None]:
    """Push a callback onto `undo_stack` for each attribute that the block sets and each tensor that it writes."""
    namespaces = [namespace for module in modules for namespace in internals.get_attribute_dicts(module)]
    snapshots = [dict(namespace) for namespace in namespaces]
    weights = [weight for module in modules for weight in module.parameters(recurse=False)]
    original_data = [(weight, weight.data) for weight in weights if type(weight) is nn.Parameter]
    try:
        # A tensor is copied just before a write, so a model that writes nothing costs nothing.
        with internals.PreWriteHookMode(partial(_restore_tensor_on_exit, undo_stack)):
            yield
    finally:
        for namespace, snapshot in zip(namespaces, snapshots, strict=True):
            for name in namespace.keys() | snapshot.keys():
                if namespace.get(name, _MISSING) is not snapshot.get(name, _MISSING):
                    undo_stack.callback(_restore_attribute, namespace, name, snapshot.get(name, _MISSING))
        for weight, data in original_data:
            if weight.data_ptr() != data.data_ptr():
                undo_stack.callback(setattr, weight, "data", data)


def _restore_attribute(namespace: dict[str, Any], name: str, value: Any) -> None:
    if value is _MISSING:
        namespace.pop(name, None)
    else:
        namespace[name] = value


def _restore_tensor_on_exit(stack: ExitStack, tensor: Tensor) -> None:
    stack.callback(torch.no_grad()(tensor.copy_), tensor.detach().to("cpu", copy=True))


@contextmanager
def _use_training_autocast(root: nn.Module, device: torch.device) -> Iterator[None]:
    """Enter the autocast that each wrapper enables inside its call, outermost first, since scoring bypasses them."""
    with ExitStack() as stack:
        for module in iterate_wrappers(root):
            if is_instance(module, "DeepSpeedEngine"):
                autocast = _get_deepspeed_autocast(module, device)
            else:  # accelerate decorates the instance's forward, though not under FSDP2 or DataParallel
                autocast = _find_autocast_decorator(vars(module).get("forward"))
            if autocast is not None:
                stack.enter_context(autocast)
        yield


def _get_deepspeed_autocast(engine: Any, device: torch.device) -> torch.autocast | None:
    if engine.torch_autocast_enabled():
        return torch.autocast(device.type, engine.torch_autocast_dtype())
    return torch.autocast("cuda", enabled=False) if torch.is_autocast_enabled("cuda") else None


def _find_autocast_decorator(function: Any) -> torch.autocast | None:
    """Return a copy of the autocast that decorates `function`, since the original is not reentrant."""
    while function is not None:
        if inspect.isfunction(function):
            for value in inspect.getclosurevars(function).nonlocals.values():
                if isinstance(value, torch.autocast):
                    return internals.copy_autocast(value)
        function = getattr(function, "__wrapped__", None)
    return None


@contextmanager
def _force_eager() -> Iterator[None]:
    """Run compiled code eagerly, since evaluation's shapes and modes would exhaust training's recompile limit."""
    if not internals.is_compiler_imported():
        yield
        return
    with (
        torch.compiler.set_stance("force_eager"),
        internals.wrap_flex_operator(lambda operator: partial(_run_chunked_flex_attention, operator)),
    ):
        yield


def _run_chunked_flex_attention(
    operator: internals.FlexOperator,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Tensor],
    block_mask: tuple[Any, ...],
    *options: Any,
) -> tuple[Tensor, ...]:
    """Call `operator` on chunks of `query`, since the unfused implementation materializes all attention scores."""
    if torch.compiler.is_compiling():  # inside a compiled block, where it is fused
        return operator(query, key, value, score_mod, block_mask, *options)
    batch_size, head_count, query_length, _ = query.shape
    max_scores = _MAX_CPU_ATTENTION_SCORES if query.device.type == "cpu" else _MAX_ACCELERATOR_ATTENTION_SCORES
    chunk_length = max(1, max_scores // (batch_size * head_count * key.shape[2]))
    mask_mod = _create_full_mask_mod(block_mask, batch_size, head_count, key.shape[2])
    outputs: list[Tensor] = []
    for start in range(0, query_length, chunk_length):
        rows = slice(start, start + chunk_length)
        chunk_mask = (*block_mask[:-1], _offset_query_index(mask_mod, start))
        chunks = operator(query[:, :, rows], key, value, _offset_query_index(score_mod, start), chunk_mask, *options)
        outputs = outputs or [
            chunk.new_empty(batch_size, head_count, query_length, *chunk.shape[3:]) for chunk in chunks
        ]
        for output, chunk in zip(outputs, chunks, strict=True):
            output[:, :, rows] = chunk
    return tuple(outputs)


def _offset_query_index(mod: Callable[..., Tensor], offset: int) -> Callable[..., Tensor]:
    """The last two arguments of both `score_mod` and `mask_mod` are the query index and the key index."""
    return lambda *arguments: mod(*arguments[:-2], arguments[-2] + offset, arguments[-1])


def _create_full_mask_mod(
    block_mask: tuple[Any, ...], batch_size: int, head_count: int, key_length: int
) -> Callable[..., Tensor]:
    """Return a `mask_mod` that also applies the block lists, which the fused kernel reads and the unfused ignores."""
    counts, indices, full_counts, full_indices = block_mask[2:6]
    query_block_size, key_block_size, mask_mod = block_mask[-3:]
    key_block_count = math.ceil(key_length / key_block_size)
    is_partial = _densify_blocks(counts, indices, key_block_count).expand(batch_size, head_count, -1, -1)
    if full_counts is None:
        is_full = torch.zeros_like(is_partial)
    else:
        is_full = _densify_blocks(full_counts, full_indices, key_block_count).expand_as(is_partial)

    def is_unmasked(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        block = row, head, query // query_block_size, key // key_block_size
        result: Tensor = is_full[block] | (is_partial[block] & mask_mod(row, head, query, key))
        return result

    return is_unmasked


def _densify_blocks(counts: Tensor, indices: Tensor, column_count: int) -> Tensor:
    """Return whether each block is among the first `counts` entries of its row of `indices`."""
    is_used = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
    dense = is_used.new_zeros(*is_used.shape[:-1], column_count + 1)  # the last column receives the unused entries
    columns = indices.long().clamp(max=column_count).where(is_used, column_count)
    return dense.scatter_(-1, columns, True)[..., :column_count]
