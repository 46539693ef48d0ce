"""`results_dir` contains the full passes of one run. Results of other runs are archived."""

import shutil
from pathlib import Path

import pytest

from ppl_callbacks import Monitor, Result
from tests.support import tiny
from tests.support.ranks import run_on_ranks
from tests.support.training import (
    HELDOUT,
    CrashInjector,
    InjectedCrash,
    compute_heldout_bpb,
    configure_checkpointing,
    create_ppl_callback,
    fit_with_framework,
    load_saved_model,
    set_logit_scale,
)


def load_saved_results(directory="results"):
    results = {file.name: Result.load(file) for file in Path(directory).glob("*.json")}
    assert all(name == f"step-{result.step}.json" for name, result in results.items())
    return {result.step: result for result in results.values()}


def load_saved_bpb(directory="results"):
    return {step: result.bpb for step, result in load_saved_results(directory).items()}


def run_monitor_steps(logit_scale_by_step, state_dict=None, data=HELDOUT, **options):
    monitor = Monitor(data, tiny.get_tokenizer(), window=16, every_n_steps=1, results_dir="results", **options)
    if state_dict is not None:
        monitor.load_state_dict(state_dict)
    for step, logit_scale in logit_scale_by_step.items():
        monitor.step(set_logit_scale(tiny.create_gpt2(name_or_path="team/tiny"), logit_scale), step)
    return monitor


def get_curve_bpb(monitor):
    return {point.step: point.bpb for point in monitor.curve}


@pytest.mark.parametrize("framework", ["hf", "lightning"])
def test_resumed_run_has_one_file_per_curve_point(framework):
    checkpoint_callbacks, settings, get_checkpoint_path = configure_checkpointing(framework, 4)
    with pytest.raises(InjectedCrash):
        fit_with_framework(
            framework,
            [create_ppl_callback(framework, results_dir="results"), CrashInjector(7), *checkpoint_callbacks],
            10,
            **settings,
        )
    interrupted_bpb = load_saved_bpb()
    callback, (checkpoint_callbacks, *_) = (
        create_ppl_callback(framework, results_dir="results"),
        configure_checkpointing(framework, 4),
    )
    fit_with_framework(framework, [callback, *checkpoint_callbacks], 10, resume=get_checkpoint_path(4), **settings)
    assert load_saved_bpb() == get_curve_bpb(callback.monitor) and sorted(load_saved_bpb()) == [0, 2, 4, 6, 8, 10]
    assert load_saved_bpb()[8] == pytest.approx(compute_heldout_bpb(load_saved_model(get_checkpoint_path(8))), rel=1e-6)
    assert load_saved_bpb("results/earlier-1") == {6: interrupted_bpb[6]}


def test_result_records_step_model_and_precision():
    monitor = run_monitor_steps({0: 1, 1: 2})
    for result in (load_saved_results()[1], monitor.result, run_monitor_steps({}, monitor.state_dict()).result):
        assert (result.step, result.model, result.precision) == (1, "team/tiny", "float32")


def test_results_of_other_run_are_archived():
    first = run_monitor_steps({0: 1, 1: 2, 2: 3})
    second = run_monitor_steps({0: 1, 1: 4})
    assert (load_saved_bpb("results/earlier-1"), load_saved_bpb()) == (get_curve_bpb(first), get_curve_bpb(second))
    resumed = run_monitor_steps({3: 5}, first.state_dict())  # `second` has replaced its files
    assert load_saved_bpb() == {step: get_curve_bpb(resumed)[step] for step in (0, 3)}
    assert load_saved_bpb("results/earlier-2") == {1: get_curve_bpb(second)[1]}


def test_estimates_are_not_saved():
    monitor = run_monitor_steps({0: 1, 1: 1.001, 2: 1.002}, data=tiny.generate_texts(400), tolerance=0.5)
    assert len(monitor.curve) == 3 and list(load_saved_results()) == [0]


def test_step_warns_when_results_dir_is_unwritable(capsys):
    monitor = run_monitor_steps({0: 1})
    shutil.rmtree("results")
    Path("results").touch()
    assert monitor.step(tiny.create_gpt2(), 1) and "Saving the held-out result failed" in capsys.readouterr().err


def test_invalid_results_dir_raises_before_training():
    with pytest.raises(ValueError, match="results_dir of 'heldout' and results_dir of 'other' would both write"):
        fit_with_framework(
            "hf",
            [
                create_ppl_callback("hf", results_dir="same"),
                create_ppl_callback("hf", name="other", results_dir="./same"),
            ],
            1,
        )
    with pytest.raises(ValueError, match="local or mounted"):
        create_ppl_callback("hf", results_dir="memory://results")
    Path("results").touch()
    with pytest.raises(FileExistsError):
        run_monitor_steps({})


def run_monitor_on_rank():
    return get_curve_bpb(run_monitor_steps({0: 1, 1: 2}))


def test_only_one_rank_writes_results():
    assert run_on_ranks(2, run_monitor_on_rank) == [load_saved_bpb()] * 2
    assert sorted(path.name for path in Path("results").iterdir()) == ["step-0.json", "step-1.json"]
