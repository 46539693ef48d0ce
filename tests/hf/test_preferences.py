"""Preference trainers' batches contain rejected answers, which must not be scored as held-out text."""

import datasets
import pytest
import trl

from ppl_callbacks.hf import PerplexityCallback
from tests.support import tiny, training

TEXTS = tiny.generate_texts(12, words=(3, 5))
ROWS = {
    "DPO": [{"prompt": TEXTS[i], "chosen": f" {TEXTS[i + 4]}", "rejected": f" {TEXTS[i + 8]}"} for i in range(4)],
    "KTO": [{"prompt": TEXTS[i], "completion": f" {TEXTS[i + 4]}", "label": i % 2 == 0} for i in range(4)],
}


def create_trainer(method, callback):
    training.AcceleratorState._reset_state(True)
    settings = {"use_cpu": True, "bf16": False, "report_to": "none", "disable_tqdm": True, "save_strategy": "no"}
    arguments = getattr(trl, f"{method}Config")(
        "out", max_steps=2, max_length=32, per_device_train_batch_size=2, **settings
    )
    dataset = datasets.Dataset.from_list(ROWS[method])
    return getattr(trl, f"{method}Trainer")(
        tiny.create_llama(),
        ref_model=tiny.create_llama(),
        args=arguments,
        train_dataset=dataset,
        eval_dataset=dataset,
        processing_class=tiny.get_tokenizer(),
        callbacks=[callback],
    )


@pytest.mark.parametrize("method", ROWS)
def test_inherited_preference_data_is_rejected_before_first_step(method):
    trainer = create_trainer(method, PerplexityCallback(patience=3))
    with pytest.raises(ValueError, match=f"{method}Trainer's validation batches hold rejected answers.*data="):
        trainer.train()
    assert trainer.state.global_step == 0


@pytest.mark.parametrize("method", ROWS)
def test_given_data_is_scored_under_preference_trainer(method):
    callback = PerplexityCallback(training.HELDOUT, window=training.WINDOW)
    trainer = create_trainer(method, callback)
    trainer.train()
    assert callback.monitor.result.bpb == pytest.approx(training.compute_heldout_bpb(trainer.model), rel=1e-6)
