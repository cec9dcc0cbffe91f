"""Whole tunes, from the config to best.yaml, in simulated time."""

import json
import signal
from itertools import combinations
from pathlib import Path

import pytest
import yaml

from tests.support.simulated import FormulaTestbed
from txi_backend import LaunchError
from txi_backend.config.loading import load_config
from txi_backend.core.types import Reporter
from txi_backend.measuring.store.records import StageLoad
from txi_backend.measuring.store.stress_result import Scenario
from txi_backend.measuring.store.verification import Verification
from txi_backend.running.testbed import Downloads
from txi_backend.running.variants import expand
from txi_backend.tuning import pool
from txi_backend.tuning.run import TuneOptions, run_tune


@pytest.fixture
def tuned(rig, tmp_path):
    settings = {"server.model": rig()[0], "server.engine": "vllm", "slo": ["tpot.p95<30ms"]}

    def tune(testbed, given=None, **options):
        config, reporter = load_config(None, settings | (given or {})), Reporter(print)
        return run_tune(config, TuneOptions(**options), tmp_path / "tuned", reporter=reporter, testbed=testbed)

    return tune


def fp8_is_faster(server, config):
    server.speed *= 1.3 if config.quantize == "fp8" else 1


def test_a_gain_is_confirmed_in_alternating_launches_within_the_budget(tuned, tmp_path):
    result = tuned(testbed := FormulaTestbed(fp8_is_faster, noise=0.005), budget="1h")
    assert result.confirmed and result.passed and testbed.now() <= 3600
    # The SLO holds up to 80 requests, and up to 116 at 1.3 times the speed.
    assert result.gain.low < 116 / 80 - 1 < result.gain.high and result.gain.value == pytest.approx(0.45, abs=0.06)
    fresh = [bool(trial.settings) for trial in result.trials if trial.confirms]
    assert fresh in ([False, True] * 2, [False, True] * 3) and len(testbed.launches) == result.launches
    best = yaml.safe_load((tmp_path / "tuned/best.yaml").read_text())
    assert result.best.settings == {"server.quantize": "fp8"}  # The 8-bit cache was tried with it, and added nothing.
    assert best["server"]["quantize"] == "fp8" and best["load"]["concurrency"] == [result.best.capacity.concurrency]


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

    result = tuned(FormulaTestbed(needs_fp8), budget="1h")
    assert result.best is None and "quantize=fp8" in result.verdict and "could not be checked" in result.verdict
    assert not (tmp_path / "tuned/best.yaml").exists()


def test_a_signal_keeps_the_best_so_far_and_a_resume_goes_on(tuned):
    result = tuned(FormulaTestbed(lambda server, config: config.quantize and signal.raise_signal(signal.SIGINT)))
    assert (result.ended_by, result.signal, result.best.settings) == ("interrupt", signal.SIGINT, {})
    result = tuned(testbed := FormulaTestbed(fp8_is_faster), resume=True, max_launches=3)
    assert [config.quantize for config in testbed.launches] == ["fp8"]
    assert result.best.settings["server.quantize"] == "fp8"


def deployed():
    return yaml.safe_load(Path("tuned/best.yaml").read_text())


def overlapping(result):
    spans = [(trial.started_s, trial.started_s + trial.seconds, trial) for trial in result.trials if trial.engine]
    return [(one, other) for (_, ends, one), (begins, _, other) in combinations(spans, 2) if begins < ends - 1e-6]


def test_trials_share_the_given_gpus_and_the_winner_fills_them(tuned, capsys):
    testbed = FormulaTestbed(fp8_is_faster, gpus="h100:8")
    result = tuned(testbed, {"server.device_ids": "2,3,4,5", "load.price_per_hour": 8}, parallel=3)
    launched = [trial for trial in result.trials if trial.engine]
    gpus = {t.number: set(config.device_ids.split(",")) for t, config in zip(launched, testbed.launches, strict=False)}
    pairs = overlapping(result)
    assert pairs and set().union(*gpus.values()) <= set("2345") and len(gpus[1]) == 1
    assert not any(gpus[one.number] & gpus[other.number] or other.confirms or one.alone for one, other in pairs)
    assert max(sum(other is trial for _, other in pairs) for trial in launched) == 2
    assert result.confirmed and testbed.now() <= 1800 and "so this tune has room for about" in capsys.readouterr().out
    server, load = deployed()["server"], deployed()["load"]
    assert (server["replicas"], server["device_ids"], load["price_per_hour"]) == (4, "2,3,4,5", 8)


@pytest.mark.parametrize(("cores", "at_once"), [(2, 1), (7, 2), (64, 4)])
def test_the_cores_limit_how_many_trials_run_at_once(monkeypatch, cores, at_once):
    monkeypatch.setattr(pool, "_cores", lambda: cores)
    four = pool.Pool(tuple("0123"), named=True)
    assert (four.trials_at_once(None)[0], four.trials_at_once(3)[0]) == (at_once, 3)
    assert pool.Pool().trials_at_once(3)[0] == 1


