"""An application that holds conversations through OpenAI's client, traced by OpenTelemetry's SDK.

`python application.py URL FOLDER SECONDS` writes the spans as OTLP JSON and as the SDK's own rows, and writes sent.json
with the time and the server's token counts of each call. Three more calls are not part of the traffic: a failure, a
call to another model, and one that the gateway answers from its cache.
"""

import base64
import json
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import openai
from google.protobuf.json_format import MessageToDict
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.instrumentation.openai_v2 import OpenAIInstrumentor
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

WORDS = (
    *("harbour", "violin", "glacier", "pepper", "lantern", "meadow", "copper", "falcon", "orchard", "thunder"),
    *("marble", "canyon", "velvet", "compass", "walnut", "island", "ribbon", "engine", "saddle", "pillow"),
)
TOOL = {"type": "function", "function": {"name": "look_up", "parameters": {"type": "object", "properties": {}}}}
CONVERSATIONS_PER_S = 1.5


def text(rng, words):
    return " ".join(rng.choices(WORDS, k=words))


def converse(client, number, start_s, systems):
    rng, calls = random.Random(number), []
    time.sleep(max(start_s - time.time(), 0))
    system = rng.choice(systems)
    messages = [{"role": "system", "content": system}] if system else []
    tools = {"tools": [TOOL]} if number % 5 == 0 else {}
    for _ in range(rng.randint(1, 4)):
        messages.append({"role": "user", "content": text(rng, round(rng.lognormvariate(4, 0.6)))})
        sent_s = time.time()
        reply = client.chat.completions.create(
            model="chat",
            messages=messages,
            max_tokens=rng.randint(10, 60),
            user=f"customer-{number % 7}@example.com",
            extra_body={"litellm_session_id": f"session-{number}"},
            **tools,
        )
        usage, details = reply.usage, reply.usage.prompt_tokens_details
        calls.append((sent_s, usage.prompt_tokens, usage.completion_tokens, details and details.cached_tokens))
        messages.append({"role": "assistant", "content": reply.choices[0].message.content})
        time.sleep(rng.uniform(0.5, 2))
    return calls


def other_calls(client):
    hello = [{"role": "user", "content": "Hello there"}]
    with suppress(openai.APIError):
        client.chat.completions.create(model="chat", messages=hello, max_tokens=10**7)
    for _ in range(2):
        client.chat.completions.create(model="other", messages=hello, extra_body={"cache": {"use-cache": True}})


def write_spans(spans, folder):
    """OTLP's JSON differs from protobuf's own in its ids, which are hexadecimal, and in its numbers for enums."""
    with (folder / "otel-otlp.jsonl").open("w") as file:
        for start in range(0, len(spans), 20):
            batch = MessageToDict(encode_spans(spans[start : start + 20]), use_integers_for_enums=True)
            for scope in (scope for resource in batch["resourceSpans"] for scope in resource["scopeSpans"]):
                for span in scope["spans"]:
                    span |= {key: base64.b64decode(span[key]).hex() for key in span if key.endswith("Id")}
            print(json.dumps(batch), file=file)
    (folder / "otel-console.json").write_text("\n".join(span.to_json() for span in spans))


def main(url, folder, seconds):
    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    OpenAIInstrumentor().instrument(tracer_provider=provider)
    client = openai.OpenAI(base_url=url, api_key="sk-local", max_retries=0, timeout=60)
    other_calls(client)
    rng, now_s = random.Random(0), time.time()
    systems = [text(rng, 300), text(rng, 120), ""]
    starts = sorted(now_s + rng.uniform(0, seconds) for _ in range(round(seconds * CONVERSATIONS_PER_S)))
    with ThreadPoolExecutor(len(starts)) as pool:
        held = pool.map(lambda numbered: converse(client, *numbered, systems), enumerate(starts))
        (folder / "sent.json").write_text(json.dumps(sorted(call for calls in held for call in calls)))
    write_spans(exporter.get_finished_spans(), folder)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), float(sys.argv[3]))
