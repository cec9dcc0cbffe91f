"""The one runner: it takes variants from a generator, resumes, and refuses unused options before it launches."""

import json

import pytest

from tests.support import txi
from tests.support.models import model_folder
from tests.support.scripted import Scripted
from txi_backend import InputError, ServerConfig, benchmark, benchmark_matrix
from txi_backend.api.run import run_variants
from txi_backend.config.loading import load_config
from txi_backend.core.types import Reporter
from txi_backend.running import server_groups
from txi_backend.running.folder import open_results
from txi_backend.running.variants import Variant, check_variants, expand

QUICK = {"requests": 2, "concurrency": 1, "warmup": 0}


def double_until_20_tokens(url, out, **options):
    """Each variant's reply length comes from the tokens that the last one measured."""
    finished = []

    def variants():
        tokens = 3
        while tokens < 20:
            [plain] = expand({"server": {"url": url}, "load": QUICK, "workload": {"output_tokens": tokens}})
            yield Variant({"workload.output_tokens": tokens}, plain.run)
            tokens = finished[-1].report.stages[0].tokens.output

    with open_results(out, [], {}, **options) as results:
        run_variants(variants(), results, Reporter(), finished.append)
    return [trial.folder.name for trial in finished]


def test_a_generator_chooses_each_variant_from_the_results_so_far_and_resumes(tmp_path, monkeypatch):
    connections, connect = [], server_groups.connected
    monkeypatch.setattr(server_groups, "connected", lambda *a, **k: connections.append(a) or connect(*a, **k))
    names = ["01-output_tokens-3", "02-output_tokens-6", "03-output_tokens-12"]
    with Scripted() as server:
        assert double_until_20_tokens(server.url, tmp_path) == names
        assert len(connections) == 1
        assert sorted(path.name for path in tmp_path.iterdir() if path.is_dir()) == names
        assert (tmp_path / "report.html").exists()
        calls = len(server.calls)
        assert double_until_20_tokens(server.url, tmp_path, resume=True) == names
        assert len(server.calls) == calls


def test_a_matrix_of_100_numbers_its_folders_with_three_digits(tmp_path):
    variants = expand({"server": {"url": "http://127.0.0.1:1"}, "matrix": {"workload.seed": list(range(100))}})
    with pytest.raises(KeyboardInterrupt), open_results(tmp_path, variants, {}, kept=False):
        raise KeyboardInterrupt
    with open_results(tmp_path, variants, {}, resume=True, kept=False) as results:
        assert [results.trials[index].folder.name for index in (0, 99)] == ["001-seed-0", "100-seed-99"]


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
    monkeypatch.setattr(server_groups, "connected", lambda *args, **options: pytest.fail("a server was launched"))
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
