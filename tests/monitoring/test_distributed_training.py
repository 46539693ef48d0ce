"""Sharded and multi-process training through the real trainers."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from accelerate.state import AcceleratorState, DistributedType, PartialState
from lightning.pytorch.strategies import FSDPStrategy, ModelParallelStrategy
from schedulefree import AdamWScheduleFree
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy

from ppl_callbacks import Monitor
from ppl_callbacks.models.eval_context import use_optimizer_eval_weights
from tests.monitoring.test_precision import get_reported_precision, record_dtypes
from tests.scoring.test_ranks import ColwiseParallel, apply_fsdp2, apply_tensor_parallel, count_local_parameters
from tests.support import tiny, training
from tests.support.ranks import find_free_port, run_on_ranks
from tests.support.training import (
    TinyLightningModule,
    compute_heldout_bpb,
    create_ppl_callback,
    fit_hf,
    fit_lightning,
    load_saved_model,
)

UNSHARDED_SIZE = count_local_parameters(tiny.create_llama())


class CpuFSDP(FSDPStrategy):
    """Lightning's FSDP1 requires a GPU index; FSDP itself takes a CPU device."""

    def _setup_model(self, model):
        policy = torch.distributed.fsdp.wrap.ModuleWrapPolicy([type(model.lm.model.layers[0])])
        return FullyShardedDataParallel(
            model, auto_wrap_policy=policy, device_id=torch.device("cpu"), use_orig_params=True
        )

    def lightning_module_state_dict(self):
        return self.model.state_dict()  # offloading to the CPU from the CPU crashes FSDP1

    def optimizer_state(self, optimizer):
        return {}


class ShardedModule(TinyLightningModule):
    def configure_model(self):
        mesh = self.device_mesh
        if mesh is not None and mesh["tensor_parallel"].size() > 1:
            apply_tensor_parallel(
                self.lm, mesh["tensor_parallel"], ColwiseParallel(output_layouts=torch.distributed.tensor.Replicate())
            )
        if mesh is not None and mesh["data_parallel"].size() > 1:
            apply_fsdp2(self.lm, mesh=mesh["data_parallel"])

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=self.lr, foreach=False)


def _train_lightning(layout):
    sizes = {"fsdp2": (2, 1), "tp": (1, 2)}
    strategy = (
        CpuFSDP() if layout == "fsdp1" else ModelParallelStrategy(*sizes[layout], save_distributed_checkpoint=False)
    )
    module, callback = ShardedModule(tiny.create_llama()), create_ppl_callback("lightning", batch_tokens=48)
    fit_lightning([callback], 4, module=module, devices=2, strategy=strategy)
    return count_local_parameters(module), callback.monitor.curve, callback.monitor.best_value, callback.best_model_path


def assert_outcomes_match(outcomes, best_model, is_sharded=True):
    size, curve, best, _ = outcomes[0]
    assert all(outcome[1:] == outcomes[0][1:] for outcome in outcomes)
    assert (size < UNSHARDED_SIZE) == is_sharded and [point.step for point in curve] == [0, 2, 4]
    assert [curve[0].bpb, best] == pytest.approx(
        [compute_heldout_bpb(tiny.create_llama()), compute_heldout_bpb(best_model)], rel=1e-6
    )


@pytest.mark.parametrize("layout", ["fsdp1", "fsdp2", "tp"])
def test_lightning_sharded_run_saves_scored_weights(layout):
    outcomes = run_on_ranks(2, _train_lightning, layout, init=False)
    module = TinyLightningModule(tiny.create_llama())
    module.load_state_dict(torch.load(outcomes[0][3], weights_only=True)["state_dict"])
    assert_outcomes_match(outcomes, module.lm)


def _train_hf_fsdp2():
    from transformers.distributed import DistributedConfig

    config = DistributedConfig(fsdp_size=2)
    model = transformers.AutoModelForCausalLM.from_pretrained("start", distributed_config=config)
    callback = create_ppl_callback("hf", batch_tokens=48)
    fit_hf([callback], 4, model=model, save_only_model=True)
    return count_local_parameters(model), callback.monitor.curve, callback.monitor.best_value, callback.best_model_path


def test_hf_fsdp2_run_saves_scored_weights():
    tiny.create_llama().save_pretrained("start")
    outcomes = run_on_ranks(2, _train_hf_fsdp2)
    assert_outcomes_match(outcomes, load_saved_model(outcomes[0][3]))


