"""The metrics with `from_nats=True`, where `preds` is a per-token loss."""

import math

import pytest
import torch
from torch.nn.functional import cross_entropy, pad

from ppl_callbacks import BitsPerByte, BitsPerCharacter, Perplexity
from tests.support import tiny


@pytest.mark.parametrize("metric_class", [Perplexity, BitsPerByte, BitsPerCharacter])
def test_losses_and_logits_give_equal_scores(model, metric_class):
    processor = tiny.get_sentencepiece_processor()
    args = [] if metric_class is Perplexity else [processor]
    ids = torch.tensor(
        [[1, *processor.encode(text)[:14], 2] for text in tiny.generate_texts(3, words=(20, 30), rare_rate=0.3)]
    )
    logits, labels = model(ids).logits, ids.clone()
    labels[0, :5] = -100
    losses = cross_entropy(logits[:, :-1].mT, labels[:, 1:], reduction="none")
    expected = pytest.approx(metric_class(*args, shift=True)(logits, labels).item(), rel=1e-5)
    assert metric_class(*args, from_nats=True)(losses, labels[:, 1:]).item() == expected
    for preds in (losses, pad(losses, (0, 1), value=math.nan)):
        assert metric_class(*args, shift=True, from_nats=True)(preds, labels).item() == expected
    losses.sum().backward()  # raises if a metric modified a tensor that autograd saved


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_bpb_matches_closed_form_for_each_dtype(dtype):
    losses, target = torch.tensor([[1.5, -9, 2.25, -0.01]], dtype=dtype), torch.tensor([[97, -100, 98, 99]])
    original_losses = losses.clone()
    assert BitsPerByte("bytes", from_nats=True)(losses, target).item() == pytest.approx(1.25 / math.log(2))
    assert BitsPerByte(from_nats=True)(losses, target, num_bytes=5).item() == pytest.approx(0.75 / math.log(2))
    assert torch.equal(losses, original_losses)


@pytest.mark.parametrize(
    ("losses", "target", "message"),
    [
        (torch.tensor(2.0), [[1, 2]], "reduction='none'"),
        (torch.ones(2), [[1, 2]], "in the shape of its targets"),
        (torch.ones(1, 1), [[1, 2]], "with shift=True"),
        (torch.ones(1, 2, 4), [[1, 2]], r"got \[1, 2, 4\]"),
        (-torch.ones(1, 2), [[1, 2]], "Negate log-probabilities"),
        (torch.ones(1, 2), [[1, -1]], "ignore_index=-100, got -1"),
    ],
)
def test_invalid_per_token_loss_is_rejected(losses, target, message):
    with pytest.raises(ValueError, match=message):
        Perplexity(from_nats=True).update(losses, torch.tensor(target))


def test_error_suggests_from_nats_for_losses_passed_as_logits():
    with pytest.raises(ValueError, match="set from_nats=True"):
        Perplexity().update(torch.ones(1, 2), torch.tensor([[1, 2]]))
