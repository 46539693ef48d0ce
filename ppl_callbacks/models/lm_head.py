"""Intercepts a model's LM head, to replace it, to infer the transform after it, or to keep its logits in float32.

A head is either a module, or a matmul with a layer's weight that is written in the model's code.
"""

import math
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from ppl_callbacks.loss.online_softmax import LogitTransform, cast_head_input, compute_fp32_logits
from ppl_callbacks.models import internals
from ppl_callbacks.models.language_model import LanguageModel
from ppl_callbacks.models.parallelism import is_instance
from ppl_callbacks.patching import patch_attribute

_MATMUL_FUNCTIONS = (torch.matmul, Tensor.matmul, Tensor.__matmul__)
_CAST_FUNCTIONS = (Tensor.to, Tensor.type, Tensor.type_as, Tensor.bfloat16, Tensor.half)
_CALIBRATION_POINTS = (1 / 16, 50.0, 100.0)

# Maps a head's input to its logits: a `LinearProjection`, or the head's own forward if it is more than a matmul.
type Projection = Callable[[Tensor], Tensor]
# Takes a head's input and its projection, and returns the tensor that the model receives as logits.
type ReplacementForward = Callable[[Tensor, Projection], Tensor]
type HeadReplacer = Callable[[LanguageModel, ReplacementForward], AbstractContextManager[Any]]


@dataclass(frozen=True)
class LinearProjection:
    """Computes `hidden @ weight.T + bias`."""

    weight: Tensor
    bias: Tensor | None

    def __call__(self, hidden: Tensor) -> Tensor:
        return nn.functional.linear(hidden, self.weight, self.bias)


def _is_plain_tensor(weight: Tensor) -> bool:
    """Whether slices of `weight` are ordinary tensors, which those of a quantized or sharded weight are not."""
    return type(weight) in (Tensor, nn.Parameter)


class _MatmulInterceptor(TorchFunctionMode):
    """Routes each matmul with the weight of one of `layers` to `override_matmul`, wherever the model computes it."""

    def __init__(self, layers: Iterable[nn.Module]) -> None:
        super().__init__()
        self._layers = [layer for layer in layers if isinstance(layer, nn.Linear | nn.Embedding)]

    def override_matmul(self, hidden: Tensor, head: LinearProjection) -> Tensor | None:
        """Return the result of the matmul, or None to let torch compute it."""
        raise NotImplementedError

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, result = kwargs or {}, None
        if torch.compiler.is_compiling():  # a compiled block contains no head
            return func(*args, **kwargs)
        if func is nn.functional.linear and len(args) > 1 and self._is_layer_weight(args[1]):
            bias = args[2] if len(args) > 2 else kwargs.get("bias")
            result = self.override_matmul(args[0], LinearProjection(args[1], bias))
        elif (
            func in _MATMUL_FUNCTIONS
            and len(args) == 2
            and self._is_layer_weight(internals.get_transpose_base(args[1]))
        ):
            result = self.override_matmul(args[0], LinearProjection(args[1].T, None))
        return func(*args, **kwargs) if result is None else result

    def _is_layer_weight(self, weight: Tensor | None) -> bool:
        return any(weight is layer.weight for layer in self._layers)


def replace_head_module(model: LanguageModel, replacement_forward: ReplacementForward) -> AbstractContextManager[Any]:
    """Replace `model.head.forward`, which runs inside the hooks where FSDP and ZeRO gather its weights."""
    head: Any = model.head
    original_forward = head.forward
    is_linear = type(head).forward is nn.Linear.forward and "forward" not in vars(head)

    def forward(hidden: Tensor) -> Tensor:
        if is_linear and _is_plain_tensor(head.weight):
            return replacement_forward(hidden, LinearProjection(head.weight, head.bias))
        return replacement_forward(hidden, original_forward)

    return patch_attribute(head, "forward", forward)


class ReplaceHeadMatmul(_MatmulInterceptor):
    """Replaces a matmul that is written in the model's code, such as `hidden @ embedding.weight.T`."""

    def __init__(self, model: LanguageModel, replacement_forward: ReplacementForward) -> None:
        super().__init__(model.output_layers)
        self._replacement_forward = replacement_forward

    def override_matmul(self, hidden: Tensor, head: LinearProjection) -> Tensor | None:
        """Return the result of `replacement_forward`, or None for a quantized or sharded weight."""
        return self._replacement_forward(hidden, head) if _is_plain_tensor(head.weight) else None


