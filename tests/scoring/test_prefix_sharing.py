"""Rows with a common prefix share its computation, without changing any score."""

import math
import random

import numpy as np
import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from torch.nn.functional import scaled_dot_product_attention

from benchmarks.architectures import build_tiny_model
from ppl_callbacks import Evaluator, Monitor
from ppl_callbacks.distributed import is_collective_error
from tests.scoring.test_ranks import create_parallel_model
from tests.support import tiny
from tests.support.plain import CustomHeadModel
from tests.support.ranks import run_on_ranks
from tests.support.reference import compute_full_row_nats, compute_reference_nats


def create_shared_prefix_rows(seed=0, count=24, prefix_length=20, vocab_size=250):
    """Return rows with three different prefixes, including duplicates, prefixes of other rows and unrelated rows."""
    rng = random.Random(seed)

    def sample_tokens(length):
        return [rng.randrange(4, vocab_size) for _ in range(length)]

    rows = [sample_tokens(prefix_length) for _ in range(3)]
    for _ in range(count):
        parent = rng.choice(rows)
        rows.append(parent[: rng.randint(len(parent) - 3, len(parent))] + sample_tokens(rng.randint(0, 4)))
    rows += [sample_tokens(rng.randint(2, 9)) for _ in range(3)]
    rng.shuffle(rows)
    return rows


def record_input_shapes(model):
    shapes = []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, args: shapes.append(args[0].shape))
    return shapes


def uses_prefix_sharing(evaluator, model):
    with evaluator.open_loop(model) as loop:
        return loop.shares_prefixes


@pytest.mark.parametrize("seed", range(10))
def test_prefix_sharing_matches_reference_loop(seed):
    rng, rows = random.Random(seed), create_shared_prefix_rows(seed, count=10, prefix_length=12)
    model, window = (tiny.create_llama, tiny.create_gpt2)[seed % 2](), rng.choice([11, 14, 40])
    prompt_lengths = [len(row) // 2 if seed % 3 == 0 else 0 for row in rows]
    masked = [
        {"input_ids": row, "labels": [-100] * length + row[length:]}
        for row, length in zip(rows, prompt_lengths, strict=True)
    ]
    evaluator = Evaluator(masked, window=window, batch_tokens=rng.choice([None, 30, 64]))
    assert uses_prefix_sharing(evaluator, model)
    for scores, row, prompt_length in zip(evaluator.token_scores(model), rows, prompt_lengths, strict=True):
        assert scores.nats == pytest.approx(
            compute_reference_nats(model, row, window, window // 2)[max(prompt_length - 1, 0) :], rel=2e-5
        )


def test_prefix_sharing_reduces_input_tokens_within_batch_tokens():
    model, rows = tiny.create_llama(), create_shared_prefix_rows(count=200)
    shapes = record_input_shapes(model)
    Evaluator(rows, window=64, batch_tokens=100)(model)
    assert sum(shape.numel() for shape in shapes) < sum(map(len, rows)) / 3
    assert max(shape.numel() for shape in shapes) <= 100


def test_long_prefix_is_computed_once():
    model, rows = tiny.create_llama(), [[*range(5, 105), first, 7, 8] for first in range(10)]
    with Evaluator(rows, window=128).open_loop(model) as loop:
        shapes = record_input_shapes(model)
        nats = loop.finish().result.nats
    assert shapes == [(1, 100 + 10 * 2)]
    assert nats == pytest.approx(compute_full_row_nats(model, rows), rel=1e-6)


def test_shared_target_is_projected_once():
    model, rows = tiny.create_gpt2(), [[*range(5, 25), last] for last in range(8)]
    with torch.profiler.profile(record_shapes=True) as profile:
        result = Evaluator(rows, window=64)(model)
    matmul_shapes = [
        event.input_shapes[0]
        for event in profile.events()
        if event.name == "aten::mm" and event.input_shapes[1][1] == 384
    ]
    assert matmul_shapes == [[19 + 8, 32]] and result.nats == pytest.approx(
        compute_full_row_nats(model, rows), rel=1e-6
    )


def test_tree_probe_is_skipped_without_shared_prefixes(tokenizer, texts):
    model, evaluator = tiny.create_llama(), Evaluator(texts, tokenizer, window=64)
    shapes = record_input_shapes(model)
    evaluator(model)
    assert sum(rows for rows, length in shapes if length > 6) == len(evaluator.heldout.windows)


@pytest.mark.parametrize(
    ("model_type", "settings", "expected"),
    [
        ("mistral", {"sliding_window": 64}, True),
        ("mistral", {"sliding_window": 18}, False),
        ("gemma2", {}, True),
        ("mamba", {}, False),
        ("bloom", {}, False),
        ("qwen3_next", {}, False),
    ],
)
def test_prefix_sharing_is_disabled_when_scores_would_differ(model_type, settings, expected):
    model, rows = build_tiny_model(model_type, 4), create_shared_prefix_rows()
    model.config.update(settings)
    evaluator = Evaluator(rows, window=64)
    assert uses_prefix_sharing(evaluator, model) == expected
    assert evaluator(model).nats == pytest.approx(compute_full_row_nats(model, rows), rel=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_sliding_window_is_detected_from_behavior(dtype):
    model, rows = build_tiny_model("mistral", 4).to(dtype), create_shared_prefix_rows()
    model.config.sliding_window = max(map(len, rows)) - 2  # affects only the longest row's last token
    assert not uses_prefix_sharing(Evaluator(rows, window=64), model)


def test_trees_stay_within_column_based_attention_window():
    sizes = {"hidden_size": 32, "num_layers": 2, "num_heads": 2, "attention_types": [[["global", "local"], 1]]}
    model = transformers.GPTNeoForCausalLM(transformers.GPTNeoConfig(vocab_size=256, window_size=52, **sizes)).eval()
    rows = create_shared_prefix_rows(count=60)
    evaluator = Evaluator(rows, window=64)
    assert uses_prefix_sharing(evaluator, model) and evaluator(model).nats == pytest.approx(
        compute_full_row_nats(model, rows), rel=1e-6
    )


@pytest.fixture
def use_fake_flash(monkeypatch):
    """A function that switches a model to a fake flash attention, which is always causal and reads no mask."""

    def switch_attention(model, attention_window=1000):
        def compute_attention(module, query, key, value, attention_mask, scaling=None, **_):
            assert attention_mask is None
            is_visible = torch.ones(query.shape[2], key.shape[2], dtype=torch.bool).tril().triu(-attention_window)
            states = scaled_dot_product_attention(query, key, value, is_visible, scale=scaling, enable_gqa=True)
            return states.transpose(1, 2), None

        monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "fake_flash", compute_attention)
        model.config._attn_implementation = "fake_flash"
        return model

    return switch_attention


@pytest.mark.parametrize("lora", [False, True])
def test_sdpa_replaces_flash_attention_for_trees(use_fake_flash, lora):
    model, rows = use_fake_flash(tiny.create_llama()), create_shared_prefix_rows(count=60)
    if lora:
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False))
    shapes, original_config = record_input_shapes(model), dict(vars(model.config))
    with Evaluator(rows, window=64).open_loop(model) as loop:
        nats = loop.finish().result.nats
    assert loop.setup.description.endswith("shared prefixes fed once, through SDPA")
    assert sum(shape.numel() for shape in shapes) < sum(map(len, rows)) / 2
    assert vars(model.config) == original_config
    assert nats == pytest.approx(compute_full_row_nats(model, rows), rel=1e-6)


