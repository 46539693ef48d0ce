"""After the first step, no failure in the callback ends a run."""

import io
import os
import sys

import pytest
import torch
import torch.distributed as dist
import transformers
from lightning.fabric.plugins import TorchCheckpointIO

from ppl_callbacks.monitoring.state import MonitorState
from ppl_callbacks.scoring import eval_loop
from ppl_callbacks.scoring.eval_loop import ProbeCache
from tests.support import tiny
from tests.support.ranks import run_on_ranks
from tests.support.training import (
    CSVLogger,
    LogitScaleSchedule,
    compute_heldout_bpb,
    configure_checkpointing,
    create_ppl_callback,
    fit_with_framework,
    load_saved_model,
)

pytestmark = pytest.mark.parametrize("framework", ["lightning", "hf"])
STAGES = ["mode", "probe", "scoring", "summary", "state_update", "save", "print", "log"]


class BrokenPipeStream(io.TextIOBase):
    def write(self, text):
        if "ppl_callbacks" in text:
            raise BrokenPipeError
        return len(text)


def inject_fault(stage, framework, model, is_active, patch):
    """Make `stage` of an evaluation fail whenever `is_active()`."""

    def patch_to_fail(owner, name, predicate=lambda *args, **kwargs: True, error=OSError):
        original = getattr(owner, name)

        def failing_wrapper(*args, **kwargs):
            if is_active() and predicate(*args, **kwargs):
                raise error(f"injected into {stage}")
            return original(*args, **kwargs)

        patch.setattr(owner, name, failing_wrapper)

    def match_eval_input(length):
        return lambda ids: not model.training and ids.shape[1] == length

    match stage, framework:
        case "mode", _:
            patch_to_fail(model, "train", lambda mode=True: not mode)
        case "probe", _:
            start_evaluation = ProbeCache.start_evaluation
            patch.setattr(ProbeCache, "start_evaluation", lambda *args: start_evaluation(*args) and not is_active())
            patch_to_fail(model.transformer.wte, "forward", match_eval_input(6), torch.OutOfMemoryError)
        case "scoring", _:
            patch_to_fail(model.transformer.wte, "forward", match_eval_input(16), RuntimeError)
        case "summary", _:
            patch_to_fail(eval_loop, "summarize_scores", error=MemoryError)
        case "state_update", _:
            patch_to_fail(MonitorState, "create_alerts", error=MemoryError)
        case "save", "hf":
            patch_to_fail(transformers.Trainer, "save_model", lambda _, path, **kwargs: "best" in path)
        case "save", _:
            patch_to_fail(TorchCheckpointIO, "save_checkpoint", lambda _, state, path, **kwargs: "best" in str(path))
        case "log", "hf":
            patch_to_fail(transformers.Trainer, "log", lambda _, logs, *args: "eval_heldout_bpb" in logs)
        case "log", _:
            patch_to_fail(CSVLogger, "log_metrics", lambda _, metrics, **kwargs: "eval/heldout_bpb" in metrics)
        case "print", _:
            patch.setattr(sys, "stdout", BrokenPipeStream())
            patch.setattr(sys, "stderr", BrokenPipeStream())


def _train_with_fault(framework, stage, faulty_rank=0):
    """Return the final weights of a run that improves at steps 2, 4 and 6, with a fault in `stage` at step 4."""
    model, steps_taken = tiny.create_gpt2(dropout=0.1), []
    model.register_forward_pre_hook(lambda module, _: steps_taken.append(1) if module.training else None)
    callback = create_ppl_callback(framework, patience=1, check_leaks=True)
    checkpoint_callbacks, settings, get_path = configure_checkpointing(framework, 4, f"out-{stage}")
    if framework == "lightning" and "WORLD_SIZE" in os.environ:
        settings |= {"devices": 2, "strategy": "ddp"}
    best_steps = []
    with pytest.MonkeyPatch.context() as patch:
        if stage and int(os.environ.get("RANK", 0)) == faulty_rank:
            inject_fault(stage, framework, model, lambda: len(steps_taken) == 4, patch)
        model.register_forward_pre_hook(
            lambda m, _: best_steps.append(callback.monitor.best_step) if m.training else None
        )
        run = fit_with_framework(
            framework, [callback, *checkpoint_callbacks] if stage else checkpoint_callbacks, 6, model=model, **settings
        )
    assert run.steps == 6 and os.path.exists(get_path(4))
    if stage:
        assert best_steps[4] == (4 if stage in ("print", "log") else 2)
        is_scored = stage in ("save", "print", "log")
        assert [point.step for point in callback.monitor.curve] == ([0, 2, 4, 6] if is_scored else [0, 2, 6])
        assert compute_heldout_bpb(load_saved_model(callback.best_model_path)) == pytest.approx(
            callback.monitor.best_value, rel=1e-6
        )
        assert not [name for name in os.listdir(f"out-{stage}") if name.startswith("_")]
    return torch.cat([weight.detach().flatten() for weight in model.parameters()]).tolist()


@pytest.mark.parametrize("stage", STAGES)
def test_fault_at_any_stage_leaves_weights_unchanged(framework, stage, capsys):
    assert _train_with_fault(framework, stage) == _train_with_fault(framework, None)
    assert (f"injected into {stage}" in capsys.readouterr().err) == (stage != "print")


def _check_each_stage_on_one_rank(framework):
    _train_with_fault(framework, None)  # the run that starts the process group draws different random numbers
    expected = _train_with_fault(framework, None)
    for stage in STAGES:  # only the first rank writes and logs
        assert (
            _train_with_fault(framework, stage, faulty_rank=int(stage not in ("save", "print", "log"))) == expected
        ), stage
    return dist.get_world_size()


def test_fault_on_one_of_two_ranks_leaves_weights_unchanged(framework):
    assert run_on_ranks(2, _check_each_stage_on_one_rank, framework, init=False) == [2, 2]


def test_unscorable_model_raises_before_first_step_without_baseline(framework):
    model = tiny.create_gpt2()
    with pytest.raises(ValueError, match="context limit"):
        fit_with_framework(framework, [create_ppl_callback(framework, window=65, on_start=False)], 4, model=model)
    assert all(map(torch.equal, model.parameters(), tiny.create_gpt2().parameters()))


def test_nan_stops_run_with_max_regression(framework):
    callback = create_ppl_callback(framework, max_regression=100)
    assert fit_with_framework(framework, [LogitScaleSchedule(1, 1, float("nan")), callback], 20, lr=0).steps == 4
    assert callback.monitor.best_step == 2


def _count_leaked_documents(framework, resume):
    rows = tiny.create_training_rows(8)
    data = [tiny.get_tokenizer().decode(row) for row in rows]
    callback = create_ppl_callback(framework, data, every_n_steps=100, check_leaks=True, leak_ngram=8)
    checkpoint_callbacks, settings, get_path = configure_checkpointing(framework, 2)
    settings |= {"devices": 2, "strategy": "ddp"} if framework == "lightning" else {}
    rows = tiny.create_training_rows(8, seed=77) if resume else rows
    fit_with_framework(
        framework, [callback, *checkpoint_callbacks], 3, rows=rows, resume=resume and get_path(2), **settings
    )
    return len(callback.monitor.overlap.documents)


def test_checkpoint_between_evaluations_stores_leaks_of_all_ranks(framework):
    assert run_on_ranks(2, _count_leaked_documents, framework, None, init=False) == [8, 8]
    assert run_on_ranks(2, _count_leaked_documents, framework, True, init=False) == [8, 8]
