from statistics import mean

import pytest

from txi_backend.config.given import check_for_task
from txi_backend.config.run import RunConfig, WorkloadConfig
from txi_backend.errors import InputError
from txi_backend.measuring.workloads.limits import batch_size
from txi_backend.measuring.workloads.workload import longest_request

FAMILIES = ["bpe", "wordpiece", "metaspace", "bytes"]


def texts(workload, count):
    return [text for prompt in workload.take(count) for text in prompt.texts]


def codes(workload):
    return [warning.code for warning in workload.warnings]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("lengths", "prefix"), [("3-12", 0), (128, 0), (9000, 0), ("40-90", 30)])
def test_w2_lengths_are_exact_with_special_tokens_counted(opened, tokenizers, family, lengths, prefix):
    workload = opened(family=family, input_tokens=lengths, shared_prefix_tokens=prefix)
    for prompt in workload.take(3 if lengths == 9000 else 50):
        assert len(tokenizers(family)[0].encode(prompt.texts[0])) == prompt.input_tokens
        assert isinstance(lengths, str) or prompt.input_tokens == lengths
    assert workload.warnings == []


def test_w2_on_the_chat_route_the_template_brings_the_special_tokens(opened, count):
    (prompt,) = opened(api="chat", input_tokens=20).take(1)
    assert count(prompt.texts[0], specials=False) == prompt.input_tokens == 20


def test_an_embedding_request_is_a_batch_of_exact_inputs(opened, count):
    (prompt,) = opened("embed", input_tokens=20).take(1)
    assert [count(text) for text in prompt.texts] == [20] * 8
    assert (prompt.input_tokens, prompt.output_tokens) == (160, None)


@pytest.mark.parametrize("length", [5, 128])
def test_a_reranking_length_is_that_of_the_pair(opened, tokenizers, length):
    (prompt,) = opened("rerank", "wordpiece", input_tokens=length, batch_size=3).take(1)
    query, *documents = prompt.texts
    assert [len(tokenizers("wordpiece")[0].encode(query, text)) for text in documents] == [length] * 3
    assert prompt.input_tokens == 3 * length


@pytest.mark.parametrize("family", ["bpe", "wordpiece", "metaspace"])
def test_w1_first_tokens_differ_across_warm_up_and_stages(opened, tokenizers, family):
    workload = opened(family=family)
    sent = texts(workload, 20) + texts(workload, 140) + texts(workload, 140)
    assert len({tokenizers(family)[0].encode(text).ids[1] for text in sent}) == 300


@pytest.mark.parametrize("family", ["bpe", "bytes", None])
def test_w1_prompts_stay_unique_once_the_vocabulary_is_used_up(opened, family):
    workload = opened(family=family, input_tokens=5)
    assert len(set(texts(workload, 20_000))) == 20_000
    assert workload.reused == 0


def test_w1_prompts_too_short_to_differ_are_counted_as_reused(opened):
    workload = opened(input_tokens=2)
    sent = texts(workload, 3000)
    assert workload.reused == 3000 - len(set(sent)) > 0


def test_w1_reruns_differ_unless_they_are_given_the_seed(opened):
    first, second = opened(input_tokens="10-50"), opened(input_tokens="10-50")
    sent = texts(first, 50)
    assert not set(sent) & set(texts(second, 50))
    again = opened(input_tokens="10-50", seed=first.seed)
    assert texts(again, 20) + texts(again, 30) == sent


def test_prompts_share_exactly_the_prefix(opened, tokenizers):
    ids = [tokenizers()[0].encode(text).ids for text in texts(opened(input_tokens=50, shared_prefix_tokens=30), 100)]
    assert len({tuple(own[:31]) for own in ids}) == 1
    assert len({own[31] for own in ids}) == 100


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"input_tokens": 1}, "1 special tokens; make --input-tokens at least 2"),
        ({"input_tokens": "20-99", "shared_prefix_tokens": 30}, "shared prefix of 30.*at least 32"),
    ],
)
def test_w3_an_input_with_no_room_for_text_is_refused(opened, settings, message):
    with pytest.raises(InputError, match=message):
        opened(**settings)


def test_w4_a_range_includes_both_bounds_and_a_distribution_keeps_its_mean(opened):
    prompts = list(opened(input_tokens="10-14", output_tokens="lognormal:100,30,40,300", seed=1).take(2000))
    assert {prompt.input_tokens for prompt in prompts} == {10, 11, 12, 13, 14}
    outputs = [prompt.output_tokens for prompt in prompts]
    assert 40 <= min(outputs) < 60 < 200 < max(outputs) <= 300
    assert mean(outputs) == pytest.approx(100, abs=3)


