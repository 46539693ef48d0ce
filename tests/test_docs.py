"""Every Python sample in the README and docs runs, on a small model and small files."""

import doctest
import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch

from ppl_callbacks import metrics
from ppl_callbacks.config import CallbackConfig
from tests.support import tiny, training
from tests.support.ranks import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SAMPLE_PATTERN = re.compile(r"```python\n(.*?)```", re.DOTALL)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if SAMPLE_PATTERN.search(page.read_text())], ids=lambda page: page.name
)
def test_code_samples_run(page, tokenizer, texts):
    for name, documents in (("valid.jsonl", texts), ("fresh.jsonl", tiny.generate_texts(5, seed=2))):
        Path(name).write_text("\n".join(json.dumps({"text": text}) for text in documents))
    Path("general.txt").write_text("\n".join(tiny.generate_texts(9, seed=3)))
    Path("reviews.csv").write_text("\n".join(["body", *texts]))
    rows, model = tiny.create_training_rows(4), tiny.create_gpt2(n_positions=1024)
    rows.numpy().astype(np.uint16).tofile("val.bin")
    namespace = {
        "torch": torch,
        "tokenizer": tokenizer,
        "model": model,
        "tuned_model": tiny.create_gpt2(seed=1, n_positions=1024),
        "seed_models": (tiny.create_gpt2(seed, n_positions=1024) for seed in range(6)),
        "module": training.TinyLightningModule(model),
        "optimizer": torch.optim.SGD(model.parameters(), lr=0.1),
        "loader": torch.utils.data.DataLoader(rows, batch_size=2),
        "args": training.create_hf_trainer([]).args,
        "eval_dataset": [{"input_ids": row, "labels": row} for row in rows],
        "valid_loader": torch.utils.data.DataLoader(rows, batch_size=2),
        "train_dataset": [{"input_ids": row, "labels": row} for row in rows],
    }
    predefined_names = set(namespace)
    for sample in SAMPLE_PATTERN.findall(page.read_text()):
        exec(compile(sample, str(page), "exec"), namespace)
    assert any(
        getattr(namespace[name], "__module__", "").startswith("ppl_callbacks")
        for name in set(namespace) - predefined_names
    )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for target, fragment in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target_path = page.parent / target if target else page
        assert target_path.exists()
        if fragment:
            headings = re.findall(r"^#+ (.*)", target_path.read_text(), re.MULTILINE)
            assert fragment in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_every_option_is_documented():
    page = (ROOT / "docs" / "options.md").read_text()
    assert [name for name in CallbackConfig.__dataclass_fields__ if f"`{name}`" not in page] == []


def test_metric_docstring_examples_pass():
    assert doctest.testmod(metrics) == (0, 3)
