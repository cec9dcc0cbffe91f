"""The one runner: it resumes, and refuses unused options before it launches."""

import json

import pytest

from tests.support import txi
from tests.support.models import model_folder
from txi_backend import InputError, ServerConfig, benchmark, benchmark_matrix
from txi_backend.config.loading import load_config
from txi_backend.running import live, server_groups
from txi_backend.running.folder import open_results
from txi_backend.running.variants import check_variants, expand


def test_a_matrix_of_100_numbers_its_folders_with_three_digits(tmp_path):
    variants = expand({"server": {"url": "http://127.0.0.1:1"}, "matrix": {"workload.seed": list(range(100))}})
    with pytest.raises(KeyboardInterrupt), open_results(tmp_path, variants, {}, kept=False):
        raise KeyboardInterrupt
    with open_results(tmp_path, variants, {}, resume=True, kept=False) as (_, trials):
        assert [trials[index].folder.name for index in (0, 99)] == ["001-seed-0", "100-seed-99"]


@pytest.mark.parametrize(
    ("load", "said"),
    [
        ({"arrival": "constant"}, "--arrival has no effect.*add --rate"),
        ({"rate": 1, "burstiness": 0.5}, "--burstiness has no effect.*add --arrival bursty"),
        ({"stop_at": "both", "requests": 5}, "stop_at has no effect.*--duration"),
        ({"search_by": "rate"}, "search_by has no effect.*add --search"),
    ],
)
def test_an_unused_load_option_is_refused_unless_it_was_saved_or_is_resumed(load, said, tmp_path):
    tree, saved = {"server": {"model": "m"}, "load": load}, tmp_path / "saved.json"
    with pytest.raises(InputError, match=said):
        benchmark("m", **load)
    with pytest.raises(InputError, match=said):
        benchmark_matrix(tree | {"matrix": {"workload.seed": [1, 2]}})
    check_variants(expand(tree), resume=True)

    saved.write_text(json.dumps({"format": 1} | tree))
    check_variants(variants := expand(*load_config(saved)))
    assert [notice.code for notice in variants[0].notices] == ["ignored_setting"]
    with pytest.raises(InputError, match=said):
        check_variants(expand(*load_config(saved, {f"load.{name}": value for name, value in load.items()})))


def test_an_option_that_some_variant_uses_is_fine():
    load, matrix = {"rate": 1, "burstiness": 0.5}, {"load.arrival": ["constant", "bursty"]}
    check_variants(variants := expand({"server": {"model": "m"}, "load": load, "matrix": matrix}))
    assert [variant.notices for variant in variants] == [(), ()]


@pytest.mark.parametrize(
    ("task", "settings", "said"),
    [
        ("generate", {"batch_size": 4}, "drop --batch-size"),
        ("generate", {"no_stream": True, "slo": "ttft.p99<1s"}, "needs streamed tokens"),
        ("embed", {"temperature": 0.7, "top_k": 5}, "drop --temperature and --top-k"),
        ("embed", {"output_tokens": 5}, "drop --output-tokens"),
        ("embed", {"slo": "ttft.p99<1s"}, "put the limit on latency"),
    ],
)
def test_an_option_that_the_model_cannot_use_is_refused_before_the_launch(task, settings, said, model, monkeypatch):
    monkeypatch.setattr(live, "connected", lambda *args, **options: pytest.fail("a server was launched"))
    with pytest.raises(InputError, match=said):
        benchmark(ServerConfig(model=model, task=task), **settings)


def test_a_matrix_over_tasks_gives_each_option_to_the_models_that_use_it(model):
    tree = {"server": {"model": model}, "workload": {"batch_size": 4, "temperature": 0.7}}
    groups = server_groups.plan_servers(expand(tree | {"matrix": {"server.task": ["generate", "embed"]}}))
    assert [group.error for group in groups] == [None, None]
    workloads = [variant.run_for(variant.model.job).workload for group in groups for variant in group.variants]
    assert [(workload.batch_size, workload.temperature) for workload in workloads] == [(None, 0.7), (4, 0)]


def test_plan_refuses_unused_options_too(model):
    for flags, said in (["--arrival", "bursty"], "add --rate"), (["--task", "embed", "--top-k", 5], "drop --top-k"):
        done = txi("plan", model, *flags)
        assert (done.returncode, said in done.stderr) == (2, True)


def test_help_has_panels_and_examples():
    text = txi("bench", "--help").stdout
    marks = [
        "Examples:",
        "Server:",
        "--engine NAME",
        "Workload:",
        "--dataset FILE",
        "Load:",
        "Analysis:",
        "--slo LIMIT",
    ]
    assert [text.index(mark) for mark in marks] == sorted(text.index(mark) for mark in marks)


@pytest.fixture
def model(tmp_path):
    return model_folder(tmp_path / "model")
