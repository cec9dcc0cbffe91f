"""Whole tunes, from the config to best.yaml, in simulated time."""

import signal

import pytest
import yaml

from tests.support.simulated import FormulaTestbed
from txi_backend import LaunchError
from txi_backend.config.loading import load_config
from txi_backend.core.types import Reporter
from txi_backend.measuring.store.verification import Verification
from txi_backend.tuning.run import TuneOptions, run_tune


@pytest.fixture
def tuned(rig, tmp_path):
    settings = {"server.model": rig()[0], "server.engine": "vllm", "slo": ["tpot.p95<30ms"]}

    def tune(testbed, **options):
        config = load_config(None, settings)
        return run_tune(config, TuneOptions(**options), tmp_path / "tuned", reporter=Reporter(), testbed=testbed)

    return tune


def fp8_is_faster(server, config):
    server.speed *= 1.3 if config.quantize == "fp8" else 1


def test_a_gain_is_confirmed_in_alternating_launches_within_the_budget(tuned, tmp_path):
    result = tuned(testbed := FormulaTestbed(fp8_is_faster, noise=0.005), budget="1h")
    assert result.confirmed and result.passed and testbed.now() <= 3600
    # The SLO holds up to 80 requests, and up to 116 at 1.3 times the speed.
    assert result.gain.low < 116 / 80 - 1 < result.gain.high and result.gain.value == pytest.approx(0.45, abs=0.06)
    fresh = [bool(trial.settings) for trial in result.trials if trial.confirms]
    assert fresh == [False, True] * 3 and len(testbed.launches) == result.launches
    best = yaml.safe_load((tmp_path / "tuned/best.yaml").read_text())
    assert best["server"]["quantize"] == "fp8" and best["load"]["concurrency"][0] == pytest.approx(116, rel=0.05)


def test_the_fastest_set_up_loses_if_its_answers_differ(tuned):
    def damaged(server, config):
        fp8_is_faster(server, config)
        if config.quantize:
            server.answers = lambda: (Verification("different", agreement=0.5), 20)

    result = tuned(FormulaTestbed(damaged))
    assert max(result.trials, key=lambda trial: trial.score or 0).outcome == "rejected"
    assert result.best.settings == {}


def test_the_budget_ends_a_server_that_never_starts(tuned):
    result = tuned(testbed := FormulaTestbed(lambda server, config: setattr(server, "startup_s", 1e6)))
    assert result.ended_by == "budget" and result.best is None and not result.passed
    assert "raise --budget" in result.verdict and 1700 < testbed.now() <= 1800


def test_a_failed_start_is_tried_again(tuned):
    errors = [LaunchError("Input/output error")]
    testbed = FormulaTestbed(lambda server, config: setattr(server, "failure", errors.pop() if errors else None))
    accident, default = tuned(testbed, max_launches=2).trials
    assert accident.retried and (default.settings, default.outcome, default.shown) == ({}, "measured", True)


def test_a_precision_that_nothing_can_check_is_named_and_not_handed_over(tuned, tmp_path):
    def needs_fp8(server, config):
        server.failure = None if config.quantize else LaunchError("CUDA out of memory", cause="memory")

    result = tuned(FormulaTestbed(needs_fp8), max_launches=3)
    assert result.best is None and "quantize=fp8 reached" in result.verdict
    assert not (tmp_path / "tuned/best.yaml").exists()


def test_a_signal_keeps_the_best_so_far_and_a_resume_goes_on(tuned):
    result = tuned(FormulaTestbed(lambda server, config: config.quantize and signal.raise_signal(signal.SIGINT)))
    assert (result.ended_by, result.signal, result.best.settings) == ("interrupt", signal.SIGINT, {})
    result = tuned(testbed := FormulaTestbed(fp8_is_faster), resume=True, max_launches=3)
    assert [config.quantize for config in testbed.launches] == ["fp8"]
    assert result.best.settings == {"server.quantize": "fp8"}
