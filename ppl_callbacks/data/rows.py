"""Parsing of records, token arrays and in-memory sources into documents."""

import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ppl_callbacks.data.chat_rows import CHAT_COLUMNS, Chat, has_value, is_chat, is_question, read_chat, read_question
from ppl_callbacks.data.documents import (
    SURROGATE_PATTERN,
    Document,
    SpecialIds,
    TokenIds,
    format_location,
    split_into_chunks,
)
from ppl_callbacks.data.filesystem import is_url, redact_url
from ppl_callbacks.data.loaders import convert_pair_to_record, is_loader, read_loader_rows, split_batch, unshard_dataset
from ppl_callbacks.data.token_rows import (
    BatchRow,
    UnmaskedTokenIds,
    get_max_token_type,
    normalize_target_mask,
    read_token_row,
    strip_padding,
    to_flat_array,
    to_numpy,
)

_TEXT_COLUMNS = ("text", "prompt", "completion", "chosen", "rejected")
_SCAN_BLOCK_TOKENS = 1 << 22
_ALPACA_CONVERSION_CODE = (
    r"""[{"prompt": f"{r['instruction']}\n\n{r.get('input') or ''}".strip() + "\n\n", "completion": r["output"]} """
    "for r in rows]"
)


@dataclass(frozen=True)
class ColumnOptions:
    """The column names that the user specified. If none is set, the standard names are used."""

    content: str | None = None
    prompt: str | None = None
    completion: str | None = None
    domain: str | None = None

    def validate_unset(self, reason: str) -> None:
        """Raise if any column is specified. `reason` states why the data has no columns."""
        options = {
            "column": self.content,
            "prompt_column": self.prompt,
            "completion_column": self.completion,
            "domain_column": self.domain,
        }
        for option, column in options.items():
            if column is not None:
                raise ValueError(f"{reason}, so {option}={column!r} cannot apply; omit it for this source")


@dataclass(frozen=True)
class DocumentParser:
    """Converts rows and token arrays to documents, using a corpus's options and the tokenizer's special ids."""

    columns: ColumnOptions
    special_ids: SpecialIds
    split_at_eos: bool

    def __post_init__(self) -> None:
        if self.split_at_eos and self.special_ids.eos is None and self.special_ids.bos is None:
            raise ValueError("split_at_eos=True requires a tokenizer with an EOS or BOS token.")

    def parse_rows(self, rows: Iterable[tuple[int, Any]], source: str) -> Iterator[Document]:
        """Return the document chunks of `(row number, record)` pairs."""
        return self._iter_chunks(
            document for row, record in rows for document in _parse_record(record, self.columns, source, row)
        )

    def parse_tokens(self, tokens: NDArray[Any], source: str) -> Iterator[Document]:
        """Return the document chunks of a token stream `[N]` or of rows `[N, T]`. `tokens` may be memory-mapped."""
        self.columns.validate_unset(f"{source} contains only token ids")
        if tokens.ndim == 2:
            return self._iter_chunks(
                Document(UnmaskedTokenIds(ids), source, row) for row, ids in enumerate(tokens, 1) if len(ids)
            )
        if not self.split_at_eos:
            return split_into_chunks(Document(TokenIds(tokens), source))
        segments = enumerate(self._split_at_separator(TokenIds(tokens)), 1)
        return (chunk for row, ids in segments for chunk in split_into_chunks(Document(ids, source, row)))

    def _iter_chunks(self, documents: Iterable[Document]) -> Iterator[Document]:
        for document in strip_padding(documents, self.special_ids):
            if self.split_at_eos and isinstance(document.content, TokenIds):
                for ids in self._split_at_separator(document.content):
                    yield from split_into_chunks(replace(document, content=ids))
            else:
                yield from split_into_chunks(document)

    def _split_at_separator(self, content: TokenIds) -> Iterator[TokenIds]:
        """Split at EOS, or at BOS if the tokenizer has no EOS or the first block of ids contains only BOS."""
        eos, bos = self.special_ids.eos, self.special_ids.bos
        first_block = content.ids[:_SCAN_BLOCK_TOKENS]
        use_bos = eos is None or (bos is not None and eos not in first_block and bos in first_block)
        for span in _iter_document_spans(content.ids, bos if use_bos else eos):
            yield TokenIds(
                content.ids[span], None if content.scored is None else normalize_target_mask(content.scored[span])
            )


