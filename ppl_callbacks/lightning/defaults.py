"""The defaults that the callback inherits from Lightning: validation data, model, tokenizer and interval."""

import copy
import math
from collections.abc import Callable, Iterator, Mapping, Sized
from functools import partial
from itertools import islice
from operator import attrgetter
from typing import Any

import torch
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, Subset

from ppl_callbacks.data.loaders import (
    get_batch_sampler,
    get_row_sampler,
    get_sampler_indices,
    is_loader,
    validate_causal_collator,
)
from ppl_callbacks.heldout.selection import sanitize_domain_names
from ppl_callbacks.lightning import internals
from ppl_callbacks.lightning.internals import Trainer, move_data_to_device
from ppl_callbacks.models.eval_context import preserve_rng_state, use_eval_mode
from ppl_callbacks.models.language_model import get_output_head
from ppl_callbacks.models.parallelism import Submodule, unwrap_model
from ppl_callbacks.monitoring.callback import TrainerDefaults
from ppl_callbacks.monitoring.schedule import EvalInterval
from ppl_callbacks.patching import patch_attribute

_BATCH_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")


def _create_validation_loader(loader: Any, loader_index: int, trainer: Trainer) -> Any:
    """Return a loader of the batches that `validation_step` would get from `loader`, which is not modified."""
    if not is_loader(loader):  # Lightning takes any iterable of batches
        loader = DataLoader(_SizedStream(loader) if isinstance(loader, Sized) else _Stream(loader), batch_size=None)
    validate_causal_collator(loader)  # before its collator is wrapped
    loader = _apply_batch_limit(_apply_sampler(loader), trainer)
    if _has_batch_hooks(trainer):
        loader = copy.copy(loader)
        loader.collate_fn = partial(_collate_with_hooks, loader.collate_fn, loader_index, trainer)
    return loader


class _Stream(IterableDataset[Any]):
    """The first `count` items of an iterable, or all of them."""

    def __init__(self, items: Any, count: int | None = None) -> None:
        self.items, self._count = items, count

    def __iter__(self) -> Iterator[Any]:
        return islice(self.items, self._count)


class _SizedStream(_Stream):
    def __len__(self) -> int:
        return len(self.items)


def _get_batch_size(loader: Any) -> int:
    return getattr(get_batch_sampler(loader), "batch_size", 1)


def _replace_dataset(loader: Any, dataset: Any) -> DataLoader[Any]:
    """Return a loader that batches and collates `dataset` as `loader` does."""
    batch_size = None if get_batch_sampler(loader) is None else _get_batch_size(loader)
    if batch_size and isinstance(loader.sampler, BatchSampler):
        sampler = BatchSampler(range(len(dataset)), batch_size, drop_last=False)
        return DataLoader(dataset, None, sampler=sampler, collate_fn=loader.collate_fn)
    return DataLoader(dataset, batch_size, collate_fn=loader.collate_fn)


def _apply_sampler(loader: Any) -> Any:
    """Restrict `loader` to the indices that its sampler lists, if any, in the order in which a limit takes them."""
    indices = get_sampler_indices(internals.unwrap_sampler(get_row_sampler(loader)))
    return loader if indices is None else _replace_dataset(loader, Subset(loader.dataset, indices))


def _apply_batch_limit(loader: Any, trainer: Trainer) -> Any:
    """Restrict `loader` to `limit_val_batches`. A limit of 0 disables only Lightning's own validation loop."""
    limit, dataset = trainer.limit_val_batches, loader.dataset
    if not limit or (isinstance(limit, float) and limit == 1):
        return loader
    global_batch_size = _get_batch_size(loader) * trainer.world_size  # the limit counts each rank's batches
    if isinstance(limit, int):
        row_count = limit * global_batch_size
    elif isinstance(dataset, Sized):
        row_count = int(limit * math.ceil(len(dataset) / global_batch_size)) * global_batch_size
    else:
        raise ValueError(f"limit_val_batches={limit} is a fraction, but the loader has no length. Pass an integer.")
    if isinstance(dataset, IterableDataset) or not isinstance(dataset, Sized):
        return _replace_dataset(loader, _Stream(dataset, row_count))
    return _replace_dataset(loader, Subset(loader.dataset, range(min(len(dataset), row_count))))


def _get_module_attributes(trainer: Trainer, name: str) -> Iterator[Any]:
    """Yield the attribute `name` of the LightningModule and of the data module, where it is not None."""
    modules = (trainer.lightning_module, getattr(trainer, "datamodule", None))
    return (value for module in modules if (value := getattr(module, name, None)) is not None)


