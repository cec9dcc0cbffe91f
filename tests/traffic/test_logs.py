"""What an import says of a log, and what a server then gets."""

import json
import random
import re

import pytest
import yaml

from tests.traffic.production import START, WORDS, call, conversations, held, production_share, spoken, trace, write
from txi_backend import InputError, import_traffic
from txi_backend.traffic import window


@pytest.fixture
def imported(tmp_path):
    def run(rows, **options):
        return import_traffic(write(tmp_path / "log.jsonl", rows), tmp_path / "out", **options)

    run.folder = tmp_path / "out"
    run.config = lambda: yaml.safe_load((run.folder / "config.yaml").read_text())
    return run


def lengths(rows):
    return sorted((row["prompt_tokens"], row["completion_tokens"]) for row in rows)


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        *((shape, {}) for shape in ("chat", "template", "retrieval", "regenerate", "sliding", "reasoning")),
        ("chat", {"sessions": False}),
        ("regenerate", {"sessions": False}),
    ],
)
def test_a_cache_gets_the_same_hits_as_in_production(imported, shape, options):
    calls = conversations(shape, **options)
    traffic, truth = imported(random.Random(0).sample(calls, len(calls))), production_share(calls)
    cache, records = held(imported.folder)
    assert sorted((record.input_tokens, record.output_tokens) for record in records) == lengths(calls)
    assert traffic.ideal_share == pytest.approx(truth, abs=0.02)
    assert cache.share == pytest.approx(truth, abs=0.04)
    assert sum(record.ideal_cached_tokens for record in records) / cache.tokens == pytest.approx(cache.share, abs=0.01)


@pytest.mark.parametrize("shape", ["chat", "template", "retrieval"])
def test_more_copies_get_no_more_hits(imported, shape):
    imported(conversations(shape, count=12))
    assert held(imported.folder, 4, replayed=False)[0].share == pytest.approx(held(imported.folder)[0].share, abs=0.005)


@pytest.mark.parametrize("sessions", [True, False])
def test_conversations_are_found_with_or_without_ids(imported, sessions):
    calls = conversations(think_s=7, sessions=sessions)
    found = imported(calls).conversations
    assert (found.count, found.turns.mean, found.turns.max) == (40, len(calls) / 40, 5)
    assert (found.think_s.p50, found.think_s.max) == (7, 7)
    assert {row.get("delay") for row in trace(imported.folder)} == {None, 7000}


def test_the_folder_holds_no_word_and_no_id(imported):
    tools = {"model_parameters": {"tools": [{"type": "function", "function": {"name": WORDS[5]}}]}}
    calls = [each | tools for each in conversations(count=10)]
    assert imported(calls).tools_share == 1
    first = trace(imported.folder)
    for file in imported.folder.iterdir():
        assert not re.search(rb"zqxj|example\.com\"|log\.jsonl|call-\d", file.read_bytes()), file
    assert all(isinstance(value, int | list) for row in first for key, value in row.items() if key != "window")
    imported(calls)
    blocks = [{block for row in rows for block in row["hash_ids"]} for rows in (first, trace(imported.folder))]
    assert blocks[0] and len(blocks[0]) == len(blocks[1]) and blocks[0].isdisjoint(blocks[1])


@pytest.mark.parametrize("shape", ["chat", "retrieval"])
def test_kept_text_is_sent_with_one_request_for_each_call(imported, shape):
    calls = conversations(shape, count=10)[3:]
    assert imported(calls, keep_text=True).keeps_text
    assert trace(imported.folder)[0]["messages"][:-1] == calls[0]["messages"]
    assert sorted((record.input_tokens, record.output_tokens) for record in held(imported.folder)[1]) == lengths(calls)
    file = imported.folder / "trace.jsonl"
    assert "example.com" not in file.read_text() and not file.stat().st_mode & 0o077


def test_a_log_without_text_shares_what_its_sessions_and_cache_hits_show(imported):
    calls = conversations()
    truth, bare = production_share(calls), [{**each, "messages": None, "response": None} for each in calls]
    assert truth - 0.25 < imported(bare).ideal_share < truth  # It cannot know of the system prompts.
    usage = {"metadata": {"usage_object": {"prompt_tokens_details": {"cached_tokens": 60}}}}
    traffic = imported([call(k, 100, **usage) for k in range(100)])
    assert (traffic.hit_share, traffic.ideal_share) == (0.6, 0.6)
    assert held(imported.folder)[0].share == pytest.approx(0.6, abs=0.02)
    assert "holds no prompts" in traffic.notes[0]


