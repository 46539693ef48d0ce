"""Build corpora from DATA arguments. Each corpus flag applies only to the sources whose formats support it."""

import os
import re
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ppl_callbacks.cli.pretrained import is_saved_model
from ppl_callbacks.data.corpus import Corpus
from ppl_callbacks.data.documents import TokenIds
from ppl_callbacks.data.filesystem import PathOrUrl, redact_url
from ppl_callbacks.tokenization.base import get_special_ids

_TOKEN_FORMATS = {"bin", "npy"}
_COLUMN_OPTIONS = ("column", "prompt_column", "completion_column", "domain_column")
type _HeldOutData = Corpus | dict[str, Corpus]


def build_heldout_data(arguments: Sequence[str], options: Namespace) -> _HeldOutData:
    """Return one corpus, or one per domain if the arguments have the form `name=path`."""
    if model := next((argument for argument in arguments if is_saved_model(Path(argument))), None):
        raise ValueError(
            f"{model} is a model, not data. Pass one MODEL, or the run directory that contains checkpoint-<n>."
        )
    paths = _group_by_domain(arguments)
    return _attach_domain_names(list(paths), _build_corpora(list(paths.values()), options))


def build_overlap_data(
    heldout_argument: str, train_paths: Sequence[str], options: Namespace
) -> tuple[_HeldOutData, Corpus]:
    """Return the held-out data and the training corpus. Only the held-out data has domains."""
    paths = _group_by_domain([heldout_argument])
    *corpora, train_corpus = _build_corpora([*paths.values(), train_paths], options)
    if options.domain_column is not None:
        corpora = [replace(corpus, domain_column=options.domain_column) for corpus in corpora]
    return _attach_domain_names(list(paths), corpora), replace(train_corpus, domain_column=None)


def _group_by_domain(arguments: Sequence[str]) -> dict[str, list[str]]:
    """Return the paths of each domain. Arguments without `name=` go under ""."""
    paths: dict[str, list[str]] = {}
    for argument in arguments:
        match = None if os.path.exists(argument) else re.fullmatch(r"([^/=]+)=(.+)", argument)
        name, path = match.groups() if match else ("", argument)
        paths.setdefault(name, []).append(path)
    if "" in paths and len(paths) > 1:
        raise ValueError(f"Name every domain or none: {redact_url(paths[''][0])!r} has no name=.")
    return paths


def _attach_domain_names(names: list[str], corpora: list[Corpus]) -> _HeldOutData:
    return corpora[0] if names == [""] else dict(zip(names, corpora, strict=True))


def _build_corpora(path_groups: Sequence[Sequence[str]], options: Namespace) -> list[Corpus]:
    corpora = [Corpus([PathOrUrl(path) for path in paths]) for paths in path_groups]
    # Listing the files also makes an invalid path fail before any model loads.
    format_sets = [{file.format for file in corpus.list_files()} for corpus in corpora]
    has_token_files = [bool(formats & _TOKEN_FORMATS) for formats in format_sets]
    has_rows = [not formats <= {"text", *_TOKEN_FORMATS} for formats in format_sets]
    corpora = _apply_settings(corpora, has_rows, {name: getattr(options, name) for name in _COLUMN_OPTIONS})
    corpora = _apply_settings(corpora, has_token_files, {"dtype": options.token_dtype})
    if options.split_at_eos:
        has_ids = [
            has_token_files[index] or (has_rows[index] and _starts_with_ids(corpus))
            for index, corpus in enumerate(corpora)
        ]
        corpora = _apply_settings(corpora, has_ids, {"split_at_eos": True})
    return corpora


def _apply_settings(corpora: list[Corpus], mask: list[bool], settings: dict[str, Any]) -> list[Corpus]:
    """Apply `settings` where `mask` is true. If it is true nowhere, apply them to all, so `Corpus` rejects them."""
    pairs = zip(corpora, mask, strict=True)
    return [replace(corpus, **settings) if is_selected or not any(mask) else corpus for corpus, is_selected in pairs]


def _starts_with_ids(corpus: Corpus) -> bool:
    first_chunk = next(corpus.read_chunks(get_special_ids(None)), None)
    return first_chunk is not None and isinstance(first_chunk.content, TokenIds)
