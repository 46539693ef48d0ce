"""`update` never syncs with the device. Meta tensors have no values, so reading one would raise."""

import pytest
import torch

from ppl_callbacks import BitsPerByte, BitsPerCharacter, Perplexity


class FakeDeviceTensor(torch.Tensor):
    """A CPU tensor that reports `is_cpu=False`, like a tensor on an accelerator."""

    is_cpu = False


@pytest.mark.parametrize("from_nats", [False, True])
def test_update_does_not_read_tensor_values(from_nats, tokenizer):
    target = torch.zeros(2, 5, dtype=torch.int64, device="meta")
    preds = torch.zeros((2, 5) if from_nats else (2, 5, 512), device="meta")
    for metric, count_args in [
        (Perplexity(from_nats=from_nats), ()),
        (BitsPerByte(tokenizer, shift=True, from_nats=from_nats), ()),
        (BitsPerByte(from_nats=from_nats), (7,)),
        (BitsPerCharacter(from_nats=from_nats), (target[0],)),
    ]:
        metric.to("meta").update(preds, target, *count_args)
        assert metric.update_count == 1 and metric.whole_nats.is_meta


@pytest.mark.parametrize(
    ("metric_class", "preds", "target", "count_args", "message"),
    [
        (Perplexity, torch.zeros(1, 3, 4), [4, -1, -100], (), "ignore_index=-100, got 2 invalid"),
        (Perplexity, torch.ones(1, 3), [0, -1, -100], (), "ignore_index=-100, got 1 invalid"),
        (Perplexity, -torch.ones(1, 3), [0, 1, -100], (), "got 2 invalid .* Negate log-probabilities"),
        (BitsPerByte, torch.zeros(1, 3, 4), [0, 1, 9], (3,), "Expected targets"),
        (BitsPerByte, torch.zeros(1, 3, 4), [0, 1, 2], (-3,), "must be non-negative integers"),
    ],
)
def test_compute_raises_errors_deferred_by_update(metric_class, preds, target, count_args, message):
    metric = metric_class(from_nats=preds.ndim == 2)
    valid_args = (preds.abs(), torch.zeros(1, 3, dtype=torch.int64), *map(abs, count_args))
    metric.update(preds, *(torch.tensor(value).as_subclass(FakeDeviceTensor) for value in ([target], *count_args)))
    metric.update(*valid_args)
    with pytest.raises(ValueError, match=message):
        metric.compute()
    metric.reset()
    assert metric(*valid_args).isfinite()
