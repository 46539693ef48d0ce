"""`check_leaks=`: measures the n-gram overlap of the training batches with the held-out dataset."""

import math
from typing import Any

import numpy as np

from ppl_callbacks.config import MonitorConfig
from ppl_callbacks.contamination.ngram_index import NgramMatcher, extract_batch_ids
from ppl_callbacks.contamination.overlap import Overlap, compute_overlap
from ppl_callbacks.distributed import DistributedContext
from ppl_callbacks.fileio import read_field, wrap_parse_errors
from ppl_callbacks.heldout.dataset import HeldOutDataset, format_document_name
from ppl_callbacks.monitoring.migrations import LEAK_STATE_VERSION, migrate_leak_state
from ppl_callbacks.reporting.records import format_key
from ppl_callbacks.results import serialization, statistics
from ppl_callbacks.results.result import Result

LEAK_ALERT_TITLE = "leak into training"
_MAX_LISTED_DOCUMENTS = 10
_MAX_BITMAPS_PER_GATHER = 8


class LeakDetector:
    """Tracks the held-out n-grams that occur in training batches, and builds the logs and the warning."""

    def __init__(self, heldout: HeldOutDataset, config: MonitorConfig) -> None:
        self._heldout, self._config = heldout, config
        self.matcher = NgramMatcher(heldout, config.leak_ngram)
        self.reset()

    @property
    def exempt_share(self) -> float:
        """The fraction of scored tokens that is excluded from matching: templates, filler and very short text."""
        return self.matcher.exempt_share

    def reset(self) -> None:
        """Clear all matches."""
        self.matcher.seen = np.zeros_like(self.matcher.seen)
        self.has_observed = False
        self.has_warned = False

    def observe(self, batch: Any, labels: Any) -> None:
        """Match a training batch against the held-out n-grams."""
        self.matcher.observe(*extract_batch_ids(batch, labels))
        self.has_observed = True

    def sync(self, ranks: DistributedContext) -> None:
        """Merge the matches of all `ranks`, on every rank."""
        if ranks.size == 1:
            return
        seen = self.matcher.seen
        # Each rank receives the flags of all ranks, so the chunk size shrinks as the world size grows.
        for chunk in np.array_split(seen, math.ceil(ranks.size / _MAX_BITMAPS_PER_GATHER)):
            for packed in filter(None, ranks.all_gather(serialization.pack_flags(chunk) if chunk.any() else None)):
                chunk |= serialization.unpack_flags(packed, len(chunk))
        self.matcher.seen = seen

    def compute_overlap(self) -> Overlap:
        """Return the overlap with the batches observed so far."""
        return compute_overlap(self._heldout, self.matcher)

    def build_logs(self, overlap: Overlap, result: Result, *, full_pass: bool) -> dict[str, float]:
        """Return the leaked fractions, and bits per byte without the leaked documents."""
        logs = {
            format_key(self._config, domain, "leaked"): share
            for domain, share in {"": overlap.share, **overlap.domains}.items()
        }
        # A sample estimates the whole dataset's change, but leaked and clean documents change differently.
        if full_pass or not overlap.documents:
            sums = {}
            for name, domain_result in result.leaves.items():
                assert domain_result.blocks is not None
                is_clean = overlap.clean_blocks[name]
                sums[name] = domain_result.get_scale_factor("bytes") * np.array(
                    [domain_result.blocks.text_nats[is_clean].sum(), domain_result.blocks.num_bytes[is_clean].sum()]
                )
            for name, nats_and_bytes in {"": np.sum(list(sums.values()), 0), **sums}.items():
                problem = result.domains.get(name, result).bpb_problem
                logs[format_key(self._config, name, "clean_bpb")] = (
                    np.nan if problem else statistics.compute_bits_per_unit(*nats_and_bytes.tolist())
                )
        return logs

    def build_warning(self, overlap: Overlap) -> str | None:
        """Return a warning if a domain with a leaked document exceeds `leak_threshold` and `has_warned` is False.

        Isolated chance matches do not mark a document as leaked, so they cause no warning.
        """
        documents = overlap.documents
        shares = (
            (overlap.domains.get(name, overlap.share), name) for name in {document.domain for document in documents}
        )
        share, domain = max(shares, default=(0.0, ""))
        if self.has_warned or share <= self._config.leak_threshold:
            return None
        listing = ", ".join(
            f"{format_document_name(document.domain, document.name)} ({document.share:.0%})"
            for document in documents[:_MAX_LISTED_DOCUMENTS]
        )
        suffix = f" and {len(documents) - _MAX_LISTED_DOCUMENTS} more" if len(documents) > _MAX_LISTED_DOCUMENTS else ""
        return (
            f"Held-out text has leaked into training: {share:.1%} of {domain or self._config.name} has been "
            f"trained on, mainly {listing}{suffix}. {format_key(self._config, 'clean_bpb')} excludes the documents "
            "that are mostly covered."
        )

    def state_dict(self) -> dict[str, Any]:
        """Return plain data. `seen` has one flag per distinct n-gram of the held-out text, exempt or not."""
        seen = serialization.pack_flags(self.matcher.seen)
        return {"version": LEAK_STATE_VERSION, "ngram": self.matcher.n, "seen": seen, "warned": self.has_warned}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Merge matches that were saved for the same dataset. Those for a different `leak_ngram` are ignored."""
        with wrap_parse_errors("its leak findings are unreadable"):
            has_warned = read_field(state, "warned", bool)
            if read_field(state, "ngram", int) == self.matcher.n:
                state, seen = migrate_leak_state(state, self._heldout, self.matcher.index), self.matcher.seen
                self.matcher.seen = seen | serialization.unpack_flags(read_field(state, "seen", str), len(seen))
        self.has_warned, self.has_observed = has_warned, True
