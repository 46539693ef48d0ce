"""Streaming access to local and remote files, with decompression, UTF-8 validation and URL redaction."""

import io
import lzma
import os
import posixpath
import re
import shutil
import tempfile
import zlib
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from typing import IO, Any

import fsspec

from ppl_callbacks.data.documents import DOCUMENT_CHUNK_CHARACTERS, SURROGATE_PATTERN

type _ByteChunks = Generator[bytes, None, None]

MAX_ROW_CHARACTERS = 32_000_000
MAX_ROW_VALUES = 4_000_000  # 2 characters in the file can take 100 bytes after parsing
_MAX_COMPRESSION_RATIO = 500  # text and token ids have ratios of about 3 to 20
_RATIO_EXEMPT_BYTES = 1 << 20  # decompressed output that is allowed regardless of the compressed size
_CHUNK_BYTES = 1 << 18

_URL_PATTERN = re.compile(r"(\w+::)*[a-zA-Z][\w+.-]*://")
_CREDENTIALS_PATTERN = re.compile(r"(?<=://)[^/\s]*@")
# Outside HTTP, "?" is a glob wildcard unless a `key=value` pair follows.
_QUERY_PATTERN = re.compile(r"(https?://[^?#]*)[?#].*|\?[^/]*=.*", re.DOTALL)

_COMPRESSION_BY_EXTENSION = {".gz": "gzip", ".bz2": "bz2", ".xz": "lzma", ".zst": "zstd", ".zstd": "zstd"}
_FORMAT_BY_EXTENSION = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".jsonlines": "jsonl",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "tsv",
    ".parquet": "parquet",
    ".pq": "parquet",
    ".arrow": "arrow",
    ".bin": "bin",
    ".npy": "npy",
    ".idx": "index",
    ".zip": "archive",
    ".tar": "archive",
    ".tgz": "archive",
}


@dataclass(frozen=True, repr=False)
class PathOrUrl:
    """An `os.PathLike` for lists of files, in which a `str` means text and `Path` would collapse a URL's `//`."""

    location: str

    def __fspath__(self) -> str:
        return self.location

    def __repr__(self) -> str:
        return redact_url(self.location)


def is_url(text: str) -> bool:
    """Whether `text` is a URL, which must be opened through fsspec."""
    return _URL_PATTERN.match(text) is not None


def is_http(filesystem: Any) -> bool:
    """Whether `filesystem` is an HTTP server, which has no real directories."""
    return filesystem is not None and "http" in filesystem.protocol


def strip_query(url: str) -> str:
    """Return `url` without its query string, which may contain a signature."""
    return _QUERY_PATTERN.sub(r"\1", url)


def redact_url(location: str) -> str:
    """Return a path or URL without credentials or query string, so that it is safe to print or save."""
    return strip_query(_CREDENTIALS_PATTERN.sub("", location)) if is_url(location) else location


def resolve_url(url: str) -> tuple[Any, str]:
    """Return the fsspec filesystem for `url` and the path within it."""
    try:
        filesystem, path = fsspec.core.url_to_fs(url)
    except ImportError as error:
        raise ImportError(f"{redact_url(url)} requires an fsspec backend that is not installed: {error}") from None
    return filesystem, path


@contextmanager
def wrap_read_errors(name: str) -> Iterator[None]:
    """Re-raise backend errors as a redacted `OSError` for `name`, unchained because they quote the full URL."""
    try:
        yield
    except ImportError:
        raise
    except Exception as error:
        cause = error.__cause__ or error  # over HTTP, status and connection errors are wrapped in FileNotFoundError
        detail = re.sub(r"\?\S+", "", _CREDENTIALS_PATTERN.sub("", str(cause)))
        error_type = FileNotFoundError if isinstance(cause, FileNotFoundError) else OSError
        raise error_type(f"{name}: cannot be read: {type(cause).__name__}: {detail}") from None


