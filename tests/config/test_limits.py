"""A count or a size that no run could use is refused before anything starts."""

import pytest

from txi_backend.config.given import given_run
from txi_backend.config.limits import LIMITS
from txi_backend.config.run import LoadConfig, RunConfig, WorkloadConfig
from txi_backend.errors import InputError
from txi_backend.measuring.load import planned

SERVER = {"server": {"model": "m"}}


@pytest.mark.parametrize(("section", "name"), [(section, name) for section in LIMITS for name in LIMITS[section]])
def test_a_value_above_its_limit_is_refused_but_a_stored_one_opens(section, name):
    tree = {"server": {"model": "m", "runtime": "kubernetes"}, "workload": {"dataset": "trace.jsonl"}}
    tree[section] = {**tree.get(section, {}), name: LIMITS[section][name] + 1}
    with pytest.raises(InputError, match=rf"{section}\.{name} is .*the limit is {LIMITS[section][name]:,}"):
        given_run(tree)
    assert getattr(getattr(RunConfig(**tree), section), name)


def test_every_number_of_the_load_and_the_workload_has_a_limit():
    bounded_by_their_type = {"turns", "think_time", "top_p", "max_error_rate"}
    no_sizes = {"seed", "temperature", "price_per_hour"}
    for section, config in (("load", LoadConfig), ("workload", WorkloadConfig)):
        schemas = {name: str(schema) for name, schema in config.model_json_schema()["properties"].items()}
        numbers = {name for name, schema in schemas.items() if "'integer'" in schema or "'number'" in schema}
        assert numbers - bounded_by_their_type - no_sizes == LIMITS[section].keys()


@pytest.mark.parametrize(
    ("tree", "message"),
    [
        ({"load": {"users": "8,100000000"}}, "load.users is 100,000,000"),
        ({"load": {"rate": 1e300}}, "load.rate is more than"),
        ({"workload": {"output_tokens": "normal:100,9000000"}}, "output_tokens is 36,000,100"),
        ({"workload": {"input_tokens": f"normal:{'9' * 400},1"}}, "not a token length"),
        ({"load": {"concurrency": list(range(1, 102)), "repeats": 100}}, "10,100 stages"),
    ],
)
def test_lists_distributions_and_their_products_are_limited_too(tree, message):
    with pytest.raises(InputError, match=message):
        given_run(SERVER | tree)


@pytest.mark.parametrize(
    ("workload", "load", "advice"),
    [
        ({}, {"workers": 500}, "--workers"),
        ({"turns": 1000, "think_time": 10}, {"users": 100_000}, "--users, --turns"),
        ({"turns": 50, "think_time": 600}, {"rate": 5000}, "--rate, --turns"),
        ({"input_tokens": 1_000_000}, {"concurrency": 5000}, "--concurrency"),
        ({"input_tokens": 100_000, "batch_size": 50_000}, {}, "--batch-size"),
        ({"input_tokens": 100_000}, {"concurrency": "unlimited", "requests": 100_000}, "--concurrency"),
        ({"turns": 8, "think_time": 20}, {"users": 100_000, "workers": 8}, None),
        ({"input_tokens": 1_000_000}, {"concurrency": 5000, "requests": 10}, None),
    ],
)
def test_a_load_that_cannot_fit_in_memory_is_refused(monkeypatch, workload, load, advice):
    monkeypatch.setattr(planned, "memory_limit", lambda processes: 8e9)
    run = given_run(SERVER | {"workload": workload, "load": load})
    if advice:
        with pytest.raises(InputError, match=rf"allows 8\.0 GB; lower .*{advice}"):
            planned.check_memory(run)
    else:
        planned.check_memory(run)


def test_a_rate_of_conversations_is_described_as_one():
    text = planned.describe_load(given_run(SERVER | {"preset": "chat", "load": {"rate": [2, 5]}}))
    assert text.startswith("2 conversations/s, 5 conversations/s") and text.endswith("about 8, 20 requests/s")
    assert planned.describe_load(given_run(SERVER | {"preset": "rag", "load": {"rate": 2}})) == "2 requests/s"