def _iter_document_spans(tokens: NDArray[Any], separator: int | None) -> Iterator[slice]:
    """Yield spans that overlap at each `separator`: it ends one and is context in the next, so no target is lost."""
    start = 0
    for offset in range(0, len(tokens), _SCAN_BLOCK_TOKENS):
        for end in (offset + np.flatnonzero(tokens[offset : offset + _SCAN_BLOCK_TOKENS] == separator)).tolist():
            if end > start:
                yield slice(start, end + 1)
            start = end
    if start < len(tokens) - 1:
        yield slice(start, None)


def read_in_memory_chunks(source: Any, parser: DocumentParser) -> Iterator[Document]:
    """Return the document chunks of a list, array, dataset, loader or other iterable."""
    if getattr(source, "ndim", 0) == 1 and len(source) > 0 and to_numpy(source[:1]).dtype.kind in "iu":
        return parser.parse_tokens(to_flat_array(source, "data"), "tokens")
    return parser.parse_rows(enumerate(_read_source_rows(source, parser.columns.content), 1), "")


def _read_source_rows(source: Any, column: str | None) -> Iterable[Any]:
    if is_loader(source):
        return read_loader_rows(source, column)
    if hasattr(source, "iloc") and source.ndim == 2:  # a DataFrame iterates over its column names
        return list(source.to_dict("records"))
    if isinstance(source, list | tuple) and source and all(map(_is_file_path, source)):
        raise ValueError(
            f"A list of strings is read as a list of texts, but {redact_url(source[0])!r} is a file. "
            "To read files, pass pathlib.Path objects or a glob."
        )
    source = unshard_dataset(source)
    if not isinstance(source, Iterable):  # a map-style dataset need not raise IndexError
        source = map(source.__getitem__, range(len(source)))
    return (row for item in source for row in split_batch(item, column, is_collated=False))


def _is_file_path(item: Any) -> bool:
    return isinstance(item, str) and "." in item and (os.path.isfile(item) or (is_url(item) and " " not in item))


class _ParsedContent(NamedTuple):
    content: str | Chat | TokenIds
    prompt_length: int | None = None
    incorrect_choices: tuple[str | Chat, ...] = ()


def _parse_record(record: Any, columns: ColumnOptions, source: str, row: int) -> Iterator[Document]:
    """Yield the documents of `record`: none for a blank row, several for a packed row."""
    if isinstance(record, Mapping):
        record = _normalize_record(record)
    try:
        for content, prompt_length, incorrect_choices in _extract_contents(record, columns):
            if any(map(_has_surrogate, (content, *incorrect_choices))):
                raise ValueError("the text contains an unpaired surrogate, which cannot be encoded as UTF-8")
            if content != "":
                domain = _get_domain(record, columns.domain)
                token_type = get_max_token_type(record) if isinstance(content, TokenIds) else None
                yield Document(
                    content,
                    source,
                    row,
                    prompt_length,
                    domain=domain,
                    incorrect_choices=incorrect_choices,
                    token_type=token_type,
                )
    except ValueError as error:
        raise ValueError(f"{format_location(source, row)}: {error}.") from None


def _has_surrogate(content: str | Chat | TokenIds) -> bool:
    return isinstance(content, str) and not content.isascii() and SURROGATE_PATTERN.search(content) is not None


def _extract_contents(record: Any, columns: ColumnOptions) -> Sequence[_ParsedContent]:
    if not isinstance(record, Mapping):
        columns.validate_unset(f"this {type(record).__name__} has no columns")
        if isinstance(record, str):
            return [_ParsedContent(record)]
        if pair_record := convert_pair_to_record(record, 1):
            return _extract_contents(pair_record, columns)
        return _extract_contents({"record": record}, ColumnOptions("record"))
    if len(record) > 1 and all(value is None for value in record.values()):
        return []  # a blank spreadsheet row
    if _should_read_as_question(record, columns):
        (correct_choice, *incorrect_choices), prompt_length = read_question(record, columns.prompt or "prompt")
        return [_ParsedContent(correct_choice, prompt_length, tuple(incorrect_choices))]
    if columns.prompt or columns.completion:
        return [_read_prompt_completion(record, columns.prompt or "prompt", columns.completion or "completion")]
    column = columns.content or _detect_content_column(record)
    if column == "completion" and not columns.content:
        return [_read_prompt_completion(record, "prompt", "completion")]
    value = _get_required_field(record, column)
    if isinstance(value, str) and (columns.content or column == "text"):
        return [_ParsedContent(value)]
    if is_chat(value):
        return [_ParsedContent(read_chat(value, 0, record))]
    return [_ParsedContent(ids) for ids in read_token_row(record, column)]


