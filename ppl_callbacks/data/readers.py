"""Streaming row readers for JSON, JSON Lines, CSV, TSV, Parquet, Arrow and `datasets.save_to_disk` directories."""

import csv
import json
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, count, islice
from typing import Any

from ppl_callbacks.data.filesystem import (
    MAX_ROW_CHARACTERS,
    MAX_ROW_VALUES,
    File,
    read_lines,
    read_text_chunks,
    validate_compression_ratio,
    validate_row_length,
)
from ppl_callbacks.patching import import_optional

_JSON_DECODER = json.JSONDecoder()
_MAX_JSON_DEPTH = 200
_MAX_JSON_TOKEN_LENGTH = 16  # a truncated literal or escape fails within this many characters of the buffer's end
_NON_WHITESPACE_PATTERN = re.compile(r"[^ \t\r\n]")

_SEP_DIRECTIVE_PATTERN = re.compile(r'"?sep=(.)"?[,;\t ]*\n?', re.IGNORECASE)  # Excel's delimiter declaration
_STANDARD_HEADER_PATTERN = re.compile(r'(^|[,;\t])[" ]*(text|prompt|completion)[" ]*([,;\t]|$)', re.IGNORECASE)
_HEADER_SEARCH_LINES = 10

_PARQUET_BATCH_SIZE = 1024


def read_jsonl_rows(file: File) -> Iterator[tuple[int, Any]]:
    """Yield the line number and parsed value of each non-blank line."""
    is_first_row = True
    for line_number, line in enumerate(read_lines(file), 1):
        if line.isspace():
            continue
        if is_first_row and line.lstrip().startswith("[") and not line.rstrip().endswith("]"):
            raise ValueError(
                f"{file.name}:{line_number}: expected one row per line, got a JSON array. Rename the file to .json."
            )
        is_first_row = False
        _validate_value_count(line, file, line_number)
        try:
            row = json.loads(line.rstrip("\n"))
            _validate_depth(row, line)
        except (ValueError, RecursionError) as error:
            raise _create_json_error(error, file, line_number) from None
        if isinstance(row, list) and row and _is_row(row[0]):
            raise ValueError(
                f"{file.name}:{line_number}: expected one row per line, got a JSON array of rows. "
                "If it is the entire file, rename the file to .json."
            )
        yield line_number, row


def _is_row(item: Any) -> bool:
    """Whether a list item is itself a row, rather than a token id or message within one row."""
    return isinstance(item, str) or (isinstance(item, dict) and not {"role", "from"} & item.keys())


def read_json_rows(file: File) -> Iterator[tuple[int, Any]]:
    """Return the numbered rows of a .json file, which contains an array, JSON Lines or a single value."""
    parser = _JsonStreamParser(file)
    if parser.consume_character("["):
        return parser.read_array_items()
    # Many .json files are JSON Lines (C4 shards, Dataset.to_json). A complete object on the first line indicates that.
    first_line = next((line.strip() for line in read_lines(file) if not line.isspace()), "{}")
    if first_line.startswith("{") and first_line.endswith("}"):
        return read_jsonl_rows(file)
    return iter([(1, _load_json(file))])


def _load_json(file: File) -> Any:
    parser = _JsonStreamParser(file)
    value = parser.read_value()
    parser.expect_end()
    return value


