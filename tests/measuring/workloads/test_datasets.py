import base64
import json

import pytest

from txi_backend.config.run import WorkloadConfig
from txi_backend.errors import InputError
from txi_backend.measuring.workloads.workload import check_workload

HI = [{"role": "user", "content": "Name a fish"}]


def turn(speaker, value):
    return {"from": speaker, "value": value}


def messages(workload):
    return {warning.code: warning.message for warning in workload.warnings}


@pytest.mark.parametrize(
    ("content", "output_tokens"),
    [
        ([{"task_id": 0, "prompt": "Name a fish", "output_tokens": 8}], 8),
        ([{"prompt": "Name a fish"}], 64),
        ([{"text": "Name a fish"}], 64),
        ([{"url": "/v1/completions", "body": {"model": "m", "prompt": "Name a fish", "max_tokens": 8}}], 8),
        ("prompt,output_tokens_count\nName a fish,8\n", 8),
        ("id,question\n1,Name a fish\n", 64),
        ("instruction\nName a fish\n", 64),
        ("Name a fish\n", 64),
        ('["Name a fish"]', 64),
        ('{"data": [{"prompt": "Name a fish"}]}', 64),
        ('{\n  "prompt": "Name a fish"\n}\n', 64),
    ],
)
def test_a_prompt_is_recognised_by_content(opened, saved, count, content, output_tokens):
    workload = opened(dataset=saved(content))
    (prompt,) = workload.take(1)
    assert (prompt.texts, prompt.output_tokens) == (("Name a fish",), output_tokens)
    assert (prompt.input_tokens, workload.api, workload.size) == (count("Name a fish"), "native", 1)


@pytest.mark.parametrize("key", ["input_ids", "logits"])
def test_token_ids_win_over_the_prompt_and_need_their_tokenizer(opened, saved, tokenizers, key):
    ids = tokenizers()[0].encode("the class of the object").ids
    path = saved([{"task_id": 0, "prompt": "other", key: ids, "output_tokens": 8}])
    (prompt,) = opened(dataset=path).take(1)
    assert (prompt.texts, prompt.input_tokens) == (("the class of the object",), len(ids))
    with pytest.raises(InputError, match="line 1: token ids need their tokenizer"):
        opened(dataset=path, family=None)
    with pytest.raises(InputError, match=r"line 1: the token id .* is outside"):
        opened(dataset=path, family="bytes")


@pytest.mark.parametrize(
    "row",
    [
        {"id": "a", "conversations": [turn(" Human", "Name a fish"), turn("gpt", "A trout"), turn("human", "More")]},
        {"conversations": [*HI, {"role": "assistant", "content": "A trout"}]},
        {"messages": [*HI, {"role": "assistant", "content": [{"type": "text", "text": "A trout"}]}]},
    ],
)
def test_a_recorded_answer_sets_the_output_length_and_is_not_sent(opened, saved, count, row):
    workload = opened(dataset=saved(json.dumps([row], indent=2)))
    (prompt,) = workload.take(1)
    assert (workload.api, prompt.messages, prompt.output_tokens) == ("chat", HI, count("A trout", specials=False))
    assert prompt.input_tokens == count("Name a fish", specials=False)


@pytest.mark.parametrize("key", ["max_completion_tokens", "max_tokens"])
def test_an_openai_batch_keeps_the_whole_conversation(opened, saved, key):
    talk = [{"role": "system", "content": "Be brief"}, *HI, {"role": "assistant", "content": "Cod"}, *HI]
    path = saved([{"custom_id": "r1", "url": "/v1/chat/completions", "body": {"messages": talk, key: 8}}])
    (prompt,) = opened(dataset=path).take(1)
    assert (prompt.messages, prompt.output_tokens) == (talk, 8)
    (prompt,) = opened(dataset=path, api="completions").take(1)
    assert (prompt.messages, prompt.texts) == (None, ("Be brief\n\nName a fish\n\nCod\n\nName a fish",))


