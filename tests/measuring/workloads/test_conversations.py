"""Files of conversations, as a server receives them."""

import pytest

from tests.measuring.load.bench import HEAD, TAIL, delta, usage
from tests.measuring.load.talks import said, talk
from tests.support.scripted import event
from txi_backend.config.given import check_for_task
from txi_backend.config.run import RunConfig
from txi_backend.config.spreads import parse_think_time
from txi_backend.errors import InputError
from txi_backend.measuring.workloads import transcripts
from txi_backend.running.variants import demand_of


def chat(*texts, system=None):
    turns = [{"role": "assistant" if k % 2 else "user", "content": text} for k, text in enumerate(texts)]
    return [{"role": "system", "content": system}] * bool(system) + turns


def sharegpt(*texts):
    return {"conversations": [{"from": "gpt" if k % 2 else "human", "value": text} for k, text in enumerate(texts)]}


def words(body):
    return [len(content.split()) for _, content in said(body)]


FORMATS = {
    "sharegpt": [sharegpt("Name a fish", "A cod", "And a bird", "An owl")],
    "messages": [{"messages": chat("Name a fish", "A cod", "And a bird", "An owl")}],
    "mt-bench": [{"question_id": 1, "turns": ["Name a fish", "And a bird"]}],
    "aiperf": [{"session_id": "a", "turns": [{"text": "Name a fish"}, {"texts": ["And a bird"], "delay": 1}]}],
    "mooncake": [{"session_id": 7, "text_input": text} for text in ("Name a fish", "And a bird")],
    "log": [{"session_id": "a", "messages": chat("Name a fish", "A cod", "And a bird")[:n]} for n in (1, 3)],
}


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_is_held_turn_by_turn(tmp_path, name):
    run = talk(tmp_path, FORMATS[name], users=1, output_tokens=2, requests=2)
    assert said(run.bodies[1]) == [("user", "Name a fish"), ("assistant", " the time"), ("user", "And a bird")]
    assert "parts_left_out" not in run.notes and "1 conversation;" in run.said


@pytest.mark.parametrize("name", ["sharegpt", "messages", "log"])
def test_recorded_history_and_output_lengths_are_the_files(tmp_path, name):
    first, second = talk(tmp_path, FORMATS[name], users=1, history="recorded", requests=2).bodies
    assert (first["max_tokens"], said(second)[1]) == (2, ("assistant", "A cod"))


def test_a_file_without_replies_says_that_its_recorded_history_is_synthetic(tmp_path):
    assert "rows_repaired" in talk(tmp_path, FORMATS["mt-bench"], history="recorded", requests=1).notes


def test_turns_cuts_a_conversation_short_and_system_tokens_opens_it(tmp_path):
    run = talk(tmp_path, FORMATS["sharegpt"], users=1, turns=1, system_tokens=5, requests=2)
    assert [r.turn for r in run.records] == [1, 1] and words(run.bodies[0]) == [5, 3]


def test_a_second_pass_is_marked_where_no_other_conversation_shares_it(tmp_path):
    systems = "Be brief", "Be brief", "Be a pirate"
    rows = [{"messages": chat(f"Hello {k}", system=system)} for k, system in enumerate(systems)]
    run = talk(tmp_path, rows, users=1, requests=6)
    assert [[content for _, content in said(body)] for body in run.bodies[2:]] == [
        ["Be a pirate", "Hello 2"],
        ["Be brief", "[3] Hello 0"],
        ["Be brief", "[4] Hello 1"],
        ["[5] Be a pirate", "Hello 2"],
    ]
    assert [r.ideal_cached_tokens for r in run.records[3:]] == [2, 2, 0]


def test_a_traces_sessions_are_joined_and_wait_their_delays(tmp_path):
    lengths = [("a", 20, None), ("b", 9, None), ("a", 5, 60)]
    rows = [{"session_id": s, "input_length": n, "output_length": 2, "delay": ms} for s, n, ms in lengths]
    run = talk(tmp_path, rows, users=1, requests=3)
    assert list(map(words, run.bodies)) == [[20], [20, 2, 5], [9]] and "what its turn adds" in run.said
    assert run.records[1].due_s - run.records[0].done_s == pytest.approx(0.06, abs=1e-4)


def test_lengths_that_include_the_history_are_told_by_their_blocks_which_sessions_share(tmp_path):
    lengths = [("a", 600, [1, 2]), ("a", 1100, [1, 3, 4]), ("b", 700, [1, 5])]
    rows = [{"session_id": s, "input_length": n, "output_length": 2, "hash_ids": ids} for s, n, ids in lengths]
    run = talk(tmp_path, rows, users=1, requests=4)
    assert [r.input_tokens for r in run.records] == [600, 1100, 700, 600] and "the whole prompt" in run.said
    a, _, b, again = (said(body)[0][1].split() for body in run.bodies)
    assert a[:512] == b[:512] and a[512:516] != b[512:516] and a[:4] != again[:4]
    assert [r.ideal_cached_tokens for r in run.records] == [0, 602, 512, 0]


