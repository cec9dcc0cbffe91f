"""What a tune hands over and says, from made-up trials."""

import pytest

from tests.tuning.trials import FP8, KV, WIDE, fresh, trial
from txi_backend.measuring.store.records import StageLoad
from txi_backend.measuring.store.tune_result import TuneResult
from txi_backend.tuning.ranking import leader_of, ranking_of
from txi_backend.tuning.schedule import BudgetStatus, next_confirmation
from txi_backend.tuning.speculation import bound_estimate
from txi_backend.tuning.winner import decide


def decided(*trials, ended_by="search"):
    result = TuneResult(trials=list(trials), ended_by=ended_by, untried=[] if ended_by == "search" else [FP8])
    decide(result)
    return result


@pytest.mark.parametrize(("launches", "kept"), [(1, FP8), (3, FP8 | KV)])
def test_a_change_of_6_percent_leads_only_once_repeated_launches_show_less_noise(launches, kept):
    repeated = [trial(settings, score) for settings, score in ((FP8, 150), (FP8 | KV, 159)) for _ in range(launches)]
    assert decided(trial({}, 100), *repeated).best.settings == kept


def test_a_change_of_15_percent_does_not_lead_where_launches_differ_by_as_much():
    noisy = [trial(FP8, score) for score in (125, 150, 180)]
    assert decided(trial({}, 100), *noisy, trial(FP8 | KV, 172)).best.settings == FP8


def test_one_noisy_finalist_does_not_make_the_default_as_good_as_a_large_gain():
    assert leader_of(ranking_of([trial({}, 100), trial(FP8, 165), trial(FP8, 105)])).settings == FP8


def test_the_luckiest_of_many_changes_needs_more_than_a_single_one():
    lucky, others = trial(WIDE, 112), [trial({"server.max_batch_tokens": 2**n}, 100) for n in range(8)]
    assert decided(trial({}, 100), lucky).best.settings == WIDE
    assert decided(trial({}, 100), lucky, *others).best.settings == {}


def test_a_set_up_that_leaves_gpus_idle_counts_for_less():
    shards = trial({"server.num_shard": 4}, 130, pool_share=4 / 6)
    assert decided(trial({}, 100), shards).best.settings == {}


def test_an_unchecked_set_up_does_not_win():
    assert decided(trial({}, 100), trial(FP8, 200, answers="unchecked")).best.settings == {}


def test_the_contributions_lead_through_the_measured_parts_of_the_winner():
    steps = decided(trial({}, 100), trial(FP8 | KV, 180), trial(FP8, 150), trial(WIDE, 90)).contributions
    assert [(step.settings, round(step.gain, 2)) for step in steps] == [(FP8, 0.5), (KV, 0.2)]


@pytest.mark.parametrize(
    ("ms_per_token", "words"),
    [
        (
            [(1, 5), (17, 45)],
            "pays up to about concurrency 4: replies were 100% faster at concurrency 1 and 33%",
        ),
        ([(1, 5), (17, 15)], "pays up to the highest load that was compared"),
        ([(1, 10.2), (17, 33)], "does not pay on this text"),
    ],
)
def test_the_verdict_says_up_to_which_load_speculation_pays(ms_per_token, words):
    plain = trial({}, 100, ms_per_token=[(1, 10), (33, 50)])
    guessing = trial({"server.speculation": "ngram"}, 90, ms_per_token=ms_per_token, accepted_length=2.5)
    assert f"Speculation (ngram), which gave 2.50 tokens per step, {words}" in decided(plain, guessing).verdict


def test_speculation_gains_no_more_than_its_accepted_length():
    plain = trial({}, 100, estimate=100, ms_per_token=[(1, 10), (33, 50)])
    lucky = trial({"server.speculation": "ngram"}, 122, estimate=122, ms_per_token=[(1, 8)], accepted_length=1.03)
    bound_estimate(lucky, [plain])
    result = decided(plain, lucky)
    assert result.best.settings == {} and "hardly any of its guesses were accepted" in result.verdict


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


@pytest.mark.parametrize("earlier", [[], [(100, 240)]])
@pytest.mark.parametrize(("estimate", "kept"), [(220, FP8), (None, {})])
def test_a_leader_stays_if_a_fresh_launch_had_no_time_for_a_lighter_load(earlier, estimate, kept):
    last = [trial({}, 100, confirms=True), trial(FP8, confirms=True, estimate=estimate, slo_use=1.05)]
    result = decided(trial({}, 100), trial(FP8, 250), *fresh(FP8, *earlier), *last)
    assert result.best.settings == kept and result.passed and not result.confirmed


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
    trials, status = [trial({}, 100, shown=False, seconds=10)], BudgetStatus(600, 300, 1)
    assert decided(*trials).best and not decided(*trials).passed
    order = next_confirmation(trials, status)
    assert order.extends and order.settings == {}
    longer = {"confirms": True, "extends": True}
    assert next_confirmation([*trials, trial({}, 90, shown=False, **longer)], status) is None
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


@pytest.mark.parametrize(("estimate", "passed"), [(None, False), (95, True)])
def test_a_winner_that_then_misses_the_slo_at_every_load_does_not_pass(estimate, passed):
    result = decided(trial({}, 100), trial({}, confirms=True, extends=True, slo_use=1.3, estimate=estimate))
    assert result.passed == passed != ("do not rely on it" in result.verdict)


@pytest.mark.parametrize(("missed", "held"), [(18, 16), (19, 16), (20, 19)])
def test_a_load_that_the_winners_last_launch_missed_is_not_handed_over(missed, held):
    first, last = trial({}, 100), trial({}, 80, confirms=True, extends=True, missed_at=StageLoad(missed))
    first.capacity, last.capacity, last.shown = StageLoad(19), StageLoad(16), False
    result = decided(first, last)
    assert result.passed and result.best.capacity == StageLoad(held)


@pytest.mark.parametrize(("small", "large", "shards"), [(1, 4, None), (3, 4, None), (4, 4, 4), (9, 8, 4), (0, 0, 4)])
def test_larger_servers_do_not_win_if_the_target_then_needs_more_gpus(small, large, shards):
    sharded = trial({"server.num_shard": 4}, 130, gpus=4, target_gpus=large)
    result = decided(trial({}, 100, gpus=1, target_gpus=small), sharded)
    assert result.best.settings.get("server.num_shard") == shards
    assert ("num_shard=4 does more per GPU, but would need 4 GPUs" in result.verdict) == (shards is None)
