"""The Triton kernels without a GPU: run in Triton's interpreter, and compiled for real GPU targets."""

import importlib
import itertools
import math
import mmap
import sys

import pytest
import torch

from ppl_callbacks import Perplexity
from ppl_callbacks.loss import cross_entropy
from ppl_callbacks.loss.online_softmax import (
    IDENTITY_TRANSFORM,
    LinearTile,
    LogitTransform,
    OnlineSoftmaxState,
    Tile,
    accumulate_in_torch,
)
from tests.support.head import assert_nll_close, compute_reference_nll, create_head_inputs
from tests.support.ranks import run_python

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy warns about the infinite inputs
KERNEL_MODULE = "ppl_callbacks.loss.triton_kernels"


def unload_kernel_module():
    sys.modules.pop(KERNEL_MODULE, None)
    vars(sys.modules["ppl_callbacks.loss"]).pop("triton_kernels", None)


@pytest.fixture
def kernels(monkeypatch):
    """The interpreted kernel module, enabled for CPU tensors."""
    triton = pytest.importorskip("triton")
    from triton.runtime.interpreter import InterpretedFunction

    # Triton's own JIT functions were configured for compilation when it was imported.
    for module in (triton.language, triton.language.standard):
        for name, function in list(vars(module).items()):
            if isinstance(function, triton.JITFunction):
                monkeypatch.setattr(module, name, InterpretedFunction(function.fn))
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setattr(cross_entropy, "_KERNEL_DEVICE_TYPES", ("cpu",))
    monkeypatch.setattr(cross_entropy, "_is_kernel_valid", {})
    unload_kernel_module()
    yield importlib.import_module(KERNEL_MODULE)
    unload_kernel_module()


def score_logits(logits, targets):
    return cross_entropy.compute_chunked_nll(lambda chunk: logits[chunk].clone(), targets, len(targets))