def _train_accelerate_fsdp2():
    # Accelerate enables FSDP only for a GPU distributed type, so set the state that it would have on a GPU.
    original_init = AcceleratorState.__init__

    def init_with_fsdp(state, *args, fsdp_plugin=None, **kwargs):
        original_init(state, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin is not None:
            state.distributed_type, state.fsdp_plugin = DistributedType.FSDP, fsdp_plugin
            PartialState._shared_state["distributed_type"] = DistributedType.FSDP

    AcceleratorState.__init__ = init_with_fsdp
    config = {"version": 2, "fsdp_version": 2, "state_dict_type": "SHARDED_STATE_DICT", "reshard_after_forward": True}
    os.environ.update(FSDP_VERSION="2", FSDP_STATE_DICT_TYPE="SHARDED_STATE_DICT")  # as `accelerate launch` does
    model, callback = tiny.create_llama(), create_ppl_callback("hf", batch_tokens=48)
    dtypes = record_dtypes(model)
    run = fit_hf([callback], 4, model=model, fsdp=True, fsdp_config=config, bf16=True, ddp_backend="gloo")
    assert run.trainer.accelerator.is_fsdp2
    assert "SHARDED" in str(run.trainer.accelerator.state.fsdp_plugin.state_dict_type)
    assert "eval_heldout_bpb" in run.trainer.evaluate()
    assert dtypes[False] == dtypes[True] and get_reported_precision(callback) == "float32"
    return count_local_parameters(model), callback.monitor.curve, callback.monitor.best_value, callback.best_model_path


def test_accelerate_fsdp2_saves_full_best_with_sharded_checkpoints():
    # The patched state has no FSDP mixed precision policy, so bf16=True trains in float32.
    outcomes = run_on_ranks(2, _train_accelerate_fsdp2, init=False)
    assert_outcomes_match(outcomes, load_saved_model(outcomes[0][3]))


def _check_fsdp1_schedule_free(strategy, use_orig_params):
    def run_loop(monitoring):
        model = FullyShardedDataParallel(
            tiny.create_llama(),
            sharding_strategy=strategy,
            device_id=torch.device("cpu"),
            use_orig_params=use_orig_params,
        )
        optimizer, losses = AdamWScheduleFree(model.parameters(), lr=1e-2), []
        monitor = Monitor(training.HELDOUT, tiny.get_tokenizer(), window=training.WINDOW, every_n_steps=1)
        optimizer.train()
        for step, row in enumerate(tiny.create_training_rows()[:4], 1):
            loss = model(row[None], labels=row[None]).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
            if monitoring == "after validation":
                with torch.no_grad():
                    model(row[None])
            if monitoring:
                with use_optimizer_eval_weights([optimizer]):
                    monitor.step(model, step)
        return losses, monitor.curve

    (expected_losses, _), (actual_losses, curve) = run_loop(False), run_loop(True)
    assert (
        actual_losses == expected_losses
        and len(curve) == 4
        and run_loop("after validation") == (expected_losses, curve)
    )


@pytest.mark.parametrize(
    ("strategy", "use_orig_params"), [(ShardingStrategy.FULL_SHARD, False), (ShardingStrategy.SHARD_GRAD_OP, True)]
)
def test_fsdp1_neither_trains_nor_scores_on_stale_weights(strategy, use_orig_params):
    run_on_ranks(2, _check_fsdp1_schedule_free, strategy, use_orig_params)


def _train_deepspeed(stage):
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # an optional extension that takes minutes to build
    config = {"zero_optimization": {"stage": stage}, "train_micro_batch_size_per_gpu": 2}
    config["zero_allow_untested_optimizer"] = True
    if stage == 3:
        config["zero_optimization"]["stage3_param_persistence_threshold"] = 0
    callback = create_ppl_callback("hf", batch_tokens=48)
    run = fit_hf([callback], 4, model=tiny.create_llama(), deepspeed=config, optim="adamw_torch", ddp_backend="gloo")
    assert run.trainer.model_wrapped.zero_optimization_stage() == stage
    return (
        count_local_parameters(run.model),
        callback.monitor.curve,
        callback.monitor.best_value,
        callback.best_model_path,
    )


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_deepspeed_run_saves_scored_weights(stage):
    outcomes = run_on_ranks(2, _train_deepspeed, stage, init=False)
    assert_outcomes_match(outcomes, load_saved_model(outcomes[0][3]), is_sharded=stage == 3)


def test_ddp_spawn_returns_results_to_parent():
    callback = create_ppl_callback("lightning")
    run = fit_lightning([callback], 4, devices=2, strategy="ddp_spawn", logger=training.CSVLogger(".", version=0))
    assert run.evaluated_steps == [0, 2, 4] and run.curve[-1][1] == pytest.approx(
        compute_heldout_bpb(run.model), rel=1e-6
    )
    assert [point.step for point in callback.monitor.curve] == [0, 2, 4]
    assert compute_heldout_bpb(load_saved_model(callback.best_model_path)) == pytest.approx(
        callback.monitor.best_value, rel=1e-6
    )


@pytest.mark.parametrize("framework", ["lightning", "hf"])
def test_two_torchrun_nodes_agree_on_best(framework):
    command = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    command += ["--master-addr=127.0.0.1", f"--master-port={find_free_port()}"]
    nodes = [subprocess.Popen([*command, f"--node-rank={node}", "-m", __name__, framework]) for node in range(2)]
    try:
        assert [node.wait(240) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.terminate()
    (size, best, path), second_outcome = (json.loads(Path(f"node{node}.json").read_text()) for node in range(2))
    assert (
        second_outcome == [size, best, path]
        and size == 2
        and best == pytest.approx(compute_heldout_bpb(load_saved_model(path)), rel=1e-6)
    )


if __name__ == "__main__":
    node_callback = create_ppl_callback(sys.argv[1])
    training.fit_with_framework(
        sys.argv[1], [node_callback], 4, **({} if sys.argv[1] == "hf" else {"num_nodes": 2, "strategy": "ddp"})
    )
    outcome = [torch.distributed.get_world_size(), node_callback.monitor.best_value, node_callback.best_model_path]
    Path(f"node{torch.distributed.get_rank()}.json").write_text(json.dumps(outcome))
    torch.distributed.barrier()
    os._exit(0)  # as `run_on_ranks` does: gloo's threads can abort a process while its interpreter shuts down
