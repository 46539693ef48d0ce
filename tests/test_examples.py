import json
import re
from pathlib import Path

import pytest

from tests.support import tiny
from tests.support.ranks import ROOT, run_python
from tests.support.wandb_file import OfflineRun

EXAMPLES = ROOT / "examples"


@pytest.fixture(autouse=True)
def saved_model(tokenizer):
    tiny.create_gpt2().save_pretrained("model")
    tokenizer.save_pretrained("model")


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("example", ["with_lightning.py", "with_hf_trainer.py", "plain_loop.py"])
def test_training_example_improves_on_baseline(example, ranks):
    stdout = run_python(EXAMPLES / example, "--model", "model", "--steps", 7, ranks=ranks)
    ((best, baseline),) = re.findall(r"Best heldout bpb: ([\d.]+) at step 7, from (\d+\.\d+)", stdout)
    assert float(best) < float(baseline)
    assert [path for path in Path("runs").rglob("*") if path.suffix in (".ckpt", ".safetensors")]


def test_demo_logs_to_wandb_and_writes_report():
    stdout = run_python(EXAMPLES / "demo.py", "--model", "model", "--steps", 16)
    assert re.search(r"Best heldout bpb: [\d.]+ at step 16", stdout) and "{" not in stdout
    assert [step for step, _ in OfflineRun().get_series("eval/heldout_bpb", "train/global_step")] == [0, 8, 16]
    assert len(list(Path("runs").glob("*/report.html"))) == 1


def test_trl_lora_example_matches_trl_loss():
    stdout = run_python(EXAMPLES / "with_trl_lora.py", "--model", "model", "--steps", 7)
    ((trl_loss, heldout_loss),) = re.findall(r"TRL's loss ([\d.]+), ours ([\d.]+)", stdout)
    assert float(heldout_loss) == pytest.approx(float(trl_loss), abs=1.1e-4)
    assert Path("runs/trl/best-heldout/adapter_model.safetensors").exists()


def test_flag_responses_prints_high_perplexity_lines():
    responses = [{"choices": [{"logprobs": {"content": [{"token": "a", "logprob": p}]}}]} for p in (-0.1, -3)]
    Path("responses.jsonl").write_text("\n".join(map(json.dumps, responses)))
    assert run_python(EXAMPLES / "flag_responses.py", "responses.jsonl", 5) == "line 2: perplexity 20.1\n"
