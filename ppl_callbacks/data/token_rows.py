"""Conversion of tokenized rows to documents: labels, loss masks, packed sequences and unmasked padding."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import chain, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ppl_callbacks.data.documents import Document, SpecialIds, TokenIds

type _Mask = NDArray[np.bool_]
type _PaddingRules = dict[tuple[int, int], _PaddingRule]  # keyed by (side, token id)

IGNORE_INDEX = -100
_NANOGPT_IGNORE_INDEX = -1

CUMULATIVE_LENGTH_COLUMNS = ("cu_seq_lens_q", "cu_seq_lens", "cu_seqlens")
_LENGTH_COLUMNS = ("seq_lengths", "seq_lens", "doc_lens")
_LABEL_COLUMNS = ("shift_labels", "labels", "targets")
_LOSS_MASK_COLUMNS = (
    "completion_mask",
    "assistant_masks",
    "assistant_mask",
    "loss_mask",
    "loss_masks",
    "label_mask",
    "labels_mask",
)
_POSITION_COLUMNS = ("position_ids", "input_pos")
_SEGMENT_ID_COLUMNS = ("attention_mask", "seq_idx", "segment_ids", "document_ids")
_UNSUPPORTED_INPUT_COLUMNS = ("decoder_input_ids", "pixel_values", "input_features")

_LEFT, _RIGHT = 1, -1  # the slice step that reads a row from that side

# Padding is inferred from a sample of the leading rows. A "run" is a sequence of one repeated token.
_MAX_SAMPLE_ROWS = 1024
_MAX_SAMPLE_CHARACTERS = 1 << 21
_SHORT_RUN_LENGTH = 4
_SHORT_RUN_ROW_FRACTION = 0.25
_LONG_RUN_LENGTH = 16
_LONG_RUN_TOKEN_FRACTION = 0.001  # at 10 nats per pad token, this fraction changes perplexity by 1%


class BatchRow(dict[str, Any]):
    """A row extracted from a batch. Its length is the batch's width, so it may include padding."""


@dataclass(frozen=True, slots=True)
class UnmaskedTokenIds(TokenIds):
    """Token ids without an attention mask, which may therefore include padding."""

    has_labels: bool = False  # the row's labels or loss masks specify the scored tokens


def to_numpy(value: Any) -> NDArray[Any]:
    """Convert a list, an array or a tensor on any device to a NumPy array."""
    return np.asarray(value.cpu() if hasattr(value, "cpu") else value)


def to_flat_array(value: Any, name: str, dtype_kinds: str = "iub") -> NDArray[Any]:
    """Convert `value` to a 1-D array. Raise, naming `name`, unless its `dtype.kind` is in `dtype_kinds`."""
    array = to_numpy(value)
    if array.ndim == 2 and len(array) == 1:  # the output of tokenizer(text, return_tensors=...)
        array = array[0]
    if array.ndim != 1 or (array.size and array.dtype.kind not in dtype_kinds):
        raise ValueError(f"{name!r} must be text or a flat list of integers, got {value!r:.60}")
    return array


def normalize_target_mask(target_mask: _Mask | None) -> _Mask | None:
    """Return None if every token after the first is scored, so that equal documents have one representation."""
    return None if target_mask is None or target_mask[1:].all() else target_mask


def get_max_token_type(record: Any) -> int | None:
    """Return the maximum of `token_type_ids`, or None. Outside a batch, all zeros is a tokenizer default: None."""
    if not isinstance(record, Mapping) or record.get("token_type_ids") is None:
        return None
    max_token_type = int(to_flat_array(record["token_type_ids"], "token_type_ids").max(initial=0))
    return max_token_type if max_token_type or isinstance(record, BatchRow) else None


