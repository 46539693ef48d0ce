"""The entry point: argument parsing and error reporting. It imports neither torch nor NumPy, so `--help` is fast."""

import argparse
import re
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

_COMMAND_MODULES = {"eval": "evaluate", "compare": "compare", "overlap": "overlap"}
_OPTION_BY_KEYWORD = {"dtype": "token_dtype"}  # `Corpus(dtype=)`; --dtype is the model's
_POSITIONAL_ARGUMENTS = {"command", "model", "data", "first", "others", "heldout", "train"}


class _OneLineErrorParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see --help)\n")


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    options = _build_parser().parse_args(arguments)
    try:
        import_module(f"ppl_callbacks.cli.{_COMMAND_MODULES[options.command]}").run_command(options)
    except Exception as error:
        message = format_error(error)
        print("ppl-callbacks: error:", message, *_build_flag_hints(message, options), file=sys.stderr)
        return 1
    return 0


def format_error(error: Exception) -> str:
    """Return the message of `error` on one line, or its `repr` if the message is empty."""
    return " ".join(str(error).split()) or repr(error)


def _build_flag_hints(message: str, options: argparse.Namespace) -> list[str]:
    """Return a sentence for each Python keyword (`name=`) in `message` that has a flag in this command."""
    keywords = re.findall(r"(?<![\w/.'-])(\w+)=(?!torch\.)", message)
    option_names = {keyword: _OPTION_BY_KEYWORD.get(keyword, keyword) for keyword in keywords}
    flag_names = vars(options).keys() - _POSITIONAL_ARGUMENTS
    return [
        f"On the command line, {keyword}= is --{name.replace('_', '-')}."
        for keyword, name in option_names.items()
        if name in flag_names
    ]


def _build_parser() -> argparse.ArgumentParser:
    parser = _OneLineErrorParser(prog="ppl-callbacks", description="Exact held-out perplexity and bits per byte.")
    commands = parser.add_subparsers(dest="command", required=True)

    evaluate = commands.add_parser("eval", help="score a model, or each checkpoint of a run; also runs under torchrun")
    evaluate.add_argument(
        "model", metavar="MODEL", help="a Hub name, a saved model, or a run directory that contains checkpoint-<n>"
    )
    evaluate.add_argument(
        "data", metavar="DATA", nargs="+", help="files, directories or globs; name=path defines a domain"
    )
    evaluate.add_argument("--revision", help="a branch, tag or commit of the model on the Hub")
    evaluate.add_argument("--tokenizer", help="a Hub name, directory, tokenizer file or 'bytes' (default: the model's)")
    evaluate.add_argument("--window", type=int, help="default: the model's context length, up to 2048")
    evaluate.add_argument("--stride", type=int, help="default: half the window")
    evaluate.add_argument("--bos", choices=["auto", "document", "window", "none"], default="auto")
    evaluate.add_argument("--batch-tokens", type=int, help="tokens per forward pass")
    evaluate.add_argument("--max-tokens", type=int, help="score a seeded sample of this many tokens")
    evaluate.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
    evaluate.add_argument("--device", help="default: the available accelerator, or cpu")
    evaluate.add_argument(
        "--output", metavar="PATH", help="save results for compare: a file for a model, or a directory for a run"
    )
    evaluate.add_argument("--report", metavar="FILE", help="write a self-contained HTML page")
    evaluate.add_argument("--log-text", action="store_true", help="include a per-token heat map in the report")
    _add_corpus_flags(evaluate)

    compare = commands.add_parser("compare", help="rank saved results, seeds or runs")
    compare.add_argument(
        "first", metavar="A", help="a result file, a directory of them (a run), or a quoted glob of either (its seeds)"
    )
    compare.add_argument("others", metavar="B", nargs="+", help="like A, for each other entry of the ranking")
    compare.add_argument("--confidence", type=float, default=0.95, help="confidence level (default: %(default)s)")
    compare.add_argument("--report", metavar="FILE", help="write an HTML page, with the runs' curves overlaid")

    overlap = commands.add_parser("overlap", help="list held-out documents that occur in training data")
    overlap.add_argument("heldout", metavar="HELDOUT", help="a file, directory or glob")
    overlap.add_argument("train", metavar="TRAIN", nargs="+", help="files, directories or globs")
    overlap.add_argument("--tokenizer", default="openai-community/gpt2", help="default: %(default)s")
    overlap.add_argument("--ngram", type=int, default=13, help="tokens per n-gram (default: %(default)s)")
    _add_corpus_flags(overlap)

    for command in (evaluate, compare, overlap):
        command.add_argument("--json", action="store_true", help="print JSON instead of a table")
    return parser


def _add_corpus_flags(parser: argparse.ArgumentParser) -> None:
    flags = parser.add_argument_group("data options")
    flags.add_argument("--column", help="the column of text, messages or ids, if its name is not a standard one")
    flags.add_argument("--prompt-column", help="the column of prompts, if not 'prompt'")
    flags.add_argument("--completion-column", help="the column of completions, if not 'completion'")
    flags.add_argument("--domain-column", help="the column of each held-out row's domain; use dots for a nested one")
    flags.add_argument("--token-dtype", help="the integer type of .bin token files, such as uint16")
    flags.add_argument("--split-at-eos", action="store_true", help="split token ids into documents")
