"""What is read from an engine's metrics: each request once, and each counter within one process."""

import pytest

from txi_backend.config.run import RunConfig
from txi_backend.measuring.figures.counters import growth
from txi_backend.measuring.figures.resources import add_cache_hits, pool_cache_hits
from txi_backend.measuring.figures.speculation import pooled_speculation, speculation_of
from txi_backend.measuring.store.records import Sample, StageLoad
from txi_backend.measuring.store.results import ClientFacts, Requests, Speculation, Stage, Tokens
from txi_backend.protocols import prometheus


def sample(time_s, page):
    series = prometheus.read_series(page.encode())
    return Sample(0, time_s, engine=prometheus.figures(series) | prometheus.context(series))


@pytest.mark.parametrize(
    ("lines", "running"),
    [
        ({f'tp_rank="{k}",moe_ep_rank="{k}"': 2 for k in range(4)}, 2),
        ({'tp_rank="0"': 0, 'tp_rank="1"': 2}, 2),
        ({f'dp_rank="{k // 2}",tp_rank="{k}"': 2 + k // 2 for k in range(4)}, 5),
        ({'priority=""': 5, 'priority="1"': 2, 'priority="7"': 3}, 5),
        ({'priority="1"': 2, 'priority="7"': 3}, 5),
        ({f'dp_rank="{k}",priority="{level}"': 2 for k in (0, 1) for level in ("", "1")}, 4),
        ({'model_name="m"': 5, 'engine="0",model_name="m"': 2, 'engine="1",model_name="m"': 3}, 5),
        ({'engine="0"': 2, 'engine="1"': 2}, 4),
    ],
)
def test_each_request_counts_once(lines, running):
    page = "".join(f"sglang:num_running_reqs{{{labels}}} {value}\n" for labels, value in lines.items())
    assert sample(0, page).engine["batch_size"] == running


def vllm(hits, queries=None, started=None, work=None):
    rows = {"vllm:prefix_cache_hits_total": hits, "vllm:prefix_cache_queries_total": queries}
    rows |= {"process_start_time_seconds": started, "vllm:prompt_tokens_total": work}
    return "".join(f"{name} {value}\n" for name, value in rows.items() if value is not None)


@pytest.mark.parametrize(
    ("pages", "hits"),
    [
        ([vllm(10), vllm(30), vllm(70)], 60),
        ([vllm(10, started=1), vllm(500, started=2), vllm(15, started=1), vllm(507, started=2)], 12),
        ([vllm(10, started=1), vllm(500, started=2)], 0),
        ([vllm(10), vllm(500), vllm(10), vllm(500)], 0),
        ([vllm(10, work=900), vllm(500, work=800)], 0),
        ([vllm(10), vllm(900_000)], 0),
        ([vllm(10, started=1), vllm(30, started=1), vllm(50, started=2), vllm(55, started=2)], 25),
    ],
    ids=["one", "replicas", "each once", "nameless", "another counter falls", "more than was sent", "a restart"],
)
def test_readings_of_different_processes_are_not_subtracted(pages, hits):
    assert growth([sample(*each) for each in enumerate(pages)], 10_000)["prefix_cache_hits"] == hits


def with_hits(pages, **fields):
    stage = Stage(StageLoad(), requests=Requests(10), tokens=Tokens(input=1000), **fields)
    add_cache_hits(stage, [sample(*each) for each in enumerate(pages)])
    return stage


SGLANG = 'sglang:prompt_tokens_total {}\nsglang:cached_tokens_total{{cache_source="device"}} {}\n'


@pytest.mark.parametrize(
    ("pages", "share"),
    [
        ([vllm(50, 100), vllm(650, 1100)], 0.6),
        ([vllm(0, 100), vllm(0, 1100)], 0),
        ([vllm(0, 0, work=5), vllm(0, 0, work=1005)], 0),
        ([vllm(0), vllm(400)], 0.4),
        ([SGLANG.format(100, 0), SGLANG.format(1100, 700)], 0.7),
        (["sglang:prompt_tokens_total 100\n", "sglang:prompt_tokens_total 1100\n"], 0),
        ([vllm(0, 100), vllm(800_000, 900_000)], None),
        (["tgi_request_count 1\n", "tgi_request_count 11\n"], None),
    ],
)
def test_the_hit_share_comes_from_the_metrics_where_replies_have_none(pages, share):
    assert with_hits(pages).cache.hit_share == share


def test_the_misses_of_a_steady_stages_opening_are_left_out():
    pages = [vllm(0, 0), vllm(0, 1000), vllm(900, 2000)]
    stage, pooled = with_hits(pages, method="steady", client=ClientFacts(window_s=(1, 2))), Stage(StageLoad())
    pool_cache_hits(pooled, [stage, with_hits(pages)])
    assert (stage.cache.hit_share, pooled.cache.hit_share) == (0.9, pytest.approx((0.9 + 0.45) / 2))


def speculating(*pages, config=None, accepted=None, **fields):
    stage = Stage(StageLoad(), requests=Requests(10), **fields)
    run = RunConfig.model_validate({"server": {"model": "m", **(config or {})}})
    found = speculation_of(stage, accepted, [sample(*each) for each in enumerate(pages)], run)
    return found and found.accepted_length


@pytest.mark.parametrize(
    ("page", "readings", "length"),
    [
        (
            "vllm:spec_decode_num_drafts_total {}\nvllm:spec_decode_num_accepted_tokens_total {}",
            [(5, 1), (15, 16)],
            2.5,
        ),
        ("vllm:spec_decode_num_drafts_total {}\nvllm:generation_tokens_total {}", [(0, 1), (0, 99)], 1),
        ("sglang:spec_verify_calls_total {}\nsglang:generation_tokens_total {}", [(5, 6), (15, 36)], 3),
        ("sglang:spec_accept_length {}", [(0,), (2,), (3,)], 2.5),
        ("sglang:spec_accept_length {}", [(0,), (0,)], None),
        ("tgi_request_skipped_tokens_count {}\ntgi_request_skipped_tokens_sum {}", [(5, 1), (15, 6)], 1.5),
        ("tgi_request_skipped_tokens_count {}\ntgi_request_skipped_tokens_sum {}", [(5, 0), (15, 0)], None),
    ],
)
def test_the_accepted_length_is_that_of_the_stage_alone(page, readings, length):
    assert speculating(*(page.format(*each) for each in readings)) == length


def test_the_accepted_length_of_llamacpp_comes_from_its_replies():
    assert speculating(tokens=Tokens(output=110), accepted=75) == 4
    assert speculating(tokens=Tokens(output=110), accepted=0, config={"speculation": "ngram"}) == 1
    assert speculating(tokens=Tokens(output=110), accepted=0) is None
    stages = [Stage(StageLoad(), tokens=Tokens(output=60), speculation=Speculation(each)) for each in (2, 6)]
    assert pooled_speculation(stages) == Speculation(3)
