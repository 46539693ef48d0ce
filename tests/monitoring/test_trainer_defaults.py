"""`PerplexityCallback()` with no arguments, against each trainer's own validation."""

import copy
import itertools
import pickle

import datasets
import lightning.pytorch as pl
import pytest
import torch
import transformers
import trl
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    IterableDataset,
    SequentialSampler,
    SubsetRandomSampler,
    TensorDataset,
)

from ppl_callbacks import hf, lightning
from tests.support import tiny, training
from tests.support.ranks import run_on_ranks
from tests.support.training import (
    LogitScaleSchedule,
    TinyLightningModule,
    create_hf_trainer,
    create_lightning_trainer,
    get_hf_series,
)

TEXTS = tiny.generate_texts(10, seed=4, words=(3, 12))
ROWS = [{"input_ids": ids} for ids in tiny.get_tokenizer()(TEXTS).input_ids]
COLLATOR = transformers.DataCollatorForLanguageModeling(tiny.get_tokenizer(), mlm=False)


def get_evaluated_steps(callback):
    return [point.step for point in callback.monitor.curve]


def create_trainer(callback, steps=4, eval_dataset=ROWS, **settings):
    """Return a Trainer with a single evaluation batch, so that its own loss is weighted by tokens."""
    trainer = create_hf_trainer(
        [callback], steps, tiny.create_llama(), eval_dataset=eval_dataset, per_device_eval_batch_size=64, **settings
    )
    trainer.data_collator, trainer.train_dataset = COLLATOR, ROWS
    return trainer


def test_hf_loss_matches_trainer_loss_at_trainer_interval():
    trainer = create_trainer(callback := hf.PerplexityCallback(), eval_strategy="steps", eval_steps=2)
    trainer.train()
    actual, expected = (dict(get_hf_series(trainer, key)) for key in ("eval_heldout_loss", "eval_loss"))
    assert list(actual) == [0, 2, 4] and [actual[2], actual[4]] == pytest.approx([expected[2], expected[4]], abs=1e-5)
    assert callback.monitor.result.settings.window == max(len(row["input_ids"]) for row in ROWS)
    assert callback.monitor.result.bytes == sum(len(tiny.get_tokenizer().decode(row["input_ids"][1:])) for row in ROWS)


@pytest.mark.parametrize("packing", [False, True])
@pytest.mark.parametrize("row_format", ["text", "completions"])
def test_trl_loss_matches_trainer_loss(row_format, packing):
    columns = (
        {"text": TEXTS} if row_format == "text" else {"prompt": TEXTS[:5], "completion": [f" {t}" for t in TEXTS[5:]]}
    )
    common_settings = {"use_cpu": True, "bf16": False, "report_to": "none", "disable_tqdm": True, "save_strategy": "no"}
    config = trl.SFTConfig(
        "out", max_steps=2, max_length=64, packing=packing, per_device_eval_batch_size=64, **common_settings
    )
    data, callback = datasets.Dataset.from_dict(columns), hf.PerplexityCallback()
    trainer = trl.SFTTrainer(
        tiny.create_llama(use_cache=False),
        config,
        train_dataset=data,
        eval_dataset=data,
        processing_class=copy.deepcopy(tiny.get_tokenizer()),
        callbacks=[callback],
    )
    trainer.train()
    metrics = trainer.evaluate()
    assert [metrics["eval_heldout_loss"], callback.monitor.result.loss] == pytest.approx(
        [metrics["eval_loss"]] * 2, abs=1e-5
    )
    assert metrics["eval_heldout_bpb"] > 0


