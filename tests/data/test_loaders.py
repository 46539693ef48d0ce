"""Loaders, compared with the equivalent plain rows and with the model's loss on their batches."""

import os

import datasets
import pytest
import torch
import transformers
from accelerate.data_loader import prepare_data_loader
from datasets.distributed import split_dataset_by_node
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SubsetRandomSampler,
    TensorDataset,
)

from ppl_callbacks import Corpus, evaluate
from ppl_callbacks.data.documents import SpecialIds
from tests.data.samples import get_fingerprint
from tests.support import tiny

ROWS = tiny.create_training_rows(7)


class RowStream(IterableDataset):
    def __iter__(self):
        return iter(ROWS)


class RankShardedStream(IterableDataset):
    def __iter__(self):
        return iter(ROWS[int(os.environ["RANK"]) :: int(os.environ["WORLD_SIZE"])])


def collate_shifted(rows):
    batch = torch.stack(rows)
    return batch[:, :-1], batch[:, 1:]


def test_loader_yields_all_rows_in_dataset_order():
    records = [{"input_ids": ids} for ids in ROWS.tolist()]
    sources = [
        DataLoader(ROWS, 3, shuffle=True, drop_last=True),
        DataLoader(ROWS, 2, sampler=DistributedSampler(ROWS, 2, 1), collate_fn=torch.stack),
        DataLoader(ROWS, batch_sampler=[[3, 1], [6, 5, 4], [0, 2]], collate_fn=collate_shifted),
        DataLoader(TensorDataset(ROWS), None, sampler=BatchSampler(RandomSampler(ROWS), 2, drop_last=True)),
        DataLoader(TensorDataset(ROWS[:, :-1], ROWS[:, 1:]), 2),
        DataLoader(records, 2),
        DataLoader(records, 2, collate_fn=list),
        DataLoader(records, 2, collate_fn=transformers.default_data_collator),
        DataLoader(
            ROWS, 2, collate_fn=lambda rows: dict(zip(("input_ids", "labels"), collate_shifted(rows), strict=True))
        ),
        DataLoader(RowStream(), 3, drop_last=True, collate_fn=collate_shifted),
        [collate_shifted(list(part)) for part in ROWS.split(3)],
    ]
    for dataset in (ROWS, RowStream()):
        loader = DataLoader(dataset, 2, collate_fn=collate_shifted)
        sources.append(prepare_data_loader(loader, num_processes=2, process_index=1))
    expected = get_fingerprint(ROWS)
    assert [get_fingerprint(source) for source in sources] == [expected] * len(sources)


def test_sampler_with_explicit_indices_selects_rows():
    sources = [
        DataLoader(ROWS, 2, sampler=SubsetRandomSampler(torch.tensor([4, 1, 2]))),
        DataLoader(ROWS, 2, sampler=[1, 2, 4], drop_last=True),
        DataLoader(ROWS, batch_sampler=[[4], [2, 1]], collate_fn=collate_shifted),
        DataLoader(TensorDataset(ROWS), None, sampler=BatchSampler([4, 2, 1], 2, drop_last=True)),
    ]
    assert {get_fingerprint(source) for source in sources} == {get_fingerprint(ROWS[[1, 2, 4]])}


