"""Rank runs or checkpoints by score, each with a paired comparison against the best."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

from ppl_callbacks.results.comparison import Comparison, average_results, compare, deduplicate_results
from ppl_callbacks.results.result import Result
from ppl_callbacks.results.statistics import validate_confidence


def get_sort_key(result: Result) -> tuple[float, ...]:
    """Return a key that sorts by bits per byte, then by loss for results that have none. NaN sorts last."""
    return tuple(math.inf if math.isnan(value) else value for value in (result.bpb, result.loss))


@dataclass(frozen=True)
class RankedEntry:
    """One row of a ranking."""

    name: str
    comparison: Comparison  # from the best entry to this one

    @property
    def result(self) -> Result:
        """The mean result over the entry's seeds."""
        return self.comparison.after


@dataclass(frozen=True)
class RunGroup:
    """A run with one result per seed at each step, or a fixed model whose results apply at every step."""

    name: str
    by_step: dict[int, list[Result]] = field(default_factory=dict)
    fixed: list[Result] = field(default_factory=list)

    def get_results(self, step: int | None) -> list[Result]:
        """Return the result of each seed at `step`."""
        return self.fixed if self.fixed or step is None else self.by_step[step]

    def compute_mean_result(self, step: int | None) -> Result:
        """Return the mean over the distinct seeds at `step`."""
        return average_results(deduplicate_results(self.get_results(step)))


@dataclass(frozen=True)
class Leaderboard:
    """Runs and fixed models, ranked at each step that is common to all runs."""

    groups: list[RunGroup]
    confidence: float

    @cached_property
    def steps(self) -> list[int]:
        """The common steps, in order. Empty if there are only fixed models."""
        runs = [group for group in self.groups if not group.fixed]
        common_steps = set.intersection(*(set(run.by_step) for run in runs)) if runs else set()
        if runs and not common_steps:
            details = "; ".join(f"{run.name} has {_format_first_steps(run.by_step)}" for run in runs)
            raise ValueError(f"These runs have no step in common: {details}. Pass one result file of each instead.")
        return sorted(common_steps)

    @property
    def last_step(self) -> int | None:
        """The last common step, or None if there is none."""
        return self.steps[-1] if self.steps else None

    @cached_property
    def by_step(self) -> dict[int, list[RankedEntry]]:
        """The ranking at each common step."""
        return {step: self._rank_groups(step) for step in self.steps}

    @cached_property
    def ranking(self) -> list[RankedEntry]:
        """The ranking at `last_step`."""
        return self._rank_groups(self.last_step)

    def find_best_result(self, name: str) -> tuple[int, Result]:
        """Return the common step at which the group `name` has its best mean result, and that result."""
        (group,) = (group for group in self.groups if group.name == name)
        means = ((step, group.compute_mean_result(step)) for step in self.steps)
        return min(means, key=lambda pair: get_sort_key(pair[1]))

    def _rank_groups(self, step: int | None) -> list[RankedEntry]:
        """Return the entries at `step`, best first."""
        validate_confidence(self.confidence)
        # Bonferroni correction: the best is selected from the data, so the intervals must hold for all pairs at once.
        pair_count = max(1, math.comb(len(self.groups), 2))
        pair_confidence = self.confidence if pair_count == 1 else 1 - (1 - self.confidence) / pair_count
        groups = sorted(self.groups, key=lambda group: get_sort_key(group.compute_mean_result(step)))
        entries = []
        for group in groups:
            try:
                comparison = compare(groups[0].get_results(step), group.get_results(step), confidence=pair_confidence)
            except ValueError as error:
                raise ValueError(f"{groups[0].name} and {group.name} are not comparable. {error}") from error
            entries.append(RankedEntry(group.name, comparison))
        return entries


def _format_first_steps(steps: Mapping[int, object]) -> str:
    return ", ".join([*map(str, sorted(steps)[:3]), *(["..."] if len(steps) > 3 else [])])
