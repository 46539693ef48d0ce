"""`Monitor`, which runs each evaluation of a training run. `_run_evaluation` holds the steps in their order."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, Self
from weakref import WeakSet

from torch import nn

from ppl_callbacks.config import ConfigAttributes, LoopConfig, MonitorConfig, accept_config_keywords
from ppl_callbacks.data.corpus import list_local_files
from ppl_callbacks.distributed import DistributedContext
from ppl_callbacks.fileio import create_writable_directory, read_field, wrap_parse_errors
from ppl_callbacks.logging import log_and_suppress_errors, log_rank_zero, warn_rank_zero
from ppl_callbacks.models.eval_context import preserve_rng_state, release_cached_memory
from ppl_callbacks.models.parallelism import ParallelLayout, Submodule
from ppl_callbacks.monitoring.adapter import PlainLoopAdapter, TrainerAdapter
from ppl_callbacks.monitoring.checkpoint import BestCheckpointManager
from ppl_callbacks.monitoring.early_stopping import update_best_scores
from ppl_callbacks.monitoring.leak_detector import LEAK_ALERT_TITLE, LeakDetector
from ppl_callbacks.monitoring.migrations import migrate_state
from ppl_callbacks.monitoring.schedule import EvalInterval, EvalSchedule, EvalTimer, StepInfo, TokenCounter
from ppl_callbacks.monitoring.state import MonitorState, MonitorStatus, Progress
from ppl_callbacks.monitoring.subsampling import FullPassReference, Measurement, Subsampler
from ppl_callbacks.reporting import records
from ppl_callbacks.reporting.records import Alert, EvalOverview, Evaluation, Logs
from ppl_callbacks.reporting.reporter import Reporter, WandbReporter
from ppl_callbacks.results.outputs import OutputKind, OutputPaths, validate_distinct_outputs, validate_outputs
from ppl_callbacks.scoring.eval_loop import EvalLoop
from ppl_callbacks.scoring.evaluator import Evaluator
from ppl_callbacks.scoring.scores import Scores

_NO_BATCH_MESSAGE = "check_leaks=True has seen no training batch. Call monitor.observe(input_ids) on each."
_UNFINISHED_MONITORS: "WeakSet[Monitor]" = WeakSet()


def get_output_paths(configs: Sequence[MonitorConfig]) -> OutputPaths:
    """Return the `report` and `results_dir` of each of `configs`."""
    outputs: dict[str, tuple[Any, OutputKind]] = {}
    for config in configs:
        suffix = f" of {config.name!r}" if len(configs) > 1 else ""
        outputs[f"report{suffix}"] = (config.report, "report")
        outputs[f"results_dir{suffix}"] = (config.results_dir, "directory")
    return outputs


class Monitor(MonitorStatus, ConfigAttributes[MonitorConfig]):
    """Watches a training loop. Build it and call `step` after every optimizer step, on every rank.

    The first call to `step` raises if the model cannot be scored. After it, an evaluation that fails is reported
    and skipped.

    Attributes:
        config: Every option, frozen. Each also reads as an attribute.
        evaluator: The `Evaluator` that holds the tokenized set. Called directly, it is local to this rank.
    """

    @accept_config_keywords(LoopConfig)
    def __init__(self, config: LoopConfig) -> None:
        interval = EvalInterval.from_config(config)
        # One of the same name replaces an earlier monitor, as when a notebook cell is run again.
        for other in [other.config for other in _UNFINISHED_MONITORS if other.config.name != config.name]:
            validate_distinct_outputs(get_output_paths([other, config]))
        self._initialize_components(config, config.process_group)
        self.schedule.set_interval(interval)
        _UNFINISHED_MONITORS.add(self)

    @classmethod
    def from_config(cls, config: MonitorConfig) -> Self:
        """Build a callback's monitor, on all ranks. `start_training` then gives it a schedule."""
        monitor = cls.__new__(cls)
        monitor._initialize_components(config, "auto")
        return monitor

    def _initialize_components(self, config: MonitorConfig, process_group: Any) -> None:
        self.config, self._process_group, self.schedule = config, process_group, EvalSchedule(config.on_start)
        super().__init__(Progress(self.schedule))
        with self.ranks.propagate_rank_errors():
            validate_outputs(get_output_paths([config]), () if config.data is None else list_local_files(config.data))
            if config.results_dir is not None and self.ranks.rank == 0:
                create_writable_directory(config.results_dir)
            self.evaluator = Evaluator(**config.scoring_options)
            heldout = self.evaluator.heldout
            records.validate_watch(config, heldout)
            self._domains = [domain.name for domain in heldout.domains if domain.name]
            self._undefined_keys = records.find_undefined_keys(config, heldout)
            tolerance = config.tolerance
            self._subsampler = None if tolerance is None else Subsampler(heldout, config.watch, tolerance)
            self.leak_detector = LeakDetector(heldout, config) if config.check_leaks else None
        keys = records.get_score_keys(config, self._domains)
        self.score_keys = [key for key in keys if key not in self._undefined_keys]
        self._layout: ParallelLayout | None = None
        self.overview: EvalOverview | None = None  # once a model has been seen
        self.reset()
        self.set_adapter(PlainLoopAdapter())

    @property
    def ranks(self) -> DistributedContext:
        """The processes that evaluate together. Looked up each time, since the group may be created after us."""
        group = self._process_group
        return DistributedContext.from_default_group() if group == "auto" else DistributedContext(group)

    @property
    def best_model_path(self) -> str | None:
        """Under a trainer, the path of the weights that scored `best_value`."""
        record = self._checkpoints and self._checkpoints.record
        return record.path if record and record.best == self._state.best else None

    def set_adapter(self, adapter: TrainerAdapter) -> None:
        """Work through `adapter` from now on, and drop every reference to the previous one."""
        self._adapter = adapter
        self._checkpoints: BestCheckpointManager | None = None
        self._reporter = Reporter(
            self.config, WandbReporter(adapter.get_wandb_run, adapter.step_metric), adapter.run_name
        )
        self._has_seen_model = self._has_seen_batch = self._has_batch_error = False

    def reset(self) -> None:
        """Clear the run's history."""
        self.schedule.latest_step = self.schedule.attempted_step = None
        self._timer, self._token_counter = EvalTimer(), TokenCounter()
        if self.leak_detector is not None:
            self.leak_detector.reset()
        self._set_state(MonitorState())

    def start_training(self, adapter: TrainerAdapter, step: int, state_dict: dict[str, Any] | None) -> None:
        """Follow a trainer that starts at `step`, from scratch or from `state_dict`."""
        ranks, config = self.ranks, self.config
        self.set_adapter(adapter)
        self.reset()
        self.progress.run_name = adapter.run_name
        if step:
            self._token_counter.total = None  # unless `state_dict` holds the count so far
        with ranks.propagate_rank_errors():
            state_dict, is_same_data = (None, False) if state_dict is None else self._load_state(state_dict)
        if step and not is_same_data:
            adapter.reset_consumers()
        self.schedule.latest_step = step
        if adapter.checkpoint_io is not None:
            identity = config.name, self.evaluator.fingerprint, config.watch, (state_dict or {}).get("run")
            self._checkpoints = BestCheckpointManager(adapter.checkpoint_io, ranks, *identity)
            if state_dict is not None:
                self._set_state(replace(self._state, best=self._checkpoints.resume_run(self._state.best, state_dict)))
        if self.stop_reason:
            log_rank_zero(f"This run had already stopped: {self.stop_reason}. Relax that setting to train on.", ranks)
            adapter.request_stop()

    def observe(self, input_ids: Any, labels: Any = None) -> None:
        """Pass a training batch, for `train_tokens` and the leak detector. This never waits for the device."""
        try:
            self._token_counter.observe(input_ids)
            if self.leak_detector is not None:
                self.leak_detector.observe(input_ids, labels)
        except Exception:
            if not self._has_seen_batch:
                raise
            if not self._has_batch_error:
                self._has_batch_error = True
                with log_and_suppress_errors("Reading a training batch"):
                    raise
        self._has_seen_batch = True

    def is_due(self, step: int, last: bool = False) -> bool:
        """Whether `step` would evaluate now, `max_time_share` permitting."""
        return self.schedule.is_due(StepInfo(step, last))

    def step(self, model: nn.Module, step: int, last: bool = False) -> Logs | None:
        """Evaluate if it is time, and return what to log.

        Args:
            model: The model, with or without its wrappers.
            step: The optimizer steps taken so far.
            last: Whether training ends here. That step is evaluated in full, whatever the interval.
        """
        evaluation = self.evaluate_if_due(model, StepInfo(int(step), last))
        if last or (evaluation is not None and evaluation.stop_reason):
            self.finish()
        return None if evaluation is None else dict(evaluation.logs)

    def evaluate_if_due(self, model: nn.Module | Submodule, info: StepInfo) -> Evaluation | None:
        """Return the evaluation at `info`, or None if none was due or it failed."""
        evaluation = None
        if self.schedule.is_due(info) and self._fits_time_share(info):
            with preserve_rng_state([]):
                evaluation = self._run_evaluation(model, info)
            self.schedule.attempted_step = info.step
        elif not self._has_seen_model:
            with self._adapter.use_validation_context(), self._open_loop(model, strict=True):
                pass  # opening the loop runs every check of the model
            self._report_overview({})
        if not self._has_seen_model:
            self._release_memory()
        self._has_seen_model, self.schedule.latest_step = True, info.step
        return evaluation

    def _fits_time_share(self, info: StepInfo) -> bool:
        """Whether an evaluation stays within `max_time_share`, by rank 0's clock."""
        limit = self.config.max_time_share
        if limit is None or info.is_last or not self._state.curve:
            return True
        return self.ranks.all_gather(self._timer.compute_time_share(self._timer.latest_seconds) <= limit)[0]

    def _run_evaluation(self, model: nn.Module | Submodule, info: StepInfo) -> Evaluation | None:
        adapter, ranks, strict, previous_best = self._adapter, self.ranks, not self._has_seen_model, self._state.best
        with ExitStack() as eval_weights:
            with log_and_suppress_errors(
                f"The held-out evaluation at step {info.step}", ranks, reraise=strict
            ) as status:
                eval_weights.enter_context(adapter.use_eval_weights())
                with adapter.use_validation_context():
                    state = self._compute_next_state(model, info, strict=strict)
            if not status.succeeded:  # on any rank, so no rank changes its state
                return None
            evaluation = self._set_state(state)
            assert evaluation is not None
            if ranks.rank == 0:  # before any checkpoint, since a run that resumes from that will not repeat this step
                self._reporter.save_result(evaluation)
            if evaluation.stop_reason:
                adapter.request_stop()
            # The user's callbacks run first, so that a checkpoint holds their state after this evaluation.
            user_saves_best = adapter.run_consumers(evaluation)
            if self._checkpoints and state.best and state.best != previous_best and not user_saves_best:
                state = replace(state, best=self._checkpoints.save(state.best, previous_best))
                evaluation = self._set_state(state) or evaluation
        self._log_metrics(evaluation.logs)
        if ranks.rank == 0:
            self._reporter.report_evaluation(evaluation, info.is_last)
        return evaluation

    def _compute_next_state(self, model: nn.Module | Submodule, info: StepInfo, *, strict: bool) -> MonitorState:
        """Score the model on all ranks, and return the state that would follow."""
        config, previous, is_baseline = self.config, self._state, not self.schedule.is_regular(info)
        start_time, previous_compile_seconds = time.perf_counter(), self.evaluator.compiler.seconds
        with self._open_loop(model, strict=strict) as loop:
            measurement, scores = self._measure_model(loop, allow_estimate=not info.is_last)
        self._sync_counters()
        state = previous.add_measurement(config, info.step, measurement, is_baseline)
        logs = records.build_result_logs(config, measurement.result, state.first_result)
        if self._subsampler is not None and measurement.is_exact and not is_baseline:
            state = replace(state, exact_bests=update_best_scores(state.exact_bests, logs, self.score_keys))

        alerts, overlap, detector = [], None, self.leak_detector
        if detector is not None and (is_baseline or self.ranks.reduce_any(detector.has_observed)):
            overlap = detector.compute_overlap()
            logs |= detector.build_logs(overlap, measurement.result, full_pass=scores is not None)
            alerts += [Alert(LEAK_ALERT_TITLE, warning)] if (warning := detector.build_warning(overlap)) else []
        elif detector is not None:
            if strict:
                raise ValueError(_NO_BATCH_MESSAGE)
            warn_rank_zero(_NO_BATCH_MESSAGE, self.ranks)

        compile_seconds = self.evaluator.compiler.seconds - previous_compile_seconds
        logs |= self._record_costs(measurement, time.perf_counter() - start_time - compile_seconds, compile_seconds)
        alerts += state.create_alerts(config, previous)
        return replace(
            state,
            logs=self._drop_undefined_keys(logs),
            notes=(*state.notes, *(alert.message for alert in alerts)),
            alerts=tuple(alerts),
            overlap=overlap,
            token_scores=(scores or previous.token_scores) if config.log_text else None,
            previous_exact_bests=None if self._subsampler is None else previous.exact_bests,
        )

    @contextmanager
    def _open_loop(self, model: nn.Module | Submodule, *, strict: bool) -> Iterator[EvalLoop]:
        """Probe the model. With `strict`, one that cannot be scored raises; otherwise it gets a warning."""
        evaluation_count, heldout, detector = self.schedule.evaluation_count, self.evaluator.heldout, self.leak_detector
        with self.evaluator.open_loop(model, self.ranks, strict=strict, evaluation_count=evaluation_count) as loop:
            self._layout = loop.layout
            self.overview = EvalOverview(heldout, loop.setup, detector.exempt_share if detector else None)
            yield loop

    def _measure_model(self, loop: EvalLoop, *, allow_estimate: bool) -> tuple[Measurement, Scores | None]:
        """Return a subsampled estimate where one suffices, or else a full pass with its token scores."""
        subsampler, state = self._subsampler, self._state
        if allow_estimate and subsampler is not None and state.latest_result is not None:
            estimate = subsampler.estimate_result(loop, state.full_pass, state.latest_result)
            stoppers = self._adapter.get_stopper_states()
            if estimate and not self.ranks.reduce_any(state.requires_full_pass(self.config, estimate, stoppers)):
                return estimate, None
        scores, reference = loop.finish(), FullPassReference(pass_count=state.full_pass.pass_count)
        return Measurement(
            scores.result, subsampler.create_reference(reference, loop) if subsampler else reference
        ), scores

    def _record_costs(self, measurement: Measurement, seconds: float, compile_seconds: float) -> Logs:
        self._timer.record_evaluation(seconds)
        costs = {
            "seconds": seconds,
            "tokens_per_second": measurement.scored_fraction * measurement.result.tokens / seconds,
            "time_share": self._timer.compute_time_share(),
        }
        if compile_seconds:
            costs["compile_seconds"] = compile_seconds
        counter = self._token_counter
        if counter.total is not None and (counter.has_observed or self._adapter.observes_batches):
            costs["train_tokens"] = counter.total
        if self._subsampler is not None:
            costs["bpb_sampling_error"] = measurement.bpb_margin + measurement.bpb_miss_bound
            costs["scored_share"] = measurement.scored_fraction
        return {records.format_key(self.config, name): value for name, value in costs.items()}

    def _drop_undefined_keys(self, logs: Logs) -> Logs:
        return {key: value for key, value in logs.items() if key not in self._undefined_keys}

    def _set_state(self, state: MonitorState) -> Evaluation | None:
        self._state = state
        self.progress.evaluation, self.progress.is_main_rank = state.to_evaluation(self.config), self.ranks.rank == 0
        if self.leak_detector is not None:
            self.leak_detector.has_warned |= any(alert.title == LEAK_ALERT_TITLE for alert in state.alerts)
        return self.evaluation

    def _report_overview(self, logs: Logs) -> None:
        if self.ranks.rank == 0:
            self._reporter.report_overview(self.overview, logs, self._domains)

    def _log_metrics(self, logs: Logs) -> None:
        self._report_overview(logs)
        with log_and_suppress_errors("Logging the held-out scores"):
            self._adapter.log_metrics(logs)

    def _release_memory(self) -> None:
        """Call it after an evaluation that may precede the optimizer's allocation of its state."""
        if self.overview is not None:
            release_cached_memory(self.overview.setup.device)

    def score_model(self, model: nn.Module | Submodule) -> Logs:
        """Score and log the current weights, without changing the curve, the best or the early stopping state."""
        with (
            self.ranks.propagate_rank_errors(),
            preserve_rng_state([]),
            self._adapter.use_eval_weights(),
            self._adapter.use_validation_context(),
            self._open_loop(model, strict=True) as loop,
        ):
            logs = records.build_result_logs(self.config, loop.finish().result, self._state.first_result)
        self._release_memory()
        self._log_metrics(logs := self._drop_undefined_keys(logs))
        return logs

    def register_user_checkpoint(self, path: str, *, is_user_best: bool) -> None:
        """Note that the trainer saves this step at `path`. If it is the best, we need no checkpoint of our own."""
        if self._checkpoints is not None:
            is_best = is_user_best and self.evaluation is not None and self.evaluation.is_best
            self._checkpoints.register_user_checkpoint(path, self._state.best if is_best else None)

    def sync(self) -> None:
        """Pool what the ranks have observed, as each evaluation does. Call it on every rank before saving."""
        with log_and_suppress_errors("Pooling the ranks' counts and leak findings", self.ranks):
            self._sync_counters()

    def _sync_counters(self) -> None:
        is_group_leader = self._layout is None or self._layout.is_group_leader
        self._token_counter.sync(self.ranks, is_group_leader and self._adapter.has_own_batches)
        if self.leak_detector is not None:
            self.leak_detector.sync(self.ranks)

    def finish(self) -> None:
        """Report the outcome and write the final report. `step` does this on the last step and on a stop."""
        _UNFINISHED_MONITORS.discard(self)
        if self.evaluation is not None and self.ranks.rank == 0:
            self._reporter.report_outcome(self.evaluation)

    def state_dict(self) -> dict[str, Any]:
        """Return plain, versioned data to keep in a checkpoint. Not a collective, so one rank may call it alone."""
        state_dict = self._state.to_dict() | {
            "step": self.schedule.latest_step,
            "fingerprint": self.evaluator.fingerprint,
            "domains": self._domains,
            "watch": self.config.watch,
            "compiled": self.evaluator.compiler.enabled,
            "clock": self._timer.state_dict(),
            "train_tokens": self._token_counter.estimate_total(self._layout.dp_world_size if self._layout else 1),
            "leaks": self.leak_detector and self.leak_detector.state_dict(),
        }
        if (checkpoints := self._checkpoints) is not None:
            state_dict |= {"run": checkpoints.run_id, "best_path": checkpoints.record and checkpoints.record.path}
        return state_dict

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from a `state_dict` of this release or an earlier one."""
        self._load_state(state)

    def _load_state(self, state_dict: dict[str, Any]) -> tuple[dict[str, Any], bool]:
        """Load what still holds. Return the migrated `state_dict`, and whether it was scored on the same data."""
        name = self.config.name
        with wrap_parse_errors(f"The saved state of the held-out monitor {name!r} cannot be read"):
            state_dict = migrate_state(state_dict)
            state = MonitorState.from_dict(state_dict)
            step, watch = read_field(state_dict, "step", int | None), read_field(state_dict, "watch", str)
            was_compiled = read_field(state_dict, "compiled", bool | None)
            is_same_data = [state_dict["fingerprint"], state_dict["domains"]] == [
                self.evaluator.fingerprint,
                self._domains,
            ]
            window_sums, window_count = state.full_pass.window_sums, len(self.evaluator.heldout.windows)
            if is_same_data and window_sums is not None and window_sums.shape[1] != window_count:
                raise ValueError(f"its sampling reference has {window_sums.shape[1]} windows, expected {window_count}")
            self.reset()
            self._timer = EvalTimer(state_dict["clock"])
            self._token_counter = TokenCounter(read_field(state_dict, "train_tokens", int | None))
            if is_same_data and self.leak_detector is not None and state_dict["leaks"] is not None:
                self.leak_detector.load_state_dict(state_dict["leaks"])
        if not is_same_data:
            message = f"The held-out fingerprint of {name} has changed since the checkpoint, so its curve starts anew."
            warn_rank_zero(message, self.ranks)
            state = MonitorState()
        elif watch != self.config.watch:
            message = f"watch= has changed since the checkpoint, so {name}'s best value and patience are dropped."
            warn_rank_zero(message, self.ranks)
            state = state.drop_watched_values()
        if state.curve and self.config.compile == "auto":  # one curve has one rounding
            self.evaluator.compiler.enabled = bool(was_compiled)
        self.schedule.latest_step, self.schedule.attempted_step = step, state.curve[-1].step if state.curve else None
        self._set_state(state)
        return state_dict, is_same_data