def _has_batch_hooks(trainer: Trainer) -> bool:
    hooks = [hook for name in _BATCH_HOOKS for hook in _get_module_attributes(trainer, name)]
    # Both of Lightning's namespaces define them in a class of this name.
    return not all(getattr(hook, "__qualname__", "").startswith("DataHooks.") for hook in hooks)


def _collate_with_hooks(collate: Callable[[Any], Any], loader_index: int, trainer: Trainer, rows: Any) -> Any:
    batch, device = collate(rows), trainer.strategy.root_device
    with (
        patch_attribute(trainer.state, "stage", trainer.state.stage),
        use_eval_mode(trainer.lightning_module),
        preserve_rng_state([] if device.type == "cpu" else [device]),
        torch.no_grad(),
    ):
        trainer.validating = True  # hooks read it, to augment only the training batches
        batch = internals.run_batch_hooks(trainer, batch, loader_index)
    return move_data_to_device(batch, torch.device("cpu"))


def _find_language_models(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    for name, child in module.named_children():
        if get_output_head(unwrap_model(child)) is not None:
            yield prefix + name, child
        else:
            yield from _find_language_models(child, f"{prefix}{name}.")


def _overrides_forward(owner: nn.Module) -> bool:
    defining_class = next(base for base in type(owner).__mro__ if "forward" in vars(base))
    return defining_class.__name__ != "LightningModule"


def _contains_embedding(module: nn.Module) -> bool:
    return not isinstance(module, nn.Embedding) and any(isinstance(layer, nn.Embedding) for layer in module.modules())


def _infer_model(owner: nn.Module) -> nn.Module:
    candidates = dict(_find_language_models(owner))
    if not candidates:
        if _overrides_forward(owner):
            return owner
        candidates = {name: child for name, child in owner.named_children() if _contains_embedding(child)}
    if len(candidates) != 1:
        raise ValueError(
            f"{type(owner).__name__} contains {len(candidates)} language models {list(candidates)}. "
            "Select one with model='attribute.path'."
        )
    return next(iter(candidates.values()))


def _resolve_model(owner: nn.Module, path: str | None) -> nn.Module:
    if path is None:
        return _infer_model(owner)
    try:
        model = attrgetter(path)(owner) if path else owner
    except AttributeError:
        model = None
    if not isinstance(model, nn.Module):
        children = [name for name, _ in owner.named_children()]
        raise ValueError(f"model={path!r} is not a module in {type(owner).__name__}, whose children are {children}.")
    return model


def find_model(trainer: Trainer, owner: nn.Module, path: str | None) -> Submodule:
    """Return the model at the attribute `path`, or else the only one, with the strategy's wrapper of `owner`."""
    return Submodule(trainer.strategy.model or owner, owner, _resolve_model(owner, path))


def get_trainer_defaults(trainer: Trainer) -> TrainerDefaults:
    """Return the inherited options. Lightning has no tokenizer API, but modules often have a `tokenizer` attribute."""
    tokenizer = next(_get_module_attributes(trainer, "tokenizer"), None)
    return TrainerDefaults(lambda: _get_validation_data(trainer), tokenizer, max_length=None)


def _get_validation_data(trainer: Trainer) -> Any:
    loaders = internals.get_validation_loaders(trainer)
    if isinstance(loaders, list | tuple):
        loaders = loaders[0] if len(loaders) == 1 else {f"val{index}": loader for index, loader in enumerate(loaders)}
    if not isinstance(loaders, Mapping):
        return None if loaders is None else _create_validation_loader(loaders, 0, trainer)
    names = sanitize_domain_names([str(name) for name in loaders])
    domains = {
        names[str(name)]: _create_validation_loader(loaders[name], index, trainer) for index, name in enumerate(loaders)
    }
    return domains or None


def get_total_steps(trainer: Trainer) -> int | None:
    """Return the run's number of optimizer steps, or None if it is unknown."""
    steps = trainer.estimated_stepping_batches
    return int(steps) if 0 < steps < math.inf else None


def get_validation_interval(trainer: Trainer) -> EvalInterval | None:
    """Return the validation interval; None if it is time-based, or validation is off without `val_check_interval`."""
    interval = trainer.val_check_interval
    if isinstance(interval, float) and interval == 1:
        return EvalInterval(epoch_count=trainer.check_val_every_n_epoch or 1) if trainer.enable_validation else None
    batch_count = getattr(trainer, "val_check_batch", None)
    if not isinstance(interval, int | float) or not isinstance(batch_count, int):
        return None
    return EvalInterval(step_count=math.ceil(batch_count / trainer.accumulate_grad_batches))
