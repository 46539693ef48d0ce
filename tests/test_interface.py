"""The user-facing behavior of options, help text and log messages."""

import dataclasses
import inspect
import logging
import pickle
import pydoc
import sys
from io import BytesIO, TextIOWrapper
from pathlib import Path

import pytest

import ppl_callbacks
from ppl_callbacks import Evaluator, Monitor, hf, lightning
from ppl_callbacks.distributed import DistributedContext
from ppl_callbacks.logging import create_progress_bar, log_and_suppress_errors, log_rank_zero

CALLBACK_CLASSES = [hf.PerplexityCallback, lightning.PerplexityCallback]
PUBLIC_CLASSES = [value for name in ppl_callbacks.__all__ if inspect.isclass(value := getattr(ppl_callbacks, name))]


@pytest.mark.parametrize(
    "cls", [*PUBLIC_CLASSES, *CALLBACK_CLASSES], ids=lambda cls: f"{cls.__module__}.{cls.__name__}"
)
def test_help_documents_every_argument_and_attribute(cls):
    help_text = pydoc.render_doc(cls, renderer=pydoc.plaintext)
    documented_names = {
        line.strip(" |").partition(": ")[0] for line in help_text.splitlines() if ": " in line and "=" not in line[:40]
    }
    assert set(inspect.signature(cls).parameters) - {"kwargs"} <= documented_names
    package_bases = [base for base in cls.__mro__ if base.__module__.startswith("ppl_callbacks")]
    members = {
        name: member for base in package_bases[::-1] for name, member in vars(base).items() if not name.startswith("_")
    }
    assert [n for n, m in members.items() if (callable(m) or isinstance(m, property)) and not m.__doc__] == []


@pytest.mark.parametrize("cls", [Evaluator, Monitor, *CALLBACK_CLASSES])
def test_options_are_read_only(cls, tokenizer, texts):
    instance = cls(texts, tokenizer, window=16, **({} if cls is Evaluator else {"every_n_steps": 1}))
    assert instance.window == instance.config.window == 16
    for field in dataclasses.fields(instance.config):
        with pytest.raises(AttributeError, match="cannot be changed"):
            setattr(instance, field.name, 1)
    assert pickle.loads(pickle.dumps(instance)).window == 16


@pytest.mark.parametrize("cls", CALLBACK_CLASSES)
def test_callback_status_is_empty_before_training(cls):
    callback = cls("missing.jsonl", window=16, every_n_steps=1)
    monitor = callback.monitor
    assert (monitor.best_value, monitor.curve, monitor.should_stop, callback.best_model_path) == (None, [], False, None)


def test_messages_can_be_silenced_or_redirected(capsys):
    logger, handler = logging.getLogger("ppl_callbacks"), logging.FileHandler("log.txt")
    log_rank_zero("shown")
    logger.setLevel(logging.WARNING)
    log_rank_zero("silenced")
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    log_rank_zero("redirected")
    logger.removeHandler(handler)
    handler.close()
    assert (capsys.readouterr().out, Path("log.txt").read_text()) == ("ppl_callbacks: shown\n", "redirected\n")


def test_logging_tolerates_ascii_and_closed_streams(monkeypatch):
    ascii_stream, closed_stream = TextIOWrapper(BytesIO(), "ascii", write_through=True), TextIOWrapper(BytesIO())
    monkeypatch.setattr(sys, "stdout", ascii_stream)
    log_rank_zero("café")
    closed_stream.close()
    monkeypatch.setattr(sys, "stderr", closed_stream)
    with log_and_suppress_errors("Something"):
        raise OSError
    with create_progress_bar(9, DistributedContext()) as bar:
        bar.display()
    assert ascii_stream.buffer.getvalue() == b"ppl_callbacks: caf\\xe9\n"
