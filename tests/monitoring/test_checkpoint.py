"""The callback leaves the user's checkpoints unchanged, and its best checkpoint reproduces `best_value`."""

import json
import os
import random
import shutil
import signal
from contextlib import chdir, suppress
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers
from fsspec.implementations.local import LocalFileSystem
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint

from ppl_callbacks import evaluate
from tests.support import tiny, training
from tests.support.ranks import run_on_ranks
from tests.support.training import (
    CrashInjector,
    InjectedCrash,
    LogitScaleSchedule,
    compute_heldout_bpb,
    configure_checkpointing,
    create_ppl_callback,
    fit_with_framework,
    load_saved_model,
)

pytestmark = pytest.mark.parametrize("framework", ["lightning", "hf"])
KEY = "eval/heldout_bpb"


def train_with_schedule(
    framework, callback, scales, steps, *, save_interval=2, directory="out", limit=None, crash_step=None, resume=None
):
    checkpoint_callbacks, settings, _ = configure_checkpointing(framework, save_interval, directory, limit)
    callbacks = [
        LogitScaleSchedule(*scales),
        CrashInjector(crash_step),
        *filter(None, [callback]),
        *checkpoint_callbacks,
    ]
    with suppress(InjectedCrash):
        fit_with_framework(framework, callbacks, steps, lr=0, resume=resume, **settings)
    return callback


def get_checkpoint_path(framework, step, directory="out"):
    return configure_checkpointing(framework, 1, directory)[2](step)


def read_logit_scales(directory):
    """Return the logit scale of each model in `directory`, by file name."""
    paths = (path for path in Path(directory).iterdir() if path.suffix != ".json")
    return {path.name: load_saved_model(path).transformer.ln_f.weight[0].item() for path in paths}


def assert_best_reproduces_score(callback, step=None):
    assert compute_heldout_bpb(load_saved_model(callback.best_model_path)) == pytest.approx(
        callback.monitor.best_value, rel=1e-6
    )
    assert step in (None, callback.monitor.best_step)


@pytest.mark.parametrize("seed", range(14))
def test_random_run_keeps_user_checkpoints_and_one_correct_best(framework, seed):
    rng = random.Random(seed)
    steps, minimum_step = rng.randint(7, 12), rng.randint(1, 12)
    noise = [rng.uniform(1, 5) for _ in range(steps)]
    scales = rng.choice(
        [noise, sorted(noise), sorted(noise)[::-1], [1 + abs(i - minimum_step) / 3 for i in range(steps)]]
    )
    eval_interval, save_interval, limit = rng.randint(1, 4), rng.choice([1, 2, 3, None]), rng.choice([None, 1, 2, 3])
    crash_step, resume_fraction = rng.randint(3, steps - 1), rng.random()
    resume_directory = rng.choice(["out", "out", "new"])

    def train_segment(callback, directory, crash_step=None, resume=None):
        callbacks = [LogitScaleSchedule(*scales), CrashInjector(crash_step), *filter(None, [callback])]
        if framework == "hf":
            strategy = {"save_steps": save_interval} if save_interval else {"save_strategy": "epoch"}
            settings = {"output_dir": directory, "save_total_limit": limit, **strategy}
        else:
            ranking_settings = {"monitor": "step", "mode": "max", "save_top_k": limit or -1, "save_last": seed % 2 == 0}
            callbacks.append(ModelCheckpoint(directory, every_n_train_steps=save_interval, **ranking_settings))
            settings = {}
        with suppress(InjectedCrash):
            fit_with_framework(
                framework, callbacks, steps, lr=0, resume=resume, rows=tiny.create_training_rows(6), **settings
            )
        if callback and callback.monitor.best_step is not None:
            assert_best_reproduces_score(callback)

    def train_and_resume(working_directory, create_callback):
        os.mkdir(working_directory)
        with chdir(working_directory):
            train_segment(create_callback(), "out", crash_step)
            checkpoint_names = sorted(name for name in read_logit_scales("out") if "best" not in name)
            train_segment(
                callback := create_callback(),
                resume_directory,
                resume=f"out/{checkpoint_names[int(resume_fraction * len(checkpoint_names))]}",
            )
            return callback, {
                directory: read_logit_scales(directory)
                for directory in ("out", resume_directory)
                if os.path.isdir(directory)
            }

    callback, monitored = train_and_resume(
        "monitored", lambda: create_ppl_callback(framework, every_n_steps=eval_interval)
    )
    _, unmonitored = train_and_resume("unmonitored", lambda: None)
    for directory, saved_scales in monitored.items():
        user_scales = {name: value for name, value in saved_scales.items() if "best" not in name}
        assert user_scales == unmonitored.get(directory, {})
        assert sum("best" in name for name in saved_scales) <= 1
    evaluated_steps = [step for step in range(1, steps + 1) if step % eval_interval == 0 or step == steps]
    assert callback.monitor.best_step == min(evaluated_steps, key=lambda step: scales[step - 1])