class _TokenRow:
    """A record with token ids in `id_column` and per-token values in other columns."""

    def __init__(self, record: Mapping[str, Any], id_column: str) -> None:
        self.record, self.id_column = record, id_column
        self.ids = to_flat_array(record[id_column], id_column)

    def find_columns(self, candidates: tuple[str, ...]) -> list[str]:
        """Return the `candidates` that the record has. A string or scalar, such as FLAN's 'targets', is metadata."""
        values = {column: self.record[column] for column in candidates if self.record.get(column) is not None}
        return [column for column, value in values.items() if column == "labels" or not _is_scalar(value)]

    def get_token_values(self, column: str) -> NDArray[Any]:
        """Return `column` as an array. Raise unless it has one entry per token."""
        values = to_flat_array(self.record[column], column, "iubf")
        if len(values) != len(self.ids):
            raise ValueError(f"{column!r} has {len(values)} entries but {self.id_column!r} has {len(self.ids)}")
        return values


def _is_scalar(value: Any) -> bool:
    return isinstance(value, str | int | float) or getattr(value, "ndim", None) == 0


def read_token_row(record: Mapping[str, Any], id_column: str) -> list[TokenIds]:
    """Return the documents of a record that has token ids in `id_column`. A packed row has several."""
    row = _TokenRow(record, id_column)
    if unsupported := row.find_columns(_UNSUPPORTED_INPUT_COLUMNS):
        raise ValueError(f"the model input {unsupported[0]!r} is not supported; only causal text models are scored")
    has_attention_mask = bool(row.find_columns(("attention_mask",)))
    attention_mask = row.get_token_values("attention_mask") != 0 if has_attention_mask else np.ones(len(row.ids), bool)
    if not attention_mask.any():
        return []
    labels, loss_mask = _read_labels(row)
    segments = _find_segments(row, attention_mask)
    is_shifted = _has_shifted_labels(row, labels, loss_mask, segments)
    # Shifted labels that mask nothing only repeat the ids, including any padding.
    has_labels = bool(row.find_columns(_LABEL_COLUMNS + _LOSS_MASK_COLUMNS)) and not (is_shifted and loss_mask.all())

    documents: list[TokenIds] = []
    for positions in segments:
        ids, target_mask = row.ids[positions], loss_mask[positions]
        has_targets = has_labels and (target_mask if is_shifted else target_mask[1:]).any()
        if len(segments) > 1 and (ids == ids[0]).all() and not has_targets:
            continue  # the padding segment of a packed row
        if is_shifted or (isinstance(record, BatchRow) and not has_attention_mask):
            # Truncate after the last target, since the remainder may be padding to the batch's width.
            if not target_mask.any():
                continue
            end = np.flatnonzero(target_mask)[-1] + 1
            ids, target_mask = ids[:end], target_mask[:end]
            if is_shifted:
                ids, target_mask = np.append(ids, labels[positions[end - 1]]), np.concatenate([[False], target_mask])
        if has_attention_mask:
            documents.append(TokenIds(ids, normalize_target_mask(target_mask)))
        else:
            documents.append(UnmaskedTokenIds(ids, target_mask, has_labels))
    return documents


def _read_labels(row: _TokenRow) -> tuple[NDArray[np.int64], _Mask]:
    """Return the label at each position, and the mask of the labels that are scored."""
    label_columns = row.find_columns(_LABEL_COLUMNS)
    labels = (row.get_token_values(label_columns[0]) if label_columns else row.ids).astype(np.int64)
    loss_mask = (
        (labels != IGNORE_INDEX) & (labels != _NANOGPT_IGNORE_INDEX) if label_columns else np.ones(len(labels), bool)
    )
    mask_columns = row.find_columns(_LOSS_MASK_COLUMNS)
    if row.find_columns(("mask",)) and not label_columns and not mask_columns:
        raise ValueError(
            "'mask' is ambiguous: it marks the scored tokens in some libraries and the ignored tokens in torchtune. "
            "Pass it as 'loss_mask', with 1 for each scored token"
        )
    for column in mask_columns:
        mask = row.get_token_values(column)
        if ((mask != 0) & (mask != 1)).any():
            raise ValueError(f"{column!r} must contain only 0 and 1: tokens cannot be weighted")
        loss_mask &= mask != 0
    return labels, loss_mask


