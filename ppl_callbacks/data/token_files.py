"""Memory-mapped token files (NumPy, llm.c, Megatron, Dolma, raw), with their dtypes and document boundaries."""

import csv
import os
import struct
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ppl_callbacks.data.filesystem import File, read_lines

_NUMPY_MAGIC = b"\x93NUMPY"
_LLMC_HEADER_BYTES = 1024  # 256 int32 values: magic, version, token count, then zeros
_LLMC_FORMATS = {20240520: (1, "<u2"), 20240801: (7, "<u4")}  # magic -> (version, dtype), for GPT-2 and Llama 3
_MEGATRON_MAGIC = b"MMIDIDX\0\0"
_MEGATRON_HEADER = struct.Struct("<9sQBQQ")  # magic, version, dtype code, sequence count, document boundary count
_MEGATRON_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_DOLMA_INDEX_EXTENSION = ".csv.gz"


@dataclass(frozen=True)
class TokenShard:
    """Memory-mapped token ids, `[N]` or `[N, T]`, and each document's end offset if an index file provides it."""

    tokens: NDArray[Any]
    document_ends: NDArray[np.int64] | None = None


@dataclass(frozen=True)
class _ArrayLayout:
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    source: str  # the header, index file or argument that specifies the layout, for error messages
    offset: int = 0
    fortran_order: bool = False
    document_ends: NDArray[np.int64] | None = None


def exclude_index_files(files: list[File]) -> list[File]:
    """Return `files` without the index files of the shards among them, which are read together with their shard."""
    index_names = {f"{file.stem}.idx" for file in files if file.format == "bin"}
    names = {file.name for file in files}
    for file in files:
        if file.format == "npy" and file.stem + _DOLMA_INDEX_EXTENSION in names:
            with file.open_binary() as stream:
                if stream.read(len(_NUMPY_MAGIC)) != _NUMPY_MAGIC:
                    index_names.add(file.stem + _DOLMA_INDEX_EXTENSION)
    return [file for file in files if file.name not in index_names]


def read_shard(file: File, dtype: DTypeLike | None) -> TokenShard:
    """Memory-map a token file. `dtype` is required if there is no header or index, and must match one that exists."""
    with file.open_seekable() as stream:
        file_size = os.fstat(stream.fileno()).st_size
        layout = (
            _read_header(stream, file)
            or _read_index(file, file_size)
            or _infer_raw_layout(stream, file, file_size, dtype)
        )
        _validate_layout(layout, file, file_size, dtype)
        if file_size == layout.offset:  # an empty array cannot be mapped
            return TokenShard(np.zeros(0, layout.dtype))
        tokens = np.memmap(stream, layout.dtype, "r", layout.offset, layout.shape, "F" if layout.fortran_order else "C")
    return TokenShard(np.asarray(tokens), layout.document_ends)


def _validate_layout(layout: _ArrayLayout, file: File, file_size: int, dtype: DTypeLike | None) -> None:
    if layout.dtype.kind not in "iu" or len(layout.shape) not in (1, 2):
        raise ValueError(f"{file.name}: expected integers of shape [N] or [N, T], got {layout.dtype} {layout.shape}.")
    if dtype is not None and np.dtype(dtype) != layout.dtype:
        raise ValueError(
            f"{file.name}: {layout.source} specifies {layout.dtype}, but dtype= is {np.dtype(dtype)}. Omit dtype=."
        )
    token_count = int(np.prod(layout.shape, dtype=object))
    if file_size - layout.offset != token_count * layout.dtype.itemsize:
        raise ValueError(
            f"{file.name}: {layout.source} specifies {token_count:,} ids of type {layout.dtype}, but the data has "
            f"{file_size - layout.offset:,} bytes. The file is truncated or has a different format."
        )


def _read_header(stream: IO[bytes], file: File) -> _ArrayLayout | None:
    """Return the layout from a NumPy or llm.c header, or None if the file has neither."""
    prefix = stream.read(12)
    stream.seek(0)
    if prefix.startswith(_NUMPY_MAGIC):
        return _read_numpy_header(stream, file)
    if len(prefix) < 12:
        return None
    magic, version, token_count = struct.unpack("<3i", prefix)
    if magic not in _LLMC_FORMATS:
        return None
    expected_version, dtype = _LLMC_FORMATS[magic]
    if version != expected_version:
        raise ValueError(f"{file.name}: unsupported llm.c shard version {version}, expected {expected_version}.")
    return _ArrayLayout(np.dtype(dtype), (token_count,), "its llm.c header", _LLMC_HEADER_BYTES)


def _read_numpy_header(stream: IO[bytes], file: File) -> _ArrayLayout:
    npy: Any = np.lib.format
    try:
        read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
        shape, fortran_order, dtype = read_header(stream)
    except ValueError as error:
        raise ValueError(f"{file.name}: not an array of token ids: {error}") from error
    return _ArrayLayout(dtype, shape, "its NumPy header", stream.tell(), fortran_order)


