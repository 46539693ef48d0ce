"""Simulated coverage of the 95% confidence intervals."""

import pytest

from benchmarks.intervals import SCENARIOS, simulate_coverage, simulate_seed_coverage


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_95_percent_intervals_cover_93_to_97_percent(scenario):
    score_coverage, change_coverage = simulate_coverage(scenario, trials=4000)
    assert 0.93 <= score_coverage <= 0.97 and 0.93 <= change_coverage <= 0.97


@pytest.mark.parametrize(("seed_count", "max_coverage"), [(2, 1), (3, 0.97), (5, 0.97)])
def test_95_percent_intervals_over_seeds_reach_nominal_coverage(seed_count, max_coverage):
    scenario = "One side three times as unsteady"
    all_seeds_coverage, one_checkpoint_coverage = simulate_seed_coverage(
        scenario, (seed_count, seed_count), trials=1500
    )
    assert 0.93 <= all_seeds_coverage <= max_coverage and one_checkpoint_coverage < 0.5
