"""`ppl-callbacks overlap`: list the held-out documents that occur in training data."""

import json
from argparse import Namespace
from dataclasses import asdict

from ppl_callbacks.cli import sources
from ppl_callbacks.contamination.overlap import overlap
from ppl_callbacks.heldout.dataset import format_document_name
from ppl_callbacks.reporting.tables import Cell, Table, format_table


def run_command(options: Namespace) -> None:
    """Print the covered and exempt fractions of the held-out tokens, and the flagged documents."""
    heldout, train = sources.build_overlap_data(options.heldout, options.train, options)
    result = overlap(heldout, train, options.tokenizer, ngram=options.ngram)
    if options.json:
        documents = [asdict(document) for document in result.documents]
        output = {"share": result.share, "exempt_share": result.exempt_share, "documents": documents}
        print(json.dumps(output, indent=2))
        return
    print(f"{result.share:.2%} of the held-out tokens are in {options.ngram}-grams that occur in the training data.")
    print(f"{result.exempt_share:.2%} are exempt, as templates, filler or text too short to match.")
    rows: list[list[Cell]] = [
        [format_document_name(document.domain, document.name), document.share] for document in result.documents
    ]
    title = f"Substantially covered documents: {len(rows)}"
    print(format_table(Table(title, ["document", "share covered"], rows)) if rows else title)
