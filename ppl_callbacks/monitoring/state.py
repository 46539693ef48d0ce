"""The history of a run: how an evaluation changes it, its stored form, and its read-only view."""

import math
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

from ppl_callbacks.config import MonitorConfig
from ppl_callbacks.contamination.overlap import Overlap
from ppl_callbacks.fileio import read_field
from ppl_callbacks.monitoring.early_stopping import (
    EarlyStoppingState,
    ReferenceScore,
    StopperState,
    get_regression_reason,
    may_have_regressed,
)
from ppl_callbacks.monitoring.migrations import STATE_VERSION
from ppl_callbacks.monitoring.schedule import EvalSchedule
from ppl_callbacks.monitoring.subsampling import FullPassReference, Measurement
from ppl_callbacks.reporting.html import write_report
from ppl_callbacks.reporting.records import (
    Alert,
    BestScore,
    CurvePoint,
    Evaluation,
    Logs,
    build_result_logs,
    create_curve_point,
    format_key,
    get_watched_value,
)
from ppl_callbacks.reporting.reporter import build_run_report
from ppl_callbacks.results.result import Result
from ppl_callbacks.results.serialization import pack_result, unpack_result
from ppl_callbacks.scoring.scores import Scores


@dataclass(frozen=True)
class MonitorState:
    """Replaced as a whole after each evaluation, so one that fails changes nothing."""

    curve: tuple[CurvePoint, ...] = ()
    baseline_step: int | None = None
    best: BestScore | None = None
    early_stopping: EarlyStoppingState = field(default_factory=EarlyStoppingState)
    first_result: Result | None = None
    latest_result: Result | None = None  # of the last full pass
    full_pass: FullPassReference = field(default_factory=FullPassReference)
    exact_bests: Logs = field(default_factory=dict)  # with `tolerance`: each score's best in any full pass
    logs: Logs = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    # The rest describes the latest evaluation, as in `Evaluation`, and is not stored.
    alerts: tuple[Alert, ...] = ()
    overlap: Overlap | None = None
    token_scores: Scores | None = None
    previous_exact_bests: Logs | None = None

    def add_measurement(self, config: MonitorConfig, step: int, measurement: Measurement, is_baseline: bool) -> Self:
        """Return the state with one more point, and with the best and the early stopping state that follow."""
        result = replace(measurement.result, step=step)
        first_result = self.first_result or result
        point = create_curve_point(step, result, first_result, config.watch, measurement.bpb_margin)
        state = replace(
            self,
            curve=(*self.curve, point),
            first_result=first_result,
            latest_result=result if measurement.is_exact else self.latest_result,
            full_pass=measurement.reference,
        )
        if is_baseline:
            return replace(state, baseline_step=step)
        if math.isfinite(point.watched) and (self.best is None or point.watched < self.best.value):
            state = replace(state, best=BestScore(step, point.watched))
        if not measurement.is_exact:  # an estimate resets `wait_count` and never updates the reference score
            return replace(state, early_stopping=replace(self.early_stopping, wait_count=0))
        return replace(state, early_stopping=self.early_stopping.add_result(config, step, result))

    def requires_full_pass(
        self, config: MonitorConfig, estimate: Measurement, stoppers: Sequence[StopperState]
    ) -> bool:
        """Whether any rule that can end the run needs a full pass in place of `estimate`."""
        baseline = self.first_result
        if baseline and may_have_regressed(config, baseline, estimate.result, estimate.domain_margins):
            return True
        if config.patience is not None:
            min_delta = config.min_delta + (0 if config.confidence is None else estimate.watched_margin)
            own_stopper = StopperState(format_key(config, config.watch), min_delta, self.early_stopping.wait_count)
            stoppers = [*stoppers, own_stopper]
        logs = build_result_logs(config, estimate.result, None) if stoppers else {}
        return not all(stopper.accepts_estimate(logs, self.logs) for stopper in stoppers)

    def get_stop_reason(self, config: MonitorConfig) -> str | None:
        """Return why the run should stop under `config`, or None if it should not."""
        is_after_baseline = bool(self.curve) and self.curve[-1].step != self.baseline_step
        baseline, latest = self.first_result, self.latest_result
        if is_after_baseline and baseline and latest and (reason := get_regression_reason(config, baseline, latest)):
            return reason
        return self.early_stopping.get_stop_reason(config)

    def create_alerts(self, config: MonitorConfig, previous: "MonitorState") -> list[Alert]:
        """Return an alert for each condition that holds now and did not in `previous`. A trainer may delay a stop."""
        point, alerts = self.curve[-1], []
        was_finite = math.isfinite(previous.logs.get(format_key(config, config.watch), 0))
        if was_finite and not math.isfinite(point.watched):
            message = f"{config.name} {config.watch} is {point.watched} at step {point.step}."
            alerts.append(Alert("non-finite score", message))
        if (reason := self.get_stop_reason(config)) and not previous.get_stop_reason(config):
            alerts.append(Alert("training stopped", f"Stopping at step {point.step}: {reason}."))
        return alerts

    def to_evaluation(self, config: MonitorConfig) -> Evaluation | None:
        """Return the latest point as adapters and reports read it, or None if there is none."""
        if not self.curve or self.first_result is None or self.latest_result is None:
            return None
        best_logs = {"best": self.best.value, "best_step": self.best.step} if self.best else {}
        wait_count = self.early_stopping.wait_count
        return Evaluation(
            name=config.name,
            watch=config.watch,
            step=self.curve[-1].step,
            logs=self.logs | {format_key(config, name): value for name, value in best_logs.items()},
            result=self.latest_result,
            first_result=self.first_result,
            curve=self.curve,
            baseline_value=None if self.baseline_step is None else get_watched_value(config.watch, self.first_result),
            best=self.best,
            is_baseline=self.curve[-1].step == self.baseline_step,
            is_exact=not self.full_pass.estimate_count,
            stop_reason=self.get_stop_reason(config),
            patience_left=None if config.patience is None else max(0, config.patience - wait_count),
            notes=self.notes,
            seconds=self.logs.get(format_key(config, "seconds"), 0.0),
            compile_seconds=self.logs.get(format_key(config, "compile_seconds"), 0.0),
            alerts=self.alerts,
            overlap=self.overlap,
            token_scores=self.token_scores,
            previous_exact_bests=self.previous_exact_bests,
        )

    def drop_watched_values(self) -> Self:
        """Return what still holds after `watch` has changed."""
        curve = tuple(replace(point, watched=math.nan) for point in self.curve)
        return replace(self, curve=curve, best=None, early_stopping=EarlyStoppingState())

    def to_dict(self) -> dict[str, Any]:
        """Return strings, numbers and lists, which JSON and `weights_only=True` both accept."""
        reference = self.early_stopping.reference
        return {
            "version": STATE_VERSION,
            "curve": [asdict(point) for point in self.curve],
            "baseline_step": self.baseline_step,
            "best_value": self.best and self.best.value,
            "best_step": self.best and self.best.step,
            "misses": self.early_stopping.wait_count,
            "anchor": reference and {**vars(reference), "result": pack_result(reference.result)},
            "first": pack_result(self.first_result),
            "latest": pack_result(self.latest_result),
            "sampler": self.full_pass.to_dict() | {"exact_bests": dict(self.exact_bests)},
            "logs": dict(self.logs),
            "notes": list(self.notes),
        }

    @classmethod
    def from_dict(cls, state_dict: dict[str, Any]) -> Self:
        """Invert `to_dict`. An earlier format must go through `migrate_state` first."""
        best_step, reference = read_field(state_dict, "best_step", int | None), state_dict["anchor"]
        if reference is not None:
            step, value = read_field(reference, "step", int), float(reference["value"])
            reference = ReferenceScore(step, value, unpack_result(reference["result"]))
        return cls(
            curve=tuple(map(_parse_point, state_dict["curve"])),
            baseline_step=read_field(state_dict, "baseline_step", int | None),
            best=None if best_step is None else BestScore(best_step, float(state_dict["best_value"])),
            early_stopping=EarlyStoppingState(read_field(state_dict, "misses", int), reference),
            first_result=unpack_result(state_dict["first"]),
            latest_result=unpack_result(state_dict["latest"]),
            full_pass=FullPassReference.from_dict(state_dict["sampler"]),
            exact_bests=_parse_floats(state_dict["sampler"]["exact_bests"]),
            logs=_parse_floats(state_dict["logs"]),
            notes=tuple(map(str, state_dict["notes"])),
        )