def _find_segments(row: _TokenRow, attention_mask: _Mask) -> list[NDArray[np.intp]]:
    """Return the positions of each document in `row`, excluding those where `attention_mask` is false."""
    positions = np.flatnonzero(attention_mask)
    is_boundary = np.zeros(len(positions) - 1, bool)
    for column in row.find_columns(_SEGMENT_ID_COLUMNS):
        segment_ids = row.get_token_values(column)[positions]
        is_boundary |= segment_ids[1:] != segment_ids[:-1]
    for column in row.find_columns(_LENGTH_COLUMNS + CUMULATIVE_LENGTH_COLUMNS):
        is_boundary |= np.diff(_compute_segment_ids(row, column, positions)) != 0
    for column in row.find_columns(_POSITION_COLUMNS):
        increments = np.diff(row.get_token_values(column)[positions].astype(np.int64))
        if ((increments > np.diff(positions)) & ~is_boundary).any():
            raise ValueError(f"{column!r} skips positions, but they must be consecutive within a document")
        is_boundary |= increments <= 0
    offsets = [0, *(np.flatnonzero(is_boundary) + 1).tolist(), len(positions)]
    return [positions[start:end] for start, end in pairwise(offsets)]


def _compute_segment_ids(row: _TokenRow, column: str, positions: NDArray[np.intp]) -> NDArray[np.intp]:
    """Return the document index of each of `positions`, from a column of lengths or cumulative lengths."""
    values = to_flat_array(row.record[column], column).astype(np.int64)
    ends = values if column in CUMULATIVE_LENGTH_COLUMNS else np.cumsum(values)
    if len(ends) and (np.diff(ends, prepend=0) >= 0).all():
        if ends[-1] == len(positions):
            return np.searchsorted(ends, np.arange(len(positions)), side="right")
        trailing_ids = row.ids[ends[-1] :]  # the lengths may exclude padding
        if ends[-1] <= len(row.ids) and (trailing_ids == trailing_ids[:1]).all():
            return np.searchsorted(ends, positions, side="right")
    raise ValueError(f"the lengths in {column!r} must sum to the {len(row.ids)} entries of {row.id_column!r}")


def _has_shifted_labels(
    row: _TokenRow, labels: NDArray[np.int64], loss_mask: _Mask, segments: list[NDArray[np.intp]]
) -> bool:
    """Whether each label is the id at the next position, rather than at its own. Raise if it is neither."""
    column = next(iter(row.find_columns(_LABEL_COLUMNS)), None)
    if column is None:
        return False
    labels_equal_ids = column != "shift_labels" and all(
        (labels[segment] == row.ids[segment])[loss_mask[segment]].all() for segment in segments
    )
    if labels_equal_ids and column == "labels":
        return False
    if all(_matches_next_ids(row.ids[segment], labels[segment], loss_mask[segment]) for segment in segments):
        if column == "labels" and row.id_column == "input_ids" and not isinstance(row.record, BatchRow):
            raise ValueError(
                "'labels' must equal 'input_ids' or be -100 at each position, without a shift. "
                "Pass shifted labels as 'shift_labels'"
            )
        return True
    if labels_equal_ids:
        return False
    raise ValueError(
        f"{column!r} matches neither the ids in {row.id_column!r} nor those ids shifted by one, ignoring -100 and -1. "
        "Masked-LM, sequence-to-sequence and class labels cannot be scored"
    )


def _matches_next_ids(ids: NDArray[Any], labels: NDArray[np.int64], loss_mask: _Mask) -> bool:
    """Whether each scored label is the next id. The last may be missing from `ids` if only padding follows."""
    positions = np.flatnonzero(loss_mask)
    if not len(positions):
        return True
    preceding, last = positions[:-1], positions[-1]
    if (labels[preceding] != ids[preceding + 1]).any():
        return False
    trailing_ids = ids[last + 1 :]
    return bool((trailing_ids == trailing_ids[:1]).all() or trailing_ids[0] == labels[last])


