import contextlib
import copy
import io
import math
from types import SimpleNamespace

import peft
import pytest
import torch
import transformers

from benchmarks.architectures import check_architecture
from benchmarks.timing import measure_peak_mib
from ppl_callbacks import Evaluator, Monitor, evaluate
from ppl_callbacks.models.strategies import TiledHeadStrategy
from tests.support import tiny
from tests.support.plain import CustomHeadModel, NanoGptModel
from tests.support.ranks import run_on_ranks
from tests.support.reference import compute_full_row_nats

ROWS = [
    torch.randint(4, 384, (length,), generator=torch.Generator().manual_seed(length)).tolist()
    for length in (3, 9, 20, 21)
]
MODEL_TYPES = [
    "gpt2",
    "llama",
    "gpt_neox",
    "qwen3",
    "mixtral",
    "gemma2",
    "cohere",
    "granite",
    "opt",
    "bloom",
    "phi",
    "mamba",
]


def score_model(model, **options):
    """Return the nats of `ROWS`, and whether the model uses `TiledHeadStrategy`."""
    evaluator = Evaluator(ROWS, window=24, **options)
    with evaluator.open_loop(model) as loop:
        is_tiled = isinstance(loop.probe_result.strategy, TiledHeadStrategy)
    return evaluator(model).nats, is_tiled


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_architecture_matches_full_logits_on_fast_path(model_type):
    shares_prefixes = model_type not in ("bloom", "mamba")
    assert check_architecture(model_type) == ("fast path" + ", shared prefixes" * shares_prefixes, "")


@pytest.mark.parametrize(
    ("compute_logits", "is_tiled"),
    [
        (lambda model, hidden: model.lm_head(hidden), True),
        (lambda model, hidden: 15 * torch.tanh(model.lm_head(hidden) / 15), True),
        (lambda model, hidden: 2 * torch.tanh(model.lm_head(hidden) * 3), True),
        (lambda model, hidden: model.lm_head(hidden * hidden.shape[1]), True),
        (lambda model, hidden: model.lm_head(hidden).clamp(-1, 1), False),
        (lambda model, hidden: torch.nn.functional.leaky_relu(model.lm_head(hidden), 0.999), False),
        (lambda model, hidden: model.lm_head(hidden) + model.wte.weight[:, 0], False),
        (lambda model, hidden: model.lm_head(hidden) * hidden[..., :1], False),
        (lambda model, hidden: model.lm_head(hidden) + model.lm_head(hidden * hidden), False),
        (lambda model, hidden: model.lm_head(hidden.transpose(0, 1)).transpose(0, 1), False),
        (lambda model, hidden: hidden @ model.wte.weight.T, True),
        (
            lambda model, hidden: torch.nn.functional.linear(hidden, model.lm_head.weight, bias=model.lm_head.bias) / 3,
            True,
        ),
        (lambda model, hidden: hidden @ model.wte.weight.T + hidden @ model.lm_head.weight.T, False),
        (lambda model, hidden: model.lm_head(hidden).view(*hidden.shape[:2], 384) * 2, True),
        (lambda model, hidden: model.lm_head(hidden).cumsum(1).view(*hidden.shape[:2], 384), False),
    ],
)
def test_strategy_is_selected_by_transform_after_head(compute_logits, is_tiled):
    model = CustomHeadModel(compute_logits)
    assert score_model(model) == (pytest.approx(compute_full_row_nats(model, ROWS), rel=1e-6), is_tiled)


def test_strategy_is_verified_at_every_evaluation():
    model, evaluator = (
        CustomHeadModel(lambda model, hidden: model.lm_head(hidden) + model.extra),
        Evaluator(ROWS, window=24),
    )
    for model.extra in (torch.zeros(384), torch.randn(384)):
        assert evaluator(model).nats == pytest.approx(compute_full_row_nats(model, ROWS), rel=1e-6)


