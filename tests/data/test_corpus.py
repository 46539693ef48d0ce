"""Source types, file discovery and domain names."""

from pathlib import Path

import datasets
import pytest

from ppl_callbacks import Corpus
from tests.data.samples import DATAFRAME, JSONL, TEXTS, get_fingerprint, write_file
from tests.support import tiny


def test_text_file_is_read_as_single_document():
    text = "\n".join(tiny.generate_texts(4000))
    assert get_fingerprint(write_file("A.TXT", "\ufeff" + text.replace("\n", "\r\n"))) == get_fingerprint([text])


def test_equivalent_sources_have_equal_fingerprints():
    DATAFRAME.to_parquet("a.parquet")
    for index, text in enumerate(TEXTS):
        write_file(f"directory [1]/part{index // 2}/{index}.txt", text)
    write_file("directory [1]/.DS_Store", b"\xff")
    dataset = datasets.Dataset.from_pandas(DATAFRAME)
    renamed = Corpus(dataset.rename_column("text", "body"), column="body")
    paths = sorted(Path("directory [1]").rglob("*.txt"))
    sources = [
        "a.parquet",
        "directory [1]",
        "directory*/**/*.txt",
        paths,
        dataset,
        dataset.to_iterable_dataset(),
        renamed,
        DATAFRAME,
        DATAFRAME["text"],
        iter(TEXTS),
        ["", *TEXTS, {"text": None, "id": None}],
    ]
    assert {get_fingerprint(source) for source in sources} == {get_fingerprint(TEXTS)}


def test_ambiguous_sources_are_rejected():
    write_file("data/a.jsonl", JSONL)
    write_file("data/README.md", "about")
    for data, message in [
        ("data", "mixes plain text"),
        ("some text", "pass text in a list"),
        (["data/a.jsonl"], "pathlib.Path"),
        ({"macro": TEXTS}, "collide"),
        ({"a": TEXTS, "a_clean": TEXTS}, "collide"),
        ({"a/b": TEXTS}, "only letters"),
        ({"input_ids": [[1, 2]]}, "look like columns"),
        ({"a": TEXTS, "b": []}, "Nothing to score in b"),
    ]:
        with pytest.raises((ValueError, OSError), match=message):
            get_fingerprint(data)