@dataclass(frozen=True)
class _PaddingRule:
    """How to interpret a run of one special token on one side of a row."""

    min_run_length: int  # shorter runs are not padding
    includes_delimiter: bool  # the innermost token of the run is the document's own first or last token


def strip_padding(documents: Iterable[Document], special_ids: SpecialIds) -> Iterator[Document]:
    """Yield `documents`, converting each `UnmaskedTokenIds` to `TokenIds` without padding.

    In a single row, a pad token is indistinguishable from an EOS token with the same id, so the rules are inferred
    from a sample of the leading rows.
    """
    remaining = iter(documents)
    for first in remaining:
        if not isinstance(first.content, UnmaskedTokenIds):
            yield first
            continue
        sample = _read_sample(first, remaining)
        rows = [document.content for document in sample if isinstance(document.content, UnmaskedTokenIds)]
        tokens = {token for token in (special_ids.pad, special_ids.eos, special_ids.bos) if token is not None}
        rules = {
            (side, token): _infer_padding_rule(rows, side, token, special_ids)
            for side in (_LEFT, _RIGHT)
            for token in tokens
        }
        detector = _UnknownPaddingDetector(rows, tokens)
        detector.validate_sample(first.location)
        for document in chain(sample, remaining):
            if not isinstance(document.content, UnmaskedTokenIds):
                yield document
                continue
            detector.validate_next_row(document.content, document.location)
            if ids := _strip_row_padding(document.content, rules, special_ids, document.location):
                yield replace(document, content=ids)


def _read_sample(first: Document, remaining: Iterator[Document]) -> list[Document]:
    sample, size = [first], first.size
    while len(sample) < _MAX_SAMPLE_ROWS and size < _MAX_SAMPLE_CHARACTERS and (document := next(remaining, None)):
        sample.append(document)
        size += document.size
    return sample


def _infer_padding_rule(rows: list[UnmaskedTokenIds], side: int, token: int, special_ids: SpecialIds) -> _PaddingRule:
    run_lengths = [_count_leading_tokens(row.ids[::side], token) for row in rows]
    max_interior_run = max(_get_max_interior_run(row.ids, token) for row in rows)
    is_pad_only = token not in (special_ids.bos, special_ids.eos) and not max_interior_run
    is_padded = (max(run_lengths) > 1 and max_interior_run < 2) or (is_pad_only and min(run_lengths) < max(run_lengths))
    # Chunks of a token stream end at arbitrary positions, so a run as short as the interior runs is not padding.
    min_run_length = 1 if is_padded else 2 * max(max_interior_run, 1) + 1
    may_be_delimiter = token == special_ids.eos or (token == special_ids.bos and side == _LEFT)
    return _PaddingRule(min_run_length, max_interior_run > 0 or (may_be_delimiter and min(run_lengths) > 0))


def _strip_row_padding(
    row: UnmaskedTokenIds, rules: _PaddingRules, special_ids: SpecialIds, location: str
) -> TokenIds | None:
    """Return `row` without padding, or None if it contains only padding."""
    ids = row.ids
    start = _count_padding(ids, _LEFT, rules, special_ids)
    stop = len(ids) - _count_padding(ids[start:], _RIGHT, rules, special_ids)
    if row.has_labels and row.scored is not None:
        if max(row.scored[:start].sum(), row.scored[stop:].sum()) > 1:  # one may be the document's own delimiter
            raise ValueError(
                f"{location}: the labels score padding. Set them to -100 at those positions, or add an "
                "'attention_mask' (all ones if these tokens should be scored)."
            )
        # Unscored padding on the right does not affect the score, so it is kept.
        start, stop = _count_leading_tokens(row.scored[:start], False), len(ids)
    if start >= stop:
        return None
    return TokenIds(ids[start:stop], None if row.scored is None else normalize_target_mask(row.scored[start:stop]))