def test_by_default_a_tune_takes_the_idle_gpus(tuned):
    testbed = FormulaTestbed(gpus="h100:4")
    testbed.idle_gpus = lambda config: testbed.gpus(config)[1:3]
    tuned(testbed, max_launches=4, parallel=4)
    assert {each for config in testbed.launches for each in config.device_ids.split(",")} == {"1", "2"}
    assert (deployed()["server"]["gpus"], deployed()["server"]["replicas"]) == (2, 2)


def test_an_image_is_pulled_while_trials_run_and_a_failed_pull_only_costs_its_engine(tuned):
    class Pulling(FormulaTestbed):
        def downloads(self, config, launch):
            return Downloads(image=None if launch.engine == "tgi" else f"the image of {launch.engine}")

        def prefetch(self, variant, deadline, reporter):
            self.sleep(100, deadline)
            if variant.run.server.engine == "sglang":
                raise LaunchError("no space left on device")

    result = tuned(Pulling(fp8_is_faster), {"server.engine": "auto"}, budget="15m")
    default, favourite = result.trials[:2]
    assert favourite.engine == "vllm" and favourite.started_s < default.seconds + 10
    assert {trial.engine for trial in result.trials} <= {"tgi", "vllm", "trtllm"} and result.passed
    assert [notice.code for notice in result.warnings] == ["not_fetched"]


def test_a_default_that_is_spelled_out_is_not_launched_again(tuned):
    given = {"matrix": {"server.num_shard": [1], "server.max_batch_tokens": [512]}}
    result = tuned(testbed := FormulaTestbed(), given, exact=True, budget="15m")
    [same] = [trial for trial in result.trials if trial.settings == {"server.num_shard": 1}]
    assert same.outcome == "pruned" and "same launch as the default" in same.reason
    assert not any(config.num_shard for config in testbed.launches)
    assert any(config.max_batch_tokens == 512 for config in testbed.launches)


def test_a_model_that_does_not_fit_gets_its_reference_from_shards(tuned):
    result = tuned(FormulaTestbed(fp8_is_faster, gpus="12g:4"), max_launches=4, parallel=1)
    default, reference = result.trials[:2]
    assert default.outcome == "pruned" and reference.is_reference and reference.gpus > 1
    assert result.passed and result.best.settings["server.quantize"] == "fp8"


@pytest.mark.parametrize(
    ("cause", "runs"),
    [
        ("memory", lambda config: (config.max_batch_tokens or 8192) <= 2048),
        ("memory", lambda config: (config.gpu_memory_fraction or 1) <= 0.85),
        ("kv_cache", lambda config: (config.max_batch_size or 1024) <= 256),
    ],
)
def test_a_lack_of_memory_is_repaired(tuned, cause, runs):
    def change(server, config):
        server.failure = None if runs(config) else LaunchError("out of memory", cause=cause)

    result = tuned(testbed := FormulaTestbed(change), exact=True, budget="25m")
    assert result.passed and "crashed, and this leaves more memory" in result.trials[1].why
    assert cause == "memory" or not any(config.gpu_memory_fraction for config in testbed.launches[:4])


def test_a_tune_gives_up_when_nothing_starts(tuned):
    failure = LaunchError("unknown architecture", cause="setup")
    result = tuned(FormulaTestbed(lambda server, config: setattr(server, "failure", failure)), budget="10h")
    assert result.ended_by == "search" and result.launches <= 8 and "without a crash" in result.verdict


def test_an_engine_without_fp8_does_not_keep_fp8_from_the_others(tuned):
    def change(server, config):
        server.speed *= {"vllm": 1.15, "sglang": 1.1, "trtllm": 1.25}.get(config.engine, 1)
        fp8_is_faster(server, config)

    best = tuned(FormulaTestbed(change), {"server.engine": "auto"}).best.settings
    assert (best["server.engine"], best["server.quantize"]) == ("vllm", "fp8")


@pytest.mark.parametrize(("row", "tried"), [('{"prompt": "Say it again."}', True), ('{"input_length": 64}', False)])
def test_speculation_is_tried_only_on_real_text(tuned, row, tried):
    Path("rows.jsonl").write_text(f"{row}\n" * 3)
    result = tuned(testbed := FormulaTestbed(), {"workload.dataset": "rows.jsonl"}, exact=True, max_launches=3)
    assert any(config.speculation for config in testbed.launches) == tried == ("does not pay" in result.verdict)


@pytest.mark.parametrize(
    "case", [{"server.speculation": "ngram"}, {"server.engine_args.speculative_config": '{"method": "ngram"}'}]
)
def test_speculation_that_the_user_lists_does_not_win_on_random_prompts(tuned, case):
    result = tuned(FormulaTestbed(), {"matrix.cases": [case]}, exact=True, max_launches=2)
    [listed] = [trial for trial in result.trials if trial.settings == case]
    assert listed.outcome == "pruned" and "only real text" in listed.reason.lower()


def serves_users(server, config):
    alone = server.stage

    def stage(run, step):
        found, seconds = alone(run, step._replace(load=StageLoad(round(step.load.users / config.replicas))))
        found.load = step.load
        return found, seconds

    server.stage = stage


