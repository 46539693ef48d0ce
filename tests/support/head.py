"""Inputs and a float64 reference for the LM head's kernels."""

import math

import torch


def create_head_inputs(row_count, hidden_size, vocab_size, has_bias):
    """Return hidden states, a non-contiguous weight, a bias and targets, of which about half are the top-1 token."""
    torch.manual_seed(row_count)
    hidden, weight = torch.randn(row_count, hidden_size), torch.randn(hidden_size, vocab_size).T * 2 / hidden_size**0.5
    targets = torch.where(
        torch.rand(row_count) < 0.5, (hidden @ weight.T).argmax(1), torch.randint(vocab_size, (row_count,))
    )
    return hidden, weight, torch.randn(vocab_size) if has_bias else None, targets


def compute_reference_nll(logits, targets, scale=1, cap=None):
    """Return each target's nats in float64, and whether it is the unique top-1 token."""
    logits = scale * logits.double()
    logits = cap * torch.tanh(logits / cap) if cap else logits
    target_logits = logits.gather(-1, targets[..., None])[..., 0]
    other_logits = logits.scatter(-1, targets[..., None], -math.inf)
    nats = -logits.log_softmax(-1).gather(-1, targets[..., None])[..., 0]
    return nats, (target_logits > other_logits.amax(-1)) & ~nats.isnan()


def assert_nll_close(actual, expected, rtol=2e-6):
    """Assert that two pairs of nats and top-1 flags match."""
    torch.testing.assert_close(actual[0].double(), expected[0].double(), rtol=rtol, atol=1e-5, equal_nan=True)
    assert actual[1].tolist() == expected[1].tolist()
