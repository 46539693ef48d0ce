"""Per-token scores, aggregated into a `Result` or split by document."""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ppl_callbacks.heldout.dataset import Domain, HeldOutDataset, compute_prefix_sums
from ppl_callbacks.results.result import Result
from ppl_callbacks.results.statistics import Blocks


@dataclass(frozen=True, eq=False)
class TokenScores:
    """The scored tokens of one document, in order.

    Attributes:
        domain: The domain that the document is in, or '' if the set has none.
        name: The document's file and line, or its row.
        ids: The ids of the predicted tokens.
        nats: The negative natural logarithm of each token's probability.
        num_bytes: The bytes of text that each token covers: 0 for a special token or a later part of a split character.
        correct: Whether each token had a higher logit than every other token.
    """

    domain: str
    name: str
    ids: NDArray[np.int64]
    nats: NDArray[np.float64]
    num_bytes: NDArray[np.int64]
    correct: NDArray[np.bool_]


@dataclass(frozen=True, eq=False)
class Scores:
    """One full pass. `nats` and `hits` have an entry for each token of `heldout`, zero where it is not computed."""

    heldout: HeldOutDataset
    nats: NDArray[Any]
    hits: NDArray[Any]
    result: Result

    def split_by_document(self) -> list[TokenScores]:
        """Return one entry per document, ordered by domain and then by document."""
        return [self._slice_document(domain, i) for domain in self.heldout.domains for i in range(len(domain.names))]

    def _slice_document(self, domain: Domain, index: int) -> TokenScores:
        span = self.heldout.get_document_span(domain, index)
        positions = span.start + np.flatnonzero(self.heldout.scored[span])
        ids = self.heldout.ids[positions].astype(np.int64)
        num_bytes = self.heldout.num_bytes[positions].astype(np.int64)
        nats = self.nats[positions].astype(np.float64)
        return TokenScores(domain.name, domain.names[index], ids, nats, num_bytes, self.hits[positions] > 0)


def summarize_scores(heldout: HeldOutDataset, nats: NDArray[Any], hits: NDArray[Any]) -> Result:
    """Aggregate `nats` and `hits`, which have an entry for each token of `heldout`."""
    return Result.from_domains(
        {domain.name: _summarize_domain(heldout, domain, nats, hits) for domain in heldout.domains}
    )


def _summarize_domain(
    heldout: HeldOutDataset, domain: Domain, all_nats: NDArray[Any], all_hits: NDArray[Any]
) -> Result:
    span = domain.positions
    nats, hits, levels = all_nats[span], all_hits[span], heldout.context_levels[span]
    correct_choices, correct_choices_norm = 0, 0
    if domain.questions:
        correct_choices, correct_choices_norm = domain.questions.count_correct(all_nats)
        # Comparing the choices may have needed the last tokens of a prompt, which are not scored.
        nats, hits = (np.where(heldout.scored[span], column, 0) for column in (nats, hits))
    text_nats = np.where(heldout.is_text[span], nats, 0).astype(np.float64)
    # Rounded as a checkpoint stores them, so that a resumed run gets bitwise equal error bars.
    block_nats = np.add.reduceat(text_nats, domain.block_starts).astype(np.float32).astype(np.float64)
    level_nats, level_bytes = np.bincount(levels, text_nats), np.bincount(levels, heldout.num_bytes[span])
    scored_counts, hit_counts = (
        np.diff(compute_prefix_sums(flags)[domain.document_offsets]) for flags in (heldout.scored[span], hits)
    )
    is_completion = domain.has_prompt & (scored_counts > 0)
    return Result(
        nats=float(nats.astype(np.float64).sum()),
        text_nats=float(text_nats.sum()),
        completions=int(is_completion.sum()),
        correct_tokens=int(hit_counts.sum()),
        correct_completions=int((hit_counts == scored_counts)[is_completion].sum()),
        correct_choices=correct_choices,
        correct_choices_norm=correct_choices_norm,
        fingerprint=domain.fingerprint,
        text_fingerprint=domain.text_fingerprint,
        settings=heldout.settings,
        source=domain.source,
        context_sums={1 << k: (float(level_nats[k]), int(size)) for k, size in enumerate(level_bytes) if size},
        blocks=Blocks(domain.names, domain.block_documents, domain.block_ordinals, domain.block_bytes, block_nats),
        **asdict(domain.counts),
    )
