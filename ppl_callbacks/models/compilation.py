"""Regional compilation: the model's repeated blocks run through a compiled function that training never calls.

Dynamo caches graphs, guards and the recompile count on a code object. Only evaluation runs `_call_forward`, so
training's caches are unaffected, and one graph serves every block of a class.
"""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import nn

from ppl_callbacks.distributed import DistributedContext
from ppl_callbacks.logging import logger, warn_rank_zero
from ppl_callbacks.models import internals
from ppl_callbacks.models.language_model import LanguageModel
from ppl_callbacks.models.parallelism import is_fsdp1
from ppl_callbacks.models.strategies import is_out_of_memory
from ppl_callbacks.patching import patch_attribute

_CACHE_MISS = "no compiled graph matches"
_RECOMPILE_LIMIT = 64  # shared by all block classes, mask types and size-1 dimensions
# Tokens x blocks x hidden size at which the time saved on an H100 equals the compile time. See docs/speed.md.
_BREAK_EVEN_ACTIVATIONS = 10**12


def _call_forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return type(module).forward(module, *args, **kwargs) if torch.compiler.is_compiling() else _CACHE_MISS


@cache
def _get_compiled_forward() -> Callable[..., Any]:
    # Without fullgraph, a graph break would cache frames on the model's own code objects, which training shares.
    # Without deterministic, Inductor selects reduction orders by timing, so a resumed run could round differently.
    return torch.compile(_call_forward, fullgraph=True, dynamic=True, options={"deterministic": True})


def _find_blocks(module: nn.Module, head: nn.Module | None) -> Iterator[nn.Module]:
    """Yield the outermost repeated layers: entries of a `ModuleList`, and siblings of one class in other containers."""
    class_counts = Counter(map(type, module.children()))
    for child in module.children():
        is_repeated = isinstance(module, nn.ModuleList) or class_counts[type(child)] > 1
        if is_repeated and _can_fuse(child) and all(layer is not head for layer in child.modules()):
            yield child
        else:
            yield from _find_blocks(child, head)


def _can_fuse(module: nn.Module) -> bool:
    """Return False for containers, and for torch's own leaf layers, each of which is one kernel already."""
    is_torch_leaf = type(module).__module__.startswith("torch.nn.") and next(module.children(), None) is None
    return not is_torch_leaf and vars(module).get("forward", type(module).forward) is not nn.Module.forward


def _find_compile_units(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the largest subtrees with no hook below their root, so that FSDP's, ZeRO's and users' hooks run eagerly."""
    _, *descendants = subtree = list(module.modules())
    is_wrapped = any("forward" in vars(layer) or is_fsdp1(layer) for layer in subtree)
    if _can_fuse(module) and not is_wrapped and not any(map(internals.has_forward_hooks, descendants)):
        yield module
    else:
        for child in module.children():
            yield from _find_compile_units(child)


def should_compile(model: LanguageModel, planned_tokens: int) -> bool:
    """Resolve `compile="auto"` from sizes alone. `planned_tokens` is one rank's total over all evaluations."""
    # transformers compiles FlexAttention even in an eager model.
    uses_flex_attention = "flex" in internals.get_attention_implementation(model.config)
    if uses_flex_attention or any(map(internals.is_compiled, model.root.modules())):
        return True
    if model.device.type != "cuda":
        return False
    block_count = len(list(_find_blocks(model.module, model.head)))
    return planned_tokens * block_count * model.hidden_size >= _BREAK_EVEN_ACTIVATIONS


class BlockCompiler:
    """Compiles blocks on demand, and falls back to eager execution after the first failure.

    Attributes:
        enabled: Whether blocks are compiled. None until `compile="auto"` is resolved.
        seconds: Total compile time on this rank.
    """

    def __init__(self, enabled: bool | None) -> None:
        self.enabled, self.seconds = enabled, 0.0
        self._error: str | None = None

    @contextmanager
    def compile_blocks(self, model: LanguageModel) -> Iterator[None]:
        """Replace each block's `forward`, which runs inside the hooks that gather its weights."""
        with ExitStack() as stack:
            for block in _find_blocks(model.module, model.head) if self.enabled else ():
                for unit in list(_find_compile_units(block)):
                    stack.enter_context(patch_attribute(unit, "forward", partial(self._run_unit, unit)))
            yield

    def _run_unit(self, unit: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        output = _CACHE_MISS
        if self._error is None:
            try:
                with torch.compiler.set_stance("eager_on_recompile"):
                    output = _get_compiled_forward()(unit, *args, **kwargs)
                if output is _CACHE_MISS:
                    output = self._compile_and_run(unit, *args, **kwargs)
            except Exception as error:  # an error in the model itself is raised again by the eager call
                if is_out_of_memory(error):
                    raise
                logger.debug("Compiling %s failed.", type(unit).__name__, exc_info=True)
                self._error = " ".join(f"{type(unit).__name__}: {type(error).__name__}: {error}".split())[:300]
        return type(unit).forward(unit, *args, **kwargs) if output is _CACHE_MISS else output

    def _compile_and_run(self, unit: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        start_time = time.perf_counter()
        try:
            with torch.compiler.set_stance("default"), internals.override_recompile_limit(_RECOMPILE_LIMIT):
                return _get_compiled_forward()(unit, *args, **kwargs)
        finally:
            self.seconds += time.perf_counter() - start_time

    def disable_on_failure(self, ranks: DistributedContext) -> bool:
        """Disable compilation on all `ranks` if it failed on any, and return whether it did. A collective."""
        error = next(filter(None, ranks.all_gather(self._error)), None) if self.enabled else None
        if error is not None:
            self.enabled, self._error = False, None
            warn_rank_zero(
                f"Compilation failed, so evaluation runs eagerly. Pass compile=False to skip it. {error}", ranks
            )
        return error is not None
