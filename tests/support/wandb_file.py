"""A reader for the file that the real W&B client writes for an offline run."""

import json
import struct
from pathlib import Path

from wandb.proto.wandb_internal_pb2 import Record

_FILE_HEADER_BYTES, _RECORD_HEADER_BYTES, _BLOCK_BYTES = 7, 7, 32768
_FULL_CHUNK, _LAST_CHUNK = 1, 4


class OfflineRun:
    def __init__(self, directory="."):
        (self.path,) = {path.resolve() for path in Path(directory).glob("**/run-*.wandb")}
        data, offset, pending, self.records = self.path.read_bytes(), _FILE_HEADER_BYTES, b"", []
        while offset + _RECORD_HEADER_BYTES <= len(data):
            if (remaining_bytes := -offset % _BLOCK_BYTES) and remaining_bytes < _RECORD_HEADER_BYTES:
                offset += remaining_bytes
                continue
            _, length, chunk_type = struct.unpack_from("<IHB", data, offset)
            offset += _RECORD_HEADER_BYTES + length
            pending += data[offset - length : offset]
            if chunk_type in (_FULL_CHUNK, _LAST_CHUNK):
                self.records.append(Record.FromString(pending))
                pending = b""

    def get_records(self, record_type):
        return [
            getattr(record, record_type) for record in self.records if record.WhichOneof("record_type") == record_type
        ]

    @staticmethod
    def _parse_items(items):
        return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}

    @property
    def rows(self):
        return [self._parse_items(history.item) for history in self.get_records("history")]

    @property
    def config(self):
        return {
            key: value
            for config in self.get_records("config")
            for key, value in self._parse_items(config.update).items()
        }

    def get_series(self, key, axis):
        return [(row[axis], row[key]) for row in self.rows if key in row]
