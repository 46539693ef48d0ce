"""Packed, padded, masked and shifted token rows, compared with the equivalent plain documents."""

import io
import json
import re
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch

from ppl_callbacks import Corpus, Evaluator
from ppl_callbacks.data import rows
from ppl_callbacks.data.documents import SpecialIds
from tests.data.samples import get_fingerprint

DOCUMENTS = [[5, 6, 7, 8, 9, 10, 11], [12, 13], [14, 15, 16, 17, 18, 19], [20, 21, 22]]
PACKED_IDS = [token for ids in DOCUMENTS for token in ids]
LENGTHS = [len(ids) for ids in DOCUMENTS]
POSITION_IDS = [position for length in LENGTHS for position in range(length)]
SEGMENT_IDS = np.repeat([1, 2, 3, 4], LENGTHS).tolist()
GPT2_IDS, LLAMA_IDS, DISTINCT_PAD_IDS = SpecialIds(0, 0, 0), SpecialIds(1, 0, 0), SpecialIds(1, 0, 2)


def read_target_prefixes(source, special_ids=GPT2_IDS, **options):
    """Return, for each scored token, the ids of its context followed by the token."""
    prefixes = []
    for chunk in Corpus(source, **options).read_chunks(special_ids):
        ids, scored = chunk.content.ids.tolist(), chunk.content.scored
        prefixes += [ids[: index + 1] for index in range(1, len(ids)) if scored is None or scored[index]]
    return prefixes


def get_all_prefixes(documents):
    """Return the expected `read_target_prefixes` if every token after the first is scored."""
    return [ids[: index + 1] for ids in documents for index in range(1, len(ids))]


@pytest.mark.parametrize(
    "columns",
    [
        {"position_ids": POSITION_IDS},
        {"position_ids": [position + 2 for position in POSITION_IDS]},
        {"doc_lens": [*LENGTHS, 0, 0]},
        {"cu_seqlens": np.cumsum([0, *LENGTHS])},
        {"attention_mask": SEGMENT_IDS},
        {"seq_idx": SEGMENT_IDS},
    ],
)
def test_packed_row_matches_separate_documents(columns, tokenizer):
    packed = Evaluator([{"input_ids": PACKED_IDS, **columns}], tokenizer, window=16)
    assert packed.fingerprint == Evaluator(DOCUMENTS, tokenizer, window=16).fingerprint


@pytest.mark.parametrize(
    "columns",
    [
        {"position_ids": [*POSITION_IDS, 0, 0, 0]},
        {"position_ids": [*POSITION_IDS, 0, 1, 2]},
        {"input_pos": [*POSITION_IDS, 3, 4, 5], "seq_lens": [*LENGTHS, 3], "labels": PACKED_IDS + [-100] * 3},
        {"doc_lens": LENGTHS},
        {"attention_mask": [*SEGMENT_IDS, 0, 0, 0]},
    ],
)
def test_packed_row_padding_is_not_scored(columns):
    record = {"input_ids": [*PACKED_IDS, 0, 0, 0], **columns}
    assert read_target_prefixes([record], SpecialIds()) == get_all_prefixes(DOCUMENTS)


@pytest.mark.parametrize("column", ["loss_mask", "label_mask", "assistant_masks"])
@pytest.mark.parametrize("dtype", [int, bool, float])
def test_loss_mask_selects_scored_tokens(column, dtype):
    assert read_target_prefixes([{"input_ids": [5, 6, 7, 8], column: np.array([0, 0, 1, 0], dtype)}]) == [[5, 6, 7]]


def test_token_is_scored_only_if_labels_and_all_masks_select_it():
    row = {"input_ids": [5, 6, 7, 8, 9], "labels": [5, -100, 7, 8, 9]}
    masks = {"completion_mask": [1, 1, 0, 1, 1], "assistant_masks": [1, 1, 1, 1, 0]}
    assert read_target_prefixes([row | masks]) == [[5, 6, 7, 8]]