def test_token_type_ids_are_rejected_only_if_they_change_score(model, tokenizer):
    rows = [{"input_ids": ids, "labels": ids, "token_type_ids": 0 * ids} for ids in ROWS]
    loader = DataLoader(rows, 7, collate_fn=transformers.default_data_collator)
    for data in (loader, [{"input_ids": ROWS[0], "token_type_ids": torch.arange(16) // 8}]):
        with pytest.raises(ValueError, match=r"token_type_ids=0 \* ids"):
            evaluate(model, data, tokenizer)
    result = evaluate(model, loader, tokenizer, forward=lambda model, ids: model(ids, token_type_ids=0 * ids))
    assert result.loss == pytest.approx(model(**next(iter(loader))).loss.item(), rel=1e-5)
    assert evaluate(model, rows, tokenizer) == evaluate(model, ROWS, tokenizer)  # a tokenizer's default zeros
    assert evaluate(tiny.create_llama(), loader, tokenizer) == evaluate(tiny.create_llama(), ROWS, tokenizer)


def test_padding_without_attention_mask_is_independent_of_batch_size():
    def collate_padded(rows):
        return {
            "input_ids": pad_sequence(rows, batch_first=True),
            "labels": pad_sequence(rows, batch_first=True, padding_value=-100),
        }

    rows = [ids[: 3 + 2 * index] for index, ids in enumerate(ROWS)]
    assert {get_fingerprint(DataLoader(rows, batch_size, collate_fn=collate_padded)) for batch_size in (1, 3, 7)} == {
        get_fingerprint(rows)
    }


def test_text_loader_supports_tokenizing_and_text_collators(tokenizer, texts):
    loader = DataLoader(texts, 5, collate_fn=lambda rows: tokenizer(rows, padding=True, return_tensors="pt"))
    assert get_fingerprint(loader) == get_fingerprint(tokenizer(texts).input_ids)
    for collate_fn in (None, lambda rows: {"text": rows}):
        assert get_fingerprint(DataLoader(texts, 5, collate_fn=collate_fn)) == get_fingerprint(texts)


@pytest.mark.parametrize(
    "collator_name", ["causal", "seq2seq", "flat", "varlen", "trl", "trl packed", "trl padding free"]
)
def test_loader_loss_matches_model_loss(collator_name, tokenizer):
    documents = [[*ids, 0] for ids in tokenizer(tiny.generate_texts(10, words=(2, 6))).input_ids]
    rows = [{"input_ids": ids, "labels": [-100, -100, *ids[2:]]} for ids in documents]
    if collator_name.startswith("trl"):
        from trl.trainer import sft_trainer

        collator = sft_trainer.DataCollatorForLanguageModeling(
            0, padding_free="free" in collator_name, pad_to_multiple_of=8
        )
        if collator_name != "trl":
            rows = [
                {key: first[key] + second[key] for key in first}
                | {"seq_lengths": [len(first["labels"]), len(second["labels"])]}
                for first, second in zip(rows[::2], rows[1::2], strict=True)
            ]
    elif collator_name == "causal":
        rows = [{"input_ids": ids} for ids in documents]
        collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    elif collator_name == "seq2seq":
        collator = transformers.DataCollatorForSeq2Seq(tokenizer, pad_to_multiple_of=8)
    else:
        collator = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=collator_name == "varlen")
    model, loader = tiny.create_llama().eval(), DataLoader(rows, 3, collate_fn=collator)
    nats = tokens = 0
    for batch in loader:
        target_count = int((batch["labels"][:, 1:] != -100).sum())
        nats, tokens = nats + model(**batch, use_cache=False).loss.item() * target_count, tokens + target_count
    result = evaluate(model, loader, tokenizer, window=64)
    assert (result.tokens, result.nats) == (tokens, pytest.approx(nats, rel=1e-5))


def test_masked_lm_collators_are_rejected():
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tiny.create_markerless_tokenizer(), mask_token="<unk>", pad_token="</s>"
    )
    collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm_probability=0.5, seed=1)
    for collate_fn in (collator, lambda rows: collator(rows)):
        with pytest.raises(ValueError, match=r"(?i)masked.l"):
            get_fingerprint(DataLoader(ROWS.tolist(), 4, collate_fn=collate_fn))


def test_domain_column_is_preserved_by_collator():
    rows = [{"input_ids": ids, "set": index % 2} for index, ids in enumerate(ROWS)]
    for collate_fn in (None, transformers.default_data_collator):
        corpus = Corpus(DataLoader(rows, 3, collate_fn=collate_fn), domain_column="set")
        assert [chunk.domain for chunk in corpus.read_chunks(SpecialIds())] == list("0101010")


def test_rank_sharded_stream_is_rejected(monkeypatch):
    stream = datasets.Dataset.from_dict({"input_ids": ROWS.tolist()}).to_iterable_dataset()
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "1")
    assert get_fingerprint(RankShardedStream()) == get_fingerprint(ROWS)
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert (
        get_fingerprint(stream)
        == get_fingerprint(DataLoader(stream))
        == get_fingerprint(RowStream())
        == get_fingerprint(ROWS)
    )
    for dataset in (split_dataset_by_node(stream, 0, 2), RankShardedStream()):
        for source in (dataset, DataLoader(dataset)):
            with pytest.raises(ValueError, match="is sharded by rank"):
                get_fingerprint(source)
