"""Naive reference implementations that the package is compared with, in float64."""

import copy
import math

import torch


def _compute_last_logits(model, ids):
    output = model(torch.tensor([ids]))
    return getattr(output, "logits", output)[0, -1]


@torch.no_grad()
def compute_reference_nats(model, ids, window, stride, window_prefix=None):
    """Return the nats of `ids[1:]`, from one forward pass per target."""
    model = copy.deepcopy(model).double().eval()
    if window_prefix is not None:
        stride = min(stride, window - 1)
    nats = []
    for target in range(1, len(ids)):
        context = ids[:target]
        if target > window:
            window_end = min(window + math.ceil((target - window) / stride) * stride, len(ids) - 1)
            context = ids[window_end - window : target]
            if window_prefix is not None:
                context = [window_prefix, *context[1:]]
        nats.append(-_compute_last_logits(model, context).double().log_softmax(-1)[ids[target]].item())
    return nats


def compute_reference_total(model, tokenizer, texts, window, stride=None):
    """Return the total nats of `texts`, each prefixed with the EOS token."""
    documents = [[tokenizer.eos_token_id, *tokenizer(text).input_ids] for text in texts]
    return sum(sum(compute_reference_nats(model, ids, window, stride or window // 2)) for ids in documents)


@torch.no_grad()
def compute_full_row_nats(model, rows):
    """Return the total nats of `rows` from the model's own logits, with one forward pass per row."""
    total = 0.0
    for ids in rows:
        output = model(torch.tensor([ids[:-1]]))
        logits = getattr(output, "logits", output)[0, 1 - len(ids) :]
        total += torch.nn.functional.cross_entropy(logits.double(), torch.tensor(ids[1:]), reduction="sum").item()
    return total