def test_single_token_packed_document_is_not_used_as_context():
    assert read_target_prefixes([{"input_ids": [5, 6, 7, 8, 9], "position_ids": [0, 1, 0, 0, 1]}]) == [[5, 6], [8, 9]]


@pytest.mark.parametrize("special_ids", [GPT2_IDS, LLAMA_IDS, DISTINCT_PAD_IDS])
@pytest.mark.parametrize("pad_left", [False, True])
@pytest.mark.parametrize("has_labels", [False, True])
@pytest.mark.parametrize(("bos_count", "eos_count"), [(0, 0), (0, 1), (1, 0), (1, 1)])
def test_padding_without_attention_mask_is_not_scored(special_ids, pad_left, has_labels, bos_count, eos_count):
    documents = [[special_ids.bos] * bos_count + ids + [special_ids.eos] * eos_count for ids in DOCUMENTS]

    def pad_row(ids, pad_value):
        padding = [pad_value] * (len(documents[0]) - len(ids))
        return padding + ids if pad_left else ids + padding

    records = [{"input_ids": pad_row(ids, special_ids.pad), "labels": pad_row(ids, -100)} for ids in documents]
    source = records if has_labels else torch.tensor([row["input_ids"] for row in records])
    assert read_target_prefixes(source, special_ids) == get_all_prefixes(documents)


def test_special_tokens_at_stream_chunk_ends_are_kept():
    chunks = [[0, 1, 5, 6, 0], [1, 7, 0, 1, 8], [9, 9, 9, 0, 1]]
    assert read_target_prefixes(chunks, LLAMA_IDS) == get_all_prefixes(chunks)
    with_empty_documents = [[5, 6, 7, 0, 0], [8, 0, 0, 9, 9], [0, 0, 0, 6, 7]]
    assert read_target_prefixes(with_empty_documents) == get_all_prefixes(with_empty_documents)


@pytest.mark.parametrize(
    "row",
    [
        [5, 6, 3, 3, 3, 3],
        {"input_ids": [3, 3, 3, 3, 5], "labels": [-100] * 4 + [5]},
        {"input_ids": [5, 3, 3, 3, 3], "labels": [5, 3, 3, 3, 3]},
    ],
)
def test_unknown_pad_id_is_rejected(row):
    with pytest.raises(ValueError, match="appear to be padded with id 3"):
        read_target_prefixes([row], SpecialIds())


@pytest.mark.parametrize("row_count", [40, 1100])
def test_long_end_run_is_rejected_unless_similar_interior_runs_exist(row_count):
    def read_chunks(chunks):
        return list(Corpus(chunks).read_chunks(SpecialIds()))

    chunks = np.random.default_rng(0).integers(4, 250, size=(row_count, 128))
    chunks[:, 7] = 3  # the id also occurs inside rows, as a document separator
    chunks[-2:, 20:] = 3
    with pytest.raises(ValueError, match="108 positions at one end of the row appear to be padded with id 3"):
        read_chunks(chunks)
    chunks[0, 30:90] = 3  # a run of similar length inside a row
    assert len(read_chunks(chunks)) == row_count


def test_rare_end_run_is_kept_as_text():
    chunks = np.random.default_rng(0).integers(4, 250, size=(400, 128))
    chunks[0, -20:] = 3
    assert [chunk.content.ids.tolist() for chunk in Corpus(chunks).read_chunks(GPT2_IDS)] == chunks.tolist()


def test_scalar_metadata_columns_are_ignored():
    assert read_target_prefixes([{"input_ids": [5, 6], "targets": "ba", "seq_idx": 7}]) == [[5, 6]]


def test_shifted_labels_match_unshifted_documents():
    pairs = [(np.array(ids[:-1]), np.array(ids[1:])) for ids in DOCUMENTS]
    padded_pairs = [([*ids[:-1], 0, 0], [*ids[1:], -1, -1]) for ids in DOCUMENTS]
    torchtune = [{"tokens": ids, "labels": [*ids[1:], -100], "mask": [False] * len(ids)} for ids in DOCUMENTS]
    for source in (pairs, padded_pairs, torchtune):
        assert read_target_prefixes(source) == get_all_prefixes(DOCUMENTS)
    masked = {"tokens": [5, 6, 7], "labels": [6, 7, 8], "loss_mask": [0.0, 0.0, 1.0]}
    assert read_target_prefixes([masked]) == [[5, 6, 7, 8]]


