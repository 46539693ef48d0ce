"""Models as modified by GPU training libraries: FSDP2, Transformer Engine, torchao, Unsloth and accelerate."""

import copy

import peft
import pytest
import torch
import transformers
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils._python_dispatch import TorchDispatchMode

from ppl_callbacks import Evaluator, evaluate
from tests.models.test_models import ROWS, score_model
from tests.support import tiny
from tests.support.plain import CustomHeadModel
from tests.support.ranks import run_on_ranks
from tests.support.reference import compute_full_row_nats


def _score_gemma_with_bf16_output(shard_head_separately, options):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 8}
    config = transformers.Gemma2Config(vocab_size=384, initializer_range=1.0, tie_word_embeddings=False, **sizes)
    model = transformers.Gemma2ForCausalLM(config).bfloat16().eval()
    weight = model.lm_head.weight.detach().double()
    expected = compute_full_row_nats(
        lambda ids: 30 * torch.tanh(model.model(ids, use_cache=False)[0].double() @ weight.T / 30), ROWS
    )
    rounded_nats = compute_full_row_nats(model, ROWS)
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, output_dtype=torch.bfloat16)
    for module in (*model.model.layers, *[model.lm_head] * shard_head_separately, model):
        fully_shard(module, mesh=init_device_mesh("cpu", (1,)), mp_policy=policy)
    return score_model(model, batch_tokens=1, **options), expected, rounded_nats


def _forward_without_cache(model, ids):
    return model(ids, use_cache=False).logits


@pytest.mark.parametrize(
    ("shard_head_separately", "options"), [(False, {}), (True, {}), (True, {"forward": _forward_without_cache})]
)
def test_fsdp2_output_dtype_does_not_round_logits(shard_head_separately, options):
    [(actual, expected, rounded_nats)] = run_on_ranks(1, _score_gemma_with_bf16_output, shard_head_separately, options)
    assert rounded_nats != pytest.approx(expected, rel=1e-5)
    assert actual == (pytest.approx(expected, rel=1e-6), not options)


@pytest.mark.parametrize(
    "head", [lambda model, hidden: model.lm_head(hidden), lambda model, hidden: hidden @ model.wte.weight.T]
)
def test_soft_cap_is_detected_after_bf16_cast(head):
    model = CustomHeadModel(lambda model, hidden: 3 * torch.tanh(head(model, hidden).bfloat16() / 3))
    expected = compute_full_row_nats(
        CustomHeadModel(lambda model, hidden: 3 * torch.tanh(head(model, hidden) / 3)), ROWS
    )
    assert score_model(model) == (pytest.approx(expected, rel=1e-6), True)
    assert not torch.overrides._get_current_function_mode_stack()


class FakeTransformerEngineLinear(nn.Linear):
    """Transformer Engine needs a GPU. This reproduces its check `assert_dim_for_fp8_exec`."""

    __module__ = "transformer_engine.pytorch.module.linear"

    def forward(self, hidden):
        assert hidden.shape[:-1].numel() % 8 == 0
        return super().forward(hidden)


@pytest.mark.parametrize("window", [2, 13, 32])
@pytest.mark.parametrize(
    "compute_logits",
    [
        lambda model, hidden: model.lm_head(hidden),
        lambda model, hidden: model.lm_head(hidden).clamp(-1, 1),
        lambda model, hidden: model.lm_head(hidden * hidden.shape[1]),
    ],
)
def test_transformer_engine_batches_are_padded_to_multiple_of_eight(compute_logits, window):
    model = CustomHeadModel(compute_logits)
    expected = evaluate(model, ROWS, window=window)
    model.lm_head.__class__ = FakeTransformerEngineLinear
    result = evaluate(model, ROWS, window=window)
    assert (result.nats, result.tokens) == (pytest.approx(expected.nats, rel=1e-6), expected.tokens)


@pytest.mark.parametrize("seed", range(4))
def test_float8_model_keeps_padded_batching(seed):
    from torchao import float8

    model = tiny.create_llama(seed).eval()
    float8.convert_to_float8_training(model, config=float8.Float8LinearConfig(emulate=True))
    with Evaluator(ROWS, window=24).open_loop(model) as loop:
        probe_result = loop.probe_result
        assert not (probe_result.depends_on_padding or probe_result.error_message or probe_result.warning_message)
        assert loop.finish().result.nats == pytest.approx(compute_full_row_nats(model, ROWS), rel=1e-2)


