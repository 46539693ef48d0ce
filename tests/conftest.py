import os
from pathlib import Path

os.environ.update(
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    WANDB_SILENT="true",
    WANDB_CONSOLE="off",
    HF_HUB_DISABLE_TELEMETRY="1",
    TOKENIZERS_PARALLELISM="false",
    PYTHONPATH=str(Path(__file__).parents[1]),  # for the processes that tests start
    OMP_NUM_THREADS="1",
)

import pytest
import torch

from tests.support import tiny
from tests.support.deprecations import forbid_deprecations

if not torch.cuda.is_available() and hasattr(torch.compiler, "set_default_backend"):  # absent from `make gpu`'s torch
    torch.compiler.set_default_backend("aot_eager")  # Inductor takes 20 s to build each model's C++


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    with forbid_deprecations():
        return (yield)


@pytest.fixture(autouse=True)
def isolated_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("WANDB_CACHE_DIR", "WANDB_DATA_DIR", "WANDB_CONFIG_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "wandb-home"))
    monkeypatch.delenv("ACCELERATE_MIXED_PRECISION", raising=False)


@pytest.fixture
def tokenizer():
    return tiny.get_tokenizer()


@pytest.fixture
def model():
    return tiny.create_gpt2()


@pytest.fixture
def texts():
    return tiny.generate_texts(12, seed=1)