@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "lm_head"], init_lora_weights=False),
        peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=5),
        peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=5),
    ],
)
def test_peft_model_uses_fast_path(config):
    model = peft.get_peft_model(tiny.create_llama(), config).eval()
    assert score_model(model) == (pytest.approx(compute_full_row_nats(model, ROWS), rel=1e-6), True)


def test_virtual_tokens_reduce_default_window():
    model = peft.get_peft_model(
        tiny.create_gpt2(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=5)
    )
    assert evaluate(model, [list(range(100))]).settings.window == 64 - 5


def test_stochastic_model_passes_causality_check(capsys):
    model = CustomHeadModel(lambda model, hidden: model.lm_head(hidden + 0.01 * torch.randn_like(hidden)))
    assert score_model(model)[0] == pytest.approx(compute_full_row_nats(CustomHeadModel(), ROWS), rel=1e-2)
    assert not capsys.readouterr().err


def test_padded_vocabulary_uses_fast_path():
    model = tiny.create_llama(vocab_size=512)
    assert score_model(model) == (pytest.approx(compute_full_row_nats(model, ROWS), rel=1e-6), True)

    def compute_sliced_logits(ids):
        return model(ids).logits[..., :384]

    assert score_model(model, forward=lambda _, ids: compute_sliced_logits(ids)) == (
        pytest.approx(compute_full_row_nats(compute_sliced_logits, ROWS), rel=1e-6),
        True,
    )


def test_score_excludes_router_loss():
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 8}
    config = transformers.MixtralConfig(vocab_size=384, output_router_logits=True, router_aux_loss_coef=9.0, **sizes)
    model = transformers.MixtralForCausalLM(config).eval()
    assert score_model(model) == (pytest.approx(compute_full_row_nats(model, ROWS), rel=1e-6), True)


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "dynamic", "factor": 4.0},
        {"rope_type": "longrope", "factor": 2.0, "short_factor": [1.0] * 4, "long_factor": [5.0] * 4},
    ],
)
def test_length_dependent_rope_is_scored_unpadded_and_restored(rope):
    rope = rope | {"original_max_position_embeddings": 8} if "long_factor" in rope else rope
    model = tiny.create_llama(max_position_embeddings=8, rope_scaling=rope)
    model.config.original_max_position_embeddings = 8
    expected = sum(compute_full_row_nats(copy.deepcopy(model), [row]) for row in ROWS)
    frequencies = model.model.rotary_emb.inv_freq
    assert score_model(model)[0] == pytest.approx(expected, rel=1e-6)
    assert model.model.rotary_emb.inv_freq is frequencies


def test_dynamic_rope_state_is_reset_between_rounds():
    model = tiny.create_llama(max_position_embeddings=8, rope_scaling={"rope_type": "dynamic", "factor": 4.0})
    rows = [ROWS[3], ROWS[2][:12]]
    expected = sum(compute_full_row_nats(copy.deepcopy(model), [row]) for row in rows)
    with Evaluator(rows, window=24).open_loop(model) as loop:
        loop.score_windows(slice(1))
        assert loop.finish().result.nats == pytest.approx(expected, rel=1e-6)


def test_model_returning_last_position_requires_forward():
    model = NanoGptModel()
    with pytest.raises(ValueError, match=r"only the last position.*forward="):
        score_model(model)
    expected = compute_full_row_nats(lambda ids: model(ids, ids)[0], ROWS)
    assert score_model(model, forward=lambda model, ids: model(ids, ids)[0]) == (
        pytest.approx(expected, rel=1e-6),
        True,
    )


@pytest.mark.parametrize("autocast", [True, False])
@pytest.mark.parametrize("head", ["plain", "lora", "clamped", "functional"])
def test_score_is_unaffected_by_16_bit_logit_rounding(head, autocast):
    custom_heads = {
        "clamped": lambda model, hidden: model.lm_head(hidden).clamp(max=1e4),
        "functional": lambda model, hidden: hidden @ model.wte.weight.T,
    }
    model = CustomHeadModel(custom_heads[head]) if head in custom_heads else CustomHeadModel()
    for weight in (model.lm_head.weight, model.wte.weight):
        weight.data[:, 0] = 512  # a common logit offset, as in pythia
    model.to(torch.float32 if autocast else torch.bfloat16)
    exact = copy.deepcopy(model).double()
    expected = compute_full_row_nats(lambda ids: exact.finish(exact, model.compute_hidden_states(ids).double()), ROWS)
    if head == "lora":
        peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["lm_head"]), model)
    with torch.autocast("cpu", enabled=autocast):
        assert compute_full_row_nats(model, ROWS) != pytest.approx(expected, rel=1e-3)
        assert score_model(model)[0] == pytest.approx(expected, rel=2e-5)


