"""`Corpus`, a source of held-out documents: its validation, file discovery and dispatch by file format."""

import glob
import io
import os
import posixpath
import re
from collections.abc import Iterable, Iterator, Mapping, Sized
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, replace
from itertools import pairwise
from pathlib import Path, PurePosixPath
from typing import Any

from numpy.typing import DTypeLike

from ppl_callbacks.data.documents import Document, SpecialIds, TokenIds
from ppl_callbacks.data.filesystem import (
    File,
    is_http,
    is_url,
    read_text_chunks,
    redact_url,
    resolve_url,
    strip_query,
    wrap_read_errors,
)
from ppl_callbacks.data.loaders import is_loader, validate_causal_collator
from ppl_callbacks.data.readers import (
    find_header_below_title,
    list_saved_dataset_files,
    read_arrow_rows,
    read_csv_rows,
    read_json_rows,
    read_jsonl_rows,
    read_parquet_rows,
)
from ppl_callbacks.data.rows import ColumnOptions, DocumentParser, read_in_memory_chunks
from ppl_callbacks.data.token_files import TokenShard, exclude_index_files, read_shard

_ROW_READERS = {
    "jsonl": read_jsonl_rows,
    "json": read_json_rows,
    "parquet": read_parquet_rows,
    "arrow": read_arrow_rows,
}
_METRIC_QUALIFIERS = ("clean", "word", "completion")  # as in heldout_clean_bpb and heldout_word_ppl


@dataclass(frozen=True, eq=False)
class Corpus:
    """A source of held-out data, with the options for reading it.

    Args:
        source: A path, directory or glob; a list of `Path`s; a `DataLoader`; or any iterable of texts or records.
        column: The column that contains the text, messages or token ids, if not a standard one.
        prompt_column: The column of prompts, if not `prompt`.
        completion_column: The column of completions, if not `completion`.
        domain_column: The column that contains each row's domain name. Use a dotted path for a nested field.
        dtype: The integer type of a flat `.bin` token file, such as `"uint16"`.
        split_at_eos: Whether to split token ids into documents at each EOS token, or at each BOS if there is no EOS.
    """

    source: Any
    _: KW_ONLY
    column: str | None = None
    prompt_column: str | None = None
    completion_column: str | None = None
    domain_column: str | None = None
    dtype: DTypeLike | None = None
    split_at_eos: bool = False

    def __post_init__(self) -> None:
        source = self.source
        is_readable = isinstance(source, os.PathLike | Iterable) or hasattr(source, "__getitem__")
        if not is_readable or isinstance(source, Mapping | bytes):
            raise TypeError(
                "Held-out data must be a path, a list of texts or records, a dataset, a Corpus, "
                f"or a dict of those by domain name; got {type(source).__name__}."
            )
        if isinstance(source, io.IOBase) or isinstance(getattr(source, "file", None), io.IOBase):
            raise _create_file_object_error(source)
        if is_loader(source):
            validate_causal_collator(source)
        if self.dtype is not None and not self._paths:
            raise ValueError(f"dtype= is the type of a flat token file, and cannot apply to a {type(source).__name__}.")
        if self.column and (self.prompt_column or self.completion_column):
            raise ValueError("Pass either column= or prompt_column= and completion_column=, not both.")

    def __repr__(self) -> str:
        paths = ", ".join(redact_url(os.fspath(path)) for path in self._paths[:3])
        return f"Corpus({paths or type(self.source).__name__})"

    @property
    def _paths(self) -> list[str | os.PathLike[str]]:
        source = self.source
        if isinstance(source, str | os.PathLike):
            return [source]
        if isinstance(source, list | tuple) and all(isinstance(item, os.PathLike) for item in source):
            return list(source)
        return []

    @property
    def is_stream(self) -> bool:
        """Whether the source has no length, and so may be infinite."""
        source = self.source.dataset if is_loader(self.source) else self.source
        return not self._paths and not isinstance(source, Sized)

    def list_files(self) -> list[File]:
        """Return the source's files in reading order."""
        return [file for path in self._paths for file in find_files(path)]

    def read_chunks(self, special_ids: SpecialIds) -> Iterator[Document]:
        """Lazily yield every document in order, with long documents split into chunks."""
        columns = ColumnOptions(self.column, self.prompt_column, self.completion_column, self.domain_column)
        parser = DocumentParser(columns, special_ids, self.split_at_eos)
        chunks: Iterator[Document]
        if self._paths:
            chunks = (chunk for file in self.list_files() for chunk in _read_file_chunks(file, parser, self.dtype))
        else:
            chunks = read_in_memory_chunks(self.source, parser)
        for chunk in chunks:
            if not isinstance(chunk.content, TokenIds):
                if self.split_at_eos:
                    raise ValueError(
                        f"{chunk.location} is text, and split_at_eos=True applies only to token ids. "
                        "Omit it for this source."
                    )
                if not chunk.row:
                    columns.validate_unset(f"{chunk.location} is plain text")
            yield chunk