def test_w8_odd_conversations_are_skipped_or_repaired_and_counted(opened, saved):
    talks = [[], [turn("gpt", "Hello")], [turn("gpt", "Hello"), turn("human", "Name a fish")], [turn("human", " ")]]
    workload = opened(dataset=saved(json.dumps([{"conversations": talk} for talk in talks])))
    assert [prompt.messages for prompt in workload.take(workload.size)] == [HI]
    assert "2 with no input; 1 with no user turn" in messages(workload)["rows_skipped"]
    assert "1 opened with the model's turn" in messages(workload)["rows_repaired"]


def test_what_comes_before_the_first_user_turn_is_sent_or_named(opened, saved):
    talk = [turn("developer", "Be brief"), turn("narrator", "At sea"), turn("human", "Name a fish")]
    workload = opened(dataset=saved([{"conversations": talk}]))
    (prompt,) = workload.take(1)
    assert prompt.messages == [{"role": "system", "content": "Be brief"}, *HI]
    assert "narrator" in messages(workload)["rows_repaired"]


def test_w8_an_empty_length_is_counted(opened, saved):
    workload = opened(dataset=saved("prompt,output_tokens\na,8\nb,n/a\n"))
    assert [prompt.output_tokens for prompt in workload.take(workload.size)] == [8, 64]
    assert "1 had an empty output length" in messages(workload)["rows_repaired"]


def test_half_an_emoji_does_not_stop_the_run(opened, saved):
    assert next(opened(dataset=saved('{"prompt": "a\\ud83d"}')).take(1)).texts == ("a?",)


def test_alpacas_instruction_keeps_its_input(opened, saved):
    path = saved([{"instruction": "Translate", "input": "fish", "output": "poisson"}])
    assert next(opened(dataset=path).take(1)).texts == ("Translate\n\nfish",)


def test_rows_with_images_go_out_over_the_chat_route(opened, saved):
    saved(b"\x89PNG pixels", "cat.png")
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}
    image["image_url"]["url"] += base64.b64encode(b"\x89PNG pixels").decode()
    expected = [{"role": "user", "content": [image, {"type": "text", "text": "What?"}]}]
    llava = {"image": "cat.png", "conversations": [turn("human", "<image>\nWhat?")]}
    path = saved([{"messages": expected}, {"prompt": "What?", "image": "cat.png"}, llava])
    workload = opened(dataset=path)
    assert (workload.api, [prompt.messages for prompt in workload.take(3)]) == ("chat", [expected] * 3)
    with pytest.raises(InputError, match=r"line 1: the row holds an image.*--api chat"):
        opened(dataset=path, api="native")


@pytest.mark.parametrize("image", ["../private.png", "notes.txt", "link.png", "absent.png"])
def test_a_dataset_can_name_only_images_in_its_own_folder(saved, tmp_path, image):
    (tmp_path / "set").mkdir()
    (tmp_path / "set/link.png").symlink_to(saved("secret", "private.png"))
    saved("secret", "set/notes.txt")
    with pytest.raises(InputError, match="line 1: the image"):
        check_workload(WorkloadConfig(dataset=saved([{"prompt": "What?", "image": image}], "set/rows.jsonl")))


def test_w1_a_dataset_goes_on_where_it_stopped_and_counts_its_reuse(opened, saved):
    workload = opened(dataset=saved("a\nb\nc\nd\ne\n"))
    assert ([prompt.texts[0] for prompt in workload.take(3)], workload.reused) == (["a", "b", "c"], 0)
    assert [prompt.texts[0] for prompt in workload.take(97)][:4] == ["d", "e", "a", "b"]
    assert workload.reused == 95


def test_rows_are_gathered_into_batches_and_a_row_of_several_is_kept_whole(opened, saved, count):
    rows = [{"text": "a"}, {"url": "/v1/embeddings", "body": {"input": ["x", "y", "z"]}}, {"input": "b"}]
    prompts = list(opened("embed", dataset=saved(rows), batch_size=2).take(2))
    assert [prompt.texts for prompt in prompts] == [("x", "y", "z"), ("a", "b")]
    assert (prompts[1].input_tokens, prompts[1].output_tokens) == (count("a") + count("b"), None)
    with pytest.raises(InputError, match="line 2: the row holds 3 inputs and the server takes 2"):
        opened("embed", dataset=saved(rows), server={"max_client_batch_size": 2})
    with pytest.raises(InputError, match="line 2: the row holds 3 texts"):
        opened(dataset=saved(rows))


