"""Conversations as a load: who is alive, when turns leave, and how conversations end."""

from collections import Counter
from itertools import pairwise

import pytest

from tests.measuring.load.bench import HEAD, STOP, TAIL, text, undisturbed, usage
from tests.measuring.load.talks import said, talk
from tests.support.scripted import response
from txi_backend.measuring.load.mix import steady_starts
from txi_backend.measuring.store.results import Endings

REPLY = " the time of"


def test_each_turn_carries_the_servers_own_replies_after_one_shared_system_prompt(tmp_path):
    run = talk(tmp_path, users=1, turns=3, system_tokens=10, requests=6)
    assert [(r.session, r.turn, r.ending) for r in run.records] == [
        (session, turn, "finished" if turn == 3 else None) for session in (0, 1) for turn in (1, 2, 3)
    ]
    first, second, third, fourth = map(said, run.bodies[:4])
    assert second[:3] == [*first, ("assistant", REPLY)] and third[:5] == [*second, ("assistant", REPLY)]
    assert [(role, len(content.split())) for role, content in fourth] == [("system", 10), ("user", 6)]
    assert fourth[0] == first[0] and fourth[1] != first[1]
    assert [r.ideal_cached_tokens for r in run.sessions[1]] == [10, 19, 28]
    assert run.stage.conversations == Endings(finished=2) and run.stage.valid


def test_recorded_history_is_the_same_whatever_the_server_answers(tmp_path):
    settings = {"users": 1, "turns": "2-4", "history": "recorded", "seed": 3, "requests": 7}
    one, other = talk(tmp_path, **settings), talk(tmp_path, server={"eos_after": 1}, **settings)
    assert one.bodies == other.bodies and len(said(one.bodies[1])[1][1].split()) == 3
    assert one.records[1].ideal_cached_tokens == 6  # The server's own reply is not in this history.


def test_other_routes_get_the_history_as_one_text(tmp_path):
    first, second = talk(tmp_path, users=1, turns=2, api="completions", requests=2).bodies
    assert second["prompt"].startswith(f"{first['prompt']}\n\n{REPLY}\n\n")


def test_think_time_counts_from_the_end_of_the_reply_and_an_ended_conversation_is_replaced_at_once(tmp_path):
    run = talk(tmp_path, users=1, turns=2, think_time="80ms", requests=4, burst=True, server={"ttft_ms": 30})
    waits = [after.due_s - before.done_s for before, after in pairwise(run.records)]
    assert waits == pytest.approx([0.08, 0, 0.08], abs=1e-4)
    assert all(r.sent_s >= r.due_s for r in run.records)


def test_users_who_send_one_turn_think_between_their_conversations(tmp_path):
    first, second = talk(tmp_path, users=1, turns=1, think_time="50ms", requests=2).records
    assert second.due_s - first.done_s == pytest.approx(0.05, abs=1e-4)


@pytest.mark.parametrize("workers", [1, 2])
def test_a_steady_stage_measures_an_even_mix_of_turns_and_no_turn_whose_history_is_new_to_the_server(tmp_path, workers):
    run = undisturbed(talk, tmp_path, users=24, turns=4, think_time="300ms", duration="1s", workers=workers)
    starters = [records[0] for records in run.sessions if records[0].turn > 1]
    assert len(starters) >= 20 and {r.turn for r in starters} == {2, 3, 4} and not any(r.measured for r in starters)
    counts = [turn.requests for turn in run.stage.turns]
    assert len(counts) == 4 and min(counts) > 0.6 * max(counts) and sum(counts) == run.stage.requests.ok
    assert all(b.turn == a.turn + 1 for records in run.sessions for a, b in pairwise(records))
    at = sum(run.stage.client.window_s) / 2
    assert sum(r[0].due_s <= at and (not r[-1].ending or at < r[-1].done_s) for r in run.sessions) == 24
    assert run.stage.load.users == 24 and run.stage.method == "steady" and "load_not_reached" not in run.notes


