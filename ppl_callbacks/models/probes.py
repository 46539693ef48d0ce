"""Small forward passes that check whether a model is causal, and which optimizations are valid for it.

Each probe changes an input that must not matter, and checks that the model's states do not change.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ppl_callbacks.config import TokenLoss
from ppl_callbacks.distributed import DistributedContext
from ppl_callbacks.heldout.dataset import HeldOutDataset
from ppl_callbacks.models.language_model import LanguageModel, is_rope_rescaled
from ppl_callbacks.models.parallelism import ParallelLayout
from ppl_callbacks.models.strategies import ScoringStrategy, pad_to_multiple, select_strategy

# Below one ULP of a 16-bit state, so there it requires bitwise equality. In float32 it allows only for the order of
# summation, which varies with a row's index in a matmul.
EXACT_TOLERANCE = 1e-4
NOISE_MARGIN = 4  # a distance this many times that of a control is not noise
_PROBE_LENGTH = 6


class ProbeResult(NamedTuple):
    """The properties of a model that `probe_model` measured."""

    strategy: ScoringStrategy
    depends_on_padding: bool  # if so, only windows of equal length may share a batch
    error_message: str | None  # why the model's score would be invalid
    warning_message: str | None  # what else the score depends on


def compute_distance(states: Tensor, reference: Tensor) -> Tensor:
    """Return the RMS difference `[B, T]` of two `[B, T, D]` tensors, in standard deviations of `reference`."""
    # The monitor reports a diverged model, so a position with a NaN counts as unchanged.
    states, reference = (tensor.float().nan_to_num(math.nan, 0, 0) for tensor in (states, reference))
    distance: Tensor = (states - reference).square().mean(-1).sqrt() / reference.std(-1, correction=0)
    return distance.nan_to_num(0, 0, 0)


def get_rounding_tolerance(model: LanguageModel) -> float:
    """Return the distance that rounding explains between forward passes of different shapes."""
    device_type = model.device.type
    # FSDP may compute in fewer bits than it stores, which only `model.dtype` shows.
    dtypes = {model.dtype, *(weight.dtype for weight in model.module.parameters())}
    if any(dtype.itemsize <= 2 for dtype in dtypes) or torch.is_autocast_enabled(device_type):
        return 5e-2
    return EXACT_TOLERANCE if device_type == "cpu" else 1e-2  # accelerators may multiply in TF32


def create_probe_ids(heldout: HeldOutDataset) -> Tensor:
    """Return six rows: a reference, its copy, three that fork from it, and one that differs at every position."""
    length = min(_PROBE_LENGTH, heldout.settings.window)
    first_target = int(heldout.windows.first_target[0])
    valid_ids = np.unique(heldout.ids[first_target - 1 : first_target + 4096]).astype(np.int64)
    rows = np.tile(np.random.RandomState(0).randint(len(valid_ids), size=length), (6, 1))
    for row, fork in zip(rows[2:], (*_get_fork_positions(length), 0), strict=True):
        row[fork:] += max(1, len(valid_ids) // 2)
    return torch.from_numpy(valid_ids[rows % len(valid_ids)])


def _get_fork_positions(length: int) -> list[int]:
    return [length * quarter // 4 for quarter in (1, 2, 3)]


def probe_model(
    model: LanguageModel,
    heldout: HeldOutDataset,
    layout: ParallelLayout,
    ranks: DistributedContext,
    token_loss: TokenLoss | None,
) -> ProbeResult:
    """Select the scoring strategy for a model that is in eval mode, and check that the model can be scored."""
    # Each result determines how many forward passes follow, and all ranks of a sharded model must run the same number.
    peers = ranks if layout.is_sharded else DistributedContext()
    ids = create_probe_ids(heldout)[:-1].to(model.device)
    padded_ids = pad_to_multiple(ids, model.token_multiple)
    strategy, states = select_strategy(model, padded_ids, layout, peers, token_loss)
    states = states[: len(ids)]

    def compute_states(rows: Tensor) -> Tensor:
        return strategy.compute_states(model, pad_to_multiple(rows, model.token_multiple))[: len(rows)]

    def reduce_max(*values: float) -> list[float]:
        return [max(column) for column in zip(*peers.all_gather(values), strict=True)]

    lengths = heldout.windows.lengths
    tolerance, noise, leak, drops_tokens, rescales_rope = reduce_max(
        get_rounding_tolerance(model),
        *_measure_noise_and_leak(states),
        model.drops_tokens,
        is_rope_rescaled(model, int(lengths.max())),
    )
    depends_on_batch = bool(drops_tokens)
    if max(noise, leak) > EXACT_TOLERANCE:
        # Rows of one batch can round differently, or compete for experts. Single rows have one shape and no neighbors.
        unbatched_states = torch.cat([compute_states(row[None]) for row in ids])
        noise, unbatched_leak, batching_distance = reduce_max(
            *_measure_noise_and_leak(unbatched_states), float(compute_distance(unbatched_states, states).max())
        )
        tolerance = max(tolerance, NOISE_MARGIN * noise)
        depends_on_batch |= batching_distance > tolerance
        leak = 0 if depends_on_batch else min(leak, unbatched_leak)
    noise_threshold = max(EXACT_TOLERANCE, NOISE_MARGIN * noise)
    depends_on_later_tokens = leak > noise_threshold

    def measure_truncation(length: int) -> float:
        """Return how much the first row changes when it is truncated to `length` and batched with only its copy."""
        distances = compute_distance(compute_states(ids[:2, :length])[:1], states[:1, :length])
        return reduce_max(float(distances.median()))[0]

    depends_on_padding = bool(rescales_rope) or depends_on_later_tokens
    if lengths.min() < lengths.max() and not depends_on_padding:
        depends_on_padding = _depends_on_length(measure_truncation, ids.shape[1], tolerance)

    if heldout.token_type is not None and token_loss is None and model.accepts_token_type_ids:
        with model.use_forward_kwargs(token_type_ids=torch.full_like(padded_ids, heldout.token_type)):
            (token_type_distance,) = reduce_max(float(compute_distance(compute_states(ids), states).median()))
        if token_type_distance > noise_threshold:
            raise ValueError(
                f"The data has token_type_ids, which change {model.class_name}'s predictions, but scoring passes only "
                "input ids. If training ignores them too, pass forward=lambda model, ids: model(ids). If training uses "
                "them and they are all 0, pass forward=lambda model, ids: model(ids, token_type_ids=0 * ids)."
            )

    error_message = warning_message = None
    if leak > tolerance:
        error_message = (
            f"{model.class_name} is not causal: its predictions depend on later tokens, so its perplexity is invalid. "
            "BERT-style models need is_decoder=True in their config."
        )
    elif depends_on_later_tokens:
        warning_message = (
            f"{model.class_name}'s predictions change by {leak:.2g} standard deviations with later tokens. The cause "
            "is a causality leak, or rounding as in an FFT convolution: evaluate in float32 to distinguish them. "
            "Padding is disabled."
        )
    elif depends_on_batch:
        warning_message = (
            f"{model.class_name}'s predictions depend on the other tokens in a batch, as when experts drop tokens "
            "above their capacity. Its score therefore depends on batch_tokens and on the number of ranks."
        )
    return ProbeResult(strategy, depends_on_padding, error_message, warning_message)


def _depends_on_length(measure_truncation: Callable[[int], float], length: int, tolerance: float) -> bool:
    """A change of length changes shapes, so this is the one property that bitwise equality cannot verify."""
    distance = measure_truncation(length // 2)
    # Float8 has one scale per batch, so any change to the batch causes this distance. Equal lengths would not help.
    return distance > tolerance and distance > NOISE_MARGIN * measure_truncation(length)


def _measure_noise_and_leak(states: Tensor) -> tuple[float, float]:
    """Return the distance from the first row to its copy, and to the forked rows before their forks."""
    copy_distances, *fork_distances = compute_distance(states[1:], states[:1]).cpu()
    positions = _get_fork_positions(states.shape[1])
    leaks = [float(row[:fork].max()) for row, fork in zip(fork_distances, positions, strict=True) if fork]
    # The median of the rows, since rounding alone can route one token to another expert.
    return float(copy_distances.max()), float(np.median(leaks or [0]))
