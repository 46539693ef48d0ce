import ast
import graphlib
import os
import subprocess
import sys

import numpy as np
import pytest

import ppl_callbacks
from tests.support.deprecations import forbid_deprecations
from tests.support.ranks import ROOT, run_python

LAYERS = [
    {"patching", "distributed", "fileio"},
    {"config", "logging"},
    *({name} for name in ("loss", "data", "tokenization", "heldout", "results", "models", "metrics", "scoring")),
    *({name} for name in ("contamination", "reporting", "monitoring")),
    {"lightning", "hf", "cli"},
    {"__init__", "__main__"},
]
DEPTH = {name: depth for depth, names in enumerate(LAYERS) for name in names}
MODULES = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in ROOT.glob("ppl_callbacks/**/*.py")}


def find_imports(source):
    """Return the package's modules that `source` imports, in any form: inside functions and `TYPE_CHECKING` too."""
    names = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "use an absolute import"
            names |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
    return names & MODULES.keys()


def test_function_level_imports_are_found():
    source = "def load():\n    import ppl_callbacks.config\n    from ppl_callbacks.cli import parser"
    assert find_imports(source) == {"ppl_callbacks.config", "ppl_callbacks.cli.parser"}


def test_imports_follow_layers_without_cycles():
    graph = {name: find_imports(path.read_text()) for name, path in MODULES.items()}
    for name, imported_names in graph.items():
        for imported_name in imported_names:
            layer, imported_layer = name.split(".")[1], imported_name.split(".")[1]
            assert layer == imported_layer or DEPTH[imported_layer] < DEPTH[layer], f"{name} imports {imported_name}"
    graphlib.TopologicalSorter(graph).prepare()


def test_every_public_name_loads():
    assert all(getattr(ppl_callbacks, name).__name__ == name for name in ppl_callbacks.__all__)
    with pytest.raises(AttributeError):
        ppl_callbacks.missing  # noqa: B018


def test_help_does_not_import_torch_or_numpy():
    code = """
import atexit, sys, ppl_callbacks.cli
atexit.register(lambda: print({"torch", "numpy"} & set(sys.modules)))
from ppl_callbacks.cli import main
main(["eval", "--help"])
"""
    assert run_python("-c", code).endswith("set()\n")


def test_core_runs_without_frameworks_and_import_error_names_extra():
    code = """
import logging, sys
logging.disable(logging.INFO)
sys.modules.update(dict.fromkeys(["transformers", "lightning", "pytorch_lightning", "wandb", "tokenizers"]))
import torch
from ppl_callbacks import Monitor
model = torch.nn.Sequential(torch.nn.Embedding(9, 4), torch.nn.Linear(4, 9))
print(Monitor([[1, 2, 3]], window=4, every_n_steps=1, watch="loss").step(model, 1)["eval/heldout_loss"] > 0)
for name in ("hf", "lightning"):
    try:
        __import__(f"ppl_callbacks.{name}")
    except ImportError as error:
        print(f"'{name}' extra" in str(error))
"""
    assert run_python("-c", code).split() == ["True"] * 3


def test_deprecation_caused_by_project_fails_test():
    with pytest.raises(AssertionError, match=r"np\.append"), forbid_deprecations():
        np.append(np.zeros(1, np.int32), 1)


def test_make_rejects_older_python(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys\nsys.version_info = (3, 14, 0)")
    for target in ("demo", "test"):
        command = ["make", "-C", ROOT, target, f"PYTHON={sys.executable}", f"VENV={tmp_path / 'venv'}"]
        run = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(tmp_path)}, capture_output=True, text=True)
        assert run.returncode and "needs Python 3.15 or later" in run.stderr
    assert not list(tmp_path.glob("venv*"))
