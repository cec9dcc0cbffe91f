"""A server's error loses what it quotes of the request, in whichever field that text was sent."""

import json

import pytest

from txi_backend.measuring.load.echo import without_quote

TEXT = "Zebulon has a rare fever,\nand lives in Köln"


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
    kept = without_quote(f"HTTP 400: bad input {quoted}", sent)
    assert kept.startswith("HTTP 400: bad input ") and "Zebulon" not in kept and "rare" not in kept
    assert without_quote(own := "HTTP 404: there is no a-model-with-a-long-name", sent) == own
