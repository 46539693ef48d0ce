"""Collective operations that also propagate a failure on any rank to all ranks."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from numpy.typing import NDArray

_REDUCE_CHUNK_SIZE = 1 << 24
_PROPAGATED_NOTE = "This error was propagated to every rank."
_COLLECTIVE_ERROR_NOTE = "This error occurred in a sharded model's forward pass, so the ranks cannot resynchronize."


class PeerRankError(RuntimeError):
    """Another rank failed."""


@dataclass(frozen=True)
class _RankFailure:
    message: str


@dataclass(frozen=True)
class DistributedContext:
    """The processes that evaluate together. A group of `None` means this process alone."""

    group: "dist.ProcessGroup | None" = None

    @classmethod
    def from_default_group(cls) -> "DistributedContext":
        """Return the context of all processes in the job."""
        is_distributed = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
        return cls(dist.group.WORLD if is_distributed else None)

    @property
    def rank(self) -> int:
        """This process's index in the group."""
        return 0 if self.group is None else dist.get_rank(self.group)

    @property
    def size(self) -> int:
        """The number of processes in the group."""
        return 1 if self.group is None else dist.get_world_size(self.group)

    def _all_gather_unchecked(self, value: object) -> list[Any]:
        values = [value] * self.size
        if self.size > 1:
            device_index = self._get_nccl_device_index()
            # NCCL sends objects through the current device.
            with nullcontext() if device_index is None else torch.cuda.device(device_index):
                dist.all_gather_object(values, value, group=self.group)
        return values

    def _get_nccl_device_index(self) -> int | None:
        """Return the index of this rank's GPU if NCCL is the group's only backend, or else None."""
        if self.group is None or dist.get_backend_config(self.group) != "cuda:nccl":
            return None
        bound_device = self.group.bound_device_id
        return _infer_local_device_index() if bound_device is None else bound_device.index

    def all_gather[T](self, value: T) -> list[T]:
        """Return every rank's `value`. Raise if another rank has failed inside `propagate_rank_errors`."""
        values = self._all_gather_unchecked(value)
        for rank, entry in enumerate(values):
            if isinstance(entry, _RankFailure):
                peer_error = PeerRankError(f"On rank {rank}: {entry.message}")
                peer_error.add_note(_PROPAGATED_NOTE)
                raise peer_error
        return values

    def check_peer_errors(self) -> None:
        """Raise if another rank has failed. Call it before a collective that cannot propagate errors."""
        self.all_gather(None)

    def reduce_any(self, flag: bool) -> bool:
        """Whether `flag` is true on any rank."""
        return any(self.all_gather(flag))

    def reduce_sum(self, values: NDArray[Any], device: torch.device) -> None:
        """Sum the flat array `values` across ranks in place, staged through `device` unless the backend is gloo."""
        if self.size == 1:
            return
        for chunk in torch.from_numpy(values).split(_REDUCE_CHUNK_SIZE):
            buffer = chunk if "gloo" in dist.get_backend(self.group) else chunk.to(device)
            self.check_peer_errors()
            dist.all_reduce(buffer, group=self.group)
            chunk.copy_(buffer)

    @contextmanager
    def propagate_rank_errors(self) -> Iterator[None]:
        """Raise on every rank if the block raises on any, so that no rank waits for a failed peer.

        A rank that fails sends its error in place of its next `all_gather` value, whichever call that would have been.
        """
        try:
            yield
        except Exception as error:
            if self.size > 1 and not (_has_note(error, _PROPAGATED_NOTE) or is_collective_error(error)):
                self._all_gather_unchecked(_RankFailure(f"{type(error).__name__}: {error}"))
                error.add_note(_PROPAGATED_NOTE)
            raise
        self.check_peer_errors()

    @contextmanager
    def guard_collectives(self) -> Iterator[None]:
        """Mark errors in a sharded model's forward pass as fatal: peers block in its collectives and get no error."""
        self.check_peer_errors()
        try:
            yield
        except Exception as error:
            error.add_note(_COLLECTIVE_ERROR_NOTE)
            raise


def _infer_local_device_index() -> int:
    """Return the index of this rank's GPU. Without a call to `set_device`, the current device is 0 on every rank."""
    if current_index := torch.cuda.current_device():
        return current_index
    allocated_bytes = [torch.cuda.memory_allocated(index) for index in range(torch.cuda.device_count())]
    if any(allocated_bytes):  # the first device with a shard of the model, rather than one small tensor
        return next(index for index, size in enumerate(allocated_bytes) if size >= max(allocated_bytes) / 10)
    return int(os.environ.get("LOCAL_RANK", dist.get_rank())) % len(allocated_bytes)


def _has_note(error: BaseException | None, note: str) -> bool:
    return error is not None and (note in getattr(error, "__notes__", ()) or _has_note(error.__context__, note))


def is_collective_error(error: BaseException) -> bool:
    """Whether `error` was raised inside `guard_collectives`, so that the job cannot continue."""
    return _has_note(error, _COLLECTIVE_ERROR_NOTE)
