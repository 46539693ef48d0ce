"""Tree attention, in which several continuations share one prefix in a row, and the probes that verify it."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ppl_callbacks.distributed import DistributedContext
from ppl_callbacks.logging import logger
from ppl_callbacks.models import internals
from ppl_callbacks.models.language_model import LanguageModel, get_position_limit
from ppl_callbacks.models.parallelism import ParallelLayout
from ppl_callbacks.models.probes import EXACT_TOLERANCE, ProbeResult, compute_distance, get_rounding_tolerance
from ppl_callbacks.models.strategies import ScoringStrategy, TokenLossStrategy, is_out_of_memory

# Some layers apply these limits to a token's column regardless of the mask, so no tree may exceed them.
_COLUMN_LIMIT_SETTINGS = ("sliding_window", "window_size", "attention_window_size", "keep_window_size", "index_topk")
_SHORT_ROW_TOKENS = 8
_DUMMY_BRANCH_TOKENS = 4


@dataclass(frozen=True)
class TreeStructure:
    """The structure of a batch with one tree per row. Both fields are `[B, T]`."""

    position_ids: Tensor  # each token's position in its own window
    subtree_ends: Tensor  # the first later column that is not a descendant of this token


def use_tree_attention(model: LanguageModel, structure: TreeStructure) -> AbstractContextManager[None]:
    """Make each token attend only to itself and its ancestors inside this context."""
    ends = structure.subtree_ends
    columns = torch.arange(ends.shape[1], device=ends.device)
    queries = columns[:, None]
    is_visible = (columns <= queries) & (queries < ends[:, None, None, :])  # [B, 1, query, key]
    dtype = model.dtype
    mask = torch.zeros_like(is_visible, dtype=dtype).masked_fill_(~is_visible, torch.finfo(dtype).min)
    return _use_masked_attention(model, attention_mask=mask, position_ids=structure.position_ids)


@contextmanager
def _use_masked_attention(model: LanguageModel, **kwargs: Any) -> Iterator[None]:
    with ExitStack() as stack:
        for config in filter(has_flash_attention, model.layer_configs):
            stack.enter_context(internals.override_attention_implementation(config, "sdpa"))
        stack.enter_context(model.use_forward_kwargs(**kwargs))
        yield


def has_flash_attention(config: object) -> bool:
    """Whether `config` selects flash attention, which accepts no 4D mask, so that trees need SDPA instead."""
    return "flash" in internals.get_attention_implementation(config)


def get_max_tree_length(model: LanguageModel, batch_tokens: int) -> int:
    """Return the maximum tokens in a tree. A model may apply its limits to a token's column and not its position."""
    limits = (batch_tokens, get_position_limit(model), *map(model.get_size_setting, _COLUMN_LIMIT_SETTINGS))
    return min(filter(None, limits))


def get_tree_unsupported_reason(model: LanguageModel, layout: ParallelLayout, probe_result: ProbeResult) -> str | None:
    """Return why the model cannot be probed with tree attention, or None if it can."""
    if probe_result.depends_on_padding or probe_result.warning_message:
        return "the model's predictions depend on the batch shape"
    if isinstance(probe_result.strategy, TokenLossStrategy):
        return "token_loss accepts no attention mask"
    if not model.accepts_attention_mask:
        return "the model is not called with an attention mask"
    attention = internals.get_attention_implementation(model.config)
    uses_attention_interface = getattr(model.module, "is_backend_compatible", bool)()
    if has_flash_attention(model.config):
        # SDPA ignores a soft cap on the attention scores, which a probe cannot detect while the scores are small.
        is_capped = model.get_setting("attn_logit_softcapping")
        if is_capped or not uses_attention_interface or not internals.supports_sdpa(model.module):
            return f"{attention} accepts no 4D attention mask, and SDPA cannot replace it in this model"
    elif attention not in ("sdpa", "eager"):
        return f"{attention} accepts no 4D attention mask"
    # A failed probe would leave a sharded model's collectives incomplete.
    has_only_attention = set(model.get_setting("layer_types") or ()) <= {"full_attention", "sliding_attention"}
    if layout.is_sharded and not (uses_attention_interface and has_only_attention):
        return "the model is sharded and has layers other than standard attention"
    return None


