"""The one best checkpoint of a run: atomic save, recovery after a kill or a resume, and cleanup.

New weights are written under a temporary name and then renamed, and they count only once they have a record. So after
a kill at any time, every checkpoint that has a record is complete, and the best of them is the one to keep.
"""

import json
import os
import secrets
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from itertools import count
from typing import Any

from ppl_callbacks.distributed import DistributedContext
from ppl_callbacks.logging import log_and_suppress_errors, warn_rank_zero
from ppl_callbacks.monitoring.adapter import CheckpointIO
from ppl_callbacks.monitoring.manifest import (
    Manifest,
    create_manifest,
    find_unchanged_files,
    get_filesystem,
    is_intact,
    join_path,
    list_entries,
    list_files,
    path_exists,
    remove_empty_directory,
    remove_path,
)
from ppl_callbacks.monitoring.migrations import migrate_record
from ppl_callbacks.reporting.records import BestScore


@dataclass(frozen=True)
class CheckpointRecord:
    """Weights on disk, and their score."""

    path: str
    best: BestScore
    owned: bool  # we wrote it at this path, and may remove it; otherwise it is the user's checkpoint, copy or rename
    manifest: Manifest | None = field(default=None, compare=False)  # None for a release that listed no files


class BestCheckpointManager:
    """Call it on every rank. Rank 0 handles the files and broadcasts what it found.

    It changes no state of the monitor's: its methods return the best score that is on disk.
    """

    def __init__(
        self, io: CheckpointIO, ranks: DistributedContext, name: str, fingerprint: str, watch: str, run_id: str | None
    ) -> None:
        self._io, self._ranks, self._name = io, ranks, name
        self.run_id = ranks.all_gather(run_id or secrets.token_hex(8))[0]
        # Scores compare, and one checkpoint may replace another, only where all of this is equal.
        self._identity = {"run": self.run_id, "fingerprint": fingerprint, "watch": watch}
        self.record: CheckpointRecord | None = None

    def resume_run(self, best: BestScore | None, state_dict: dict[str, Any]) -> BestScore | None:
        """Find the checkpoint of a run that resumes from `state_dict`, whose best score is `best`."""
        stored_path, record = state_dict.get("best_path"), None
        with self._ranks.propagate_rank_errors():
            if self._ranks.rank == 0:
                record = self._find_best(stored_path, best)
                if record is None and best is not None and state_dict.get("is_best_unrecorded"):
                    candidates = self._io.find_version_1_best(
                        best.step, self._list_directories(stored_path), stored_path
                    )
                    existing = (CheckpointRecord(path, best, owned) for path, owned in candidates if path_exists(path))
                    record = next(existing, None)
                if record is not None:
                    with log_and_suppress_errors("Removing stale best checkpoints"):
                        record = self._adopt_checkpoint(record)
            self.record = self._ranks.all_gather(record)[0]
        if self.record is not None:
            return self.record.best  # possibly from after the checkpoint, in the part of the run that was cut short
        if best is not None and stored_path:
            warn_rank_zero(
                f"The best weights, of step {best.step}, are gone. The next evaluation replaces them.", self._ranks
            )
            return None
        return best

    def save(self, best: BestScore, previous_best: BestScore | None) -> BestScore | None:
        """Write the model's weights, which scored `best`. If that fails, the best stays what is on disk."""
        ranks, path, record = self._ranks, self._get_temporary_path("new"), None
        with log_and_suppress_errors("Saving the best weights", ranks) as status:
            self._io.write_weights(path)
            ranks.check_peer_errors()
            if ranks.rank == 0:
                if not path_exists(path):
                    raise FileNotFoundError(f"The trainer wrote nothing at {path}.")
                record = self._commit_checkpoint(path, best)
        if ranks.rank == 0:
            with log_and_suppress_errors("Removing stale best checkpoints"):
                if status.succeeded:
                    self._remove_stale_checkpoints(record)
                else:
                    record = self._recover_checkpoint(previous_best)
        self.record = ranks.all_gather(record)[0]
        return previous_best if self.record is None else self.record.best

    def register_user_checkpoint(self, path: str, best: BestScore | None) -> None:
        """Note that the user's trainer saves at `path`. With `best`, that checkpoint takes the place of our own."""
        record = None if best is None else CheckpointRecord(path, best, owned=False)
        self.record = record or self.record
        if self._ranks.rank == 0:
            with log_and_suppress_errors("Recording the best checkpoint"):
                if record is None:
                    remove_path(self._get_record_path(path))  # of whatever had that name before
                else:
                    self._write_record(record)
                self._remove_stale_checkpoints(self.record)

    def _recover_checkpoint(self, previous_best: BestScore | None) -> CheckpointRecord | None:
        if (record := self._find_best(self.record.path if self.record else None, previous_best)) is not None:
            return self._adopt_checkpoint(record)
        self._remove_stale_checkpoints(None)
        return self.record if self.record and path_exists(self.record.path) else None

    def _list_directories(self, known_path: str | None) -> list[str]:
        """Return everywhere that an earlier part of the run may have left its best, this part's directory first."""
        known_directories = [os.path.dirname(known_path) or "."] if known_path else []
        return list(dict.fromkeys([self._io.directory, *self._io.other_directories, *known_directories]))

    def _find_best(self, known_path: str | None, known_best: BestScore | None) -> CheckpointRecord | None:
        records = self._find_records(self._list_directories(known_path))
        # A checkpoint of the user's from later in the run is unknown to their resumed callback, which may delete it.
        records = [record for record in records if record.best == known_best or record.owned]
        records = [record for record in records if known_best is None or record.best.value <= known_best.value]
        return min(records, key=lambda record: (record.best.value, not record.owned), default=None)

    def _adopt_checkpoint(self, record: CheckpointRecord) -> CheckpointRecord:
        """Move `record` to its final path, exclude it from the trainer's rotation, and delete stale checkpoints."""
        new_path = self._get_temporary_path("new")
        if self._is_temporary(record.path):
            record = self._commit_checkpoint(record.path, record.best)
        self._remove_stale_checkpoints(record)
        if not record.owned and self._io.copy_if_rotated(record.path, new_path):
            return self._commit_checkpoint(new_path, record.best)
        if record not in self._find_records([self._io.directory]) and record.path.startswith(self._io.directory):
            self._write_record(record)
        return record

    def _commit_checkpoint(self, path: str, best: BestScore) -> CheckpointRecord:
        """Give the complete weights at the temporary `path` their record and their final name."""
        io, existing = self._io, self._read_record(path)
        # Only a directory that holds its record can be swapped together with it.
        replaceable = [record.path for record in self._find_records([io.directory]) if record.owned and io.holds_record]
        names = (io.format_name(best.step, f"-v{version}" if version else "") for version in count())
        paths = (os.path.join(io.directory, name) for name in names)
        target = next(path for path in paths if path in replaceable or not path_exists(path))
        record = CheckpointRecord(target, best, True, existing.manifest if existing else create_manifest(path))
        self._write_record(record, path if io.holds_record else target)
        filesystem = get_filesystem(target)
        if path_exists(target):
            self._remove_replaced_checkpoint(self._read_record(target))
            filesystem.mv(target, self._get_temporary_path("old"), recursive=True)
        filesystem.mv(path, target, recursive=True)
        return record

    def _remove_stale_checkpoints(self, kept: CheckpointRecord | None) -> None:
        """Remove the run's other checkpoints from its own directory, and whatever a kill left incomplete."""
        for role in ("new", "record"):
            remove_path(self._get_temporary_path(role))
        self._remove_replaced_checkpoint(kept)
        for record in self._find_records([self._io.directory]):
            if record.owned and not _is_same_path(record.path, kept.path if kept else None):
                if _is_same_path(record.path, self._io.resumed_from):  # which the user may resume from again
                    remove_path(self._get_record_path(record.path))
                else:
                    self._remove_own_files(record, None)
        for entry in [] if self._io.holds_record else list_entries(self._io.directory):
            path = entry.removesuffix(".json")
            if not path_exists(path) and self._load_record(path).get("path") == os.path.basename(path):
                remove_path(entry)

    def _remove_replaced_checkpoint(self, successor: CheckpointRecord | None) -> None:
        """Delete the directory that a swap moved aside, and return the user's files in it to the path that they had."""
        path = self._get_temporary_path("old")
        if replaced := self._read_record(path):
            self._remove_own_files(replaced, successor if successor and successor.owned else None)
        remove_empty_directory(path)

    def _remove_own_files(self, record: CheckpointRecord, successor: CheckpointRecord | None) -> None:
        """Delete the files of `record` that are as we wrote them. Any others stay, or move to `successor`."""
        filesystem, record_path = get_filesystem(record.path), self._get_record_path(record.path)
        if record.manifest is not None:
            names = find_unchanged_files(record.path, record.manifest)
        else:  # the same save wrote the same names
            names = [
                name for name in list_files(record.path) if name in (".", *((successor and successor.manifest) or ()))
            ]
        for name in names:
            filesystem.rm(join_path(record.path, name))
            if "/" in name:
                remove_empty_directory(os.path.dirname(join_path(record.path, name)))
        for entry in list_entries(record.path):
            if successor is not None and entry != record_path:
                filesystem.mv(entry, os.path.join(successor.path, os.path.basename(entry)), recursive=True)
        remove_path(record_path)
        remove_empty_directory(record.path)

    def _get_temporary_path(self, role: str) -> str:
        """Return a path that no trainer takes for a checkpoint, and that the HF Trainer does not push to the Hub."""
        return os.path.join(self._io.directory, f"_best-{self._name}-{self.run_id}.{role}")

    def _is_temporary(self, path: str) -> bool:
        return path in map(self._get_temporary_path, ("new", "old"))

    def _get_record_path(self, path: str) -> str:
        return os.path.join(path, f"best-{self._name}.json") if self._io.holds_record else f"{path}.json"

    def _find_records(self, directories: list[str]) -> list[CheckpointRecord]:
        """Return the run's checkpoints in `directories` whose files are still as they were written."""
        paths = (path for directory in directories for path in list_entries(directory))
        records = filter(None, map(self._read_record, paths))
        return [record for record in records if is_intact(record.path, record.manifest or {})]

    def _load_record(self, path: str) -> dict[str, Any]:
        """Return the stored record of the checkpoint at `path`, or an empty dict if this run has none there."""
        with suppress(OSError, ValueError, TypeError, KeyError):  # no record, or somebody else's file
            fields = dict(json.loads(get_filesystem(path).cat_file(self._get_record_path(path))))
            if self._identity.items() <= fields.items():
                return migrate_record(fields, path, self._io.format_name)
        return {}

    def _read_record(self, path: str) -> CheckpointRecord | None:
        fields = self._load_record(path)
        with suppress(ValueError, KeyError, TypeError):
            is_at_own_path = fields["path"] == os.path.basename(path) or self._is_temporary(path)
            best = BestScore(int(fields["step"]), float(fields["value"]))
            return CheckpointRecord(path, best, bool(fields["owned"]) and is_at_own_path, fields["files"])
        return None

    def _write_record(self, record: CheckpointRecord, current_path: str | None = None) -> None:
        """`current_path` is where the checkpoint is, if it has yet to be moved to `record.path`."""
        fields = asdict(record.best) | self._identity | {"owned": record.owned, "recipe": self._io.metadata}
        fields |= {"path": os.path.basename(record.path), "files": record.manifest}
        temporary_path, path = self._get_temporary_path("record"), self._get_record_path(current_path or record.path)
        filesystem = get_filesystem(path)
        for directory in (self._io.directory, os.path.dirname(path)):
            filesystem.makedirs(directory, exist_ok=True)
        with filesystem.open(temporary_path, "w") as file:
            json.dump(fields, file, indent=2)
        filesystem.mv(temporary_path, path)


def _is_same_path(path: str, other_path: str | None) -> bool:
    return other_path is not None and os.path.realpath(path) == os.path.realpath(other_path)
