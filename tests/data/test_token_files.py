"""NumPy, llm.c, Megatron, Dolma and raw token files."""

import csv
import gzip
import struct
from pathlib import Path

import numpy as np
import pytest
import torch

from ppl_callbacks import Corpus, Evaluator
from tests.data.samples import get_fingerprint, to_records, write_file, write_megatron_shard


@pytest.fixture
def documents(tokenizer, texts):
    return [[*tokenizer(text).input_ids, tokenizer.eos_token_id] for text in texts]


def encode_llmc_shard(ids, magic=20240520, version=1, dtype="<u2"):
    return struct.pack("<3i", magic, version, len(ids)).ljust(1024, b"\0") + np.array(ids, dtype).tobytes()


def write_dolma_shard(prefix, documents, dtype):
    path = write_file(f"{prefix}.npy", np.concatenate(documents).astype(dtype).tobytes())
    ends = np.cumsum([len(ids) for ids in documents])
    with gzip.open(f"{prefix}.csv.gz", "wt") as stream:
        csv.writer(stream).writerows(
            (end - len(ids), end, "id, quoted", "a.jsonl", 1) for ids, end in zip(documents, ends, strict=True)
        )
    return path


def test_token_sources_match_input_ids_and_split_at_eos(tokenizer, model, texts):
    rows = [[0, *tokenizer(text).input_ids] for text in texts]
    flat_ids = np.concatenate(rows).astype(np.uint16)
    flat_ids.tofile("a.bin")
    np.save("a.npy", flat_ids.astype(np.int64))
    write_file("b.bin.gz", gzip.compress(flat_ids.tobytes()))
    sources = [
        Corpus("a.bin", dtype="uint16"),
        Corpus("b.bin.gz", dtype=np.uint16),
        "a.npy",
        torch.tensor(flat_ids.tolist()),
    ]
    assert {get_fingerprint(source) for source in sources} == {get_fingerprint([{"input_ids": flat_ids.tolist()}])}
    split_result = Evaluator(Corpus("a.npy", split_at_eos=True), tokenizer, window=64, stride=64)(model)
    text_result = Evaluator(texts, tokenizer, window=64, stride=64)(model)
    assert (split_result.tokens, split_result.bytes) == (len(flat_ids) - 1, text_result.bytes)
    assert len(split_result.blocks.names) == len(texts)
    flat_ids.astype(np.uint32).tofile("wide.bin")
    with pytest.raises(ValueError, match="wider than uint16"):
        get_fingerprint(Corpus("wide.bin", dtype="uint16"))


@pytest.mark.parametrize("split_at_eos", [False, True])
def test_token_stream_files_match_in_memory_ids(documents, split_at_eos):
    ids = np.concatenate(documents)
    sources = [
        (write_file("gpt2.bin", encode_llmc_shard(ids)), None),
        ("gpt2.bin", "uint16"),
        (write_file("gpt2.bin.gz", gzip.compress(encode_llmc_shard(ids))), None),
        (write_file("llama.bin", encode_llmc_shard(ids, 20240801, 7, "<u4")), None),
        (write_file("olmo.npy", ids.astype("<u4").tobytes()), "uint32"),
    ]
    fingerprints = {get_fingerprint(Corpus(path, dtype=dtype, split_at_eos=split_at_eos)) for path, dtype in sources}
    assert fingerprints == {get_fingerprint(Corpus(ids, split_at_eos=split_at_eos))}


def test_index_file_provides_dtype_and_document_boundaries(documents):
    sources = [
        write_megatron_shard("m/a", documents),
        write_megatron_shard("wide", documents, 4, "<i4"),
        "m",
        "m/*",
        write_dolma_shard("o/a", documents, "<u2"),
        write_dolma_shard("olmo2", documents, "<u4"),
        "o",
        Corpus("o", dtype="uint16"),
    ]
    assert {get_fingerprint(source) for source in sources} == {get_fingerprint(to_records(documents))}
    assert get_fingerprint(to_records(documents)) != get_fingerprint(np.concatenate(documents))


def test_split_at_eos_uses_index_boundaries_only_without_eos(documents):
    actual = get_fingerprint(Corpus(write_megatron_shard("a", documents), split_at_eos=True))
    assert actual == get_fingerprint(Corpus(np.concatenate(documents), split_at_eos=True))
    without_eos = [ids[:-1] for ids in documents]  # without --append-eod, only the index has the boundaries
    actual = get_fingerprint(Corpus(write_megatron_shard("b", without_eos), split_at_eos=True))
    assert actual == get_fingerprint(to_records(without_eos))


def test_csv_next_to_npy_with_header_is_read_as_data(documents):
    np.save("a.npy", np.asfortranarray([ids[:5] for ids in documents]))
    write_file("a.csv.gz", gzip.compress(b"text\nba be\n"))
    assert get_fingerprint("a.*") == get_fingerprint(["ba be", *to_records(ids[:5] for ids in documents)])


def test_dtype_mismatch_and_corrupt_shards_are_rejected(documents):
    ids = np.concatenate(documents)
    np.save("with_header.npy", ids)
    write_megatron_shard("short", documents)
    write_file("short.bin", Path("short.bin").read_bytes()[:-2])
    write_megatron_shard("corrupt", documents)
    write_file("corrupt.idx", Path("corrupt.idx").read_bytes()[:-8])
    write_dolma_shard("dolma", documents, "<u2")
    write_file("dolma.npy", Path("dolma.npy").read_bytes()[:-2])
    large_vocabulary_ids = np.random.default_rng(0).integers(100_000, size=999).astype("<u4")
    for path, dtype, message in [
        (write_file("a.bin", encode_llmc_shard(ids)), "uint32", "llm.c header specifies uint16, but dtype= is uint32"),
        (write_megatron_shard("m", documents), "int32", "m.idx specifies uint16"),
        (write_dolma_shard("o", documents, "<u4"), "uint16", "o.csv.gz specifies uint32"),
        ("with_header.npy", "uint16", "NumPy header specifies int64"),
        (write_file("b.bin", encode_llmc_shard(ids)[:-2]), None, "b.bin: .*truncated"),
        (write_file("c.bin", encode_llmc_shard(ids, version=2)), None, "version 2"),
        ("short.bin", None, "short.bin: .*truncated"),
        ("corrupt.bin", "uint16", "corrupt.idx: not a Megatron index"),
        ("dolma.npy", None, "does not match the shard size"),
        ("m.idx", "uint16", "pass m.bin"),
        (write_file("raw.npy", large_vocabulary_ids.tobytes()), None, "raw.npy has no header.*dtype="),
        ("raw.npy", "uint16", "wider than uint16"),
    ]:
        with pytest.raises(ValueError, match=message):
            get_fingerprint(Corpus(path, dtype=dtype))
