import pytest
import torch
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

from ppl_callbacks import evaluate
from tests.support.plain import CustomHeadModel

WINDOW, HEAD_COUNT, BLOCK_SIZE = 1024, 4, 128
ROWS = torch.randint(1, 384, (2, WINDOW + 1), generator=torch.Generator().manual_seed(0)).tolist()
SLOPES = torch.linspace(0, 0.01, HEAD_COUNT)


def is_causal(row, head, query, key):
    return query >= key


def apply_alibi(score, row, head, query, key):
    return score - SLOPES[head] * (query - key)


def run_flex_attention(states, block_diagonal, attention=flex_attention):
    length = states.shape[2]
    if block_diagonal:  # expressed only in the block lists, which torch's unfused operator ignores
        blocks = torch.arange(-(-length // BLOCK_SIZE), dtype=torch.int32)
        counts, indices = torch.ones_like(blocks), blocks[:, None].repeat(1, len(blocks))
        block_lists = counts[None, None], indices[None, None]
        mask = BlockMask.from_kv_blocks(*block_lists, mask_mod=is_causal, seq_lengths=(length, length))
    else:
        mask = create_block_mask(is_causal, None, None, length, length, device="cpu")
    return attention(states, states, states, apply_alibi, mask)


def run_sdpa(states, block_diagonal):
    key = torch.arange(states.shape[2])
    query = key[:, None]
    is_masked = (query < key) | ((query // BLOCK_SIZE != key // BLOCK_SIZE) & block_diagonal)
    bias = (-SLOPES[:, None, None] * (query - key)).masked_fill(is_masked, -torch.inf)
    return scaled_dot_product_attention(states, states, states, bias)


def create_attention_model(attention, *options):
    def compute_logits(model, hidden):
        states = hidden.unflatten(-1, (HEAD_COUNT, -1)).transpose(1, 2)
        return model.lm_head(attention(states, *options).transpose(1, 2).flatten(2))

    model = CustomHeadModel(compute_logits)
    model.wpe = torch.nn.Embedding.from_pretrained(torch.randn(WINDOW, 16))
    return model


@pytest.mark.filterwarnings("error:flex_attention called without")
@pytest.mark.parametrize("block_diagonal", [False, True])
def test_eager_flex_attention_matches_sdpa_without_full_score_matrix(block_diagonal, monkeypatch):
    expected = evaluate(create_attention_model(run_sdpa, block_diagonal), ROWS, window=WINDOW)
    graphs, sizes, softmax = [], [], torch._safe_softmax
    compiled = torch.compile(flex_attention, backend=lambda graph, inputs: graphs.append(graph) or graph.forward)
    monkeypatch.setattr(
        torch, "_safe_softmax", lambda scores, dim: sizes.append(scores.numel()) or softmax(scores, dim)
    )
    result = evaluate(create_attention_model(run_flex_attention, block_diagonal, compiled), ROWS, window=WINDOW)
    assert result.nats == pytest.approx(expected.nats, rel=1e-6)
    assert not graphs and max(sizes) <= HEAD_COUNT * WINDOW**2 / 8


def test_missing_flex_operator_is_named_in_error(monkeypatch):
    monkeypatch.delattr("torch.nn.attention.flex_attention.flex_attention_hop")
    with pytest.raises(RuntimeError, match=r"version of torch has no torch\S+flex_attention_hop"):
        evaluate(CustomHeadModel(), [[1, 2, 3]])


def test_compiled_attention_is_not_recompiled_after_evaluation():
    graphs, states = [], torch.randn(1, HEAD_COUNT, 16, 4)
    compiled = torch.compile(flex_attention, backend=lambda graph, inputs: graphs.append(graph) or graph.forward)
    for _ in range(2):
        run_flex_attention(states, False, compiled)
        evaluate(create_attention_model(run_flex_attention, False, compiled), [ROWS[0][:40]], window=32)
    assert len(graphs) == 1