@pytest.mark.parametrize("special_ids", [GPT2_IDS, SpecialIds(bos=0), SpecialIds(bos=0, eos=1)])
def test_split_at_eos_applies_to_all_source_types(special_ids, monkeypatch):
    monkeypatch.setattr(rows, "_SCAN_BLOCK_TOKENS", 4)
    ids = [0, 5, 6, 0, 7, 8, 9, 0, 10]
    np.save("rows.npy", [ids])
    expected = get_all_prefixes([[0, 5, 6, 0], [0, 7, 8, 9, 0], [0, 10]])
    for source in (np.array(ids), [np.array(ids)], [{"input_ids": ids}], "rows.npy", [(ids[:-1], ids[1:])]):
        assert read_target_prefixes(source, special_ids, split_at_eos=True) == expected
    masked = [{"input_ids": ids, "loss_mask": [0, 0, 0, 0, 0, 1, 0, 0, 0]}]
    assert read_target_prefixes(masked, special_ids, split_at_eos=True) == [[0, 7, 8]]


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (["ba"], {"split_at_eos": True}, "split_at_eos=True applies only to token ids"),
        ("a.txt", {"split_at_eos": True}, "split_at_eos=True applies only to token ids"),
        ("a.txt", {"column": "body"}, "column='body' cannot apply"),
        (["ba"], {"column": "body"}, "column='body' cannot apply"),
        (np.arange(9), {"domain_column": "set"}, "domain_column='set' cannot apply"),
        (DOCUMENTS, {"dtype": "uint16"}, "cannot apply to a list"),
        ([{"input_ids": [5, 6], "loss_mask": [1, 0.5]}], {}, "cannot be weighted"),
        ([{"input_ids": [5, 6], "mask": [1, 0]}], {}, "Pass it as 'loss_mask'"),
        ([{"input_ids": [5, 6], "position_ids": [0, 7]}], {}, "skips positions"),
        ([{"input_ids": PACKED_IDS, "doc_lens": [3, 4]}], {}, "must sum to"),
        ([{"input_ids": [5, 0, 0, 0], "labels": [5, 0, 0, 0]}], {}, "labels score padding"),
        ([([5, 6, 7], [1, 1, 1])], {}, "neither the ids"),
    ],
)
def test_inapplicable_options_and_invalid_columns_are_rejected(source, options, message):
    Path("a.txt").write_text("ba")
    with pytest.raises(ValueError, match=message):
        read_target_prefixes(source, **options)


def test_code_suggested_in_errors_reads_expected_data():
    def run_suggested_code(source, **variables):
        with pytest.raises((TypeError, ValueError)) as error_info:
            get_fingerprint(source)
        return get_fingerprint(eval(re.findall("`(.+?)`", str(error_info.value))[-1], {"json": json, **variables}))

    line = json.dumps({"text": "ba be"})
    Path("a.jsonl").write_text(line)
    with open("a.jsonl") as file:
        assert run_suggested_code(file) == get_fingerprint(["ba be"])
    file = io.StringIO(line)
    assert run_suggested_code(file, file=file) == get_fingerprint(["ba be"])
    splits = {"train": ["bo"], "test": ["ba be"]}
    data = datasets.DatasetDict(
        {name: datasets.Dataset.from_dict({"text": records}) for name, records in splits.items()}
    )
    assert run_suggested_code(data, data=data) == get_fingerprint(["ba be"])
    records = [{"instruction": "ba", "input": extra, "output": "be"} for extra in ("bi", "")]
    expected_records = [{"prompt": prompt, "completion": "be"} for prompt in ("ba\n\nbi\n\n", "ba\n\n")]
    assert run_suggested_code(records, rows=records) == get_fingerprint(expected_records)
