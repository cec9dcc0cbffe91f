"""When a tune confirms a gain. `python -m benchmarks.confirmation` runs the same tunes in larger numbers."""

import random
from statistics import fmean

import pytest

from benchmarks.confirmation import BUDGETS, NOISES, Budget, tuned
from tests.tuning.trials import WIDE, fresh, trial
from txi_backend.tuning.confirmation import compare


@pytest.mark.parametrize("noise", NOISES)
def test_a_leader_that_was_only_lucky_is_rarely_confirmed(noise):
    """A resumed tune looks after two pairs and again after three, and either look counts."""
    rng, default, leader = random.Random(0), trial({}, 100), trial(WIDE, 150)

    def is_confirmed():
        pairs = [(rng.lognormvariate(0, noise), rng.lognormvariate(0, noise)) for _ in range(3)]
        return any(compare(fresh(WIDE, *pairs[:count]), default, leader).confirmed for count in (2, 3))

    assert 0 < fmean(is_confirmed() for _ in range(400)) <= 0.05


@pytest.mark.slow
def test_identical_set_ups_are_rarely_confirmed_or_handed_over_whatever_the_means():
    results = [tuned(seed, noise, 0, BUDGETS[seed % len(BUDGETS)]) for seed in range(12) for noise in NOISES]
    assert fmean(result.confirmed for result in results) <= 0.05
    assert fmean(bool(result.best.settings) for result in results) <= 0.15


def test_one_launch_of_each_gives_no_interval_however_large_the_gain():
    result = tuned(0, 0.02, 3, Budget(launches=3))
    assert result.gain.value > 1.5 and result.gain.low is None and not result.confirmed
    assert "not confirmed" in result.verdict and result.best.settings


def test_a_short_tune_confirms_its_gain_when_it_is_resumed():
    result = tuned(0, 0.01, 0.3, Budget("12m", attempts=6))
    assert result.confirmed and result.elapsed_s > 12 * 60
