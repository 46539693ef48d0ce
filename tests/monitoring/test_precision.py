"""The model body is scored under the same autocast as in training, and the run overview reports it."""

import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState

from ppl_callbacks import Monitor
from tests.support import tiny
from tests.support.ranks import run_on_ranks
from tests.support.training import HELDOUT, WINDOW, create_hf_trainer, create_ppl_callback


def record_dtypes(model):
    """Return the sets that collect one layer's output dtypes, in training (True) and in evaluation (False)."""
    dtypes = {True: set(), False: set()}
    layer = model.model.layers[0].mlp.up_proj
    layer.register_forward_hook(lambda module, args, output: dtypes[module.training].add(output.dtype))
    return dtypes


def get_reported_precision(owner):
    return getattr(owner, "_monitor", owner).overview.setup.precision


def train_and_evaluate(model, data_parallel=False, **settings):
    dtypes, callback = record_dtypes(model), create_ppl_callback("hf")
    trainer = create_hf_trainer([callback], 2, model=model, save_strategy="no", **settings)
    if data_parallel:  # as on two GPUs; with none, DataParallel calls the module itself
        trainer.args._n_gpu = 2
    trainer.train()
    assert isinstance(trainer.model_wrapped, torch.nn.DataParallel) == data_parallel
    training_precision = get_reported_precision(callback)
    assert "eval_heldout_bpb" in trainer.evaluate() and get_reported_precision(callback) == training_precision
    assert dtypes[False] == dtypes[True]
    return trainer, training_precision, dtypes


@pytest.mark.parametrize("data_parallel", [False, True])
def test_trainer_bf16_evaluation_matches_training_precision(data_parallel):
    _, precision, dtypes = train_and_evaluate(tiny.create_llama(), data_parallel, bf16=True)
    assert precision == ("bfloat16 autocast" if dtypes[True] == {torch.bfloat16} else "float32")


def test_monitor_uses_autocast_of_accelerate_prepared_model():
    AcceleratorState._reset_state(True)
    model = Accelerator(cpu=True, mixed_precision="bf16").prepare(tiny.create_llama())
    AcceleratorState._reset_state(True)
    dtypes, monitor = record_dtypes(model), Monitor(HELDOUT, tiny.get_tokenizer(), window=WINDOW, every_n_steps=1)
    monitor.step(model, 1)
    assert dtypes[False] == {torch.bfloat16} and get_reported_precision(monitor) == "bfloat16 autocast"
    assert not torch.is_autocast_enabled("cpu")


def _train_with_deepspeed():
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # an optional extension that takes minutes to build
    config = {"zero_optimization": {"stage": 1}, "train_micro_batch_size_per_gpu": 2}
    config |= {"zero_allow_untested_optimizer": True, "torch_autocast": {"enabled": True, "dtype": "bfloat16"}}
    trainer, precision, dtypes = train_and_evaluate(
        tiny.create_llama(), deepspeed=config, optim="adamw_torch", ddp_backend="gloo"
    )
    monitor = Monitor(HELDOUT, tiny.get_tokenizer(), window=WINDOW, every_n_steps=1)
    monitor.step(trainer.model_wrapped, 1)
    return precision, get_reported_precision(monitor), dtypes[False]


def test_monitor_uses_deepspeed_torch_autocast():
    assert (
        run_on_ranks(2, _train_with_deepspeed, init=False)
        == [("bfloat16 autocast", "bfloat16 autocast", {torch.bfloat16})] * 2
    )
