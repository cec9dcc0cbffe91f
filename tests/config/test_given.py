"""A load setting is used, warned about or refused. None is dropped or misread in silence."""

import json

import pytest

from txi_backend import InputError, benchmark
from txi_backend.config.loading import load_config
from txi_backend.config.run import RunConfig
from txi_backend.running.variants import expand


def variant(slo="ttft.p99<1s", **load):
    return expand({"server": {"model": "m"}, "load": load, "slo": slo})[0]


def test_a_search_with_a_rate_searches_by_rate():
    found = variant(search=True, rate=5, concurrency=8)
    assert (found.run.load.search_by, found.notices) == ("rate", ())


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"search": True, "rate": 5, "search_by": "concurrency"}, "drop --rate"),
        ({"max_error_rate": 1}, "1% or 100%"),
        ({"max_error_rate": "1"}, "1% or 100%"),
        ({"max_error_rate": 5}, "like 5%"),
        ({"slo": "error_rate<1"}, "1% or 100%"),
        ({"slo": "errors<=1.0"}, "1% or 100%"),
        ({"pods": 2}, "--pods needs"),
    ],
)
def test_what_would_be_misread_is_refused_before_any_launch(settings, said):
    with pytest.raises(InputError, match=said):
        variant(**settings)
    with pytest.raises(InputError, match=said):
        benchmark("m", **{"slo": "ttft.p99<1s"} | settings)


@pytest.mark.parametrize(
    ("load", "said"),
    [
        ({"search": True, "concurrency": "2,16,32"}, "does not use 16, 32"),
        ({"search": True, "rate": "1,2.5"}, "does not use 2.5"),
        ({"search_by": "rate"}, "add --search"),
        ({"arrival": "constant"}, "add --rate"),
        ({"rate": 1, "burstiness": 0.5}, "add --arrival bursty"),
        ({"stop_at": "both", "requests": 5}, "stop_at has no effect"),
    ],
)
def test_a_setting_without_effect_is_named(load, said):
    [notice] = variant(**load).notices
    assert said in notice.message


def test_what_the_first_release_saved_still_opens_and_repeats(tmp_path):
    saved = {"server": {"model": "m"}, "load": {"max_error_rate": 1.0}, "slo": ["error_rate<1"]}
    RunConfig(**saved | {"load": {"search": True, "rate": [5.0], "search_by": "concurrency", "pods": 2}})
    (tmp_path / "report.json").write_text('{"format": 1, "valid": true, "stages": []}')
    (tmp_path / "config.yaml").write_text(json.dumps(saved))
    run = expand(*load_config(tmp_path / "config.yaml"))[0].run
    assert (run.load.max_error_rate, run.objectives[0].limit) == (1, 1)


def test_a_saved_setting_is_dropped_only_if_the_command_line_gives_it_no_use(tmp_path):
    saved = tmp_path / "saved.json"
    saved.write_text(
        json.dumps({"format": 1, "server": {"model": "m"}, "load": {"arrival": "bursty", "burstiness": 0.5}})
    )
    [idle], [used] = expand(*load_config(saved)), expand(*load_config(saved, {"load.rate": 2}))
    assert (len(idle.notices), idle.unused, used.notices, used.run.load.burstiness) == (2, (), (), 0.5)
    assert {each.run.load.arrival for each in expand(*load_config(saved, axes={"load.rate": [1, 2]}))} == {"bursty"}
