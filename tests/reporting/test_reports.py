"""The HTML report and the W&B panels."""

import json
from pathlib import Path

import pytest
import wandb

from ppl_callbacks import Monitor, compare
from ppl_callbacks.reporting.tables import build_context_table
from tests.support import tiny
from tests.support.page import ReportParser
from tests.support.ranks import run_on_ranks
from tests.support.training import set_logit_scale
from tests.support.wandb_file import OfflineRun

SCRIPT_MARKUP = "<script>secret()</script>"
MARKUP_FILENAME = "<img src=x onerror=a>.jsonl"


def run_monitored_steps(last_step, **options):
    Path(MARKUP_FILENAME).write_text(
        "\n".join(json.dumps({"text": SCRIPT_MARKUP + text}) for text in tiny.generate_texts(6))
    )
    monitor = Monitor({"web": MARKUP_FILENAME}, tiny.get_tokenizer(), window=16, every_n_steps=1, **options)
    model = tiny.create_gpt2()
    for step in range(last_step + 1):
        logs = monitor.step(set_logit_scale(model, 1 + step / 10), step, last=step == last_step)
        if wandb.run:
            wandb.log(logs, step=step)
    return monitor


@pytest.mark.parametrize("log_text", [False, True])
def test_report_is_self_contained_and_escapes_markup(log_text):
    monitor = run_monitored_steps(3, log_text=log_text, report="out/report.html")
    page = ReportParser("out/report.html")
    assert {"svg", "polygon", "table"} <= page.tags
    assert not page.tags & {"script", "img", "link"} and not page.attributes & {"src", "href"}
    assert f"{monitor.result.bpb:.4f}" in page.text and f"web: {MARKUP_FILENAME}:1" in page.text
    assert (SCRIPT_MARKUP in page.text) == ("secret" in page.text) == log_text


def run_with_wandb(log_text):
    with wandb.init():
        run_monitored_steps(20, log_text=log_text)
    wandb.teardown()  # waits until the run file is written, as a normal exit does


@pytest.mark.parametrize("log_text", [False, True])
def test_wandb_panels_are_rate_limited_and_contain_text_only_with_log_text(log_text):
    run_on_ranks(1, run_with_wandb, log_text, init=False)
    run = OfflineRun()
    assert [step for step, _ in run.get_series("eval/heldout_bpb", "_step")] == list(range(21))
    assert len(list(run.path.parent.glob("**/heldout_domains*"))) == 6  # evaluations 1, 2, 4, 8, 16 and the last
    files = [path for path in Path().glob("wandb*/**/*") if path.is_file()]
    assert any(b"secret" in path.read_bytes() for path in files) == log_text
    for panel in ("domains", "context", "worsened"):
        assert any(path.name.startswith(f"heldout_{panel}") for path in files)
    for path in (path for path in files if path.suffix == ".html"):
        assert "script" not in ReportParser(path).tags and SCRIPT_MARKUP in ReportParser(path).text


def test_monitor_does_not_start_wandb_run():
    run_monitored_steps(1)
    assert wandb.run is None and not Path("wandb").exists()


def test_band_is_paired_interval_and_small_context_buckets_are_merged():
    data = tiny.generate_texts(60)
    monitor, results = Monitor(data, tiny.get_tokenizer(), window=64, every_n_steps=1), []
    for step in range(2):
        monitor.step(set_logit_scale(tiny.create_gpt2(name_or_path="team/tiny"), 1 + step / 10), step)
        results.append(monitor.result)
    low, high = compare(*results).interval
    assert [point.change_margin for point in monitor.curve] == pytest.approx([0, (high - low) / 2])
    monitor.write_report("page.html")
    assert "team/tiny" in ReportParser("page.html").text
    rows = build_context_table(results[1]).rows
    assert min(num_bytes for *_, num_bytes in rows) >= 1000 and len(rows) < len(results[1].context_sums)
    assert sum(bpb * num_bytes for _, bpb, num_bytes in rows) == pytest.approx(results[1].bpb * results[1].bytes)