def test_best_record_stores_step_value_and_fingerprint(framework):
    callback = train_with_schedule(framework, create_ppl_callback(framework), [3, 3, 1, 1, 2], 6)
    (record,) = (json.loads(path.read_text()) for path in Path("out").rglob("best-*.json"))
    monitor = callback.monitor
    assert (record["step"], record["value"], record["fingerprint"]) == (
        4,
        monitor.best_value,
        monitor.result.fingerprint,
    )
    if framework == "hf":
        assert callback.best_model_path == "out/best-heldout"
        assert transformers.AutoTokenizer.from_pretrained("out/best-heldout").vocab == tiny.get_tokenizer().vocab
        assert not list(Path("out/best-heldout").glob("optimizer*"))


def test_save_best_false_saves_nothing(framework):
    callback = train_with_schedule(framework, create_ppl_callback(framework, save_best=False), [3, 2, 1], 4)
    assert (callback.best_model_path, callback.monitor.best_step) == (None, 4) and len(read_logit_scales("out")) == 2


def test_resume_keeps_best_saved_after_checkpoint(framework):
    train_with_schedule(framework, create_ppl_callback(framework, every_n_steps=1), [3, 2, 1], 9, crash_step=3)
    resumed = train_with_schedule(
        framework, create_ppl_callback(framework, every_n_steps=1), [4], 4, resume=get_checkpoint_path(framework, 2)
    )
    assert_best_reproduces_score(resumed, 3)


def test_resume_finds_best_in_moved_directory(framework):
    train_with_schedule(framework, create_ppl_callback(framework), [1, 1, 2], 4)
    shutil.move("out", "moved")
    resumed = train_with_schedule(
        framework,
        create_ppl_callback(framework),
        [3],
        6,
        directory="moved",
        resume=get_checkpoint_path(framework, 4, "moved"),
    )
    assert_best_reproduces_score(resumed, 2)


def test_resume_replaces_deleted_best(framework, capsys):
    path = train_with_schedule(framework, create_ppl_callback(framework), [1, 1, 2], 4).best_model_path
    LocalFileSystem().rm(path, recursive=True)
    assert_best_reproduces_score(
        train_with_schedule(
            framework, create_ppl_callback(framework), [3], 6, resume=get_checkpoint_path(framework, 4)
        ),
        6,
    )
    assert "are gone" in capsys.readouterr().err