def test_a_reranking_row_is_a_query_and_its_documents(opened, saved, tokenizers):
    (prompt,) = opened("rerank", dataset=saved([{"query": "a fish", "documents": ["cod", "an oak"]}])).take(1)
    assert prompt.texts == ("a fish", "cod", "an oak")
    assert prompt.input_tokens == sum(len(tokenizers()[0].encode("a fish", text)) for text in ("cod", "an oak"))


def test_the_summary_is_said_before_the_run(opened, saved, said):
    rows = [{"prompt": "one two", "output_tokens": 9}, {"prompt": "one two three four five", "output_tokens": 2}]
    workload = opened(dataset=saved(rows), family=None)
    assert said == [
        "Dataset data.txt: 2 rows; words, average / longest: input 3.5 / 5, output 5.5 / 9, sequence 9.0 / 11"
    ]
    assert (workload.survey.summary.avg_isl, workload.survey.summary.max_sequence_length) == (3.5, 11)
    assert next(workload.take(1)).input_tokens is None


def test_w5_a_row_over_the_context_is_named_and_can_be_left_out(opened, saved):
    rows = [{"input_length": length, "output_length": 100} for length in (10, 1000, 2000)]
    settings = {"dataset": saved(rows), "server": {"max_total_tokens": 1024}}
    with pytest.raises(InputError, match=r"data\.txt, line 2: 1000 input and 100 output.*1024.*1 more.*--input-tokens"):
        opened(**settings)
    workload = opened(**settings, input_tokens=1000, output_tokens=24)
    assert [(p.input_tokens, p.output_tokens) for p in workload.take(workload.size)] == [(10, 24), (1000, 24)]
    assert "1 outside --input-tokens" in messages(workload)["rows_skipped"]


def test_an_output_length_that_nobody_named_shrinks_to_fit(opened, saved, count):
    workload = opened(dataset=saved("Name a fish"), server={"max_total_tokens": 32})
    assert next(workload.take(1)).output_tokens == 32 - count("Name a fish")


def test_m13_a_row_that_tei_would_cut_is_a_warning(opened, saved):
    workload = opened("embed", dataset=saved("short\n" + "long " * 600), server={"max_input_tokens": 512})
    assert "line 2" in messages(workload)["truncated_input"]


def test_a_file_that_shrinks_during_the_run_is_an_error_not_a_hang(opened, saved):
    workload = opened(dataset=saved("a\nb\n"))
    saved("")
    with pytest.raises(InputError, match="changed during the run"):
        list(workload.take(5))


@pytest.mark.parametrize("skipped", [0, 1, 4, 11, 1000])
@pytest.mark.parametrize("job", ["generate", "embed"])
def test_skipping_lands_on_the_row_that_taking_would(opened, saved, job, skipped):
    path = saved([{"input": text} for text in "abcde"] + [{"input": ["x", "y"]}] * (job == "embed"))
    settings = {"dataset": path, "family": None, "batch_size": 3 if job == "embed" else 1}
    taken, moved = opened(job, **settings), opened(job, **settings)
    list(taken.take(skipped))
    before = taken.reused
    moved.skip(skipped)
    assert list(moved.take(7)) == list(taken.take(7))
    assert moved.reused == taken.reused - before


@pytest.mark.parametrize("rows", [None, [{"input_length": 600, "hash_ids": [0, 1]}, {"input_length": 20}]])
def test_written_prompts_after_a_skip_are_new(opened, saved, rows):
    settings = {"seed": 1, "dataset": rows and saved(rows)}
    moved = opened(**settings)
    moved.skip(20)
    assert not {p.texts for p in opened(**settings).take(20)} & {p.texts for p in moved.take(20)}