def test_flash_attention_is_restored_after_error(use_fake_flash):
    model = use_fake_flash(tiny.create_llama())
    with pytest.raises(ZeroDivisionError), Evaluator(create_shared_prefix_rows(), window=64).open_loop(model) as loop:
        model.model.norm.register_forward_hook(lambda *_: model.config._attn_implementation == "sdpa" and 1 / 0)
        loop.finish()
    assert model.config._attn_implementation == "fake_flash"


def test_flash_attention_is_kept_where_sdpa_would_differ(use_fake_flash):
    evaluator, capped = Evaluator(create_shared_prefix_rows(), window=64), use_fake_flash(tiny.create_llama())
    capped.config.attn_logit_softcapping = 50.0
    unsupported = use_fake_flash(tiny.create_llama())
    unsupported._supports_sdpa = False
    assert not uses_prefix_sharing(evaluator, capped) and not uses_prefix_sharing(evaluator, unsupported)
    local = use_fake_flash(tiny.create_llama(), attention_window=18)
    assert not uses_prefix_sharing(evaluator, local)
    assert evaluator(local).nats == pytest.approx(compute_full_row_nats(local, create_shared_prefix_rows()), rel=1e-6)


def test_tree_probe_accepts_only_valid_models_under_autocast():
    model, rows = tiny.create_llama(), create_shared_prefix_rows()
    evaluator = Evaluator(rows, window=64)
    with torch.autocast("cpu"):
        assert uses_prefix_sharing(evaluator, model) and not uses_prefix_sharing(
            evaluator, build_tiny_model("qwen3_next", 4)
        )
        assert evaluator(model).nats == pytest.approx(compute_full_row_nats(tiny.create_llama(), rows), rel=2e-3)