def create_probe_logits(vocab_size: int, device: torch.device) -> Tensor:
    """Return logits `[1, 1, vocab_size]` from -100 to 100, with the calibration points that `fit_transform` reads.

    Real logits are small at initialization, and would not reveal a soft cap.
    """
    values = torch.linspace(-100, 100, vocab_size, dtype=torch.float32, device=device)
    values[-len(_CALIBRATION_POINTS) :] = 100
    values[1 : 1 + len(_CALIBRATION_POINTS)] = values.new_tensor(_CALIBRATION_POINTS)[: vocab_size - 1]
    return values.bfloat16().float().view(1, 1, vocab_size)  # so that a cast to 16 bits is lossless


def fit_transform(probe_logits: Tensor, output: Tensor) -> LogitTransform | None:
    """Return the scale and soft cap that map `probe_logits` to the model's `output`, or None if there are none."""
    vocab_size = output.shape[-1]
    if output.shape[:-1] != (1, 1) or not len(_CALIBRATION_POINTS) < vocab_size <= probe_logits.shape[-1]:
        return None
    expected = output.flatten().float().cpu()
    near_zero, at_50, at_100 = expected[1 : 1 + len(_CALIBRATION_POINTS)].tolist()
    candidates = [LogitTransform(), LogitTransform(scale=at_100 / 100)]
    if 0 < near_zero < at_50 <= at_100 < 2 * at_50:
        cap = at_50 / math.sqrt(2 * at_50 / at_100 - 1)  # from tanh(2x) = 2 tanh(x) / (1 + tanh(x)**2)
        candidates.append(LogitTransform(cap * math.atanh(near_zero / cap) / _CALIBRATION_POINTS[0], cap))
    inputs = probe_logits.flatten()[:vocab_size].cpu()
    for candidate in candidates:
        if torch.allclose(candidate.apply_(inputs.clone()), expected, rtol=3e-6, atol=1e-6):
            return candidate
    return None


class Fp32LogitsMode(_MatmulInterceptor):
    """Gives matmuls with the weights of `layers` a float32 result, and skips casts of logits to 16 bits.

    The mode is reusable. It caches each weight that it casts, for as long as both the mode and the weight exist.
    """

    def __init__(self, layers: Iterable[nn.Module] = (), vocab_size: int | None = None) -> None:
        super().__init__(layers)
        self._vocab_size = vocab_size
        self._cast_weights = WeakTensorKeyDictionary()
        self._tracked_logits = WeakTensorKeyDictionary()

    def track_logits(self, logits: Tensor) -> Tensor:
        """Exempt `logits`, and every tensor computed from it, from casts to 16 bits. Return `logits`."""
        self._tracked_logits[logits] = True
        return logits

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = super().__torch_function__(func, types, args, kwargs)
        if torch.compiler.is_compiling() or not self._tracked_logits or not isinstance(result, Tensor):
            return result
        if func in _CAST_FUNCTIONS:
            if args[0] not in self._tracked_logits:
                return result
            if result.dtype in (torch.bfloat16, torch.float16):
                result = args[0].to(result.device)
        elif not any(isinstance(arg, Tensor) and arg in self._tracked_logits for arg in args):
            return result
        return self.track_logits(result)

    def override_matmul(self, hidden: Tensor, head: LinearProjection) -> Tensor | None:
        """Return a float32 result where torch would return 16 bits, or else None."""
        result = self._project_in_fp32(hidden, head)
        return self.track_logits(result) if result is not None and result.shape[-1] == self._vocab_size else result

    def _project_in_fp32(self, hidden: Tensor, head: LinearProjection) -> Tensor | None:
        weight, bias = head.weight, head.bias
        device_type = hidden.device.type
        has_16_bit_operand = hidden.element_size() == 2 or weight.element_size() == 2
        if not has_16_bit_operand and not torch.is_autocast_enabled(device_type):
            return None
        if is_instance(weight, "DTensor"):
            with torch.autocast(device_type, enabled=False):
                return nn.functional.linear(hidden.float(), weight.float(), None if bias is None else bias.float())
        if not _is_plain_tensor(weight):
            return None
        rows = cast_head_input(hidden.reshape(-1, hidden.shape[-1]), weight)
        if weight.dtype != rows.dtype:
            if weight not in self._cast_weights:
                self._cast_weights[weight] = weight.to(rows.dtype)
            weight = self._cast_weights[weight]
        return compute_fp32_logits(rows, weight, bias).contiguous().view(*hidden.shape[:-1], -1)
