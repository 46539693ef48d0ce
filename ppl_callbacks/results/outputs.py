"""Output paths: the `step-<n>.json` files of a results directory, and the checks that prevent data loss.

An output must not overwrite an input, another output, or a file that this library did not write.
"""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import count, permutations, product
from pathlib import Path
from typing import Literal

type OutputKind = Literal["result", "report", "directory"]
type OutputPaths = Mapping[str, tuple[str | os.PathLike[str] | None, OutputKind]]  # by option name

HTML_PROLOGUE = (
    '<!doctype html><html lang="en"><head><meta charset="utf-8">'
    '<meta name="viewport" content="width=device-width, initial-scale=1">'
)
_FILE_SIGNATURES = {"result": r'\s*\{\s*"format":\s*"ppl_callbacks\.result"', "report": re.escape(HTML_PROLOGUE)}
_STEP_FILE_PATTERN = re.compile(r"step-(0|[1-9]\d*)\.json")


def get_step_path(directory: str | os.PathLike[str], step: int) -> Path:
    """Return the path of the result file for `step` in `directory`."""
    return Path(directory, f"step-{step}.json")


def list_step_files(directory: str | os.PathLike[str]) -> dict[int, Path]:
    """Return the result files in `directory` by step, in ascending order."""
    matches = (_STEP_FILE_PATTERN.fullmatch(path.name) for path in Path(directory).glob("step-*.json"))
    return {step: get_step_path(directory, step) for step in sorted(int(match[1]) for match in matches if match)}


def archive_files(files: Sequence[Path]) -> Path:
    """Move `files`, which share a directory, to a new subdirectory `earlier-<n>`, and return that subdirectory."""
    candidates = (files[0].with_name(f"earlier-{number}") for number in count(1))
    archive_directory = next(path for path in candidates if not path.exists())
    archive_directory.mkdir()
    for file in files:
        file.rename(archive_directory / file.name)
    return archive_directory


def validate_replaceable(name: str, path: str | os.PathLike[str], kind: OutputKind) -> None:
    """Raise if `path` is a non-empty file, other than a `kind` that this library wrote."""
    if os.path.isfile(path):
        with open(path, encoding="latin-1") as file:
            header = file.read(1024)
        if kind == "directory" or (header and not re.match(_FILE_SIGNATURES[kind], header)):
            raise FileExistsError(
                f"{name} {os.fspath(path)!r} would overwrite a file that is not a {kind} written by ppl_callbacks. "
                "Choose another path, or delete the file."
            )


def validate_distinct_outputs(outputs: OutputPaths) -> None:
    """Raise if two of `outputs` would write to one path."""
    specified = [(name, Path(path), kind) for name, (path, kind) in outputs.items() if path is not None]
    for (name, path, kind), (other_name, other_path, _) in permutations(specified, 2):
        is_parent = kind != "directory" and path.resolve() in other_path.resolve().parents
        if is_parent or _would_overwrite(path, kind, other_path):
            raise ValueError(f"{name} and {other_name} would both write to {str(path)!r}. Give each its own path.")


def validate_outputs(outputs: OutputPaths, inputs: Iterable[str]) -> None:
    """Raise unless each of `outputs` can be written without data loss. `inputs` is read only if an output exists."""
    validate_distinct_outputs(outputs)
    existing = [(name, Path(path), kind) for name, (path, kind) in outputs.items() if path and os.path.exists(path)]
    for input_path, (name, path, kind) in product(inputs if existing else (), existing):
        if _would_overwrite(path, kind, Path(input_path)):
            raise ValueError(f"{name} {str(path)!r} would overwrite the input {input_path}. Choose another path.")
    for name, path, kind in existing:
        validate_replaceable(name, path, kind)


def _would_overwrite(path: Path, kind: OutputKind, other_path: Path) -> bool:
    other_path = other_path.resolve()
    if kind == "directory" and _STEP_FILE_PATTERN.fullmatch(other_path.name) and not other_path.is_dir():
        other_path = other_path.parent
    # `samefile` also detects hard links. Writing to a device such as /dev/stdout loses no data.
    if path.exists() and other_path.exists():
        return path.samefile(other_path) and (path.is_file() or path.is_dir())
    return os.path.normcase(path.resolve()) == os.path.normcase(other_path)