@pytest.mark.parametrize(("scale", "cap"), [(1, None), (0.3, None), (1, 30.0), (2, 5000.0)])
@pytest.mark.parametrize("vocab_size", [1, 7, 2048, 4101])
def test_edge_case_logits_match_reference_across_two_tiles(kernels, vocab_size, scale, cap):
    torch.manual_seed(vocab_size)
    logits, targets = torch.randn(10, vocab_size) * 9, torch.full((10,), vocab_size - 1)
    targets[0] = vocab_size // 4
    logits[1, -1] = logits[2, -1] = logits[2, 0] = 50
    logits[3, :-1] = logits[4, -1] = logits[5] = -math.inf
    logits[6, 0] = logits[7, -1] = math.nan
    logits[8, 0] = logits[9, -1] = math.inf
    column_count = max(1, vocab_size * 2 // 3)
    for accumulate in (kernels.accumulate_tile, accumulate_in_torch):
        state = OnlineSoftmaxState.from_targets(targets, logits)
        for start in range(0, vocab_size, column_count):
            tile_logits = logits[:, start : start + column_count].clone()
            accumulate(state, Tile(tile_logits, start, transform=LogitTransform(scale, cap)))
        assert_nll_close(state.compute_scores(), compute_reference_nll(logits, targets, scale, cap))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_metric_uses_kernel_for_any_dtype_and_strides(kernels, dtype):
    logits, labels = torch.randn(37, 4, 2).to(dtype).permute(2, 1, 0), torch.randint(37, (2, 4))
    expected = compute_reference_nll(logits[:, :-1], labels[:, 1:])[0].mean().item()
    assert Perplexity(shift=True)(logits, labels).log().item() == pytest.approx(expected, rel=1e-6)
    assert list(cross_entropy._is_kernel_valid.values()) == [True]


def test_kernel_leaves_only_head_matmul_to_torch(kernels, monkeypatch):
    monkeypatch.setattr(cross_entropy, "get_tile_elements", lambda device: 1 << 9)
    hidden, weight, bias, targets = torch.randn(5, 8), torch.randn(128, 8), torch.randn(128), torch.randint(128, (5,))
    transform = LogitTransform(2.0, 5.0)
    expected = compute_reference_nll(hidden.double() @ weight.double().T + bias, targets, 2.0, 5.0)
    assert_nll_close(cross_entropy.compute_linear_nll(hidden, weight, bias, targets, transform), expected)
    monkeypatch.setattr(kernels, "accumulate_tile", lambda state, tile: None)
    with torch.profiler.profile(record_shapes=True) as profile:
        cross_entropy.compute_linear_nll(hidden, weight, bias, targets, transform)
    assert {event.name for event in profile.events() if [5, 64] in event.input_shapes} <= {"aten::resolve_conj"}


@pytest.mark.parametrize("large_stride_axis", range(3))
def test_kernel_supports_offsets_above_int32_range(kernels, large_stride_axis):
    memory = torch.frombuffer(mmap.mmap(-1, 2**32 + 4096), dtype=torch.float16)  # untouched pages are not allocated
    strides = [9, 3, 1]
    strides[large_stride_axis] = 2**30 + 27
    logits, targets = memory.as_strided((3, 3, 3), strides).copy_(torch.randn(3, 3, 3)), torch.randint(3, (3, 3))
    state = OnlineSoftmaxState.from_targets(targets, logits)
    kernels.accumulate_tile(state, Tile(logits))
    assert_nll_close(state.compute_scores(), [part.flatten() for part in compute_reference_nll(logits, targets)])


@pytest.mark.parametrize("failure", ["missing", "wrong result", "fails later"])
def test_kernel_failure_falls_back_to_torch_with_one_warning(kernels, failure, monkeypatch, capsys):
    logits, targets = torch.randn(3, 11), torch.tensor([0, 5, 10])
    accumulate = kernels.accumulate_tile
    if failure == "missing":
        unload_kernel_module()
        monkeypatch.setitem(sys.modules, "triton", None)
    elif failure == "wrong result":
        monkeypatch.setattr(
            kernels,
            "accumulate_tile",
            lambda state, tile: accumulate(state, tile._replace(transform=IDENTITY_TRANSFORM)),
        )
    else:
        score_logits(logits, targets)
        monkeypatch.setattr(kernels, "accumulate_tile", lambda state, tile: 1 / 0)
    for dtype, _ in itertools.product([torch.float32, torch.float64], range(2)):
        assert_nll_close(score_logits(logits.to(dtype), targets), compute_reference_nll(logits, targets))
    assert (
        not any(cross_entropy._is_kernel_valid.values()) and capsys.readouterr().err.count("falls back to torch") == 1
    )


def test_out_of_memory_does_not_disable_kernel(kernels, monkeypatch):
    def raise_out_of_memory(state, tile):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(kernels, "accumulate_tile", raise_out_of_memory)
    with pytest.raises(torch.OutOfMemoryError):
        cross_entropy.compute_nll(torch.zeros(1, 1, 2), torch.zeros(1, 1, dtype=torch.int64))
    assert not cross_entropy._is_kernel_valid


@pytest.fixture
def fused_head(kernels, monkeypatch):
    """The interpreted kernels, with the fused one selected for CPU tensors."""
    monkeypatch.setattr(cross_entropy, "should_fuse_linear", lambda hidden: True)
    monkeypatch.setattr(cross_entropy, "_VERIFICATION_VOCAB_SIZE", 259)  # the interpreter is slow
    return kernels


@pytest.mark.parametrize(
    ("row_count", "hidden_size", "vocab_size", "has_bias", "scale", "cap"),
    [
        (1, 1, 1, False, 1, None),
        (130, 70, 700, True, 0.3, None),
        (300, 64, 513, True, 2, 30.0),
        (9, 5, 256, False, 1, 5.0),
    ],
)
def test_fused_head_matches_float64(fused_head, monkeypatch, row_count, hidden_size, vocab_size, has_bias, scale, cap):
    monkeypatch.setattr(fused_head, "_MIN_PROGRAM_COUNT", 4)
    monkeypatch.setitem(fused_head.LINEAR_CONFIG, "GROUP_M", 2)
    hidden, weight, bias, targets = create_head_inputs(row_count, hidden_size, vocab_size, has_bias)
    expected = compute_reference_nll(
        hidden.double() @ weight.double().T + (0 if bias is None else bias), targets, scale, cap
    )
    assert_nll_close(
        cross_entropy.compute_linear_nll(hidden, weight, bias, targets, LogitTransform(scale, cap)), expected
    )
    assert cross_entropy._is_kernel_valid == {(LinearTile, hidden.device, torch.float32): True}


def test_fused_head_merges_chunks_of_cast_weight(fused_head, monkeypatch):
    monkeypatch.setattr(cross_entropy, "get_tile_elements", lambda device: 8 * 75)
    hidden, weight, bias, targets = create_head_inputs(40, 8, 400, has_bias=True)
    expected = compute_reference_nll(hidden.double() @ weight.half().double().T + bias, targets)
    assert_nll_close(
        cross_entropy.compute_linear_nll(hidden, weight.half(), bias, targets, IDENTITY_TRANSFORM), expected
    )
    assert list(cross_entropy._is_kernel_valid.values()) == [True]


def test_fused_head_falls_back_when_verification_fails(fused_head, monkeypatch, capsys):
    accumulate_linear_tile = fused_head.accumulate_linear_tile
    monkeypatch.setattr(
        fused_head,
        "accumulate_linear_tile",
        lambda state, tile: accumulate_linear_tile(state, tile._replace(bias=None)),
    )
    hidden, weight, bias, targets = create_head_inputs(5, 8, 40, has_bias=True)
    expected = compute_reference_nll(hidden.double() @ weight.double().T + bias, targets)
    for _ in range(2):
        assert_nll_close(cross_entropy.compute_linear_nll(hidden, weight, bias, targets, IDENTITY_TRANSFORM), expected)
    assert capsys.readouterr().err.count("Kernel verification expected") == 1


def test_fused_head_compiles_to_hopper_instructions(tmp_path, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    code = """
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from ppl_callbacks.loss.triton_kernels import LINEAR_CONFIG as config, linear_softmax_kernel as kernel

constants = {name: value for name, value in config.items() if name.isupper()}
types = dict.fromkeys(kernel.arg_names, "i32") | dict.fromkeys(constants, "constexpr") | {
    "hidden": "tensordesc<bf16[{BLOCK_M}, {BLOCK_K}]>".format(**config),
    "weight": "tensordesc<bf16[{BLOCK_N}, {BLOCK_K}]>".format(**config),
    "bias": "*bf16", "targets": "*i32", "partials": "*fp32", "scale": "fp32", "cap": "fp32",
}
options = {name: value for name, value in config.items() if name.islower()}
print(triton.compile(ASTSource(kernel, types, constants), GPUTarget("cuda", 90, 32), options).asm["ptx"])
"""
    ptx = run_python("-c", code)
    assert "wgmma.mma_async" in ptx and "cp.async.bulk.tensor" in ptx


def test_softmax_kernel_compiles_for_cuda_and_rocm(tmp_path, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    code = """
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from ppl_callbacks.loss.triton_kernels import BLOCK_SIZE, online_softmax_kernel

for target in (GPUTarget("cuda", 80, 32), GPUTarget("cuda", 90, 32), GPUTarget("hip", "gfx942", 64)):
    for logits_type, state_type, constants in [
        ("*fp32", "*fp32", {"column_stride": 1}),
        ("*bf16", "*fp32", {"bias": None}),
        ("*fp64", "*fp64", {"bias": None, "column_count": 1}),
    ]:
        constants["BLOCK_SIZE"] = BLOCK_SIZE
        types = dict.fromkeys(online_softmax_kernel.arg_names, "i32")
        types |= dict.fromkeys(["target_logits", "maxima", "sums"], state_type)
        types |= {"logits": logits_type, "bias": "*bf16", "targets": "*i64", "scale": "fp32", "cap": "fp32"}
        source = ASTSource(online_softmax_kernel, types | dict.fromkeys(constants, "constexpr"), constants)
        print(triton.compile(source, target=target).kernel[1:4].decode())
"""
    assert run_python("-c", code).split() == ["ELF"] * 9
