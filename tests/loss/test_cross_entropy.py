import pytest
import torch

from benchmarks.timing import measure_peak_mib
from ppl_callbacks.loss import cross_entropy, online_softmax
from ppl_callbacks.loss.online_softmax import IDENTITY_TRANSFORM


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("row_count", [1, 64, 65, 96, 333, 1100])
def test_linear_nll_matches_float64_cross_entropy(row_count, dtype):
    torch.manual_seed(row_count)
    hidden, bias = torch.randn(row_count, 320).to(dtype), torch.randn(4500).to(dtype)
    weight = (torch.randn(320, 4500) / 4).to(dtype).T
    logits = hidden.double() @ weight.double().T + bias.double()
    targets = torch.where(torch.rand(row_count) < 0.5, logits.argmax(1), torch.randint(4500, (row_count,)))
    nats, hits = cross_entropy.compute_linear_nll(hidden, weight, bias, targets, IDENTITY_TRANSFORM)
    expected = torch.nn.functional.cross_entropy(logits, targets, reduction="none")
    torch.testing.assert_close(nats.double(), expected, rtol=1e-5, atol=1e-5)
    is_float32_tie = logits.topk(2).values.diff()[:, 0].abs() < 1e-5
    assert is_float32_tie.sum() <= 1 and ((hits == (logits.argmax(1) == targets)) | is_float32_tie).all()


def test_row_padding_limits_onednn_shape_count():
    hidden, weight, targets = torch.randn(600, 8), torch.randn(50, 8), torch.zeros(600, dtype=torch.int64)
    with torch.profiler.profile(record_shapes=True) as profile:
        for row_count in range(300, 600, 3):
            cross_entropy.compute_linear_nll(hidden[:row_count], weight, None, targets[:row_count], IDENTITY_TRANSFORM)
    assert 0 < len({str(event.input_shapes[:2]) for event in profile.events() if event.name == "aten::conv2d"}) <= 10


def test_linear_nll_peak_memory_is_one_tile():
    hidden, weight, targets = torch.randn(2048, 32), torch.randn(20_000, 32), torch.zeros(2048, dtype=torch.int64)
    tile_mib = 4 * cross_entropy.get_tile_elements(hidden.device) / 2**20
    assert (
        measure_peak_mib(
            lambda: cross_entropy.compute_linear_nll(hidden, weight, None, targets, IDENTITY_TRANSFORM), "cpu"
        )
        < 1.5 * tile_mib
    )


def profile_operators(function):
    with torch.profiler.profile(record_shapes=True) as profile:
        function()
    return profile.events()


def test_fp32_logits_use_mm_when_onednn_is_disabled():
    hidden, weight = torch.randn(128, 8), torch.randn(50, 8)
    with torch.backends.mkldnn.flags(enabled=False):
        names = {
            event.name for event in profile_operators(lambda: online_softmax.compute_fp32_logits(hidden, weight, None))
        }
    assert "aten::mm" in names and "aten::conv2d" not in names


def test_linear_nll_casts_weight_once_per_batch(monkeypatch):
    monkeypatch.setattr(cross_entropy, "get_tile_elements", lambda device: 1 << 12)
    hidden, weight, targets = torch.randn(300, 7), torch.randn(200, 7).bfloat16(), torch.zeros(300, dtype=torch.int64)
    events = profile_operators(
        lambda: cross_entropy.compute_linear_nll(hidden, weight, None, targets, IDENTITY_TRANSFORM)
    )
    shapes = [event.input_shapes[0] for event in events if event.name == "aten::_to_copy"]
    assert sum(shape[0] for shape in shapes if shape[1:] == [7]) == len(weight)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_unsupported_16_bit_matmul_falls_back_to_float32(dtype):
    """The CPU does not support `out_dtype`, and neither does a T4."""
    hidden, weight = torch.randn(5, 64).to(dtype), torch.randn(9, 64).to(dtype)
    expected = (hidden.double() @ weight.double().T).float()
    torch.testing.assert_close(online_softmax.compute_fp32_logits(hidden, weight, None), expected)


def test_large_nll_does_not_depend_on_logaddexp(monkeypatch):
    monkeypatch.setattr(torch, "logaddexp", lambda a, b: (a.exp() + b.exp()).log())  # as on MPS
    nats, _ = cross_entropy.compute_chunked_nll(lambda _: torch.tensor([[0.0, 500], [40, 0]]), torch.tensor([0, 0]), 2)
    assert nats.tolist() == pytest.approx([500, 4.248354e-18], rel=1e-5, abs=0)
