"""Device selection, with torch's device queries mocked so that no accelerator is needed."""

from contextlib import contextmanager
from unittest.mock import Mock, patch

import pytest
import torch
import torch.distributed as dist

from ppl_callbacks import Monitor
from ppl_callbacks.cli.evaluate import _get_default_device
from tests.support import tiny
from tests.support.ranks import run_on_ranks

# For rank 1: the current device, the bytes allocated on each device, and the expected device.
DEVICE_CASES = [(0, [0, 0, 0], 1), (0, [512, 0, 10**9], 2), (2, [0, 0, 0], 2), (0, [0], 0), (0, [10**8, 2 * 10**8], 0)]


def _record_collective_devices(current_device, allocated_bytes):
    device_stack, used_devices, gather = [current_device], set(), dist.all_gather_object

    @contextmanager
    def use_device(index):
        device_stack.append(index)
        yield
        device_stack.pop()

    cuda_mocks = {
        "current_device": lambda: device_stack[-1],
        "device_count": lambda: len(allocated_bytes),
        "memory_allocated": allocated_bytes.__getitem__,
    }
    nccl_mocks = {"get_backend_config": lambda group: "cuda:nccl"}
    nccl_mocks["all_gather_object"] = lambda *args, **kwargs: (
        used_devices.add(device_stack[-1]) or gather(*args, **kwargs)
    )
    with patch.multiple(torch.cuda, device=use_device, **cuda_mocks), patch.multiple(dist, **nccl_mocks):
        Monitor(tiny.generate_texts(2), tiny.get_tokenizer(), window=16, every_n_steps=1).sync()
    return used_devices


def _run_device_cases():
    return [
        _record_collective_devices(current_device, allocated_bytes)
        for current_device, allocated_bytes, _ in DEVICE_CASES
    ]


def test_nccl_object_collectives_use_local_gpu():
    assert run_on_ranks(2, _run_device_cases)[1] == [{expected} for _, _, expected in DEVICE_CASES]


def test_cached_memory_is_released_only_after_baseline(monkeypatch, model, tokenizer, texts):
    monkeypatch.setattr(torch.cpu, "empty_cache", empty_cache := Mock(), raising=False)
    monitor = Monitor(texts, tokenizer, window=16, every_n_steps=1)
    for step in range(3):
        assert monitor.step(model, step) and empty_cache.call_count == 1


@pytest.mark.parametrize("expected", ["cuda", "mps", "cpu"])
def test_default_device_is_available_accelerator(expected, monkeypatch):
    accelerator = None if expected == "cpu" else torch.device(expected)
    monkeypatch.setattr(
        torch.accelerator, "current_accelerator", lambda check_available: check_available and accelerator
    )
    assert _get_default_device() == expected
