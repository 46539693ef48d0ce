"""The content of a report as tables and heat maps, independent of the destination, and its plain-text format."""

import codecs
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain, islice, pairwise, zip_longest
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ppl_callbacks.heldout.dataset import HeldOutDataset, format_document_name
from ppl_callbacks.logging import escape_control_characters
from ppl_callbacks.reporting.records import CurvePoint
from ppl_callbacks.results.comparison import Comparison, DocumentChange
from ppl_callbacks.results.result import CHOICE_METRICS, Result
from ppl_callbacks.results.statistics import compute_bits_per_unit
from ppl_callbacks.scoring.scores import Scores

type Cell = str | int | float
type _Snippets = dict[tuple[str, int], str]  # by domain name and document index

_SNIPPET_TOKENS = 24
_HEAT_MAP_DOCUMENTS = 3
_HEAT_MAP_TOKENS = 160
_MIN_CONTEXT_BUCKET_BYTES = 1000
_THREE_DECIMAL_COLUMNS = ("stderr", "loss")  # the standard error of a score is much larger than that of a change
_SIGNED_COLUMNS = ("change", "behind")
_STDERR_SCOPES = {"document": "similar documents", "block": "these documents only"}


@dataclass(frozen=True)
class Table:
    """Rows of cells with column names, for a terminal, an HTML page or W&B."""

    title: str
    columns: list[str]
    rows: list[list[Cell]]

    @property
    def text_column_mask(self) -> list[bool]:
        """Whether each column contains only strings, and is therefore left-aligned."""
        return [all(isinstance(cell, str) for cell in column) for column in zip(*self.rows, strict=True)]


@dataclass(frozen=True)
class HeatMap:
    """The first scored tokens of one document, with the loss of each."""

    name: str
    tokens: list[tuple[str, float]]  # text and bits


@dataclass(frozen=True)
class Report:
    """One model's result, or a run's latest result with its curve."""

    title: str
    result: Result
    subtitle: str = ""
    change: Comparison | None = None  # since the first evaluation
    curve: Sequence[CurvePoint] = ()
    best_step: int | None = None
    notes: Sequence[str] = ()
    tables: Sequence[Table] = ()  # displayed below the curve
    heat_maps: Sequence[HeatMap] = ()
    snippets: _Snippets = field(default_factory=dict)


def format_cell(cell: Cell, column: str = "") -> str:
    """Return `cell` as text, with the precision and sign that `column` uses."""
    if isinstance(cell, str):
        return cell
    if isinstance(cell, int):
        return f"{cell:,}"
    if math.isnan(cell):
        return "n/a"
    if abs(cell) >= 1e5:
        return f"{cell:.2e}"
    if column == "ppl":
        return f"{cell:,.{2 if cell < 100 else 0}f}"
    return f"{cell:{'+' if column in _SIGNED_COLUMNS else ''}.{3 if column in _THREE_DECIMAL_COLUMNS else 4}f}"


def format_table(table: Table) -> str:
    """Return the title and aligned columns of `table` for a terminal, with control characters escaped."""
    body = [
        [escape_control_characters(format_cell(*pair)) for pair in zip(row, table.columns, strict=True)]
        for row in table.rows
    ]
    widths = [max(map(len, column)) for column in zip(table.columns, *body, strict=True)]
    alignments = ["<" if is_text else ">" for is_text in table.text_column_mask]
    lines = (
        "  ".join(f"{cell:{alignment}{width}}" for cell, alignment, width in zip(row, alignments, widths, strict=True))
        for row in [table.columns, *body]
    )
    return "\n".join([escape_control_characters(table.title), *(line.rstrip() for line in lines)])


def describe_settings(result: Result) -> str:
    """Return one line with the settings that are needed to reproduce `result`."""
    settings = {**result.settings_dict, "precision": result.precision, "fingerprint": result.fingerprint}
    return ", ".join(f"{key} {value}" for key, value in settings.items() if value is not None)


def build_missing_bpb_notes(result: Result) -> list[str]:
    """Return the reason for each domain whose bits per byte is undefined."""
    problems = {name or "this text": leaf.bpb_problem for name, leaf in result.leaves.items()}
    return [f"No bits per byte for {name}: {problem}." for name, problem in problems.items() if problem]


def build_domain_table(result: Result, change: Comparison | None = None) -> Table:
    """Return the metrics of each domain and of the full dataset, with `change` if it is given."""
    columns = ["domain", "bpb", "stderr", "error holds for", "ppl", "loss", "tokens", "bytes"]
    if result.questions:
        columns += ["questions", "choice accuracy", "accuracy stderr", "per byte", "per byte stderr"]
    rows: list[list[Cell]] = []
    for name, domain in [*result.domains.items(), (None, result)]:
        values = [domain.ppl, domain.loss, domain.tokens, domain.bytes]
        rows.append([name or "(all)", domain.bpb, domain.bpb_stderr, _STDERR_SCOPES[domain.stderr_unit], *values])
        if result.questions:
            rows[-1] += [domain.questions, *(getattr(domain, metric) for metric in CHOICE_METRICS)]
        if change is not None:
            domain_change = change.domains[name] if name else change
            rows[-1] += [domain_change.delta_bpb, domain_change.stderr]
    return Table("Domains", columns + (["change", "change stderr"] if change else []), rows)