def test_hf_evaluate_scores_current_weights_without_changing_state():
    eval_datasets = {"first set": ROWS[:4], "b": ROWS[4:]}
    trainer = create_trainer(callback := hf.PerplexityCallback(patience=1), 2, eval_datasets)
    before = trainer.evaluate()
    assert before["eval_heldout_first_set_loss"] == pytest.approx(before["eval_first set_loss"], abs=1e-5)
    trainer.train()
    best, log_row_count = (
        (callback.monitor.best_value, get_evaluated_steps(callback)),
        len(get_hf_series(trainer, "eval_heldout_bpb")),
    )
    trainer.model.lm_head.weight.data *= 2
    after = trainer.evaluate()
    assert after["eval_heldout_b_loss"] == pytest.approx(after["eval_b_loss"], abs=1e-5)
    assert get_hf_series(trainer, "eval_heldout_bpb")[log_row_count:] == [(2, after["eval_heldout_bpb"])]
    assert (callback.monitor.best_value, get_evaluated_steps(callback)) == best and not callback.monitor.should_stop


def test_hf_evaluate_needs_no_eval_dataset_when_data_is_passed():
    metrics = create_hf_trainer([training.create_ppl_callback("hf")]).evaluate()
    assert metrics["eval_heldout_bpb"] == pytest.approx(training.compute_heldout_bpb(tiny.create_gpt2()))


def test_reused_callback_scores_new_validation_data():
    callback = hf.PerplexityCallback()
    for rows in (ROWS[:2], ROWS[2:]):
        create_trainer(callback, 1, rows).train()
        assert callback.monitor.result.tokens == sum(len(row["input_ids"]) - 1 for row in rows)


@pytest.mark.parametrize(
    ("options", "settings", "expected"),
    [
        ({}, {"steps": 40}, list(range(0, 41, 2))),
        ({}, {"steps": 12, "eval_strategy": "epoch"}, [0, 5, 10, 12]),
        ({}, {"steps": 7, "eval_steps": 3}, [0, 3, 6, 7]),
        ({"every_n_steps": 0.3}, {"steps": 10}, [0, 3, 6, 9, 10]),
        ({"every_n_steps": [9, 1, 4, 99]}, {"steps": 10}, [0, 1, 4, 9, 10]),
        ({"every_n_epochs": 2}, {"steps": 13, "gradient_accumulation_steps": 2}, [0, 6, 12, 13]),
    ],
)
def test_hf_interval_is_followed_across_resume(options, settings, expected):
    settings = settings | {"save_steps": 5}
    for resume in (None, "out/checkpoint-5"):
        create_trainer(callback := hf.PerplexityCallback(**options), **settings).train(resume)
        assert get_evaluated_steps(callback) == expected


class ValidatingModule(TinyLightningModule):
    tokenizer = tiny.get_tokenizer()

    def __init__(self):
        super().__init__()
        self.nats = self.tokens = 0

    def training_step(self, batch):
        return self.lm(**batch).loss

    def on_validation_start(self):
        self.nats = self.tokens = 0

    def validation_step(self, batch, index, dataloader_idx=0):
        count = (batch["labels"][:, 1:] != -100).sum()
        self.nats, self.tokens = self.nats + self.lm(**batch).loss * count, self.tokens + count


def create_loader(rows=ROWS, **settings):
    return DataLoader(rows, batch_size=2, collate_fn=COLLATOR, **settings)


@pytest.mark.parametrize("limit", [1.0, 0.5, 2])
def test_lightning_loss_matches_module_loss(limit):
    callback, module = lightning.PerplexityCallback(), ValidatingModule()
    trainer = create_lightning_trainer([callback], max_epochs=2, limit_val_batches=limit)
    trainer.fit(module, create_loader(), [create_loader(ROWS[:6]), create_loader(ROWS[6:])])
    assert get_evaluated_steps(callback) == [0, 5, 10] and list(callback.monitor.result.domains) == ["val0", "val1"]
    assert callback.monitor.result.loss == pytest.approx(float(module.nats / module.tokens), abs=1e-5)


def mask_targets(owner, batch, dataloader_idx):
    """In validation, mask the first `2 + dataloader_idx` labels."""
    if owner.trainer.validating and not owner.trainer.lightning_module.training:
        batch["labels"][:, : 2 + dataloader_idx] = -100
    return batch