def test_convolution_is_detected_in_bf16():
    model, rows = (
        build_tiny_model("lfm2", 4, layer_types=["full_attention", "conv"] * 2).bfloat16(),
        create_shared_prefix_rows(),
    )
    for name, weight in model.named_parameters():
        if name.endswith("conv.conv.weight"):
            weight.data /= 30  # its effect is now far below the rounding between passes of different shapes
    assert not uses_prefix_sharing(Evaluator(rows, window=64), model)


@pytest.mark.parametrize(
    "corrupt_states",
    [
        lambda hidden: hidden + 0.01 * torch.nn.functional.pad(hidden, (0, 0, 1, -1)),
        lambda hidden: hidden * (1 + torch.arange(hidden.shape[1])[:, None]),
        lambda hidden: hidden * (math.nan if hidden.shape[1] > 6 else 1),
    ],
    ids=["reads previous column", "depends on column", "NaN"],
)
def test_column_dependence_is_detected_in_16_bits(corrupt_states):
    model, rows = tiny.create_llama(), [[*range(5, 44), last, 7] for last in range(4)]
    with torch.autocast("cpu"):
        assert uses_prefix_sharing(Evaluator(rows, window=64), model)
        model.model.norm.register_forward_hook(lambda module, inputs, hidden: corrupt_states(hidden))
        assert not uses_prefix_sharing(Evaluator(rows, window=64), model)


def test_startup_message_reports_prefix_sharing(capsys):
    for model in (tiny.create_llama(), CustomHeadModel()):
        Monitor(create_shared_prefix_rows(count=8), window=32, every_n_steps=1, watch="loss").step(model, 0)
    output = capsys.readouterr().out
    assert "shared prefixes fed once" in output and "no shared prefixes, since the model is not called with" in output


def test_out_of_memory_reduces_tree_length():
    model, rows = tiny.create_llama(), create_shared_prefix_rows(count=60)

    def fail_above_limit(_, args):
        if args[0].numel() > 60:
            raise torch.OutOfMemoryError

    model.model.embed_tokens.register_forward_pre_hook(fail_above_limit)
    evaluator = Evaluator(rows, window=64)
    assert evaluator(model).nats == pytest.approx(
        compute_full_row_nats(tiny.create_llama(), rows), rel=1e-6
    ) and uses_prefix_sharing(evaluator, model)


def test_later_round_uses_reduced_batch_tokens():
    model, failed_shapes = tiny.create_llama(), []

    def fail_above_limit(_, args):
        if args[0].numel() > 60:
            failed_shapes.append(args[0].shape)
            raise torch.OutOfMemoryError

    model.model.embed_tokens.register_forward_pre_hook(fail_above_limit)
    with Evaluator(create_shared_prefix_rows(count=200), window=64).open_loop(model) as loop:
        loop.score_windows(slice(0, None, 2))
        assert failed_shapes
        failed_shapes.clear()
        loop.finish()
    assert not failed_shapes


def test_scoring_window_subsets_matches_full_pass():
    model, evaluator = tiny.create_llama(), Evaluator(create_shared_prefix_rows(count=60), window=64)
    expected = evaluator.score(model).nats
    with evaluator.open_loop(model) as loop:
        for size in (1, 2, 20):
            loop.score_windows(np.random.RandomState(size).permutation(len(evaluator.heldout.windows))[:size])
        assert loop.finish().nats == pytest.approx(expected, rel=2e-5)


def _run_out_of_memory_in_tree_probe():
    def fail_above_limit(_, args):
        if args[0].shape[1] > 6:  # longer than the causality probe
            raise torch.OutOfMemoryError

    model = create_parallel_model("fsdp2")
    model.model.embed_tokens.register_forward_pre_hook(fail_above_limit)
    with pytest.raises(torch.OutOfMemoryError) as error_info:
        uses_prefix_sharing(Evaluator(create_shared_prefix_rows(), window=64), model)
    return is_collective_error(error_info.value)


def test_out_of_memory_in_sharded_tree_probe_is_raised():
    assert run_on_ranks(1, _run_out_of_memory_in_tree_probe) == [True]


def _score_parallel_model(layout):
    model = create_parallel_model(layout)
    evaluator = Evaluator(create_shared_prefix_rows(), window=64, batch_tokens=64, process_group=dist.group.WORLD)
    return uses_prefix_sharing(evaluator, model), evaluator(model).nats


@pytest.mark.parametrize(("layout", "rank_count"), [("ddp", 3), ("fsdp1", 2), ("fsdp2", 2), ("tp, local shards", 2)])
def test_prefix_sharing_matches_reference_in_parallel_layouts(layout, rank_count):
    expected = (True, pytest.approx(compute_full_row_nats(tiny.create_llama(), create_shared_prefix_rows()), rel=1e-6))
    assert run_on_ranks(rank_count, _score_parallel_model, layout) == [expected] * rank_count