def _create_file_object_error(file: Any) -> TypeError:
    name = getattr(file, "name", None)
    if isinstance(name, str) and os.path.isfile(name):
        hint = f"Pass its path, `{name!r}`."
    else:
        hint = "Pass `[file.read()]` for one text, or `[json.loads(line) for line in file]` for JSON Lines."
    return TypeError(f"Cannot infer the format of an open file object. {hint}")


def create_domain_corpora(data: Any) -> dict[str, Corpus]:
    """Return a `Corpus` for each domain name in `data`. A single source has the name ''."""
    if not isinstance(data, Mapping):
        return {"": data if isinstance(data, Corpus) else Corpus(data)}
    if not data:
        raise ValueError("The dict of held-out domains is empty.")
    _validate_no_training_split(data)
    if {"input_ids", "messages", "completion"} & set(data):
        raise ValueError(f"Dict keys must be domain names, but {list(data)} look like columns. Pass a list of records.")
    reserved_names = get_reserved_domain_names(data)
    for name in data:
        if not isinstance(name, str) or not re.fullmatch(r"\w[\w.-]*", name):
            raise ValueError(f"A domain name must contain only letters, digits, '_', '.' and '-'; got {name!r}.")
        if name in reserved_names:
            raise ValueError(f"The logged keys of the domain {name!r} would collide with other keys. Rename it.")
    return {name: source if isinstance(source, Corpus) else Corpus(source) for name, source in data.items()}


def _validate_no_training_split(data: Mapping[Any, Any]) -> None:
    """Raise if `data` is a `DatasetDict` with a 'train' split. A plain dict is exempt: the user chose its keys."""
    if type(data).__name__.endswith("DatasetDict") and "train" in data:
        split = next((str(name) for name in data if name != "train"), "train")
        raise ValueError(
            f"This {type(data).__name__} contains a 'train' split, which would be scored as held-out data. "
            f"Pass a single split, such as `data[{split!r}]`."
        )


def get_reserved_domain_names(domains: Iterable[str]) -> set[str]:
    """Return the domain names whose logged keys would collide with the pooled keys or with those of `domains`."""
    qualified_names = (f"{name}_{qualifier}" for name in domains for qualifier in _METRIC_QUALIFIERS)
    return {"macro", *_METRIC_QUALIFIERS, *qualified_names}


def list_local_files(data: Any) -> Iterator[str]:
    """Yield the path of each local file in the held-out `data`."""
    for corpus in create_domain_corpora(data).values():
        yield from (file.path for file in corpus.list_files() if file.filesystem is None)


def find_files(pattern: str | os.PathLike[str]) -> list[File]:
    """Return the data files of a path, URL, directory or glob in reading order. Raise if there are none."""
    location = os.fspath(pattern)
    files = _find_remote_files(location) if is_url(location) else _find_local_files(location)
    if not files and (collapsed_scheme := re.match(r"\w\w+:/(?!/)", location)):
        raise FileNotFoundError(
            f"Path() collapses the '//' of a URL, giving {collapsed_scheme[0]!r}. Pass the URL as a string."
        )
    if not files:
        hint = " A string is a path, URL, directory or glob; pass text in a list." if isinstance(pattern, str) else ""
        raise FileNotFoundError(f"No file at {redact_url(location)[:200]!r}.{hint}")
    files = exclude_index_files(files)
    text_file_names = [file.name for file in files if file.format == "text"]
    data_file_names = [file.name for file in files if file.format != "text"]
    if text_file_names and data_file_names:
        raise ValueError(
            f"{redact_url(location)} mixes plain text ({text_file_names[0]}) with data files ({data_file_names[0]}). "
            "Select files with a glob, such as 'directory/*.jsonl'."
        )
    return files


def _find_local_files(pattern: str) -> list[File]:
    path = Path(pattern).expanduser()
    glob_pattern = str(path)
    if os.path.isdir(path):
        if (dataset_files := list_saved_dataset_files(str(path), None, pattern)) is not None:
            return dataset_files
        glob_pattern = os.path.join(glob.escape(glob_pattern), "**")
    elif os.path.exists(path):
        return [File(str(path), path.name)]
    matches = glob.glob(glob_pattern, recursive=True)
    return _create_sorted_files([Path(match).as_posix() for match in matches if os.path.isfile(match)], None)


