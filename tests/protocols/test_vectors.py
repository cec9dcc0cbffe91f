"""Embeddings and scores that are not finite or have the wrong size, in each encoding."""

import base64
import json
import math
import struct

import pytest

from txi_backend.protocols.failures import ReplyError
from txi_backend.protocols.replies import decode_reply
from txi_backend.protocols.vectors import Outline


def packed(code, *numbers):
    return base64.b64encode(struct.pack(f"{code[0]}{len(numbers)}{code[1]}", *numbers)).decode()


def listing(*vectors):
    return json.dumps({"data": [{"index": k, "embedding": vector} for k, vector in enumerate(vectors)]}).encode()


def whole(body, inputs, request):
    return decode_reply("embed", body, inputs, None, request)


def outlined(body, inputs, request, step=10**6):
    outline = Outline()
    for at in range(0, len(body), step):
        outline.feed(body[at : at + step])
    return decode_reply("embed", b"".join(outline.parts), inputs, None, request, outline.sizes)


def in_pieces(body, inputs, request):
    return outlined(body, inputs, request, 97)


LONG, GOOD = [0.125, -1e-07] * 192, packed("<f", 0.5, -2)
BROKEN = {
    "NaN in base64": (listing(GOOD, packed("<f", 1, math.nan)), {}),
    "an infinity in base64": (listing(packed("<f", -math.inf, 1), GOOD), {}),
    "NaN in float16": (listing(*[packed("<e", math.nan, 1)] * 2), {"embed_dtype": "float16"}),
    "an infinity in bfloat16": (listing(*[packed("<H", 0x7F80, 0x3F80)] * 2), {"embed_dtype": "bfloat16"}),
    "NaN in fp8": (listing(*[packed("<B", 0x7F, 0x38)] * 2), {"embed_dtype": "fp8_e4m3"}),
    "NaN in big-endian order": (listing(*[packed(">f", math.nan, 1)] * 2), {"endianness": "big"}),
    "base64 of half a number": (listing("AAAAAAAA", "AAAAAAAA"), {}),
    "text that is no base64": (listing(GOOD, "server error"), {}),
    "empty base64": (listing("", ""), {}),
    "base64 of two sizes": (listing(GOOD, packed("<f", 1, 2, 3)), {}),
    "short lists of two sizes": (listing([0.5, 0.5], [0.5]), {}),
    "long lists of two sizes": (listing(LONG, LONG[1:]), {}),
    "a long and a short list on TEI": (json.dumps([LONG, [0.5, 0.5]]).encode(), {}),
    "not the size that was asked for": (listing(LONG, LONG), {"dimensions": 256}),
    "an overflow in a short list": (b"[[0.5,1e999],[0.5,0.5]]", {}),
    "an overflow in a long list": (json.dumps([[*LONG, 7], [*LONG, 1]]).replace(" 7]", " 1e999]").encode(), {}),
    "one input answered twice": (listing(LONG, LONG).replace(b'"index": 0', b'"index": 1'), {}),
}


@pytest.mark.parametrize("read", [whole, outlined, in_pieces])
@pytest.mark.parametrize(("body", "asked"), BROKEN.values(), ids=BROKEN)
def test_a_broken_vector_is_malformed(body, asked, read):
    with pytest.raises(ReplyError) as error:
        read(body, 2, json.dumps(asked).encode())
    assert error.value.cause == "malformed"


@pytest.mark.parametrize("read", [whole, outlined, in_pieces])
@pytest.mark.parametrize("vector", [LONG, packed("<f", *LONG), packed("<f", 3e38, *LONG[1:])], ids=range(3))
def test_a_sound_reply_gives_its_size(vector, read):
    assert read(listing(vector, vector, vector), 3, b"{}").vector_size == 384
    assert read(listing(vector), 1, b'{"dimensions": 384}').vector_size is None


@pytest.mark.parametrize(
    ("text", "asked"),
    [
        (packed("<f", 1, -2), {}),
        (packed(">f", 1, -2), {"endianness": "big"}),
        (packed("<e", 1, -2), {"embed_dtype": "float16"}),
        (packed("<H", 0x3F80, 0xC000), {"embed_dtype": "bfloat16"}),
        (packed("<B", 0x38, 0xC0), {"embed_dtype": "fp8_e4m3"}),
        (packed("<B", 0x3C, 0xC0), {"embed_dtype": "fp8_e5m2"}),
        (packed("<b", 1, -2), {"output_dtype": "int8"}),
    ],
)
def test_base64_is_read_as_the_request_asked_for_it(text, asked):
    assert whole(listing(text), 1, json.dumps(asked).encode()).results == [[1.0, -2.0]]


@pytest.mark.parametrize(
    ("shape", "body"),
    [
        ("rerank", '[{"index":0,"score":NaN},{"index":1,"score":1}]'),
        ("rerank", '{"results":[{"index":0,"relevance_score":1e999},{"index":1,"relevance_score":1}]}'),
        ("rerank", '[{"index":0,"score":0.5},{"index":0,"score":0.5}]'),
        ("classify", '{"data":[{"index":0,"probs":[0.5,null]},{"index":1,"probs":[0.5,0.5]}]}'),
        ("classify", '{"data":[{"index":0,"probs":[1.0]},{"index":1,"probs":[0.5,0.5]}]}'),
    ],
)
def test_broken_scores_are_malformed(shape, body):
    with pytest.raises(ReplyError) as error:
        decode_reply(shape, body.encode(), 2)
    assert error.value.cause == "malformed"