def test_small_length_dependence_is_distinguished_from_rounding():
    model = CustomHeadModel(lambda model, hidden: model.lm_head(hidden * (1 + hidden.shape[1] / 100)))
    assert score_model(model)[0] == pytest.approx(compute_full_row_nats(model, ROWS), rel=1e-6)


@pytest.mark.parametrize(
    "compute_logits",
    [
        lambda model, hidden: (
            model.lm_head(hidden) if hidden.shape[:2] != (1, 1) else model.lm_head.weight.mv(hidden.ravel())[None, None]
        ),  # Unsloth
        lambda model, hidden: torch.cat([model.lm_head(chunk) for chunk in hidden.split(7, 1)], 1),
        lambda model, hidden: model.lm_head(hidden if hidden.shape[1] < 7 else nn.functional.pad(hidden, (0, 0, 0, 3)))[
            :, : hidden.shape[1]
        ],
    ],
)
def test_batch_is_scored_when_head_calls_differ_from_probe(compute_logits):
    model, rows = CustomHeadModel(compute_logits), [*ROWS, [5, 6]]
    assert evaluate(model, rows, window=24, batch_tokens=1).nats == pytest.approx(
        compute_full_row_nats(model, rows), rel=1e-6
    )


@pytest.mark.parametrize("input_slice", [slice(12), slice(-12, None)])
@pytest.mark.parametrize("postprocess", [lambda logits: logits, lambda logits: logits.clamp(-1, 1)])
def test_model_that_truncates_input_is_rejected(postprocess, input_slice):
    model = CustomHeadModel(lambda model, hidden: postprocess(model.lm_head(hidden[:, input_slice])))
    with pytest.raises(ValueError, match=r"truncate its input.*window=12 or less"):
        score_model(model)
    assert evaluate(model, ROWS, window=12).tokens == sum(len(row) - 1 for row in ROWS)


def test_truncation_is_distinguished_from_virtual_tokens():
    model = peft.get_peft_model(
        tiny.create_llama(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=5)
    )
    model.base_model.model.norm.register_forward_hook(lambda _, args, hidden: hidden[:, :20])
    with pytest.raises(ValueError, match="window=15 or less"):
        evaluate(model, ROWS[-1:], window=20)


def test_second_head_call_is_rejected():
    model = CustomHeadModel(
        lambda model, hidden: (
            model.lm_head(hidden) if hidden.shape[1] < 7 else model.lm_head(hidden) + model.lm_head(hidden * hidden)
        )
    )
    with pytest.raises(ValueError, match="called its head once when probed"):
        score_model(model)


def test_hooked_head_weight_is_cast_once_per_batch():
    model, casts = CustomHeadModel(), []
    model.lm_head = nn.Linear(16, 30_000)
    model.bfloat16()
    ids = torch.randint(384, (20, 33), generator=torch.Generator().manual_seed(0))
    expected = evaluate(copy.deepcopy(model), ids, window=32, forward=lambda model, ids: model(ids)).nats
    model.get_output_embeddings = lambda: model.lm_head
    add_hook_to_module(model.lm_head, AlignDevicesHook("cpu"))

    class CastRecorder(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            if args and args[0] is model.lm_head.weight and getattr(result, "dtype", None) == torch.float32:
                casts.append(func)
            return result

    with Evaluator(ids, window=32).open_loop(model) as loop, CastRecorder():
        assert loop.finish().result.nats == pytest.approx(expected, rel=1e-6)
    assert len(casts) == 1  # for five chunks


def test_mps_buffer_size_error_is_retried():
    def compute_logits(model, hidden):
        if hidden.shape[:2].numel() > 30:
            raise RuntimeError("Invalid buffer size: 18.00 GiB")
        return model.lm_head(hidden)

    assert score_model(CustomHeadModel(compute_logits))[0] == pytest.approx(
        compute_full_row_nats(CustomHeadModel(), ROWS), rel=1e-6
    )
