"""A tune's short stress test, on simulated servers in simulated time."""

import pytest

from tests.support.models import model_folder
from tests.support.simulated import FormulaTestbed
from txi_backend import LaunchError
from txi_backend.core.deadline import Deadline
from txi_backend.core.types import Reporter
from txi_backend.measuring.store.stress_result import Scenario
from txi_backend.running.testbed import Servers
from txi_backend.running.variants import expand
from txi_backend.stressing import context
from txi_backend.stressing.winner import stress_winner
from txi_backend.tuning.saving import _about_stress

LIMIT = {"server.max_concurrent_requests": 40}


@pytest.fixture
def stressed(tmp_path):
    [variant] = expand({"server": {"model": str(model_folder(tmp_path / "m")), "engine": "vllm"}, "load": {"rate": 9}})

    def run(change, seconds=3600, most_open=0):
        testbed = FormulaTestbed(change)
        with Servers(testbed) as servers:
            deadline = Deadline(seconds, now=testbed.now)
            return stress_winner(variant, servers, None, deadline, Reporter(), most_open), testbed

    return run


def failing(scenario, unless=lambda config: False, settings=None):
    def change(server, config):
        def stress(name):
            fails = name == scenario and not unless(config)
            return Scenario(name, not fails, "", settings=settings if fails and settings else {}), 20

        server.stress = stress

    return change


def test_a_sound_winner_takes_one_launch_and_a_failure_spoils_no_other_scenario(stressed):
    result, _ = stressed(failing(None))
    assert (result.passed, result.launches, result.summary) == (True, 1, "Passed: context, spike, cancel.")
    result, testbed = stressed(failing("context"))
    assert not result.passed and result.summary == "Failed: context. Passed: spike, cancel."
    assert result.launches == len(testbed.launches) == 2


def test_a_queue_limit_is_kept_only_if_the_spike_passed_with_it(stressed):
    result, testbed = stressed(failing("spike", lambda config: config.max_concurrent_requests, LIMIT))
    assert result.passed and result.settings == LIMIT and testbed.launches[-1].max_concurrent_requests == 40
    assert result.launches == 2 and result.summary.startswith("Passed: context, spike, cancel.")
    result, _ = stressed(failing("spike", settings=LIMIT))
    assert not result.passed and not result.settings


@pytest.mark.parametrize(("most_open", "limit"), [(40, 52), (None, None)])
def test_a_queue_limit_lies_above_what_the_trial_had_open_and_may_be_ruled_out(stressed, most_open, limit):
    result, _ = stressed(failing("spike", lambda config: config.max_concurrent_requests, LIMIT), most_open=most_open)
    assert result.settings.get("server.max_concurrent_requests") == limit


def test_what_there_was_no_time_for_is_skipped(stressed):
    result, testbed = stressed(failing(None), seconds=150)
    assert [each.passed for each in result.scenarios] == [True, None, None] and testbed.time < 155
    assert not (result.passed or result.failed) and result.summary.startswith("The test did not finish")
    result, _ = stressed(failing(None), seconds=60)
    assert not (result.passed or result.failed) and result.summary.startswith("The test did not finish")


@pytest.mark.parametrize("needs_limit", [False, True])
@pytest.mark.parametrize(("advice", "passed"), [(context._MORE_TIME, False), (None, True)])
def test_a_winner_whose_longest_prompt_had_no_time_has_not_passed(stressed, needs_limit, advice, passed):
    def change(server, config):
        failing("spike" * needs_limit, lambda config: config.max_concurrent_requests, LIMIT)(server, config)
        others = server.stress
        server.stress = lambda name: (Scenario(name, None, "", advice), 20) if name == "context" else others(name)

    result, _ = stressed(change)
    assert (result.passed, result.failed, bool(result.settings)) == (passed, [], needs_limit)
    told = _about_stress(result)
    assert ("--only context" in told, "max_concurrent_requests=40" in told) == (not passed, needs_limit)


def test_a_winner_that_does_not_start_has_failed(stressed):
    result, _ = stressed(lambda server, config: setattr(server, "failure", LaunchError("out of memory")))
    assert not result.passed and result.error == "out of memory"
    assert result.failed and "did not start as best.yaml would serve it: out of memory" in result.summary
