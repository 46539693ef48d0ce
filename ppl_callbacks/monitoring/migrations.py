"""Every migration of what earlier releases stored. All other code reads only the current formats.

Result files need none: their version 2 only added optional fields.
"""

import json
import math
import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ppl_callbacks.contamination.ngram_index import NgramIndex, find_filler_ngrams
from ppl_callbacks.data.documents import compute_fingerprint
from ppl_callbacks.fileio import read_field
from ppl_callbacks.heldout.dataset import HeldOutDataset
from ppl_callbacks.results.result import Result
from ppl_callbacks.results.serialization import decompress_text, pack_flags, pack_result, unpack_flags

STATE_VERSION = 2
LEAK_STATE_VERSION = 2
_EMPTY_SAMPLER = {"window_sums": None, "references": 0, "spent": 0.0}


def _read_version(state_dict: dict[str, Any], current_version: int) -> int:
    version: int = read_field(state_dict, "version", int)
    if version > current_version:
        raise ValueError(f"its format version is {version}, above {current_version}; upgrade ppl-callbacks to read it")
    return version


def migrate_state(state_dict: dict[str, Any]) -> dict[str, Any]:
    """Return a monitor's `state_dict` in the current format."""
    state: dict[str, Any] = {"logs": {}, "notes": [], "clock": None, "compiled": False} | state_dict
    if _read_version(state, STATE_VERSION) == 1:
        reference = state["anchor"]
        state |= {
            "version": 2,
            "run": compute_fingerprint([state["curve"][:2]]),  # each resume must derive the same id
            "is_best_unrecorded": True,
            "train_tokens": None,
            "first": _repack_result(state["first"]),
            "latest": _repack_result(state["latest"]),
            "anchor": reference and reference | {"result": _repack_result(reference["result"])},
        }
    state["curve"] = [{"change_margin": math.nan} | point for point in state["curve"]]
    state["sampler"] = {"estimates": 0, "exact_bests": {}} | (state["sampler"] or _EMPTY_SAMPLER)
    return state


def _repack_result(packed: str | None) -> dict[str, Any] | None:
    """Version 1 packed a whole result file."""
    return None if packed is None else pack_result(Result.from_dict(json.loads(decompress_text(packed))))


def migrate_leak_state(state_dict: dict[str, Any], heldout: HeldOutDataset, index: NgramIndex) -> dict[str, Any]:
    """Return a leak detector's `state_dict` in the current format. `index` has its `ngram`."""
    if _read_version({"version": 1} | state_dict, LEAK_STATE_VERSION) == LEAK_STATE_VERSION:
        return state_dict
    # Version 1 had no flag for n-grams that touch filler or occur in three documents. Both are sorted by one hash.
    is_template = index.count_groups_by_hash(index.group_duplicate_documents(power=1)) >= 3
    had_flag = index.to_table_mask(
        index.find_disjoint_ngrams(find_filler_ngrams(heldout, index) | index.to_ngram_mask(is_template))
    )
    seen = np.zeros_like(had_flag)
    seen[had_flag] = unpack_flags(read_field(state_dict, "seen", str), int(had_flag.sum()))
    return state_dict | {"version": LEAK_STATE_VERSION, "seen": pack_flags(seen)}


def migrate_record(record: dict[str, Any], path: str, format_name: Callable[[int, str], str]) -> dict[str, Any]:
    """Return the record of the best checkpoint at `path` in the current format.

    An earlier record has no file list, and no path: it is at its own path only under a name that we would choose.
    """
    version_suffix = "".join(re.findall(r"-v\d+", os.path.basename(path))[-1:])
    return {"path": format_name(record["step"], version_suffix), "files": None} | record


def pop_version_1_trainer_state(stateful_callbacks: dict[str, dict[str, Any]], name: str) -> dict[str, Any] | None:
    """Remove and return the monitor's state, which version 1 kept in the HF Trainer's own state."""
    return stateful_callbacks.pop(f"ppl_callbacks:{name}", None)


def find_version_1_trainer_best(
    name: str, step: int, directories: Sequence[str], resumed_from: str | None, stored_path: str | None
) -> Iterator[tuple[str, bool]]:
    """Yield each candidate for an HF run's best, which had no record, and whether we wrote it."""

    def get_modified_time(directory: str) -> float:
        return max((file.stat().st_mtime for file in Path(directory).glob("*")), default=math.inf)

    for directory in directories:
        yield os.path.join(directory, f"checkpoint-{step}"), False
        path = os.path.join(directory, f"best-{name}")
        # It was overwritten in place, so it is this checkpoint's best only if it is no newer.
        if stored_path and resumed_from and get_modified_time(path) <= get_modified_time(resumed_from):
            yield path, True


def find_version_1_lightning_best(
    name: str, directories: Sequence[str], user_best_paths: Sequence[str], stored_path: str | None
) -> Iterator[tuple[str, bool]]:
    """Yield each candidate for a Lightning run's best, which had no record, and whether we wrote it."""
    for path in filter(None, user_best_paths or [stored_path or ""]):
        file_name = os.path.basename(path)
        is_owned = not user_best_paths and file_name.startswith(f"best-{name}-step=")
        yield from ((os.path.join(directory, file_name), is_owned) for directory in directories)
