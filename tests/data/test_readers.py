"""Row file formats, compression, parse errors and size limits."""

import bz2
import gzip
import json
import lzma

import pandas as pd
import pytest
from compression import zstd

from ppl_callbacks.data import filesystem
from ppl_callbacks.data.corpus import find_files
from ppl_callbacks.data.readers import read_json_rows
from tests.data.samples import JSONL, TABLE_FILES, TEXTS, get_fingerprint, write_file


@pytest.mark.parametrize("name", TABLE_FILES)
def test_fingerprint_ignores_format_compression_and_whitespace(name):
    text, data = TABLE_FILES[name], TABLE_FILES[name].encode()
    variants = [
        (name, data),
        (name.upper(), data),
        (name, "\ufeff" + text.replace("\n", "\r\n")),
        (name, "\n" + text + "\n \n"),
        (name + ".GZ", gzip.compress(data)),
        (name + ".bz2", bz2.compress(data)),
        (name + ".xz", lzma.compress(data)),
        (name + ".zst", zstd.compress(data)),
        (name + ".zst", zstd.compress(data[:9]) + zstd.compress(data[9:])),
    ]
    assert {get_fingerprint(write_file(*variant)) for variant in variants} == {get_fingerprint(TEXTS)}


def test_table_with_mixed_row_types_matches_records():
    rows = [{"text": "ba be"}, {"prompt": "bi", "completion": " bo"}]
    dataframe = pd.DataFrame([rows[0], {}, rows[1]])
    assert (
        get_fingerprint(dataframe)
        == get_fingerprint(write_file("a.csv", dataframe.to_csv(index=False)))
        == get_fingerprint(rows)
    )


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "ok\nok\ncafé".encode("latin-1"), "a.txt:3: not UTF-8"),
        ("a.txt", "some text".encode("utf-16"), "a.txt:1: not UTF-8"),
        ("a.txt", "some text".encode("utf-16-le"), "a.txt:1: not UTF-8"),
        ("a.jsonl", '{"text": "a"}\n\n{"text": "b', "a.jsonl:3: invalid JSON"),
        ("a.jsonl", '{"text": "a"}\n{"body": "b"}', r"a.jsonl:2: no column 'text'; the columns are \['body'\]"),
        ("a.jsonl", '{"text": null, "id": 1}', "a.jsonl:1: 'text' is null"),
        ("a.jsonl", '{"text": 5}', "a.jsonl:1: 'text' must be text"),
        ("a.jsonl", '{"text": "\\ud83d"}', "a.jsonl:1: .*surrogate"),
        ("a.json", '[\n"a",\n"b"', "a.json:3: invalid JSON"),
        ("a.csv", "text\nba\nbe, bi\n", "a.csv:3: 2 cells"),
        ("a.csv", 'id,text\n1,"ba\n2,be\n', "a.csv:2: unexpected end"),
        ("a.csv", "text,text\na,b\n", "duplicate column 'text'"),
        ("a.csv", "text\n", "Nothing to score"),
        ("a.txt", "", "Nothing to score"),
        ("a.bin", b"\x01\x00", "dtype="),
        ("a.parquet", "text", "a.parquet: not a readable Parquet"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode(), mtime=0)[:-12], "a.jsonl.gz: cannot be read"),
        (
            "a.txt.zst",
            zstd.compress(JSONL.encode())[:-3],
            "a.txt.zst: cannot be read: .*ended before the end-of-stream marker",
        ),
        ("a.txt.zst", "plain text", "a.txt.zst: cannot be read"),
        ("a.arrow", "text", "a.arrow: not a readable Arrow"),
        ("a.csv", "My set\n\nid,text\n1,ba\n", "Line 3 looks like the header: delete the title"),
        ("a.csv", "My set,\nid,text\n1,ba\n", "Line 2 looks like the header"),
        ("a.csv", "sep=;\nid;text\n1;ba;be\n", "a.csv:3: 3 cells"),
        ("a.jsonl", TABLE_FILES["array.json"], "a.jsonl:1: expected one row per line, got a JSON array.*to .json"),
        (
            "a.jsonl",
            '[{"text": "a"}, {"text": "b"}]',
            "a.jsonl:1: expected one row per line, got a JSON array.*to .json",
        ),
        ("a.json", '["a",]', "a.json:1: invalid JSON at column 6"),
        ("a.json", '["a"]\n["b"]', "a.json:2: invalid JSON.*Extra data"),
        ("a.zip", "PK", "extract it"),
    ],
)
def test_invalid_file_error_reports_location_and_cause(name, content, message):
    with pytest.raises((ValueError, OSError), match=message):
        get_fingerprint(write_file(name, content))


@pytest.mark.parametrize("chunk_size", [1, 2, 7, 50])
def test_json_array_parsing_is_independent_of_chunk_size(chunk_size, monkeypatch):
    monkeypatch.setattr(filesystem, "DOCUMENT_CHUNK_CHARACTERS", chunk_size)
    rows = [{"text": text, "more": [True, None, -1.5e-7, float("-inf"), {"a": "]"}]} for text in TEXTS]
    for indent in (None, 2):
        text = json.dumps(rows, indent=indent)
        assert [row for _, row in read_json_rows(*find_files(write_file("a.json", text)))] == rows
        invalid_json = text[:-80] + text[-80:].replace(":", ";")
        with pytest.raises(json.JSONDecodeError) as expected_error:
            json.loads(invalid_json)
        with pytest.raises(
            ValueError, match=f":{expected_error.value.lineno}: .* column {expected_error.value.colno}:"
        ):
            get_fingerprint(write_file("a.json", invalid_json))


@pytest.mark.parametrize(
    ("name", "prefix", "filler", "million_repeats", "message"),
    [
        ("a.jsonl.zst", '{"text": "', "a", 99, "500 times its size"),
        ("a.json.zst", '["', "a", 99, "500 times its size"),
        ("a.bin.zst", "", "a", 99, "500 times its size"),
        ("a.jsonl", '{"text": "', "a", 33, "32,000,000 characters"),
        ("a.json", '["', "a", 33, "32,000,000 characters"),
        ("a.csv", "text\n", "a", 33, "32,000,000 characters"),
        ("a.csv", "text\n", "a,", 5, "4,000,000 delimiters"),
        ("a.jsonl", '{"text": [', "[],", 3, "4,000,000 commas and brackets"),
        ("a.jsonl", '{"text": ', "[", 1, "nested too deeply"),
        ("a.json", "", "[", 1, "nested too deeply"),
    ],
)
def test_oversized_input_error_reports_file_and_limit(name, prefix, filler, million_repeats, message):
    content = (prefix + filler * million_repeats * 10**6).encode()
    write_file(name, zstd.compress(content) if name.endswith(".zst") else content)
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        get_fingerprint(name)


@pytest.mark.parametrize("name", ["a.jsonl", "a.json"])
@pytest.mark.parametrize("column", ["text", "input_ids"])
def test_deep_json_within_parser_limit_is_rejected_with_file_name(name, column):
    write_file(name, f'{{"{column}": {"[" * 2000}1{"]" * 2000}}}'.encode())
    with pytest.raises(ValueError, match=f"{name}:1.*nested too deeply.*limit of 200 levels"):
        get_fingerprint(name)


def test_parquet_above_compression_ratio_limit_is_rejected():
    pd.DataFrame({"text": ["a" * 9_000_000]}).to_parquet("a.parquet", compression="zstd")
    with pytest.raises(ValueError, match=r"^a\.parquet decompresses to .*500 times its size"):
        get_fingerprint("a.parquet")
