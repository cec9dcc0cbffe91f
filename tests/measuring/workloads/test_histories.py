"""Every history is one that a strict server takes, whether it comes from a file or from live replies."""

import json
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.measuring.load.bench import HEAD, STOP, TAIL, delta, usage
from tests.measuring.load.talks import said, talk
from tests.support.scripted import event
from txi_backend.measuring.workloads.history import extended
from txi_backend.measuring.workloads.messages import read_message
from txi_backend.measuring.workloads.rows import read_rows

MAY_FOLLOW = {
    None: {"system", "user"},
    "system": {"user"},
    "user": {"assistant"},
    "assistant": {"user", "tool"},
    "tool": {"tool", "assistant"},
}
TOOLS = [{"type": "function", "function": {"name": "tide", "parameters": {"type": "object"}}}]


def assert_strict(messages):
    roles = [message["role"] for message in messages]
    assert all(after in MAY_FOLLOW[before] for before, after in pairwise([None, *roles])), roles
    assert roles[-1] in ("user", "tool")
    waiting = []
    for message in messages:
        if message["role"] == "tool":
            waiting.remove(message["tool_call_id"])
        else:
            assert not waiting
            waiting = [call["id"] for call in message.get("tool_calls", ())]
            assert len(set(waiting)) == len(waiting)
        for call in message.get("tool_calls", ()):
            assert isinstance(json.loads(call["function"]["arguments"]), dict)
        assert message.get("tool_calls") or message["content"].strip()
    assert not waiting


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def call(*ids, arguments="{}", **more):
    calls = [{"id": id, "function": {"name": "tide", "arguments": arguments}} for id in ids]
    return say("assistant", None, tool_calls=calls, **more)


@st.composite
def odd_messages(draw):
    messages = []
    for place in range(draw(st.integers(0, 8))):
        role = draw(st.sampled_from(["system", "developer", "user", "assistant", "call", "tool", "narrator"]))
        if role == "call":
            ids = draw(st.lists(st.sampled_from(["a", "b", None]), min_size=1, max_size=3))
            messages.append(call(*ids, arguments=draw(st.sampled_from(["{}", {"x": 1}, '{"cut']))))
        else:
            content = draw(st.sampled_from([f"text{place}", f"text{place}", " ", None]))
            messages.append(say(role, content, tool_call_id=draw(st.sampled_from(["a", "z", None]))))
    return [read_message(message) for message in [*messages, say("user", "last")]]


@settings(max_examples=150, deadline=None)
@given(odd_messages())
def test_any_messages_become_a_strict_history_that_keeps_every_text(messages):
    before = json.dumps(messages)
    history = extended([], messages)
    assert_strict(history)
    assert all((message["content"] or "").strip() in json.dumps(history) for message in messages)
    assert extended([], history) == history and json.dumps(messages) == before


ODD = {
    "two user turns": [say("user", "A"), say("assistant", "B"), say("user", "C"), say("user", "D")],
    "two replies": [say("user", "A"), say("assistant", "B"), say("assistant", "C"), say("user", "D")],
    "late system": [say("user", "A"), say("assistant", "B"), say("system", "C"), say("user", "D")],
    "two systems": [say("system", "A"), say("developer", "B"), say("user", "C"), say("gpt", "c"), say("user", "D")],
    "greeting": [say("assistant", "A"), say("user", "B"), say("assistant", "C"), say("user", "D")],
    "empty reply": [say("user", "A"), say("assistant", "B"), say("user", "C"), say("gpt", ""), say("user", "D")],
    "lone result": [say("user", "A"), say("assistant", "B"), say("tool", "C", tool_call_id="x"), say("user", "D")],
    "lone call": [say("user", "A"), say("assistant", "B"), say("user", "C"), call("x"), say("user", "D")],
    "half answered": [say("user", "A"), say("assistant", "B"), call("x", "y"), say("tool", "C"), say("user", "D")],
}