def test_users_start_where_a_long_run_would_find_them():
    spans = [[1.0] * 9 if k % 2 else [1.0] for k in range(1000)]
    starts = list(steady_starts(spans, range(1000)))
    assert sum(start.which % 2 for start in starts) == pytest.approx(900, abs=15)
    assert Counter(start.place for start in starts)[8] == pytest.approx(100, abs=15)
    assert sum(start.wait_s < 0.5 for start in starts) == pytest.approx(500, abs=25)


def test_at_a_rate_conversations_arrive_on_schedule_and_the_stage_starts_with_those_that_would_be_alive(tmp_path):
    run = undisturbed(talk, tmp_path, rate=20, arrival="constant", turns=3, think_time="200ms", duration="500ms")
    arrivals = sorted(r.due_s for r in run.records if r.turn == 1)
    assert arrivals == pytest.approx([k / 20 for k in range(len(arrivals))], abs=1e-5)
    assert sum(records[0].turn > 1 for records in run.sessions) == 12  # 20 per second, for 2 * (200 + 100) ms.
    assert run.stage.requests.ok >= 24


def test_with_a_rate_users_caps_the_conversations_and_concurrency_the_requests(tmp_path):
    run = talk(tmp_path, rate=500, users=2, turns=2, think_time="30ms", requests=12)
    spans = [(records[0].sent_s, records[-1].done_s) for records in run.sessions]
    assert max(sum(a <= start < b for a, b in spans) for start, _ in spans) == 2
    assert "cap of 2 users" in run.notes["load_not_reached"]
    assert talk(tmp_path, users=6, concurrency=2, requests=12, server={"ttft_ms": 20}).server.peak == 2


def test_a_conversation_that_would_outgrow_the_stated_context_ends_before_it_does(tmp_path):
    run = talk(tmp_path, users=1, turns=50, input_tokens=30, requests=8, limit=150, server={"max_total_tokens": 150})
    assert [[r.turn for r in records] for records in run.sessions] == [[1, 2, 3, 4]] * 2
    assert run.stage.conversations == Endings(outgrew=2) and run.stage.valid and "outgrew_context" in run.notes


def test_a_refusal_for_length_ends_the_conversation_but_is_no_failure(tmp_path):
    run = talk(tmp_path, users=1, turns=9, requests=6, server={"max_total_tokens": 20})
    assert [r.error for r in run.records] == [None, None, "context_full"] * 2
    assert (run.stage.conversations, run.stage.requests.failed, run.stage.valid) == (Endings(outgrew=2), 0, True)


def test_a_failed_turn_ends_its_conversation_and_another_takes_its_place(tmp_path):
    run = talk(tmp_path, script=lambda call: [response(b"", 500)] if call.number == 1 else None, users=1, requests=6)
    assert [(r.session, r.turn) for r in run.records] == [(0, 1), (0, 2), (1, 1), (1, 2), (1, 3), (1, 4)]
    assert run.stage.conversations == Endings(finished=1, failed=1) and run.stage.requests.failed == 1


def test_hits_are_null_unless_the_server_reports_them_and_then_a_missing_count_is_0(tmp_path):
    silent = talk(tmp_path, users=1, turns=2, requests=2).stage
    assert (silent.cache.hit_share, silent.turns[1].cached_share) == (None, None)
    assert silent.cache.ideal_share == pytest.approx(9 / 21)

    def script(call):
        hits = {"prompt_tokens_details": {"cached_tokens": 100}} if call.number else {}
        return [HEAD, text(), STOP, usage(1, prompt_tokens=400 + 100 * call.number, **hits), TAIL]

    run = talk(tmp_path, script=script, users=1, turns=2, requests=2)
    assert [turn.cached_share for turn in run.stage.turns] == [0, 0.2]
    assert (run.stage.cache.hit_share, run.stage.cache.ideal_share) == pytest.approx((100 / 900, 401 / 900))
    assert "11% of the input tokens" in run.notes["cache_misses"]