def verify_tree_attention(
    model: LanguageModel,
    layout: ParallelLayout,
    strategy: ScoringStrategy,
    ids: Tensor,
    ranks: DistributedContext,
    *,
    isolation_only: bool,
) -> bool:
    """Return whether trees give the same scores as plain rows on all `ranks`.

    Args:
        ids: The longest window `[T]` that would be part of a tree.
        isolation_only: Check only that branches are isolated. The other results do not depend on the weights.
    """
    checks = [_isolates_branches] if isolation_only else [_isolates_branches, _matches_default_mask, _matches_plain_row]
    for check in checks:
        try:
            passed = check(model, strategy, ids)
        except Exception as error:
            if layout.is_sharded and is_out_of_memory(error):
                raise  # possibly on this rank only, while the others wait inside the forward pass
            logger.debug("%s failed with a tree attention mask.", model.class_name, exc_info=True)
            passed = False
        if ranks.reduce_any(not passed):
            return False
    return True


def _run_with_dummy_branches(
    model: LanguageModel, strategy: ScoringStrategy, row: Tensor, branches: Tensor, position_ids: Tensor
) -> Tensor:
    """Return the states `[B, T, D]` of `row` `[T]` at `position_ids` `[B, T]`, with one of `branches` in its middle."""
    fork, branch_length = len(row) // 2, branches.shape[1]

    def insert_at_fork(outer: Tensor, inner: Tensor) -> Tensor:
        return torch.cat([outer[:, :fork], inner, outer[:, fork:]], 1)

    structure = TreeStructure(
        insert_at_fork(position_ids, position_ids[:, fork, None].expand_as(branches)),
        insert_at_fork(
            torch.full_like(position_ids, len(row) + branch_length), torch.full_like(branches, fork + branch_length)
        ),
    )
    with use_tree_attention(model, structure):
        states = strategy.compute_states(model, insert_at_fork(row.expand_as(position_ids), branches))
    return torch.cat([states[:, :fork], states[:, fork + branch_length :]], 1)


def _create_dummy_branches(ids: Tensor) -> Tensor:
    """Return two rows of valid ids that differ at every position."""
    branch = ids.flip(0).repeat(_DUMMY_BRANCH_TOKENS)[:_DUMMY_BRANCH_TOKENS]
    return torch.stack([branch, (branch - 1).abs()])


def _matches_exactly(states: Tensor, reference: Tensor) -> bool:
    return bool(states.isfinite().all()) and float(compute_distance(states, reference).max()) <= EXACT_TOLERANCE


def _isolates_branches(model: LanguageModel, strategy: ScoringStrategy, ids: Tensor) -> bool:
    """Require bitwise equal states under two dummy branches, which a convolution or a recurrence would read."""
    row, (branch_a, branch_b) = ids[:_SHORT_ROW_TOKENS], _create_dummy_branches(ids)
    position_ids = torch.arange(len(row), device=ids.device)
    position_ids = torch.stack([position_ids, position_ids, position_ids // 2])
    # In one batch, experts and float8 scales treat both rows alike.
    states = _run_with_dummy_branches(model, strategy, row, torch.stack([branch_a, branch_b, branch_a]), position_ids)
    if torch.equal(states[2], states[0]):  # the model ignores position_ids, as with ALiBi
        return False
    if _matches_exactly(states[1:2], states[:1]):
        return True
    # A kernel's rounding may depend on the row index, so also compare the same row across two passes.
    swapped = _run_with_dummy_branches(model, strategy, row, torch.stack([branch_b, branch_a, branch_a]), position_ids)
    return _matches_exactly(swapped[:1], states[:1])


def _matches_default_mask(model: LanguageModel, strategy: ScoringStrategy, ids: Tensor) -> bool:
    """Require bitwise equal states under the tree mask and the model's own, which may be a sliding window."""
    # One token of padding makes the model materialize its mask, so both passes use the same kernel.
    row = torch.cat([ids, ids[-1:]])[None][:, : get_position_limit(model)]
    columns = torch.arange(row.shape[1], device=ids.device)[None]
    with _use_masked_attention(model, attention_mask=(columns < row.shape[1] - 1).long()):
        expected = strategy.compute_states(model, row)
    with use_tree_attention(model, TreeStructure(columns, torch.full_like(row, row.shape[1]))):
        states = strategy.compute_states(model, row)
    return _matches_exactly(states[:, :-1], expected[:, :-1])


def _matches_plain_row(model: LanguageModel, strategy: ScoringStrategy, ids: Tensor) -> bool:
    """Compare a tree with the plain row. Shapes and kernels differ, so this is only a sanity check, up to rounding."""
    row = ids if has_flash_attention(model.config) else ids[:_SHORT_ROW_TOKENS]
    position_ids = torch.arange(len(row), device=ids.device)[None]
    states = _run_with_dummy_branches(model, strategy, row, _create_dummy_branches(ids)[:1], position_ids)
    # The median of the last tokens, since in 16 bits rounding causes outliers.
    distances = compute_distance(states, strategy.compute_states(model, row[None]))[0, -_DUMMY_BRANCH_TOKENS:]
    return float(distances.median()) <= get_rounding_tolerance(model)
