"""Atomic writes, checks for writable paths, and validation of deserialized data."""

import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import UnionType
from typing import Any


def read_field(data: Any, name: str, expected_type: type | UnionType) -> Any:
    """Return `data[name]` after a type check, so that corrupt data does not cause an unrelated error later."""
    if not isinstance(data[name], expected_type):
        type_name = expected_type.__name__ if isinstance(expected_type, type) else expected_type
        raise ValueError(f"its {name!r} is {data[name]!r:.40}, expected {type_name}")
    return data[name]


@contextmanager
def wrap_parse_errors(message: str) -> Iterator[None]:
    """Convert any error that corrupt data causes into a `ValueError` with `message`, followed by the cause."""
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError, zlib.error) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
        raise ValueError(f"{message}: {cause}.") from error


def create_writable_directory(path: str | os.PathLike[str]) -> None:
    """Create the directory `path`. Raise if it is not writable, rather than at the first save."""
    Path(path).mkdir(parents=True, exist_ok=True)
    if not os.access(path, os.W_OK):
        raise PermissionError(f"Cannot write to the directory {path}.")


def validate_writable_file(path: str | os.PathLike[str]) -> None:
    """Create the parent of `path`, and raise if a new or existing file cannot be written at `path`."""
    file = Path(path)
    file.parent.mkdir(parents=True, exist_ok=True)
    if file.is_dir() or not os.access(file if file.exists() else file.parent, os.W_OK):
        raise OSError(f"Cannot write a file at {path}.")


def write_text_atomic(path: str | os.PathLike[str], text: str) -> None:
    """Replace the file at `path` atomically, so that a killed process leaves the old file and not a partial one."""
    target = Path(path).resolve()
    if target.exists() and not target.is_file():  # such as /dev/stdout, which must not be replaced
        target.write_text(text, encoding="utf-8")
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = target.with_name(f"{target.name}.{os.getpid()}.partial")
    try:
        temporary_path.write_text(text, encoding="utf-8")
        temporary_path.replace(target)
    finally:
        temporary_path.unlink(missing_ok=True)