def _find_remote_files(url: str) -> list[File]:
    display_url = redact_url(url)
    with wrap_read_errors(display_url):
        filesystem, path = resolve_url(url)
        path_type = _get_path_type(filesystem, path)
    if "file" in filesystem.protocol and "::" not in url:
        return _find_local_files(path)
    if path_type in ("file", "html"):
        file = File(path, posixpath.basename(strip_query(redact_url(path))), filesystem)
        if path_type == "html" and file.format == "text" and not file.name.endswith((".html", ".htm")):
            raise ValueError(
                f"{display_url} is a web page. Pass the URL of the raw file, or end a directory's URL with '/'."
            )
        return [file]
    is_directory = path_type == "directory"
    if is_directory and (files := list_saved_dataset_files(path.rstrip("/"), filesystem, display_url)) is not None:
        return files
    with wrap_read_errors(display_url):
        entries = filesystem.find(path, detail=True) if is_directory else filesystem.glob(path, detail=True)
    matches = [match for match, details in entries.items() if details["type"] != "directory"]
    if is_http(filesystem):
        matches = [match for match in matches if match == strip_query(match)]  # drop an index page's sort links
    # As in a local glob, hidden files match only if the pattern names them explicitly.
    hidden_count = path.count("/.")
    return _create_sorted_files([match for match in matches if f"/{match}".count("/.") <= hidden_count], filesystem)


def _get_path_type(filesystem: Any, path: str) -> str:
    """Return "file", "directory", "glob", or "html" for a web page."""
    if not is_http(filesystem):
        if filesystem.isfile(path):
            return "file"
        return "directory" if filesystem.isdir(path) else "glob"
    if "*" in strip_query(path):
        return "glob"
    if path.endswith("/") and path == strip_query(path):
        return "directory"
    return "html" if filesystem.info(path).get("mimetype") == "text/html" else "file"


def _create_sorted_files(paths: list[str], filesystem: Any) -> list[File]:
    """Return a `File` for each of `paths` in sorted order, named relative to their common parent directory."""
    if not paths:
        return []
    parent = posixpath.commonpath([PurePosixPath(path).parent for path in paths])
    return [
        File(path, str(PurePosixPath(path).relative_to(parent)), filesystem)
        for path in sorted(paths, key=PurePosixPath)
    ]


def _read_file_chunks(file: File, parser: DocumentParser, dtype: DTypeLike | None) -> Iterator[Document]:
    if file.format == "archive":
        raise ValueError(f"{file.name} is an archive: extract it and pass the directory.")
    if file.format == "index":
        raise ValueError(f"{file.name} is an index file: pass {file.stem}.bin, and its index is read automatically.")
    if dtype is not None and file.format in (*_ROW_READERS, "csv", "tsv"):
        raise ValueError(f"{file.name} contains rows, so dtype= cannot apply. Omit it.")
    if file.format in _ROW_READERS:
        return parser.parse_rows(_ROW_READERS[file.format](file), file.name)
    if file.format in ("csv", "tsv"):
        return _read_csv_chunks(file, parser)
    if file.format == "text" and dtype is None:
        return (Document(text, file.name, chunk_index=index) for index, text in enumerate(read_text_chunks(file)))
    return _read_shard_chunks(read_shard(file, dtype), parser, file.name)


def _read_csv_chunks(file: File, parser: DocumentParser) -> Iterator[Document]:
    try:
        yield from parser.parse_rows(read_csv_rows(file), file.name)
    except ValueError as error:
        header_line = None
        with suppress(ValueError):  # rereading the file may raise the same error
            header_line = find_header_below_title(file)
        if header_line is None:
            raise
        raise ValueError(f"Line {header_line} looks like the header: delete the title above it. {error}") from None


def _read_shard_chunks(shard: TokenShard, parser: DocumentParser, source: str) -> Iterator[Document]:
    tokens, ends = shard.tokens, shard.document_ends
    # If every document ends with EOS, splitting the stream gives the same boundaries and also scores first tokens.
    if ends is None or (parser.split_at_eos and (tokens[ends[ends > 0] - 1] == parser.special_ids.eos).all()):
        yield from parser.parse_tokens(tokens, source)
        return
    for row, (start, end) in enumerate(pairwise([0, *ends.tolist()]), 1):
        if end > start:
            yield from (replace(chunk, row=row) for chunk in parser.parse_tokens(tokens[start:end], source))
