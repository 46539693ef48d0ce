"""Slow imports that the fork server loads once for all ranks."""

import lightning.pytorch  # noqa: F401
import pytest  # noqa: F401
import torch
import wandb  # noqa: F401
from transformers import Trainer  # noqa: F401

import ppl_callbacks.hf
import ppl_callbacks.lightning  # noqa: F401
import tests.support.tiny  # noqa: F401

torch.compiler.set_default_backend("aot_eager")  # as in conftest.py
