"""A server's error loses what it quotes of the request, in whichever field that text was sent."""

import html
import json
from urllib.parse import quote

import pytest

from txi_backend.measuring.load.echo import without_quote
from txi_backend.protocols.failures import ReplyError, body_error, status_error

TEXT = "Zebulon has a rare fever,\nand lives in Köln"


def stored(message, sent):
    return str(without_quote(ReplyError("invalid_request", message), sent, keeps_text=False))


@pytest.mark.parametrize(
    "body",
    [
        {"prompt": TEXT},
        {"messages": [{"role": "user", "content": TEXT}]},
        {"messages": [{"role": "user", "content": [{"type": "text", "text": TEXT}]}]},
        {"input": ["another", TEXT]},
        {"query": "a question", "documents": [TEXT]},
    ],
)
@pytest.mark.parametrize("quoted", [repr(TEXT), json.dumps(TEXT), TEXT[8:24]])
def test_the_quote_goes_and_the_rest_stays(body, quoted):
    sent = json.dumps({"model": "a-model-with-a-long-name", **body}).encode()
    kept = stored(f"HTTP 400: bad input {quoted}", sent)
    assert kept.startswith("HTTP 400: bad input ") and "Zebulon" not in kept and "rare" not in kept
    assert stored(own := "HTTP 404: there is no a-model-with-a-long-name", sent) == own


@pytest.mark.parametrize(
    "text", ["患者泽布伦患有罕见的热病", "Зебулон болен", "Zeb\nhas\na rare\nfever", "Zeb's <fièvre> est très rare"]
)
@pytest.mark.parametrize(
    "escape",
    [
        json.dumps,
        lambda text: json.dumps(json.dumps(text)),
        ascii,
        lambda text: repr(text.encode()),
        quote,
        lambda text: html.escape(text).encode("ascii", "xmlcharrefreplace").decode(),
    ],
)
def test_a_quote_goes_however_it_is_escaped(text, escape):
    kept = stored(f"HTTP 400: bad input {escape(text)}", json.dumps({"prompt": text}).encode())
    assert kept.partition(" [it quotes")[0].rstrip("b'\"\\ ") == "HTTP 400: bad input"


def test_a_refusal_that_happens_to_begin_like_the_request_stays_one():
    error, sent = body_error({"error": "The server is overloaded"}), b'{"prompt": "Today the server is offline"}'
    assert without_quote(error, sent, keeps_text=False).cause == "overloaded"


@pytest.mark.parametrize("keeps_text", [False, True])
@pytest.mark.parametrize(
    "text", ["Why is my server overloaded?", "The queue is full again", "What is a rate limit?", "Write a validation"]
)
@pytest.mark.parametrize(("own", "cause"), [("it crashed", "server_error"), ("the engine is busy", "overloaded")])
def test_the_words_of_a_quote_do_not_decide_the_cause(text, own, cause, keeps_text):
    body = {"error": {"message": f"For {text!r}, {own}"}}
    for error in (body_error(body), status_error(500, json.dumps(body).encode())):
        found = without_quote(error, json.dumps({"prompt": text}).encode(), keeps_text=keeps_text)
        assert (found.cause, found.limit_s, text in str(found)) == (cause, None, keeps_text)
