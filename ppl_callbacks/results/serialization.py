"""Serialize arrays and results as compact strings, since a checkpoint may be JSON or use `weights_only=True`."""

import base64
import json
import zlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from ppl_callbacks.fileio import read_field
from ppl_callbacks.heldout.dataset import DocumentNames
from ppl_callbacks.results.result import Result
from ppl_callbacks.results.statistics import Blocks

# A run saves far more often than it evaluates, so the blocks of each result are packed only once.
_PACKED_BLOCKS_CACHE: WeakKeyDictionary[Blocks, dict[str, Any]] = WeakKeyDictionary()


def _compress_bytes(data: bytes) -> str:
    return base64.b64encode(zlib.compress(data, 1)).decode()


def decompress_text(text: str) -> bytes:
    """Return the bytes that were compressed and encoded as `text`."""
    return zlib.decompress(base64.b64decode(text))


def pack_array(array: NDArray[Any], dtype: str) -> str:
    """Return `array` as a compressed string, flattened and cast to `dtype`."""
    return _compress_bytes(array.astype(dtype).tobytes())


def unpack_array(text: str, dtype: str) -> NDArray[Any]:
    """Invert `pack_array`. The returned array is flat and read-only."""
    return np.frombuffer(decompress_text(text), dtype)


def pack_flags(flags: NDArray[np.bool_]) -> str:
    """Return `flags` as a compressed string, at one bit per flag."""
    return pack_array(np.packbits(flags), "u1")


def unpack_flags(text: str, count: int) -> NDArray[np.bool_]:
    """Invert `pack_flags`. `count` is the number of flags that were packed."""
    packed = unpack_array(text, "u1")
    if len(packed) != -(-count // 8):
        raise ValueError(f"expected {count} flags, got {8 * len(packed)}")
    return np.unpackbits(packed, count=count) > 0


def pack_result(result: Result | None) -> dict[str, Any] | None:
    """Return the sums as compressed JSON and the blocks as compressed columns, which are much smaller than JSON."""
    if result is None:
        return None
    blocks = {name: _pack_blocks(leaf.blocks) for name, leaf in result.leaves.items() if leaf.blocks}
    sums = _replace_blocks(result, dict.fromkeys(result.leaves)).to_dict()
    return {"sums": _compress_bytes(json.dumps(sums).encode()), "blocks": blocks}


def unpack_result(packed: dict[str, Any] | None) -> Result | None:
    """Invert `pack_result`."""
    if packed is None:
        return None
    result = Result.from_dict(json.loads(decompress_text(read_field(packed, "sums", str))))
    return _replace_blocks(result, {name: _unpack_blocks(blocks) for name, blocks in packed["blocks"].items()})


def _replace_blocks(result: Result, blocks: Mapping[str, Blocks | None]) -> Result:
    leaves = {name: replace(leaf, blocks=blocks[name]) for name, leaf in result.leaves.items()}
    return replace(result, domains=leaves) if result.domains else leaves[""]


def _pack_blocks(blocks: Blocks) -> dict[str, Any]:
    if blocks not in _PACKED_BLOCKS_CACHE:
        index_columns = (blocks.names.source_indices, blocks.names.rows, blocks.documents, blocks.ordinals)
        _PACKED_BLOCKS_CACHE[blocks] = {
            "sources": _compress_bytes(json.dumps(blocks.names.sources).encode()),
            "increments": [_pack_column(np.diff(column, prepend=0), "<i4") for column in index_columns],
            "bytes": _pack_column(blocks.num_bytes, "<i4"),
            "text_nats": _pack_column(blocks.text_nats, "<f4"),  # float32 suffices: used only for standard errors
        }
    return dict(_PACKED_BLOCKS_CACHE[blocks])


def _unpack_blocks(packed: dict[str, Any]) -> Blocks:
    source_indices, rows, documents, ordinals = (
        np.cumsum(_unpack_column(text, "<i4"), dtype=np.int32) for text in packed["increments"]
    )
    names = DocumentNames(json.loads(decompress_text(packed["sources"])), source_indices, rows)
    text_nats = _unpack_column(packed["text_nats"], "<f4").astype(np.float64)
    return Blocks(names, documents, ordinals, _unpack_column(packed["bytes"], "<i4"), text_nats)


def _pack_column(column: NDArray[Any], dtype: str) -> str:
    """Pack a four-byte `dtype` one byte plane at a time, since the high bytes repeat and compress well."""
    return _compress_bytes(column.astype(dtype).view(np.uint8).reshape(-1, 4).T.tobytes())


def _unpack_column(text: str, dtype: str) -> NDArray[Any]:
    return unpack_array(text, "u1").reshape(4, -1).T.copy().view(dtype).ravel()