def test_a_replay_starts_each_conversation_and_each_turn_at_its_time(tmp_path):
    times = [("b", 1200), ("a", 1000), ("a", 1600)]
    rows = [{"session_id": s, "timestamp": ms, "input_length": 5, "output_length": 2} for s, ms in times]
    run = talk(tmp_path, rows, turns="all", replay=2)
    assert [r.turn for r in run.records] == [1, 1, 2]
    assert [r.due_s for r in run.records] == pytest.approx([0, 0.1, 0.3], abs=1e-4)


TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}]
CALL = {"role": "assistant", "tool_calls": [{"function": {"name": "weather", "arguments": {"city": "Oslo"}}}]}
AGENT = {
    "tools": TOOLS,
    "messages": [*chat("Rain?"), CALL, {"role": "tool", "content": "wet"}, *chat("", "Yes", "Ok")[1:]],
}


def calling(call):
    made = {"index": 0, "id": f"live{call.number}", "function": {"name": "weather", "arguments": "{}"}}
    return [HEAD, event(delta(tool_calls=[made])), event(delta("tool_calls")), usage(3), TAIL]


def test_a_tools_result_answers_the_servers_own_call_and_no_call_stays_unanswered(tmp_path):
    run = talk(tmp_path, [AGENT], calling, users=1, requests=3)
    _, call, result, unanswered, _ = run.bodies[2]["messages"]
    assert call["tool_calls"][0]["id"] == result["tool_call_id"] == "live0" and result["content"] == "wet"
    assert "tool_calls" not in unanswered and "weather" in unanswered["content"]
    assert all(body["tools"] == TOOLS for body in run.bodies)


def test_the_files_call_stands_in_where_the_server_made_none(tmp_path):
    _, call, result = talk(tmp_path, [AGENT], users=1, requests=2).bodies[1]["messages"]
    assert call["tool_calls"][0]["function"] == {"name": "weather", "arguments": '{"city": "Oslo"}'}
    assert call["tool_calls"][0]["id"] == result["tool_call_id"]


def test_a_logged_request_that_does_not_extend_the_last_one_replaces_the_history(tmp_path):
    rows = [{"session_id": 1, "messages": chat(text, system="Work")} for text in ("Long task", "Summary")]
    assert said(talk(tmp_path, rows, users=1, requests=2).bodies[1]) == [("system", "Work"), ("user", "Summary")]


def test_conversations_that_are_left_out_are_counted(tmp_path, monkeypatch):
    monkeypatch.setattr(transcripts, "MOST_CHARACTERS", 800)
    run = talk(tmp_path, [sharegpt("w " * 200, "a"), *[sharegpt("Hi", "a")] * 5], users=1, requests=1, limit=100)
    assert "1 whose first turn does not fit" in run.notes["rows_skipped"] and "line 3" in run.notes["dataset_cut"]


@pytest.mark.parametrize(
    ("rows", "settings", "message"),
    [
        ([{"turns": [{"text": "a"}, {"text": "b", "delay": "soon"}]}], {}, "line 1: delay is 'soon'"),
        ([{"turns": [{"text": "a"}, {"text": "b", "delay": -1}]}], {}, "line 1: delay is -1"),
        ([{"input_ids": [1, 2]}], {}, "token ids"),
        (FORMATS["sharegpt"], {"replay": 1}, "replay needs a timestamp"),
        (None, {"system_tokens": 500, "limit": 100}, "first turn.*lower --system-tokens"),
        (None, {"turns": "all"}, "give --dataset"),
        (None, {"turns": 0}, "number of turns"),
        (None, {"think_time": "8s-2s"}, "not a think time"),
    ],
)
def test_what_cannot_be_held_is_refused(tmp_path, rows, settings, message):
    with pytest.raises(InputError, match=message):
        talk(tmp_path, rows, users=1, **settings)


@pytest.mark.parametrize(
    ("text", "low", "high"),
    [(5, 5, 5), ("200-800ms", 0.2, 0.8), ("500ms-2s", 0.5, 2), ("exponential:2s", 0, 20), ("normal:5s,1s", 1, 9)],
)
def test_think_times(text, low, high):
    assert (parse_think_time(text).low, parse_think_time(text).high) == pytest.approx((low, high))


def test_a_launch_has_its_cache_on_and_room_for_the_longest_history(tmp_path):
    workload = {"turns": "2-10", "input_tokens": 100, "output_tokens": 50, "system_tokens": 1000}
    run = RunConfig(server={"model": "m"}, workload=workload, load={"users": [4, 16]})
    demand = demand_of([run], "generate")
    assert (demand.shared_prefixes, demand.concurrency) == (True, 16) and 2500 < demand.total_tokens < 3000
    with pytest.raises(InputError, match="holds no conversations"):
        check_for_task(run, "embed")
    (path := tmp_path / "long.json").write_text(str(sharegpt(*["word " * 1000] * 6)).replace("'", '"'))
    run = RunConfig(server={"model": "m"}, workload={"dataset": path}, load={"users": 1})
    assert 6000 < demand_of([run], "generate").total_tokens < 13_000
