"""A preset fills in what nothing else says, and a saved run of it repeats exactly."""

import pytest

from tests.support import txi
from tests.support.scripted import Scripted
from txi_backend import InputError, benchmark
from txi_backend.config.given import check_for_task
from txi_backend.config.loading import load_config
from txi_backend.config.presets import PRESETS
from txi_backend.config.saving import config_yaml
from txi_backend.running.variants import check_variants, expand


def variant(preset, **settings):
    [found] = expand(*load_config(None, {"server.model": "m", "preset": preset, **settings}))
    return found


@pytest.fixture
def prompts(tmp_path):
    (path := tmp_path / "prompts.txt").write_text("Name a fish\n")
    return str(path)


@pytest.mark.parametrize("name", PRESETS)
def test_a_preset_is_valid(name):
    check_variants([found := variant(name)])
    check_for_task(found.run, "embed" if name == "embed" else "generate")


def test_anything_given_overrides_the_preset(prompts):
    run = variant("chat", **{"workload.turns": 2, "load.concurrency": 3, "slo": "ttft.p99<1s"}).run
    assert (run.workload.turns, run.workload.system_tokens, run.load.users) == (2, 1000, [3])
    assert run.slo == ["ttft.p99<1s"]
    assert variant("chat", **{"load.rate": 2}).run.load.users is None
    assert variant("rag", **{"workload.no_stream": True}).run.slo == ["latency.p95<32s", "error_rate<1%"]
    assert variant("rag", **{"workload.input_tokens": 64}).run.workload.shared_prefix_tokens == 0
    own = variant("chat", **{"workload.dataset": prompts}).run.workload
    assert (own.input_tokens, own.output_tokens, own.turns, own.think_time) == (None, None, "all", "exponential:10s")


@pytest.mark.parametrize("name", PRESETS)
def test_a_saved_config_repeats_the_run_whatever_was_overridden(name, tmp_path, prompts):
    defaults = {"workload.system_tokens": 0, "workload.output_tokens": None, "workload.api": None, "slo": []}
    for settings in ({}, defaults, {"workload.dataset": prompts}, {"load.search": True}):
        run = variant(name, **settings).run
        (saved := tmp_path / "saved.yaml").write_bytes(config_yaml(run))
        assert expand(*load_config(saved))[0].run.model_dump() == run.model_dump()


def test_a_wrong_preset_is_refused_with_the_right_ones():
    with pytest.raises(InputError, match="choose from chat, rag, agent, summarize, embed"):
        variant("chatt")
    with pytest.raises(InputError, match="use --preset embed"):
        check_for_task(variant("rag").run, "embed")


def test_a_preset_runs_from_python_and_from_the_command_line(tmp_path):
    with Scripted(api="tei") as server:
        report = benchmark(server.url, preset="embed", requests=2)
    assert report.config["slo"] == ["latency.p95<500ms", "error_rate<1%"]
    assert [stage.load.concurrency for stage in report.stages] == [1, 8] and len(server.calls[-1].json["inputs"]) == 16
    with Scripted(api="openai", itl_ms=0) as server:
        done = txi("bench", "--url", server.url, "--preset", "rag", "--requests", 1, "--concurrency", 1, cwd=tmp_path)
    assert 200 <= server.calls[-1].json["max_tokens"] <= 300 and "speculative" in done.stdout


@pytest.mark.parametrize(
    "settings",
    [
        {"server.speculate": 3},
        {"server.engine_args": {"speculative-config": "{}"}},
        {"server.engine_args": ["--spec-type", "ngram-mod"]},
        {"server.engine_args": ["-md", "small.gguf"]},
    ],
)
def test_speculation_on_random_prompts_is_warned_of(settings, prompts):
    assert [notice.code for notice in variant(None, **settings).notices] == ["speculation_on_random_prompts"]
    assert not variant(None, **settings, **{"workload.dataset": prompts}).notices
    assert not variant("rag", **{"server.engine_args": ["--special"]}).notices