def _read_index(file: File, file_size: int) -> _ArrayLayout | None:
    """Return the layout from a sibling Megatron or Dolma index file, or None if there is none."""
    if file.format == "bin" and (index_file := file.find_sibling(".idx")):
        return _read_megatron_index(index_file)
    if file.format == "npy" and (index_file := file.find_sibling(_DOLMA_INDEX_EXTENSION)):
        return _read_dolma_index(index_file, file_size)
    return None


def _read_megatron_index(index_file: File) -> _ArrayLayout:
    """Parse the header, the sequence lengths, their byte offsets, and the index of each document's first sequence."""
    with index_file.open_binary() as stream:
        content = stream.read()
    try:
        magic, version, dtype_code, sequence_count, boundary_count = _MEGATRON_HEADER.unpack_from(content)
        if (magic, version) != (_MEGATRON_MAGIC, 1) or dtype_code not in _MEGATRON_DTYPES:
            raise ValueError("its header has an unsupported magic number, version or dtype code")
        dtype = np.dtype(_MEGATRON_DTYPES[dtype_code])
        lengths = np.frombuffer(content, "<i4", sequence_count, _MEGATRON_HEADER.size)
        pointers_offset = _MEGATRON_HEADER.size + lengths.nbytes
        pointers = np.frombuffer(content, "<i8", sequence_count, pointers_offset)
        boundaries = np.frombuffer(content, "<i8", boundary_count, pointers_offset + pointers.nbytes)
        starts = np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])
        if (lengths < 0).any() or (pointers != starts[:-1] * dtype.itemsize).any():
            raise ValueError("its sequences are not contiguous")
        if boundaries[:1].tolist() != [0] or boundaries[-1] != sequence_count or (np.diff(boundaries) < 0).any():
            raise ValueError("its document boundaries do not partition its sequences")
    except (ValueError, OverflowError, struct.error) as error:
        raise ValueError(
            f"{index_file.name}: not a Megatron index of token ids: {error}. "
            "To read the .bin without this index, move the index to another directory."
        ) from None
    return _ArrayLayout(dtype, (int(starts[-1]),), index_file.name, document_ends=starts[boundaries[1:]])


def _read_dolma_index(index_file: File, shard_size: int) -> _ArrayLayout:
    """Parse each document's start and end token offsets, and infer the dtype from `shard_size` in bytes."""
    ends = [0]
    for line_number, cells in enumerate(csv.reader(read_lines(index_file)), 1):
        if len(cells) < 2 or cells[0] != str(ends[-1]) or not cells[1].isdecimal() or int(cells[1]) < ends[-1]:
            raise ValueError(
                f"{index_file.name}:{line_number}: expected a document's start and end offsets, starting at token "
                f"{ends[-1]}. To read the .npy without this index, move the index to another directory."
            )
        ends.append(int(cells[1]))
    token_count = ends[-1]
    itemsizes = [itemsize for itemsize in (1, 2, 4, 8) if itemsize * token_count == shard_size]
    if not itemsizes:
        raise ValueError(
            f"{index_file.name} lists {token_count:,} tokens, which does not match the shard size of "
            f"{shard_size:,} bytes for any integer dtype."
        )
    dtype = np.dtype(f"<u{itemsizes[0]}")
    return _ArrayLayout(dtype, (token_count,), index_file.name, document_ends=np.array(ends[1:], np.int64))


def _infer_raw_layout(stream: IO[bytes], file: File, file_size: int, dtype: DTypeLike | None) -> _ArrayLayout:
    if dtype is None:
        raise ValueError(
            f"{file.name} has no header or index that specifies its dtype. Use Corpus(path, dtype='uint16'), "
            "or dtype='uint32' for a vocabulary of more than 65,536 tokens."
        )
    dtype = np.dtype(dtype)
    if dtype.kind in "iu" and _has_wider_dtype(stream, dtype):
        raise ValueError(f"{file.name}: every second id is 0 or close to 0, so its dtype is wider than {dtype}.")
    return _ArrayLayout(dtype, (file_size // dtype.itemsize,), "dtype=")


def _has_wider_dtype(stream: IO[bytes], dtype: np.dtype[Any]) -> bool:
    """Whether the ids appear wider than `dtype`. 32-bit ids read as 16-bit are in range, so nothing else would fail."""
    content = stream.read(4096 * dtype.itemsize)
    sample = np.frombuffer(content, dtype, len(content) // dtype.itemsize)
    if len(sample) < 16:
        return False
    # The upper 16 bits of an id are at most 3 in a vocabulary of up to 262,144 tokens.
    max_high_word = 3 if dtype.itemsize == 2 else 0
    low_words, high_words = sample[::2], sample[1::2]
    if not high_words.any():
        return bool(low_words.any())
    return bool(high_words.max() <= max_high_word and low_words.max() > 255)
