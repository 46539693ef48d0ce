"""`Perplexity`, `BitsPerByte` and `BitsPerCharacter` on logits."""

import math

import pytest
import torch
import torch.distributed as dist
import torchmetrics
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

from ppl_callbacks import BitsPerByte, BitsPerCharacter, Perplexity
from tests.support import tiny, training
from tests.support.ranks import run_on_ranks


def create_random_batch(seed=0, shape=(3, 7), vocab_size=11):
    generator = torch.Generator().manual_seed(seed)
    logits = 4 * torch.randn(*shape, vocab_size, generator=generator)
    return logits, torch.randint(vocab_size, shape, generator=generator)


def compute_reference_nats(logits, target):
    return cross_entropy(logits.double().flatten(0, 1), target.flatten(), reduction="sum").item()


def create_batch_with_loss(nats, token_count):
    """Return logits and targets for which every token has a loss of `nats`."""
    logits = torch.tensor([0.0, math.log(math.expm1(nats))]).expand(1, token_count, 2)
    return logits, torch.zeros(1, token_count, dtype=torch.long)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("tile_elements", [5, 30, 200, 1 << 20])
def test_loss_matches_reference_for_each_dtype_stride_and_tile_size(dtype, tile_elements, monkeypatch):
    monkeypatch.setattr("ppl_callbacks.loss.cross_entropy.get_tile_elements", lambda device: tile_elements)
    logits, target = create_random_batch()
    logits = logits.to(dtype).permute(2, 0, 1).contiguous().permute(1, 2, 0)
    target[0, 2:4] = -100
    original_logits = logits.clone()
    expected = compute_reference_nats(logits, target) / 19
    assert Perplexity()(logits, target).log().item() == pytest.approx(expected, rel=1e-6)
    expected = compute_reference_nats(logits[:, :-1], target[:, 1:]) / 16
    assert Perplexity(shift=True)(logits.contiguous(), target).log().item() == pytest.approx(expected, rel=1e-6)
    assert torch.equal(logits, original_logits)


def test_perplexity_matches_torchmetrics():
    logits, target = create_random_batch()
    expected = torchmetrics.text.Perplexity(ignore_index=3)(logits, target).item()
    assert Perplexity(ignore_index=3)(logits, target).item() == pytest.approx(expected, rel=1e-5)


def test_fp16_logit_difference_of_20_gives_finite_loss():
    assert Perplexity()(torch.tensor([[[0, -20]]]).half(), torch.tensor([[1]])).log().item() == pytest.approx(20)


def test_batches_are_summed_not_averaged():
    metric = Perplexity()
    assert metric(*create_batch_with_loss(4, 1)).log().item() == pytest.approx(4)
    assert metric(*create_batch_with_loss(1, 9)).log().item() == pytest.approx(1)
    assert metric.compute().log().item() == pytest.approx(1.3)


@pytest.mark.parametrize(
    "cast_module",
    [
        lambda parent: parent.half(),
        lambda parent: parent.to(torch.bfloat16),
        lambda parent: parent[0].set_dtype(torch.half),
    ],
)
def test_state_is_unchanged_by_parent_module_cast(cast_module):
    parent = torch.nn.ModuleList([Perplexity()])
    parent[0].update(*create_batch_with_loss(1.001, 100_000))
    cast_module(parent)
    parent[0].update(*create_batch_with_loss(3, 1))
    assert parent[0].compute().log().item() == pytest.approx((100_100 + 3) / 100_001, rel=1e-6)


def test_sums_are_exact_above_one_billion_tokens():
    metric, partial_metric = Perplexity(), Perplexity()
    partial_metric.update(*create_batch_with_loss(2.5, 1_000_001))
    for _ in range(3000):
        metric.merge_state(partial_metric)
    previous_loss = metric.compute().log().item()
    metric.update(*create_batch_with_loss(30, 1))
    assert metric.count == 3_000_003_001
    assert metric.compute().log().item() - previous_loss == pytest.approx(27.5 / 3_000_003_001, rel=1e-3)


def test_extreme_or_empty_input_does_not_raise():
    assert Perplexity()(torch.tensor([[[0.0, -1000]]]), torch.tensor([[1]])) == math.inf
    assert Perplexity()(torch.tensor([[[0.0, -math.inf]]]), torch.tensor([[1]])) == math.inf
    assert BitsPerByte()(torch.tensor([[[0.0, -math.inf]]]), torch.tensor([[1]]), num_bytes=1) == math.inf
    assert Perplexity()(torch.tensor([[[0.0, math.nan]]]), torch.tensor([[1]])).isnan()
    assert Perplexity()(torch.tensor([[[math.nan] * 2, [0, 0]]]), torch.tensor([[-100, 1]])).item() == pytest.approx(2)
    assert Perplexity()(torch.zeros(0, 4, 3), torch.zeros(0, 4, dtype=torch.long)).isnan()


@pytest.mark.parametrize(("shape", "vocab_size"), [((512, 1024), 12), ((2, 256), 50257)])
def test_allocations_are_much_smaller_than_logits(shape, vocab_size):
    logits, target = create_random_batch(shape=shape, vocab_size=vocab_size)
    with torch.profiler.profile(profile_memory=True) as profile:
        Perplexity(shift=True).update(logits, target)
    assert max(event.self_cpu_memory_usage for event in profile.events()) < logits.nbytes / 4