def _count_padding(ids: NDArray[Any], side: int, rules: _PaddingRules, special_ids: SpecialIds) -> int:
    """Return the number of padding tokens on `side` of `ids`."""
    ids = ids[::side]
    if not len(ids) or (rule := rules.get((side, int(ids[0])))) is None:
        return 0
    run_length = _count_leading_tokens(ids, ids[0])
    if run_length < rule.min_run_length:
        return 0
    delimiter = special_ids.bos if side == _LEFT else special_ids.eos
    is_all_padding = run_length == len(ids) or ids[run_length] == delimiter
    return run_length - 1 if rule.includes_delimiter and not is_all_padding else run_length


def _count_leading_tokens(ids: NDArray[Any], token: int) -> int:
    """Return the length of the run of `token` at the start of `ids`."""
    if not len(ids) or ids[0] != token:
        return 0
    return int(np.argmax(ids != token)) or len(ids)


def _get_max_interior_run(ids: NDArray[Any], token: int) -> int:
    """Return the length of the longest run of `token` that includes neither end of `ids`."""
    interior = ids[_count_leading_tokens(ids, token) : len(ids) - _count_leading_tokens(ids[::-1], token)]
    boundaries = np.flatnonzero(np.diff(interior == token, prepend=False, append=False))
    return int((boundaries[1::2] - boundaries[::2]).max(initial=0))


class _UnknownPaddingDetector:
    """Rejects rows that appear to be padded with an id outside `special_tokens`.

    Such an id may be ordinary text, so it cannot be stripped as the special tokens are.
    """

    def __init__(self, sample: list[UnmaskedTokenIds], special_tokens: Collection[int]) -> None:
        self._sample, self._special_tokens = sample, special_tokens
        self._sample_token_count = sum(len(row.ids) for row in sample)
        self._seen_token_count = 0
        self._max_interior_runs: dict[int, int] = {}
        self._padding_counts: Counter[int] = Counter()

    def validate_sample(self, location: str) -> None:
        """Raise if many sample rows start or end with a run of a token that occurs nowhere else in the row."""
        row_counts: Counter[int] = Counter()
        for row in self._sample:
            for token, run_length in self._iter_end_runs(row, _SHORT_RUN_LENGTH):
                if (row.ids == token).sum() == run_length:
                    row_counts[token] += 1
        for token, row_count in row_counts.items():
            if row_count >= _SHORT_RUN_ROW_FRACTION * len(self._sample):
                raise _create_padding_error(f"{location}: {row_count} of the first {len(self._sample)} rows", token)

    def validate_next_row(self, row: UnmaskedTokenIds, location: str) -> None:
        """Raise once end runs that are far longer than the sample's interior runs add up to affect the score."""
        self._seen_token_count += len(row.ids)
        for token, run_length in self._iter_end_runs(row, _LONG_RUN_LENGTH):
            if token not in self._max_interior_runs:
                self._max_interior_runs[token] = max(_get_max_interior_run(other.ids, token) for other in self._sample)
            if run_length > 2 * self._max_interior_runs[token]:
                self._padding_counts[token] += run_length
                token_count = max(self._seen_token_count, self._sample_token_count)
                if self._padding_counts[token] >= _LONG_RUN_TOKEN_FRACTION * token_count:
                    raise _create_padding_error(f"{location}: {run_length} positions at one end of the row", token)

    def _iter_end_runs(self, row: UnmaskedTokenIds, min_length: int) -> Iterator[tuple[int, int]]:
        """Yield the token and length of the run at each end. The right end is skipped if labels mask any token."""
        has_loss_mask = row.scored is not None and not row.scored[1:].all()
        for side in (_LEFT,) if has_loss_mask else (_LEFT, _RIGHT):
            ids = row.ids[::side]
            token = int(ids[0])
            if len(ids) > min_length and ids[min_length - 1] == token and token not in self._special_tokens:
                run_length = _count_leading_tokens(ids, token)
                if min_length <= run_length < len(ids):
                    yield token, run_length


def _create_padding_error(subject: str, token: int) -> ValueError:
    return ValueError(
        f"{subject} appear to be padded with id {token}, which is not the tokenizer's pad token. Pass a tokenizer "
        "with that pad token, or add an 'attention_mask' to each row (all ones if these tokens should be scored)."
    )
