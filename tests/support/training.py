"""Real Lightning and Hugging Face training runs behind one small interface."""

import csv
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import torch
import transformers
from accelerate.state import AcceleratorState
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import DataLoader

from ppl_callbacks import evaluate, hf, lightning
from tests.support import tiny

HELDOUT = tiny.generate_texts(8, seed=1)
WINDOW = 16


def create_ppl_callback(framework, data=HELDOUT, **options):
    integration = hf if framework == "hf" else lightning
    return integration.PerplexityCallback(
        data, tiny.get_tokenizer(), **{"window": WINDOW, "every_n_steps": 2} | options
    )


def compute_heldout_bpb(model):
    return evaluate(model, HELDOUT, tiny.get_tokenizer(), window=WINDOW).bpb


@torch.no_grad()
def set_logit_scale(model, scale):
    """Set the scale of a GPT-2's logits. A random model's BPB rises with it, so a test can control the curve."""
    model.transformer.ln_f.weight.fill_(scale)
    return model


class LogitScaleSchedule(pl.Callback, transformers.TrainerCallback):
    """Sets the logit scale after each step, and repeats the last of `scales`. Use it with a learning rate of 0."""

    def __init__(self, *scales):
        self.scales = scales

    def _update_model(self, model, step):
        set_logit_scale(model, self.scales[min(step, len(self.scales)) - 1])

    def on_train_batch_end(self, trainer, module, *args):
        self._update_model(module.lm, trainer.global_step)

    def on_step_end(self, args, state, control, model, **kwargs):
        self._update_model(model, state.global_step)

    def on_train_end(self, *args, **kwargs):
        pass


class TinyLightningModule(pl.LightningModule):
    def __init__(self, lm=None, lr=1e-2, optimizer=torch.optim.AdamW):
        super().__init__()
        self.lm, self.lr, self.optimizer = tiny.create_gpt2() if lm is None else lm, lr, optimizer

    def training_step(self, batch):
        loss = self.lm(batch, labels=batch).loss
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return self.optimizer(self.parameters(), lr=self.lr)

    def on_train_start(self):
        for optimizer in self.trainer.optimizers:
            getattr(optimizer, "train", lambda: None)()


@dataclass
class TrainingRun:
    trainer: Any
    model: Any
    steps: int
    losses: list
    curve: list  # (optimizer step, bits per byte), from the trainer's own log

    @property
    def evaluated_steps(self):
        return [step for step, _ in self.curve]


def create_lightning_trainer(callbacks, namespace=pl, **settings):
    common_settings = {"enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
    defaults = {"log_every_n_steps": 1, "logger": CSVLogger(".", name="logs")} if namespace is pl else {}
    return namespace.Trainer(callbacks=list(callbacks), **common_settings | defaults | settings)


def read_csv_series(trainer, key):
    path = Path(trainer.logger.log_dir, "metrics.csv")
    rows = csv.DictReader(path.read_text().splitlines()) if path.exists() else []
    return [(int(row["step"]), float(row[key])) for row in rows if row.get(key)]


def fit_lightning(callbacks, steps=-1, model=None, lr=1e-2, resume=None, module=None, rows=None, **settings):
    module = module or TinyLightningModule(model, lr)
    torch.manual_seed(0)
    loader = DataLoader(tiny.create_training_rows() if rows is None else rows, batch_size=2, shuffle=True)
    trainer = create_lightning_trainer(callbacks, max_steps=steps, **settings)
    trainer.fit(module, loader, ckpt_path=resume)
    logged = read_csv_series(trainer, "eval/heldout_bpb")
    # Lightning logs the loss of step n at x = n - 1, and the baseline goes at x = 0 too.
    curve = [(x + 1, bpb) for x, bpb in logged]
    if logged and not resume and any(getattr(callback, "on_start", False) for callback in callbacks):
        curve[0] = logged[0]
    return TrainingRun(trainer, module.lm, trainer.global_step, read_csv_series(trainer, "loss"), curve)


def create_hf_trainer(
    callbacks, steps=-1, model=None, lr=1e-2, rows=None, eval_dataset=None, optimizers=(None, None), **settings
):
    AcceleratorState._reset_state(True)  # precision would otherwise carry over from the last test
    defaults = {"output_dir": "out", "use_cpu": True, "report_to": "none", "disable_tqdm": True, "logging_steps": 1}
    defaults |= {"per_device_train_batch_size": 2, "learning_rate": lr, "lr_scheduler_type": "constant"}
    return transformers.Trainer(
        model or tiny.create_gpt2(),
        transformers.TrainingArguments(max_steps=steps, **defaults | settings),
        train_dataset=[
            {"input_ids": row, "labels": row} for row in (tiny.create_training_rows() if rows is None else rows)
        ],
        eval_dataset=eval_dataset,
        callbacks=list(callbacks),
        optimizers=optimizers,
    )


def get_hf_series(trainer, key):
    return [(row["step"], row[key]) for row in trainer.state.log_history if key in row]


def fit_hf(callbacks, steps=-1, resume=None, **settings):
    trainer = create_hf_trainer(callbacks, steps, **settings)
    trainer.train(resume_from_checkpoint=resume)
    series = get_hf_series(trainer, "loss"), get_hf_series(trainer, "eval_heldout_bpb")
    return TrainingRun(trainer, trainer.model, trainer.state.global_step, *series)


def fit_with_framework(framework, callbacks, steps, **settings):
    return (fit_hf if framework == "hf" else fit_lightning)(callbacks, steps, **settings)


def configure_checkpointing(framework, interval, directory="out", limit=None):
    """Return callbacks and settings that save every `interval` steps, and a function from a step to its path."""
    if framework == "hf":
        return (
            [],
            {"save_steps": interval, "output_dir": directory, "save_total_limit": limit},
            f"{directory}/checkpoint-{{}}".format,
        )
    checkpoint_callback = ModelCheckpoint(directory, "{step}", every_n_train_steps=interval, save_top_k=limit or -1)
    return [checkpoint_callback], {}, f"{directory}/step={{}}.ckpt".format


class InjectedCrash(Exception):
    pass


class CrashInjector(pl.Callback, transformers.TrainerCallback):
    """Simulates a crash: raises at the start of the step after `step`."""

    def __init__(self, step):
        self.step = step

    def on_train_batch_start(self, trainer, *args):
        if trainer.global_step == self.step:
            raise InjectedCrash

    def on_step_begin(self, args, state, control, **kwargs):
        if state.global_step == self.step:
            raise InjectedCrash

    def on_train_end(self, *args, **kwargs):
        pass


def load_saved_model(path):
    if Path(path).is_dir():
        return transformers.AutoModelForCausalLM.from_pretrained(path)
    module = TinyLightningModule()
    module.load_state_dict(torch.load(path, weights_only=True)["state_dict"])
    return module.lm