def test_update_works_after_reset_under_inference_mode():
    metric = Perplexity()
    with torch.inference_mode():
        metric.update(*create_random_batch())
        metric.reset()
    metric.update(*create_batch_with_loss(2, 3))
    assert metric.compute().log().item() == pytest.approx(2)


@pytest.mark.parametrize(
    ("logits", "target", "message"),
    [
        (torch.zeros(4, 5), torch.zeros(4).long(), r"Expected logits \[batch, length, vocabulary\]"),
        (torch.zeros(1, 5, 4), torch.zeros(1, 4).long(), r"got \[1, 5, 4\] and \[1, 4\]"),
        (torch.zeros(1, 1, 4), torch.tensor([[4]]), "from 0 to 3 or ignore_index=-100, got 4"),
        (torch.zeros(1, 1, 4), torch.tensor([[-1]]), "got -1"),
        (torch.zeros(1, 1, 4), torch.zeros(1, 1), "integer targets"),
    ],
)
def test_invalid_input_error_states_expected_value(logits, target, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Perplexity().update(logits, target)


def test_collection_does_not_merge_byte_and_character_metrics_after_ascii_batch(tokenizer):
    metrics = torchmetrics.MetricCollection([Perplexity(), BitsPerByte(tokenizer), BitsPerCharacter(tokenizer)])
    token_count = 0
    for text in ("plain", f"a 🐕{tiny.EOS}<|im_end|>"):
        ids = torch.tensor([tokenizer(text).input_ids])
        metrics.update(torch.zeros(*ids.shape, 512), ids)
        token_count += ids.numel()
    values = {name: value.item() for name, value in metrics.compute().items()}
    bits = 9 * (token_count - 2)
    assert values == pytest.approx({"Perplexity": 512, "BitsPerByte": bits / 11, "BitsPerCharacter": bits / 8})


def test_num_bytes_is_used_and_validated():
    logits, target = create_random_batch()
    expected = compute_reference_nats(logits, target) / 50 / math.log(2)
    assert BitsPerByte()(logits, target, num_bytes=torch.tensor([20, 20, 10])).item() == pytest.approx(expected)
    with pytest.raises(ValueError, match=r"must be non-negative integers, got 2\.5"):
        BitsPerByte().update(logits, target, num_bytes=torch.tensor(2.5))
    with pytest.raises(ValueError, match="tokenizer, or pass num_bytes"):
        BitsPerByte().update(logits, target)


def test_byte_count_excludes_dummy_prefix_and_includes_space_after_prompt():
    processor = tiny.get_sentencepiece_processor()
    ids = torch.tensor([[processor.bos_id(), *processor.encode("ba be bi")]])
    metric = BitsPerByte(processor, shift=True)
    metric.update(torch.zeros(*ids.shape, 512), ids)
    assert metric.count == 8
    ids[0, : 1 + len(processor.encode("ba"))] = -100
    metric.update(torch.zeros(*ids.shape, 512), ids)
    assert metric.count == 8 + 6


def test_bpb_is_nan_for_unknown_text():
    processor = tiny.get_sentencepiece_processor(byte_fallback=False)
    ids = torch.tensor([processor.encode("ba 日本語")])
    with pytest.warns(UserWarning, match="unknown tokens"):
        assert BitsPerByte(processor)(torch.zeros(*ids.shape, 128), ids).isnan()


def test_padding_with_unknown_token_is_not_counted_as_unknown_text():
    processor = tiny.get_sentencepiece_processor(byte_fallback=False)
    ids, pad_id = processor.encode("ba be"), processor.unk_id()
    logits, target = torch.zeros(1, len(ids) + 2, 128), torch.tensor([[*ids, pad_id, pad_id]])
    assert BitsPerByte(processor, ignore_index=pad_id)(logits, target).item() == pytest.approx(7 * len(ids) / 5)


def run_uneven_updates():
    metric, values = Perplexity(), []
    for seed in range(dist.get_rank()):
        metric.update(*create_random_batch(seed))
    values.append(metric.compute().log().item())
    if dist.get_rank() == 1:
        metric.update(*create_random_batch(5))
    return [*values, metric.compute().log().item()]


def test_compute_sums_ranks_with_uneven_or_no_data():
    initial_nats = 2 * compute_reference_nats(*create_random_batch(0)) + compute_reference_nats(*create_random_batch(1))
    final_nats = initial_nats + compute_reference_nats(*create_random_batch(5))
    assert run_on_ranks(3, run_uneven_updates) == [pytest.approx([initial_nats / 63, final_nats / 84])] * 3


def test_lightning_log_matches_reference_under_bf16_true():
    batch_nats = []

    class PerplexityModule(training.TinyLightningModule):
        def __init__(self):
            super().__init__()
            self.ppl = Perplexity(shift=True)

        def validation_step(self, ids):
            logits = self.lm(ids).logits
            batch_nats.append(compute_reference_nats(logits[:, :-1], ids[:, 1:]))
            self.ppl(logits, ids)
            self.log("ppl", self.ppl)

    trainer = training.create_lightning_trainer([], precision="bf16-true")
    (logged,) = trainer.validate(
        PerplexityModule(), DataLoader(tiny.create_training_rows(), batch_size=3), verbose=False
    )
    assert logged["ppl"] == pytest.approx(math.exp(sum(batch_nats) / (16 * 15)), rel=1e-5)
