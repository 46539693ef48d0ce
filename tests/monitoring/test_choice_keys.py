"""The trainers' built-in early stopping and checkpointing maximize choice accuracy."""

import pytest
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from transformers import EarlyStoppingCallback

from ppl_callbacks import evaluate
from tests.support import tiny, training
from tests.support.questions import generate_questions

DATA = {"prose": training.HELDOUT, "quiz": generate_questions(60)}


@pytest.mark.parametrize("framework", ["hf", "lightning"])
@pytest.mark.parametrize(("domain", "score"), [("", "choice_accuracy"), ("quiz_", "choice_accuracy_norm")])
def test_builtin_callbacks_keep_highest_accuracy(framework, domain, score):
    def compute_accuracy(model):
        return getattr(evaluate(model, DATA, tiny.get_tokenizer(), window=training.WINDOW), score)

    accuracies = {scale: compute_accuracy(training.set_logit_scale(tiny.create_gpt2(), scale)) for scale in (-9, 1, 9)}
    low, high = min(accuracies, key=accuracies.get), max(accuracies, key=accuracies.get)
    assert accuracies[low] < accuracies[high]
    name = f"heldout_{domain}{score}"
    callbacks = [training.LogitScaleSchedule(low, low, high, high, low), training.create_ppl_callback(framework, DATA)]
    if framework == "hf":
        settings = {
            "metric_for_best_model": name,
            "load_best_model_at_end": True,
            "save_strategy": "steps",
            "save_steps": 2,
        }
        settings |= {"eval_strategy": "steps", "eval_steps": 2, "eval_dataset": []}
        run = training.fit_hf([*callbacks, EarlyStoppingCallback(2)], 30, lr=0, **settings)
        best_model = run.model
    else:
        checkpoint_callback = ModelCheckpoint("out", monitor=f"eval/{name}", mode="max")
        run = training.fit_lightning(
            [*callbacks, checkpoint_callback, EarlyStopping(f"eval/{name}", patience=2, mode="max")], 30, lr=0
        )
        best_model = training.load_saved_model(checkpoint_callback.best_model_path)
    assert (run.steps, compute_accuracy(best_model)) == (8, accuracies[high])