@pytest.mark.parametrize(("users", "replicas", "confirmed"), [(200, 3, True), (1000, 13, False)])
def test_best_yaml_has_the_replicas_that_a_target_needs(tuned, users, replicas, confirmed):
    given = {"load.search": True, "load.target_users": users, "workload.turns": 2, "load.price_per_hour": 2}
    sizing = tuned(FormulaTestbed(serves_users, gpus="h100:4"), given, exact=True, budget="20m", parallel=2).sizing
    assert sizing.replicas == sizing.gpus == pytest.approx(replicas, rel=0.1)
    assert (sizing.confirmed, sizing.cost_per_hour) == (confirmed, 2 * sizing.gpus)
    assert deployed()["server"]["replicas"] == deployed()["server"]["gpus"] == sizing.replicas


@pytest.mark.parametrize("passes", [True, False])
def test_the_winner_goes_through_a_stress_test_within_the_budget(tuned, passes):
    def change(server, config):
        server.stress = lambda name: (Scenario(name, passes or name != "cancel", "Its slots were looked at."), 20)

    result = tuned(testbed := FormulaTestbed(change), exact=True, budget="25m")
    assert result.best.shown and result.passed == result.stress.passed == passes and testbed.now() <= 25 * 60
    assert result.stress.summary in result.verdict and len(testbed.launches) == result.launches
    assert ("Its slots were looked at." in result.verdict) != passes


@pytest.mark.parametrize("own", [None, 1000])
def test_the_queue_limit_that_a_spike_needs_is_deployed_unless_the_user_set_one(tuned, own):
    def change(server, config):
        passes, mend = (config.max_concurrent_requests or 1000) < 1000, {"server.max_concurrent_requests": 10}
        server.stress = lambda name: (Scenario(name, passes or name != "spike", "", settings=mend), 20)

    result = tuned(FormulaTestbed(change), {"server.max_concurrent_requests": own}, exact=True, budget="2h")
    limit = deployed()["server"]["max_concurrent_requests"]
    assert result.passed == (not own) and (limit == own if own else result.best.capacity.concurrency < limit < 1000)


def test_a_server_that_is_far_too_slow_does_not_use_up_the_budget(tuned):
    def change(server, config):
        server.speed *= 0.01 if config.quantize else 1

    slow = tuned(FormulaTestbed(change), max_launches=3).trials[1]
    assert slow.dropped and not slow.cut_short and slow.seconds < 300 and "far too slow" in slow.reason


@pytest.mark.parametrize(
    ("varied", "users", "replicas", "each"),
    [({"server.gpus": [2]}, 600, 3, 2), ({"server.device_ids": ["2,3"]}, 600, 3, 2), ({"server.gpus": [2]}, 20, 1, 1)],
)
def test_the_fleet_for_a_target_has_the_gpus_that_it_needs_and_no_more(tuned, varied, users, replicas, each):
    def change(server, config):
        server.speed *= 2.2 if config.gpus == 2 or config.device_ids else 1
        serves_users(server, config)

    given = {"matrix": varied, "load.search": True, "load.target_users": users, "workload.turns": 2}
    tuned(testbed := FormulaTestbed(change, gpus="h100:8"), given, exact=True, max_launches=2)
    launch = testbed.plan(expand(*load_config(Path("tuned/best.yaml"), {})))[0].launch
    assert (launch.replicas, launch.placement.count) == (replicas, each)


@pytest.mark.parametrize("given", [{"server.ports": {"80/tcp": 8123}}, {"server.environment.CUDA_VISIBLE_DEVICES": 1}])
def test_trials_that_would_share_a_port_or_a_gpu_do_not_overlap(tuned, given):
    result = tuned(FormulaTestbed(gpus="h100:4"), given, exact=True, max_launches=3, parallel=4)
    assert result.launches == 3 and not overlapping(result)


@pytest.mark.parametrize("taken", ["0", "01"])
def test_the_stress_test_keeps_off_gpus_that_something_else_has_taken(tuned, taken):
    def idle_gpus(config):
        return [gpu for gpu in testbed.gpus(config) if not (testbed.launches and gpu.number in taken)]

    testbed = FormulaTestbed(gpus="h100:2")
    testbed.idle_gpus = idle_gpus
    result = tuned(testbed, exact=True, budget="25m", parallel=1)
    assert not any(set(config.device_ids) & set(taken) for config in testbed.launches[1:])
    assert bool(result.stress) == (taken == "0")


def test_an_embedding_model_tries_batch_sizes_on_one_server(tuned):
    sizes = {"hidden_size": 384, "num_hidden_layers": 6, "num_attention_heads": 12, "max_position_embeddings": 512}
    Path("bert").mkdir()
    Path("bert/config.json").write_text(json.dumps({"architectures": ["BertModel"], "model_type": "bert", **sizes}))
    given = {"server.model": "./bert", "server.engine": "tei", "slo": ["latency.p95<3s"]}
    result = tuned(testbed := FormulaTestbed(), given, budget="20m")
    assert result.passed and len(testbed.launches) == result.launches < len(result.trials)
    assert any("workload.batch_size" in trial.settings for trial in result.trials)