@dataclass(frozen=True)
class File:
    """A reference to a local or remote file, which is opened on demand."""

    path: str = field(repr=False)  # a URL may contain secrets
    name: str  # relative to the user's path, because it appears in reports
    filesystem: Any = field(default=None, repr=False)  # an fsspec filesystem, or None for a local file
    columns: tuple[str, ...] | None = None  # the columns that a saved dataset's format selects; None for all

    @property
    def compression(self) -> str | None:
        """The name of the codec's module in the `compression` package, or None if the file is uncompressed."""
        return _COMPRESSION_BY_EXTENSION.get(posixpath.splitext(self.name)[1].lower())

    @property
    def format(self) -> str:
        """The format, from the extension that precedes any compression extension."""
        return _FORMAT_BY_EXTENSION.get(posixpath.splitext(self._uncompressed_name)[1].lower(), "text")

    @property
    def stem(self) -> str:
        """The name without its format and compression extensions."""
        return posixpath.splitext(self._uncompressed_name)[0]

    @property
    def _uncompressed_name(self) -> str:
        return posixpath.splitext(self.name)[0] if self.compression else self.name

    @property
    def size(self) -> int:
        """The stored size in bytes, or 0 if the server does not report it."""
        if self.filesystem is None:
            return os.path.getsize(self.path)
        with wrap_read_errors(self.name):
            return int(self.filesystem.size(self.path) or 0)

    def is_file(self) -> bool:
        """Whether a regular file exists at `path`."""
        if self.filesystem is None:
            return os.path.isfile(self.path)
        with wrap_read_errors(self.name):
            return bool(self.filesystem.isfile(self.path))

    def find_sibling(self, extension: str) -> "File | None":
        """Return the file with the same stem and the given `extension`, or None if it does not exist."""
        path = strip_query(self.path) if is_http(self.filesystem) else self.path
        stem = path.removesuffix(self.name.removeprefix(self.stem))
        sibling = File(stem + extension + self.path.removeprefix(path), self.stem + extension, self.filesystem)
        return sibling if sibling.is_file() else None

    def open_binary(self) -> IO[bytes]:
        """Open the decompressed content as a non-seekable stream."""
        return _open_chunk_stream(self._read_decompressed() if self.compression else self._read_raw())

    def open_text(self) -> IO[str]:
        """Open as UTF-8 text: strip a byte-order mark, translate newlines, and decode invalid bytes as surrogates."""
        return io.TextIOWrapper(self.open_binary(), encoding="utf-8-sig", errors="surrogateescape")

    @contextmanager
    def open_seekable(self) -> Iterator[IO[bytes]]:
        """Open for seeking or memory mapping. A remote or compressed file is first copied to a temporary file."""
        if self.filesystem is None and not self.compression:
            with open(self.path, "rb") as stream:
                yield stream
            return
        with self.open_binary() as stream, tempfile.TemporaryFile() as temporary_file:
            shutil.copyfileobj(stream, temporary_file)
            temporary_file.seek(0)
            yield temporary_file

    def _read_decompressed(self) -> _ByteChunks:
        """Yield decompressed chunks, and raise as soon as their ratio to the bytes read exceeds the limit."""
        from compression.zstd import ZstdError  # missing from the Python version that `make gpu` uses

        decompressed_bytes = 0
        with _open_chunk_stream(self._read_raw()) as raw_stream:
            try:
                for chunk in _iter_chunks(import_module(f"compression.{self.compression}").open(raw_stream)):
                    decompressed_bytes += len(chunk)
                    validate_compression_ratio(self.name, decompressed_bytes, raw_stream.tell())
                    yield chunk
            except (OSError, EOFError, zlib.error, lzma.LZMAError, ZstdError) as error:
                if str(error).startswith(self.name):  # already wrapped by `wrap_read_errors`
                    raise
                raise OSError(f"{self.name}: cannot be read: {error}") from error

    def _read_raw(self) -> _ByteChunks:
        # A single streaming request, because some HTTP servers do not support range requests.
        options = {"block_size": 0} if is_http(self.filesystem) else {}
        open_file: Any = open if self.filesystem is None else self.filesystem.open
        with wrap_read_errors(self.name), open_file(self.path, "rb", **options) as stream:
            yield from _iter_chunks(stream)


class _ChunkReader(io.RawIOBase):
    """A non-seekable raw stream over byte chunks of any size."""

    def __init__(self, chunks: _ByteChunks) -> None:
        self._chunks = chunks
        self._unread = memoryview(b"")
        self._position = 0

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def readinto(self, buffer: Any) -> int:
        self._unread = self._unread or memoryview(next(filter(None, self._chunks), b""))
        size = min(len(buffer), len(self._unread))
        buffer[:size] = self._unread[:size]
        self._unread = self._unread[size:]
        self._position += size
        return size

    def close(self) -> None:
        self._chunks.close()
        super().close()


def _open_chunk_stream(chunks: _ByteChunks) -> IO[bytes]:
    return io.BufferedReader(_ChunkReader(chunks))


def _iter_chunks(stream: IO[bytes]) -> Iterator[bytes]:
    return iter(partial(stream.read, _CHUNK_BYTES), b"")


def validate_compression_ratio(name: str, decompressed_bytes: int, compressed_bytes: int) -> None:
    """Raise if the file `name` has a far higher compression ratio than real data has."""
    if decompressed_bytes > _RATIO_EXEMPT_BYTES + _MAX_COMPRESSION_RATIO * compressed_bytes:
        raise ValueError(
            f"{name} decompresses to more than the limit of {_MAX_COMPRESSION_RATIO} times its size. "
            "If it is valid data, save it without compression."
        )


def validate_row_length(character_count: int, file: File, line_number: int) -> None:
    """Raise if a row is so long that parsing it could use gigabytes of memory."""
    if character_count > MAX_ROW_CHARACTERS:
        raise ValueError(
            f"{file.name}:{line_number}: one row exceeds the limit of {MAX_ROW_CHARACTERS:,} characters. "
            "Write one row per line, an array of rows as .json, or one long text as .txt."
        )


def read_lines(file: File) -> Iterator[str]:
    """Yield each line of `file`, including its line ending."""
    with file.open_text() as stream:
        for line_number, line in enumerate(iter(partial(stream.readline, MAX_ROW_CHARACTERS + 1), ""), 1):
            validate_row_length(len(line), file, line_number)
            _validate_utf8(line, file, line_number)
            yield line


def read_text_chunks(file: File) -> Iterator[str]:
    """Yield the text of `file` in fixed-length chunks, regardless of line boundaries."""
    line_number = 1
    with file.open_text() as stream:
        while text := stream.read(DOCUMENT_CHUNK_CHARACTERS):
            _validate_utf8(text, file, line_number)
            yield text
            line_number += text.count("\n")


def _validate_utf8(text: str, file: File, line_number: int) -> None:
    surrogate = None if text.isascii() else SURROGATE_PATTERN.search(text)
    if surrogate or text.count("\0") * 4 > len(text):  # UTF-16 without a byte-order mark decodes with many NULs
        line_number += text.count("\n", 0, surrogate.start() if surrogate else 0)
        raise ValueError(f"{file.name}:{line_number}: not UTF-8 text. Save the file with the UTF-8 encoding.")