@pytest.mark.parametrize(
    ("hook", "on_data_module"),
    [("on_before_batch_transfer", False), ("on_before_batch_transfer", True), ("on_after_batch_transfer", False)],
)
def test_lightning_batch_hooks_apply_as_in_validation(hook, on_data_module):
    validation_data = [create_loader(ROWS[:6]), create_loader(ROWS[6:])]
    methods = {"train_dataloader": lambda _: create_loader(), "val_dataloader": lambda _: validation_data}
    data = type("DataModule", (pl.LightningDataModule,), methods | ({hook: mask_targets} if on_data_module else {}))()
    module = type("HookedModule", (ValidatingModule,), {} if on_data_module else {hook: mask_targets})()
    create_lightning_trainer([callback := lightning.PerplexityCallback()], max_epochs=1).fit(module, data)
    assert callback.monitor.result.tokens == module.tokens < sum(len(row["input_ids"]) - 1 for row in ROWS)
    assert callback.monitor.result.loss == pytest.approx(float(module.nats / module.tokens), abs=1e-5)
    assert validation_data[0].collate_fn is COLLATOR


def test_lightning_batch_hook_can_tokenize():
    class TokenizingModule(ValidatingModule):
        def on_before_batch_transfer(self, batch, dataloader_idx):
            return COLLATOR([{"input_ids": ids} for ids in self.tokenizer(list(batch)).input_ids])

    callback, module, texts = lightning.PerplexityCallback(), TokenizingModule(), DataLoader(TEXTS, batch_size=2)
    create_lightning_trainer([callback], max_epochs=1).fit(module, texts, texts)
    assert callback.monitor.result.loss == pytest.approx(float(module.nats / module.tokens), abs=1e-5)


def _count_scored_tokens(sampler, **settings):
    trainer = create_lightning_trainer([callback := lightning.PerplexityCallback()], max_steps=1, **settings)
    trainer.fit(ValidatingModule(), create_loader(), create_loader(sampler=sampler))
    return callback.monitor.result.tokens


def _count_scored_tokens_with_ddp(sampler):
    return _count_scored_tokens(sampler, devices=2, strategy="ddp")


@pytest.mark.parametrize("sampler", [SubsetRandomSampler([7, 8, 9]), range(7, 10)])
def test_validation_sampler_restricts_scored_rows(sampler):
    assert _count_scored_tokens(sampler) == sum(len(row["input_ids"]) - 1 for row in ROWS[7:])


def test_wrapped_sampler_restricts_scored_rows_on_two_ranks():
    expected = sum(len(row["input_ids"]) - 1 for row in ROWS[7:])
    assert run_on_ranks(2, _count_scored_tokens_with_ddp, SubsetRandomSampler([7, 8, 9]), init=False) == [expected] * 2


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


class SizedStream(Stream):
    def __len__(self):
        return len(self.rows)


class InfiniteBatches:
    def __iter__(self):
        return itertools.cycle(tiny.create_training_rows(8).split(2))


@pytest.mark.parametrize("loader_type", ["infinite batches", "sized stream", "indexed by batch"])
def test_lightning_limit_val_batches_applies_to_other_loader_types(loader_type):
    rows = tiny.create_training_rows(8)
    batch_sampler = BatchSampler(SequentialSampler(rows), 2, drop_last=False)
    validation_data, limit = {
        "infinite batches": (InfiniteBatches(), 2),
        "sized stream": (DataLoader(SizedStream(rows), batch_size=2), 0.5),
        "indexed by batch": (DataLoader(TensorDataset(rows), None, sampler=batch_sampler), 2),
    }[loader_type]
    callback, module = lightning.PerplexityCallback(tokenizer=tiny.get_tokenizer()), TinyLightningModule(lr=0)
    create_lightning_trainer([callback], max_steps=1, limit_val_batches=limit).fit(
        module, DataLoader(rows), validation_data
    )
    assert callback.monitor.result.loss == pytest.approx(module.lm(rows[:4], labels=rows[:4]).loss.item(), abs=1e-5)