def test_a_log_on_one_line_or_with_some_text_cut_shares_as_much(imported, tmp_path):
    calls = conversations(count=12)
    (tmp_path / "array.json").write_text(json.dumps(calls))
    share = imported(calls).ideal_share
    assert import_traffic(tmp_path / "array.json").ideal_share == share
    hidden = {"messages": [{"role": "user", "content": "redacted-by-litellm"}]}
    traffic = imported([each | hidden if len(each["messages"]) > 5 else each for each in calls])
    assert traffic.ideal_share == pytest.approx(share, abs=0.01) and "hid or cut the text" in traffic.notes[0]
    assert held(imported.folder)[0].share == pytest.approx(share, abs=0.04)


def test_a_session_of_unrelated_lengths_shares_nothing(imported):
    rng = random.Random(0)
    traffic = imported([call(k, rng.randint(100, 900), trace_id=f"user-{k % 5}") for k in range(100)])
    assert traffic.ideal_share is None and traffic.conversations.count == 5
    assert held(imported.folder)[0].share < 0.01


def test_calls_side_by_side_in_a_session_stay_side_by_side(imported):
    imported([call(k // 3 * 10 + k % 3 / 10, trace_id="agent") for k in range(3)])
    assert [row["session_id"] for row in trace(imported.folder)] == [1, 2, 3]


def hour_with_a_peak():
    return [call(k * 10 + 0.25) for k in range(360)] + [call(1800 + k / 2, 500) for k in range(600)]


def test_the_busiest_window_is_the_workload_and_the_target(imported):
    traffic = imported(hour_with_a_peak())
    assert (traffic.requests, traffic.started_at, traffic.input_tokens.p95) == (960, START + 0.25, 500)
    assert (traffic.rate.mean, traffic.rate.peak) == (pytest.approx(960 / 3600, rel=0.01), 2.1)
    assert traffic.window.offset_s == pytest.approx(1800, abs=1) and len(trace(imported.folder)) == 630
    config = imported.config()
    assert (config["server"], config["search"]["target_rate"]) == ({"model": "acme/chat-8b"}, 2.1)


@pytest.mark.parametrize(
    ("named", "requests"),
    [
        ("all", 960),
        ("1m", 126),
        ("2026-05-04T14:00..2026-05-04T14:10", 60),
        ("2026-05-04 16:25+02:00+10m", 660),
        ("2026-05-04T16:50+02:00", 30),
        ("50m..2h", 60),
    ],
)
def test_the_user_can_name_a_window(imported, named, requests):
    traffic = imported(hour_with_a_peak(), window=named)
    assert traffic.window.requests == len(trace(imported.folder)) == requests
    assert imported.config()["search"]["target_rate"] == pytest.approx(traffic.window.rate, rel=0.001)


def test_a_dense_window_is_shortened_and_keeps_its_rate(imported, monkeypatch):
    monkeypatch.setattr(window, "USUAL_REQUESTS", 200)
    traffic = imported(hour_with_a_peak())
    assert (traffic.window.requests, traffic.window.rate) == (200, pytest.approx(2.1, rel=0.02))


def test_a_replay_sends_the_window_and_a_search_whole_conversations(imported):
    calls = conversations(count=90, seconds=900, think_s=40)
    traffic = imported(calls, window="2026-05-04T14:05+5m")
    assert lengths(each for each in calls if 300 <= each["startTime"] - START < 600) == sorted(
        (record.input_tokens, record.output_tokens) for record in held(imported.folder)[1]
    )
    whole = [each for each in calls if 30 <= int(each["trace_id"].partition("-")[2]) < 60]
    cache, records = held(imported.folder, replayed=False)
    assert sorted((record.input_tokens, record.output_tokens) for record in records) == lengths(whole)
    assert cache.share == pytest.approx(traffic.ideal_share, abs=0.04)


def test_sessions_that_outlast_the_window_still_give_a_search_its_requests(imported):
    imported([call(k * 2, 100 + 30 * k, trace_id=f"agent-{k % 4}") for k in range(600)], window="10m+5m")
    assert len(held(imported.folder, replayed=False)[1]) == 150


def test_bursts_are_kept_and_rounded_times_make_none(imported):
    rng, times = random.Random(0), [0.0]
    for _ in range(2000):
        times.append(times[-1] + rng.gammavariate(0.2, 0.5))
    assert imported(map(call, times)).burstiness == pytest.approx(0.25, abs=0.08)
    assert imported.config()["search"]["arrival"] == "bursty"
    assert imported([call(int(rng.uniform(0, 100))) for _ in range(2000)]).burstiness == pytest.approx(1, abs=0.35)
    assert "arrival" not in imported.config()["search"]
    assert len({row["timestamp_ms"] for row in trace(imported.folder)}) > 1900


def test_rows_that_never_reached_the_model_are_counted(imported):
    rows = [call(k) for k in range(10)]
    others = [call(3, status="failure"), call(4, cache_hit=True), call(5, model="gpt-4o"), rows[0]]
    traffic = imported(rows + others)
    assert (traffic.requests, traffic.left_out, len(traffic.left_out_by_reason)) == (10, 4, 4)
    assert json.loads((imported.folder / "traffic.json").read_text())["left_out"] == 4


def test_the_model_is_chosen_by_the_whole_log(imported, monkeypatch):
    monkeypatch.setattr("txi_backend.measuring.workloads.rows._MODEL_ROWS", 3)
    rows = [call(k, model="old" if k < 5 else "new" if k < 18 else "rare") for k in range(20)]
    assert (imported(rows).model, imported(rows, model="rare").requests) == ("new", 2)
    assert "server" not in imported.config()
    with pytest.raises(InputError, match=r"no request went to acme/x; give --model one of new \(13\), old \(5\)"):
        imported(rows, model="acme/x")
    assert imported(rows[:5], model="acme/x").requests == 5
    assert imported.config()["server"] == {"model": "acme/x"}


def test_a_table_gives_the_answered_rows_of_its_main_model(tmp_path):
    rows = [f"{k},{'small' if k % 4 else 'large'},{100 if k % 10 else 9000},{k % 10}\n" for k in range(100)]
    (tmp_path / "trace.csv").write_text("".join(["Timestamp,Model,Request tokens,Response tokens\n", *rows]))
    traffic = import_traffic(tmp_path / "trace.csv")
    assert (traffic.model, traffic.requests, traffic.input_tokens.max) == ("small", 70, 100)
    assert traffic.left_out_by_reason == {"for other models": 25, "with 0 output tokens": 5}


def test_embeddings_keep_their_batches(imported):
    rows = [call(k, 120, 0, call_type="aembedding", messages=["one", "two", "three"]) for k in range(10)]
    traffic = imported(rows)
    assert traffic.output_tokens is None and imported.config()["workload"] == {
        "dataset": "trace.jsonl",
        "batch_size": 3,
    }
    assert [row["input_length"] for row in trace(imported.folder)] == [40] * 30


def test_an_imported_trace_imports_to_the_same(imported, tmp_path):
    first, second = imported(conversations()), import_traffic(imported.folder / "trace.jsonl")
    assert (second.requests, second.input_tokens) == (first.requests, first.input_tokens)
    assert second.ideal_share == pytest.approx(first.ideal_share, abs=0.02)
    with pytest.raises(InputError, match="replaced by its own import"):
        import_traffic(imported.folder / "trace.jsonl", imported.folder)


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([], {}, "it is empty"),
        ([call(1)], {}, "only one call"),
        ([call(1, status="failure")], {}, r"left out \(1 that failed"),
        ([{"prompt": "Hi"}], {}, "has no times.*--column time=FIELD"),
        ([{"colour": "red"}], {}, "LiteLLM.*--column"),
        ([call(1), call(2, "many")], {}, "line 2"),
        ([call(1), call(2, startTime="1970-01-01 00:00:00"), call(3)], {}, "line 2: its time is decades before"),
        ([call(1), call(2)], {"window": "lunch"}, "is not a span of time"),
        ([call(1), call(2)], {"window": "2h..1h"}, "is not a span of time"),
        ([call(1), call(2)], {"window": "2020-01-01"}, "it runs from 2026-05-04 14:00:01 UTC"),
        ([call(1), call(2)], {"duration": "5m"}, "give --window 5m"),
    ],
)
def test_a_refusal_names_its_cause_and_writes_nothing(imported, rows, options, message):
    with pytest.raises(InputError, match=message):
        imported(rows, **options)
    assert not imported.folder.exists()


def test_a_users_own_config_is_not_replaced(imported):
    imported.folder.mkdir()
    (imported.folder / "config.yaml").write_text("mine")
    with pytest.raises(InputError, match="would be lost"):
        imported([spoken(k, [{"role": "user", "content": "Hi"}], "Hello") for k in range(2)])
    assert (imported.folder / "config.yaml").read_text() == "mine"
