"""What a tune hands over and says, from made-up trials."""

import pytest

from benchmarks.confirmation import SPACE
from txi_backend.measuring.store.records import StageLoad
from txi_backend.measuring.store.tune_result import TuneResult, TuneTrial
from txi_backend.tuning.pacing import Allowance, next_order
from txi_backend.tuning.proposals import counted, propose, untried
from txi_backend.tuning.space import KV_CACHE, MEMORY
from txi_backend.tuning.winner import decide

FP8, WIDE = {"server.quantize": "fp8"}, {"server.max_batch_size": 1024}


def trial(settings, score=None, **fields):
    figures = {"capacity": StageLoad(16), "throughput": score, "score": score, "shown": True} if score else {}
    return TuneTrial(settings, engine="vllm", **figures | fields)


def fresh(settings, *pairs, **fields):
    return [
        trial(own, score, confirms=True, **fields)
        for pair in pairs
        for own, score in zip(({}, settings), pair, strict=True)
    ]


def decided(*trials, ended_by="search"):
    result = TuneResult(trials=list(trials), ended_by=ended_by)
    result.untried = [] if ended_by == "search" else untried(SPACE, counted(trials))
    decide(result)
    return result


def test_the_interval_is_students_for_the_fresh_launches_alone():
    result = decided(trial({}, 50), trial(WIDE, 500), *fresh(WIDE, (100, 130), (104, 138), (98, 126)))
    # The logarithms differ by 0.2654, with a pooled deviation of 0.0391 and t = 2.776.
    assert (result.gain.low, result.gain.value, result.gain.high) == pytest.approx((0.193, 0.304, 0.425), abs=0.002)
    assert result.confirmed and result.passed and "confirmed in 3 fresh launches" in result.verdict


def test_searches_that_stopped_at_different_loads_show_no_gain():
    result = decided(trial({}, 100), trial(WIDE, 110), *fresh(WIDE, (100, 108), (100, 108), ceiling=114))
    assert not result.confirmed and result.best.settings == {}


@pytest.mark.parametrize("outcome", ["crashed", "rejected"])
def test_a_leader_that_fails_in_a_fresh_launch_does_not_win(outcome):
    result = decided(trial({}, 100), trial(WIDE, 200), trial(WIDE, 200, confirms=True, outcome=outcome))
    assert result.best.settings == {}


def test_a_rival_that_was_cut_short_while_ahead_is_named():
    result = decided(trial({}, 100), trial(WIDE, 180, cut_short=True), ended_by="budget")
    assert result.best.settings == {} and "as good" not in result.verdict
    assert "max_batch_size=1024 was ahead, with 180" in result.verdict


@pytest.mark.parametrize("score", [None, 100])
def test_candidates_that_were_never_launched_are_named(score):
    verdict = decided(trial({}, score, slo_use=2), ended_by="launches").verdict
    assert "Not measured yet: quantize=fp8" in verdict and "hardware" not in verdict and "as good" not in verdict


def test_a_search_that_ran_out_of_candidates_says_so():
    assert "faster hardware" in decided(trial({}), trial(WIDE)).verdict
    assert "as good" in decided(trial({}, 100), trial(WIDE, 90)).verdict


def test_the_verdict_states_the_range_the_context_and_close_answers():
    own = {"capacity": StageLoad(users=128), "missed_at": StageLoad(users=256), "context_tokens": 8192}
    verdict = decided(trial({}, 100), trial(FP8, 150, answers="close", agreement=0.961, **own)).verdict
    assert "between 128 users and 256 users" in verdict and "up to 8,192 tokens" in verdict
    assert verdict.endswith("close to the reference's, not the same: 96.1% agree.")


def test_an_unproven_winner_does_not_pass_and_gets_one_longer_launch():
    trials, means = [trial({}, 100, shown=False, seconds=10)], Allowance(600, 300, 1)
    assert decided(*trials).best and not decided(*trials).passed
    order = next_order(SPACE, trials, means, searching=False)
    assert order.extends and order.proposal.settings == {}
    longer = {"confirms": True, "extends": True}
    assert next_order(SPACE, [*trials, trial({}, 90, shown=False, **longer)], means, searching=False) is None
    result = decided(*trials, trial({}, 90, **longer))
    assert result.passed and result.best.score == 90


@pytest.mark.parametrize(
    "again",
    [{"outcome": "pruned", "cut_short": True}, {"cut_short": True}, {"outcome": "crashed", "crash": "unknown"}],
)
def test_a_resume_that_learns_nothing_keeps_the_best_so_far(again):
    assert decided(trial({}, 100, cut_short=True), trial({}, **again)).best.score == 100


def test_a_default_that_crashes_on_resume_is_no_longer_the_best():
    assert decided(trial({}, 100, cut_short=True), trial({}, outcome="crashed", crash="load")).best is None


def test_when_the_default_cannot_run_shards_win_and_an_unchecked_precision_does_not():
    trials = [trial({}, outcome="pruned"), trial(FP8, 300, outcome="rejected", answers="unchecked")]
    result = decided(*trials)
    assert (
        result.best is None and "quantize=fp8 reached 300" in result.verdict and "set that yourself" in result.verdict
    )
    assert decided(*trials, trial({"server.num_shard": 2}, 100)).passed


@pytest.mark.parametrize("crash", ["kv_cache", "memory"])
def test_a_small_kv_cache_and_a_lack_of_memory_get_opposite_repairs(crash):
    trials = []
    while proposal := propose(SPACE, trials):
        trials.append(trial(proposal.settings, outcome="pruned" if proposal.pruned else "crashed", crash=crash))
    repair = trials[1].settings
    assert repair == {MEMORY: 0.95} if crash == "kv_cache" else list(repair) == ["server.max_batch_tokens"]
    assert crash == "memory" or all(each.settings.get(MEMORY, 1) >= 0.95 for each in trials)
    assert any(KV_CACHE in each.settings for each in trials) == (crash == "kv_cache")
    assert sum(each.outcome == "crashed" for each in trials) <= 12