class _JsonStreamParser:
    """An incremental JSON parser that discards consumed text, so that about one row is in memory at a time."""

    def __init__(self, file: File) -> None:
        self._file = file
        self._chunks = read_text_chunks(file)
        self._buffer = ""
        self._position = 0
        self._start_line, self._start_column = 1, 0  # location of `_buffer[0]` in the file

    def consume_character(self, character: str) -> bool:
        """Advance past the next non-whitespace character if it is `character`, and return whether it was."""
        is_match = self._peek_character() == character
        self._position += is_match
        return is_match

    def read_value(self) -> Any:
        """Parse the next value, extending the buffer until the value is complete."""
        self._peek_character()
        while True:
            try:
                value, end = _JSON_DECODER.raw_decode(self._buffer, self._position)
                _validate_depth(value, self._buffer[self._position : end])
                self._position = end
                return value
            except json.JSONDecodeError as error:
                parse_error = _create_json_error(error, self._file, self._start_line, self._start_column)
                is_near_end = error.pos >= len(self._buffer) - _MAX_JSON_TOKEN_LENGTH
                may_be_truncated = is_near_end or error.msg.startswith("Unterminated")
            except (ValueError, RecursionError) as error:
                self._discard_consumed_text()
                raise _create_json_error(error, self._file, self._start_line) from None
            if not (may_be_truncated and self._extend_buffer()):
                raise parse_error

    def read_array_items(self) -> Iterator[tuple[int, Any]]:
        """Yield the 1-based number and value of each item of the top-level array, whose `[` has been consumed."""
        for row_number in count(1):
            if self.consume_character("]"):
                break
            if row_number > 1 and not self.consume_character(","):
                raise self._create_syntax_error("Expecting ',' or ']'")
            yield row_number, self.read_value()
        self.expect_end()

    def expect_end(self) -> None:
        """Raise if anything but whitespace remains."""
        if self._peek_character():
            raise self._create_syntax_error("Extra data")

    def _create_syntax_error(self, message: str) -> ValueError:
        error = json.JSONDecodeError(message, self._buffer, self._position)
        return _create_json_error(error, self._file, self._start_line, self._start_column)

    def _peek_character(self) -> str:
        """Skip whitespace and return the next character, or "" at the end of the file."""
        while not (match := _NON_WHITESPACE_PATTERN.search(self._buffer, self._position)):
            self._position = len(self._buffer)
            if not self._extend_buffer():
                return ""
        self._position = match.start()
        return match[0]

    def _discard_consumed_text(self) -> None:
        consumed, self._buffer = self._buffer[: self._position], self._buffer[self._position :]
        self._position = 0
        self._start_line += consumed.count("\n")
        self._start_column = len(consumed.rpartition("\n")[2]) + (0 if "\n" in consumed else self._start_column)

    def _extend_buffer(self) -> bool:
        """Double the buffer, so that a long row is reparsed only a few times. Return whether any text was added."""
        self._discard_consumed_text()
        size = previous_size = len(self._buffer)
        validate_row_length(previous_size, self._file, self._start_line)
        chunks = [self._buffer]
        for chunk in self._chunks:
            chunks.append(chunk)
            size += len(chunk)
            if size > min(2 * previous_size, MAX_ROW_CHARACTERS):
                break
        self._buffer = "".join(chunks)
        _validate_value_count(self._buffer, self._file, self._start_line)
        return size > previous_size


def _validate_value_count(text: str, file: File, line_number: int) -> None:
    if len(text) > MAX_ROW_VALUES and sum(map(text.count, ",[{")) > MAX_ROW_VALUES:
        raise ValueError(
            f"{file.name}:{line_number}: one row exceeds the limit of {MAX_ROW_VALUES:,} commas and brackets. "
            "Write one row per line, an array of rows as .json, or a long sequence of token ids as .npy."
        )


def _validate_depth(value: Any, text: str) -> None:
    """Raise if `value`, parsed from `text`, is too deep for recursive code. Python's parser accepts deeper nesting."""
    if text.count("[") + text.count("{") <= _MAX_JSON_DEPTH:
        return
    level = [value] if isinstance(value, list | dict) else []
    for _ in range(_MAX_JSON_DEPTH):
        containers = (item.values() if isinstance(item, dict) else item for item in level)
        level = [item for container in containers for item in container if isinstance(item, list | dict)]
    if level:
        raise RecursionError


def _create_json_error(error: Exception, file: File, start_line: int, start_column: int = 0) -> ValueError:
    """Return `error` with its location in `file`, for text that starts at `start_line` and `start_column`."""
    if isinstance(error, json.JSONDecodeError):
        line_number = start_line + error.lineno - 1
        column = error.colno + (start_column if error.lineno == 1 else 0)
        return ValueError(f"{file.name}:{line_number}: invalid JSON at column {column}: {error.msg}.")
    cause = (
        f"it is nested too deeply, exceeding the limit of {_MAX_JSON_DEPTH} levels"
        if isinstance(error, RecursionError)
        else error
    )
    return ValueError(f"{file.name}:{start_line}: the JSON cannot be parsed: {cause}.")