@pytest.mark.parametrize(("max_buffered_tokens", "pass_count"), [(10_000, 1), (10, 2)])
def test_inherited_loader_is_collated_once_unless_large(max_buffered_tokens, pass_count, monkeypatch):
    monkeypatch.setattr("ppl_callbacks.monitoring.callback._MAX_BUFFERED_TOKENS", max_buffered_tokens)
    callback, collated = lightning.PerplexityCallback(), []
    validation_data = DataLoader(ROWS, batch_size=2, collate_fn=lambda rows: collated.extend(rows) or COLLATOR(rows))
    create_lightning_trainer([callback], max_steps=1, limit_val_batches=0).fit(
        ValidatingModule(), create_loader(), validation_data
    )
    lengths = [len(row["input_ids"]) for row in ROWS]
    assert collated == ROWS * pass_count and callback.monitor.result.settings.window == max(lengths)
    assert callback.monitor.result.tokens == sum(lengths) - len(lengths)


def test_window_inference_loses_no_row_of_one_shot_stream(monkeypatch):
    monkeypatch.setattr("ppl_callbacks.monitoring.callback._MAX_STREAM_ROWS", 3)
    create_trainer(callback := hf.PerplexityCallback(), 1, Stream(iter(ROWS))).train()
    assert callback.monitor.result.tokens == sum(len(row["input_ids"]) - 1 for row in ROWS)
    assert get_evaluated_steps(pickle.loads(pickle.dumps(callback))) == [0, 1]


def test_lightning_validate_scores_before_and_after_fit():
    callback, module = lightning.PerplexityCallback(patience=1, check_leaks=True, leak_ngram=4), ValidatingModule()
    trainer = create_lightning_trainer([callback], max_steps=2)
    for rows in (ROWS[:4], None, ROWS[4:]):
        if rows is None:
            trainer.fit(module, create_loader(), create_loader())
            continue
        (metrics,) = trainer.validate(module, create_loader(rows), verbose=False)
        assert metrics["eval/heldout_loss"] == pytest.approx(float(module.nats / module.tokens), abs=1e-5)
    assert training.read_csv_series(trainer, "eval/heldout_loss")[-1][1] == pytest.approx(metrics["eval/heldout_loss"])
    assert get_evaluated_steps(callback) == [0, 2] and callback.monitor.best_step == 2


@pytest.mark.parametrize(
    ("options", "settings", "expected"),
    [
        ({}, {"max_steps": 40, "limit_val_batches": 0}, list(range(0, 41, 2))),
        ({}, {"max_steps": 7, "val_check_interval": 3, "check_val_every_n_epoch": None}, [0, 3, 6, 7]),
        ({}, {"max_epochs": 3, "check_val_every_n_epoch": 2}, [0, 10, 15]),
        ({"every_n_steps": 0.3}, {"max_epochs": 2}, [0, 3, 6, 9, 10]),
        ({"every_n_steps": [9, 1, 4, 99]}, {"max_epochs": 2}, [0, 1, 4, 9, 10]),
        ({"every_n_epochs": 2}, {"max_steps": 13, "accumulate_grad_batches": 2}, [0, 6, 12, 13]),
    ],
)
def test_lightning_interval_is_followed(options, settings, expected):
    callback = lightning.PerplexityCallback(**options)
    create_lightning_trainer([callback], **settings).fit(ValidatingModule(), create_loader(), create_loader())
    assert get_evaluated_steps(callback) == expected


def test_missing_default_raises_with_parameter_name():
    def fit_module(module=ValidatingModule, validation_data=None, max_epochs=1, **options):
        create_lightning_trainer([lightning.PerplexityCallback(**options)], max_epochs=max_epochs).fit(
            module(), create_loader(), validation_data
        )

    for train, argument in [
        (lambda: fit_module(), "data="),
        (lambda: fit_module(TinyLightningModule, create_loader()), "tokenizer="),
        (lambda: fit_module(data=TEXTS), "window="),
        (lambda: fit_module(validation_data=create_loader(), max_epochs=-1, every_n_steps=0.1), "every_n_steps"),
        (lambda: create_trainer(hf.PerplexityCallback(), eval_dataset=None).train(), "data="),
    ]:
        with pytest.raises(ValueError, match=argument):
            train()


