"""Minimal language models that do not depend on transformers."""

import torch
from torch import nn

from tests.support.tiny import VOCAB_SIZE


class NanoGptModel(nn.Module):
    """Like nanoGPT, it returns only the last position unless `targets` is passed."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.wte, self.wpe = nn.Embedding(VOCAB_SIZE, 16), nn.Embedding(32, 16)
        self.lm_head = nn.Linear(16, VOCAB_SIZE)

    def compute_hidden_states(self, ids):
        return (self.wte(ids) + self.wpe(torch.arange(ids.shape[1]))).cumsum(1).tanh()

    def forward(self, ids, targets=None):
        if targets is None:
            return self.lm_head(self.compute_hidden_states(ids)[:, -1:]), None
        logits = self.lm_head(self.compute_hidden_states(ids))
        return logits, nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


class CustomHeadModel(NanoGptModel):
    """Computes its logits as `finish(model, hidden)`, so that a test can vary the head."""

    def __init__(self, finish=lambda model, hidden: model.lm_head(hidden)):
        super().__init__()
        self.finish = finish

    def forward(self, ids):
        return self.finish(self, self.compute_hidden_states(ids))