def _parse_floats(values: dict[str, Any]) -> dict[str, float]:
    return {name: float(value) for name, value in values.items()}


def _parse_point(point: dict[str, Any]) -> CurvePoint:
    values = {name: float(point[name]) for name in ("bpb", "low", "high", "watched", "change_margin")}
    return CurvePoint(step=read_field(point, "step", int), domains=_parse_floats(point["domains"]), **values)


@dataclass
class Progress:
    """What a `Monitor` keeps current for each `MonitorStatus` that shares this object."""

    schedule: EvalSchedule | None = None
    evaluation: Evaluation | None = None
    run_name: str = ""
    is_main_rank: bool = True


class MonitorStatus:
    """The read-only view of a run. Reading it starts no work, and before the first evaluation it is empty."""

    def __init__(self, progress: Progress) -> None:
        self.progress = progress

    @property
    def evaluation(self) -> Evaluation | None:
        """The latest evaluation, with the run up to it."""
        return self.progress.evaluation

    @property
    def best_value(self) -> float | None:
        """The lowest finite watched value after the baseline."""
        return self.evaluation.best.value if self.evaluation and self.evaluation.best else None

    @property
    def best_step(self) -> int | None:
        """The step that scored `best_value`."""
        return self.evaluation.best.step if self.evaluation and self.evaluation.best else None

    @property
    def is_best(self) -> bool:
        """Whether the latest step was evaluated and is the best so far, so that its weights should be saved."""
        schedule = self.progress.schedule
        return schedule is not None and self.best_step is not None and self.best_step == schedule.latest_step

    @property
    def result(self) -> Result | None:
        """The `Result` of the latest full pass."""
        return None if self.evaluation is None else self.evaluation.result

    @property
    def curve(self) -> list[CurvePoint]:
        """A point for each evaluation: its `step`, `bpb`, `watched` value, interval and `domains`."""
        return [] if self.evaluation is None else list(self.evaluation.curve)

    @property
    def stop_reason(self) -> str | None:
        """Why `patience` or `max_regression` ends the run, if one does."""
        return None if self.evaluation is None else self.evaluation.stop_reason

    @property
    def should_stop(self) -> bool:
        """Whether there is a `stop_reason`. Equal on every rank."""
        return self.stop_reason is not None

    @property
    def overlap(self) -> Overlap | None:
        """With `check_leaks`, what had leaked by the latest evaluation."""
        return None if self.evaluation is None else self.evaluation.overlap

    def write_report(self, path: str | os.PathLike[str]) -> None:
        """Write the HTML page of `report=` to `path` now. Only rank 0 writes."""
        if self.evaluation is None:
            raise ValueError("There is nothing to report before the first evaluation.")
        if self.progress.is_main_rank:
            write_report(build_run_report(self.evaluation, self.progress.run_name), path)
