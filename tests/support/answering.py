"""A toy model behind each engine's form of log-probabilities, whose answers a test can damage at a known rate."""

import hashlib

from tests.support.scripted import DONE, END, SSE_HEAD, Scripted, event, response

WORDS = [f" {a}{b}" for a in ("ka", "mo", "ti", "ru", "se", "lu") for b in ("n", "la", "pi", "do", "m")]


def chance(*parts):
    """A number from 0 to 1 that the parts fix."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=4).digest()) / 2**32


def streamed(deltas, chat, finish, given, count):
    """An OpenAI-style stream, written at once."""
    events = [{"choices": [{"delta": delta} if chat else {"text": delta["content"]}]} for delta in deltas]
    events.append(
        {"choices": [{"finish_reason": finish}], "usage": {"prompt_tokens": given, "completion_tokens": count}}
    )
    return [SSE_HEAD + b"".join(map(event, events)) + DONE + END]


def answering(
    form="vllm", damage=0.0, damaged=lambda call, words: True, gap=1.5, top=-0.5, fault=None, seed=0, **settings
):
    """`form` is vllm (also SGLang's), llamacpp, tgi or none. Damage swaps the two likeliest tokens, `gap` apart."""

    def script(call):
        if fault and (steps := fault(call)):
            return steps
        body, native, chat = call.json, call.path.startswith("/generate"), "chat" in call.path
        if not (native or "completions" in call.path):
            return None
        prompt = " ".join(m["content"] for m in body["messages"]) if chat else body.get("inputs") or body["prompt"]
        words, rows = prompt.split(), []
        given = len(words)
        if given > server.settings.max_input_tokens:
            return [response({"error": {"message": "the prompt is too long"}}, 400)]
        for _ in range(body["parameters"]["max_new_tokens"] if native else body["max_tokens"]):
            key = int(chance(words[-4:]) * 1e6)
            ranked = [WORDS[(key + rank) % len(WORDS)] for rank in range(3)]
            if damaged(call, words) and chance("damage", seed, words[-8:], len(words)) < damage:
                ranked[:2] = ranked[1], ranked[0]
            rows.append(dict(zip(ranked, (top - 0.3, top - 0.3 - gap, top - 4), strict=True)))
            words.append(ranked[0].strip())
        text = "".join(next(iter(row)) for row in rows)
        if call.path == "/generate_stream":
            details = {"finish_reason": "length", "generated_tokens": len(rows), "input_length": given}
            events = [{"token": {"text": next(iter(row))}} for row in rows]
            events[-1] |= {"generated_text": text, "details": details}
            return [SSE_HEAD + b"".join(map(event, events)) + END]
        if body.get("stream"):
            return streamed([{"content": next(iter(row))} for row in rows], chat, "length", given, len(rows))
        if native:
            tops = [[{"id": 1, "text": t, "logprob": p, "special": False} for t, p in row.items()] for row in rows]
            details = {"finish_reason": "length", "tokens": [row[0] for row in tops]}
            details |= {"top_tokens": tops} if body["parameters"].get("top_n_tokens") else {}
            return [response({"generated_text": text, "details": details}, headers={"x-prompt-tokens": given})]
        choice = {"message": {"content": text}} if chat else {"text": text}
        choice |= {"finish_reason": "length", "logprobs": None}
        if body.get("logprobs") and form != "none" and (chat or form == "llamacpp"):
            tops = [[{"token": t, "logprob": p} for t, p in row.items()] for row in rows]
            choice["logprobs"] = {"content": [row[0] | {"top_logprobs": row} for row in tops]}
        elif body.get("logprobs") and form == "vllm":
            tokens, logprobs = zip(*(next(iter(row.items())) for row in rows), strict=True)
            choice["logprobs"] = {"tokens": tokens, "token_logprobs": logprobs, "top_logprobs": rows}
        return [response({"choices": [choice], "usage": {"prompt_tokens": given, "completion_tokens": len(rows)}})]

    server = Scripted(script, api="tgi" if form == "tgi" else "openai", **settings)
    return server
