"""Infers a model's parallel layout by changing the input on some ranks, and comparing the outputs of the others."""

from collections.abc import Callable, Collection
from contextlib import nullcontext
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ppl_callbacks.config import TokenLoss
from ppl_callbacks.distributed import DistributedContext
from ppl_callbacks.models.eval_context import preserve_rng_state
from ppl_callbacks.models.internals import CollectiveRecorder
from ppl_callbacks.models.language_model import LanguageModel
from ppl_callbacks.models.parallelism import ParallelLayout, create_parallelism_error, inspect_sharding
from ppl_callbacks.models.probes import EXACT_TOLERANCE, NOISE_MARGIN, compute_distance, get_rounding_tolerance
from ppl_callbacks.models.strategies import pad_to_multiple, probe_unoptimized_strategy

_COMPARED_FEATURES = 256  # per state, since the states are gathered across ranks


class _ForwardPass(NamedTuple):
    states: Tensor  # of the first row
    feature_count: int
    has_collective: bool
    reductions: list[tuple[str, list[torch.Size]]]


def probe_layout(
    model: LanguageModel, row: Tensor, other_row: Tensor, ranks: DistributedContext, token_loss: TokenLoss | None
) -> ParallelLayout:
    """Return this rank's layout, given two different rows of ids `[T]` that are equal on all `ranks`. A collective."""
    is_sharded, is_tensor_parallel = inspect_sharding(model.root)

    def run_forward(*rows: Tensor) -> _ForwardPass:
        ids = pad_to_multiple(torch.stack(rows), model.token_multiple)
        # A stochastic model draws the same random numbers in every pass.
        with preserve_rng_state([] if ids.is_cpu else [model.device]), CollectiveRecorder() as recorder:
            _, states = probe_unoptimized_strategy(model, ids, token_loss)
        reductions = [call for call in recorder.calls if "reduce" in call[0]]
        first_row = states[:1, :, :_COMPARED_FEATURES].float().cpu()
        return _ForwardPass(first_row, states.shape[-1], bool(recorder.calls), reductions)

    groups = [[rank] for rank in range(ranks.size)]
    if ranks.size > 1 or (dist.is_available() and dist.is_initialized() and not is_sharded):
        with ranks.guard_collectives() if is_sharded else nullcontext():
            reference = run_forward(row, row)
        is_sharded = ranks.reduce_any(is_sharded or reference.has_collective)
    if is_sharded and ranks.size > 1:
        with ranks.guard_collectives():
            # Experts and float8 scales make a row's rounding depend on the other rows, of this rank or of another.
            control = run_forward(row, other_row)
            noise = max(ranks.all_gather(float(compute_distance(control.states, reference.states).max())))
            threshold = max(EXACT_TOLERANCE, min(NOISE_MARGIN * noise, get_rounding_tolerance(model)))

            def differs_from_reference(states: Tensor) -> bool:
                return float(compute_distance(states, reference.states).median()) > threshold

            def find_affected_ranks(changed_ranks: Collection[int]) -> list[int]:
                local_row = other_row if ranks.rank in changed_ranks else row
                flags = ranks.all_gather(differs_from_reference(run_forward(local_row, local_row).states))
                return [rank for rank, is_affected in enumerate(flags) if is_affected and rank not in changed_ranks]

            if ranks.reduce_any(control.reductions != reference.reductions):
                groups = [list(range(ranks.size))]  # data-dependent reductions would hang on different inputs
            else:
                groups = _merge_interacting_groups(groups, find_affected_ranks)
    dp_rank, group = next((index, group) for index, group in enumerate(groups) if ranks.rank in group)
    if is_sharded and ranks.size > 1:
        outputs = ranks.all_gather((reference.feature_count, reference.states))
        if len({feature_count for feature_count, _ in outputs}) > 1 or differs_from_reference(outputs[group[0]][1]):
            raise create_parallelism_error(
                f"{model.class_name} returns different logits on ranks that exchange activations, for equal inputs. "
                "Context, sequence or pipeline parallelism"
            )
    return ParallelLayout(
        is_sharded, is_tensor_parallel or len(groups) < ranks.size, dp_rank, len(groups), ranks.rank == group[0]
    )


def _merge_interacting_groups(
    groups: list[list[int]], find_affected_ranks: Callable[[Collection[int]], list[int]]
) -> list[list[int]]:
    """Merge groups of ranks until no group's input affects another group's output."""
    while _has_interaction(groups, find_affected_ranks):
        group_count = len(groups)
        for group in list(groups):
            if group in groups and (affected_ranks := set(find_affected_ranks(group))):
                others = [other for other in groups if other != group and affected_ranks.isdisjoint(other)]
                merged = sorted(rank for other in groups if other not in others for rank in other)
                groups = sorted([*others, merged])
        if len(groups) == group_count:  # only several groups together affect another
            return [sorted(rank for group in groups for rank in group)]
    return groups


def _has_interaction(groups: list[list[int]], find_affected_ranks: Callable[[Collection[int]], list[int]]) -> bool:
    """Test every ordered pair of groups in `2 * log2(len(groups))` passes: any two indices differ in some bit."""
    return any(
        find_affected_ranks({rank for index, group in enumerate(groups) if index >> bit & 1 == value for rank in group})
        for bit in range((len(groups) - 1).bit_length())
        for value in (0, 1)
    )
