"""Makes up production traffic, logs it as LiteLLM does, and measures a perfect cache. A token is a word."""

import json
import random

from txi_backend.config.run import WorkloadConfig
from txi_backend.core.types import Reporter, Target
from txi_backend.measuring.load.session import Session
from txi_backend.measuring.store.records import Record
from txi_backend.measuring.workloads.workload import open_workload
from txi_backend.protocols.replies import Reply

START = 1_777_903_200  # 2026-05-04 14:00 UTC
WORDS = [f"{a}{b}{c}zqxj" for a in "bdgkpt" for b in ("ao", "ui", "eo", "ia") for c in "lmnrsv"]
"""No page, script or message of txi has one of them."""


def text(rng, words):
    return " ".join(rng.choices(WORDS, k=words))


def call(time_s, given=100, generated=10, **more):
    row = {"call_type": "acompletion", "model": "hosted_vllm/acme/chat-8b", "status": "success"}
    row |= {"startTime": START + time_s, "endTime": START + time_s + 0.5, "id": f"call-{time_s}-{random.random()}"}
    return row | {"prompt_tokens": given, "completion_tokens": generated} | more


def spoken(time_s, messages, reply, **more):
    """A chat template takes a token for each message's role, and one for the reply's."""
    response = {"choices": [{"message": {"role": "assistant", "content": reply}}]}
    more = {"messages": list(messages), "response": response, **more}
    return call(time_s, len(prompt_words(messages)), len(reply.split()), **more)


def prompt_words(messages):
    return [*(word for message in messages for word in [message["role"], *message["content"].split()]), "assistant"]


def conversations(shape="chat", count=40, seconds=200, think_s=5, sessions=True):
    """The calls of some conversations, with two system prompts among them."""
    rng, calls = random.Random(shape), []
    systems, documents = [text(rng, 150), text(rng, 60)], [text(rng, 200) for _ in range(count // 3)]
    for number in range(count):
        time_s, history = number * seconds / count, [{"role": "system", "content": rng.choice(systems)}]
        ids = {"end_user": f"{WORDS[number % 9]}@example.com"} | (
            {"trace_id": f"{WORDS[0]}-{number}"} if sessions else {}
        )
        for turn in range(1 if shape == "template" else rng.randint(1, 5)):
            question, reply = text(rng, rng.randint(20, 60)), text(rng, rng.randint(30, 90))
            sent = [*history, {"role": "user", "content": question}]
            if shape == "template":  # What is shared ends inside a message.
                sent = [{"role": "user", "content": f"{systems[0]} {rng.choice(documents)} {question}"}]
            elif shape == "retrieval":  # The history keeps a question without its document.
                sent[-1] = {"role": "user", "content": f"{text(rng, 100)} {question}"}
            elif shape == "regenerate" and turn == 2:
                calls.append(spoken(time_s, sent, text(rng, 40), **ids))
                time_s += think_s
            elif shape == "sliding":
                sent = [sent[0], *sent[1:][-3:]]
            hidden = {"completion_tokens": 900} if shape == "reasoning" else {}
            calls.append(spoken(time_s, sent, reply, **ids) | hidden)
            history += [{"role": "user", "content": question}, {"role": "assistant", "content": reply}]
            time_s += think_s + 0.5
    return sorted(calls, key=lambda each: each["startTime"])


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def trace(folder):
    return [json.loads(line) for line in (folder / "trace.jsonl").read_text().splitlines()]


class Cache:
    """A prefix cache that never evicts."""

    def __init__(self):
        self.tree, self.hits, self.tokens = {}, 0, 0

    def serve(self, prompt, reply):
        node, hits = self.tree, 0
        for place, word in enumerate([*prompt, *reply]):
            hits += word in node and place < len(prompt) - 1
            node = node.setdefault(word, {})
        self.hits, self.tokens = self.hits + hits, self.tokens + len(prompt)

    @property
    def share(self):
        return self.hits / self.tokens


def production_share(calls):
    cache = Cache()
    for each in calls:
        reply = each["response"]["choices"][0]["message"]["content"].split()
        reasoning = ["thought"] * (each["completion_tokens"] - len(reply))
        cache.serve(prompt_words(each["messages"]), reasoning + reply)
    return cache.share


def held(folder, laps=1, replayed=True):
    """Hold an import's conversations without a clock. Returns the cache that served them, and their records."""
    config = WorkloadConfig(dataset=folder / "trace.jsonl", turns="all", seed=1)
    target = Target("http://127.0.0.1:1", "openai", "generate", "served")
    workload, cache = open_workload(config, target, None, Reporter(), replayed=replayed), Cache()
    rng, records = random.Random(0), []
    for number in range(laps * workload.size):
        session = Session(workload, number, number, workload.plan(number))
        while not session.ending:
            prompt = session.prompt()
            words = prompt_words(prompt.messages) if prompt.messages else prompt.texts[0].split()
            answer = " " + text(rng, prompt.output_tokens)
            cache.serve(words, answer.split())
            records.append(Record(0, len(records), 0, 0, 0, 0, 0, len(words), prompt.output_tokens, "length", None))
            session.answered(records[-1], Reply(text=answer, answer=answer))
    return cache, records