@pytest.mark.parametrize("name", ODD)
def test_a_files_odd_messages_are_sent_whole_as_one_request_and_turn_by_turn(tmp_path, name):
    run = talk(tmp_path, [{"messages": ODD[name]}], users=1, history="recorded", requests=2)
    (row,) = read_rows(tmp_path / "talks.jsonl")
    for messages in (row.messages, run.bodies[1]["messages"]):
        assert_strict(messages)
        assert all(text in json.dumps(messages) for text in "ABC")
    assert "D" in row.messages[-1]["content"]


def test_only_a_sessions_user_turns_are_requests(tmp_path):
    turns = [("system", "Be brief"), ("user", "A river"), ("assistant", "Nile"), ("system", "Now"), ("user", "A lake")]
    rows = [{"session_id": "a", "turns": [{"role": role, "text": text} for role, text in turns]}]
    first, second = map(said, talk(tmp_path, rows, users=1, history="recorded", requests=2).bodies)
    assert first == turns[:2] and second == [*turns[:3], ("user", "Now\n\nA lake")]
    alone = [said({"messages": row.messages}) for row in read_rows(tmp_path / "talks.jsonl")]
    assert alone == [first]


def streaming(*deltas):
    return lambda _: [HEAD, *(event(delta(**each)) for each in deltas), STOP, usage(3), TAIL]


@pytest.mark.parametrize(
    ("deltas", "words"),
    [
        ([{"reasoning_content": "so"}, {"reasoning_content": " then"}], 2),
        ([{"reasoning": "so"}, {"content": "\n\n"}], 1),
        ([{"reasoning": "so then"}, {"content": "yes"}], 1),
        ([{"content": " "}], 3),
        ([{"tool_calls": [{"index": 0, "function": {"name": "tide", "arguments": '{"cut'}}]}], 1),
    ],
)
def test_a_live_reply_never_goes_back_empty(tmp_path, deltas, words):
    messages = talk(tmp_path, script=streaming(*deltas), users=1, turns=2, requests=2).bodies[1]["messages"]
    assert_strict(messages)
    assert messages[1].keys() == {"role", "content"} and len(messages[1]["content"].split()) == words


@pytest.mark.parametrize(
    ("source", "deltas", "history"),
    [
        ("own", [{"reasoning": "own"}, {"tool_calls": [{"index": 0, "function": {"name": "tide"}}]}], "live"),
        ("own", [{"reasoning_content": "own"}], "live"),
        ("file's", [{"content": "Hi"}], "recorded"),
    ],
)
def test_reasoning_goes_back_beside_a_call(tmp_path, source, deltas, history):
    made = call("x", reasoning_content=source) if history == "recorded" else call("x")
    rows = [{"tools": TOOLS, "messages": [say("user", "Tide?"), made, say("tool", "5 m")]}]
    messages = talk(tmp_path, rows, streaming(*deltas), users=1, history=history, requests=2).bodies[1]["messages"]
    assert_strict(messages)
    assert messages[1]["reasoning"] == messages[1]["reasoning_content"] == source


@pytest.mark.parametrize("workers", [1, 2])
def test_each_conversation_has_its_own_session_header(tmp_path, workers):
    rows = [{"session_id": "ada@example.com", "turns": ["Hello", "More"]}]
    calls = talk(tmp_path, rows, users=2, requests=8, workers=workers).server.calls
    pairs = {(call.json["messages"][0]["content"], call.headers["x-session-id"]) for call in calls}
    assert len(pairs) == len({text for text, _ in pairs}) == len({id for _, id in pairs}) < len(calls)
    assert all(len(bytes.fromhex(id)) == 16 for _, id in pairs)


def test_the_users_own_session_header_wins(tmp_path):
    (sent,) = talk(tmp_path, users=1, requests=1, headers={"X-Session-Id": "mine"}).server.calls
    assert sent.headers["x-session-id"] == "mine"