def test_unsupported_model_errors_name_cause(tokenizer, texts):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    for model, options, message in [
        (transformers.BertLMHeadModel(transformers.BertConfig(vocab_size=384, **sizes)), {}, "is not causal"),
        (CustomHeadModel(lambda model, hidden: (hidden + hidden.flip(1)) @ model.wte.weight.T), {}, "is not causal"),
        (CustomHeadModel(lambda model, hidden: model.lm_head(hidden + 0.1 * hidden.roll(-1, 1))), {}, "is not causal"),
        (tiny.create_gpt2(vocab_size=100), {}, "out of range for GPT2LMHeadModel's embedding table of 100"),
        (
            CustomHeadModel(lambda model, hidden: model.lm_head(hidden)[..., :100]),
            {},
            "out of range for the 100 logits",
        ),
        (tiny.create_gpt2(), {"window": 65}, "context limit of 64"),
        (CustomHeadModel(), {"window": 33}, "context limit of 32"),
        (tiny.create_gpt2().transformer, {}, "no logits"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            evaluate(model, texts, tokenizer, **options)
    assert evaluate(tiny.create_llama(), texts, tokenizer, window=128).settings.window == 128
    assert evaluate(tiny.create_llama(max_position_embeddings=8192), texts, tokenizer).settings.window == 2048


def test_small_leak_in_16_bits_is_reported_and_disables_padding(capsys):
    model = CustomHeadModel(lambda model, hidden: model.lm_head(hidden + 0.02 * hidden.roll(-1, 1))).bfloat16()
    with Evaluator(ROWS, window=24).open_loop(model) as loop:
        assert loop.probe_result.depends_on_padding
    assert "standard deviations with later tokens" in capsys.readouterr().err


def _apply_token_dropping_expert(model, hidden):
    """Simulate one expert that processes only the first eight tokens of a batch that are routed to it."""
    is_routed = hidden[..., 0].flatten() > model.threshold
    is_processed = (is_routed & (is_routed.cumsum(0) <= 8)).view(*hidden.shape[:2], 1)
    return model.lm_head(hidden + is_processed * hidden.roll(1, -1))


def test_token_dropping_experts_are_scored_with_one_warning(capsys):
    model, evaluator = CustomHeadModel(_apply_token_dropping_expert), Evaluator(ROWS, window=24)
    for model.threshold in (9, -9, -9):
        assert math.isfinite(evaluator(model).loss)
    assert capsys.readouterr().err.count("depends on batch_tokens") == 1


def _monitor_deepspeed_moe():
    import deepspeed
    from deepspeed.moe.layer import MoE

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed("gloo")
    model = CustomHeadModel(lambda model, hidden: model.lm_head(hidden + model.experts(hidden)[0]))
    model.experts = MoE(16, torch.nn.Linear(16, 16), num_experts=4, min_capacity=1)
    model.experts.set_deepspeed_parallelism()
    monitor = Monitor(ROWS, window=24, every_n_steps=1, watch="loss")
    with contextlib.redirect_stderr(io.StringIO()) as stderr:
        for step in range(8):
            torch.nn.init.normal_(model.experts.deepspeed_moe.gate.wg.weight)
            monitor.step(model, step)
    return len(monitor.curve), stderr.getvalue().count("ppl_callbacks:"), "depends on batch" in stderr.getvalue()


def test_deepspeed_moe_is_scored_with_one_warning():
    assert run_on_ranks(1, _monitor_deepspeed_moe) == [(8, 1, True)]


def test_causality_leak_during_training_warns_without_raising(capsys):
    model = CustomHeadModel(lambda model, hidden: model.lm_head(hidden + model.leak * hidden.roll(-1, 1)))
    monitor = Monitor(ROWS, window=24, every_n_steps=1, watch="loss")
    for step, model.leak in enumerate((0, 1, 1)):
        assert monitor.step(model, step)
    assert capsys.readouterr().err.count("is not causal") == 1


def test_nanogpt_forward_does_not_materialize_logits():
    model, ids = NanoGptModel(), torch.randint(384, (200, 33))
    model.wte, model.lm_head = torch.nn.Embedding(30_000, 16), torch.nn.Linear(16, 30_000)
    evaluator = Evaluator(ids, window=32, forward=lambda model, ids: model(ids, ids)[0])
    assert measure_peak_mib(lambda: evaluator(model), "cpu") < 16  # of 730 MiB of logits


def test_stream_at_full_stride_matches_validation_loop_loss():
    model, stream = NanoGptModel(), torch.randint(384, (6 * 32 + 1,), generator=torch.Generator().manual_seed(0))
    expected = model(stream[:-1].view(6, 32), stream[1:].view(6, 32))[1].item()
    result = evaluate(model, stream, window=32, stride=32, forward=lambda model, ids: model(ids, ids)[0])
    assert result.loss == pytest.approx(expected, rel=1e-6)


def _compute_token_loss(model, ids, targets):
    return torch.nn.functional.cross_entropy(model(ids).flatten(0, 1), targets.flatten(), reduction="none")


@pytest.mark.parametrize("bos", ["document", "window"])
def test_token_loss_matches_logits_and_omits_accuracy(bos, tokenizer, texts):
    rows = {"a": texts, "b": [{"prompt": texts[0], "completion": texts[1]}]}
    expected = evaluate(CustomHeadModel(), rows, tokenizer, window=12, bos=bos)
    monitor = Monitor(rows, tokenizer, window=12, bos=bos, every_n_steps=1, token_loss=_compute_token_loss)
    logs = monitor.step(CustomHeadModel(), 1)
    assert logs["eval/heldout_bpb"] == pytest.approx(expected.bpb, rel=1e-6) and math.isnan(monitor.result.accuracy)
    assert not [key for key, value in logs.items() if "accuracy" in key or math.isnan(value)]


def test_token_loss_output_is_validated():
    with pytest.raises(ValueError, match=r"nats of every target, with shape \[5, 6\], got \[\]"):
        evaluate(CustomHeadModel(), ROWS, token_loss=lambda *args: _compute_token_loss(*args).mean())
    with pytest.raises(ValueError, match="Negate log-probabilities"):
        evaluate(CustomHeadModel(), ROWS, token_loss=lambda *args: -_compute_token_loss(*args))
    with pytest.raises(ValueError, match="is not causal"):
        evaluate(
            CustomHeadModel(lambda model, hidden: model.lm_head(hidden + hidden.flip(1))),
            ROWS,
            token_loss=_compute_token_loss,
        )


def test_always_nan_keys_are_not_logged():
    logs = Monitor(ROWS, window=24, every_n_steps=1, watch="loss").step(CustomHeadModel(), 0)
    expected = {"loss", "ppl", "accuracy", "seconds", "tokens_per_second", "time_share"}
    assert {key.removeprefix("eval/heldout_") for key in logs} == expected


def test_unknown_context_requires_window_and_hint_is_not_enforced():
    model = torch.nn.Sequential(torch.nn.Embedding(384, 8), torch.nn.Linear(8, 384))
    model[0].pos_bias, long_row = torch.nn.Embedding(32, 4), [list(range(200))]
    with pytest.raises(ValueError, match="Set window to the sequence length"):
        evaluate(model, long_row)
    model.config = SimpleNamespace(block_size=64)
    assert [evaluate(model, long_row, window=window).settings.window for window in (None, 128)] == [64, 128]
