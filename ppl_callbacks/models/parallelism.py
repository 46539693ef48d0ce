"""Unwraps a model's training wrappers (DDP, FSDP, DeepSpeed, `torch.compile`), and inspects how it is sharded."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ppl_callbacks.models import internals

_SKIPPED_WRAPPERS = ("OptimizedModule", "DistributedDataParallel", "DataParallel", "DeepSpeedEngine")


@dataclass(frozen=True)
class Submodule:
    """A language model inside `owner`, which `root` wraps. Only a call to `root` gathers sharded weights."""

    root: nn.Module
    owner: nn.Module
    model: nn.Module


@dataclass(frozen=True)
class ParallelLayout:
    """This rank's role in scoring a model. Only ranks with a different `dp_rank` may receive different windows."""

    is_sharded: bool  # a forward pass contains a collective, so every rank must run the same batch shapes
    is_tensor_parallel: bool
    dp_rank: int  # the index of the partition of the windows that this rank scores
    dp_world_size: int
    is_group_leader: bool  # of the ranks with the same `dp_rank`, only the leader contributes to the sums


def is_instance(value: object, *class_names: str) -> bool:
    """Like `isinstance`, but by class name, so that the check imports nothing."""
    return any(base.__name__ in class_names for base in type(value).__mro__)


def is_fsdp1(module: object) -> bool:
    """Whether `module` is a `FullyShardedDataParallel` wrapper."""
    return is_instance(module, "FullyShardedDataParallel")


def is_fsdp2(module: object) -> bool:
    """Whether `fully_shard` was applied to `module`."""
    return is_instance(module, "FSDPModule")


def requires_root_call(root: nn.Module) -> bool:
    """Whether the weights inside `root` are gathered only during a call to it."""
    module = unwrap_for_forward(root)
    return is_instance(root, "DeepSpeedEngine") or is_fsdp1(module) or is_fsdp2(module)


def iterate_wrappers(module: nn.Module) -> Iterator[nn.Module]:
    """Yield each wrapper, outermost first, and then the model."""
    yield module
    if is_instance(module, "OptimizedModule"):
        yield from iterate_wrappers(internals.get_original_module(module))
    elif is_instance(module, *_SKIPPED_WRAPPERS) or is_fsdp1(module):
        yield from iterate_wrappers(module.get_submodule("module"))


def unwrap_for_forward(module: nn.Module) -> nn.Module:
    """Remove the wrappers that a forward pass does not need. DDP's would block on the other ranks."""
    layers = iterate_wrappers(module)
    # `fully_shard` applied to a compiled model puts its hooks on the wrapper.
    return next(layer for layer in layers if is_fsdp2(layer) or not is_instance(layer, *_SKIPPED_WRAPPERS))


def unwrap_model(module: nn.Module) -> nn.Module:
    """Remove all wrappers. The result is for inspection, and not for calling."""
    return list(iterate_wrappers(module))[-1]


def get_fsdp_param_dtype(root: nn.Module) -> torch.dtype | None:
    """Return the dtype to which FSDP casts weights when it gathers them, if any."""
    module: Any = unwrap_for_forward(root)
    if is_fsdp2(module):
        return internals.get_fsdp2_param_dtype(module)
    return module.mixed_precision.param_dtype if is_fsdp1(module) else None


def inspect_sharding(root: nn.Module) -> tuple[bool, bool]:
    """Return whether the model declares sharded weights, and whether any is sharded on an axis that is not FSDP's."""
    modules, parameters = list(root.modules()), list(root.parameters())
    for module in modules:
        if is_instance(module, "PipelineModule") and (stage_count := getattr(module, "num_stages", 1)) > 1:
            raise create_parallelism_error(f"Pipeline parallelism (num_stages={stage_count})")
    meshes = {p.device_mesh for p in parameters if is_instance(p, "DTensor")}  # type: ignore[attr-defined]
    meshes |= {mesh for mesh in map(internals.get_device_mesh, modules) if mesh is not None}
    fsdp_ranks = {rank for module in filter(is_fsdp2, modules) for rank in internals.get_fsdp2_ranks(module)}
    groups = [mesh.get_group(axis) for mesh in meshes for axis in range(mesh.ndim) if mesh.size(axis) > 1]
    is_zero3 = any(hasattr(parameter, "ds_id") for parameter in parameters)
    # Expert-parallel layers may communicate through custom kernels, which the dispatcher does not see.
    has_remote_experts = any(vars(module).get("ep_size") not in (None, 1) for module in modules)
    is_sharded = bool(meshes or fsdp_ranks) or is_zero3 or has_remote_experts or any(map(is_fsdp1, modules))
    return is_sharded, any(not fsdp_ranks.issuperset(dist.get_process_group_ranks(group)) for group in groups)


def create_parallelism_error(subject: str) -> ValueError:
    """Return the error for a layout in which no rank can score an entire window."""
    return ValueError(
        f"{subject} cannot be scored: a forward pass must return the logits of its entire input on every rank. "
        "Score saved checkpoints with `ppl-callbacks eval` instead."
    )


def gather_logits(logits: Any, head: nn.Module | None) -> Tensor:
    """Return logits over the full vocabulary, gathered from a DTensor or from local tensor-parallel shards."""
    weight: Any = getattr(head, "weight", None)
    if not is_instance(logits, "DTensor") and is_instance(weight, "DTensor") and logits.shape[-1] < len(weight):
        from torch.distributed.tensor import DTensor, Shard

        mesh = weight.device_mesh
        mesh = mesh if mesh.ndim == 1 else mesh[mesh.mesh_dim_names[-1]]
        template = logits.new_empty((*logits.shape[:-1], len(weight)), device="meta")
        logits = DTensor.from_local(logits, mesh, [Shard(2)], shape=template.shape, stride=template.stride())
    gathered: Tensor = logits.full_tensor() if is_instance(logits, "DTensor") else logits
    return gathered