@pytest.mark.parametrize(
    ("server", "settings", "lengths"),
    [
        ({}, {}, (128, 64)),
        ({"max_total_tokens": 96}, {}, (64, 32)),
        ({"max_input_tokens": 50}, {}, (50, 64)),
        ({"max_total_tokens": 1024}, {"input_tokens": 1000}, (1000, 24)),
        ({"max_total_tokens": 1024}, {"output_tokens": 1000}, (24, 1000)),
        ({"max_total_tokens": 192}, {"api": "chat"}, (64, 64)),
    ],
)
def test_defaults_shrink_to_fit_the_server(opened, server, settings, lengths):
    (prompt,) = opened(server=server, **settings).take(1)
    assert (prompt.input_tokens, prompt.output_tokens) == lengths


@pytest.mark.parametrize(
    ("server", "settings", "message"),
    [
        ({"max_total_tokens": 1024}, {"input_tokens": 1000, "output_tokens": 100}, "1000 input and 100 output.* 1024"),
        ({"max_total_tokens": 1024}, {"input_tokens": "9-1000", "output_tokens": "9-25"}, "limit of 1024"),
        ({"max_total_tokens": 1024}, {"output_tokens": 2000}, "limit of 1024"),
        ({"max_input_tokens": 512}, {"input_tokens": 513}, "limit of 512"),
    ],
)
def test_w5_what_exceeds_the_context_is_refused_naming_the_limit(opened, server, settings, message):
    with pytest.raises(InputError, match=message):
        opened(server=server, **settings)


def test_m13_an_input_that_tei_would_cut_is_a_warning(opened):
    assert codes(opened("embed", server={"max_input_tokens": 512}, input_tokens=600)) == ["truncated_input"]
    assert codes(opened("embed", server={"max_input_tokens": 512}, input_tokens=512)) == []
    with pytest.raises(InputError, match="limit of 512"):
        opened("embed", server={"dialect": "openai", "max_total_tokens": 512}, input_tokens=600)


def test_w6_a_batch_over_the_limit_is_refused_and_the_default_shrinks(opened):
    with pytest.raises(InputError, match=r"batch_size is 64.*at most 32"):
        opened("embed", server={"max_client_batch_size": 32}, batch_size=64)
    assert len(texts(opened("embed", server={"max_client_batch_size": 4}), 1)) == 4
    assert len(texts(opened("embed", server={"max_concurrent_requests": 2}), 1)) == 2


def test_w6_a_body_over_two_megabytes_is_explained(opened):
    (warning,) = opened("embed", server={"engine": "tei"}, input_tokens=8000, batch_size=128).warnings
    assert "--payload-limit" in warning.message


def test_a_generation_batch_points_at_concurrency():
    with pytest.raises(InputError, match="--concurrency 4"):
        check_for_task(RunConfig(server={"model": "m"}, workload={"batch_size": 4}), "generate")
    assert [batch_size(WorkloadConfig(), job) for job in ("generate", "embed")] == [1, 8]


def test_the_longest_request_is_known_without_a_tokenizer():
    assert longest_request(WorkloadConfig(), "generate") == 192
    assert longest_request(WorkloadConfig(input_tokens="5-700", output_tokens="1-300"), "generate") == 1000
    assert longest_request(WorkloadConfig(input_tokens=700), "embed") == 700
    assert longest_request(WorkloadConfig(dataset="rows.jsonl"), "generate") is None


def test_the_route_follows_the_server(opened):
    assert opened().api == opened("embed").api == "native"
    assert opened(server={"dialect": "openai"}).api == "completions"
    assert opened(server={"dialect": "openai", "chat_only": True}).api == "chat"
    with pytest.raises(InputError, match="--api completions"):
        opened(server={"dialect": "openai"}, api="native")


@pytest.mark.parametrize("settings", [{"output_tokens": 5}, {"api": "chat"}])
def test_a_generation_setting_is_not_dropped_in_silence(settings):
    with pytest.raises(InputError, match="job is to embed"):
        check_for_task(RunConfig(server={"model": "m"}, workload=settings), "embed")


def test_without_a_tokenizer_lengths_are_words_and_a_warning_says_so(opened):
    workload = opened(family=None, input_tokens=30)
    assert [len(text.split()) for text in texts(workload, 3)] == [30] * 3
    assert codes(workload) == ["inexact_lengths"]