def test_text_data_inherits_window_from_validation_rows():
    create_trainer(callback := hf.PerplexityCallback(training.HELDOUT), 1, [{"input_ids": [5] * 12}]).train()
    assert callback.monitor.result.settings.window == 12


def _train_on_two_ranks(framework, resume):
    options = {"every_n_steps": 1, "max_time_share": 1e-9}
    if framework == "hf":
        trainer = create_trainer(callback := hf.PerplexityCallback(**options), -1, num_train_epochs=2, save_steps=3)
        trainer.train_dataset = ROWS[:8]
        trainer.train(resume and "out/checkpoint-3")
    else:
        checkpoint_callbacks, _, get_path = training.configure_checkpointing(framework, 2)
        callback = lightning.PerplexityCallback(**options)
        trainer = create_lightning_trainer([callback, *checkpoint_callbacks], max_epochs=2, devices=2, strategy="ddp")
        trainer.fit(ValidatingModule(), create_loader(ROWS[:8]), create_loader(), ckpt_path=resume and get_path(2))
    monitor = callback.monitor
    return get_evaluated_steps(callback), monitor.result.tokens, monitor.evaluation.logs["eval/heldout_train_tokens"]


@pytest.mark.parametrize("framework", ["lightning", "hf"])
def test_two_ranks_score_all_rows_skip_same_steps_and_count_all_tokens(framework):
    lengths = [len(row["input_ids"]) for row in ROWS]
    for resume in (None, True):
        expected = ([0, 4], sum(lengths) - len(lengths), 2 * sum(lengths[:8]))
        assert run_on_ranks(2, _train_on_two_ranks, framework, resume, init=False) == [expected] * 2


@pytest.mark.parametrize("framework", ["lightning", "hf"])
def test_console_prints_overview_and_one_line_per_evaluation(framework, capsys):
    data = {"a": TEXTS, "b": [{"prompt": "ba be", "completion": " bi"}]}
    training.fit_with_framework(
        framework, [LogitScaleSchedule(2, 2, 3), training.create_ppl_callback(framework, data, patience=3)], 4, lr=0
    )
    stdout = capsys.readouterr().out
    lines = [line.removeprefix("ppl_callbacks: ") for line in stdout.splitlines() if line.startswith("ppl_callbacks")]
    assert "11 documents in 2 domains" in lines[0] and lines[0].endswith("masked: prompts")
    assert "window 16, stride 8; float32 on cpu; fast path" in lines[1]
    assert (
        "(baseline)" in lines[2] and "new best, patience left 3" in lines[3] and "step 2, patience left 2" in lines[4]
    )
    assert max(map(len, lines[2:5])) <= 85 and "heldout_bpb" not in stdout


def test_lightning_omits_train_tokens_for_unreadable_batches():
    class TextBatchModule(TinyLightningModule):
        def training_step(self, batch):
            return super().training_step(torch.tensor([[1, 2, 3]]))

    run = training.fit_lightning(
        [training.create_ppl_callback("lightning")], 2, module=TextBatchModule(), rows=["ba"] * 4
    )
    assert training.read_csv_series(run.trainer, "eval/heldout_train_tokens") == [(0, 0)] and run.evaluated_steps == [
        0,
        2,
    ]


def test_shifted_pairs_at_context_limit_are_scored():
    rows, callback = tiny.create_training_rows(4, 65), lightning.PerplexityCallback(tokenizer=tiny.get_tokenizer())
    module, pairs = TinyLightningModule(lr=0), DataLoader([(row[:-1], row[1:]) for row in rows], batch_size=2)
    create_lightning_trainer([callback], max_steps=1).fit(module, DataLoader(tiny.create_training_rows()), pairs)
    expected = torch.nn.functional.cross_entropy(module.lm(rows[:, :-1]).logits.transpose(1, 2), rows[:, 1:])
    assert callback.monitor.result.loss == pytest.approx(expected.item(), abs=1e-5)
