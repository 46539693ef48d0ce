"""On real CUDA devices: the checks that the fake GPUs pass, and those that need real hardware."""

import warnings
from contextlib import contextmanager
from typing import ClassVar

import pytest
import torch

from ppl_callbacks import BitsPerByte, Evaluator, evaluate
from ppl_callbacks.loss import cross_entropy
from ppl_callbacks.loss.cross_entropy import compute_linear_nll
from ppl_callbacks.loss.online_softmax import LinearTile, LogitTransform
from tests.support import tiny, training
from tests.support.fake_gpu import get_sync_location
from tests.support.head import assert_nll_close, compute_reference_nll, create_head_inputs
from tests.support.plain import CustomHeadModel
from tests.test_device_path import SYNCING_OPERATIONS, DeviceChecks, find_syncing_operations, score_with_offset_logits

pytestmark = pytest.mark.cuda


class CudaGpus:
    """Implements the interface of `PretendGpus` on CUDA."""

    @property
    def devices(self):
        return tuple(f"cuda:{index}" for index in range(min(2, torch.cuda.device_count())))

    @contextmanager
    def record_syncs(self):
        locations = []

        def record_warning(message, *_):
            if "called a synchronizing CUDA operation" in str(message):
                locations.append(get_sync_location())

        with warnings.catch_warnings():
            warnings.simplefilter("always")
            warnings.showwarning = record_warning
            torch.cuda.set_sync_debug_mode("warn")
            try:
                yield locations
            finally:
                torch.cuda.set_sync_debug_mode("default")


class TestCuda(DeviceChecks):
    # In bf16 the model's body rounds differently than on the CPU.
    tolerance: ClassVar = {torch.float32: 1e-5, torch.bfloat16: 1e-2}

    def run_scenario(self, scenario, *arguments):
        return scenario(CudaGpus(), *arguments)

    def require_devices(self, device_count):
        if torch.cuda.device_count() < device_count:
            pytest.skip(f"needs {device_count} CUDA devices")


def test_cuda_syncs_on_same_operations_as_fake_gpus():
    assert find_syncing_operations(CudaGpus()) == SYNCING_OPERATIONS


@pytest.mark.parametrize(
    ("row_count", "hidden_size", "vocab_size", "transform", "dtype"),
    [
        (1, 1, 1, LogitTransform(), torch.bfloat16),
        (3001, 768, 50_257, LogitTransform(), torch.bfloat16),
        (300, 4096, 9001, LogitTransform(0.5, 30.0), torch.bfloat16),
        (130, 70, 700, LogitTransform(0.3), torch.float16),
    ],
)
def test_fused_head_matches_float64(row_count, hidden_size, vocab_size, transform, dtype):
    hidden, weight, bias, targets = create_head_inputs(row_count, hidden_size, vocab_size, has_bias=True)
    hidden, weight, bias = (tensor.to("cuda", dtype) for tensor in (hidden, weight, bias))
    if not cross_entropy.should_fuse_linear(hidden):
        pytest.skip("needs a Hopper GPU")
    expected = compute_reference_nll(
        hidden.double() @ weight.double().T + bias, targets.cuda(), transform.scale, transform.cap
    )
    assert_nll_close(compute_linear_nll(hidden, weight, bias, targets.cuda(), transform), expected, rtol=1e-5)
    assert cross_entropy._is_kernel_valid[LinearTile, hidden.device, dtype]


@pytest.mark.parametrize("attention", ["sdpa", "flex_attention"])
def test_compiled_blocks_match_eager_blocks(attention, tokenizer, texts):
    model = tiny.create_llama(hidden_size=64, attn_implementation=attention).cuda()
    evaluator = Evaluator(texts, tokenizer, window=16, compile=True)
    expected = evaluate(tiny.create_llama(hidden_size=64), texts, tokenizer, window=16)
    assert evaluator(model).nats == pytest.approx(expected.nats, rel=1e-5)
    assert evaluator.compiler.enabled and evaluator.compiler.seconds


def test_evaluate_preserves_cuda_rng_state(model, tokenizer, texts):
    def draw_and_forward(model, ids):
        torch.rand(1, device=ids.device)
        return model(ids)

    state = torch.cuda.get_rng_state()
    evaluate(model.cuda(), texts, tokenizer, window=16, forward=draw_and_forward)
    assert torch.equal(state, torch.cuda.get_rng_state())


def test_head_returns_float32_under_autocast():
    with torch.autocast("cuda", torch.bfloat16):
        expected, nats = score_with_offset_logits(CudaGpus(), None, torch.float32)
    assert nats == pytest.approx(expected, rel=1e-4)


def test_metric_matches_cpu_on_float16_logits(tokenizer):
    ids, metric = tiny.create_training_rows(), BitsPerByte(tokenizer)
    logits = CustomHeadModel()(ids).detach().half()
    expected = metric(logits, ids).item()
    assert metric.cuda()(logits.cuda(), ids.cuda()).item() == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("framework", ["lightning", "hf"])
def test_mixed_precision_training_score_matches_cpu(framework):
    settings = (
        {"use_cpu": False, "bf16": True}
        if framework == "hf"
        else {"accelerator": "cuda", "devices": 1, "precision": "bf16-mixed"}
    )
    run = training.fit_with_framework(framework, [training.create_ppl_callback(framework)], 4, **settings)
    assert run.curve[-1] == (4, pytest.approx(training.compute_heldout_bpb(run.model.cpu()), rel=1e-2))
