"""Which steps are evaluated, and what the run has spent: wall time and training tokens."""

import math
import time
from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Self

from torch import Tensor

from ppl_callbacks.config import CallbackConfig, MonitorConfig
from ppl_callbacks.contamination.ngram_index import extract_batch_ids
from ppl_callbacks.distributed import DistributedContext

_DEFAULT_EVALUATION_COUNT = 20


@dataclass(frozen=True)
class EvalInterval:
    """Every `step_count` steps, every `epoch_count` epochs, or at `listed_steps`. With none of them, never."""

    step_count: int | None = None
    epoch_count: int | None = None
    listed_steps: tuple[int, ...] = ()

    @classmethod
    def from_config(cls, config: MonitorConfig, total_steps: int | None = None, inherited: Self | None = None) -> Self:
        """Return the interval that `config` sets, or else `inherited`, or else 20 evaluations a run."""
        requested = config.every_n_steps
        if isinstance(config, CallbackConfig) and config.every_n_epochs is not None:
            return cls(epoch_count=config.every_n_epochs)
        if requested is None and inherited is not None:
            return inherited
        if isinstance(requested, Integral):
            return cls(step_count=int(requested))
        if requested is not None and not isinstance(requested, float | int):
            return cls(listed_steps=tuple(sorted(map(int, requested))))
        if total_steps is None:
            raise ValueError(
                f"every_n_steps must be a number of steps when the length of the run is unknown, got {requested!r}."
            )
        return cls(step_count=max(1, math.ceil(total_steps * (requested or 1 / _DEFAULT_EVALUATION_COUNT))))

    def count_evaluations(self, total_steps: int | None = None, total_epochs: int | None = None) -> int:
        """Return the number of evaluations in a run of this length, or 20 if the length does not settle it."""
        if self.listed_steps:
            return len(self.listed_steps) + 1
        total, period = (total_epochs, self.epoch_count) if self.epoch_count else (total_steps, self.step_count)
        return total // period + 1 if total and total > 0 and period else _DEFAULT_EVALUATION_COUNT

    def is_crossed(self, previous_step: int, step: int, ended_epoch: int | None) -> bool:
        """Test for a crossing, since gradient accumulation repeats a step and several optimizers skip some."""
        if self.epoch_count is not None:
            return ended_epoch is not None and ended_epoch % self.epoch_count == 0
        if self.step_count is not None:
            return step // self.step_count > previous_step // self.step_count
        return bisect_right(self.listed_steps, step) > bisect_right(self.listed_steps, previous_step)


@dataclass(frozen=True, slots=True)
class StepInfo:
    """The position of training."""

    step: int  # optimizer steps taken
    is_last: bool = False
    ended_epoch: int | None = None  # the number of the epoch that this step ended, from 1


@dataclass
class EvalSchedule:
    """Decides from step numbers alone, so ranks agree without a collective."""

    on_start: bool
    interval: EvalInterval = EvalInterval()
    evaluation_count: int = _DEFAULT_EVALUATION_COUNT  # planned, or else assumed
    latest_step: int | None = None
    attempted_step: int | None = None  # the latest step that was due, whether or not its evaluation succeeded

    def set_interval(
        self, interval: EvalInterval, total_steps: int | None = None, total_epochs: int | None = None
    ) -> None:
        """Evaluate at `interval`, in a run of the given length."""
        self.interval, self.evaluation_count = interval, interval.count_evaluations(total_steps, total_epochs)

    def is_due(self, info: StepInfo) -> bool:
        """Whether to evaluate at `info`."""
        if info.step == self.attempted_step:
            return False
        is_start = self.attempted_step is None and self.latest_step in (None, info.step)
        return self.is_regular(info) or (is_start and self.on_start)

    def is_regular(self, info: StepInfo) -> bool:
        """Whether `info` is on the interval or is the last step. An evaluation that is neither is the baseline."""
        previous_step = max(0, info.step - 1) if self.latest_step is None else self.latest_step
        return info.step > 0 and (info.is_last or self.interval.is_crossed(previous_step, info.step, info.ended_epoch))


class EvalTimer:
    """Measures the evaluations' fraction of the wall time, across resumes and without the time between them."""

    def __init__(self, state_dict: dict[str, Any] | None = None) -> None:
        elapsed_seconds, self._total_seconds, self.latest_seconds = (
            float(state_dict[name]) if state_dict else 0.0 for name in ("run", "busy", "latest")
        )
        self._start_time = time.perf_counter() - elapsed_seconds

    def record_evaluation(self, seconds: float) -> None:
        """Count an evaluation that took `seconds`."""
        self._total_seconds, self.latest_seconds = self._total_seconds + seconds, seconds

    def compute_time_share(self, extra_seconds: float = 0.0) -> float:
        """Return the evaluations' fraction of the wall time, after `extra_seconds` more of them."""
        return (self._total_seconds + extra_seconds) / (time.perf_counter() - self._start_time + extra_seconds)

    def state_dict(self) -> dict[str, float]:
        """Return the seconds of the run so far, of all its evaluations, and of the latest one."""
        return {
            "run": time.perf_counter() - self._start_time,
            "busy": self._total_seconds,
            "latest": self.latest_seconds,
        }


class TokenCounter:
    """Counts the tokens in the training batches of all ranks, without padding and without a device sync."""

    def __init__(self, total: int | None = 0) -> None:
        self.total = total  # None once a batch or a part of the run has gone uncounted
        self.has_observed = False
        self._local_count: Tensor | int = 0

    def observe(self, batch: Any) -> None:
        """Count `batch`, if its ids can be found."""
        self.has_observed = True
        try:
            ids, _ = extract_batch_ids(batch)
        except ValueError:
            self.total = None
            return
        mask = batch.get("attention_mask") if isinstance(batch, Mapping) else None
        count = mask.count_nonzero() if isinstance(mask, Tensor) and mask.shape == ids.shape else ids.numel()
        self._local_count = self._local_count + count

    def sync(self, ranks: DistributedContext, has_own_batches: bool) -> None:
        """Add the ranks' counts to `total`. Of ranks that load the same batches, only one `has_own_batches`."""
        counts = ranks.all_gather(None if self.total is None else int(self._local_count) * has_own_batches)
        self.total = None if self.total is None or None in counts else self.total + sum(filter(None, counts))
        self._local_count = 0

    def estimate_total(self, dp_world_size: int) -> int | None:
        """Return `total` without a collective: exact after `sync`, and otherwise as if all ranks matched this one."""
        return None if self.total is None else self.total + int(self._local_count) * dp_world_size