def build_change_table(change: Comparison, title: str) -> Table:
    """Return the paired change in each domain and in the full dataset."""
    level = f"{change.confidence * 100:.4g}%"
    rows: list[list[Cell]] = []
    for name, domain in [*change.domains.items(), ("(all)", change)]:
        values = [domain.before.bpb, domain.after.bpb, domain.delta_bpb, domain.stderr, *domain.interval]
        rows.append([name, *values, _STDERR_SCOPES[domain.stderr_unit]])
    columns = [
        "domain",
        "before",
        "after",
        "change",
        "change stderr",
        f"{level} low",
        f"{level} high",
        "error holds for",
    ]
    return Table(title, columns, rows)


def get_context_edges(result: Result) -> list[int]:
    """Return the upper edge of each context-length bucket. A bucket with too few bytes is merged with the next."""
    edges: list[int] = []
    pending_bytes = 0
    for length, (_, num_bytes) in sorted(result.context_sums.items()):
        pending_bytes += num_bytes
        if pending_bytes >= _MIN_CONTEXT_BUCKET_BYTES:
            edges, pending_bytes = [*edges, length], 0
    return [*edges[:-1], max(result.context_sums)] if pending_bytes else edges


def build_context_table(result: Result, edges: Sequence[int] | None = None) -> Table:
    """Return bits per byte by context length. Pass `edges` to bucket a domain like the dataset that contains it."""
    rows: list[list[Cell]] = []
    for low, high in pairwise([0, *(get_context_edges(result) if edges is None else edges)]):
        if bucket_sums := [sums for length, sums in result.context_sums.items() if low < length <= high]:
            nats, num_bytes = sum(nats for nats, _ in bucket_sums), sum(size for _, size in bucket_sums)
            rows.append([high, compute_bits_per_unit(nats, num_bytes), num_bytes])
    return Table("Bits per byte by context length", ["context up to", "bpb", "bytes"], rows)


def build_document_table(title: str, changes: Sequence[DocumentChange], snippets: _Snippets) -> Table:
    """Return each document's bits per byte before and after, with a text column unless `snippets` is empty."""
    rows: list[list[Cell]] = []
    for change in changes:
        scores = [change.before_bpb, change.after_bpb, change.delta_bpb]
        text_cells = [snippets[change.domain, change.index]] if snippets else []
        rows.append([format_document_name(change.domain, change.name), *scores, change.num_bytes, *text_cells])
    return Table(title, ["document", "before", "after", "change", "bytes"] + (["text"] if snippets else []), rows)


def build_worsened_table(report: Report) -> Table:
    """Return the documents that worsened most. The table is empty until the run has a second evaluation."""
    changes = report.change.worsened if report.change else []
    return build_document_table("Documents that worsened most since the first evaluation", changes, report.snippets)


def extract_snippets(heldout: HeldOutDataset, changes: Sequence[DocumentChange]) -> _Snippets:
    """Return the text of the first scored tokens of each document in `changes`."""
    domains = {domain.name: domain for domain in heldout.domains}
    snippets = {}
    for change in changes:
        span = heldout.get_document_span(domains[change.domain], change.index)
        snippets[change.domain, change.index] = "".join(_decode_scored_tokens(heldout, span, _SNIPPET_TOKENS)[1])
    return snippets


def build_heat_maps(scores: Scores) -> list[HeatMap]:
    """Return heat maps of the first scored documents, taken round-robin from the domains."""
    heldout = scores.heldout
    documents_by_domain = (
        [(domain, int(index)) for index in np.unique(domain.block_documents)[:_HEAT_MAP_DOCUMENTS]]
        for domain in heldout.domains
    )
    interleaved_documents = filter(None, chain.from_iterable(zip_longest(*documents_by_domain)))
    heat_maps = []
    for domain, index in islice(interleaved_documents, _HEAT_MAP_DOCUMENTS):
        positions, texts = _decode_scored_tokens(heldout, heldout.get_document_span(domain, index), _HEAT_MAP_TOKENS)
        tokens = list(zip(texts, (scores.nats[positions] / math.log(2)).tolist(), strict=True))
        heat_maps.append(HeatMap(format_document_name(domain.name, domain.names[index]), tokens))
    return heat_maps


def _decode_scored_tokens(heldout: HeldOutDataset, span: slice, max_count: int) -> tuple[NDArray[Any], list[str]]:
    """Return the first `max_count` scored positions in `span`, and the text of each.

    A character that spans several tokens is assigned to the last of them.
    """
    positions = span.start + np.flatnonzero(heldout.scored[span])[:max_count]
    decode, tokenizer = codecs.getincrementaldecoder("utf-8")("replace").decode, heldout.tokenizer
    return positions, [
        f" {token_id}" if tokenizer is None else decode(tokenizer.decode_bytes([token_id]))
        for token_id in heldout.ids[positions].tolist()
    ]
