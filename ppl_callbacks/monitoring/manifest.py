"""Checkpoint files on any fsspec file system, and the manifest that tells ours from the user's."""

import os
import posixpath
import zlib
from typing import Any

from fsspec.core import url_to_fs

type Manifest = dict[str, list[int]]  # size and checksum, by path relative to the checkpoint; "." if it is one file

_BLOCK_BYTES = 1 << 16
_BLOCK_COUNT = 16


def get_filesystem(path: str) -> Any:
    """Return the fsspec file system of a local path or URL."""
    return url_to_fs(path)[0]


def join_path(checkpoint: str, name: str) -> str:
    """Return the path of the manifest entry `name`."""
    return checkpoint if name == "." else os.path.join(checkpoint, name)


def list_files(checkpoint: str) -> list[str]:
    """Return the relative path of each file or link in `checkpoint`."""
    filesystem, root = url_to_fs(checkpoint)
    return [posixpath.relpath(path, root) for path in filesystem.find(root)]


def compute_signature(path: str) -> list[int] | None:
    """Return a file's size and the CRC-32 of evenly spaced blocks, or None if there is no such file."""
    filesystem, checksum = get_filesystem(path), 0
    if not filesystem.isfile(path):
        return None
    size = filesystem.size(path)
    with filesystem.open(path, "rb", block_size=_BLOCK_BYTES) as file:
        for offset in range(0, size, max(_BLOCK_BYTES, size // _BLOCK_COUNT)):
            file.seek(offset)
            checksum = zlib.crc32(file.read(_BLOCK_BYTES), checksum)
    return [size, checksum]


def create_manifest(checkpoint: str) -> Manifest:
    """Return the manifest of everything that is in `checkpoint` now."""
    signatures = {name: compute_signature(join_path(checkpoint, name)) for name in list_files(checkpoint)}
    return {name: signature for name, signature in signatures.items() if signature is not None}


def find_unchanged_files(checkpoint: str, manifest: Manifest) -> list[str]:
    """Return the entries of `manifest` whose files are still as we wrote them."""
    return [
        name
        for name in list_files(checkpoint)
        if name in manifest and manifest[name] == compute_signature(join_path(checkpoint, name))
    ]


def is_intact(checkpoint: str, manifest: Manifest) -> bool:
    """Whether every file that can affect a score is as we wrote it."""
    changed = manifest.keys() - find_unchanged_files(checkpoint, manifest)
    return all(name.endswith(".md") or name == "generation_config.json" for name in changed)


def path_exists(path: str) -> bool:
    """Whether the local path or URL exists."""
    return bool(get_filesystem(path).exists(path))


def remove_path(path: str) -> None:
    """Delete the file or directory at `path`, if there is one."""
    if path_exists(path):
        get_filesystem(path).rm(path, recursive=True)


def list_entries(directory: str) -> list[str]:
    """Return the path of each entry in `directory`, which need not exist."""
    entries = get_filesystem(directory).ls(directory, detail=False) if path_exists(directory) else []
    return sorted(os.path.join(directory, os.path.basename(entry.rstrip("/"))) for entry in entries)


def remove_empty_directory(path: str) -> None:
    """Delete the directory at `path` if it holds nothing."""
    if not list_entries(path):
        remove_path(path)