def read_csv_rows(file: File) -> Iterator[tuple[int, dict[str, str]]]:
    """Yield the starting line number and cells of each row below the header of a CSV or TSV file."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    lines = enumerate(read_lines(file), 1)
    line_number, first_line = _read_nonblank_line(lines)
    if directive := _SEP_DIRECTIVE_PATTERN.fullmatch(first_line):
        delimiter = directive[1]
        line_number, first_line = _read_nonblank_line(lines)
    else:
        # In many locales, spreadsheets export CSV with semicolons.
        delimiter = "\t" if file.format == "tsv" else max(",;\t", key=first_line.count)
    skipped_line_count = line_number - 1
    row_length = row_value_count = 0

    def iter_validated_lines() -> Iterator[str]:
        nonlocal row_length, row_value_count
        for line in chain([first_line], (line for _, line in lines)):
            row_length += len(line)  # a row with quoted cells can span any number of lines
            validate_row_length(row_length, file, line_number)
            row_value_count += 1 + line.count(delimiter)
            if row_value_count > MAX_ROW_VALUES:
                raise csv.Error(f"one row exceeds the limit of {MAX_ROW_VALUES:,} delimiters and line breaks")
            yield line

    reader = csv.reader(
        iter_validated_lines(), delimiter=delimiter, skipinitialspace=f"{delimiter} " in first_line, strict=True
    )
    header: list[str] = []
    try:
        for cells in reader:
            if not any(cell.strip() for cell in cells):
                pass
            elif not header:
                header = [cell.strip() for cell in cells]
                if duplicates := [name for name, occurrences in Counter(header).items() if name and occurrences > 1]:
                    raise csv.Error(f"duplicate column {duplicates[0]!r} in the header")
            elif len(cells) != len(header):
                raise csv.Error(f"{len(cells)} cells, expected {len(header)} for the columns {header!r:.300}")
            else:
                yield line_number, dict(zip(header, cells, strict=True))
            line_number = skipped_line_count + reader.line_num + 1
            row_length = row_value_count = 0
    except csv.Error as error:
        raise ValueError(
            f"{file.name}:{line_number}: {error}. The first row must be the header, with no title above it, and "
            f"a cell that contains {delimiter!r}, a quote or a line break must be quoted."
        ) from None


def _read_nonblank_line(lines: Iterator[tuple[int, str]]) -> tuple[int, str]:
    return next(((line_number, line) for line_number, line in lines if line.strip(",;\t \n")), (1, ""))


def find_header_below_title(file: File) -> int | None:
    """Return the line number of a probable header that has a title above it, or None. Only for error messages."""
    has_title = False
    for line_number, line in enumerate(islice(read_lines(file), _HEADER_SEARCH_LINES), 1):
        if _STANDARD_HEADER_PATTERN.search(line):
            return line_number if has_title else None
        has_title = has_title or bool(line.strip(",;\t \n") and not _SEP_DIRECTIVE_PATTERN.fullmatch(line))
    return None


def read_parquet_rows(file: File) -> Iterator[tuple[int, Any]]:
    """Yield the 1-based number and record of each row of a Parquet file."""
    parquet = import_optional("pyarrow.parquet", "parquet")
    with file.open_seekable() as stream:
        with _wrap_format_errors("Parquet file", file):
            reader = parquet.ParquetFile(stream)
        row_groups = map(reader.metadata.row_group, range(reader.num_row_groups))
        decompressed_bytes = sum(group.total_byte_size for group in row_groups)
        validate_compression_ratio(file.name, decompressed_bytes, os.fstat(stream.fileno()).st_size)
        with _wrap_format_errors("Parquet file", file):
            yield from enumerate(_iter_arrow_records(reader.iter_batches(batch_size=_PARQUET_BATCH_SIZE), file), 1)


def read_arrow_rows(file: File) -> Iterator[tuple[int, Any]]:
    """Yield the 1-based number and record of each row of an Arrow IPC stream, the format that `datasets` writes."""
    ipc = import_optional("pyarrow.ipc", "parquet")
    with file.open_seekable() as stream, _wrap_format_errors("Arrow stream", file):
        yield from enumerate(_iter_arrow_records(ipc.open_stream(stream), file), 1)


@contextmanager
def _wrap_format_errors(format_name: str, file: File) -> Iterator[None]:
    try:
        yield
    except (ValueError, OSError) as error:
        raise ValueError(f"{file.name}: not a readable {format_name}: {error}") from error


def _iter_arrow_records(batches: Iterable[Any], file: File) -> Iterator[dict[str, Any]]:
    for batch in batches:
        fields = [field for field in batch.schema if file.columns is None or field.name in file.columns]
        json_fields = [field for field in fields if "arrow.json" in str(field.type)]
        for row in batch.select([field.name for field in fields]).to_pylist():
            yield row | {field.name: _decode_json_fields(row[field.name], field.type) for field in json_fields}


def _decode_json_fields(value: Any, arrow_type: Any) -> Any:
    """Parse the JSON strings in which `datasets` stores schemaless values, such as tool calls, as it does itself."""
    if value is not None and getattr(arrow_type, "extension_name", None) == "arrow.json":
        return json.loads(value)
    if isinstance(value, list) and hasattr(arrow_type, "value_type"):
        return [_decode_json_fields(item, arrow_type.value_type) for item in value]
    if isinstance(value, dict):
        return {name: _decode_json_fields(item, arrow_type.field(name).type) for name, item in value.items()}
    return value


def list_saved_dataset_files(directory: str, filesystem: Any, display_path: str) -> list[File] | None:
    """Return the Arrow files of the dataset saved in `directory`, or None if it is not a saved dataset.

    Error messages refer to `directory` as `display_path`.
    """

    def get_file(name: str, columns: tuple[str, ...] | None = None) -> File:
        return File(f"{directory}/{name}", name, filesystem, columns)

    if (splits_file := get_file("dataset_dict.json")).is_file():
        split = _get_single_split(splits_file, display_path.rstrip("/"))
        return list_saved_dataset_files(f"{directory}/{split}", filesystem, display_path)
    if not (get_file("dataset_info.json").is_file() and get_file("state.json").is_file()):
        return None
    state = _load_json(get_file("state.json"))
    try:
        columns = None if state.get("_output_all_columns") else state.get("_format_columns")
        # Only the listed files, because `Dataset.map` writes its Arrow cache files to the same directory.
        return [get_file(entry["filename"], tuple(columns) if columns else None) for entry in state["_data_files"]]
    except (AttributeError, KeyError, TypeError):
        raise ValueError(f"{display_path}: state.json lists no data files. Save the dataset again.") from None


def _get_single_split(splits_file: File, display_path: str) -> str:
    """Return the only split of a saved `DatasetDict`. Raise if it has several, or only a training split."""
    metadata = _load_json(splits_file)
    if not isinstance(metadata, dict) or not metadata.get("splits"):
        raise ValueError(f"{display_path}: dataset_dict.json lists no splits. Save the dataset again.")
    splits = [str(split) for split in metadata["splits"]]
    heldout_splits = [split for split in splits if not split.startswith("train")]
    if len(splits) == len(heldout_splits) == 1:
        return splits[0]
    trailing_slash = "/" if display_path.startswith(("http://", "https://")) else ""
    paths = {split: f"{display_path}/{split}{trailing_slash}" for split in heldout_splits or splits}
    hint = f"Pass the held-out split: Corpus({next(iter(paths.values()))!r})"
    if len(heldout_splits) > 1:
        hint += f", or one domain per split: {paths}"
    raise ValueError(f"{display_path} is a saved DatasetDict with the splits {splits}. {hint}.")
