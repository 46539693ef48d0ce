"""Console output through the `ppl_callbacks` logger. It is enabled by default, and never raises."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from tqdm.auto import tqdm

from ppl_callbacks.distributed import DistributedContext, PeerRankError, is_collective_error

logger = logging.getLogger("ppl_callbacks")
_SINGLE_PROCESS = DistributedContext()


class _ConsoleHandler(logging.Handler):
    """Writes above any progress bar, unless the application has its own handler for the record."""

    def emit(self, record: logging.LogRecord) -> None:
        handlers = logger.handlers + (logging.getLogger().handlers if logger.propagate else [])
        if any(not isinstance(handler, _ConsoleHandler | logging.NullHandler) for handler in handlers):
            return
        stream = sys.stderr if record.levelno >= logging.WARNING else sys.stdout
        encoding = getattr(stream, "encoding", None) or "utf-8"
        line = f"ppl_callbacks: {record.getMessage()}"
        tqdm.write(line.encode(encoding, "backslashreplace").decode(encoding), file=stream)


logger.addHandler(_ConsoleHandler())
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)


def escape_control_characters(text: str) -> str:
    """Return `text` with control characters escaped, since those in a file name must not reach a terminal."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def log_rank_zero(message: str, ranks: DistributedContext = _SINGLE_PROCESS, level: int = logging.INFO) -> None:
    """Log a message once for all of `ranks`."""
    if ranks.rank == 0:
        with suppress(Exception):  # a broken stream could not report its own error either
            logger.log(level, escape_control_characters(message))


def warn_rank_zero(message: str, ranks: DistributedContext = _SINGLE_PROCESS) -> None:
    """Log a warning once for all of `ranks`. Not `warnings.warn`, which a filter can turn into an exception."""
    log_rank_zero(message, ranks, logging.WARNING)


@dataclass
class ExecutionStatus:
    """The outcome of a `log_and_suppress_errors` block. It is equal on every rank after the block exits."""

    succeeded: bool = False


@contextmanager
def log_and_suppress_errors(
    operation: str, ranks: DistributedContext = _SINGLE_PROCESS, *, reraise: bool = False
) -> Iterator[ExecutionStatus]:
    """Exit the block on all `ranks` if it raises on any, and log that `operation` failed.

    The error propagates instead if `reraise` is set, or if it occurred inside a collective.
    """
    status = ExecutionStatus()
    try:
        with ranks.propagate_rank_errors():
            yield status
        status.succeeded = True
    except Exception as error:
        if reraise or is_collective_error(error):
            raise
        cause = str(error) if isinstance(error, PeerRankError) else f"{type(error).__name__}: {error}"
        warn_rank_zero(f"{operation} failed, and training continues. {cause}", ranks)


class _SafeStderr:
    """A `sys.stderr` proxy that ignores write errors, so that a progress bar cannot fail an evaluation."""

    def write(self, text: str) -> None:
        with suppress(Exception):
            sys.stderr.write(text)

    def flush(self) -> None:
        with suppress(Exception):
            sys.stderr.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(sys.stderr, name)


def create_progress_bar(total: int, ranks: DistributedContext) -> Any:
    """Return a bar of `total` tokens. It appears after a delay, on rank 0, and only if INFO messages are enabled."""
    return tqdm(
        total=total,
        desc="held-out",
        unit="tok",
        unit_scale=True,
        leave=False,
        delay=5,
        mininterval=1,
        dynamic_ncols=True,
        file=_SafeStderr(),
        disable=ranks.rank != 0 or not logger.isEnabledFor(logging.INFO),
    )
