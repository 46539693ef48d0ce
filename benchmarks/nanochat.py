"""A small pre-training model in nanochat's style: rotary positions, QK norm, squared ReLU and a soft cap."""

import torch
from torch import Tensor, nn
from torch.nn import functional

HIDDEN_SIZE, HEAD_SIZE, LAYER_COUNT, VOCAB_SIZE, SOFT_CAP = 256, 64, 4, 32_768, 15


def apply_rms_norm(states: Tensor) -> Tensor:
    """Apply RMSNorm without learned weights."""
    return functional.rms_norm(states, states.shape[-1:])


def apply_rotary(states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Apply rotary position embeddings."""
    first, second = states.chunk(2, -1)
    return torch.cat([first * cos - second * sin, first * sin + second * cos], -1)


class Block(nn.Module):
    """A pre-norm transformer block."""

    def __init__(self) -> None:
        super().__init__()
        self.qkv, self.output = (nn.Linear(HIDDEN_SIZE, size * HIDDEN_SIZE, bias=False) for size in (3, 1))
        self.up = nn.Linear(HIDDEN_SIZE, 4 * HIDDEN_SIZE, bias=False)
        self.down = nn.Linear(4 * HIDDEN_SIZE, HIDDEN_SIZE, bias=False)

    def forward(self, hidden: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        query, key, value = self.qkv(apply_rms_norm(hidden)).unflatten(-1, (3, -1, HEAD_SIZE)).permute(2, 0, 3, 1, 4)
        query, key = (apply_rms_norm(apply_rotary(states, cos, sin)) for states in (query, key))
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        hidden = hidden + self.output(attended.transpose(1, 2).flatten(2))
        return hidden + self.down(self.up(apply_rms_norm(hidden)).relu().square())


class NanochatModel(nn.Module):
    """Maps ids `[B, T]` to soft-capped logits `[B, T, V]`."""

    def __init__(self) -> None:
        super().__init__()
        self.wte, self.lm_head = nn.Embedding(VOCAB_SIZE, HIDDEN_SIZE), nn.Linear(HIDDEN_SIZE, VOCAB_SIZE, bias=False)
        self.blocks = nn.ModuleList(Block() for _ in range(LAYER_COUNT))
        angles = torch.arange(2048)[:, None] * 10_000 ** -torch.linspace(0, 1, HEAD_SIZE // 2)
        self.cos, self.sin = nn.Buffer(angles.cos()), nn.Buffer(angles.sin())

    def forward(self, ids: Tensor) -> Tensor:
        hidden, length = apply_rms_norm(self.wte(ids)), ids.shape[1]
        for block in self.blocks:
            hidden = block(hidden, self.cos[:length], self.sin[:length])
        return SOFT_CAP * torch.tanh(self.lm_head(apply_rms_norm(hidden)).float() / SOFT_CAP)
