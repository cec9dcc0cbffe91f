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
        {"messages": [{"role": "assistant", "tool_calls": [{"function": {"arguments": TEXT}}]}]},
        {"tools": [{"function": {"description": TEXT}}]},
        {"messages": [{"role": "assistant", "reasoning_content": TEXT}]},
        {"input": ["another", TEXT]},
        {"query": "a question", "documents": [TEXT]},
    ],
)
@pytest.mark.parametrize("quoted", [repr(TEXT), json.dumps(TEXT), TEXT[8:24], TEXT.upper()])
def test_the_quote_goes_and_the_rest_stays(body, quoted):
    sent = json.dumps({"model": "a-model-with-a-long-name", **body}).encode()
    kept = stored(f"HTTP 400: bad input {quoted}", sent)
    assert kept.startswith("HTTP 400: bad input ") and "zebulon" not in kept.lower() and "rare" not in kept.lower()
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


@pytest.mark.parametrize("text", ["我有艾滋病。", "jo@x.io", "1+2=3; a<b", "S&P; R&D;", "ΟΔΟΣ ΜΑΣ ΣΑΣ ΤΗΣ ΓΗΣ ΜΑΣ"])
def test_a_text_with_few_or_odd_letters_goes(text):
    assert stored(f"bad: {text}", json.dumps({"prompt": text}).encode()).startswith("bad: [it quotes")


@pytest.mark.parametrize("text", [r"Name:\nJo Doe\nSSN:\n123-45\nHIV:\nyes", "Jo Doe &amp; Ann Lee &lt;jd@ex.org&gt;"])
def test_a_text_that_holds_escapes_itself_goes_too(text):
    assert stored(f"bad: {text}", json.dumps({"prompt": text}).encode()).startswith("bad: [it quotes")


def test_an_escape_in_the_servers_own_words_stays():
    assert stored(own := r"Down &#8211; see C:\models\2024", b'{"prompt": "Only ASCII here"}') == own


@pytest.mark.parametrize(
    ("status", "said", "prompt"),
    [
        (500, "The server is overloaded", "Today the server is offline"),
        (503, "The server is overloaded, please try later", "It says that the server is overloaded"),
        (500, "Rate limit exceeded", "rate limit exceeded, why?"),
        (429, "Please try again in 20s", "try again"),
        (429, "Model is overloaded", "Model is overloaded"),
    ],
)
def test_a_refusal_that_shares_words_with_the_request_stays_as_it_is(status, said, prompt):
    error = status_error(status, json.dumps({"error": said}).encode())
    found = without_quote(error, json.dumps({"prompt": prompt}).encode(), keeps_text=False)
    assert (found.cause, found.limit_s) == ("overloaded", error.limit_s)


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