def _detect_content_column(record: Mapping[str, Any]) -> str:
    """Return the highest-priority standard column that has a value in `record`, defaulting to 'text'."""
    for column in ("input_ids", *CHAT_COLUMNS):
        if record.get(column) is not None:
            return column
    # CSV has no nulls: in a file with mixed row types, a text row has an empty prompt and completion.
    if record.get("completion") is not None:
        has_pair = has_value(record, "prompt") or has_value(record, "completion")
        if has_pair or not has_value(record, "text"):
            return "completion"
    if "text" not in record and record.get("tokens") is not None:
        return "tokens"  # the id column in torchtune and Megatron
    return "text"


def _should_read_as_question(record: Mapping[str, Any], columns: ColumnOptions) -> bool:
    """Whether to score the choices. They have the lowest priority, since they may be metadata for other content."""
    if columns.content or columns.completion or not is_question(record):
        return False
    return bool(columns.prompt) or all(record.get(name) is None for name in ("input_ids", "tokens", *CHAT_COLUMNS))


def _read_prompt_completion(record: Mapping[str, Any], prompt_column: str, completion_column: str) -> _ParsedContent:
    prompt, completion = _get_required_field(record, prompt_column), _get_required_field(record, completion_column)
    if isinstance(prompt, str) and isinstance(completion, str):
        return _ParsedContent(prompt + completion, len(prompt))
    if is_chat(prompt) and is_chat(completion):
        return _ParsedContent(read_chat([*prompt, *completion], len(prompt), record))
    raise ValueError(
        f"{prompt_column!r} and {completion_column!r} must both be text or both be lists of messages, "
        f"got {type(prompt).__name__} and {type(completion).__name__}"
    )


def _get_required_field(record: Mapping[str, Any], column: str) -> Any:
    if column == "text" and column not in record and {"instruction", "output"} <= set(record):
        raise ValueError(
            "the Alpaca columns do not specify a prompt format. Load the rows (from a file, with "
            f"datasets.load_dataset), and pass `{_ALPACA_CONVERSION_CODE}`, adapted to your training format"
        )
    if column not in record:
        raise ValueError(
            f"no column {column!r}; the columns are {list(record)}. A row requires 'text', or 'prompt' and "
            "'completion', or 'messages', or 'input_ids', or 'prompt', 'choices' and 'answer'; "
            "select another column with Corpus(source, column=...)"
        )
    if record[column] is None:
        raise ValueError(f"{column!r} is null")
    return record[column]


def _get_domain(record: Any, column: str | None) -> str:
    """Return the value of `column`, which may be a dotted path into nested records, or "" if `column` is None."""
    if column is None:
        return ""
    value = record
    for key in [column] if isinstance(record, Mapping) and column in record else column.split("."):
        if not isinstance(value, Mapping) or value.get(key) in (None, ""):
            detail = (
                f"the keys are {list(value)}" if isinstance(value, Mapping) else f"expected a dict, got {value!r:.40}"
            )
            raise ValueError(f"domain_column={column!r} finds no {key!r}; {detail}")
        value = value[key]
    return str(value.item() if getattr(value, "ndim", None) == 0 else value)


def _normalize_record(record: Mapping[str, Any]) -> Mapping[str, Any]:
    """Convert DataFrame cells to JSON types, and add lowercase aliases for capitalized standard columns."""
    cells = {name: _normalize_cell(value) for name, value in record.items()}
    aliases = {str(name).lower(): value for name, value in cells.items() if str(name).lower() in _TEXT_COLUMNS}
    return BatchRow(aliases | cells) if isinstance(record, BatchRow) else aliases | cells


def _normalize_cell(value: Any) -> Any:
    """Convert pandas' NaN for an empty cell to None, and its object arrays, such as of messages, to lists."""
    if isinstance(value, float) and math.isnan(value):
        return None
    return _convert_arrays_to_lists(value) if isinstance(value, np.ndarray) and value.dtype == object else value


def _convert_arrays_to_lists(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return [_convert_arrays_to_lists(item) for item in value.tolist()]
    return {key: _convert_arrays_to_lists(item) for key, item in value.items()} if isinstance(value, dict) else value
