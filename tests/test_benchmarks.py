import os
import subprocess
import sys
from unittest import mock

import pytest
import torch

from benchmarks import gpu, peers, speed
from ppl_callbacks import evaluate
from tests.support import tiny


def test_make_gpu_prints_complete_table_without_optional_packages(tmp_path):
    missing_packages = [
        "wandb",
        "tiktoken",
        "sentencepiece",
        "lm_eval",
        "datasets",
        "deepspeed",
        "torchao",
        "peft",
        "sklearn",
    ]
    (tmp_path / "sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({missing_packages}))")
    environment = os.environ | {"PYTHONPATH": str(tmp_path), "CUDA_VISIBLE_DEVICES": "", "CXX": "false"}
    command = ["make", "--silent", "gpu", "SIZE=small", f"PYTHON={sys.executable}", f"VENV={tmp_path / 'venv'}"]
    process = subprocess.run(command, cwd=gpu.ROOT, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    setup, _, _, _, tests_row, *rows = process.stdout.strip().splitlines()
    assert setup.startswith("CPU, with no GPU")
    assert "skipped" in tests_row and tests_row.endswith("| missed |")
    assert len(rows) == 11
    assert sum(row.endswith(("| met |", "| missed |")) for row in rows) == 6
    assert not (tmp_path / "venv").exists()


@pytest.mark.parametrize(
    ("value", "target", "expected"),
    [
        (3.2, {"at_least": 3}, ("3.2x", "at least 3x", "met")),
        (0.9, {"at_least": 1}, ("0.9x", "at least 1x", "missed")),
        (1.05, {"at_most": 1.1}, ("1.05x", "at most 1.1x", "met")),
        (1.25, {"at_most": 1.1}, ("1.25x", "at most 1.1x", "missed")),
        (2.0, {"unit": " s"}, ("2 s", "", "")),
    ],
)
def test_measurement_formats_target_and_verdict(value, target, expected):
    assert gpu.Measurement("subject", "title", value, **target).format_cells() == ("subject", "title", *expected)


def test_stage_timeout_and_failure_are_reported(tmp_path):
    log_path = tmp_path / "log"
    with gpu.start_stage(["-c", "import time; time.sleep(600)"], log_path) as process:
        assert gpu.finish_stage(process, 0.1) == "timed out"
    with gpu.start_stage(["-c", "print('kept'); raise SystemExit(3)"], log_path) as process:
        assert gpu.finish_stage(process, 60) == "failed"
    assert log_path.read_text() == "kept\n"


def test_compiled_validation_loop_matches_evaluate(model):
    ids = tiny.create_training_rows().flatten()[:129]
    expected = evaluate(model, ids[None], window=16, stride=16).loss
    assert peers.create_compiled_validation_loop(model.eval(), ids, 16, 4, "eager")() == pytest.approx(
        expected, rel=1e-6
    )


def test_run_without_onednn_skips_convolution(model):
    def compute_loss():
        return evaluate(model, tiny.create_training_rows(), window=16).loss

    with mock.patch("torch.conv2d", wraps=torch.conv2d) as convolution:
        expected = speed.run_without_onednn(compute_loss)
        assert not convolution.called
        assert compute_loss() == pytest.approx(expected, rel=1e-6)
        assert convolution.called
