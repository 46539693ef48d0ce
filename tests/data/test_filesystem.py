"""URLs, redaction of secrets, and saved dataset directories."""

import gzip
import json
import threading
import traceback
from argparse import Namespace
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import datasets
import fsspec
import pytest
from fsspec.registry import known_implementations

from ppl_callbacks import Corpus, Evaluator
from ppl_callbacks.cli import sources
from tests.data.samples import (
    DATAFRAME,
    JSONL,
    TABLE_FILES,
    TEXTS,
    get_fingerprint,
    to_records,
    write_file,
    write_megatron_shard,
)


class FailingRequestHandler(SimpleHTTPRequestHandler):
    def send_head(self):
        if "forbidden" in self.path:
            return self.send_error(403)
        if "dropped" in self.path:
            self.send_response(200)
            self.send_header("Content-Length", "99")
            return self.end_headers()
        return super().send_head()

    def log_message(self, *_):
        pass


@pytest.fixture
def server_url(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(FailingRequestHandler, directory=tmp_path)) as http_server:
        threading.Thread(target=http_server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{http_server.server_port}"
        http_server.shutdown()


@pytest.mark.parametrize("protocol", ["memory", "http", "file"])
def test_urls_match_local_files(protocol, server_url, tmp_path):
    for name, content in TABLE_FILES.items():
        write_file(name, content)
    write_file("a.jsonl.gz", gzip.compress(JSONL.encode()))
    DATAFRAME.to_parquet("a.parquet")
    for index, text in enumerate(TEXTS):
        write_file(f"directory/part{index // 2}/{index}.txt", text)
    write_file("directory/.DS_Store", b"\xff")
    datasets.Dataset.from_pandas(DATAFRAME).save_to_disk("saved", num_shards=2)
    documents = [[5, 6, 7], [8, 9, 10, 11]]
    write_megatron_shard("shard", documents)
    root = {"memory": f"memory://{tmp_path.name}", "http": server_url, "file": tmp_path.as_uri()}[protocol]
    if protocol == "memory":
        fsspec.filesystem("memory").put(str(tmp_path), root, recursive=True)
    names = [*TABLE_FILES, "a.jsonl.gz", "a.parquet", "directory/", "directory/*/*.txt", "saved/"]
    assert {name: get_fingerprint(f"{root}/{name}") for name in names} == dict.fromkeys(names, get_fingerprint(TEXTS))
    assert get_fingerprint(f"{root}/shard.bin") == get_fingerprint(to_records(documents))
    listings = [
        [(file.name, file.size) for file in Corpus(path).list_files()] for path in (f"{root}/directory/", "directory")
    ]
    assert listings[0] == listings[1]


def test_url_secrets_are_redacted_from_results_and_errors(server_url, tokenizer, model):
    write_file("a.jsonl", JSONL)
    write_file("directory/a.txt", "ba")
    signed_url = server_url.replace("//", "//user:SECRET@") + "/{}?key=SECRET/a.b&more=SECRET*"
    columns = dict.fromkeys(("column", "prompt_column", "completion_column", "domain_column"))
    options = Namespace(**columns, token_dtype=None, split_at_eos=False)
    data = sources.build_heldout_data(["web=" + signed_url.format("a.jsonl")], options)
    assert get_fingerprint(data) == get_fingerprint({"web": TEXTS})
    serialized = json.dumps(Evaluator(data, tokenizer, window=16)(model).to_dict())
    assert "SECRET" not in serialized + repr(data) + repr(data["web"].list_files())
    for name, message in [
        ("missing.jsonl", "404"),
        ("forbidden.jsonl", "403"),
        ("dropped.txt", "dropped.txt: cannot be read"),
        ("directory", "is a web page"),
    ]:
        with pytest.raises((OSError, ValueError), match=message) as error_info:
            get_fingerprint(signed_url.format(name))
        assert "SECRET" not in "".join(traceback.format_exception(error_info.value))


def test_invalid_url_error_reports_cause(monkeypatch):
    implementation = {"class": "absent_backend.FileSystem", "err": "Install absent_backend"}
    monkeypatch.setitem(known_implementations, "absent", implementation)
    with pytest.raises(ImportError, match=r"absent://bucket/a.jsonl requires .* Install absent_backend"):
        get_fingerprint("absent://key:SECRET@bucket/a.jsonl")
    with pytest.raises(OSError, match="Protocol not known"):
        get_fingerprint("unheard://a.jsonl")
    with pytest.raises(FileNotFoundError, match="No file at 'memory://nothing/"):
        get_fingerprint("memory://nothing/*.jsonl")
    with pytest.raises(FileNotFoundError, match="as a string"):
        get_fingerprint(Path("memory://a.jsonl"))


def test_saved_dataset_matches_source_and_requires_single_split():
    heldout = datasets.Dataset.from_pandas(DATAFRAME)
    heldout.save_to_disk("sharded", num_shards=3)
    datasets.load_from_disk("sharded").map(lambda row: {"text": "a cache file in the same directory"})
    datasets.DatasetDict(test=heldout).save_to_disk("single_split")
    with_hidden_column = heldout.add_column("input_ids", [[1, 2]] * len(TEXTS))
    with_hidden_column.with_format(columns=["text"]).save_to_disk("formatted")
    assert {get_fingerprint(directory) for directory in ("sharded", "single_split", "formatted")} == {
        get_fingerprint(TEXTS)
    }
    datasets.DatasetDict(train=heldout.select([0]), validation=heldout).save_to_disk("both")
    with pytest.raises(ValueError, match=r"Corpus\('both/validation'\)"):
        get_fingerprint("both")
    assert get_fingerprint(Corpus("both/validation")) == get_fingerprint(TEXTS)


def test_saved_json_features_are_decoded():
    features = datasets.Features(text=datasets.Json())
    datasets.Dataset.from_dict({"text": [json.dumps(text) for text in TEXTS]}, features).save_to_disk("saved")
    assert get_fingerprint("saved") == get_fingerprint(TEXTS)