def read_files(directory="out"):
    return {str(path): path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def remove_manifest():
    """Rewrite the record as earlier releases wrote it."""
    (path,) = Path("out").rglob("best-*.json")
    record = json.loads(path.read_text())
    path.write_text(json.dumps({key: value for key, value in record.items() if key not in ("path", "files")}))


@pytest.mark.parametrize("has_manifest", [True, False])
@pytest.mark.parametrize("action", ["copy", "rename"])
@pytest.mark.parametrize(("later_scale", "best_step"), [(1, 6), (4, 2)])
def test_resume_keeps_copy_or_rename_of_best(framework, action, has_manifest, later_scale, best_step):
    path = train_with_schedule(framework, create_ppl_callback(framework), [2, 2, 3], 4).best_model_path
    if not has_manifest:
        remove_manifest()
    transfer = partial(getattr(LocalFileSystem(), "copy" if action == "copy" else "mv"), recursive=True)
    if framework == "hf":
        transfer(path, "out/release-keep")
    else:
        for suffix in ("", ".json"):
            transfer(path + suffix, f"out/best-heldout-keep.ckpt{suffix}")
        shutil.copy("out/best-heldout-keep.ckpt.json", "out/keep.json")
    expected = {name: content for name, content in read_files().items() if "keep" in name}
    assert_best_reproduces_score(
        train_with_schedule(
            framework, create_ppl_callback(framework), [later_scale], 6, resume=get_checkpoint_path(framework, 4)
        ),
        best_step,
    )
    assert len(expected) > 1 and expected.items() <= read_files().items()


@pytest.mark.parametrize("has_manifest", [True, False])
def test_resume_keeps_files_added_to_best(framework, has_manifest):
    path = train_with_schedule(framework, create_ppl_callback(framework), [2, 2, 3], 4).best_model_path
    if not has_manifest:
        remove_manifest()
    directory = Path(path if framework == "hf" else "out")
    for name in ("out/elsewhere/data.txt", directory / "onnx/model.onnx", directory / "model.gguf"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text("added")
    (directory / "link").symlink_to(Path("out/elsewhere").resolve())
    resumed = train_with_schedule(
        framework, create_ppl_callback(framework), [1], 6, resume=get_checkpoint_path(framework, 4)
    )
    assert_best_reproduces_score(resumed, 6)
    for name in ("link/data.txt", "onnx/model.onnx", "model.gguf"):
        assert (directory / name).read_text() == "added"
    assert (directory / "link").is_symlink() and len(list(Path("out").glob("*best-*[!n]"))) == 1


def test_resume_neither_trusts_nor_deletes_replaced_weights(framework, capsys):
    path = train_with_schedule(framework, create_ppl_callback(framework), [1, 1, 2], 4).best_model_path
    name = "/model.safetensors" * (framework == "hf")
    shutil.copy(get_checkpoint_path(framework, 4) + name, path + name)
    expected = Path(path + name).read_bytes()
    assert_best_reproduces_score(
        train_with_schedule(
            framework, create_ppl_callback(framework), [3], 6, resume=get_checkpoint_path(framework, 4)
        ),
        6,
    )
    assert Path(path + name).read_bytes() == expected and "are gone" in capsys.readouterr().err


def test_best_of_other_run_is_never_overwritten(framework):
    first = train_with_schedule(framework, create_ppl_callback(framework), [2], 2, save_interval=50)
    second = train_with_schedule(framework, create_ppl_callback(framework), [1], 2, save_interval=50)
    assert_best_reproduces_score(first)
    assert_best_reproduces_score(second)


def test_resume_with_changed_window_keeps_both_bests(framework):
    first = train_with_schedule(framework, create_ppl_callback(framework), [2], 2)
    second = train_with_schedule(
        framework, create_ppl_callback(framework, window=8), [1], 4, resume=get_checkpoint_path(framework, 2)
    )
    assert_best_reproduces_score(first)
    rescored = evaluate(load_saved_model(second.best_model_path), training.HELDOUT, tiny.get_tokenizer(), window=8)
    assert rescored.bpb == pytest.approx(second.monitor.best_value)


def train_with_builtin_callbacks(framework, callback, scales, steps, crash_step=None, resume=None, limit=1):
    if framework == "hf":
        builtin_callbacks, settings = [transformers.EarlyStoppingCallback(2)], {"metric_for_best_model": "heldout_bpb"}
        settings |= {"save_steps": 4, "restore_callback_states_from_checkpoint": True, "save_total_limit": limit + 1}
    else:
        periodic_checkpoint = ModelCheckpoint("out", "{step}", every_n_train_steps=4, save_top_k=-1)
        top_checkpoint = ModelCheckpoint("out", "top", monitor=KEY)
        builtin_callbacks, settings = [EarlyStopping(KEY, patience=2), top_checkpoint, periodic_checkpoint], {}
    with suppress(InjectedCrash):
        return fit_with_framework(
            framework,
            [LogitScaleSchedule(*scales), CrashInjector(crash_step), callback, *builtin_callbacks],
            steps,
            lr=0,
            resume=resume,
            **settings,
        )


def test_resume_ignores_user_best_that_was_replaced(framework):
    train_with_builtin_callbacks(framework, create_ppl_callback(framework), [2, 2, 3, 3, 1], 20, crash_step=6)
    callback = create_ppl_callback(framework)
    train_with_builtin_callbacks(framework, callback, [4], 6, resume=get_checkpoint_path(framework, 4))
    assert_best_reproduces_score(callback)


def test_resume_with_changed_data_resets_builtin_callbacks(framework, capfd):
    train_with_builtin_callbacks(framework, create_ppl_callback(framework), [1, 1, 2], 4)
    callback = create_ppl_callback(framework, training.HELDOUT[:3])
    run = train_with_builtin_callbacks(
        framework, callback, [9] * 6 + [8, 8, 7], 10, resume=get_checkpoint_path(framework, 4)
    )
    assert run.steps == 10 and "best-" not in callback.best_model_path


def _train_until_killed(framework, kill_index):
    """Send SIGKILL to this process at file operation `kill_index`, counted from the start of step 3's best save."""
    callback, call_count = create_ppl_callback(framework, every_n_steps=1), [0]

    def add_kill_point(function):
        def counting_wrapper(*args, **kwargs):
            if callback.monitor.best_step == 3:
                call_count[0] += 1
                if call_count[0] == kill_index:
                    os.kill(os.getpid(), signal.SIGKILL)
            return function(*args, **kwargs)

        return counting_wrapper

    for name in ("mv", "rm"):
        setattr(LocalFileSystem, name, add_kill_point(getattr(LocalFileSystem, name)))
    json.dump, torch.save = add_kill_point(json.dump), add_kill_point(torch.save)
    train_with_schedule(framework, callback, [3, 2, 1], 9, crash_step=3)


def test_run_resumes_after_sigkill_at_each_save_operation(framework):
    best_steps = set()
    for kill_index in range(1, 30):
        shutil.rmtree("out", ignore_errors=True)
        try:
            run_on_ranks(1, _train_until_killed, framework, kill_index, init=False)
            break
        except AssertionError as error:
            assert "exit codes [-9]" in str(error)
        resume = True if framework == "hf" else get_checkpoint_path(framework, 2)
        resumed = train_with_schedule(framework, create_ppl_callback(framework, every_n_steps=1), [4], 4, resume=resume)
        assert_best_reproduces_score(resumed)
        best_steps.add(resumed.monitor.best_step)
        record_paths = list(Path("out").rglob("best-*.json"))
        assert len(read_logit_scales("out")) == 3 and len(record_paths) == 1, os.listdir("out")
    assert best_steps == {2, 3}
