"""When a tune confirms a gain. `python -m benchmarks.confirmation` runs the same simulation at full size."""

from statistics import fmean

import pytest

from benchmarks.confirmation import MEANS, NOISES, Means, share_confirmed, tuned


@pytest.mark.slow
@pytest.mark.parametrize("noise", NOISES)
def test_identical_set_ups_are_rarely_confirmed_whatever_the_means(noise):
    """Only means that can afford a confirmation count, so that the others do not dilute the share."""
    able = [means for means in MEANS if means.attempts > 1 or min(means.launches, means.budget_s / 120) >= 12]
    results = [tuned(seed, noise, 0, able[seed % len(able)]) for seed in range(160)]
    assert fmean(result.confirmed for result in results) <= 0.05
    assert fmean(any(trial.confirms for trial in result.trials) for result in results) > 0.5


@pytest.mark.parametrize(("noise", "least"), [(0.02, 0.95), (0.05, 0.9), (0.1, 0.5)])
def test_a_real_gain_of_30_percent_is_mostly_confirmed(noise, least):
    assert share_confirmed(noise, 0.3, Means(launches=20), 30) >= least


@pytest.mark.parametrize("launches", [2, 3, 4, 5])
def test_one_launch_of_each_gives_no_interval_however_large_the_gain(launches):
    result = tuned(0, 0.02, 3, Means(launches=launches))
    assert result.gain.value > 2 and result.gain.low is None and not result.confirmed
    assert "not confirmed" in result.verdict and result.best.settings


def test_resuming_does_not_test_a_leader_again():
    result = tuned(1, 0.05, 0, Means(launches=30, attempts=5))
    assert not result.confirmed and sum(trial.confirms for trial in result.trials) == 6
