"""Sample data and file writers shared by the data tests."""

import json
import struct
from pathlib import Path

import numpy as np
import pandas as pd

from ppl_callbacks import Evaluator
from tests.support import tiny

TEXTS = ["ba, be; bi", 'a "quoted"\nline 🐕', "tab\there", "NA", "007", "line\u2028separator"]
DATAFRAME = pd.DataFrame({"id": range(len(TEXTS)), "text": TEXTS})
JSONL = "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in TEXTS)
TABLE_FILES = {  # file name -> content; each contains exactly `TEXTS`
    "a.jsonl": JSONL,
    "lines.json": JSONL,
    "array.json": json.dumps([{"text": text} for text in TEXTS], indent=1),
    "strings.json": json.dumps(TEXTS),
    "a.csv": DATAFRAME.to_csv(index=False),
    "semicolons.csv": DATAFRAME.to_csv(index=False, sep=";"),
    "excel.csv": "sep=|\n" + DATAFRAME.to_csv(index=False, sep="|"),
    "capitals.csv": DATAFRAME.rename(columns=str.title).to_csv(index=False),
    "spaced.csv": "id, text\n" + "".join(f"1, {pd.Series([t]).to_csv(index=False, header=False)}" for t in TEXTS),
    "one-column.csv": DATAFRAME[["text"]].to_csv(index=False),
    "a.tsv": DATAFRAME.to_csv(index=False, sep="\t"),
}


def get_fingerprint(data):
    return Evaluator(data, tiny.get_tokenizer(), window=16).fingerprint


def to_records(documents):
    return [{"input_ids": ids} for ids in documents]


def write_file(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


def write_megatron_shard(prefix, documents, dtype_code=8, dtype="<u2"):
    """Write a .bin and .idx with two sequences per document, as --split-sentences does, and one empty document."""
    lengths = [length for ids in documents for length in (2, len(ids) - 2)]
    pointers = [sum(lengths[:index]) * np.dtype(dtype).itemsize for index in range(len(lengths))]
    boundaries = [0, *range(0, len(lengths) + 1, 2)]
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, dtype_code, len(lengths), len(boundaries))
    body = struct.pack(f"<{len(lengths)}i{len(pointers)}q{len(boundaries)}q", *lengths, *pointers, *boundaries)
    write_file(f"{prefix}.idx", header + body)
    return write_file(f"{prefix}.bin", np.concatenate(documents).astype(dtype).tobytes())
